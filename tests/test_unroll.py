"""`decoder.unroll` as its callers use it. test_dispatch_paths.py holds each feature to the reference's loop."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import luong_fused
from benchmarks.measure import measure_peak_bytes
from luong_fused import LocalAttention
from luong_fused.decoding import unroll

from .cases import DEVICE, assert_same, make_decoder, normal, tensor

pytestmark = pytest.mark.decoder
BATCH, SOURCE, STEPS, LENGTHS, WIDE = 2, 5, 4, [5, 3], torch.float64


class Speller(nn.Module):
    """Feeds back the embedding of its likeliest token."""

    def __init__(self, *parts, dtype=WIDE, **more):
        super().__init__()
        self.decoder, like = make_decoder(*parts, dtype=dtype, **more), {"device": DEVICE, "dtype": dtype}
        self.embed = nn.Embedding(7, 3, **like)
        self.project = nn.Linear(5 if self.decoder.attentional_state else 12, 7, bias=False, **like)
        self.memory = nn.Parameter(normal(BATCH, SOURCE, 6, dtype=dtype))

    def first(self):
        return self.embed(tensor([0, 1]))

    def after(self, t, output):
        return self.embed((self.project(output).argmax(1) + t) % 7)

    def forward(self, steps=STEPS, next_input=None, **common):
        return self.decoder.unroll(
            self.first(), self.memory, next_input or self.after, steps, lengths=LENGTHS, **common
        )

    def forced(self, outputs):
        """The ordinary call, on the inputs that follow from `outputs`."""
        rows = [self.first(), *itertools.starmap(self.after, enumerate(outputs.detach().unbind(1)[:-1]))]
        return self.decoder(torch.stack(rows, 1), self.memory, lengths=LENGTHS)

    def create_stopping_callback(self, last):
        return lambda t, output: None if t == last else self.after(t, output)

    def add_gradients(self, results, **options):
        outputs, weights, state = results
        loss = outputs.sin().sum() + weights.square().sum() + state.hidden[0].cos().sum()
        return results, grad(loss, [self.embed.weight, self.memory, *self.decoder.parameters()], **options)

    def assert_is_the_ordinary_call(self, results):
        assert_same(self.add_gradients(results), self.add_gradients(self.forced(results[0])))


@pytest.fixture
def short_segments(monkeypatch):
    """Of 2, 2, 4, ... steps."""
    monkeypatch.setattr(unroll, "FIRST_SEGMENT_LENGTH", 2)


@pytest.mark.parametrize("style", ["input-feeding", "context-feeding", "luong", "bahdanau"])
def test_an_embedding_gets_its_gradient_and_the_choice_of_a_token_none(style, fallback_log):
    model = Speller("concat", "LG", style)
    model.assert_is_the_ordinary_call(model())
    model()[0].sum().backward()
    assert model.embed.weight.grad[2:].any() and model.project.weight.grad is None and fallback_log() == []


def test_a_frozen_decoder_passes_a_gradient_to_a_later_input_alone(short_segments):
    model, row = Speller().requires_grad_(False), normal(BATCH, 3, dtype=WIDE).requires_grad_()
    rows = [model.first(), model.first(), model.first(), row]
    actual = model(next_input=lambda t, output: rows[t + 1])[0]
    expected = model.decoder(torch.stack(rows, 1), model.memory, lengths=LENGTHS)[0]
    assert_same(grad(actual.sum(), row), grad(expected.sum(), row))


@pytest.mark.parametrize("last", [0, 1, 2], ids=["at once", "at a piece's end", "at the next one's start"])
def test_stopping_early(backend, short_segments, last):
    model = Speller("dot", "L")
    results = model(9, model.create_stopping_callback(last))
    assert results[0].shape[1] == last + 1
    model.assert_is_the_ordinary_call(results)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("n_taken", [30, 64, 65, 129])
def test_stopping_early_with_a_history_and_segments_of_full_length(n_taken, trains):
    model = Speller("both", "G", "context-feeding", combine=None)
    with torch.set_grad_enabled(trains):
        results = model(10**9, model.create_stopping_callback(n_taken - 1))
    assert results[1].shape == (BATCH, n_taken, SOURCE)
    model.assert_is_the_ordinary_call(results) if trains else assert_same(results, model.forced(results[0]))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("is_local", [False, True])
def test_memory_follows_the_steps_taken(trains, is_local):
    model = Speller(dropout=0.1)
    if is_local:
        model.decoder.attention = LocalAttention(model.decoder.attention, "monotonic", 1)
    with torch.set_grad_enabled(trains):
        modest, endless = (
            measure_peak_bytes(lambda n=n: model(n, model.create_stopping_callback(2))) for n in (64, 10**9)
        )
    assert 0 < endless <= modest


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_next_input_gets_each_output_but_the_last_detached(short_segments, steps):
    model, seen = Speller(), {}
    first = model()[2]
    outputs, weights, state = model(steps, lambda t, output: model.after(t, seen.setdefault(t, output)), state=first)
    assert outputs.shape == (BATCH, steps, 5) and weights.shape == (BATCH, steps, SOURCE)
    assert list(seen) == list(range(steps - 1)) and not any(output.requires_grad for output in seen.values())
    assert_same(tuple(seen.values()), outputs.unbind(1)[:-1])
    assert_same(state.output, outputs[:, -1] if steps else first.output)


def test_next_input_may_reuse_its_tensor(backend, short_segments):
    model, rows = Speller(), normal(BATCH, STEPS, 3, dtype=WIDE)
    reused, leaves = rows[:, 0].clone(), list(model.decoder.parameters())
    actual = model.decoder.unroll(reused, model.memory, lambda t, output: reused.copy_(rows[:, t + 1]), STEPS)[0]
    expected = model.decoder(rows, model.memory)[0]
    assert_same(*([outputs, *grad(outputs.sum(), leaves)] for outputs in (actual, expected)))


def test_next_input_may_run_the_same_decoder(backend):
    model = Speller()
    model.assert_is_the_ordinary_call(model(3, lambda t, output: model(2) and model.after(t, output)))


def _raising(row):
    raise KeyError("no such word")


FAULTS = {
    "an exception": (_raising, KeyError, "no such word"),
    "a shape": (lambda row: row[:, None], ValueError, r"shape \[2, 3\]"),
    "a batch": (lambda row: row[:1], ValueError, r"shape \[2, 3\]"),
    "a dtype": (lambda row: row.float(), (TypeError, ValueError), "float32"),
    "tokens": (lambda row: row.long(), (TypeError, ValueError), "int64"),
    "a device": (lambda row: row.to("meta"), (TypeError, ValueError), "meta"),
    "a list": (lambda row: row.tolist(), TypeError, "list"),
    "False": (lambda row: False, TypeError, "bool"),
}


@pytest.mark.parametrize("path", ["torch", "reference"])
@pytest.mark.parametrize(("spoil", "kind", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_fault_of_next_input_names_its_step(short_segments, path, spoil, kind, cause):
    model = Speller()
    with luong_fused.use_backend(path), pytest.raises(kind, match=cause) as raised:
        model(next_input=lambda t, output: spoil(model.first()) if t == 2 else model.first())
    assert raised.match("next_input at step 2")


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt, StopIteration])
def test_a_fault_leaves_the_decoder_and_the_modes_as_they_were(kind):
    def fail(t, output):
        raise kind

    model = Speller("dot", "G")
    with torch.autocast(DEVICE):
        with pytest.raises(kind):
            model(next_input=fail)
        assert torch.is_grad_enabled() and torch.is_autocast_enabled(DEVICE)
    model.assert_is_the_ordinary_call(model(2))


def test_a_parameter_that_next_input_changes_is_an_error():
    model = Speller()
    with pytest.raises(RuntimeError, match="next_input changed a parameter"):
        model(
            next_input=lambda t, output: (
                model.after(t, output) + model.decoder.cells[0].weight_hh.detach().add_(1)[0, 0]
            )
        )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
def test_next_input_runs_in_the_callers_modes(mode, autocast):
    def modes():
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled(DEVICE)

    model, seen = Speller("dot", "G", dtype=torch.float32), []
    with mode(), torch.autocast(DEVICE, torch.bfloat16, autocast):
        outputs = model(2, lambda t, output: seen.append((modes(), output.dtype)) or model.after(t, output))[0]
        assert seen == [(modes(), outputs.dtype)] and outputs.requires_grad == torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("backend", "dtypes"),
    [
        ("torch", (torch.bfloat16, torch.float32)),
        ("torch", (torch.float32, torch.bfloat16)),
        ("triton", (torch.float32, torch.bfloat16)),
    ],
    indirect=["backend"],
    ids=str,
)
def test_under_autocast_an_input_may_have_either_dtype(backend, dtypes):
    model, rows = Speller("dot", "G", dtype=torch.float32), normal(BATCH, 3, 3).requires_grad_()
    with torch.autocast(DEVICE, torch.bfloat16):
        first = rows[:, 0].to(dtypes[0])
        actual = model.decoder.unroll(first, model.memory, lambda t, output: rows[:, t + 1].to(dtypes[1]), 3)
        expected = model.decoder(rows, model.memory)
    # A few roundings of bfloat16, since the two sum their products in different orders.
    torch.testing.assert_close(actual, expected, rtol=0, atol=2**-6)
    gradients = (grad(results[0].sum(), [rows, model.memory]) for results in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=2**-5, atol=2**-6)


def test_time_first():
    model = Speller()
    (outputs, weights, state), decoder = model(), copy.deepcopy(model.decoder)
    decoder.attention.batch_first = False
    actual = decoder.unroll(model.first(), model.memory.transpose(0, 1), model.after, STEPS, lengths=LENGTHS)
    assert_same(actual, (outputs.transpose(0, 1), weights, state))


def test_without_weights(short_segments):
    model = Speller()
    outputs, _, state = model()
    assert_same(model(need_weights=False), (outputs, None, state))


@pytest.mark.parametrize("alignment", ["monotonic", "predictive"])
def test_local_attention(short_segments, fallback_log, alignment):
    model = Speller()
    model.decoder.attention = LocalAttention(model.decoder.attention, alignment, 1).to(DEVICE, WIDE)
    results = model(9, model.create_stopping_callback(2))
    slow = "a decoder calls its modules step by step, because its attention predicts each window from the query"
    assert fallback_log() == [slow] * (alignment == "predictive")
    model.assert_is_the_ordinary_call(results)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_the_dropout(short_segments, use_reentrant):
    def gradients(call):
        torch.manual_seed(1)
        model.zero_grad()
        call(lambda scale: scale * model()[0], model.memory[0, 0, 0]).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    model = Speller("concat", "LG", dropout=0.3)
    expected = gradients(lambda function, scale: function(scale))
    assert_same(gradients(lambda *args: checkpoint(*args, use_reentrant=use_reentrant)), expected)


def test_backward_twice_and_double_backward(short_segments):
    def second_order(results):
        plain = model.add_gradients(results, retain_graph=True)[1]
        first = model.add_gradients(results, create_graph=True)[1]
        assert_same(first, plain)
        return grad(sum(gradient.square().sum() for gradient in first), [model.embed.weight, model.memory])

    model = Speller("general", "G")
    results = model(3)
    assert_same(second_order(results), second_order(model.forced(results[0])))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph):
    torch.compiler.reset()
    model = Speller("general", "G")
    actual = torch.compile(model, fullgraph=fullgraph, backend="aot_eager")(3)
    assert_same(model.add_gradients(actual), model.add_gradients(model(3)))


def test_a_compiled_model_may_stop_on_what_it_has_written():
    torch.compiler.reset()
    model = Speller("general", "G")
    last = model()[0][0, 2, 0].item()
    stop = lambda t, output: None if abs(output[0, 0] - last) < 1e-9 else model.after(t, output)  # noqa: E731
    assert_same(torch.compile(model, backend="aot_eager")(10**9, stop), model(3))


def test_an_exported_program_chooses_its_own_tokens():
    model = Speller("general", "G")
    program = torch.export.export(model, (3,)).module()
    program.load_state_dict((other := Speller("general", "G")).state_dict())
    assert_same(program(3), other(3))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"steps": -1}, ValueError, "steps must be an integer"),
        ({"steps": 2.0}, ValueError, "steps must be an integer"),
        ({"steps": True}, ValueError, "steps must be an integer"),
        ({"steps": None}, ValueError, "steps must be an integer"),
        ({"next_input": None}, TypeError, "next_input must be a function"),
        ({"next_input": lambda output: output}, TypeError, "next_input at step 0"),
        ({"first_input": [0, 1]}, TypeError, "first_input"),
        ({"first_input": torch.zeros(BATCH, 1, 3, dtype=WIDE, device=DEVICE)}, ValueError, "first_input"),
        (
            {"first_input": torch.zeros(BATCH, 3, dtype=torch.int64, device=DEVICE)},
            (TypeError, ValueError),
            "first_input",
        ),
        ({"memory": None}, TypeError, "memory"),
        ({"state": (None, None, None)}, TypeError, "state must be"),
        ({"lengths": [1]}, ValueError, "lengths"),
        ({"mask": torch.ones(BATCH, STEPS - 1, SOURCE, dtype=torch.bool, device=DEVICE)}, ValueError, "mask"),
        ({"mask": torch.ones(BATCH, STEPS + 1, SOURCE, dtype=torch.bool, device=DEVICE)}, ValueError, "mask"),
        ({"window": luong_fused.Window(torch.ones(BATCH, STEPS + 1, device=DEVICE), 1)}, ValueError, "window"),
        ({"input_lengths": [1, 2]}, TypeError, "input_lengths"),
    ],
)
def test_a_bad_argument_is_named(short_segments, change, kind, message):
    model = Speller()
    args = {"first_input": model.first(), "memory": model.memory, "next_input": model.after, "steps": STEPS}
    with pytest.raises(kind, match=message):
        model.decoder.unroll(**args | change)


@pytest.mark.parametrize("name", ["decoder.cells.0.weight_ih", "decoder.attention.weight", "memory", "embed.weight"])
def test_a_fused_optimizer_in_next_input_may_update_only_what_the_decoder_does_not_read(name):
    model = Speller()
    parameter = model.get_parameter(name)
    optimizer, parameter.grad = torch.optim.SGD([parameter], 0.5, fused=True), torch.ones_like(parameter)
    error = pytest.raises(RuntimeError, match="next_input changed a parameter")
    with contextlib.nullcontext() if name == "embed.weight" else error:
        assert model(next_input=lambda t, output: optimizer.step() or model.after(t, output))[0].shape[1] == STEPS


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_window_centers_are_read_once(short_segments, batch_size, is_hooked):
    decoder, inputs, memory = make_decoder(), normal(batch_size, 5, 3, dtype=WIDE), normal(batch_size, 9, 6, dtype=WIDE)
    if is_hooked:
        decoder.cells[0].register_forward_hook(lambda *_: None)
    window = luong_fused.Window(torch.zeros(batch_size, 5, device=DEVICE, dtype=WIDE), 1)
    expected = decoder(inputs, memory, window=window)

    def next_input(t, output):
        window.center.fill_(6)
        return inputs[:, t + 1]

    assert_same(decoder.unroll(inputs[:, 0], memory, next_input, 5, window=window), expected)
