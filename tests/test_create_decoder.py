"""`create_decoder` gives what a loop over the same modules gives, through every call that a decoder has."""

import copy
import dataclasses
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import dropout, linear

import luong_fused
from luong_fused import DecoderState, Location, create_decoder
from luong_fused.compat.machinery.probing import FixedDropout

from .cases import DEVICE, assert_same, normal, tensor
from .test_decoder import graph_size

pytestmark = pytest.mark.decoder
BATCH, STEPS, SOURCE, INPUT, HIDDEN, MEMORY, ATTENTION, OUTPUT, WIDE = 2, 3, 5, 3, 4, 6, 7, 5, torch.float64
LENGTHS = [5, 3]


class Model(nn.Module):
    """A decoder as a user writes it, with a `forward` through `create_decoder` beside its own loop."""

    def __init__(self, style, cell_type, score, keys="linear", output=True, location=False, **options):
        super().__init__()
        feedback = {"input-feeding": OUTPUT, "luong": 0}.get(style, MEMORY)
        self.style, self.options, self.cell = style, options, cell_type(INPUT + feedback, HIDDEN)
        self.query = nn.Linear(HIDDEN, ATTENTION)
        self.key = nn.Linear(MEMORY, ATTENTION)
        if keys == "module":
            self.key = nn.Sequential(self.key, nn.Tanh())
        self.score = nn.Linear(ATTENTION, 1) if score == "additive" else None
        self.output = nn.Linear(MEMORY + HIDDEN, OUTPUT) if output else None
        self.filters = nn.Conv1d(2, 3, 3, padding=1, bias=False) if location else None
        self.location = nn.Linear(3, ATTENTION, bias=False) if location else None
        self.to(DEVICE, WIDE)

    def create(self, **options):
        return create_decoder(
            self.cell,
            self.style,
            query_projection=self.query,
            key_projection=self.key,
            score_projection=self.score,
            location=self.filters and Location(self.filters.weight, self.location.weight),
            output_projection=self.output,
            training=self.training,
            **self.options | options,
        )

    def forward(self, inputs, memory):
        return self.create()(inputs, memory, lengths=LENGTHS)[:2]

    def run_loop(self, inputs, memory):
        is_padding = torch.arange(SOURCE, device=DEVICE) >= tensor(LENGTHS)[:, None]
        memory = memory.masked_fill(is_padding[..., None], 0)
        keys, history, results = self.key(memory), memory.new_zeros(BATCH, 2, SOURCE), []
        hidden, context, output = (memory.new_zeros(BATCH, width) for width in (HIDDEN, MEMORY, OUTPUT))
        cell_state = hidden
        masks = dropout(memory.new_ones(STEPS, BATCH, HIDDEN), self.options.get("recurrent_dropout", 0), self.training)

        def attend():
            query = self.query(hidden)[:, None]
            if self.score is None:
                scores = (query * keys).sum(2)
            else:
                term = 0 if self.filters is None else linear(self.filters(history).mT, self.location.weight)
                scores = self.score((query + keys + term).tanh())[..., 0]
            weights = scores.masked_fill(is_padding, -torch.inf).softmax(1)
            return (weights[:, None] @ memory)[:, 0], weights, torch.stack([weights, history[:, 1] + weights], 1)

        for row, mask in zip(inputs.unbind(1), masks, strict=True):
            if self.style == "bahdanau":
                context, weights, history = attend()
            parts = [row, *{"input-feeding": [output], "luong": []}.get(self.style, [context])]
            row = torch.cat(parts[::-1] if self.options.get("feedback_first") else parts, 1)
            if isinstance(self.cell, nn.LSTMCell):
                hidden, cell_state = self.cell(row, (hidden, cell_state))
            else:
                hidden = self.cell(row, hidden)
            hidden = hidden * mask
            if self.style != "bahdanau":
                context, weights, history = attend()
            output = torch.cat([hidden, context], 1)
            if self.output is not None:
                output = self.output(output if self.options.get("hidden_first") else torch.cat([context, hidden], 1))
                output = output.tanh()
            results.append((output, weights))
        return [torch.stack(parts, 1) for parts in zip(*results, strict=True)]


MODELS = {
    "bahdanau": lambda: Model("bahdanau", nn.GRUCell, "additive", output=False),
    "input feeding": lambda: Model("input-feeding", nn.LSTMCell, "dot", hidden_first=True, feedback_first=True),
    "luong, callable keys": lambda: Model("luong", nn.GRUCell, "dot", keys="module"),
    "location": lambda: Model(
        "context-feeding", nn.LSTMCell, "additive", "module", location=True, recurrent_dropout=0.3
    ),
}
every_model = pytest.mark.parametrize("create_model", MODELS.values(), ids=MODELS)


