"""Every feature of the decoder, through every route, against the reference's literal loop."""

import contextlib
import copy
import functools
import io
from typing import NamedTuple

import pytest
import torch
from torch.autograd import grad
from torch.utils._python_dispatch import TorchDispatchMode

import luong_fused
from benchmarks.decoder_accuracy import evaluate_decoder, literal_decoder, random_state
from luong_fused import LocalAttention, Window
from luong_fused.compat.machinery.probing import FixedDropout
from luong_fused.decoding import node, repeated_step, run, unroll
from luong_fused.decoding.run import DispatchPath

from .cases import DEVICE, assert_same, make_decoder, normal, tensor

BATCH, STEPS, SOURCE, WIDE = 3, 4, 5, torch.float64
LENGTHS, INPUT_LENGTHS = [5, 4, 2], [2, 4, 0]


def _make_monotonic(decoder):
    decoder.attention = LocalAttention(decoder.attention, "monotonic", 1)
    return decoder


def _create_step_masks():
    return tensor([[[1, 1, 0, 0, 0], [0, 1, 1, 1, 0], [1, 0, 0, 1, 1], [0, 1, 0, 0, 1]]] * BATCH, torch.bool)


def _create_centers(*shape):
    return 3 * normal(*shape, dtype=WIDE).abs().clamp(max=1)


# Each gives a decoder and the keywords of its call.
FEATURES = {
    "input feeding": lambda: (make_decoder("general", "LG"), {}),
    "context feeding": lambda: (
        make_decoder("concat", "GL", "context-feeding"),
        {"values": normal(3, 5, 6, dtype=WIDE)},
    ),
    "luong": lambda: (make_decoder("dot", "L", "luong", combine="add"), {"scale": 0.5}),
    "bahdanau": lambda: (make_decoder("dot", "LG", "bahdanau"), {}),
    "an added state": lambda: (make_decoder("concat", "G", combine="add"), {}),
    "no head, context feeding, nn.GRU": lambda: (make_decoder("last", "nn.GRU", "context-feeding", combine=None), {}),
    "no head, luong, nn.LSTM": lambda: (make_decoder("general", "nn.LSTM", "luong", combine=None), {}),
    "no head, bahdanau": lambda: (make_decoder("concat", "G", "bahdanau", combine=None), {}),
    "location, a mask for each step": lambda: (make_decoder("both", "G"), {"mask": _create_step_masks()}),
    "luong, a mask for each step": lambda: (make_decoder("concat", "G", "luong"), {"mask": _create_step_masks()}),
    "one window": lambda: (make_decoder("dot", "G"), {"window": Window(_create_centers(BATCH), 1)}),
    "a window for each step": lambda: (
        make_decoder("sum", "L"),
        {"window": Window(_create_centers(BATCH, STEPS), 1, 0.8)},
    ),
    "luong, a window for each step": lambda: (
        make_decoder("general", "G", "luong"),
        {"window": Window(_create_centers(BATCH, STEPS), 1, 0.8)},
    ),
    "local-m": lambda: (_make_monotonic(make_decoder("general", "G")), {}),
    "local-m, a mask for each step": lambda: (
        _make_monotonic(make_decoder("dot", "L", "bahdanau")),
        {"mask": _create_step_masks()},
    ),
    "dropout": lambda: (make_decoder("general", "LG", dropout=0.3), {}),
    "dropout, no head": lambda: (make_decoder("dot", "GL", "context-feeding", combine=None, dropout=0.3), {}),
    "input lengths": lambda: (make_decoder("both", "LG", dropout=0.3), {"input_lengths": INPUT_LENGTHS}),
    "input lengths, context feeding": lambda: (
        _make_monotonic(make_decoder("dot", "nn.LSTM", "context-feeding")),
        {"input_lengths": INPUT_LENGTHS},
    ),
    "input lengths, luong": lambda: (make_decoder("concat", "L", "luong"), {"input_lengths": INPUT_LENGTHS}),
    "input lengths, bahdanau": lambda: (
        make_decoder("concat", "G", "bahdanau", combine=None),
        {"input_lengths": INPUT_LENGTHS, "window": Window(_create_centers(BATCH, STEPS), 1, 0.8)},
    ),
}


