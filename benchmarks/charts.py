"""Draw the benchmark results: the summary of the README, and the scaling with the source length."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import CaseResult, format_caption
from .rows import Header
from .workloads import SCALING, SCORES, WORKLOADS

DECODER_SERIES = {
    "over eager PyTorch, by wall clock": CaseResult.compute_speedup_over_eager,
    "ours by wall clock, over the fastest CUDA graph": CaseResult.compute_speedup_over_graph,
    "both in CUDA graphs": CaseResult.compute_speedup_in_graphs,
}
SERIES_COLORS = "#0072b2", "#e69f00", "#009e73"
TICKS = 0.25, 0.5, 1, 2, 4, 8, 16, 32


class Panel(NamedTuple):
    title: str
    speedups: dict[str, list[float | None]]  # for each row, in the order of DECODER_SERIES


def collect_summary_panels(results: Sequence[CaseResult]) -> list[Panel]:
    """Return the panels for which `results` hold a timing."""
    timed, panels = [result for result in results if result.compute_speedup_over_eager()], []
    for dtype in ("bfloat16", "float32"):
        labels = {"score": "general", "mode": "decoder", "dtype": dtype, "lengths": "padded"}
        decoders = {result.labels["workload"]: result for result in timed if labels.items() <= result.labels.items()}
        speedups = {
            f"{x.name} (S = {x.source})": [compute(decoders[x.name]) for compute in DECODER_SERIES.values()]
            for x in WORKLOADS
            if x.name in decoders
        }
        panels.append(Panel(f"The decoder: a training step in {dtype}", speedups))
    for pass_, title in (("training", "a training step"), ("inference", "search or synthesis")):
        models = [result for result in timed if (result.labels["mode"], result.labels["pass"]) == ("model", pass_)]
        models.sort(key=lambda result: result.compute_speedup_over_eager() or 0, reverse=True)
        speedups = {result.labels["score"]: [result.compute_speedup_over_eager()] for result in models}
        panels.append(Panel(f"Released models after fuse: {title}", speedups))
    return [panel for panel in panels if panel.speedups]


def _draw_panel(axes: Axes, panel: Panel, limits: tuple[float, float]) -> None:
    for series_index, series in enumerate(zip(*panel.speedups.values(), strict=True)):
        height = 0.8 / len(next(iter(panel.speedups.values())))
        points = {index - 0.4 + (series_index + 0.5) * height: value for index, value in enumerate(series) if value}
        widths, label = [value - 1 for value in points.values()], list(DECODER_SERIES)[series_index]
        bars = axes.barh(list(points), widths, height, left=1, color=SERIES_COLORS[series_index], label=label)
        axes.bar_label(bars, [f"{x:.2f}x" if x < 2 else f"{x:.1f}x" for x in points.values()], padding=3, fontsize=9)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.set_yticks(range(len(panel.speedups)), list(panel.speedups))
    axes.set(xlim=limits, ylim=(len(panel.speedups) - 0.5, -0.5))
    axes.set_title(panel.title, fontsize=11)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)


def draw_summary_chart(header: Header, panels: Sequence[Panel]) -> Figure:
    row_count = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(12, 1 + 3.5 * row_count), dpi=110, layout="constrained")
    values = [1, *(value for panel in panels for row in panel.speedups.values() for value in row if value)]
    for index, panel in enumerate(panels):
        _draw_panel(figure.add_subplot(row_count, 2, index + 1), panel, (min(values) / 1.7, max(values) * 1.7))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Speed-up of luong_fused; a bar to the left of 1x is a loss\n{format_caption(header)}")
    return figure


def draw_scaling_chart(header: Header, results: Sequence[CaseResult]) -> Figure:
    figure = Figure(figsize=(13, 7), dpi=90, layout="constrained")
    by_labels = {(x.labels["mode"], x.labels["score"], x.labels["workload"]): x for x in results}
    columns = figure.subplots(2, 3, sharex=True).T
    for (speed_axes, memory_axes), mode in zip(columns, ("decoder", "loop", "sequence"), strict=True):
        for index, score in enumerate(SCORES):
            points = {x.source: by_labels[mode, score, x.name] for x in SCALING if (mode, score, x.name) in by_labels}
            lengths, color = list(points), f"C{index}"
            speedups = [result.compute_speedup_over_eager() for result in points.values()]
            speed_axes.semilogx(lengths, speedups, "o-", color=color, label=score)
            for side, style in (("fused", "o-"), ("eager", "x:")):
                peaks = [x.get_metric(x.primary_provider if side == "fused" else side, "peak") for x in points.values()]
                mebibytes = [peak and peak / 2**20 for peak in peaks]
                memory_axes.loglog(lengths, mebibytes, style, color=color, label=f"{score}, {side}")
        speed_axes.axhline(1, color="grey", linewidth=0.8)
        speed_axes.set(title=f"{mode}, training", ylabel="speed-up over eager PyTorch", ylim=0)
        memory_axes.set(xlabel="source length", ylabel="peak memory, MiB")
        speed_axes.legend()
        memory_axes.legend(fontsize="small")
    sizes = f"Batch {SCALING[0].batch}, {SCALING[0].steps} queries, width {SCALING[0].query_width}"
    figure.suptitle(f"{sizes}\n{format_caption(header)}")
    return figure
