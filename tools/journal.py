"""A pytest plugin that writes down each test's start and outcome at once. pytest keeps its tracebacks until the end."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks import rows


class Entry(NamedTuple):
    stage: str
    test: str
    state: str  # "unfinished", "passed", "skipped" or "failed"
    details: str = ""  # a failure's traceback


def read_entries(path: Path, stage: str) -> list[Entry]:
    """The last word on each test, in the order in which that was written. A failure is final, and keeps all details."""
    tests: dict[str, Entry] = {}
    for entry in (Entry(**json.loads(line)) for line in (rows.read_complete_lines(path) if path.is_file() else [])):
        if entry.stage == stage:
            earlier = tests.get(entry.test)
            if earlier and earlier.state == "failed":
                tests[entry.test] = earlier._replace(details=f"{earlier.details}\n{entry.details}".strip())
            else:
                tests.pop(entry.test, None)
                tests[entry.test] = entry
    return list(tests.values())


class _Journal:
    def __init__(self, path: Path, stage: str) -> None:
        self._path, self._stage = path, stage

    def _write(self, test: str, state: str, details: str = "") -> None:
        rows.append_lines(self._path, [Entry(self._stage, test, state, details)._asdict()])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report.nodeid, "failed", report.longreprtext)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report.nodeid, report.outcome, report.longreprtext if report.failed else "")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, default=Path("tests.jsonl"), help="the file that the entries are added to")
    parser.addoption("--journal-stage", default="", help="the name that they are filed under")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # the controller hears of every test, and of every worker that crashes
        config.pluginmanager.register(_Journal(config.getoption("--journal"), config.getoption("--journal-stage")))