def create_batch():
    memory = normal(BATCH, SOURCE, MEMORY, dtype=WIDE)
    memory[1, 3:] = torch.nan
    return normal(BATCH, STEPS, INPUT, dtype=WIDE).requires_grad_(), memory.requires_grad_()


def compute_results(model, function, batch):
    with FixedDropout():
        outputs, weights = function(*batch)
    loss = outputs.sin().sum() + weights.square().sum()
    return outputs, weights, torch.autograd.grad(loss, [*batch, *model.parameters()])


def assert_matches_loop(model, function=None):
    batch = create_batch()
    assert_same(compute_results(model, function or model, batch), compute_results(model, model.run_loop, batch))


@every_model
def test_the_call_matches_the_loop(backend, create_model, fallback_log):
    assert_matches_loop(create_model())
    assert fallback_log() == []


@every_model
@pytest.mark.parametrize("how", ["unroll", "bind", "time-first", "reference", "torch.compile"])
def test_the_other_calls_match_the_loop(create_model, how):
    model = create_model().eval()

    def run(inputs, memory):
        if how == "unroll":
            return model.create().unroll(inputs[:, 0], memory, lambda t, _: inputs[:, t + 1], STEPS, lengths=LENGTHS)[
                :2
            ]
        if how == "time-first":
            decoder = model.create(batch_first=False)
            outputs, weights, _ = decoder(inputs.transpose(0, 1), memory.transpose(0, 1), lengths=LENGTHS)
            return outputs.transpose(0, 1), weights
        if how == "reference":
            with luong_fused.use_backend("reference"):
                return model(inputs, memory)
        step, state, results = model.create().bind(memory, lengths=LENGTHS), None, []
        for row in inputs.unbind(1):
            output, weights, state = step(row, state)
            results.append((output, weights))
        return [torch.stack(parts, 1) for parts in zip(*results, strict=True)]

    if how == "torch.compile":
        torch.compiler.reset()
        batch, compiled = create_batch(), torch.compile(model, fullgraph=True, backend="eager")
        assert_same(list(compiled(*batch)), model.run_loop(*batch))
        return
    assert_matches_loop(model, run)
    with torch.no_grad():
        assert_same(list(run(*(batch := create_batch()))), model.run_loop(*batch))


@pytest.mark.parametrize("name", ["cell", "query", "key", "score", "output"])
def test_a_hooked_module_is_called(name, fallback_log):
    model = Model("context-feeding", nn.GRUCell, "additive", location=True, recurrent_dropout=0.3)
    model.get_submodule(name).register_forward_hook(lambda module, args, result: 2 * result)
    assert_matches_loop(model)
    assert len(fallback_log()) == (name != "key")


@pytest.mark.skipif(DEVICE != "cpu", reason="PyTorch quantises for the CPU")
def test_quantised_modules_are_called():
    model, batch = MODELS["bahdanau"]().float(), [each.detach().float() for each in create_batch()]
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(model, {nn.GRUCell, nn.Linear})
    actual, expected = quantised(*batch), model(*batch)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)  # of 8-bit weights and inputs
    assert not torch.equal(actual[0], expected[0])


def test_a_joint_layer_is_split_and_a_score_bias_gets_zeros():
    model, joint = MODELS["bahdanau"](), nn.Linear(HIDDEN + MEMORY, ATTENTION, device=DEVICE, dtype=WIDE)
    with torch.no_grad():
        joint.weight.copy_(torch.cat([model.query.weight, model.key.weight], 1))
        joint.bias.copy_(model.query.bias + model.key.bias)
    projections = {
        "query_projection": (joint.weight[:, :HIDDEN], joint.bias),
        "key_projection": joint.weight[:, HIDDEN:],
    }
    decoder = create_decoder(model.cell, "bahdanau", score_projection=model.score.weight[0], **projections)
    batch = create_batch()
    assert_same(decoder(*batch, lengths=LENGTHS)[:2], model(*batch))
    assert torch.autograd.grad(model(*batch)[0].sum(), model.score.bias)[0] == 0


def test_it_is_immutable_adds_nothing_to_the_model_and_follows_its_parameters():
    model, batch = MODELS["input feeding"](), create_batch()
    keys, decoder = list(model.state_dict()), model.create()
    step = decoder.bind(batch[1], lengths=LENGTHS)
    for _ in range(2):
        assert_same(list(decoder(*batch, lengths=LENGTHS)[:2]), expected := model.run_loop(*batch))
        with torch.no_grad():
            assert_same(step(batch[0][:, 0])[0], expected[0][:, 0])
        model.load_state_dict(MODELS["input feeding"]().state_dict(), assign=True)
    assert list(model.state_dict()) == keys and not isinstance(decoder, nn.Module)
    with pytest.raises(dataclasses.FrozenInstanceError):
        decoder.dropout = 0.5


