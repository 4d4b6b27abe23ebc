"""The shapes that are measured, and the cases that a run covers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .measure import DEVICE

DTYPES = ["bfloat16", "float32"] if DEVICE == "cuda" else ["float32"]


class Workload(NamedTuple):
    name: str
    batch: int
    steps: int
    source: int
    query_width: int
    memory_width: int
    attention_width: int
    beam: int = 1
    filters: tuple[int, int, int] = (0, 0, 0)  # of a location term: channels, history channels and size


WORKLOADS = [
    Workload("translate", 64, 50, 50, 512, 512, 512),
    Workload("summarise", 16, 100, 400, 512, 512, 512),
    Workload("chatbot", 64, 10, 10, 500, 500, 500),
    Workload("paper", 128, 50, 50, 1000, 1000, 1000),
    Workload("wide", 40, 100, 100, 1024, 2048, 1024),
    Workload("beam", 30, 30, 192, 500, 500, 500, beam=5),
]
LOCATION = [
    Workload("tacotron", 48, 600, 150, 1024, 512, 128, filters=(32, 2, 31)),
    Workload("speech", 8, 80, 500, 1024, 512, 1024, filters=(10, 1, 201)),
    Workload("coverage", 16, 100, 400, 512, 512, 512, filters=(1, 1, 1)),
]
LONG = Workload("long", 32, 512, 2048, 512, 512, 512)  # for GPUs
STREAM = Workload("stream", 64, 1, 8192, 512, 512, 512)  # for GPUs: one step on a memory far larger than L2
# Sizes that nothing was tuned to.
TINY = Workload("tiny", 1, 3, 3, 96, 96, 96)
SCALING = [Workload(f"source{source}", 12, 24, source, 384, 384, 384) for source in (3, 12, 50, 200, 1000, 4000)]
SCORES = ("dot", "general", "concat")
SEARCHES = ("search", "greedy", "uneven search")
# The modes that vary the "decoder" mode.
VARIANTS = ("context-feeding", "bahdanau", "headless", "luong decoder", "input lengths", "unroll")


class CaseConfig(NamedTuple):
    score: str
    mode: str  # "step", "loop", "sequence", "decoder", or one of SEARCHES or VARIANTS
    workload: Workload
    training: bool
    dtype: str
    padded: bool = True  # lengths uniform in [S/2, S], or all S
    vocabulary: int = 1000
    has_gru: bool = False  # in place of the LSTM of a "luong decoder"

    def get_labels(self) -> dict[str, str]:
        return {
            "score": f"{self.score}, GRU" if self.has_gru else self.score,
            "mode": self.mode,
            "workload": self.workload.name,
            "pass": "training" if self.training else "inference",
            "dtype": self.dtype,
            "lengths": "padded" if self.padded else "full",
        }

    def get_id(self) -> str:
        return "-".join(self.get_labels().values())


def parse_shape(text: str) -> Workload:
    """B,T,S,WIDTH or B,T,S,Q,M,A"""
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) not in (4, 6) or not all(sizes):
        raise ValueError(f"--shape must be B,T,S,WIDTH or B,T,S,Q,M,A in positive integers, got {text!r}")
    batch, n_queries, n_keys, query, memory, attention = sizes + sizes[3:] * 2 if len(sizes) == 4 else sizes
    return Workload("x".join(map(str, sizes)), batch, n_queries, n_keys, query, memory, attention)


def _create_vocabulary_config(mode: str, batch: int, vocabulary: int, dtype: str) -> CaseConfig:
    workload = WORKLOADS[0]._replace(name=f"batch{batch}vocabulary{vocabulary}", batch=batch, steps=20)
    return CaseConfig("general", mode, workload, False, dtype, vocabulary=vocabulary)


def _list_variant_configs(dtype: str, shape: Workload | None) -> Iterator[CaseConfig]:
    """What these vary does not depend on the score, so they take one score and few workloads."""
    translate, summarise, chatbot, *_, beam = WORKLOADS
    for workload, mode in itertools.product([shape] if shape else [translate, summarise, chatbot], VARIANTS):
        yield CaseConfig("general", mode, workload, True, dtype)
        if mode == "luong decoder":
            yield CaseConfig("general", mode, workload, True, dtype, has_gru=True)
    for workload, mode in itertools.product([shape] if shape else [translate, chatbot, beam], SEARCHES[1:]):
        yield CaseConfig("general", mode, workload, False, dtype)
    if not shape:
        for mode, batch, vocabulary in itertools.product(SEARCHES[:2], (1, 64), (70, 32000)):
            yield _create_vocabulary_config(mode, batch, vocabulary, dtype)


def list_configs(dtypes: Sequence[str], gpu: bool, full: bool, shape: Workload | None) -> Iterator[CaseConfig]:
    """The cases with a target come first, so that a run which is cut short still has them."""
    workloads = [shape] if shape else [*WORKLOADS, LONG] if gpu and full else WORKLOADS
    groups = [
        (("decoder",), SCORES, True),
        (("loop",), SCORES, True),
        (("search",), SCORES, False),
        (("sequence",), ("additive", *SCORES), True),
        (("loop", "step"), SCORES, False),
        (("step",), SCORES, True),
        (("sequence",), ("additive", *SCORES), False),
    ]
    if gpu and not shape:
        yield from (CaseConfig("dot", "step", STREAM, False, dtype, False) for dtype in dtypes)
    rounds = [(True, group) for group in groups] + [(False, group) for group in (groups if full else groups[1:2])]
    for (padded, (modes, scores, training)), dtype in itertools.product(rounds, dtypes):
        for workload, mode, score in itertools.product(workloads, modes, scores):
            if workload.beam == 1 or mode not in ("sequence", "decoder"):
                yield CaseConfig(score, mode, workload, training, dtype, padded)
        if modes == ("search",) and not shape:
            yield from (CaseConfig("location", "loop", workload, True, dtype, padded) for workload in LOCATION)
        if modes == ("decoder",) and padded:
            yield from _list_variant_configs(dtype, shape)
    if not shape:
        for workload, mode, score in itertools.product([TINY, *SCALING], ("decoder", "loop", "sequence"), SCORES):
            yield CaseConfig(score, mode, workload, True, dtypes[0])


def list_headline_configs(dtypes: Sequence[str]) -> Iterator[CaseConfig]:
    """What `make gpu-check` has time for."""
    translate, summarise, *others = WORKLOADS
    selected = [(score, mode, translate) for mode in ("decoder", "loop") for score in SCORES]
    selected += [("location", "loop", workload) for workload in LOCATION]
    selected += [("additive", "sequence", translate), ("dot", "sequence", translate), ("general", "loop", summarise)]
    selected += [("general", "decoder", workload) for workload in (summarise, *others) if workload.beam == 1]
    selected += [("general", "search", workload) for workload in WORKLOADS]
    selected += [("general", mode, translate) for mode in ("unroll", "context-feeding")]
    for (score, mode, workload), dtype in itertools.product(selected, dtypes):
        yield CaseConfig(score, mode, workload, mode != "search", dtype)
    yield from (_create_vocabulary_config("greedy", 1, 32000, dtype) for dtype in dtypes)
    yield from (CaseConfig("dot", "step", STREAM, False, dtype, False) for dtype in dtypes)


def shrink_config(config: CaseConfig) -> CaseConfig:
    """Return the same case with sizes small enough for Triton's interpreter."""
    sizes = {"batch": 2, "steps": 3, "source": 6, "query_width": 8, "memory_width": 8, "attention_width": 8}
    return config._replace(workload=config.workload._replace(**sizes), vocabulary=11)  # type: ignore[arg-type]
