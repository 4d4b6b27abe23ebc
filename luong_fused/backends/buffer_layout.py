"""Where each buffer of a `Program` lies, for one batch size, step count and source length.

The arithmetic never branches on a size, so it also gives the shapes of a traced call.
"""

import math
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import runtime
from ..core.named_tuples import allow_graph_breaks
from ..core.options import AttentionOptions, get_accumulator_dtype
from .program import ALL_STEPS, SOURCE_LENGTH, Buffer, BufferSpec, Copy, CopyKind, Program

ENTRY_ALIGNMENT = 8  # elements, so that loads are vectorised at every step whatever the batch size
BUFFER_ALIGNMENT = 128  # elements: whole cache lines


class BufferFormat(NamedTuple):
    """One entry of a buffer, and how the entries repeat. It does not depend on the step count."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    step_stride: int = 0
    period: int = 1


class BufferView(NamedTuple):
    storage: str  # the name of a tensor
    offset: int  # in elements of the format's dtype
    format: BufferFormat


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class MatrixView(NamedTuple):
    storage: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@allow_graph_breaks
class Extents(NamedTuple):
    rows: tuple[int, ...]  # [B] or [B, beam]
    step_count: int
    capacity: int  # the steps that the buffers have room for; `unroll` may take fewer
    source_length: int


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def compute_dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1])


def _insert(values: tuple[int, ...], index: int, value: int) -> tuple[int, ...]:
    return *values[:index], value, *values[index:]


def _get_format(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], axis: int | None) -> BufferFormat:
    """Return the format of a tensor whose steps lie along `axis`."""
    if axis is None:
        return BufferFormat(dtype, shape, strides)
    entry_shape, entry_strides = shape[:axis] + shape[axis + 1 :], strides[:axis] + strides[axis + 1 :]
    return BufferFormat(dtype, entry_shape, entry_strides, strides[axis], ALL_STEPS)


class BufferLayout:
    """The view of every buffer and input tensor of `program`, and the tensors to allocate. It holds no tensor."""

    def __init__(
        self, program: Program, extents: Extents, tensors: Mapping[str, Tensor], options: AttentionOptions
    ) -> None:
        """`options` holds only the numbers of the attention's options."""
        self.program, self.extents, self.options = program, extents, options
        self.dtype, self.device_index = tensors["inputs"].dtype, tensors["inputs"].get_device()
        self.row_count, self.row_axis_count = math.prod(extents.rows), len(extents.rows)
        self.allocations: dict[str, Allocation] = {}
        self.matrices: dict[Hashable, MatrixView | None] = {}  # a cache for `BatchedSteps`
        self.views = {
            name: BufferView(
                name, 0, _get_format(tensor.dtype, tuple(tensor.shape), tensor.stride(), program.time_axes.get(name))
            )
            for name, tensor in tensors.items()
        }
        sizes: dict[str, int] = {}
        for name, spec in program.buffers.items():
            dtype = get_accumulator_dtype(self.dtype) if spec.is_accumulator else self.dtype
            shape = *extents.rows, *[extents.source_length if size is SOURCE_LENGTH else size for size in spec.shape]
            if spec.storage == "result":
                self._add_result(name, dtype, shape)
            else:
                sizes[spec.storage] = self._add_buffer(name, spec, dtype, shape, sizes.get(spec.storage, 0))
        for storage, size in sizes.items():
            if storage not in tensors:
                self.allocations[storage] = Allocation((size,), (1,), self.dtype)
        for name, (parent, start, stop) in program.slices.items():
            if parent not in self.views:  # the gradient of a weight that is written in column blocks
                weight = tensors[parent.removeprefix("grad_")]
                self._add_result(parent, weight.dtype, tuple(weight.shape))
            storage, offset, (dtype, shape, strides, *steps) = self.views[parent]
            sliced = BufferFormat(dtype, (*shape[:-1], stop - start), strides, *steps)
            self.views[name] = BufferView(storage, offset + start * strides[-1], sliced)

    def _add_buffer(self, name: str, spec: BufferSpec, dtype: torch.dtype, shape: tuple[int, ...], start: int) -> int:
        """Place a buffer at `start` in its storage and return its end, both in elements of the storage."""
        step_stride, ratio = round_up(math.prod(shape), ENTRY_ALIGNMENT), dtype.itemsize // self.dtype.itemsize
        buffer_format = BufferFormat(dtype, shape, compute_dense_strides(shape), step_stride, spec.period)
        self.views[name] = BufferView(spec.storage, start // ratio, buffer_format)
        return start + round_up(step_stride * (spec.period or self.extents.capacity + 1) * ratio, BUFFER_ALIGNMENT)

    def _add_result(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        axis, strides = self.program.time_axes.get(name), compute_dense_strides(shape)
        if axis is not None:
            step_stride, shape = math.prod(shape), _insert(shape, axis, self.extents.step_count)
            # A GEMM writes a gradient, so its steps are outermost in memory whatever their axis.
            strides = _insert(strides, axis, step_stride) if self.program.is_backward else compute_dense_strides(shape)
        self.allocations[name] = Allocation(shape, strides, dtype)
        self.views[name] = BufferView(name, 0, _get_format(dtype, shape, strides, axis))

    def _select_entries(self, buffer: Buffer, first_index: int, count: int, repeats: bool = False) -> BufferView:
        """Return a view of [count, *shape], from the entry `first_index` of `buffer`. If it `repeats`, of that one."""
        storage, offset, (dtype, shape, strides, step_stride, period) = self.views[buffer.name]
        offset += (first_index % period if period else first_index) * step_stride
        return BufferView(
            storage, offset, BufferFormat(dtype, (count, *shape), (step_stride * (not repeats), *strides))
        )

    def locate_copy(self, copy: Copy) -> tuple[BufferView, BufferView | None, int]:
        """Return the entries that `copy` writes, those that it may read, and the count of the former."""
        (kind, out, source), last = copy, self.extents.step_count
        count = last if kind is CopyKind.SEQUENCE else last + 1 if kind is CopyKind.TO_LENGTH else 1
        written = self._select_entries(out, last if kind is CopyKind.TO_LAST else out.shift, count)
        if source is None:
            return written, None, count
        if kind is not CopyKind.FROM_LENGTH:
            return written, self._select_entries(source, source.shift, count, kind is CopyKind.TO_LENGTH), count
        has_lengths = "input_lengths" in self.views
        return written, self._select_entries(source, *((0, last + 1) if has_lengths else (last, 1))), count

    def count_entries(self, view: BufferView, tensors: Mapping[str, Tensor]) -> int:
        if view.format.period != ALL_STEPS:
            return view.format.period
        if view.storage in ("workspace", "scratch"):
            return self.extents.capacity + 1
        return tensors[view.storage].shape[self.program.time_axes.get(view.storage) or 0]

    def allocate(self, like: Tensor, names: Collection[str] | None = None) -> dict[str, Tensor]:
        """Return the uninitialised storages and results, or those among `names`, on the device of `like`."""
        allocate = runtime.select_allocator(like)
        return {name: allocate(*each) for name, each in self.allocations.items() if names is None or name in names}


def create_view(
    tensors: Mapping[str, Tensor], view: BufferView, shape: tuple[int, ...], strides: tuple[int, ...], index: int = 0
) -> Tensor:
    """Return a tensor with `shape` and `strides` that starts at the entry `index` of `view`."""
    storage, (dtype, _, _, step_stride, period) = tensors[view.storage], view.format
    storage = storage if storage.dtype is dtype else storage.view(dtype)
    offset = view.offset + (index % period if period else index) * step_stride
    return runtime.reinterpret(storage, shape, strides, offset)


def create_steps_view(tensors: Mapping[str, Tensor], view: BufferView, first_index: int, count: int) -> Tensor:
    """Return `count` consecutive entries of `view` as [count, *shape]."""
    _, shape, strides, step_stride, _ = view.format
    return create_view(tensors, view, (count, *shape), (step_stride, *strides), first_index)