@every_model
def test_the_graph_does_not_grow_with_the_steps(create_model):
    model, memory = create_model(), create_batch()[1]
    assert len({graph_size(model(normal(BATCH, count, INPUT, dtype=WIDE), memory)[0]) for count in (20, 40)}) == 1


@pytest.mark.parametrize("beam", [1, 3])
def test_beam_search_takes_it(backend, beam):
    model, memory = MODELS["input feeding"]().eval(), create_batch()[1]
    embed, project = nn.Embedding(6, INPUT).to(DEVICE, WIDE), nn.Linear(OUTPUT, 6).to(DEVICE, WIDE)
    tokens, scores = luong_fused.beam_search(
        model.create(),
        memory,
        embed,
        project,
        start=0,
        end=1,
        max_length=STEPS,
        min_length=STEPS,
        beam=beam,
        lengths=LENGTHS,
    )
    best = tokens[:, 0]
    outputs, _ = model.run_loop(embed(nn.functional.pad(best[:, :-1], (1, 0))), memory)
    assert_same(scores[:, 0], project(outputs).log_softmax(2).gather(2, best[..., None]).sum((1, 2)).detach())


def test_dropout_follows_training():
    model, batch = MODELS["input feeding"](), create_batch()
    expected = model(*batch)
    model.options["dropout"] = 0.5
    assert not model(*batch)[0].all()
    assert_same(model.eval()(*batch), expected)


def test_an_rnn_module_takes_its_own_state():
    rnn, (inputs, memory) = nn.LSTM(INPUT, MEMORY, 2, batch_first=True).to(DEVICE, WIDE), create_batch()
    state = rnn(inputs.flip(1))[1]
    outputs, _, last = create_decoder(rnn, "luong")(inputs, memory, state, lengths=LENGTHS)
    hiddens, (_, cell_states) = rnn(inputs, state)
    assert isinstance(last, DecoderState)
    assert_same((outputs[..., :MEMORY], torch.stack(last.cell)), (hiddens, cell_states))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"style": "Luong"}, ValueError, "style must be one of .* got 'Luong'"),
        ({"style": "input-feeding"}, ValueError, "output_projection must be given, got None"),
        ({"cells": nn.Linear(3, 3)}, TypeError, r"cells must be .* got \['Linear'\]"),
        ({"query_projection": torch.tanh}, TypeError, r"query_projection must be an nn.Linear, a weight or \(weight"),
        ({"key_projection": (1, 2)}, TypeError, "key_projection must be .* or any callable, got tuple"),
        ({"query_projection": nn.Linear(5, 6)}, ValueError, r"query projection's weight must have shape \[6, 6\], got"),
        ({"key_projection": nn.Linear(6, 7)}, ValueError, "keys must have the query's width, 6, got 7"),
        ({"key_projection": lambda memory: memory[:, :2]}, ValueError, "result of key_projection must have shape"),
        ({"score_projection": nn.Linear(6, 2)}, ValueError, r"score_projection must have a weight of shape \[1, width"),
        (
            {"score_projection": nn.Linear(7, 1)},
            ValueError,
            r"score projection's weight must have shape \[6\], got \[7",
        ),
        ({"output_projection": nn.Linear(7, 5)}, ValueError, r"output projection's weight must have shape \[5, 12\]"),
        ({"location": Location(torch.ones(2, 2, 3), torch.ones(6, 2))}, ValueError, "needs score_projection"),
        ({"dropout": 0.1}, ValueError, "training must be given with dropout=0.1"),
        ({"recurrent_dropout": 2, "training": True}, ValueError, "recurrent_dropout must be a number between 0 and 1"),
        ({"cells": nn.GRU(3, 6, 2), "recurrent_dropout": 0.1, "training": True}, ValueError, "a GRU with 2 layers"),
        (
            {"cells": [nn.GRUCell(3, 5), nn.GRUCell(4, 6)]},
            ValueError,
            r"cells\[1\].weight_ih must have shape \[18, 5\]",
        ),
    ],
)
def test_parts_that_do_not_fit_are_named(change, error, message):
    with pytest.raises(error, match=message):
        decoder = create_decoder(**{"cells": nn.GRUCell(3, 6), "style": "luong"} | copy.copy(change))
        decoder(torch.zeros(2, 4, 3), torch.zeros(2, 5, 6))


@pytest.mark.parametrize("allow_rnn", [False, True])
def test_a_decoder_over_an_lstm_compiles(allow_rnn):
    model = Model("input-feeding", nn.LSTM, "additive")
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=allow_rnn):
        batch, compiled = create_batch(), torch.compile(model, fullgraph=allow_rnn, backend="eager")
        assert_same(compiled(*batch), model(*batch))
