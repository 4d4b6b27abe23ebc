"""Under the interpreter, fail on any load or store outside a launch's tensors, and let tests watch the loads."""

import contextlib

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_spans = []
_watched = []


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _addresses(pointers, mask):
    used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if used.size and not any(low <= int(used.min()) and int(used.max()) <= high for low, high in _spans):
        raise IndexError("a kernel reached outside its tensors")
    return used


def install():
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    start = GridExecutor.__call__
    load = InterpreterBuilder.create_masked_load
    store = InterpreterBuilder.create_masked_store

    def guarded_start(executor, *arguments, **constants):
        _spans[:] = [_span(x) for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.numel()]
        return start(executor, *arguments, **constants)

    def guarded_load(builder, pointers, mask, *rest, **options):
        used = _addresses(pointers, mask)
        for tensor, counts in _watched:
            low, high = _span(tensor)
            inside = used[(used >= low) & (used <= high)]
            np.add.at(counts.numpy().reshape(-1), (inside - low) // tensor.element_size(), 1)
        return load(builder, pointers, mask, *rest, **options)

    def guarded_store(builder, pointers, value, mask, *rest, **options):
        _addresses(pointers, mask)
        return store(builder, pointers, value, mask, *rest, **options)

    GridExecutor.__call__ = guarded_start
    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = guarded_load, guarded_store


@contextlib.contextmanager
def loads_of(tensor):
    """Yield how often kernels load each element of the dense storage behind `tensor`."""
    _watched.append((tensor, torch.zeros(tensor.shape, dtype=torch.int64)))
    try:
        yield _watched[-1][1]
    finally:
        _watched.pop()