def called(decoder, inputs, memory, state, **common):
    return decoder(inputs, memory, state, **common)


def _select_step_options(common, t):
    """The keywords of a call on step `t` alone."""
    own, window = dict(common), common.get("window")
    if "mask" in common:
        own["mask"] = common["mask"][:, t : t + 1]
    if window is not None and window.center.dim() == 2:
        own["window"] = window._replace(center=window.center[:, t])
    if "input_lengths" in common:
        own["input_lengths"] = (torch.as_tensor(common["input_lengths"]) > t).long()
    return own


def _join_steps(steps, state):
    return *(torch.stack(parts, 1) for parts in zip(*steps, strict=True)), state


def run_one_step_at_a_time(decoder, inputs, memory, state, **common):
    steps, lengths = [], torch.as_tensor(common.get("input_lengths", [STEPS] * BATCH), device=DEVICE)
    for t in range(STEPS):
        before = state.output
        output, weights, state = decoder(inputs[:, t : t + 1], memory, state, **_select_step_options(common, t))
        if before is not None:  # only input feeding reads the output that it is given
            state = state._replace(output=state.output.where(lengths[:, None] > t, before))
        steps.append((output[:, 0], weights[:, 0]))
    return _join_steps(steps, state)


def bound(decoder, inputs, memory, state, mask=None, beam=False, **common):
    """With `beam`, on two copies of each row."""
    step, steps, rows = decoder.bind(memory, **_select_step_options(common, 0)), [], inputs.unbind(1)
    if beam:
        state, rows = state.map(lambda x: torch.stack([x, x], 1)), [torch.stack([row, row], 1) for row in rows]
    for t, row in enumerate(rows):
        if "window" in common and common["window"].center.dim() == 2:
            step = decoder.bind(memory, **_select_step_options(common, t))
        *results, state = step(row, state, mask=None if mask is None else mask[:, t])
        steps.append([result[:, 1] for result in results] if beam else results)
    return _join_steps(steps, state.map(lambda x: x[:, 1]) if beam else state)


def unrolled(decoder, inputs, memory, state, **common):
    seen = []

    def next_input(t, output):
        seen.append(output.clone())
        output.fill_(torch.nan)
        return inputs[:, t + 1]

    outputs, weights, state = decoder.unroll(inputs[:, 0], memory, next_input, STEPS, state, **common)
    assert_same(torch.stack(seen, 1), outputs[:, :-1].detach())
    return outputs, weights, state


def hooked(function, part):
    def run(decoder, *args, **common):
        with contextlib.ExitStack() as hooks:
            for module in decoder.get_submodule(part).modules():
                hooks.enter_context(module.register_forward_hook(lambda *_: None))
            return function(decoder, *args, **common)

    return run


def within(context, function=called):
    def run(*args, **common):
        with context():
            return function(*args, **common)

    return run


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **(keywords or {}))


class _Recording(torch.autograd.Function):
    """Passes a gradient on with gradients enabled, so that the backward pass before it runs as under create_graph."""

    @staticmethod
    def forward(ctx, run, *leaves):
        with torch.enable_grad():
            ctx.leaves, ctx.results = leaves, run()
        return tuple(result.detach() for result in ctx.results)

    @staticmethod
    def backward(ctx, *d_results):
        return None, *grad(ctx.results, ctx.leaves, d_results, create_graph=True, allow_unused=True)


