"""A call or a step that follows one with the same shapes notices whatever else has changed."""

import contextlib
import functools
import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.utils.flop_counter import FlopCounterMode

import luong_fused
from luong_fused import LuongAttention, Window, reference
from luong_fused.attention import single_call
from luong_fused.core import call_guard
from luong_fused.core.call_guard import CallGuard

from .cases import DEVICE, assert_same, every_core, every_regime, make_inputs, normal, oracle, ours, tensor

normal64 = functools.partial(normal, dtype=torch.float64)


def misalign(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:1],
        lambda x: x.double(),
        lambda x: x.T.contiguous().T,
        lambda x: x.to("meta"),
        lambda x: x.clone().requires_grad_(),
        lambda x: x._neg_view(),
        lambda x: torch._efficientzerotensor(x.shape, device=x.device),
        lambda x: x.to_sparse(),
        lambda x: x.as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda x: None,
    ],
)
def test_a_guard_notices_a_tensors_metadata(change):
    guard = CallGuard((x := normal(2, 3), None))
    assert guard.matches((normal(2, 3), None))
    assert not guard.matches((change(x), None)) and not guard.matches((None, x))


@pytest.mark.parametrize(
    "create_mode",
    [
        torch.no_grad,
        torch.inference_mode,
        forward_ad.dual_level,
        lambda: FlopCounterMode(display=False),
        lambda: torch.autocast(DEVICE, torch.bfloat16),
    ],
)
def test_a_guard_notices_a_mode(create_mode):
    guard = CallGuard(arguments := [normal(2, 3)])
    with create_mode():
        assert not guard.matches(arguments)
    assert guard.matches(arguments)


def test_a_guard_matches_a_tensor_that_is_passed_twice_only_where_it_was():
    first, second = normal(2, 3), normal(2, 3)
    guard = CallGuard((first, None, first))
    assert guard.matches((second, None, second))
    assert not guard.matches((first, None, second)) and not guard.matches((first, None, normal(3)))


def test_a_guard_notices_a_transform_and_the_autocast_dtype():
    guard, results = CallGuard(arguments := [normal(2, 3)]), []
    torch.func.vmap(lambda x: results.append(guard.matches(arguments)) or x)(normal(2))
    with torch.autocast(DEVICE, torch.bfloat16):
        guard = CallGuard(arguments)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(DEVICE, dtype):
            results.append(guard.matches(arguments))
    assert [*results, guard.matches(arguments)] == [False, False, True, False]


@every_core
@every_regime
def test_repeated_calls_follow_their_arguments(backend, score, n_queries, n_keys):
    """On a GPU each variant's later calls are replays."""
    variants = [
        lambda inputs: {},
        lambda inputs: {"scale": 0.5},
        lambda inputs: {"values": [*inputs.values()][1]},
        lambda inputs: {"values": [*inputs.values()][1].detach().cos().requires_grad_()},
    ]
    for index, get_options in enumerate(variants if DEVICE == "cuda" or n_keys < 100 else variants[:1]):
        for repeat in range(3 if index else 4):
            inputs = make_inputs(score, 2, n_queries, n_keys, 4, torch.float64)
            inputs["query"] = misalign(inputs["query"]) if repeat == 3 else inputs["query"]
            leaves = [value.requires_grad_() for value in inputs.values()]
            options = get_options(inputs) | {"lengths": tensor([n_keys - repeat, 2 + repeat])}
            actual, expected = (function(score)(**inputs, **options) for function in (ours, oracle))
            d_context = torch.randn_like(expected[0])
            assert_same(*((results, grad(results[0], leaves, d_context)) for results in (actual, expected)))


def test_repeated_steps_follow_their_arguments(backend):
    layer = LuongAttention("concat", 4, device=DEVICE, dtype=torch.float64)
    memory, center = normal64(2, 6, 4).requires_grad_(), tensor([1.5, 3.2], torch.float64)
    queries = [normal64(2, 4), normal64(4, 2).T, normal64(2, 1, 4), normal64(2, 4), misalign(normal64(2, 4))]
    calls = [(query, None) for query in queries for _ in range(3)]
    calls += [(queries[0], Window(center, *size)) for size in ((1,), (1,), (1,), (2,), (2, 1.0), (2, 0.5))]

    def compute_gradients(step):
        outputs = [step(query, window=window)[0] for query, window in calls]
        # The steps' gradients are dense, expanded or absent in turn.
        loss = sum(x.sum() if index % 3 else x.square().sum() for index, x in enumerate(outputs) if index != 4)
        return outputs, grad(loss, [memory, *layer.parameters()])

    unbound = functools.partial(reference.concat_attention, memory=memory, weight=layer.weight, v=layer.v)
    assert_same(compute_gradients(layer.bind(memory)), compute_gradients(unbound))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": torch.tensor([5, 6])}, "lengths must lie in"),
        ({"lengths": torch.tensor([5.0, 2.0])}, "lengths must hold integers"),
        ({"lengths": [5]}, "lengths must have one entry"),
        ({"v": normal(4)}, "v must have shape"),
        ({"query": normal64(2, 3)}, "query must have the memory's dtype"),
        ({"scale": None}, "scale must be a number"),
        ({"dropout_p": 2}, "dropout_p must be a number"),
        ({"window": (normal(2), 1)}, "window must be"),
    ],
)
def test_a_wrong_argument_raises_after_correct_calls(changes, message):
    arguments = {"query": normal(2, 3), "keys": normal(2, 5, 3), "v": normal(3), "lengths": torch.tensor([5, 2])}
    for _ in range(2):
        luong_fused.additive_attention(**arguments)
    with pytest.raises((TypeError, ValueError), match=message):
        luong_fused.additive_attention(**arguments | changes)


def test_a_repeat_skips_the_checks_and_the_cache_holds_no_tensor(monkeypatch):
    check_count, check_arguments = [], single_call._check_arguments
    monkeypatch.setattr(single_call, "_check_arguments", lambda *args: check_count.append(1) or check_arguments(*args))
    call_guard.clear_caches()
    references = []
    for mode in (contextlib.nullcontext, torch.no_grad) * 3:
        tensors = normal(2, 3).requires_grad_(), normal(2, 5, 3), normal(3)
        with mode():
            luong_fused.additive_attention(*tensors)
        references += map(weakref.ref, tensors)
    del tensors
    gc.collect()
    assert len(check_count) == 2 and [reference() for reference in references] == [None] * 18


def test_a_backward_pass_that_skips_the_memory_keeps_nothing():
    query, memory = normal(2, 3).requires_grad_(), normal(2, 5, 3).requires_grad_() * 2
    storage, loss = weakref.ref(memory.untyped_storage()), luong_fused.bind(memory)(query)[0].sum()
    del memory
    grad(loss, query)
    assert storage() is None
