"""The decoder's styles, heads, cells and input lengths, beyond their results: storage, cost, modes and errors."""

import copy
import io
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.decoder_accuracy import evaluate_decoder, literal_decoder
from luong_fused import AttentionalState, AttentionDecoder, DecoderState, LocalAttention, LuongAttention, Window

from .cases import DEVICE, Allocations, assert_same, make_decoder, normal, tensor
from .test_decoder import called, create_decoder_batch, graph_size

pytestmark = pytest.mark.decoder
KINDS = {
    "input feeding": lambda **more: make_decoder("both", "LG", **more),
    "context feeding, nn.LSTM": lambda **more: make_decoder("concat", "nn.LSTM", "context-feeding", **more),
    "no head, bahdanau": lambda **more: make_decoder("general", "G", "bahdanau", combine=None, **more),
    "luong, nn.GRU": lambda **more: make_decoder("dot", "nn.GRU", "luong", combine="add", **more),
    "no head, luong": lambda **more: make_decoder("general", "L", "luong", combine=None, **more),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@every_kind
@pytest.mark.parametrize("caller", ["call", "no gradients", "hooked", "bound", "unroll", "input lengths"])
def test_results_share_no_storage(make, caller):
    decoder = make(dtype=torch.float32)
    if caller == "hooked":
        decoder.attention.register_forward_hook(lambda *_: None)
    for batch, step_count in itertools.product((1, 2), (0, 1, 3)):
        inputs, memory, state = create_decoder_batch(decoder, step_count, batch=batch)
        row = normal(batch, 3)
        with torch.set_grad_enabled(caller not in ("no gradients", "bound")):
            if caller == "bound":
                step = decoder.bind(memory)
                actual = step(row, step(row, state)[2])
            elif caller == "unroll":
                actual = decoder.unroll(row, memory, lambda *_, row=row: row, step_count, state)
            else:
                actual = decoder(
                    inputs, memory, state, input_lengths=[0] * batch if caller == "input lengths" else None
                )
        tensors = [x for x in tree_leaves((actual, state, inputs, memory)) if isinstance(x, torch.Tensor) and x.numel()]
        assert len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors), (batch, step_count)


@every_kind
def test_results_may_be_changed_before_the_backward_pass(make):
    def doubled(*args):
        return [x.mul_(2) if isinstance(x, torch.Tensor) else x.map(lambda part: part.mul_(2)) for x in called(*args)]

    def expected(*args):
        return [2 * x if isinstance(x, torch.Tensor) else x.map(lambda part: 2 * part) for x in literal_decoder(*args)]

    batch = create_decoder_batch(decoder := make(dtype=torch.float32))
    torch.testing.assert_close(*(evaluate_decoder(function, decoder, *batch) for function in (doubled, expected)))


@every_kind
@pytest.mark.parametrize("step_count", [1, 3])
@pytest.mark.parametrize("result", ["weights", "hidden"])
def test_a_parameter_that_no_used_result_needs_gets_none(backend, make, step_count, result):
    batch, unused = create_decoder_batch(decoder := make(), step_count), []
    for function in (called, literal_decoder):
        _, weights, last = function(decoder, *batch)
        loss = weights.square().sum() if result == "weights" else last.hidden[0].sum()
        gradients = (
            torch.autograd.grad(loss, list(decoder.parameters()), allow_unused=True) if loss.requires_grad else ()
        )
        unused.append([gradient is None for gradient in gradients])
    assert unused[0] == unused[1]


@every_kind
@pytest.mark.parametrize("how", [{}, {"input_lengths": [3, 1]}], ids=["whole", "input lengths"])
def test_autocast(backend, make, how):
    inputs, memory, state = create_decoder_batch(exact := make())
    expected = evaluate_decoder(literal_decoder, exact, inputs, memory, state, **how)
    narrow = copy.deepcopy(exact).float(), inputs.float(), memory.float(), state.map(torch.Tensor.float)
    actual = evaluate_decoder(torch.autocast(DEVICE, torch.bfloat16)(called), *narrow, **how)
    assert {actual[name].dtype for name in ("outputs", "weights", "last hidden 0")} == {torch.bfloat16}
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= 0.06 * value.norm(), name  # a few roundings of 2^-8


def test_an_rnn_stays_the_users_module_and_takes_its_own_state():
    for kind in ("nn.LSTM", "nn.GRU"):
        decoder = make_decoder("general", kind, "luong", combine=None)
        inputs, memory, _ = create_decoder_batch(decoder)
        assert {f"cells.{name}" for name in decoder.cells.state_dict()} < set(decoder.state_dict())
        first = decoder.cells(inputs.transpose(0, 1).flip(0))[1]
        hiddens, last = decoder.cells(inputs.transpose(0, 1), first)
        outputs, _, state = decoder(inputs, memory, first)
        assert_same(outputs[..., :6], hiddens.transpose(0, 1))
        assert_same(torch.stack(state.hidden), last[0] if kind == "nn.LSTM" else last)


