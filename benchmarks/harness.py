"""Run one benchmark case: check each provider, time them interleaved, and give the samples to pytest-benchmark."""

import contextlib
import copy
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from . import measure, profiling, rows
from .case import BenchmarkCase, Runner
from .checking import check_results
from .locks import ReadWriteLock
from .rows import Row
from .workloads import CaseConfig


class HarnessOptions(NamedTuple):
    results_path: Path  # must already hold the header
    seconds_each: float = 0.0  # for each provider, unless `min_rounds` take longer
    min_rounds: int = 5
    timeout: float = float("inf")  # seconds after which no case starts
    excluded_providers: Sequence[str] = ()
    is_profiling: bool = False
    is_timing: bool = True


def submit_samples(benchmark: BenchmarkFixture, samples: measure.Samples, group: str, clock: str, row: Row) -> float:
    """Add `samples` to pytest-benchmark's session as a benchmark of their own, and return their median.

    The fixture's public calls time one function to completion, which rules out interleaving. Each provider therefore
    gets a copy of the fixture. Only this module uses the fixture's private interface, which the tests pin.
    """
    fixture, suffix = copy.copy(benchmark), f"[{row['provider']}, {clock}]"
    fixture.name, fixture.fullname = benchmark.name + suffix, benchmark.fullname + suffix
    fixture.group, fixture.extra_info = f"{group}, {clock}", row
    fixture.params = {"case": group, "provider": row["provider"], "clock": clock}
    metadata = fixture._make_stats(samples.iterations)
    for seconds in samples.seconds:
        metadata.update(seconds)
    return float(f"{metadata.stats.median:.4g}")


@contextlib.contextmanager
def _record_failure(row: Row, failures: list[Exception]) -> Iterator[None]:
    """Keep one provider's exception from stopping the others."""
    try:
        yield
    except Exception as error:
        if measure.is_out_of_memory(error):
            row["out_of_memory"] = True
        else:
            measure.synchronize_device()  # raises if the CUDA context is lost, when nothing more can be timed
            row["failed"] = True
            traceback.clear_frames(error.__traceback__)  # a live autograd graph would break a later capture
            failures.append(error)


class Harness:
    def __init__(self, options: HarnessOptions) -> None:
        self._options, self._deadline = options, time.monotonic() + options.timeout
        self._lock = ReadWriteLock(options.results_path)
        self._ceilings = rows.read_header(options.results_path)["ceilings"]
        if options.is_profiling:  # the profiler starts slowly, so start it before taking the exclusive lock
            profiling.profile_kernels(lambda: torch.ones(1, device=measure.DEVICE))

    def run_case(
        self, benchmark: BenchmarkFixture, config: CaseConfig, create_case: Callable[[], BenchmarkCase]
    ) -> None:
        options, failures = self._options, list[Exception]()
        benchmark._mode = "interleaved"  # or pytest-benchmark warns that the fixture was not used
        with self._lock.acquire_shared():
            if time.monotonic() > self._deadline:
                pytest.skip("timeout: pass --minutes or --full")
            case = create_case()
            results = {name: Row(provider=name) for name in case.providers if name not in options.excluded_providers}
            runners = self._check_providers(case, config, results, failures)
            measure.release_device_memory()
        with self._lock.acquire_exclusive():
            try:
                if options.is_profiling:
                    for name, run in runners.items():
                        results[name]["kernels"] = profiling.profile_kernels(run)
                elif options.is_timing:
                    self._time_providers(benchmark, case, config, runners, results, failures)
            finally:
                rows.append_lines(options.results_path, ({**config.get_labels(), **row} for row in results.values()))
            measure.release_device_memory()
        if failures:
            raise failures[0] if len(failures) == 1 else ExceptionGroup("several providers failed", failures)

    def _check_providers(
        self, case: BenchmarkCase, config: CaseConfig, results: Mapping[str, Row], failures: list[Exception]
    ) -> dict[str, Runner]:
        """Return the warm runners of the providers that run, fit in memory and pass the check."""
        reference, runners = None, {}
        with _record_failure(Row(), failures):  # if the reference does not fit in memory, the rows have no "error"
            reference = None if self._options.is_profiling else case.compute_reference()
        for name, row in results.items():
            with _record_failure(row, failures):
                run = case.create_runner(name)
                outputs = run()
                if reference and case.compute_checked_results:
                    outputs = case.compute_checked_results(name)
                if reference and outputs:
                    row["error"] = check_results(name, outputs, reference, getattr(torch, config.dtype))
                del outputs
                row["peak"], runners[name] = measure.measure_peak_bytes(run), run
        return runners

    def _time_providers(
        self,
        benchmark: BenchmarkFixture,
        case: BenchmarkCase,
        config: CaseConfig,
        runners: Mapping[str, Runner],
        results: Mapping[str, Row],
        failures: list[Exception],
    ) -> None:
        def time_runs(runs: Mapping[str, measure.Function], clock: str) -> Iterator[tuple[Row, float]]:
            all_samples = measure.time_interleaved(runs, self._options.seconds_each, self._options.min_rounds)
            for name, samples in all_samples.items():
                yield results[name], submit_samples(benchmark, samples, config.get_id(), clock, results[name])

        for row, median in time_runs(runners, "wall clock"):
            row["seconds"] = median
            if case.minimum_work:
                floor = max(amount / self._ceilings[config.dtype][unit] for unit, amount in case.minimum_work.items())
                row["floor"] = float(f"{floor:.4g}")
        if measure.DEVICE == "cuda" and case.is_capturable:
            graphs = {}
            for name, run in runners.items():
                with _record_failure(Row(), failures):  # its wall-clock time remains valid
                    graphs[name] = measure.capture_graph(run)
            for row, median in time_runs(graphs, "graph replay"):
                row["replay"] = median
