"""Every checkpoint API recomputes on the backend of its forward pass. This pins what checkpoints.py assumes."""

import collections
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed import _composable
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import luong_fused
from luong_fused import backends, reference

from .cases import assert_same, normal


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def checkpoint_with_inner_hooks(function, x):
    def run(x):
        with torch.autograd.graph.save_on_cpu():
            x = function(x)
        return x.clone().mul(torch.ones_like(x, requires_grad=True))  # the checkpoint must save something itself

    return checkpoint(run, x, use_reentrant=False)


CHECKPOINT_APIS = {
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "composable": lambda function, x: _composable.checkpoint(Function(function))(x),
    "wrapper": lambda function, x: checkpoint_wrapper(Function(function))(x),
    "sequential": lambda function, x: checkpoint_sequential([function, torch.clone], 2, x, use_reentrant=False),
    "inner hooks": checkpoint_with_inner_hooks,
}
every_api = pytest.mark.parametrize("run_checkpointed", CHECKPOINT_APIS.values(), ids=CHECKPOINT_APIS)


@every_api
@pytest.mark.parametrize("on_another_thread", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [("reference", None), (None, "reference"), ("triton", "torch")])
def test_recomputation_uses_the_backend_of_the_forward_pass(run_checkpointed, on_another_thread, forward, backward):
    query, memory = (normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 3), (2, 5, 3)))
    backend_names = []

    def attend(query):
        backend_names.append(backends.backend_name(memory))
        return luong_fused.dot_attention(query, memory)[0]

    def run_backward():
        with luong_fused.use_backend(backward) if backward else contextlib.nullcontext():
            loss.backward()

    with luong_fused.use_backend(forward):
        expected_name = backends.backend_name(memory)
        loss = run_checkpointed(attend, query).square().sum()
    if on_another_thread:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(run_backward).result()
    else:
        run_backward()
    assert backend_names == [expected_name] * 2
    expected = torch.autograd.grad(reference.dot_attention(query, memory)[0].square().sum(), (query, memory))
    assert_same((query.grad, memory.grad), expected)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("api", ["non-reentrant", "reentrant", "composable"])
@pytest.mark.parametrize("outer_backend", [None, "reference"])
def test_nested_checkpoints_and_blocks_recompute_on_their_own_backends(api, outer_backend):
    backend_names, run_checkpointed = collections.defaultdict(set), CHECKPOINT_APIS[api]

    def record_backend(label):
        return lambda x: backend_names[label].add(backends.backend_name(x)) or x.sin()

    def run_outer(x):
        with luong_fused.use_backend("triton"):
            x = run_checkpointed(record_backend("in the block"), x)
        return run_checkpointed(record_backend("after the block"), x).sin()

    with luong_fused.use_backend(outer_backend):
        expected = backends.backend_name(x := normal(2).requires_grad_())
        loss = run_checkpointed(run_outer, x).sum()
    loss.backward()
    assert backend_names == {"in the block": {"triton"}, "after the block": {expected}}
