"""Run one pytest command with a timeout, so that its results are on disk however it ends."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pytest

from . import journal, sanitizer

LOG, JOURNAL = "log.txt", "tests.jsonl"  # shared by all the stages, so that there are few files to collect
PASSED, DESELECTED = "passed", "no test selected"
# No other plugin is loaded, so the run does not depend on what else the machine has installed.
_PYTEST = "-m pytest --tb=short --color=no -p no:cacheprovider -p tools.journal -p tools.dead_context"
_PYTEST += " --continue-on-collection-errors"
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


class Stage(NamedTuple):
    name: str
    description: str
    arguments: Sequence[str]  # of pytest
    reserved_seconds: int  # that earlier stages must leave for it
    environment: Mapping[str, str] = {}
    wrapper: Sequence[str] = ()  # a command that runs pytest, which then uses no workers
    skip_reason: str | None = None


class StageResult(NamedTuple):
    stage: Stage
    verdict: str
    seconds: float = 0
    tests: Sequence[journal.Entry] = ()
    log: str = ""


def _build_command(stage: Stage, keyword: str, worker_count: int, output_directory: Path) -> list[str]:
    # A faulty kernel may kill a worker in each of its tests, so only the timeout limits the restarts.
    xdist = f"-p xdist.plugin --numprocesses {worker_count} --dist worksteal --max-worker-restart 10000".split()
    uses_xdist = worker_count and not stage.wrapper  # xdist's workers hang at start-up under compute-sanitizer
    options = [f"--journal={output_directory / JOURNAL}", f"--journal-stage={stage.name}", "-k", keyword]
    return [
        *stage.wrapper,
        sys.executable,
        *_PYTEST.split(),
        *(xdist if uses_xdist else ()),
        *options,
        *stage.arguments,
    ]


def _wait_for_exit(process: subprocess.Popen[bytes], timeout: float) -> str | None:
    """Return why `process` was stopped, or None if it exited. Its whole process group is killed either way."""
    try:
        process.wait(max(0, timeout))
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    except KeyboardInterrupt:
        return "INTERRUPTED"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return None


def run_stage(
    stage: Stage, timeout: float, worker_count: int, output_directory: Path, keyword: str = ""
) -> StageResult:
    """With a `worker_count` of 0, pytest runs the tests in its own process. `keyword` is its `-k` expression."""
    if stage.skip_reason:
        return StageResult(stage, f"NOT RUN: {stage.skip_reason}")
    # A test of this command runs inside pytest, whose variables would mislead the nested one.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TRITON_INTERPRET"))
    }
    environment |= {**_ENVIRONMENT, **stage.environment}
    start, command = time.monotonic(), _build_command(stage, keyword, worker_count, output_directory)
    with (output_directory / LOG).open("ab", buffering=0) as output:
        output.write(f"\n# {stage.name}\n".encode())
        offset = output.tell()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        stop_reason = _wait_for_exit(process, timeout)
    log = (output_directory / LOG).read_bytes()[offset:].decode(errors="replace")
    tests = journal.read_entries(output_directory / JOURNAL, stage.name)
    states = {test.state for test in tests}
    if keyword and process.returncode == pytest.ExitCode.NO_TESTS_COLLECTED and not tests:
        return StageResult(stage, DESELECTED, time.monotonic() - start)
    # A wrapper's exit code may be 0 although pytest crashed or never started.
    has_completed = process.returncode == 0 and "passed" in states and "unfinished" not in states
    has_failed = "failed" in states or sanitizer.FINDING.search(log) or not (stop_reason or has_completed)
    verdict = ", ".join(filter(None, ["FAILED" if has_failed else None, stop_reason])) or PASSED
    return StageResult(stage, verdict, time.monotonic() - start, tests, log)