def test_an_rnns_own_dropout_falls_between_its_layers():
    decoder = make_decoder("dot", "nn.GRU", "context-feeding", combine=None, dropout=0.5)
    inputs, memory, _ = create_decoder_batch(decoder, 1)

    def top():
        return decoder(inputs, memory)[2].hidden[1]

    assert torch.equal(top(), top())
    decoder.cells.dropout = 0.5
    assert not torch.equal(top(), top())
    decoder.cells.eval()
    assert torch.equal(top(), top())


@pytest.mark.skipif(DEVICE != "cpu", reason="PyTorch quantises for the CPU")
@pytest.mark.parametrize("cells", ["LG", "nn.LSTM", "nn.GRU"])
def test_quantised_cells_are_called(fallback_log, cells):
    decoder = make_decoder("dot", cells, dtype=torch.float32).eval()
    batch = create_decoder_batch(decoder)
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(
            decoder, {nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU, nn.Linear}
        )
    actual, expected = quantised(*batch), decoder(*batch)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)  # of 8-bit weights and inputs
    assert not torch.equal(actual[0], expected[0]) and "is not a plain" in fallback_log()[0]


@every_kind
def test_an_exported_step_takes_any_batch_and_can_be_saved(make):
    class OneStep(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = make()

        def forward(self, row, memory):
            return self.decoder.bind(memory)(row)

    def create_unroll_batch(size):
        return normal(size, 3, dtype=torch.float64), normal(size, 5, 6, dtype=torch.float64)

    model, any_size = OneStep(), {0: torch.export.Dim("batch")}
    with torch.no_grad():
        torch.export.save(
            torch.export.export(model, create_unroll_batch(2), dynamic_shapes=(any_size,) * 2), saved := io.BytesIO()
        )
        batch = create_unroll_batch(3)
        assert_same(torch.export.load(saved).module()(*batch), model(*batch))


@pytest.mark.parametrize("local", [False, True])
def test_windows_and_input_lengths_stay_in_one_node(local):
    decoder = make_decoder("general", "L", "context-feeding")
    if local:
        decoder.attention = LocalAttention(decoder.attention, "monotonic", 1)

    def size(step_count):
        window = None if local else Window(normal(2, step_count, dtype=torch.float64), 1, 1.0)
        return graph_size(
            decoder(*create_decoder_batch(decoder, step_count), window=window, input_lengths=[2, step_count])[0]
        )

    assert size(20) == size(40)


@pytest.mark.parametrize("attention", ["location", "local"])
def test_the_mask_of_a_single_step_still_hides_nan(backend, attention):
    decoder = make_decoder("both" if attention == "location" else "general", "G")
    if attention == "local":
        decoder.attention = LocalAttention(decoder.attention, "monotonic", 1)
    (inputs, memory, state), mask = create_decoder_batch(decoder, 1), tensor([[[1, 1, 1, 0, 0]]] * 2, torch.bool)
    keywords = {"mask": mask} | ({"lengths": [5, 5]} if attention == "local" else {})
    expected = evaluate_decoder(literal_decoder, decoder, inputs, memory, state, **keywords)
    memory[:, 3:] = torch.nan
    assert_same(evaluate_decoder(called, decoder, inputs, memory, state, **keywords), expected)


def _products(run):
    """The multiply-adds of the matrix products that `run` hands to PyTorch, on the route of eager calls."""
    total = []

    class Counting(Allocations):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function.__name__.partition(".")[0].rstrip("_") in ("mm", "addmm", "bmm"):
                total.append(arguments[-2].numel() * arguments[-1].shape[-1])
            return super().__torch_dispatch__(function, types, arguments, keywords)

    with Counting():
        run()
    return sum(total)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU takes every step")
@pytest.mark.parametrize("style", ["input-feeding", "context-feeding", "bahdanau"])
def test_a_cpu_skips_the_padded_steps(style):
    decoder, lengths = make_decoder("dot", "LG", style), [3, 20, 1, 8, 0, 12, 5, 2]
    batch = create_decoder_batch(decoder, 20, batch=8)
    whole, cut = (
        _products(lambda args=args: decoder(*batch, input_lengths=args)[0].sum().backward()) for args in (None, lengths)
    )
    assert cut <= 1.1 * whole * sum(lengths) / (20 * 8)


def test_an_added_state_multiplies_by_no_identity():
    decoder = make_decoder("dot", "G", combine="add")
    (inputs, memory, state), counts = create_decoder_batch(decoder), []
    for function in (called, literal_decoder):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            function(decoder, inputs, memory, state)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def _parts(style="context-feeding", **more):
    return {"cells": nn.GRUCell(9, 6), "attention": LuongAttention("dot", 6), "style": style} | more


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        (_parts("input-feeding"), ValueError, "attentional_state must be given, got None"),
        (_parts(attentional_state=nn.Linear(12, 6)), TypeError, "attentional_state must be .* got Linear"),
        (_parts(cells=nn.GRU(9, 6, bidirectional=True)), ValueError, "cells must run in one direction"),
        (_parts(cells=nn.LSTM(9, 8, proj_size=6)), ValueError, "cells must have no projection, .*proj_size=6"),
        (_parts(cells=[nn.GRU(9, 6)]), TypeError, r"cells must be .* got \['GRU'\]"),
        (_parts(cells=nn.GRU(9, 7, 2)), ValueError, "query_size must equal the top cell's hidden_size, 7, got 6"),
        (_parts(cells=nn.GRU(4, 6), attentional_state=AttentionalState(6, 6, 6)), ValueError, "context's, 6, got 4"),
    ],
)
def test_parts_that_do_not_fit(parts, error, message):
    with pytest.raises(error, match=message):
        AttentionDecoder(**parts)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input_lengths": [4, 5]}, ValueError, r"input_lengths must lie in \[0, 4\], .* input_lengths\[1\] = 5"),
        ({"input_lengths": [4]}, ValueError, "input_lengths must have one entry per sentence, 2, got 1"),
        ({"input_lengths": torch.ones(2)}, TypeError, "input_lengths must hold integers"),
        ({"inputs": normal(2, 1, 2, 3), "input_lengths": [1, 1]}, ValueError, "input_lengths needs inputs with three"),
        ({"state": DecoderState(context=normal(2, 5))}, ValueError, r"state.context must have shape \[2, 6\]"),
        ({"state": DecoderState(position=tensor([1]))}, ValueError, r"state.position must .* \[2\], got \[1\]"),
        ({"state": normal(2, 2, 6)}, TypeError, r"state must be \(h, c\), .* got Tensor"),
        ({"window": Window(normal(2, 3), 1)}, ValueError, r"window.center must have shape \[2\] or \[2, 4\]"),
        ({"values": normal(2, 5, 4)}, ValueError, r"inputs must have shape \[2, steps, 5\], got \[2, 4, 3\]"),
    ],
)
def test_a_bad_call_names_its_argument(change, error, message):
    decoder = make_decoder("dot", "nn.LSTM", "context-feeding", torch.float32, combine=None)
    with pytest.raises(error, match=message):
        decoder(**{"inputs": normal(2, 4, 3), "memory": normal(2, 5, 6)} | change)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has no threads to share among")
