"""A search whose steps run on the device gives the results of the search that the host drives."""

import contextlib
import ctypes
import functools
import math
from unittest import mock

import pytest
import torch
from torch import nn

import luong_fused
from benchmarks.decoder_accuracy import random_state
from luong_fused import LocalAttention, Window, beam_search
from luong_fused.decoding import search, search_device
from luong_fused.decoding.token_loop import decode_argmax

from .cases import DEVICE, Allocations, assert_same, make_decoder, normal, tensor
from .compiler_process import compiling
from .test_launch import fake_gpu
from .test_persistent_loop import record_log, reload_fused_kernels

END, LENGTHS = 1, [5, 3]
HOST_LOOP_LINE = "beam_search returns to the host at every step"


@pytest.fixture
def short_launches(monkeypatch):
    """A few steps then cross launches, outgrow their paths and drop finished sentences."""
    monkeypatch.setattr("luong_fused.kernels.search_config.STEPS_PER_LAUNCH", 2)
    monkeypatch.setattr("luong_fused.decoding.search_beams.STEPS_BETWEEN_CHECKS", 2)
    monkeypatch.setattr(search_device, "MIN_PATH_CAPACITY", 2)
    for name in ("MIN_DROPPED_ON_CPU", "MIN_DROPPED_ON_GPU"):
        monkeypatch.setattr(search, name, 1)


def create_arguments(*decoder_arguments, dtype=torch.float64, vocabulary=6, is_local=False, **keywords):
    decoder, like = make_decoder(*decoder_arguments, dtype=dtype, **keywords).eval(), {"device": DEVICE, "dtype": dtype}
    if is_local:
        decoder.attention = LocalAttention(decoder.attention, "monotonic", 1)
    project = nn.Linear(5 if decoder.attentional_state else 12, vocabulary, **like).requires_grad_(False)
    project.weight.mul_(4)
    embed, memory = nn.Embedding(vocabulary, 3, **like), normal(2, 5, 6, dtype=dtype)
    return {"decoder": decoder, "memory": memory, "embed": embed, "project": project, "start": 0, "end": END}


def search_on_both_loops(arguments, fallback_log, **options):
    """Return the results of the device's loop and of the `torch` backend."""
    actual = beam_search(**arguments | options)
    assert not [line for line in fallback_log() if HOST_LOOP_LINE in line]
    with luong_fused.use_backend("torch"):
        return actual, beam_search(**arguments | options)


# The arguments of `create_arguments`, and a function of its result that returns the options of the search.
CASES = {
    "greedy, with per-sentence limits and no repeated token": (
        {},
        lambda _: {"beam": 1, "start": [2, 0], "max_length": [2, 4], "min_length": 3, "no_repeat_ngram_size": 1},
    ),
    "a first state, a length penalty and no repeated pair": (
        {"vocabulary": 3},
        lambda arguments: {
            "beam": 2,
            "max_length": [5, 1],
            "min_length": 3,
            "length_penalty": 0.8,
            "no_repeat_ngram_size": 2,
            "state": random_state(arguments["decoder"], arguments["memory"]),
            "lengths": LENGTHS,
        },
    ),
    "a location history and no output projection": (
        {"score": "both", "cells": "G", "style": "bahdanau", "combine": None},
        lambda _: {"beam": 2, "max_length": [2, 3], "min_length": 2, "mask": normal(2, 5) > -0.5},
    ),
    "a moving window": (
        {"score": "dot", "cells": "G", "style": "context-feeding", "is_local": True},
        lambda _: {
            "beam": 2,
            "max_length": [1, 4],
            "min_length": 4,
            "state": luong_fused.DecoderState(position=tensor([2, 1])),
            "key_padding_mask": tensor([[0, 0, 0, 1, 1], [1, 0, 0, 0, 0]]).bool(),
        },
    ),
    "a fixed window and separate values": (
        {"score": "concat", "cells": "G", "style": "luong", "combine": "concat"},
        lambda arguments: {
            "beam": 2,
            "max_length": [3, 1],
            "min_length": 2,
            "window": Window(tensor([1.5, 3.0]), 1, 0.7),
            "values": torch.randn_like(arguments["memory"]),
            "scale": 0.5,
        },
    ),
}


@pytest.mark.accuracy
@pytest.mark.decoder
@pytest.mark.parametrize("case", CASES)
def test_every_option_gives_the_host_loops_results(triton_backend, short_launches, fallback_log, case):
    keywords, create_options = CASES[case]
    arguments = create_arguments(**keywords)
    actual, expected = search_on_both_loops(arguments, fallback_log, need_weights=True, **create_options(arguments))
    assert actual[0].shape[2] > 2, "the search must cross a launch"
    assert_same(actual, expected)


@pytest.mark.decoder
def test_more_state_tensors_than_one_phase_reorders(triton_backend, fallback_log):
    arguments = create_arguments("dot", "LLL")
    arguments["memory"] = arguments["memory"][:1]
    assert_same(*search_on_both_loops(arguments, fallback_log, beam=2, max_length=3, min_length=3))