def run_with_create_graph(decoder, inputs, memory, state, **common):
    leaves, actual = [inputs, memory, *decoder.parameters()], []
    state.map(lambda x: leaves.append(x) or x)
    leaves += [x for x in (common.get("values"), getattr(common.get("window"), "center", None)) if x is not None]

    def run():
        actual[:] = decoder(inputs, memory, state, **common)
        flat = [*actual[:2]]
        actual[2].map(lambda x: x.is_floating_point() and flat.append(x))
        return flat

    results = iter(_Recording.apply(run, *(leaf for leaf in leaves if leaf.requires_grad)))
    return next(results), next(results), actual[2].map(lambda x: next(results) if x.is_floating_point() else x)


def compiled(*args, **common):
    torch.compiler.reset()
    return torch.compile(called, fullgraph=True, backend="aot_eager")(*args, **common)


def exported(decoder, inputs, memory, state, window=None, **common):
    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = decoder

        def forward(self, inputs, memory, state, center, common):
            return self.decoder(inputs, memory, state, window=window and window._replace(center=center), **common)

    common |= {name: tensor(value) for name, value in common.items() if isinstance(value, list)}
    args = inputs, memory, state, window and window.center, common
    torch.export.save(torch.export.export(Whole(), args), saved := io.BytesIO())
    loaded = torch.export.load(saved).module()
    return torch.func.functional_call(loaded, dict(Whole().named_parameters()), args)


class Caller(NamedTuple):
    function: object
    path: DispatchPath | None  # None: it is traced
    trains: bool = True


CALLERS = {
    "node": Caller(called, DispatchPath.NODE),
    "loop without gradients": Caller(called, DispatchPath.NODE, False),
    "one step at a time": Caller(run_one_step_at_a_time, DispatchPath.NODE),
    "bound step": Caller(bound, DispatchPath.NODE, False),
    "bound beam": Caller(functools.partial(bound, beam=True), DispatchPath.NODE, False),
    "bound beam, hooked decoder": Caller(hooked(functools.partial(bound, beam=True), ""), DispatchPath.MODULES, False),
    "bound step with gradients": Caller(bound, DispatchPath.MODULES),
    "unroll": Caller(unrolled, DispatchPath.NODE),
    "unroll without gradients": Caller(unrolled, DispatchPath.NODE, False),
    "unroll, hooked cells": Caller(hooked(unrolled, "cells"), DispatchPath.MODULES),
    "unroll, dispatch mode": Caller(within(Passing, unrolled), DispatchPath.REFERENCE),
    "hooked cells": Caller(hooked(called, "cells"), DispatchPath.MODULES),
    "hooked attention": Caller(hooked(called, "attention"), DispatchPath.MODULES),
    "reference backend": Caller(within(lambda: luong_fused.use_backend("reference")), DispatchPath.REFERENCE),
    "forward AD": Caller(within(torch.autograd.forward_ad.dual_level), DispatchPath.REFERENCE),
    "create_graph": Caller(run_with_create_graph, DispatchPath.NODE),
    "dispatch mode": Caller(within(Passing), DispatchPath.REGISTERED_OP),
    "torch.compile": Caller(compiled, None),
    "torch.export": Caller(exported, None),
}
# Tracing and interpreting are slow, so these take the features that differ most.
TRACED = "no head, context feeding, nn.GRU", "input lengths, context feeding", "luong, a window for each step"
ON_TRITON = {"node": FEATURES, "unroll": ("dropout", "no head, bahdanau"), "bound beam": ("local-m", "context feeding")}
CASES = [
    pytest.param(
        feature,
        caller,
        backend,
        id=f"{feature}-{caller}-{backend}",
        marks=[pytest.mark.accuracy] * (backend != "torch"),
    )
    for caller, (_, path, _) in CALLERS.items()
    for backend, features in [
        ("torch", FEATURES if path else TRACED),
        *((name, ON_TRITON.get(caller, ())) for name in ("triton", "triton-separate")),
    ]
    for feature in features
    if not (feature.startswith("input lengths") and caller.startswith(("bound", "unroll")))  # which take none
]


