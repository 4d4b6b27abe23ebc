"""Describe the machine of a run, and measure its ceilings: the peak rates that bound any implementation."""

from importlib import metadata

import torch
from pytest_benchmark.utils import get_commit_info

import luong_fused

from .measure import DEVICE, Function, measure_seconds
from .rows import Header


def describe_machine() -> Header:
    versions = f"luong_fused {luong_fused.__version__}, torch {torch.__version__}"
    if DEVICE == "cuda":
        hardware, versions = torch.cuda.get_device_name(), f"{versions}, triton {metadata.version('triton')}"
    else:
        hardware = f"{torch.cpu.get_capabilities()['cpu_name']} CPU, {torch.get_num_threads()} threads"
    commit_info = get_commit_info("luong_fused")
    commit = commit_info["id"][:11] + ("-dirty" if commit_info["dirty"] else "")
    return Header(hardware=hardware, device=DEVICE, versions=versions, commit=commit)


def _measure_rate(work: float, run: Function) -> float:
    run()
    return 3 * work / min(measure_seconds(run, 3) for _ in range(5))


def _measure_reciprocal_rate() -> float:
    if DEVICE == "cpu":
        cached = torch.rand(1 << 18) + 1
        return _measure_rate(100 * cached.numel(), lambda: [cached.reciprocal_() for _ in range(100)])
    from .special_rate import REPEATS, chain

    values = torch.rand(1 << 24, device=DEVICE)
    return _measure_rate(REPEATS.value * values.numel(), lambda: chain[(values.numel() // 1024,)](values))


def measure_ceilings(dtype: str, size_divisor: int = 1) -> dict[str, float]:
    """Return the bytes copied (read plus written), the GEMM flops and the reciprocals, each per second."""
    source = torch.randn((1 << 27) // size_divisor, device=DEVICE)
    target, size = source.clone(), (4096 if DEVICE == "cuda" else 1024) // size_divisor
    matrix = torch.randn(size, size, device=DEVICE, dtype=getattr(torch, dtype))
    return {
        "bytes": _measure_rate(2 * source.nbytes, lambda: target.copy_(source)),
        "flops": _measure_rate(2 * size**3, lambda: matrix @ matrix),
        "special": _measure_reciprocal_rate(),
    }
