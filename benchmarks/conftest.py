"""The options and fixtures of `make bench`."""

import os
import resource
from pathlib import Path

import pytest

from . import machine, measure, rows
from .harness import Harness, HarnessOptions
from .workloads import DTYPES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="the whole matrix, with no time limit")
    parser.addoption("--headline", action="store_true", help="only the cases and providers of make gpu-check")
    parser.addoption("--profile", action="store_true", help="only time each kernel of this library's provider")
    parser.addoption("--small", action="store_true", help="shrink every workload, to test the benchmark itself")
    parser.addoption("--minutes", type=float, help="start no case after this long; 7 unless --full")
    parser.addoption("--shape", help="your own workload: B,T,S,WIDTH or B,T,S,Q,M,A")
    parser.addoption("--leave-out", action="append", default=[], metavar="PROVIDER", help="such as compile")
    parser.addoption("--results", type=Path, default=Path("runs/bench.jsonl"), help="the file for the result rows")


def pytest_configure(config: pytest.Config) -> None:
    measure.match_cudnn_precision()
    if hasattr(config, "workerinput"):
        return
    if config.getoption("numprocesses", None):
        for name in ("--benchmark-json", "--benchmark-save", "--benchmark-autosave", "--benchmark-compare"):
            if config.getoption(name):
                raise pytest.UsageError(f"{name} needs a single process: omit --numprocesses, or read --results")
    size_divisor, dtypes = 64 if config.getoption("--small") else 1, [] if config.getoption("--profile") else DTYPES
    ceilings = {dtype: machine.measure_ceilings(dtype, size_divisor) for dtype in dtypes}
    measure.release_device_memory()
    path = config.getoption("--results")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    rows.append_lines(path, [{**machine.describe_machine(), "ceilings": ceilings}])


def pytest_benchmark_update_machine_info(machine_info: dict[str, object]) -> None:
    header = machine.describe_machine()
    machine_info.update(hardware=header["hardware"], versions=header["versions"])


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if any(config.getoption(name) for name in ("--shape", "--headline", "--profile")):
        items[:] = [item for item in items if item.name.startswith("test_case[")]


@pytest.fixture(scope="session")
def harness(pytestconfig: pytest.Config) -> Harness:
    if measure.DEVICE == "cpu":
        # Running out of memory must raise an error that can be reported, not kill the process.
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 9 // 10
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    get_option = pytestconfig.getoption
    options = HarnessOptions(
        results_path=get_option("--results"),
        seconds_each=0 if get_option("--small") else float(get_option("--benchmark-max-time")),
        min_rounds=get_option("--benchmark-min-rounds"),
        timeout=60 * (get_option("--minutes") or (float("inf") if get_option("--full") else 7)),
        excluded_providers=get_option("--leave-out"),
        is_profiling=get_option("--profile"),
        is_timing=not get_option("--benchmark-disable"),
    )
    return Harness(options)