@pytest.mark.accuracy
@pytest.mark.decoder
def test_nan_fails_one_sentence_and_a_bias_forbids_tokens(triton_backend, fallback_log):
    arguments = create_arguments("dot", "G", dtype=torch.float32)
    arguments["memory"][0, 0, 0], arguments["project"].bias[[0, 2, 3, 4]] = math.nan, -math.inf
    actual, expected = search_on_both_loops(arguments, fallback_log, beam=4, max_length=2)
    assert actual[1][0].isnan().all() and actual[1][1].isfinite().tolist() == [True, True, True, False]
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.accuracy
@pytest.mark.decoder
def test_under_autocast_it_gives_the_host_loops_results(triton_backend, fallback_log):
    arguments, options = create_arguments(dtype=torch.float32), {"beam": 1, "max_length": 2, "min_length": 2}
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = beam_search(**arguments, **options, need_weights=True)
        assert HOST_LOOP_LINE not in "".join(fallback_log())
        expected = beam_search(**arguments, **options, need_weights=True, rescore=lambda scores, _: scores)
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2**-6)


def add_hook(name, arguments):
    arguments[name].register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda arguments: arguments.update(rescore=lambda scores, _: scores), "rescore is given"),
        (lambda arguments: arguments.update(embed=arguments["embed"].forward), "embedding is not a plain Embedding"),
        (functools.partial(add_hook, "project"), "the output layer has hooks"),
        (functools.partial(add_hook, "decoder"), "the decoder has hooks"),
        (lambda arguments: setattr(arguments["embed"], "max_norm", 0.5), "max_norm"),
        (lambda arguments: arguments.update(dropout_p=0.5), "dropout"),
        (lambda arguments: setattr(arguments["embed"].weight, "data", arguments["embed"].weight[:4]), "no embedding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_needs_the_host_is_logged_once(triton_backend, fallback_log, change, reason):
    arguments = create_arguments("dot", "G")
    change(arguments)
    arguments["memory"] = arguments["memory"][:1]
    for _ in range(2):
        assert beam_search(**arguments, beam=1, max_length=1)[1].isfinite().all()
    assert [reason in line for line in fallback_log() if HOST_LOOP_LINE in line] == [True]


def test_an_end_outside_the_vocabulary_is_refused(triton_backend):
    with pytest.raises(ValueError, match=r"end must be one of the 6 tokens .* got 6"):
        beam_search(**create_arguments() | {"end": 6}, max_length=2)


@pytest.mark.accuracy
@pytest.mark.sanitized
@pytest.mark.decoder
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_a_fixed_number_of_argmax_steps_equals_unroll(triton_backend, is_one_hot):
    """With an embedding, the best logits lie in the second block of the kernel. A NaN is the maximum, as in PyTorch."""
    vocabulary, like = 3 if is_one_hot else 1100, {"device": DEVICE, "dtype": torch.float64}
    decoder, memory = make_decoder("dot", "G", "bahdanau", combine=None), normal(2, 5, 6, dtype=torch.float64)
    embed, project = nn.Embedding(vocabulary, 3, **like), nn.Linear(6, vocabulary, **like)
    first_input = normal(2, 3, dtype=torch.float64)
    with torch.no_grad():
        if is_one_hot:
            embed.weight.copy_(torch.eye(3))
            project.bias[:2] = tensor([math.inf, math.nan])
        else:
            project.weight[1024:] *= 8

        def select_next_input(_, output):
            return embed(project(output[:, :6]).argmax(1))

        with luong_fused.use_backend("torch"):
            expected = project(decoder.unroll(first_input, memory, select_next_input, 3)[0][..., :6])
        call = decoder.bind(memory).create_loop_call(None).call
        actual = decode_argmax(call, first_input, None if is_one_hot else embed, project, 3)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert decode_argmax(call, first_input, embed, project, 3) is None, "gradients need unroll"


def count_work(count_launches, beam, max_length):
    """Return the launches and the PyTorch operations of a warm search. No kernel runs, so no sentence finishes."""
    arguments = create_arguments("dot", "G", dtype=torch.float32)
    run = functools.partial(beam_search, **arguments, beam=beam, max_length=max_length, lengths=LENGTHS)
    run()
    start = count_launches()
    with Allocations() as allocations:
        run()
    return count_launches() - start, len(allocations.operations)


@pytest.mark.parametrize("mode", ["one launch", "size", "refusal"])
@compiling
def test_launches_and_operations_per_step(mode):
    from luong_fused.kernels import persistent_config
    from tools import fake_driver

    large = mock.patch.object(persistent_config, "MAX_CYCLES_PER_PHASE", -math.inf)
    with (
        fake_gpu() as count,
        reload_fused_kernels(),
        record_log() as log,
        large if mode == "size" else contextlib.nullcontext(),
    ):
        refuses = ctypes.c_int.in_dll(fake_driver.install(), "refuses_cooperative")
        refuses.value = mode == "refusal"
        try:
            shorter, longer = (count_work(count, 3, max_length) for max_length in (16, 48))
        finally:
            refuses.value = 0
    launch_count, operation_count = (longer[0] - shorter[0]) / 32, (longer[1] - shorter[1]) / 32
    # With cuBLAS, the logits are an operation and not a launch.
    assert launch_count == {"one launch": 1 / 16, "size": 6, "refusal": 7}[mode], (shorter, longer)
    assert operation_count < (2.5 if mode == "size" else 1), (shorter, longer)
    assert len([line for line in log if "separately" in line]) == (mode == "refusal"), log
