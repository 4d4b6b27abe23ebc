"""Each kernel's time, from PyTorch's profiler.

A process that has been profiled launches more slowly from then on, so it must time nothing by wall clock.
"""

import collections
import json
import math
import statistics
import tempfile
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from . import measure
from .rows import KernelTime

RUNS = 3
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")


def read_trace(trace: str, gpu: bool) -> list[KernelTime]:
    """The costliest first. Its grid tells one kernel's shapes apart. On a CPU, PyTorch's operations stand in."""
    durations = collections.defaultdict(list)
    for event in json.loads(trace)["traceEvents"]:
        if event.get("cat") in (_GPU_CATEGORIES if gpu else ("cpu_op",)):
            durations[event["name"], math.prod(event.get("args", {}).get("grid", [0]))].append(event["dur"] * 1e-6)
    return [
        KernelTime(name=name, programs=programs, launches=len(times) / RUNS, seconds=statistics.fmean(times))
        for (name, programs), times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]


def profile_kernels(run: measure.Function) -> list[KernelTime]:
    gpu = measure.DEVICE == "cuda"
    measure.measure_seconds(run, RUNS)  # to wake the device and fill its caches
    with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU]) as profiler:
        measure.measure_seconds(run, RUNS)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        times = read_trace(path.read_text(encoding="utf-8"), gpu)
    assert times, "the profiler saw no kernel: CUPTI may be missing, or refused on this machine"
    return times
