"""`make report` compares saved rows with the right baselines and targets, and the published tables are current."""

import json
from pathlib import Path

import pytest

from benchmarks import charts, profiling, providers, report, results, rows, workloads

LABELS = {"score": "dot", "mode": "loop", "workload": "translate", "pass": "training", "dtype": "float32"}
LABELS |= {"lengths": "padded"}
HEADER = {"hardware": "test", "device": "cuda", "versions": "", "commit": "", "ceilings": {}}
RESULTS = Path(__file__).parent.parent / "benchmarks" / "results"


def format_rows(directory, saved_rows, device="cuda"):
    rows.append_lines(directory / "bench.jsonl", [HEADER | {"device": device}, *(LABELS | row for row in saved_rows)])
    return report.format_report(*results.load_results(directory / "bench.jsonl"))


def test_the_report_holds_us_to_the_fastest_baseline(tmp_path):
    times = {
        "translate": {"eager": 9, "compile": 8, "tutorial": 1, "bind": 2},
        "paper": {"eager": 9, "sdpa": 1, "bind": 3, "no weights": 2},
    }
    saved_rows = [
        {
            "workload": workload,
            "provider": name,
            "seconds": time,
            "replay": 1 if name in providers.FUSED_PROVIDERS else 3,
        }
        for workload, each in times.items()
        for name, time in each.items()
    ]
    text = format_rows(tmp_path, [*saved_rows, {"workload": "paper", "provider": "compile", "out_of_memory": True}])
    assert "| fastest | 1.41x | 0.50 to 4.00 (2) | 2x: MISSED |" in text
    assert "| fastest, all in graphs | 3.00x | 3.00 to 3.00 (2) | 2x: met |" in text
    assert "| paper | training | float32 | padded | 3000.000 | 0.50x | 3.00x | MISSED |" in text
    assert "out of memory" in text


def test_a_decoder_is_held_to_a_graph_of_the_compiled_step(tmp_path):
    times = {"eager": (20, 8), "compile": (10, 3), "decoder": (2, 1)}
    saved_rows = [{"mode": "decoder", "provider": name, "seconds": a, "replay": b} for name, (a, b) in times.items()]
    assert "| compile, or any graph | 1.50x | 1.50 to 1.50 (1) | 2x: MISSED |" in format_rows(tmp_path, saved_rows)


@pytest.mark.parametrize(
    ("mode", "pass_", "device", "verdict"),
    [
        ("bahdanau", "training", "cuda", "8x: MISSED"),
        ("input lengths", "training", "cpu", "1.25x: met"),
        ("unroll", "training", "cuda", "4x: met"),
        ("unroll", "training", "cpu", "1.2x: met"),
        ("greedy", "inference", "cuda", "5x: MISSED"),
        ("uneven search", "inference", "cpu", "1.0x: met"),
    ],
)
def test_a_target_covers_every_workload_but_the_extremes(tmp_path, mode, pass_, device, verdict):
    saved_rows = [
        {"mode": mode, "pass": pass_, "workload": workload, "provider": name, "seconds": time}
        for workload in ("translate", "a new one", workloads.TINY.name, "2x3x5x8x6x4")
        for name, time in (("eager", 4), ("decoder", 1))
    ]
    assert f"| eager | 4.00x | 4.00 to 4.00 (2) | {verdict} |" in format_rows(tmp_path, saved_rows, device)


def test_a_fused_model_has_targets_unless_it_translates(tmp_path):
    saved_rows = [
        {"mode": "model", "score": "a peer", "workload": workload, "provider": name, "seconds": cost, "peak": cost}
        for workload in ("tacotron", "translate")
        for name, cost in (("eager", 5), ("fuse", 2))
    ]
    text = format_rows(tmp_path, saved_rows, "cpu")
    assert "| eager | 2.50x | 2.50 to 2.50 (1) | 1.25x: met |" in text and text.count("| 40.0% | 35%: MISSED |") == 1


def test_the_rows_of_a_run_that_was_killed_while_writing_can_be_read(tmp_path):
    format_rows(tmp_path, [{"provider": "eager", "seconds": 1}, {"provider": "bind", "seconds": 1}])
    path = tmp_path / "bench.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    assert list(results.load_results(path)[1][0].rows) == ["eager"]


def test_a_gpus_trace_gives_a_row_for_each_kernel_and_grid(tmp_path):
    events = [
        {"cat": "kernel", "name": "gemm_epilogue", "dur": 2, "args": {"grid": [8, 2, 1]}},
        {"cat": "kernel", "name": "gemm_epilogue", "dur": 4, "args": {"grid": [8, 2, 1]}},
        {"cat": "kernel", "name": "gemm_epilogue", "dur": 9, "args": {"grid": [64, 1, 1]}},
        {"cat": "gpu_memset", "name": "Memset", "dur": 1, "args": {}},
        {"cat": "cuda_driver", "name": "cuLaunchKernel", "dur": 50},
        {"name": "process_name"},
    ]
    kernels = profiling.read_trace(json.dumps({"traceEvents": events * profiling.RUNS}), gpu=True)
    assert format_rows(tmp_path, [{"provider": "bind", "kernels": kernels}]).splitlines()[-4:] == [
        "| `gemm_epilogue` | 64 | 1 | 9.0 | 9 |",
        "| `gemm_epilogue` | 16 | 2 | 3.0 | 6 |",
        "| `Memset` | - | 1 | 1.0 | 1 |",
        "| all |  | 4 |  | 16 |",
    ]


@pytest.mark.parametrize("path", sorted(RESULTS.rglob("*.jsonl")), ids=lambda path: str(path.relative_to(RESULTS)))
def test_a_published_table_matches_its_rows(path):
    assert path.with_suffix(".md").read_text(encoding="utf-8") == report.format_report(*results.load_results(path))


def test_the_charts_show_gains_and_losses(tmp_path):
    times = {"eager": (20, 8), "compile": (10, 3), "decoder": (4, 1)}
    saved_rows = [
        {"score": score, "mode": mode, "workload": workload, "provider": name, "seconds": x, "replay": y, "peak": x}
        for score in workloads.SCORES
        for mode in ("decoder", "loop", "sequence")
        for workload in ("translate", workloads.SCALING[0].name)
        for name, (x, y) in times.items()
    ]
    model = {"score": "a toolkit", "mode": "model", "pass": "inference"}
    saved_rows += [model | {"provider": "eager", "seconds": 4}, model | {"provider": "fuse", "seconds": 5}]
    format_rows(tmp_path, saved_rows)
    panels = charts.collect_summary_panels(results.load_results(tmp_path / "bench.jsonl")[1])
    assert [panel.speedups for panel in panels] == [{"translate (S = 50)": [5, 0.75, 3]}, {"a toolkit": [0.8]}]
    report.main([str(tmp_path / "bench.jsonl"), "--chart", str(tmp_path / "summary.png")])
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("summary.png", "bench.png"))


def test_a_chart_without_suitable_rows_is_refused(tmp_path, capsys):
    format_rows(tmp_path, [{"provider": "eager", "seconds": 1}])
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "bench.jsonl"), "--chart", str(tmp_path / "summary.png")])
    assert "--chart needs timed rows" in capsys.readouterr().err
