"""Measure time and peak memory on the device that the benchmarks use."""

import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIN_ROUND_SECONDS = 0.002  # long enough that a round's one synchronisation is negligible
CACHE_SENSITIVE_SECONDS = 0.02  # a shorter run is warmed up before each round
type Function = Callable[[], object]


class Samples(NamedTuple):
    iterations: int  # in each round
    seconds: list[float]  # of each round


def match_cudnn_precision() -> None:
    """Let cuDNN use TF32, as it does by default, only if matrix products and so our kernels use it too."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"


def get_worker_count() -> int:
    """Return how many processes can compile concurrently: one for each core, and for each 4 GB of GPU memory."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if DEVICE == "cpu":
        return core_count
    return max(1, min(core_count, torch.cuda.get_device_properties().total_memory >> 32))


def synchronize_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def release_device_memory() -> None:
    """Return the cached memory, which other processes may need."""
    synchronize_device()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()


def measure_seconds(run: Function, iterations: int = 1) -> float:
    """Return the wall-clock time of all `iterations`, including the device's work."""
    synchronize_device()
    start = time.perf_counter()
    for _ in range(iterations):
        run()
    synchronize_device()
    return time.perf_counter() - start


def capture_graph(run: Function) -> Function:
    """Return a function that replays `run` as a CUDA graph, which removes the host's time."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def time_interleaved(runs: Mapping[str, Function], seconds_each: float, min_rounds: int = 5) -> dict[str, Samples]:
    """Time the warm `runs` round-robin for about `seconds_each`, so that the machine's drift affects all equally."""
    estimates = {name: measure_seconds(run) for name, run in runs.items()}
    samples = {name: Samples(max(1, int(MIN_ROUND_SECONDS / seconds)), []) for name, seconds in estimates.items()}
    round_seconds = sum(max(MIN_ROUND_SECONDS, seconds) for seconds in estimates.values())
    order = list(runs)
    for _ in range(max(min_rounds, int(seconds_each * len(runs) / round_seconds)) if runs else 0):
        order.append(order.pop(0))
        for name in order:
            if estimates[name] < CACHE_SENSITIVE_SECONDS:
                runs[name]()  # the other runs have evicted its data from the caches
            samples[name].seconds.append(measure_seconds(runs[name], samples[name].iterations))
    return samples


def measure_peak_bytes(run: Function, block_size: int = 1) -> int:
    """Return the most memory that `run` holds at once, excluding its inputs.

    On a CPU each allocation is rounded up to `block_size` bytes. The CUDA allocator rounds up to 512.
    """
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would log every start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    assert profile.kineto_results is not None
    allocated_bytes = peak_bytes = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        size = event.nbytes()  # negative for a deallocation
        allocated_bytes += (abs(size) + block_size - 1) // block_size * (block_size if size > 0 else -block_size)
        peak_bytes = max(peak_bytes, allocated_bytes)
    return peak_bytes


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in str(error)
