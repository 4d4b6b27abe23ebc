"""`make gpu-check` runs to its end, and keeps what it has found when a stage is cut off or a worker's GPU is lost."""

import importlib
import os
import subprocess
import sys
import time

import pytest

from tools import gpu_check, journal, sanitizer, stages

# As with CUDA, the fault shows only at a later wait, and at every wait from then on.
POISONED = """
import os, sys, types, pytest

def wait():
    if sys.modules["torch"].poisoned:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=wait)
torch = types.SimpleNamespace(cuda=cuda, poisoned=False, rand=lambda *_, **__: types.SimpleNamespace(item=wait))
sys.modules["torch"] = torch

@pytest.mark.parametrize("index", range(8))
def test_kernel(index):
    wait()
    torch.poisoned = index in (1, 2)
    if index == 1:
        wait()
"""
HANGING = """
import time

def test_right():
    pass

def test_wrong():
    assert not "the cause"

def test_hanging():
    time.sleep(600)
"""


def create_stage(directory, source, name="accuracy", reserved=0):
    (directory / f"test_{name}.py").write_text(source)
    return stages.Stage(name, "", [str(directory / f"test_{name}.py"), f"--rootdir={directory}"], reserved)


def get_states(result):
    return {test.test.partition("::")[2]: test.state for test in result.tests}


def test_it_runs_to_its_end_and_leaves_few_files(tmp_path):
    (tmp_path / stages.JOURNAL).write_text('{"stage": "speed", "test": "of an earlier run", "state": "failed"}\n')
    selected = (
        "(test_tile_edges and None-31-dot) or (anomaly_mode and general) or general-decoder-translate-training-float32"
    )
    code = gpu_check.main(["-k", selected, "--workers", "1", "--folder", str(tmp_path)])
    (report,) = tmp_path.glob("*-check.md")
    text = report.read_text(encoding="utf-8")
    assert code == 0, text
    assert text.count("| passed |") == len(gpu_check.list_stages(tmp_path))
    assert "| general | decoder | translate | training | float32 |" in text
    assert "### general, decoder, translate, training, float32" in text and "| all |" in text
    assert set(os.listdir(tmp_path)) == {report.name, "log.txt", "tests.jsonl", "speed.jsonl", "profile.jsonl"}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_worker_with_a_dead_context_is_replaced(tmp_path, workers):
    result = stages.run_stage(create_stage(tmp_path, POISONED), 120, workers, tmp_path)
    assert result.verdict == "FAILED"
    assert get_states(result) == {
        f"test_kernel[{index}]": "failed" if index in (1, 2) else "passed" for index in range(8)
    }
    first = gpu_check.format_report([result], tmp_path).partition("The first failure:")[2].partition("Then")[0]
    assert any(f"test_kernel[{index}]" in first for index in (1, 2)[:workers])  # two workers fail in either order
    assert "illegal memory access" in first and "left the CUDA context dead" in first


def test_without_workers_a_dead_context_ends_the_run(tmp_path):
    result = stages.run_stage(create_stage(tmp_path, POISONED), 120, 0, tmp_path)
    assert get_states(result) == {"test_kernel[0]": "passed", "test_kernel[1]": "failed"}


def test_a_file_that_cannot_be_imported_costs_only_its_own_tests(tmp_path):
    create_stage(tmp_path, "import a_missing_package", "broken")
    stage = create_stage(tmp_path, "def test_right(): pass")._replace(
        arguments=[str(tmp_path), f"--rootdir={tmp_path}"]
    )
    result = stages.run_stage(stage, 120, 0, tmp_path)
    assert [test.state for test in result.tests] == ["failed", "passed"]
    assert "a_missing_package" in result.tests[0].details


