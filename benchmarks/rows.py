"""The result rows, as JSON Lines.

pytest-benchmark saves only at the end of a single process. These rows are appended after each case, by any number of
processes, so they survive a timeout or a crash.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypedDict


class Header(TypedDict, total=False):
    hardware: str
    device: str
    versions: str
    commit: str
    ceilings: dict[str, dict[str, float]]  # for each dtype


class KernelTime(TypedDict):
    name: str
    programs: int  # of one launch; 0 if there is no grid
    launches: float  # in one run
    seconds: float  # of one launch


class Row(TypedDict, total=False):
    """One provider in one case. The case's labels are saved with it."""

    provider: str
    seconds: float  # by wall clock
    replay: float  # seconds as a CUDA graph
    floor: float  # seconds at the machine's ceilings
    peak: int  # bytes
    error: float  # the largest relative error against the reference
    out_of_memory: bool
    failed: bool
    kernels: list[KernelTime]


def append_lines(path: Path, lines: Iterable[Mapping[str, object]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


def read_complete_lines(path: Path) -> list[str]:
    """Return the lines of `path`, except a last one that was truncated by a killed process."""
    lines = path.read_text(encoding="utf-8").splitlines()
    try:
        json.loads(lines[-1] if lines else "")
    except ValueError:
        return lines[:-1]
    return lines


def read_header(path: Path) -> Header:
    return json.loads(read_complete_lines(path)[0])