@pytest.mark.parametrize("threads", [2, 3, 4])
def test_narrow_gemms_are_split_among_threads(monkeypatch, threads):
    monkeypatch.setattr("luong_fused.backends.torch.cells.MIN_ELEMENTS_TO_SHARD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    batch = create_decoder_batch(decoder := make_decoder("concat", "LG"))
    assert_same(*(evaluate_decoder(function, decoder, *batch) for function in (called, literal_decoder)))


@pytest.mark.parametrize("alignment", ["monotonic", "predictive"])
def test_an_ambiguous_mask_of_a_single_step_is_refused_for_a_local_layer(alignment):
    decoder = make_decoder("general", "G")
    decoder.attention = LocalAttention(decoder.attention, alignment, 1).to(DEVICE, torch.float64)
    (inputs, memory, _), padding = create_decoder_batch(decoder, 4), tensor([[[1] * 5], [[1, 1, 0, 0, 0]]], torch.bool)
    expected, state = decoder(inputs, memory, mask=padding)[1][:, 3:], decoder(inputs[:, :3], memory, mask=padding)[2]
    with pytest.raises(ValueError, match=r"mask of shape \[2, 1, 5\] is ambiguous.*\[B, S\].*lengths"):
        decoder(inputs[:, 3:], memory, state, mask=padding)
    with pytest.raises(ValueError, match="ambiguous"):
        decoder.unroll(inputs[:, 3], memory, lambda *_: None, 1, state, mask=padding)
    assert_same(decoder(inputs[:, 3:], memory, state, mask=padding[:, 0])[1], expected)


@pytest.mark.parametrize("cell", ["L", "G"])
def test_a_single_cell_takes_its_own_state(cell):
    inputs, memory, state = create_decoder_batch(decoder := make_decoder("dot", cell, "luong"))
    own = (state.hidden[0], state.cell[0]) if cell == "L" else state.hidden[0]
    assert_same(decoder(inputs, memory, own), decoder(inputs, memory, state))


@pytest.mark.parametrize("position", [3, tensor([3, 1])], ids=["a number", "a tensor"])
def test_an_exported_decoder_fixes_no_size_and_no_position(position):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = make_decoder("general", "G")
            self.decoder.attention = LocalAttention(self.decoder.attention, "monotonic", 1)

        def forward(self, inputs, memory, mask, position):
            outputs, weights, state = self.decoder(inputs, memory, DecoderState(position=position), mask=mask)
            return outputs, weights, state.position

    def create_arguments(batch_size, step_count, source_length, position):
        inputs, memory, _ = create_decoder_batch(model.decoder, step_count, source_length, batch_size)
        return inputs, memory, normal(batch_size, step_count, source_length) > -1, position

    model, dynamic, is_number = Model(), torch.export.Dim.DYNAMIC, isinstance(position, int)
    shapes = *[dict.fromkeys(range(count), dynamic) for count in (2, 2, 3)], dynamic if is_number else {0: dynamic}
    program = torch.export.export(model, create_arguments(2, 4, 5, position), dynamic_shapes=shapes).module()
    arguments = create_arguments(7, 7, 7, 5 if is_number else torch.arange(7, device=DEVICE))
    assert_same(program(*arguments), model(*arguments))
