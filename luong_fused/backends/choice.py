"""Select the backend of a call."""

import contextlib
import importlib.util
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core import checkpoints, runtime
from .interface import Backend

_NAMES = ("triton", "torch", "reference")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_loaded: dict[str, Backend] = {}
_supported_devices: dict[int, bool] = {}


class _Override(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.backward_pass = -1  # the id of the backward pass in which `name` was set


_override = _Override()


def _get_override() -> str | None:
    """Return the current `use_backend` name, and make each active checkpoint recompute with it."""
    name = _override.name
    if name is None or torch.compiler.is_compiling():
        return name
    if _override.backward_pass != runtime.get_backward_pass_id() and checkpoints.is_recomputing():
        return None  # if its forward pass had a name, the recomputation would have set it again
    checkpoints.set_recompute_context(lambda: use_backend(name))
    return name


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's calls in the block on "triton", "torch" or "reference". None follows the device.

    A backward pass and a checkpoint's recomputation use the backend of their forward pass, and a bound step that of
    its `bind`.
    """
    if name is not None and name not in _NAMES:
        raise ValueError(f"backend must be one of {_NAMES} or None, got {name!r}")
    if name == "triton" and not _HAS_TRITON:
        raise ValueError("backend 'triton' needs the triton package, which is not installed; use 'torch'")
    previous = _override.name, _override.backward_pass
    if not torch.compiler.is_compiling():
        if _get_override() is None:  # a checkpoint around this block must not take the block's choice for its own
            checkpoints.set_recompute_context(lambda: use_backend(None))
        _override.backward_pass = runtime.get_backward_pass_id()
    _override.name = name
    try:
        yield
    finally:
        _override.name, _override.backward_pass = previous


@torch.compiler.assume_constant_result
def _is_triton_supported(index: int) -> bool:
    if index not in _supported_devices:
        _supported_devices[index] = _HAS_TRITON and torch.cuda.get_device_capability(index) >= (8, 0)
    return _supported_devices[index]


def backend_name(tensor: Tensor) -> str:
    """Return the backend that a call on `tensor` would use now."""
    return _get_override() or ("triton" if tensor.is_cuda and _is_triton_supported(tensor.device.index) else "torch")


def is_reference() -> bool:
    return _get_override() == "reference"


def load(name: str) -> Backend:
    """Return the backend "triton" or "torch". The kernels are imported on first use."""
    if name not in _loaded:
        if name == "triton":
            from . import triton as kernel_backend

            _loaded[name] = kernel_backend
        else:
            from . import torch as torch_backend

            _loaded[name] = torch_backend
    return _loaded[name]
