"""Count the PyTorch operations of a run on the CPU that would each be a launch on a GPU.

The profiler watches, since a dispatch mode would send the library down another route. A GPU runs a recurrent cell as
its products and one fused kernel in each direction, so the CPU's many small operations within a cell are not counted.
"""

import functools
import os
from collections.abc import Callable, Iterator

import torch
from torch.autograd.profiler_util import FunctionEvent

_CELLS = "aten::lstm_cell", "aten::gru_cell"
_BESIDE_FUSED_CELL = "aten::addmm", "aten::mm", "aten::sum"
_FREE = "empty", "new_empty", "resize_", "_unsafe_view", "unsafe_split", "_local_scalar_dense", "set_", "detach_"
_BACKWARD = "autograd::engine::evaluate_function"


@functools.cache
def _has_kernel(name: str) -> bool:
    """False for a view, an allocation, and an operation that only calls others."""
    space, _, short = name.partition("::")
    if space != "aten" or short.startswith(_FREE):
        return False
    packet = getattr(torch.ops.aten, short)
    return any(
        not (
            overload.is_view
            or torch.Tag.inplace_view in overload.tags
            or overload.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        )
        for overload in (getattr(packet, each) for each in packet.overloads())
        if torch._C._dispatch_has_kernel(overload.name()) and not any(a.is_out for a in overload._schema.arguments)
    )


def _kernels(event: FunctionEvent) -> Iterator[FunctionEvent]:
    if event.name in _CELLS or _has_kernel(event.name):
        yield event
    else:
        for child in event.cpu_children:
            yield from _kernels(child)


def _within(event: FunctionEvent) -> Iterator[FunctionEvent]:
    for child in event.cpu_children:
        yield child
        yield from _within(child)


def pytorch_launches(run: Callable[[], object]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce itself
    with torch.autograd.profiler.profile() as profile:
        run()
    outermost = [event for event in profile.function_events if event.cpu_parent is None]
    has_backward = any(event.name.startswith(_BACKWARD) for event in outermost)
    count, nodes_of_cells = 0, set()
    for event in outermost:
        of_cell = event.name.startswith(_BACKWARD) and event.sequence_nr in nodes_of_cells
        for kernel in _kernels(event):
            if kernel.name in _CELLS:
                nodes_of_cells |= {inner.sequence_nr for inner in _within(kernel)} - {-1}
                count += 3 + has_backward
            else:
                count += not of_cell or kernel.name in _BESIDE_FUSED_CELL
    return count
