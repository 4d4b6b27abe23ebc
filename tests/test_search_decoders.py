"""A search on each kind of decoder and first state gives the scores and weights that the ordinary call gives."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from luong_fused import LocalAttention, beam_search

from .cases import DEVICE, assert_same, make_decoder, normal, tensor

BATCH, LENGTHS, END, MAX_LENGTHS = 3, [5, 4, 2], 1, [4, 1, 3]


def add_local_attention(decoder):
    decoder.attention = LocalAttention(decoder.attention, "monotonic", 1)
    return decoder


def create_prompt_state(decoder, memory):
    prompt = normal(BATCH, 3, 3, dtype=memory.dtype)
    return decoder(prompt, memory, lengths=LENGTHS, input_lengths=[1, 3, 0])[2]


def create_rnn_state(decoder, memory):
    with torch.autocast(DEVICE, enabled=False):  # oneDNN has no bfloat16 LSTM on a CPU without AVX-512
        state = decoder.cells(normal(2, BATCH, decoder.cells.input_size, dtype=memory.dtype))[1]
    dtype = torch.get_autocast_dtype(DEVICE) if torch.is_autocast_enabled(DEVICE) else memory.dtype
    return tree_map(lambda part: part.to(dtype), state)


# The arguments of `make_decoder`, whether its attention is local, and what gives the first state.
KINDS = {
    "nn.LSTM and its own state": (("general", "nn.LSTM"), {}, False, create_rnn_state),
    "nn.GRU and its own state, no output projection": (
        ("dot", "nn.GRU", "context-feeding"),
        {"combine": None},
        False,
        create_rnn_state,
    ),
    "local-m": (("concat", "G", "bahdanau"), {"combine": None}, True, lambda *_: None),
    "local-m after input lengths": (("dot", "L", "context-feeding"), {}, True, create_prompt_state),
    "location after input lengths": (("both", "G"), {}, False, create_prompt_state),
}


def search_and_force(kind, beam, dtype):
    parts, keywords, is_local, make_state = KINDS[kind]
    decoder, like = make_decoder(*parts, dtype=dtype, **keywords), {"device": DEVICE, "dtype": dtype}
    decoder, memory = add_local_attention(decoder) if is_local else decoder, normal(BATCH, 5, 6, dtype=dtype)
    embed, project = nn.Embedding(6, 3, **like), nn.Linear(5 if decoder.attentional_state else 12, 6, **like)
    common = {"state": make_state(decoder, memory), "lengths": LENGTHS}
    project.bias.data[END] = -torch.inf
    tokens, *actual = beam_search(
        decoder,
        memory,
        embed,
        project,
        start=0,
        end=END,
        beam=beam,
        max_length=MAX_LENGTHS,
        need_weights=True,
        **common,
    )
    tokens, is_live = tokens[:, -1], torch.arange(4, device=DEVICE) < tensor(MAX_LENGTHS)[:, None]
    inputs = embed(nn.functional.pad(tokens[:, :-1], (1, 0)))
    outputs, weights, _ = decoder(inputs, memory, input_lengths=MAX_LENGTHS, **common)
    scores = project(outputs).to(dtype).log_softmax(2).gather(2, tokens[..., None])[..., 0].where(is_live, 0).sum(1)
    return [result[:, -1] for result in actual], [scores, weights]


@pytest.fixture(autouse=True)
def _drop_finished_sentences(monkeypatch):
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(f"luong_fused.decoding.search.MIN_DROPPED_ON_{device}", 1)


@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind, beam):
    assert_same(*search_and_force(kind, beam, torch.float64))


@pytest.mark.decoder
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_the_device(triton_backend, kind):
    assert_same(*search_and_force(kind, 2 if "lengths" in kind else 1, torch.float64))


def test_the_host_loops_kernel_reorders_each_rows_position_and_context(triton_backend, monkeypatch):
    monkeypatch.setattr("luong_fused.decoding.search._create_device_steps", lambda *_: None)
    assert_same(*search_and_force("local-m after input lengths", 2, torch.float64))


@pytest.mark.parametrize("kind", KINDS)
def test_under_autocast(kind):
    with torch.autocast(DEVICE, torch.bfloat16):
        actual, expected = search_and_force(kind, 3, torch.float32)
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2**-6)


@pytest.mark.parametrize(
    ("state", "kind", "message"),
    [
        (lambda hidden: hidden, TypeError, r"state must be \(h, c\)"),
        (lambda hidden: (hidden[:1], hidden[:1]), ValueError, "an entry for each of the 2 cells"),
        (lambda hidden: (hidden[:, :2], hidden[:, :2]), ValueError, "state.hidden"),
        (lambda hidden: (hidden, [0, 0]), TypeError, "state.cell"),
    ],
)
def test_a_bad_state_is_named(state, kind, message):
    decoder, memory = make_decoder(cells="nn.LSTM", dtype=torch.float32), normal(BATCH, 5, 6)
    functions = nn.Embedding(6, 3, device=DEVICE), nn.Linear(5, 6, device=DEVICE)
    with pytest.raises(kind, match=message):
        beam_search(decoder, memory, *functions, start=0, end=END, max_length=2, state=state(normal(2, BATCH, 6)))
