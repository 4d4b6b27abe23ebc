"""`make tune`: sweep tile configurations on the GPU at hand, and print the tables for kernels/*_config.py.

From each shipped tiling it moves one field at a time, for as long as that helps. In each round, every family's
candidates are compiled and held to the accuracy rule side by side, on all cores. Those that pass and fit the GPU are
then timed one at a time, by CUDA-graph replay of a training pass.
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from triton.runtime.errors import OutOfResources

import luong_fused
from benchmarks import decoder_cases, machine, measure, results
from benchmarks.attention_cases import AttentionInputs
from benchmarks.decoder_accuracy import judge_decoder, random_state
from benchmarks.workloads import LOCATION, WORKLOADS, CaseConfig, Workload
from luong_fused import accuracy
from luong_fused.accuracy import baseline
from luong_fused.kernels import config, gemm_config, location_config, sequence_config, step_config
from luong_fused.kernels.config import KernelConfig


class Family(NamedTuple):
    score: str
    mode: str
    workloads: Sequence[Workload]
    choices: dict[str, tuple[int, ...]]  # the values that its kernels accept for the fields that they use


TRANSLATE, SUMMARISE, _, PAPER = WORKLOADS[:4]
_LOCATED = [workload._replace(steps=40) for workload in LOCATION[:2]]
_WARPS, _STAGES, _SIZES = (2, 4, 8), (1, 2, 3, 4), (16, 32, 64, 128)
_SHORT: dict[str, tuple[int, ...]] = {"block_m": _SIZES, "block_n": _SIZES, "num_warps": _WARPS, "num_stages": _STAGES}
_PRODUCT = _SHORT | {"block_k": _SIZES}
_RECURRENT = _SHORT | {"block_k": (32, 64, 128, 256), "num_warps": (4, 8)}
_LOCATION: dict[str, tuple[int, ...]] = {"block_k": (16, 32), "block_n": _SIZES[:3], "num_stages": _STAGES[:3]}
FAMILIES = {
    "gemm": Family("general", "decoder", [TRANSLATE, PAPER], _RECURRENT),
    "cell_backward": Family("general", "decoder", [TRANSLATE, PAPER], _RECURRENT),
    "cell_forward": Family("general", "decoder", [TRANSLATE, PAPER], _RECURRENT),
    "step": Family("dot", "loop", [TRANSLATE, PAPER, SUMMARISE], {"block_k": (4, 8, 16, 32, 64), "num_warps": (4, 8)}),
    "location": Family("location", "loop", _LOCATED, _LOCATION | {"num_warps": _WARPS}),
    "location_memory": Family("location", "loop", _LOCATED, _LOCATION | {"block_m": (8, 16, 32)}),
    "short_dot": Family("dot", "sequence", [TRANSLATE, PAPER], _SHORT),
    "short_additive": Family(
        "additive", "sequence", [TRANSLATE, PAPER], {"block_m": (8, 16), "block_n": _SIZES, "num_warps": (4, 8)}
    ),
    "long_dot": Family("dot", "sequence", [SUMMARISE], _PRODUCT | {"block_k": _SIZES[1:]}),
    "long_additive": Family(
        "additive", "sequence", [SUMMARISE], {"block_m": (8, 16, 32), "block_k": (64, 128), "num_warps": (4, 8)}
    ),
    "weighted_sum": Family("dot", "sequence", [SUMMARISE], _PRODUCT),
    "memory_gradient": Family("dot", "sequence", [TRANSLATE, PAPER, SUMMARISE], _PRODUCT | {"block_n": (*_SIZES, 256)}),
    "additive_backward": Family(
        "additive",
        "sequence",
        [TRANSLATE, SUMMARISE],
        {"block_k": (8, 16, 32), "block_n": (64, 128, 256), "num_warps": _WARPS},
    ),
}
GAIN_WORTH_A_CHANGE = 0.98
TABLES = {
    module.__name__.rpartition(".")[2]: module.KERNEL_CONFIGS
    for module in (gemm_config, step_config, location_config, sequence_config)
}


def table_of(family: str) -> config.KernelConfigs:
    return next(table for table in TABLES.values() if (family, 4) in table)


class Candidate(NamedTuple):
    family: str
    dtype: torch.dtype
    sizes: KernelConfig

    def neighbours(self) -> Iterator["Candidate"]:
        for field, values in FAMILIES[self.family].choices.items():
            at = values.index(getattr(self.sizes, field))
            for to in (at - 1, at + 1):
                if 0 <= to < len(values):
                    yield self._replace(sizes=self.sizes._replace(**{field: values[to]}))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        table, key = table_of(self.family), (self.family, self.dtype.itemsize)
        shipped, table[key] = table[key], self.sizes
        config.clear_launcher_caches()
        try:
            yield
        finally:
            table[key] = shipped
            config.clear_launcher_caches()


def _verdicts(family: Family, workload: Workload, dtype: torch.dtype, width: int) -> dict[str, accuracy.Verdict]:
    draw_normal = functools.partial(torch.randn, dtype=dtype, device=measure.DEVICE)
    n_queries = 19 if family.mode == "sequence" else 1
    n_keys = 50 if workload.source <= config.MAX_SHORT_SOURCE else 150
    batch = 18 if family.mode == "decoder" else 2  # a decoder's tiles serve only more than a few rows
    lengths, memory = [n_keys, 33] * (batch // 2), 0.3 * draw_normal(batch, n_keys, width)
    if family.mode == "decoder":
        decoder = baseline.create_decoder(luong_fused.LuongAttention("general", width)).to(measure.DEVICE, dtype)
        return judge_decoder(
            decoder, draw_normal(batch, 2, width), memory, random_state(decoder, memory), lengths=lengths
        )
    score = "dot" if family.score == "dot" else "additive"
    shapes = dict[str, tuple[int, ...]](query=(2, n_queries, width))
    shapes |= {} if score == "dot" else {"v": (width,)}
    if family.score == "location":
        channels, history_channels, _ = workload.filters
        shapes |= {
            "history": (2, 1, history_channels, n_keys),
            "filters": workload.filters,
            "location_weight": (width, channels),
        }
    inputs = {name: 0.3 * draw_normal(shape) for name, shape in shapes.items()} | {
        "memory" if score == "dot" else "keys": memory
    }
    d_results = [draw_normal(2, n_queries, size) for size in (width, n_keys)]
    return accuracy.judge(getattr(luong_fused, f"{score}_attention"), score, inputs, {"lengths": lengths}, d_results)


def is_correct(candidate: Candidate, width: int = 512) -> bool:
    family = FAMILIES[candidate.family]
    torch.manual_seed(0)
    with candidate.in_use():
        return all(
            verdict.passed
            for workload in family.workloads
            for verdict in _verdicts(family, workload, candidate.dtype, width).values()
        )


def _runs(candidate: Candidate) -> Iterator[measure.Function]:
    score, mode, workloads, _ = FAMILIES[candidate.family]
    for case in (
        CaseConfig(score, mode, workload, True, str(candidate.dtype).removeprefix("torch.")) for workload in workloads
    ):
        if mode == "decoder":
            yield decoder_cases.create_decoder_case(case).create_runner("decoder")
        elif score == "location":
            yield decoder_cases.create_location_case(case).create_runner("bind")
        else:
            yield AttentionInputs(case).create_runner("bind")


def _objection(candidate: Candidate) -> str | None:
    """Why it is not to be timed. This also leaves its kernels in Triton's cache on disk."""
    try:
        with candidate.in_use():
            for run in _runs(candidate):
                run()
        return None if is_correct(candidate) else "WRONG"
    except OutOfResources:
        return "does not fit"