def test_a_stage_that_is_cut_off_keeps_its_findings_and_the_next_runs(tmp_path, monkeypatch):
    selected = [create_stage(tmp_path, HANGING), create_stage(tmp_path, "def test_right(): pass", "speed")]
    wait = subprocess.Popen.wait

    def run_out_once_it_hangs(process, timeout=None):
        """A fixed limit would be too short on a busy machine, or else slow."""
        if timeout is None or "--journal-stage=accuracy" not in process.args:
            return wait(process, timeout)
        while len(journal.read_entries(tmp_path / stages.JOURNAL, "accuracy")) < 3 and process.poll() is None:
            time.sleep(0.02)
        return wait(process, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", run_out_once_it_hangs)
    monkeypatch.setattr(gpu_check, "list_stages", lambda _: selected)
    assert gpu_check.main(["--workers", "1", "--folder", str(tmp_path), "--report", str(tmp_path / "report.md")]) == 1
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "| FAILED, OUT OF TIME | 1 failed, 1 passed, 1 unfinished |" in text and "| passed | 1 passed |" in text
    assert "The first failure: `test_accuracy.py::test_wrong`" in text and "assert not 'the cause'" in text
    assert "Unfinished:\n\n- `test_accuracy.py::test_hanging`" in text
    assert "collected 3 items" in (tmp_path / stages.LOG).read_text()


def test_earlier_stages_leave_the_later_ones_their_share(tmp_path, monkeypatch):
    limits = []

    def record_timeout(stage, seconds, *_):
        limits.append(seconds)
        return stages.StageResult(stage, "passed")

    monkeypatch.setattr(gpu_check, "HAS_GPU", True)
    monkeypatch.setattr(stages, "run_stage", record_timeout)
    monkeypatch.setattr(gpu_check, "time", type("Stopped", (), {"monotonic": lambda: 0}))
    assert gpu_check.main(["--folder", str(tmp_path)]) == 0
    every = gpu_check.list_stages(tmp_path)
    assert [stage.name for stage in every[-3:]] == [
        f"sanitizers: {name}" for name in ("compile", "memcheck", "racecheck")
    ]
    assert limits[0] >= every[0].reserved_seconds and limits[-1] == gpu_check.TOTAL_SECONDS
    assert [after - before for before, after in zip(limits, limits[1:], strict=False)] == [
        x.reserved_seconds for x in every[1:]
    ]


@pytest.mark.parametrize(
    ("program", "shown"),
    [
        ("print('========= Error: Race reported between'); subprocess.run(sys.argv[1:])", "Race reported between"),
        ("print('Device not supported')", "Device not supported"),
    ],
    ids=["a finding", "no test ran"],
)
def test_a_sanitizer_that_exits_with_0_can_still_fail(tmp_path, program, shown):
    wrapper = [sys.executable, "-c", f"import subprocess, sys; {program}"]
    result = stages.run_stage(
        create_stage(tmp_path, "def test_right(): pass")._replace(wrapper=wrapper), 120, 0, tmp_path
    )
    assert result.verdict == "FAILED" and shown in gpu_check.format_report([result], tmp_path)


def test_a_sanitizer_runs_the_tests_in_one_process(tmp_path):
    source = "import sys\ndef test_process(): assert 'xdist' not in sys.modules"
    stage = create_stage(tmp_path, source)._replace(wrapper=["env"])
    assert stages.run_stage(stage, 120, 16, tmp_path).verdict == "passed"


@pytest.mark.parametrize(("keyword", "exit_code"), [("decoder or search", 0), ("misspelt", 1)])
def test_a_keyword_may_deselect_some_stages_but_not_all(tmp_path, monkeypatch, keyword, exit_code):
    selected = [
        create_stage(tmp_path, "def test_loop(): assert False"),
        create_stage(tmp_path, "def test_decoder(): pass", "speed"),
    ]
    monkeypatch.setattr(gpu_check, "list_stages", lambda _: selected)
    arguments = ["-k", keyword, "--workers", "1", "--folder", str(tmp_path), "--report", str(tmp_path / "report.md")]
    assert gpu_check.main(arguments) == exit_code
    assert (tmp_path / "report.md").read_text(encoding="utf-8").count("| no test selected |") == 1 + exit_code


def test_the_sanitizers_watch_every_kernel_and_no_other():
    launched = {
        function.fn.__name__
        for path in sanitizer.KERNELS.glob("*.py")
        if path.stem != "interpreter"
        for function in vars(importlib.import_module(f"luong_fused.kernels.{path.stem}")).values()
        # The interpreter keeps as `kwargs` what a compiled function has as attributes.
        if type(function).__name__ in ("JITFunction", "InterpretedFunction")
        and getattr(function, "kwargs", vars(function))["do_not_specialize"]
    }
    words = sanitizer.build_options("memcheck")
    filters = {value for name, value in zip(words[::2], words[1::2], strict=True) if name == "--kernel-name"}
    assert len(launched) > 10 and filters == {f"kne={name}" for name in launched}
