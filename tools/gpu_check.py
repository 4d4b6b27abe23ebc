"""`make gpu-check`: test and time the kernels on this machine's GPU within eight minutes, and write one report.

Each stage has a share of the time, and a stage that fails or times out does not stop the next. The report is rewritten
after each stage. Without a GPU the same stages run small, through Triton's interpreter and the fake driver.
"""

import argparse
import collections
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, measure, report, results, rows

from . import sanitizer, stages
from .stages import Stage, StageResult

HAS_GPU = measure.DEVICE == "cuda"
TOTAL_SECONDS = 460  # for all the stages: start-up and the report take the rest of eight minutes
ROW_FILES = {"speed": "speed.jsonl", "profile": "profile.jsonl"}
MAX_TRACEBACKS = 3  # for each stage


def _list_sanitizer_stages() -> list[Stage]:
    arguments = "tests", "-m", "sanitized", "--kernels-only"
    if not HAS_GPU:
        description = "the interpreter checks every address, instead of compute-sanitizer"
        return [Stage("sanitizers", description, arguments, 80)]
    program = sanitizer.find_program()
    return [
        Stage("sanitizers: compile", "all workers compile the kernels that the sanitizers then run", arguments, 25),
        *(
            Stage(
                f"sanitizers: {tool}",
                f"compute-sanitizer looks for {faults} in our kernels",
                arguments,
                55,
                environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has its own bounds
                wrapper=[program or "", *sanitizer.build_options(tool)],
                skip_reason=None if program else "compute-sanitizer was not found: it comes with the CUDA toolkit",
            )
            for tool, faults in (("memcheck", "out-of-bounds accesses"), ("racecheck", "races in shared memory"))
        ),
    ]


def list_stages(output_directory: Path) -> list[Stage]:
    """The profile stage compiles the speed stage's kernels. The sanitizers, the likeliest to hang, come last."""
    headline = ["benchmarks", "-p", "pytest_benchmark.plugin", "--benchmark-quiet", "--headline"]
    headline += [] if HAS_GPU else ["--small", "--leave-out", "compile"]
    return [
        Stage(
            "accuracy",
            "the accuracy rule on every dispatch path through the kernels, in every dtype",
            ["tests", "-m", "accuracy", "--kernels-only"],
            70,
        ),
        Stage(
            "device",
            "streams, graph capture, repeats, large tensors and TF32"
            + ("" if HAS_GPU else ", and launches on the fake driver"),
            ["tests", "-m", "device"],
            50,
        ),
        Stage(
            "profile",
            "each kernel's time in the headline cases",
            [*headline, "--profile", f"--results={output_directory / ROW_FILES['profile']}"],
            45,
        ),
        Stage(
            "speed",
            "the headline benchmark cases",
            [*headline, "--benchmark-max-time=0.1", f"--results={output_directory / ROW_FILES['speed']}"],
            150,
            environment={"TORCHINDUCTOR_COMPILE_THREADS": "1"},
        ),
        *_list_sanitizer_stages(),
    ]