def _replay_time(candidate: Candidate) -> float:
    with candidate.in_use():
        samples = (measure.time_interleaved({"": measure.capture_graph(run)}, 0.01)[""] for run in _runs(candidate))
        return statistics.geometric_mean(statistics.median(x.seconds) / x.iterations for x in samples)


def tune(
    starts: Sequence[Candidate],
    objections: Callable[[list[Candidate]], list[str | None]],
    seconds: Callable[[Candidate], float],
    deadline: float = float("inf"),
) -> list[Candidate]:
    """The best candidate found from each of `starts`. Nothing is begun after the `deadline` of `time.monotonic`."""
    best, times = list(starts), dict[Candidate, float]()
    while time.monotonic() < deadline:
        new = list(dict.fromkeys(near for at in best for near in (at, *at.neighbours()) if near not in times))
        if not new:
            break
        for candidate, objection in zip(new, objections(new), strict=True):
            objection = objection or ("out of time" if time.monotonic() > deadline else None)
            times[candidate] = float("inf") if objection else seconds(candidate)
            result = objection or f"{times[candidate] * 1e6:.1f} us"
            print(f"# {candidate.family}, {candidate.dtype}, {tuple(candidate.sizes)}: {result}", flush=True)
        for index, at in enumerate(best):
            nearby = min(at.neighbours(), key=times.__getitem__)
            best[index] = nearby if times[nearby] < GAIN_WORTH_A_CHANGE * times[at] else at
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", nargs="+", default=list(FAMILIES), choices=list(FAMILIES))
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float32"], choices=["bfloat16", "float32"])
    parser.add_argument("--minutes", type=float, default=6.5, help="begin nothing after this long")
    arguments = parser.parse_args()
    if measure.DEVICE != "cuda":
        parser.error("tuning needs a GPU; `make kernel-report` shows what can be known without one")
    dtypes, deadline = [getattr(torch, name) for name in arguments.dtype], time.monotonic() + 60 * arguments.minutes
    starts = [
        Candidate(family, dtype, table_of(family)[family, dtype.itemsize])
        for family in arguments.family
        for dtype in dtypes
    ]
    with ProcessPoolExecutor(
        measure.get_worker_count(), multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        best = tune(starts, lambda candidates: list(pool.map(_objection, candidates)), _replay_time, deadline)
    print(f"# {results.format_caption(machine.describe_machine())}")
    found = {(at.family, at.dtype.itemsize): at.sizes for at in best}
    for name, table in TABLES.items():
        print(f"\n# kernels/{name}.py\nKERNEL_CONFIGS: KernelConfigs = {{")
        for (family, size), shipped in table.items():
            print(f'    ("{family}", {size}): KernelConfig{tuple(found.get((family, size), shipped))},')
        print("}")


if __name__ == "__main__":
    main()
