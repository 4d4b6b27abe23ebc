"""Run a decoder's program on the kernels: its loop as one launch or as separate ones, and its copies as one launch."""

import contextlib
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core import runtime
from ...core.fallback_log import log_fallback
from ...core.options import AttentionOptions, get_accumulator_dtype
from ...kernels import launch
from ...kernels.config import cache_results
from ...kernels.launch_sequence import MAX_STEPS_PER_LAUNCH, Buffers
from ...kernels.persistent_config import is_host_bound
from ..buffer_layout import BufferLayout, create_steps_view, create_view
from ..program import ATTENTION_WORKSPACE, Copy
from .lowering import KERNEL_SCRATCH, LoweredLaunches, LoweredLoop, lower_copies, lower_loop

_CURRENT_DEVICE = contextlib.nullcontext()


@cache_results
def _lower_program(layout: BufferLayout) -> tuple[LoweredLaunches | None, LoweredLoop, LoweredLaunches | None]:
    return (
        lower_copies(layout, layout.program.prologue),
        lower_loop(layout),
        lower_copies(layout, layout.program.epilogue),
    )


class KernelExecutor:
    """The `Executor` of the `triton` backend."""

    def __init__(self, layout: BufferLayout, tensors: dict[str, Tensor], options: AttentionOptions) -> None:
        self._layout, self._tensors, like = layout, tensors, tensors["inputs"]
        if not like.is_cuda:
            launch.check_device(like)
        self._prologue, self._loop, self._epilogue = _lower_program(layout)
        loop, step_count = self._loop.lowered, layout.extents.step_count
        self.attention_plan = loop.attention_plan
        if loop.scratch_size:
            tensors[KERNEL_SCRATCH] = like.new_empty(loop.scratch_size)
        if layout.program.is_backward and loop.attention_plan is not None:
            shape, dtype = (step_count, *loop.attention_plan.workspace_shape), get_accumulator_dtype(layout.dtype)
            tensors[ATTENTION_WORKSPACE] = like.new_empty(shape, dtype=dtype)
        is_current = not like.is_cuda or torch.cuda.current_device() == layout.device_index
        self._device = _CURRENT_DEVICE if is_current else torch.cuda.device(layout.device_index)
        self._takes_addresses = launch.is_nvidia_target() and not like.is_meta
        self._loop_buffers: Buffers | None = None
        self._counters: Tensor | None = None
        # In a CUDA graph a launch costs no host time, and each separate kernel has its own number of warps.
        self._is_fused = (
            not layout.program.is_single_step and is_host_bound(loop.cycles_per_phase) and not runtime.is_capturing()
        )

    def _locate(self, launches: LoweredLaunches) -> Buffers:
        """Return the address of each view or, where kernels take none, a tensor with its entries."""
        tensors = self._tensors
        if self._takes_addresses:
            addresses = [*map(Tensor.data_ptr, map(tensors.__getitem__, launches.storages))]
            if 0 in addresses:
                for name in (name for name, tensor in tensors.items() if tensor.numel() and not tensor.data_ptr()):
                    raise ValueError(f"{name} has no storage for a kernel to read: it may be freed, sharded or fake")
            return [*map(operator.add, addresses, launches.byte_offsets)]
        return [
            create_view(tensors, view, view.format.shape, view.format.strides)
            if view.format.period == 1
            else create_steps_view(tensors, view, 0, self._layout.count_entries(view, tensors))
            for view in launches.views
        ]

    def run_copies(self, copies: Sequence[Copy]) -> None:
        lowered = self._prologue if copies is self._layout.program.prologue else self._epilogue
        if lowered is not None:
            buffers = self._locate(lowered)
            with self._device:
                if lowered.sequence.run_fused(buffers, range(1), None) is not None:
                    lowered.sequence.run_separately(buffers, range(1))

    def run_step(self, step: int, row: Tensor) -> None:
        self._tensors["input"] = row
        if self._loop_buffers is not None:
            self._loop_buffers[self._loop.lowered.names.index("input")] = (  # type: ignore[index]
                row.data_ptr() if self._takes_addresses else row
            )
        self.run_steps(range(step, step + 1))

    def run_steps(self, steps: range, row_count: int | None = None) -> None:
        if self._loop_buffers is None:
            self._loop_buffers = self._locate(self._loop.launches)
        sequence, buffers = self._loop.lowered.sequence, self._loop_buffers
        with self._device:
            while self._is_fused and steps:
                if self._counters is None:  # one per step, since a launch may start at any
                    self._counters = self._tensors["inputs"].new_zeros(self._layout.extents.capacity, dtype=torch.int32)
                counter = (
                    self._counters.data_ptr() + 4 * steps.start
                    if self._takes_addresses
                    else self._counters[steps.start :]
                )
                if (reason := sequence.run_fused(buffers, steps[:MAX_STEPS_PER_LAUNCH], counter)) is None:
                    steps = steps[MAX_STEPS_PER_LAUNCH:]
                else:
                    log_fallback("a decoder launches each kernel of each step separately", reason)
                    self._is_fused = False
            if steps:
                self._run_separately(buffers, steps)

    def _run_separately(self, buffers: Buffers, steps: range) -> None:
        self._loop.lowered.sequence.run_separately(buffers, steps)
