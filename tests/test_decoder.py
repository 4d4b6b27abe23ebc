"""The whole decoder gives what the reference's literal loop gives, by every route."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import luong_fused
from benchmarks.decoder_accuracy import evaluate_decoder, judge_decoder, literal_decoder, random_state
from luong_fused import AttentionalState, AttentionDecoder, DecoderState, LocalAttention, LuongAttention
from luong_fused.core import call_guard
from luong_fused.decoding import forward

from .cases import DEVICE, DTYPES, Allocations, assert_passed, assert_same, make_decoder, normal, tensor

pytestmark = pytest.mark.decoder
WIDE = torch.float64
STYLES = ["input-feeding", "luong", "bahdanau"]
every_style = pytest.mark.parametrize("style", STYLES)


def create_decoder_batch(decoder, step_count=3, source_length=5, batch=2):
    dtype, width = next(decoder.parameters()).dtype, decoder._get_scorer().memory_size
    memory = normal(batch, source_length, width, dtype=dtype) * (6 / width) ** 0.5
    return normal(batch, step_count, 3, dtype=dtype), memory, random_state(decoder, memory)


def called(decoder, *args, **common):
    return decoder(*args, **common)


def stepped(decoder, inputs, memory, state, **common):
    step, actual = decoder.bind(memory, **common), []
    for row in inputs.unbind(1):
        *results, state = step(row, state)
        actual.append(results)
    return *(torch.stack(parts, 1) for parts in zip(*actual, strict=True)), state


def assert_literal(decoder, batch=None, function=called, **common):
    batch = batch or create_decoder_batch(decoder)
    assert_same(*(evaluate_decoder(f, decoder, *batch, **common) for f in (function, literal_decoder)))


@every_style
@pytest.mark.parametrize(("score", "cells"), [("dot", "G"), ("general", "LG"), ("concat", "GL"), ("both", "L")])
def test_every_style_score_and_cell(backend, style, score, cells):
    assert_literal(make_decoder(score, cells, style), lengths=[5, 3])


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("score", "cells"), [("general", "L"), ("concat", "GG")])
@pytest.mark.parametrize("batch", [2, 9], ids=["plain multiply-adds", "tensor cores"])
def test_the_accuracy_rule(backend, dtype, score, cells, batch):
    decoder = make_decoder(score, cells, dtype=dtype, width=20)
    assert_passed(
        judge_decoder(
            decoder, *create_decoder_batch(decoder, source_length=9, batch=batch), lengths=([9, 4] * batch)[:batch]
        )
    )


@pytest.mark.accuracy
@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("cells", "style", "dtype"),
    [
        ("LG", "input-feeding", torch.bfloat16),
        ("G", "context-feeding", torch.float32),
        ("L", "bahdanau", torch.float16),
    ],
    ids=str,
)
def test_split_k_gemms(triton_backend, monkeypatch, cells, style, dtype):
    """The tiles are chosen as if launches were free and the depths large, on widths that differ and fill no tile."""
    from luong_fused.kernels import config, gemm_config

    monkeypatch.setattr(gemm_config, "LAUNCH_CYCLES", -(10**9))
    monkeypatch.setattr(gemm_config, "MIN_K_PER_SPLIT", 16)
    monkeypatch.setattr(gemm_config, "MAX_SPLIT_K", 4)
    config.clear_launcher_caches()
    split, choose = [], gemm_config.configure_split_k_gemm
    monkeypatch.setattr(
        gemm_config, "configure_split_k_gemm", lambda *args: split.append(actual := choose(*args)) or actual
    )
    try:
        decoder = make_decoder("general", cells, style, dtype, 36)
        assert_passed(judge_decoder(decoder, *create_decoder_batch(decoder, 2, 3, 17)))
    finally:
        config.clear_launcher_caches()
    assert split and all(tiled.launcher.constants["FIRST"].split_k > 1 for tiled in split)


@pytest.mark.accuracy
@pytest.mark.parametrize(
    ("score", "style", "sizes", "width"),
    [
        ("general", "input-feeding", (2, 131, 1), 6),
        ("sum", "bahdanau", (2, 40, 1), 6),
        ("dot", "luong", (2, 2, 17), 70),
    ],
    ids=["long source", "location", "several tiles"],
)
@pytest.mark.sanitized
def test_sizes_beyond_one_tile(backend, score, style, sizes, width):
    decoder = make_decoder(score, "L", style, torch.float32, width)
    assert_passed(judge_decoder(decoder, *create_decoder_batch(decoder, *sizes)))


@pytest.mark.parametrize("history", ["last", "sum"])
def test_the_other_histories(backend, history):
    assert_literal(make_decoder(history, "G"))


@pytest.mark.parametrize("function", [called, stepped])
@pytest.mark.sanitized
def test_masks_values_and_poisoned_padding(backend, function):
    decoder = make_decoder("concat", "G", combine="add")
    inputs, memory, state = create_decoder_batch(decoder, batch=3)
    common = {"lengths": [5, 3, 0], "key_padding_mask": tensor([[False, True, False, False, False]] * 3), "scale": 0.5}
    expected = evaluate_decoder(literal_decoder, decoder, inputs, memory, state, values=memory.cos(), **common)
    memory[1, 3:] = memory[2] = torch.nan
    assert_same(evaluate_decoder(function, decoder, inputs, memory, state, values=memory.cos(), **common), expected)


@every_style
@pytest.mark.parametrize("hooked", [False, True])
def test_a_mask_for_each_step(backend, style, hooked):
    decoder = make_decoder("dot", "G", style)
    if hooked:
        decoder.cells[0].register_forward_hook(lambda *_: None)
    assert_literal(decoder, mask=normal(2, 3, 5) > -0.5)


def test_cells_without_biases_and_an_added_state_that_projects(backend):
    like = {"device": DEVICE, "dtype": WIDE}
    cells = [nn.LSTMCell(8, 4, False, **like), nn.GRUCell(4, 6, False, **like)]
    assert_literal(AttentionDecoder(cells, LuongAttention("dot", 6), AttentionalState(6, 6, 5, "add", **like)))


class Draws(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.factors = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is nn.functional.dropout:
            self.factors.append(result.transpose(0, 1))
        return result


@every_style
@pytest.mark.parametrize("hooked", [False, True])
def test_dropout_given_the_same_masks(backend, style, hooked):
    decoder = make_decoder("general", "LG", style, dropout=0.3)
    if hooked:
        decoder.attentional_state.register_forward_hook(lambda *_: None)
    batch = create_decoder_batch(decoder)
    with Draws() as draws:
        actual = evaluate_decoder(called, decoder, *batch)
    assert len(draws.factors) == 2 and not draws.factors[0].all() and not actual["outputs"].all()
    assert_same(actual, evaluate_decoder(literal_decoder, decoder, *batch, factors=draws.factors))
    assert_literal(decoder.eval())


def test_dropout_on_the_weights(backend):
    decoder = make_decoder("both", "G")
    decoder.attention.dropout_p = 0.3
    inputs, memory, _ = create_decoder_batch(decoder)

    def loss(memory):
        torch.manual_seed(1)
        outputs, weights, _ = decoder(inputs, memory)
        assert not weights.all()
        return outputs, weights

    assert gradcheck(loss, memory.requires_grad_(), fast_mode=True, atol=1e-7, rtol=1e-6, check_undefined_grad=False)


@every_style
def test_finite_differences(backend, style):
    decoder = make_decoder("concat", "L" if style == "bahdanau" else "G", style, width=3)
    inputs, memory, state = create_decoder_batch(decoder, 2, 3, 1)

    def run(inputs, memory, hidden, *parameters):  # gradcheck changes the parameters in place
        outputs, weights, last = decoder(inputs, memory, DecoderState(hidden), lengths=[2])
        return torch.cat([outputs.flatten(), weights.flatten(), last.hidden[0].flatten()])

    tensors = [x.requires_grad_() for x in (inputs, memory, state.hidden[0], *decoder.parameters())]
    assert gradcheck(run, tensors, fast_mode=True, atol=1e-7, rtol=1e-6)
    if backend == "torch":  # the second derivative is the reference's on both
        assert gradgradcheck(run, tensors, fast_mode=True, atol=1e-7, rtol=1e-6)


@every_style
@pytest.mark.parametrize("score", ["general", "both"])
def test_a_gradient_penalty(style, score):
    decoder = make_decoder(score, "LG", style)
    inputs, memory, state = create_decoder_batch(decoder)
    leaves = [memory.requires_grad_(), *decoder.parameters()]

    def penalised(function):
        loss = function(decoder, inputs, memory, state, lengths=[5, 2])[0].square().sum()
        return grad(sum(g.square().sum() for g in grad(loss, leaves, create_graph=True)), leaves)

    assert_same(penalised(called), penalised(literal_decoder))


@every_style
@pytest.mark.parametrize("result", ["weights", "hidden", "cell"])
def test_a_loss_on_one_result_and_some_inputs(backend, style, result):
    decoder = make_decoder("general", "L", style)
    decoder.attention.requires_grad_(False)
    inputs, memory, state = create_decoder_batch(decoder, 2)

    def gradients(function):
        _, weights, last = function(decoder, inputs, memory, state)
        loss = {"weights": weights, "hidden": last.hidden[0], "cell": last.cell[0]}[result].square().sum()
        return [grad(loss, decoder.cells[0].weight_hh, retain_graph=True) for _ in range(2)]

    assert_same(gradients(called), gradients(literal_decoder))


@every_style
@pytest.mark.parametrize("score", ["concat", "both"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, monkeypatch, request, style, score, mode):
    monkeypatch.setattr(forward, "INFERENCE_CHUNK_SIZE", 2)
    call_guard.clear_caches()
    request.addfinalizer(call_guard.clear_caches)
    decoder = make_decoder(score, "LG" if score == "concat" else "L", style)
    batch = create_decoder_batch(decoder)
    with mode():
        expected = literal_decoder(decoder, *batch)
        assert_same((stepped if mode is torch.inference_mode else called)(decoder, *batch), expected)


@every_style
@pytest.mark.parametrize("score", ["general", "both"])
def test_a_bound_step_with_gradients(style, score):
    assert_literal(make_decoder(score, "LG", style), function=stepped, lengths=[5, 3])


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize(("score", "beam"), [("dot", 9), ("both", 2)])
def test_a_beam_on_an_untiled_memory(backend, enabled, score, beam):
    decoder = make_decoder(score, "L")
    _, memory, _ = create_decoder_batch(decoder, batch=3)
    tiled, mask = memory[[2, 0]].repeat_interleave(beam, 0), normal(2, beam, 5) > -1
    inputs, state = normal(2 * beam, 1, 3, dtype=WIDE), random_state(decoder, tiled)
    lengths = tensor([2, 5]).repeat_interleave(beam)
    outputs, weights, last = literal_decoder(decoder, inputs, tiled, state, lengths=lengths, mask=mask.flatten(0, 1))

    def in_beams(x):
        return x.unflatten(0, (2, beam))

    with torch.set_grad_enabled(enabled):
        step = decoder.bind(memory, lengths=[5, 4, 2]).select([2, 0])
        actual = step(in_beams(inputs[:, 0]), state.map(in_beams), mask=mask)
    assert_same(actual, (in_beams(outputs[:, 0]), in_beams(weights[:, 0]), last.map(in_beams)))


def test_a_bound_step_follows_its_decoder():
    decoder = make_decoder()
    inputs, memory, state = create_decoder_batch(decoder)
    step = decoder.bind(memory)
    for _ in range(2):
        with torch.no_grad():
            assert_same(step(inputs[:, 0], state)[0], literal_decoder(decoder, inputs, memory, state)[0][:, 0])
        step(inputs[:, 0], state)[0].sum().backward()
        torch.optim.Adam(decoder.parameters(), 0.1, fused=True).step()
        decoder.attentional_state.output.weight = nn.Parameter(decoder.attentional_state.output.weight * 2)
    decoder.register_forward_hook(lambda _, args, results: (2 * results[0], *results[1:]))
    expected = decoder(inputs, memory, state)[0][:, 0]
    assert_same(step(inputs[:, 0], state)[0], expected)
    assert_same(step(inputs[:, :1], state.map(lambda tensor: tensor[:, None]))[0][:, 0], expected)


def test_the_state_in_every_form_and_a_sequence_in_two_parts():
    decoder = make_decoder("general", "L")
    inputs, memory, state = create_decoder_batch(decoder, 4)
    (hidden,), (cell,) = state.hidden, state.cell
    expected = literal_decoder(decoder, inputs, memory, state._replace(output=0 * state.output))
    for args in (DecoderState(hidden, cell), DecoderState(hidden[None], cell[None]), DecoderState([hidden], [cell])):
        assert_same(decoder(inputs, memory, args), expected)
    middle = decoder(inputs[:, :1], memory, DecoderState(hidden, cell))[2].detach()
    assert not middle.output.requires_grad
    assert_same(decoder(inputs[:, :0], memory, middle)[2], middle)
    assert_same(decoder(inputs[1:, 1:], memory[1:], middle.select([1]))[0], expected[0][1:, 1:])
    assert_same(decoder(inputs, memory), literal_decoder(decoder, inputs, memory, state.map(torch.zeros_like)))


@every_style
def test_time_first(backend, style):
    decoder = make_decoder("general", "G", style)
    twin = copy.deepcopy(decoder, {id(parameter): parameter for parameter in decoder.parameters()})
    twin.attention.batch_first = False

    def time_first(_, inputs, memory, state, **common):
        outputs, weights, last = twin(inputs.transpose(0, 1), memory.transpose(0, 1), state, **common)
        return outputs.transpose(0, 1), weights, last

    assert_literal(decoder, function=time_first, lengths=[5, 2])


@pytest.mark.parametrize("sizes", [(2, 0, 2), (2, 3, 0), (1, 1, 1)])
def test_sizes_of_zero_and_one(backend, sizes):
    decoder = make_decoder("concat", "L")
    assert_literal(decoder, create_decoder_batch(decoder, *sizes))


def test_without_weights_and_results_changed_in_place(backend):
    decoder = make_decoder()
    inputs, memory, state = create_decoder_batch(decoder, batch=1)
    outputs, weights, last = decoder(inputs, memory, state, need_weights=False)
    last.hidden[0].zero_()
    expected = 2 * literal_decoder(decoder, inputs, memory, state)[0]
    assert weights is None
    assert_same(*(grad(y.square().sum(), list(decoder.parameters())) for y in (outputs.mul_(2), expected)))


@pytest.mark.parametrize("function", [called, stepped])
def test_autocast(backend, function):
    exact = make_decoder("concat", "LG")
    inputs, memory, state = create_decoder_batch(exact)
    expected = evaluate_decoder(literal_decoder, exact, inputs, memory, state)
    narrow = copy.deepcopy(exact).float(), inputs.float(), memory.float(), state.map(torch.Tensor.float)
    actual = evaluate_decoder(torch.autocast(DEVICE, torch.bfloat16)(function), *narrow)
    assert (actual["outputs"].dtype, actual["last cell 0"].dtype) == (torch.bfloat16, torch.float32)
    for name, value in expected.items():
        assert (actual[name] - value).norm() < 0.06 * value.norm(), name  # a few roundings of 2^-8
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        assert (function(*narrow)[0] - expected["outputs"]).norm() < 0.03 * expected["outputs"].norm()


def _doubling(module):
    module.register_forward_hook(lambda _, args, result: 2 * result)


class ShiftedCell(nn.GRUCell):
    def forward(self, rows, hidden):
        return super().forward(rows + 1, hidden)


CHANGES = {
    "hook on a cell": lambda decoder: _doubling(decoder.cells[0]),
    "hook on the output layer": lambda decoder: _doubling(decoder.attentional_state.output),
    "weight norm": lambda decoder: nn.utils.parametrizations.weight_norm(decoder.cells[0], "weight_hh"),
    "pruned attention": lambda decoder: nn.utils.prune.l1_unstructured(decoder.attention, "weight", 0.5),
    "subclass": lambda decoder: setattr(decoder.cells[0], "__class__", ShiftedCell),
    "local attention": lambda decoder: setattr(decoder, "attention", LocalAttention(decoder.attention, "monotonic", 1)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_modules_that_are_not_plain_are_called(change):
    import torch.nn.utils.prune  # noqa: F401

    decoder = make_decoder("general", "G")
    change(decoder)

    def by_hand(decoder, inputs, memory, state):
        (hidden,), output, actual = state.hidden, state.output, []
        for t, row in enumerate(inputs.unbind(1)):
            hidden = decoder.cells[0](torch.cat([row, output], 1), hidden)
            context, weights = decoder.attention(hidden, memory, *[t][: isinstance(decoder.attention, LocalAttention)])
            output = decoder.attentional_state(hidden, context)
            actual.append((output, weights))
        return *(torch.stack(parts, 1) for parts in zip(*actual, strict=True)), DecoderState((hidden,), (None,), output)

    batch = create_decoder_batch(decoder)
    expected = evaluate_decoder(by_hand, decoder, *batch)
    for function in (called, stepped):
        assert_same(evaluate_decoder(function, decoder, *batch), expected)


def graph_size(result):
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(seen)


@every_style
@pytest.mark.parametrize("score", ["general", "both"])
def test_the_graph_does_not_grow_with_the_steps(style, score):
    decoder = make_decoder(score, "LL", style, dropout=0.1)
    short, long = (graph_size(decoder(*create_decoder_batch(decoder, step_count))[0]) for step_count in (20, 40))
    assert short == long


@pytest.mark.parametrize("style", ["input-feeding", "bahdanau"])
def test_without_gradients_only_the_results_grow_with_the_steps(style):
    decoder = make_decoder("concat", "LL", style, width=17)

    def large(step_count):
        batch = create_decoder_batch(decoder, step_count, batch=8)  # so that no entry of a buffer is padded
        with torch.no_grad(), Allocations() as made:
            decoder(*batch)
        return sum(size for size in made.sizes if size >= 8 * step_count * 3 and size != 2**20)

    # Each result is made time-first and then arranged, and so are the inputs.
    assert 0 < large(1024) - large(512) <= 512 * 8 * (2 * (16 + 5) + 3)


@pytest.mark.parametrize(("score", "style"), [("general", "input-feeding"), ("both", "bahdanau"), ("dot", "luong")])
def test_one_compiled_graph_serves_every_length(backend, score, style):
    torch.compiler.reset()
    decoder = make_decoder(score, "L", style)
    compiled = torch.compile(called, fullgraph=True, dynamic=True, backend="aot_eager")
    for attempt, (step_count, source_length) in enumerate([(4, 9), (5, 7)]):
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            assert_literal(
                decoder,
                create_decoder_batch(decoder, step_count, source_length),
                compiled,
                lengths=tensor([source_length, 2]),
            )


def test_compiled_code_does_not_unroll_the_stepwise_loop():
    torch.compiler.reset()
    decoder, graphs = make_decoder(), []
    decoder.cells[0].register_forward_hook(lambda *_: None)
    compiled = torch.compile(called, dynamic=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_literal(decoder, create_decoder_batch(decoder, 4), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_literal(decoder, create_decoder_batch(decoder, 9), compiled)
    assert not any("lstm" in code for code in graphs)
    torch.compiler.reset()
    assert_literal(decoder, function=torch.compile(called, fullgraph=True, backend="eager"))


class Outputs(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, inputs, memory):
        return self.decoder(inputs, memory)[0]


def test_an_exported_decoder_takes_any_length_and_trains():
    model = Outputs(make_decoder("concat"))
    shapes = {1: torch.export.Dim("steps", min=2)}, {1: torch.export.Dim("source")}
    with torch.no_grad():
        program = torch.export.export(model, create_decoder_batch(model.decoder, 4)[:2], dynamic_shapes=shapes)
    assert "luong_fused.decode" in program.graph_module.code
    inputs, memory, _ = create_decoder_batch(model.decoder, 6, 7)
    memory.requires_grad_()
    assert_same(*((y, grad(y.sum(), memory)) for y in (program.module()(inputs, memory), model(inputs, memory))))


def test_a_saved_state_loads_without_running_code(tmp_path):
    decoder = make_decoder("concat")
    state = decoder(*create_decoder_batch(decoder)[:2])[2].detach()
    torch.save(state, tmp_path / "state.pt")
    loaded = torch.load(tmp_path / "state.pt", weights_only=True)
    assert isinstance(loaded, DecoderState)
    assert_same(loaded.hidden, state.hidden)


def test_transforms_checkpointing_copies_and_the_reference_backend():
    model = Outputs(make_decoder("concat"))
    inputs, memory, _ = create_decoder_batch(model.decoder)
    expected = grad(model(inputs, memory.requires_grad_()).sum(), memory)[0]
    assert_same(torch.func.grad(lambda memory: model(inputs, memory).sum())(memory), expected)
    assert_same(grad(checkpoint(model, inputs, memory, use_reentrant=False).sum(), memory)[0], expected)
    saved = io.BytesIO()
    pickle.dump(model, saved)
    with luong_fused.use_backend("reference"):
        assert_same(grad(pickle.loads(saved.getvalue())(inputs, memory).sum(), memory)[0], expected)


def test_flops_are_those_of_the_literal_loop():
    decoder = make_decoder("dot", "LG")
    batch, counts = create_decoder_batch(decoder), []
    for function in (called, literal_decoder):
        inputs, memory, state = batch
        with FlopCounterMode(display=False) as counter:
            first = state.map(lambda tensor: tensor.requires_grad_())
            function(decoder, inputs.requires_grad_(), memory.requires_grad_(), first)[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def _parts(cell=(8, 6), query=6, state=(6, 6, 5)):
    return nn.GRUCell(*cell), LuongAttention("general", query, 6), AttentionalState(*state)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: AttentionDecoder(*_parts(query=7)),
            ValueError,
            "query_size must equal the top cell's hidden_size, 6, got 7",
        ),
        (lambda: AttentionDecoder(*_parts(state=(4, 6, 5))), ValueError, "attentional_state.query_size .* 6, got 4"),
        (lambda: AttentionDecoder(*_parts(cell=(4, 6))), ValueError, r"cells\[0\].input_size .* output's, 5, got 4"),
        (
            lambda: AttentionDecoder([nn.GRUCell(8, 3), nn.GRUCell(4, 6)], *_parts()[1:]),
            ValueError,
            r"cells\[1\].* 3, got 4",
        ),
        (lambda: AttentionDecoder(nn.RNN(8, 6), *_parts()[1:]), TypeError, r"cells must be .* got \['RNN'\]"),
        (lambda: AttentionDecoder(*_parts(), style="Luong"), ValueError, "style must be one of .* got 'Luong'"),
        (lambda: AttentionDecoder(*_parts(), dropout=2), ValueError, "dropout must be a number between 0 and 1, got 2"),
    ],
)
def test_parts_that_do_not_fit(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"inputs": normal(2, 4, 5)}, ValueError, r"inputs must have shape \[2, steps, 3\], got \[2, 4, 5\]"),
        ({"memory": normal(2, 5, 7)}, ValueError, "memory must have the width of .*context_size, 6, got 7"),
        ({"state": DecoderState(normal(3, 6))}, ValueError, r"state.hidden must have shape \[2, 6\], got \[3, 6\]"),
        (
            {"state": DecoderState(normal(2, 2, 6))},
            ValueError,
            "state.hidden must have an entry for each of the 1 cells, got 2",
        ),
        (
            {"state": normal(2, 6)},
            TypeError,
            r"state must be \(h, c\), a luong_fused.DecoderState or None, got Tensor",
        ),
        ({"mask": normal(2, 3, 5) > 0}, ValueError, r"mask must have shape \[2 or 1, 4 or 1, 5\], got \[2, 3, 5\]"),
    ],
)
def test_bad_call_raises_before_any_work(monkeypatch, change, error, message):
    decoder = make_decoder(dtype=torch.float32)
    monkeypatch.delattr(luong_fused.Step, "_prepare")
    with pytest.raises(error, match=message):
        decoder(**{"inputs": normal(2, 4, 3), "memory": normal(2, 5, 6)} | change)