@pytest.fixture
def selected_paths(monkeypatch):
    taken, select = [], run.select_dispatch_path
    for module in (run, unroll):
        monkeypatch.setattr(
            module,
            "select_dispatch_path",
            lambda *args, **kwargs: taken.append(path := select(*args, **kwargs)) or path,
        )
    run_single_step = repeated_step.run_single_step  # which a guard selects, in place of the node
    monkeypatch.setattr(
        repeated_step, "run_single_step", lambda *args: taken.append(DispatchPath.NODE) or run_single_step(*args)
    )
    return taken


def _create_fixed_masks(decoder):
    """What `FixedDropout` multiplies by."""
    if not decoder.dropout:
        return {}
    widths = [cell.hidden_size for cell in decoder.cells]
    widths[-1] = decoder.attentional_state.output.out_features if decoder.attentional_state else 2 * widths[-1]
    ones = [torch.ones(BATCH, STEPS, width, device=DEVICE, dtype=WIDE) for width in widths]
    with FixedDropout():
        return {"factors": [torch.nn.functional.dropout(one, decoder.dropout) for one in ones]}


@pytest.mark.parametrize(("feature", "caller", "backend"), CASES, indirect=["backend"])
def test_every_feature_on_every_dispatch_path(feature, caller, backend, request, monkeypatch):
    (decoder, common), (function, path, trains) = FEATURES[feature](), CALLERS[caller]
    taken = request.getfixturevalue("selected_paths") if path else None
    monkeypatch.setattr(unroll, "FIRST_SEGMENT_LENGTH", 1)
    inputs, memory = normal(BATCH, STEPS, 3, dtype=WIDE), normal(BATCH, SOURCE, 6, dtype=WIDE)
    memory[2, 2:], common["lengths"], state = torch.nan, LENGTHS, random_state(decoder, memory)
    if "input_lengths" in common:
        inputs[0, 2:] = inputs[2] = torch.nan

    def compute_results(function, **more):
        if trains:
            return evaluate_decoder(function, decoder, inputs, memory, state, **common, **more)
        with torch.no_grad():
            return function(decoder, inputs, memory, state, **common, **more)

    expected = compute_results(literal_decoder, **_create_fixed_masks(decoder))
    with FixedDropout() if decoder.dropout else contextlib.nullcontext():
        actual = compute_results(function)
    assert_same(actual, expected)
    assert taken is None or set(taken) == {path}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("cells", "change", "uses_pytorch"),
    [
        ("nn.LSTM", {}, True),
        ("LL", {}, True),
        ("LG", {}, False),
        ("LL", {"input_lengths": INPUT_LENGTHS}, False),
    ],
)
def test_a_cpu_runs_float32_lstms_alone_through_pytorch(monkeypatch, cells, change, uses_pytorch, trains):
    calls, run_lstm = [], node.run_pytorch_lstm
    monkeypatch.setattr(node, "run_pytorch_lstm", lambda call: calls.append(call) or run_lstm(call))
    decoder = make_decoder("general", cells, "luong", torch.float32, dropout=0.3 * (cells != "nn.LSTM"))
    inputs, memory = normal(BATCH, STEPS, 3), normal(BATCH, SOURCE, 6)
    state, factors = random_state(decoder, memory), _create_fixed_masks(decoder)
    compute_results = (
        evaluate_decoder if trains else torch.no_grad()(lambda function, *args, **more: function(*args, **more))
    )
    with FixedDropout():
        actual = compute_results(called, decoder, inputs, memory, state, **change)
    torch.testing.assert_close(
        actual, compute_results(literal_decoder, decoder, inputs, memory, state, **change, **factors)
    )
    assert len(calls) == (uses_pytorch and DEVICE == "cpu")


def _swap_weights(decoder):
    decoder.cells[0].weight_hh = torch.nn.Parameter(decoder.cells[0].weight_hh * 2)


def _scale_bias(decoder):
    decoder.attentional_state.output.bias.mul_(3)


