"""The benchmarks check each provider, time them fairly, and report through pytest-benchmark."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading

import pytest
import torch

import luong_fused
from benchmarks import attention_cases, measure, released_cases, report, results, rows, test_features, workloads
from benchmarks.case import BenchmarkCase, Reference
from benchmarks.checking import check_results
from benchmarks.harness import Harness, HarnessOptions
from benchmarks.locks import ReadWriteLock
from benchmarks.ocr_model import OCR, ocr
from benchmarks.test_cases import create_case

from .cases import DEVICE


def create_small_config(score, mode, dtype="float32"):
    workload = workloads.LOCATION[0] if score == "location" else workloads.WORKLOADS[0]
    return workloads.shrink_config(workloads.CaseConfig(score, mode, workload, mode != "search", dtype))


def run_benchmarks(directory, *arguments):
    selection = "--shape", "2,3,5,8,6,4", "-k", "general-loop and training and float32-padded", "--leave-out=compile"
    storage = f"--results={directory / 'bench.jsonl'}", f"--benchmark-storage={directory / 'storage'}"
    command = [sys.executable, "-m", "pytest", "benchmarks", "--small", *selection, *storage, *arguments]
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_a_custom_shape_is_saved_and_compared_by_pytest_benchmark(tmp_path):
    json_path = tmp_path / "benchmark.json"
    process = run_benchmarks(tmp_path, f"--benchmark-json={json_path}", "--benchmark-save=first")
    assert process.returncode == 0 and "fixture was not used" not in process.stdout + process.stderr, process.stdout
    header, (result,) = results.load_results(tmp_path / "bench.jsonl")
    assert set(result.rows) == {"tutorial", "eager", "sdpa", "function", "module", "bind", "no weights"}
    assert all(row["peak"] > 0 and 0 < row["error"] < 1e-4 for row in result.rows.values())
    assert "| general | loop | 2x3x5x8x6x4 | training |" in report.format_report(header, [result])

    saved = json.loads(json_path.read_text())
    entries = {x["params"]["provider"]: x for x in saved["benchmarks"] if x["params"]["clock"] == "wall clock"}
    assert saved["machine_info"]["hardware"] == header["hardware"] and entries.keys() == result.rows.keys()
    for provider, row in result.rows.items():
        assert entries[provider]["stats"]["rounds"] == 5 and entries[provider]["extra_info"]["error"] == row["error"]
        assert entries[provider]["stats"]["median"] == pytest.approx(row["seconds"], rel=1e-3)

    process = run_benchmarks(tmp_path, "--benchmark-compare")
    assert process.returncode == 0, process.stdout
    for source in ("0001_first", "NOW"):
        assert f"[bind, wall clock] ({source})" in process.stdout


def test_saving_from_several_processes_is_refused(tmp_path):
    process = run_benchmarks(tmp_path, "--numprocesses=2", "--benchmark-save=first")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--benchmark-save needs a single process" in process.stderr


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("score", "mode"),
    [("concat", "decoder"), ("general", "search"), ("location", "loop"), ("concat", "loop"), ("general", "sequence")],
)
def test_the_reference_is_the_same_computation_in_float64(monkeypatch, score, mode, dtype):
    monkeypatch.setattr(attention_cases, "MAX_CHUNK_ELEMENTS", 1)  # one batch element in each chunk
    case = create_case(create_small_config(score, mode, dtype))
    before, reference, after = case.create_runner("eager")(), case.compute_reference(), case.create_runner("eager")()
    assert {result.dtype for result in reference.exact.values()} == {torch.float64}
    torch.testing.assert_close(after, before)
    provider = "decoder" if mode in ("decoder", "search") else "bind"
    error = check_results(provider, case.create_runner(provider)(), reference, getattr(torch, dtype))
    assert 0 < error < (1e-4 if dtype == "float32" else 0.5)


@pytest.mark.parametrize("feature", test_features.FEATURE_SCORES)
def test_each_feature_matches_its_eager_baseline(feature):
    config = create_small_config(test_features.FEATURE_SCORES[feature], f"with {feature}")
    case = test_features.create_feature_case(config, feature)
    reference = case.compute_reference()
    assert check_results("bind", case.create_runner("bind")(), reference, torch.float32) < 1e-4


@pytest.mark.parametrize(
    ("dtype", "provider", "error", "eager_error", "is_refused"),
    [
        (torch.bfloat16, "eager", 3.0, 3.0, False),
        (torch.bfloat16, "sdpa", torch.inf, 0.0, False),
        (torch.bfloat16, "bind", 4.0, 20.0, False),
        (torch.bfloat16, "bind", 2**-7, 0.0, False),
        (torch.bfloat16, "bind", 2**-5, 2**-7, True),
        (torch.bfloat16, "bind", 2**-5, torch.nan, True),
        (torch.bfloat16, "a new provider", torch.nan, 0.0, True),
        (torch.float32, "bind", 2e-4, 1e-4, False),
        (torch.float32, "bind", 2e-4, 1e-6, True),
        (torch.float32, "compile", 2e-4, 1e-6, False),
        (torch.float32, "compile", 2e-3, 1e-6, True),
    ],
)
def test_the_limit_follows_eagers_error(dtype, provider, error, eager_error, is_refused):
    exact = dict.fromkeys(["output", "d_query"], torch.ones(4, dtype=torch.float64))
    actual, eager = (
        {"output": torch.ones(4, dtype=dtype), "d_query": torch.full((4,), 1 + offset, dtype=dtype)}
        for offset in (error, eager_error)
    )
    with pytest.raises(AssertionError, match="d_query has a relative") if is_refused else contextlib.nullcontext():
        assert check_results(provider, actual, Reference(exact, eager), dtype) == pytest.approx(error, rel=0.02)


def test_a_missing_gradient_is_refused():
    expected = dict.fromkeys(["output", "d_query"], torch.ones(4))
    with pytest.raises(AssertionError, match="not .*d_query"):
        check_results("fuse", {"output": torch.ones(4)}, Reference(expected, expected), torch.float32)


def test_a_coverage_filters_gradient_is_judged_against_the_terms_that_cancel():
    workload = workloads.LOCATION[2]._replace(batch=2, steps=30, query_width=16, memory_width=16, attention_width=16)
    case = create_case(workloads.CaseConfig("location", "loop", workload, True, "float32"))
    reference, actual = case.compute_reference(), case.create_runner("bind")()
    assert reference.term_sizes["d_filters"] > reference.exact["d_filters"].norm()
    check_results("bind", actual, reference, torch.float32)
    with pytest.raises(AssertionError, match="d_filters"):
        check_results("bind", actual | {"d_filters": 1.01 * actual["d_filters"]}, reference, torch.float32)


@pytest.mark.parametrize("training", [True, False])
def test_a_fused_model_is_checked_with_dropout_off(monkeypatch, training):
    def create_model_with_dropout(sizes):
        released = ocr(sizes)
        released.model.dropout = torch.nn.Dropout(0.5)
        return released._replace(train=lambda model: model.dropout(released.train(model)))

    def check_fused_model():
        case = released_cases.create_released_case(config, create_model_with_dropout)
        actual = case.compute_checked_results("fuse")
        assert actual["outputs"].all() and ("d_generator.weight" in actual) == training
        return check_results("fuse", actual, case.compute_reference(), torch.float32)

    def fuse_incorrectly(model, fuse=luong_fused.fuse):
        model.attention_cell.i2h.weight.data *= 1.5
        return fuse(model)

    config = workloads.shrink_config(workloads.CaseConfig("OCR", "model", OCR, training, "float32"))
    assert check_fused_model() < 1e-5
    monkeypatch.setattr(luong_fused, "fuse", fuse_incorrectly)
    with pytest.raises(AssertionError, match="fuse: .* has a relative error"):
        check_fused_model()


def test_a_wrong_or_broken_provider_fails_the_case_and_the_others_keep_their_times(tmp_path, benchmark, monkeypatch):
    def create_runner(provider):
        if provider == "compile":
            raise RuntimeError("the compiler failed")
        if provider == "sdpa":
            raise torch.OutOfMemoryError
        return lambda: {"output": torch.ones(3, device=DEVICE) * (2 if provider == "bind" else 1)}

    path, submitted, expected = tmp_path / "bench.jsonl", [], create_runner("eager")()
    monkeypatch.setattr(benchmark, "_add_stats", submitted.append)  # keep the samples out of this session's report
    rows.append_lines(path, [{"hardware": "test", "device": "cpu", "versions": "", "commit": "", "ceilings": {}}])
    providers = ["eager", "compile", "sdpa", "bind"]
    case = BenchmarkCase(providers, create_runner, lambda: Reference(expected, expected), is_capturable=False)
    with pytest.RaisesGroup(RuntimeError, pytest.RaisesExc(AssertionError, match="bind: output has a relative error")):
        Harness(HarnessOptions(path)).run_case(benchmark, create_small_config("dot", "loop"), lambda: case)
    header, (result,) = results.load_results(path)
    assert [name for name, row in result.rows.items() if "seconds" in row] == ["eager"]
    assert [entry.params["provider"] for entry in submitted] == ["eager"]
    assert "| FAILED | out of memory | FAILED |" in report.format_report(header, [result])


def test_sdpa_gets_one_mask_that_needs_no_conversion(monkeypatch):
    masks, sdpa = [], attention_cases.scaled_dot_product_attention

    def record_mask(query, keys, values, mask, **options):
        masks.append(mask)
        return sdpa(query, keys, values, mask, **options)

    monkeypatch.setattr(attention_cases, "scaled_dot_product_attention", record_mask)
    inputs = attention_cases.AttentionInputs(create_small_config("dot", "loop"))
    assert inputs.padding_mask.any()
    torch.testing.assert_close(inputs.create_runner("sdpa")(), inputs.create_runner("eager")())
    assert len(masks) == 3 and all(mask is masks[0] for mask in masks) and masks[0].dtype == torch.float32
    assert [stride % 8 for stride in masks[0].stride()] == [0, 0, 0, 1]


def test_cudnn_takes_the_precision_of_the_matrix_products(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "allow_tf32", True)
    measure.match_cudnn_precision()
    assert "tf32" not in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)


def test_the_kernel_that_measures_a_ceiling_runs():
    from benchmarks import special_rate

    values = torch.rand(1024, device=DEVICE)
    special_rate.chain[(1,)](values)
    torch.testing.assert_close(values, torch.full_like(values, (5**0.5 - 1) / 2))


def test_providers_are_interleaved():
    calls = []
    samples = measure.time_interleaved({name: lambda name=name: calls.append(name) for name in "ab"}, 0, 6)
    assert {name: len(each.seconds) for name, each in samples.items()} == {"a": 6, "b": 6}
    assert len(list(itertools.groupby(calls))) > 6


def test_a_case_is_timed_only_when_no_other_is_being_prepared(tmp_path):
    path, events = tmp_path / "bench.jsonl", []
    path.touch()

    def time_case():
        with ReadWriteLock(path).acquire_exclusive():
            events.append("timed")

    with ReadWriteLock(path).acquire_shared(), ReadWriteLock(path).acquire_shared():
        (thread := threading.Thread(target=time_case)).start()
        thread.join(0.05)
        events.append("prepared")
    thread.join()
    assert events == ["prepared", "timed"]
