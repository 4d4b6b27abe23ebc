"""The demo and the tuner run, and notice a wrong result."""

import sys

import pytest
import torch

from luong_fused import __main__ as demo
from luong_fused import reference


def test_the_demo_checks_every_score(monkeypatch, capfd):
    for name, size in {"BATCH": 4, "STEPS": 5, "SOURCE": 6, "WIDTH": 24}.items():
        monkeypatch.setattr(demo, name, size)
    monkeypatch.setattr(sys, "argv", ["luong_fused"])
    assert demo.main() == 0
    rows = [line for line in capfd.readouterr().out.splitlines() if line.startswith(("dot", "general", "concat"))]
    assert sum(row.endswith("x") for row in rows) == 10 and sum("triton" in row for row in rows) >= 9


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(demo.functional, "dot_attention", lambda **x: reference.dot_attention(**x, scale=1.01))
    monkeypatch.setattr(sys, "argv", ["luong_fused", "--interpreted"])
    monkeypatch.setattr(demo, "SCORES", ["dot"])
    if torch.cuda.is_available():
        pytest.skip("the interpreted check is for machines without a GPU")
    assert demo.main() == 1
    assert ["WRONG" in line for line in capsys.readouterr().out.splitlines()] == [False, False, True]


def test_the_tuner_keeps_the_fastest_correct_tiling(monkeypatch):
    from tools import tune

    monkeypatch.setitem(
        tune.FAMILIES, "weighted_sum", tune.Family("dot", "sequence", [], {"block_m": (16, 32, 64, 128)})
    )
    start, rounds = tune.Candidate("weighted_sum", torch.float32, tune.KernelConfig(128, 16, 64, 4, 3)), []

    def objections(candidates):
        rounds.append([candidate.sizes.block_m for candidate in candidates])
        return ["WRONG" if rows == 16 else None for rows in rounds[-1]]

    assert tune.tune([start], objections, lambda candidate: candidate.sizes.block_m)[0].sizes.block_m == 32
    assert rounds == [[128, 64], [32], [16]]


@pytest.mark.parametrize("family", ["gemm", "location", "location_memory", "memory_gradient"])
def test_the_tuner_checks_a_candidate_that_is_not_shipped(triton_backend, monkeypatch, family):
    from tools import tune

    monkeypatch.setitem(
        tune.FAMILIES, family, tune.FAMILIES[family]._replace(workloads=[tune.TRANSLATE._replace(filters=(3, 2, 5))])
    )

    def tilings():
        return {key: sizes for table in tune.TABLES.values() for key, sizes in table.items()}

    shipped = tilings()
    for name, kinds in tune.FAMILIES.items():
        assert all(
            list(tune.Candidate(name, dtype, shipped[name, dtype.itemsize]).neighbours())
            for dtype in (torch.bfloat16, torch.float32)
        ), kinds
    assert {name for name, _ in shipped} == set(tune.FAMILIES)
    assert tune.is_correct(next(tune.Candidate(family, torch.float32, shipped[family, 4]).neighbours()), width=8)
    assert shipped == tilings()
