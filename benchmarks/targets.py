"""The speed and memory targets that a report holds the results to."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .results import CaseResult
from .workloads import LOCATION, LONG, SCALING, STREAM, TINY, WORKLOADS

SOURCES = {workload.name: workload.source for workload in (*WORKLOADS, *LOCATION, LONG)}
type Metric = Callable[[CaseResult], float | None]

COMPARISONS: dict[str, Metric] = {  # by what the speed-up is measured against
    "eager": CaseResult.compute_speedup_over_eager,
    "fastest": CaseResult.compute_speedup,
    "fastest with weights": lambda result: result.compute_speedup(baselines=["eager", "compile"]),
    "fastest, all in graphs": CaseResult.compute_speedup_in_graphs,
    "compile, or any graph": CaseResult.compute_speedup_over_graph,
}


def _is_standard(workload: str) -> bool:
    """Targets are not set on a caller's own shape, whose name is its sizes, nor on the extreme sizes."""
    return not workload[0].isdigit() and workload not in {other.name for other in (TINY, STREAM, *SCALING)}


def _has_short_source(workload: str) -> bool:
    return SOURCES.get(workload, math.inf) <= 128


def _has_location(workload: str) -> bool:
    return workload in {other.name for other in LOCATION}


def _is_not_translation(workload: str) -> bool:
    return workload not in {other.name for other in WORKLOADS}


class CaseFilter(NamedTuple):
    modes: Sequence[str]
    pass_: str
    scores: Sequence[str] | None = None  # None for any
    workloads: Callable[[str], bool] = _is_standard

    def matches(self, result: CaseResult) -> bool:
        labels = result.labels
        has_score = self.scores is None or labels["score"] in self.scores
        has_mode = labels["mode"] in self.modes and labels["pass"] == self.pass_
        return has_score and has_mode and self.workloads(labels["workload"])


class Target(NamedTuple):
    cases: CaseFilter
    metric: str  # a key of COMPARISONS or RATIOS
    gpu: float | None = None
    cpu: float | None = None
    gpu_float32: float | None = None  # if it differs from the 16-bit dtypes'

    def get_threshold(self, is_gpu: bool, dtype: str) -> float | None:
        return self.cpu if not is_gpu else (dtype == "float32" and self.gpu_float32) or self.gpu


class Ratio(NamedTuple):
    compute: Metric
    meets_target: Callable[[float, float], bool]


WHOLE_DECODERS = CaseFilter(
    ["decoder", "context-feeding", "luong decoder", "bahdanau", "headless", "input lengths"], "training"
)
LOCATION_LOOPS = CaseFilter(["loop"], "training", ["location"])
ADDITIVE_SEQUENCES = CaseFilter(["sequence"], "training", ["additive"])
TARGETS = [
    Target(WHOLE_DECODERS, "eager", 12, 1.25, gpu_float32=8),
    Target(WHOLE_DECODERS, "fastest"),
    Target(WHOLE_DECODERS, "compile, or any graph", 2),
    Target(WHOLE_DECODERS, "fastest, all in graphs", 2.9, gpu_float32=2.6),
    Target(CaseFilter(["unroll"], "training"), "eager", 4, 1.2),
    Target(CaseFilter(["search", "uneven search"], "inference"), "eager", 12, 1.0),
    Target(CaseFilter(["greedy"], "inference"), "eager", 5, 0.9),
    Target(CaseFilter(["model"], "training", workloads=_is_not_translation), "eager", 10, 1.25),
    Target(CaseFilter(["model"], "inference"), "eager", 1.2, 1.0),
    Target(LOCATION_LOOPS, "eager", cpu=1.1),
    Target(LOCATION_LOOPS, "fastest", 3),
    *(
        Target(CaseFilter(["loop"], "training", scores), against, gpu, 1.7)
        for scores, gpu in ((["dot", "general"], 2), (["concat"], 3))
        for against in ("fastest", "fastest, all in graphs")
    ),
    Target(ADDITIVE_SEQUENCES, "fastest", 2, 4),
    Target(CaseFilter(["sequence"], "training", ["dot"], _has_short_source), "fastest", 1.2),
    Target(CaseFilter(["sequence"], "training", ["general", "concat"]), "fastest"),
    Target(CaseFilter(["step"], "training"), "fastest"),
    Target(CaseFilter(["loop", "step"], "inference"), "fastest with weights", 2),
    Target(CaseFilter(["sequence"], "inference", ["dot"], _has_short_source), "fastest", 2),
    Target(CaseFilter(["sequence"], "inference", ["additive", "general", "concat"]), "fastest"),
]
# These targets apply to each case, not to a mean.
RATIOS = {
    "peak memory / eager's": Ratio(CaseResult.compute_memory_ratio, operator.le),
    "share of copy bandwidth": Ratio(CaseResult.compute_ceiling_ratio, operator.ge),
}
RATIO_TARGETS = [
    Target(ADDITIVE_SEQUENCES, "peak memory / eager's", 0.1, 0.1),
    Target(LOCATION_LOOPS, "peak memory / eager's", 0.15, 0.15),
    Target(CaseFilter(["model"], "training", workloads=_has_location), "peak memory / eager's", cpu=0.35),
    Target(
        CaseFilter(["step"], "inference", workloads=lambda name: name == STREAM.name), "share of copy bandwidth", 0.85
    ),
]


def is_loss_acceptable(result: CaseResult, is_gpu: bool) -> bool:
    """On a CPU a single case may be up to 10% or 25 microseconds slower than eager PyTorch."""
    fused_time, eager_time = result.get_metric(result.primary_provider), result.get_metric("eager")
    assert fused_time is not None
    return not is_gpu and (eager_time is None or eager_time / fused_time >= 0.9 or fused_time - eager_time <= 25e-6)