CHANGES = {
    "a parameter is replaced": _swap_weights,
    "a parameter is changed": _scale_bias,
    "dropout begins": lambda decoder: setattr(decoder, "dropout", 0.5),
    "the attention's dropout begins": lambda decoder: setattr(decoder.attention, "dropout_p", 0.5),
    "a hook is added": lambda decoder: decoder.cells[0].register_forward_hook(lambda _, args, result: 2 * result),
    "the attention becomes local": _make_monotonic,
    "the head is replaced": lambda decoder: setattr(decoder, "attentional_state", make_decoder().attentional_state),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_repeated_step_notices_each_change(change):
    decoder, memory, row = (
        make_decoder("concat", "G"),
        normal(BATCH, SOURCE, 6, dtype=WIDE),
        normal(BATCH, 3, dtype=WIDE),
    )
    step = decoder.bind(memory)
    before = step(row, state := step(row)[2])[0]
    change(decoder)
    for seed in range(2):
        torch.manual_seed(seed)
        actual = step(row, state)[0]
        torch.manual_seed(seed)
        assert_same(actual, decoder(row[:, None], memory, state)[0][:, 0])
        assert not torch.allclose(actual, before)


def test_a_repeated_step_follows_its_window_its_inputs_and_the_mode():
    decoder, memory, row = make_decoder("dot", "G"), normal(BATCH, SOURCE, 6, dtype=WIDE), normal(BATCH, 3, dtype=WIDE)
    window = Window(torch.zeros(BATCH, device=DEVICE), 0)
    with torch.no_grad():
        windowed, step = decoder.bind(memory, window=window), decoder.bind(memory)
        state = step(row, windowed(row)[2])[2]
        window.center.fill_(3)
        assert windowed(row, state)[1].argmax(1).tolist() == [3] * BATCH
        expected = step(row, state)[0]
        assert_same(step(row._neg_view().neg_()._neg_view().neg_(), state)[0], expected)
        assert_same(step(row, state._replace(output=(-state.output)._neg_view()))[0], expected)
        assert_same(step(row, state._replace(output=state.output.T.contiguous().T))[0], expected)
    assert step(row, state)[0].requires_grad


@pytest.mark.parametrize("score", ["dot", "general", "concat", "both"])
@pytest.mark.parametrize("caller", ["plain", "autocast", "hooked", "selected"])
def test_a_step_without_gradients_never_mixes_old_and_new_weights(backend, score, caller):
    decoder, memory = make_decoder(score, "G", dtype=torch.float32), normal(BATCH, SOURCE, 6, dtype=torch.bfloat16)
    memory, row = memory if caller == "autocast" else memory.float(), normal(BATCH, 3)
    if caller == "hooked":
        decoder.cells[0].register_forward_hook(lambda *_: None)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, caller == "autocast", cache_enabled=False):
        step = decoder.bind(memory)
        old = step(row, state := step(row)[2])[0]
        for changed in (memory, *decoder.parameters()):
            changed.data.copy_(torch.randn_like(changed))
        actual = (step.select(slice(None)) if caller == "selected" else step)(row, state)[0]
        new = decoder(row[:, None], memory, state)[0][:, 0]
    assert any(torch.allclose(actual, whole, atol=1e-5) for whole in (old, new)) and not torch.allclose(old, new)


def test_the_log_says_once_why_a_call_is_slow(fallback_log):
    decoder = make_decoder()
    batch = normal(BATCH, STEPS, 3, dtype=WIDE), normal(BATCH, SOURCE, 6, dtype=WIDE)
    decoder(*batch)
    assert fallback_log() == []
    decoder.bind(batch[1])(batch[0][:, 0])
    local = copy.deepcopy(decoder)
    local.attention = LocalAttention(local.attention)
    decoder.cells[0].register_forward_hook(lambda *_: None)
    for slow in (decoder, decoder, local):
        slow(*batch)
    assert [line.partition(", because ")[2] for line in fallback_log()] == [
        "it is a bound step that records gradients, which unroll does faster",
        "cells[0] has hooks",
        "its attention predicts each window from the query",
    ]
