"""The decoders that the benchmarks time against compute what ours does."""

import functools

import pytest
import torch
from torch import nn

import luong_fused
from benchmarks import baselines, decoder_cases, workloads
from luong_fused.accuracy import baseline

from .cases import DEVICE, assert_same, normal, tensor

CONFIGS = {
    f"{config.mode}, {config.get_labels()['score']}": workloads.shrink_config(config)
    for config in workloads.list_configs(["float64"], False, False, workloads.TINY)
    if config.mode in decoder_cases.CASE_FACTORIES and config.score == "general" and config.mode != "greedy"
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_each_baseline_gives_our_results_and_compiles_whole(config, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager", fullgraph=True))
    create_runner = decoder_cases.CASE_FACTORIES[config.mode](config).create_runner
    ours = create_runner("decoder")()
    assert ours and all(result.count_nonzero() for result in ours.values())
    for name in ("eager", "compile"):
        assert_same(create_runner(name)(), ours)


def test_the_argmax_loop_finds_the_tokens_of_a_greedy_search():
    like, lengths = {"device": DEVICE, "dtype": torch.float64}, tensor([5, 2] * 4)
    decoder = baseline.create_decoder(luong_fused.LuongAttention("general", 8)).to(**like)
    given = normal(8, 5, 8, dtype=torch.float64), nn.Embedding(30, 8, **like), nn.Linear(8, 30, **like)
    given[2].weight.data *= 30
    given[2].bias.data[1] = -torch.inf
    tokens = luong_fused.beam_search(decoder, *given, start=0, end=1, beam=1, max_length=9, lengths=lengths)[0][:, 0]
    assert baselines.BaselineDecoder(decoder).decode_greedily(*given, 0, 1, 9, lengths).equal(tokens)
    assert tokens.diff().any()
