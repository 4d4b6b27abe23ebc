"""Load saved rows as one result for each case, and compare its providers."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .providers import BASELINES, get_primary_provider
from .rows import Header, Row, read_complete_lines

LABELS = ("score", "mode", "workload", "pass", "dtype", "lengths")
type Clock = Literal["seconds", "replay"]


class CaseResult(NamedTuple):
    labels: dict[str, str]
    rows: dict[str, Row]  # by provider

    @property
    def primary_provider(self) -> str:
        return get_primary_provider(self.labels["mode"])

    def get_metric(self, provider: str, name: Clock | Literal["floor", "peak", "error"] = "seconds") -> float | None:
        row = self.rows.get(provider, Row())
        return row[name] if name in row else None  # noqa: SIM401, since mypy loses the type in `get`

    def compute_speedup(self, clock: Clock = "seconds", baselines: Sequence[str] = BASELINES) -> float | None:
        """Compare with the fastest of `baselines`. SDPA returns no weights, so it is compared with "no weights"."""
        speedups = []
        for name in baselines:
            fused_time = self.get_metric("no weights" if name == "sdpa" else self.primary_provider, clock)
            if fused_time and (baseline_time := self.get_metric(name, clock)):
                speedups.append(baseline_time / fused_time)
        return min(speedups, default=None)

    def compute_speedup_over_eager(self) -> float | None:
        return self.compute_speedup(baselines=["eager"])

    def compute_speedup_over_graph(self) -> float | None:
        """Compare our wall clock with the fastest of `torch.compile` and CUDA graphs of it and of eager PyTorch."""
        replays = [time for name in ("eager", "compile") if (time := self.get_metric(name, "replay"))]
        fused_time = self.get_metric(self.primary_provider)
        return min(*replays, self.get_metric("compile") or math.inf) / fused_time if replays and fused_time else None

    def compute_speedup_in_graphs(self) -> float | None:
        return self.compute_speedup("replay")

    def compute_memory_ratio(self) -> float | None:
        fused_peak, eager_peak = self.get_metric(self.primary_provider, "peak"), self.get_metric("eager", "peak")
        return fused_peak / eager_peak if fused_peak and eager_peak else None

    def compute_ceiling_ratio(self) -> float | None:
        provider = self.primary_provider
        floor, time = (
            self.get_metric(provider, "floor"),
            self.get_metric(provider, "replay") or self.get_metric(provider),
        )
        return floor / time if floor and time else None


def load_results(path: Path) -> tuple[Header, list[CaseResult]]:
    """Return the cases sorted by their labels, since concurrent workers save them in any order."""
    header, *rows = map(json.loads, read_complete_lines(path))
    results: dict[tuple[str, ...], CaseResult] = {}
    for row in rows:
        labels = {name: row[name] for name in LABELS}
        provider = row.get("provider") or row["contender"]  # the field's name in 0.3.0
        results.setdefault(tuple(labels.values()), CaseResult(labels, {})).rows[provider] = row
    return header, [results[key] for key in sorted(results)]


def format_caption(header: Header) -> str:
    return f"{header['hardware']}; {header['versions']}; commit {header['commit']}"
