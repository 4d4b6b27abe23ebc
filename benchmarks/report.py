"""Write Markdown tables beside each file of saved benchmark rows, and draw their charts."""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import targets
from .providers import FUSED_PROVIDERS, PYTORCH_PROVIDERS
from .results import LABELS, CaseResult, Clock, format_caption, load_results
from .rows import Header, Row
from .workloads import SCALING

MAX_KERNELS_SHOWN = 16  # for each case
MAX_CASES_PRINTED = 30  # for more, only the summary goes to the terminal

_GROUP_LABELS = "mode", "pass", "score", "dtype", "lengths"  # a target applies to a mean over the workloads


def format_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines) if rows else "None."


def _format_speedup(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _format_percentage(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _format_verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def _format_milliseconds(row: Row, clock: Clock) -> str:
    if time := row.get(clock):
        return f"{time * 1e3:.4g}"
    return "FAILED" if row.get("failed") else "out of memory" if row.get("out_of_memory") else "-"


def _list_speedup_rows(results: Sequence[CaseResult], is_gpu: bool) -> Iterator[list[str]]:
    for target in targets.TARGETS:
        groups: dict[tuple[str, ...], list[float]] = {}
        for result in filter(target.cases.matches, results):
            if speedup := targets.COMPARISONS[target.metric](result):
                labels = tuple(result.labels[name] for name in _GROUP_LABELS)
                groups.setdefault(labels, []).append(speedup)
        for labels, speedups in sorted(groups.items()):
            mean = statistics.geometric_mean(speedups)
            threshold = target.get_threshold(is_gpu, labels[_GROUP_LABELS.index("dtype")])
            verdict = "none" if threshold is None else f"{threshold}x: {_format_verdict(mean >= threshold)}"
            value_range = f"{min(speedups):.2f} to {max(speedups):.2f} ({len(speedups)})"
            yield [*labels, target.metric, _format_speedup(mean), value_range, verdict]


def _list_ratio_rows(results: Sequence[CaseResult], is_gpu: bool) -> Iterator[list[str]]:
    for target in targets.RATIO_TARGETS:
        ratio, threshold = targets.RATIOS[target.metric], target.gpu if is_gpu else target.cpu
        for result in filter(target.cases.matches, results):
            if value := ratio.compute(result):
                verdict = "none"
                if threshold is not None:
                    verdict = f"{threshold:.0%}: {_format_verdict(ratio.meets_target(value, threshold))}"
                yield [f"{target.metric}: {', '.join(result.labels.values())}", f"{value:.1%}", verdict]


def _list_loss_rows(results: Sequence[CaseResult], is_gpu: bool) -> Iterator[list[str]]:
    for result in results:
        speedup, fused_time = result.compute_speedup(), result.get_metric(result.primary_provider)
        if speedup and fused_time and speedup < 1:
            yield [
                *result.labels.values(),
                f"{fused_time * 1e3:.3f}",
                _format_speedup(speedup),
                _format_speedup(result.compute_speedup_over_eager()),
                _format_verdict(targets.is_loss_acceptable(result, is_gpu)),
            ]


def _format_case_table(results: Sequence[CaseResult], clock: Clock) -> str:
    providers = [name for name in (*PYTORCH_PROVIDERS, *FUSED_PROVIDERS) if any(name in x.rows for x in results)]
    rows = []
    for result in results:
        errors = (result.get_metric(name, "error") for name in (result.primary_provider, "eager"))
        rows.append(
            [
                *result.labels.values(),
                *(_format_milliseconds(result.rows.get(name, Row()), clock) for name in providers),
                _format_speedup(result.compute_speedup(clock)),
                _format_percentage(result.compute_memory_ratio()),
                _format_percentage(result.compute_ceiling_ratio()),
                ", ".join("-" if error is None else f"{error:.0e}" for error in errors),
            ]
        )
    return format_table([*LABELS, *providers, "speed-up", "peak / eager's", "of ceiling", "error: ours, eager's"], rows)


def _format_kernel_tables(results: Sequence[CaseResult]) -> Iterator[str]:
    for result in results:
        if kernels := result.rows.get(result.primary_provider, Row()).get("kernels"):
            totals = [kernel["launches"] * kernel["seconds"] * 1e6 for kernel in kernels]
            rows = [
                [
                    f"`{kernel['name'][:70]}`",
                    str(kernel["programs"] or "-"),
                    f"{kernel['launches']:g}",
                    f"{kernel['seconds'] * 1e6:.1f}",
                    f"{total:.0f}",
                ]
                for kernel, total in zip(kernels[:MAX_KERNELS_SHOWN], totals, strict=False)
            ]
            rows.append(["all", "", f"{sum(kernel['launches'] for kernel in kernels):g}", "", f"{sum(totals):.0f}"])
            columns = ["kernel", "programs", "launches", "µs each", "µs in all"]
            yield f"### {', '.join(result.labels.values())}\n\n{format_table(columns, rows)}"


def _format_timing_sections(header: Header, results: Sequence[CaseResult]) -> dict[str, str]:
    is_gpu, sections = header["device"] == "cuda", {}
    speedup_rows, ratio_rows = list(_list_speedup_rows(results, is_gpu)), list(_list_ratio_rows(results, is_gpu))
    if speedup_rows or ratio_rows:
        columns = [*_GROUP_LABELS, "against", "speed-up", "range (workloads)", "target"]
        tables = format_table(columns, speedup_rows), format_table(["figure", "measured", "target"], ratio_rows)
        sections["Targets"] = "\n\n".join(["Geometric means over the workloads.", *tables])
    sections["Cases where a baseline is faster"] = format_table(
        [*LABELS, "ours, ms", "against fastest", "against eager", "single-case target"],
        list(_list_loss_rows(results, is_gpu)),
    )
    sections["Ceilings"] = format_table(
        ["dtype", "copy, GB/s", "matrix product, GFLOP/s", "reciprocals, G/s"],
        [
            [dtype, *(f"{rates[unit] / 1e9:.0f}" for unit in ("bytes", "flops", "special"))]
            for dtype, rates in header["ceilings"].items()
        ],
    )
    sections["Every case: milliseconds by wall clock"] = _format_case_table(results, "seconds")
    if captured := [result for result in results if any("replay" in row for row in result.rows.values())]:
        sections["Every case: milliseconds by CUDA-graph replay"] = _format_case_table(captured, "replay")
    return sections


def format_report(header: Header, results: Sequence[CaseResult]) -> str:
    if kernel_tables := list(_format_kernel_tables(results)):
        caveat = "" if header["device"] == "cuda" else " With no GPU these are PyTorch's operations, nested ones too."
        description = f"The costliest in one run of this library's provider, by PyTorch's profiler.{caveat}"
        title, sections = "Profile", {"Each kernel's time": "\n\n".join([description, *kernel_tables])}
    else:
        title, sections = "Benchmark results", _format_timing_sections(header, results)
    body = "".join(f"\n## {heading}\n\n{text}\n" for heading, text in sections.items())
    return f"# {title}\n\n{format_caption(header)}\n{body}"


def main(arguments: Sequence[str] | None = None) -> None:
    from . import charts  # Matplotlib is slow to import, and `make gpu-check` needs only the tables

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="*", default=[Path("runs/bench.jsonl")])
    parser.add_argument("--chart", type=Path, help="draw the decoder's and the released models' speed-ups in this file")
    options, all_results = parser.parse_args(arguments), []
    for path in options.results:
        if not path.is_file():
            parser.error(f"there are no results at {path}; run `make bench` first")
        header, results = load_results(path)
        all_results += results
        text = format_report(header, results)
        path.with_suffix(".md").write_text(text, encoding="utf-8")
        print(text if len(results) < MAX_CASES_PRINTED else text.partition("\n## Ceilings")[0])
        print(f"Wrote {path.with_suffix('.md')}")
        if any(result.labels["workload"] == SCALING[0].name for result in results):
            charts.draw_scaling_chart(header, results).savefig(path.with_suffix(".png"))
            print(f"Wrote {path.with_suffix('.png')}")
    if options.chart:
        if not (panels := charts.collect_summary_panels(all_results)):
            parser.error("--chart needs timed rows of the general decoder or of the released models")
        charts.draw_summary_chart(header, panels).savefig(options.chart)
        print(f"Wrote {options.chart}")


if __name__ == "__main__":
    main()
