"""Finite differences in float64, through the real kernels and the torch backend."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import luong_fused
from luong_fused import Window

from .cases import DEVICE, every_core, every_regime, every_score, make_inputs, normal, ours, tensor

TIGHT = {"atol": 1e-7, "rtol": 1e-6}


def positional(score, inputs, **options):
    def function(*tensors):
        torch.manual_seed(1)  # the same dropout at every evaluation
        keywords = dict(zip(inputs, tensors, strict=True)) | options
        if "center" in keywords:
            keywords["window"] = keywords["window"]._replace(center=keywords.pop("center"))
        return ours(score)(**keywords)

    return function, [value.requires_grad_() for value in inputs.values()]


@every_score
def test_whole_jacobian(backend, score):
    inputs = make_inputs(score, 1, None, 3, 2, torch.float64)
    assert gradcheck(*positional(score, inputs, scale=0.7), **TIGHT)


@every_score
@every_regime
def test_every_input_and_both_results(backend, score, n_queries, n_keys):
    inputs = make_inputs(
        score, 1, n_queries, n_keys, 3, torch.float64, value_width=2 if score in ("dot", "concat") else None
    )
    assert gradcheck(
        *positional(score, inputs, lengths=[n_keys - 1]), fast_mode=True, check_undefined_grad=False, **TIGHT
    )


@every_core
@pytest.mark.parametrize("n_queries", [None, 17])
def test_window_and_dropout(backend, score, n_queries):
    inputs = make_inputs(score, 1, n_queries, 12, 3, torch.float64)
    inputs["center"] = torch.randint(12, inputs["query"].shape[:-1]).to(DEVICE, torch.float64) + 0.4
    function, tensors = positional(score, inputs, window=Window(None, 1, 1.5), dropout_p=0.2)
    assert gradcheck(function, tensors, fast_mode=True, **TIGHT)


@every_score
def test_second_derivatives(backend, score):
    inputs = make_inputs(score, 2, None, 4, 3, torch.float64) | {"center": tensor([1.3, 2.6], torch.float64)}
    function, tensors = positional(score, inputs, lengths=[4, 0], window=Window(None, 2, 1.0), dropout_p=0.1)
    assert gradgradcheck(function, tensors, fast_mode=True, **TIGHT)


@every_core
def test_bound_loop(backend, score):
    def loop(query, keys, v=None):
        step = luong_fused.bind(keys, v, lengths=[3])
        for _ in range(3):
            query, weights = step(query)
        return query, weights

    tensors = [value.requires_grad_() for value in make_inputs(score, 1, None, 4, 3, torch.float64).values()]
    assert gradcheck(loop, tensors, fast_mode=True, **TIGHT)
    assert gradgradcheck(loop, tensors, fast_mode=True, **TIGHT)


@pytest.mark.parametrize("combine", ["concat", "add"])
def test_local_attention_and_state(backend, combine):
    local = luong_fused.LocalAttention(luong_fused.LuongAttention("general", 3, 2), radius=2).to(DEVICE, torch.float64)
    state = luong_fused.AttentionalState(3, 2, 4, combine, bias=True).to(DEVICE, torch.float64)

    def model(query, memory, *parameters):  # gradcheck changes the parameters in place
        return state(query, local(query, memory, lengths=[8])[0])

    tensors = [normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((1, 3), (1, 9, 2))]
    assert gradcheck(model, [*tensors, *local.parameters(), *state.parameters()], fast_mode=True, **TIGHT)


@every_core
@pytest.mark.parametrize("options", [False, True])
def test_registered_ops(backend, score, options):
    inputs = make_inputs(score, 2, 2 if options else None, 4, 3, value_width=2 if options else None)
    query, keys, *_ = (value.requires_grad_() for value in inputs.values())
    center = (normal(2, 2) + 1).requires_grad_() if options else None
    rules = center, tensor([4, 2]), None, normal(2, 2, 4) > -1 if options else None, None, 2, 1.0 * options, 0.5
    operands = query, keys, inputs.get("values"), inputs.get("v"), *rules
    torch.library.opcheck(torch.ops.luong_fused.attend, (*operands, options, backend))

    operands = [x.detach() if isinstance(x, torch.Tensor) else x for x in operands]
    context, _, probabilities = torch.ops.luong_fused.attend(*operands, True, backend)
    needs = [x is not None for x in operands[:5]] + [False] * 3
    torch.library.opcheck(
        torch.ops.luong_fused.attend_backward,
        (probabilities, torch.randn_like(context), None, needs, *operands, True, backend),
    )