def _format_code_block(text: str, max_lines: int) -> str:
    """Keep the start and the end of a `text` that has more than `max_lines` lines."""
    lines = [line[:200] for line in text.replace(os.getcwd() + os.sep, "").splitlines() if line.strip()]
    if len(lines) > max_lines:
        lines = [*lines[: max_lines // 2], "...", *lines[-max_lines // 2 :]]
    return "```\n" + "\n".join(lines) + "\n```"


def _format_failures(result: StageResult) -> str:
    failed, unfinished = ([test for test in result.tests if test.state == state] for state in ("failed", "unfinished"))
    parts = [f"## {result.stage.name}: {result.verdict}"]
    for index, test in enumerate(failed[:MAX_TRACEBACKS]):
        parts += [f"{'Then' if index else 'The first failure:'} `{test.test}`", _format_code_block(test.details, 50)]
    lists = {f"Also failed, with tracebacks in {stages.JOURNAL}": failed[MAX_TRACEBACKS:], "Unfinished": unfinished}
    for heading, tests in lists.items():
        parts += [f"{heading}:", "\n".join(f"- `{test.test}`" for test in tests)] if tests else []
    finding = sanitizer.FINDING.search(result.log)
    if finding or not failed:
        parts += [f"From {stages.LOG}:", _format_code_block(result.log[finding.start() if finding else 0 :], 80)]
    return "\n\n".join(parts) + "\n"


def _format_test_counts(result: StageResult) -> str:
    states = collections.Counter(test.state for test in result.tests)
    return ", ".join(f"{count} {state}" for state, count in sorted(states.items()))


def format_report(stage_results: Sequence[StageResult], output_directory: Path) -> str:
    summary = report.format_table(
        ["stage", "what", "verdict", "tests", "seconds"],
        [
            [x.stage.name, x.stage.description, x.verdict, _format_test_counts(x), f"{x.seconds:.0f}"]
            for x in stage_results
        ],
    )
    caveat = (
        "" if HAS_GPU else "\n\n**There was no GPU.** The kernels were interpreted, and tiny CPU tensors were timed."
    )
    parts = [f"# GPU check\n\n{results.format_caption(machine.describe_machine())}{caveat}\n\n{summary}\n"]
    parts += [_format_failures(result) for result in stage_results if result.verdict != stages.PASSED and result.log]
    for path in (output_directory / name for name in ROW_FILES.values()):
        if path.is_file() and len(rows.read_complete_lines(path)) > 1:
            parts.append(report.format_report(*results.load_results(path)))
    return "\n".join(parts)


def _parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["accuracy", "device", "profile", "speed", "sanitizers"]
    parser.add_argument("--stage", nargs="+", choices=names, default=names, help="only these")
    parser.add_argument("-k", default="", help="only the tests and cases that match, as for pytest")
    parser.add_argument("--workers", type=int, default=measure.get_worker_count())
    parser.add_argument("--seconds", type=float, default=TOTAL_SECONDS, help="for all the stages")
    parser.add_argument(
        "--folder",
        dest="output_directory",
        type=Path,
        help="for the log, the tracebacks and the rows; runs/gpu-check by default",
    )
    parser.add_argument("--report", type=Path, help="by default in --folder, or for a GPU under benchmarks/results")
    options = parser.parse_args(arguments)
    if options.workers < 1 or not options.seconds > 0:
        parser.error(f"--workers and --seconds must be positive, got {options.workers} and {options.seconds}")
    hardware = re.sub(r"\W+", "-", machine.describe_machine()["hardware"].lower()).strip("-")
    report_directory = options.output_directory or ("benchmarks/results" if HAS_GPU else "runs")
    options.report = options.report or Path(report_directory, f"{hardware}-check.md")
    options.output_directory = options.output_directory or Path("runs/gpu-check")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse_options(arguments)
    output_directory, deadline = options.output_directory, time.monotonic() + options.seconds
    for directory in (output_directory, options.report.parent):
        directory.mkdir(parents=True, exist_ok=True)
    for name in (stages.LOG, stages.JOURNAL, *ROW_FILES.values()):
        (output_directory / name).unlink(missing_ok=True)
    selected = [stage for stage in list_stages(output_directory) if stage.name.partition(":")[0] in options.stage]
    worker_count = options.workers if HAS_GPU or options.workers > 1 else 0  # only a worker can be restarted
    stage_results: list[StageResult] = []
    for index, stage in enumerate(selected):
        reserved = sum(later.reserved_seconds for later in selected[index + 1 :]) * options.seconds / TOTAL_SECONDS
        print(f"{stage.name}: {stage.description} ... ", end="", flush=True)
        timeout = deadline - time.monotonic() - reserved
        stage_results.append(result := stages.run_stage(stage, timeout, worker_count, output_directory, options.k))
        first_failure = next((f"; first {test.test}" for test in result.tests if test.state == "failed"), "")
        print(f"{result.verdict}, {result.seconds:.0f} s{first_failure}", flush=True)
        options.report.write_text(format_report(stage_results, output_directory), encoding="utf-8")
        if "INTERRUPTED" in result.verdict:
            break
    print(f"Wrote {options.report}. The log, the tracebacks and the rows are in {output_directory}.")
    return int({result.verdict for result in stage_results} - {stages.DESELECTED} != {stages.PASSED})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage is stopped and reported
    sys.exit(main())
