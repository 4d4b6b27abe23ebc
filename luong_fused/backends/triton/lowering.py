"""Translate the instructions of a decoder's program into kernel launches on symbolic buffers."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...core.options import AttentionOptions, get_accumulator_dtype
from ...kernels import gemm_config, persistent_config
from ...kernels.config import cache_results
from ...kernels.copies import configure_copy, count_copy_programs
from ...kernels.gemm import GemmOperandLayout
from ...kernels.gemm_config import BatchShape, GemmOperandLayouts, GridLauncher
from ...kernels.launch import Launcher
from ...kernels.launch_sequence import BufferType, LaunchSequence, Phase
from ...kernels.persistent import Pointer
from ..buffer_layout import BUFFER_ALIGNMENT, BufferFormat, BufferLayout, BufferView, compute_dense_strides, round_up
from ..interface import AttentionOutput, Gradients, GradOutputs, Operands
from ..program import (
    ALL_STEPS,
    ATTENTION_WORKSPACE,
    Accumulate,
    AttentionBackward,
    AttentionForward,
    Buffer,
    BufferFields,
    CellBackward,
    CellForward,
    Copy,
    CopyKind,
    Gemm,
    GemmOperand,
    Program,
)
from .layout import ceil_div, compute_copy_strides
from .plan import KernelPlan
from .plan_selection import select_plan
from .search import add_token_phases

KERNEL_SCRATCH = "kernel_scratch"
# Their steps lie B · S or B elements apart. Treating them as unaligned keeps a kernel's variant independent of that.
_UNALIGNED_STEPS = "mask", "weights_dropout", "centers", "grad_centers", "choices"


class LoweredLaunches:
    def __init__(self, sequence: LaunchSequence, views: Sequence[BufferView]) -> None:
        """`views` are those of the buffers of `sequence`."""
        self.sequence, self.views = sequence, views
        self.storages = [view.storage for view in views]
        self.byte_offsets = [offset * entry.dtype.itemsize for _, offset, entry in views]


class _LoweredSteps(NamedTuple):
    """What does not depend on the step count."""

    sequence: LaunchSequence
    names: list[str]  # of the sequence's buffers
    own_views: dict[str, BufferView]  # of the buffers that only the kernels need
    scratch_size: int
    attention_plan: KernelPlan | None
    cycles_per_phase: float  # estimated


class LoweredLoop(NamedTuple):
    lowered: _LoweredSteps
    launches: LoweredLaunches


class _SymbolicTensor:
    """What an attention plan asks of a tensor that it only passes on to a launch."""

    def __init__(self, lowering: "_Lowering", buffer: Buffer) -> None:
        self.buffer, self._lowering = buffer, lowering
        self.dtype, self.shape, self._strides, _, _ = lowering.formats[buffer.name]

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def get_device(self) -> int:
        return self._lowering.batch.device

    def new_empty(self, *shape: int, dtype: torch.dtype | None = None) -> "_SymbolicTensor":
        return _SymbolicTensor(self._lowering, self._lowering.allocate(shape, dtype or self.dtype))


class _Lowering:
    def __init__(self, program: Program, formats: dict[str, BufferFormat], batch: BatchShape) -> None:
        self.program, self.formats, self.batch = program, formats, batch
        is_training = any(spec.storage == "workspace" for spec in program.buffers.values())
        self._bucket = batch._replace(n_rows=persistent_config.get_row_bucket(batch, is_training))
        self.indices: dict[str, int] = {}
        self.phases: list[Phase] = []
        self.program_counts: list[int] = []
        self.numbers: list[tuple[float, ...]] = []
        self.own_views: dict[str, BufferView] = {}
        self.scratch_size, self.cycles = 0, 0.0
        self.attention_plan: KernelPlan | None = None
        self._partial_sums: dict[GemmOperand, GemmOperand] = {}
        # The gate gradients are four times as wide as a state, so their GEMMs are worth a split along K.
        gates = {
            buffer.name
            for cell in program.loop
            if isinstance(cell, CellBackward)
            for buffer in (cell.grad_input_gates, cell.grad_recurrent_gates)
        }
        self._deep_operands = [
            operand
            for instruction in program.loop
            if isinstance(instruction, (Gemm, CellBackward))
            for operand in instruction.operands
            if operand.source.name in gates
        ]

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Buffer:
        name, unit = f"{KERNEL_SCRATCH}{len(self.own_views)}", self.batch.dtype.itemsize
        self.formats[name] = BufferFormat(dtype, shape, compute_dense_strides(shape))
        offset = self.scratch_size * unit // dtype.itemsize
        self.own_views[name] = BufferView(KERNEL_SCRATCH, offset, self.formats[name])
        self.scratch_size += round_up(ceil_div(max(1, math.prod(shape)) * dtype.itemsize, unit), BUFFER_ALIGNMENT)
        return Buffer(name)

    def add_launch(
        self, launcher: Launcher, program_count: int, buffers: Sequence[object], numbers: Sequence[float]
    ) -> None:
        pointers: list[Pointer | None] = []
        for buffer in buffers:
            if buffer is None:
                pointers.append(None)
                continue
            name, shift = buffer.buffer if isinstance(buffer, _SymbolicTensor) else cast(Buffer, buffer)
            index, period = self.indices.setdefault(name, len(self.indices)), self.formats[name].period
            pointers.append(Pointer(index, 0 if period == 1 else shift, period))
        self.phases.append(Phase(launcher, tuple(pointers)))
        self.program_counts.append(program_count)
        self.numbers.append(tuple(numbers))

    def _add_gemm_launch(self, configured: GridLauncher, *buffers: Buffer | None) -> None:
        self.add_launch(
            configured.launcher, configured.count_programs(self.batch.n_rows), buffers, (self.batch.n_rows,)
        )
        self.cycles += configured.cycles

    def _get_width(self, buffer: Buffer) -> int:
        return self.formats[buffer.name].shape[-1]

    def _get_operand_layout(self, operand: GemmOperand) -> GemmOperandLayout:
        if operand.weight is None:
            is_split = operand.source.name in self.own_views
            return GemmOperandLayout(split_k=self.formats[operand.source.name].shape[0] if is_split else 1)
        _, (n, k), (stride_n, stride_k), _, _ = self.formats[operand.weight.name]
        if operand.is_gradient:
            return GemmOperandLayout(n, stride_k, stride_n)
        return GemmOperandLayout(k, stride_n, stride_k, masks_result=operand.dropout_mask is None)

    def _split_deep_operands(self, operands: Sequence[GemmOperand]) -> None:
        """Compute the deep ones among `operands` in a split-K launch, if that is faster.

        The launch has room for two, so a single one takes along a later one whose source the previous step wrote.
        """
        group = [operand for operand in operands if operand in self._deep_operands]
        if not group:
            return
        group += [operand for operand in self._deep_operands if operand.source.shift and operand not in group]
        group = group[:2]
        self._deep_operands = [operand for operand in self._deep_operands if operand not in group]
        widths = tuple(self._get_width(cast(Buffer, operand.weight)) for operand in group)
        configured = gemm_config.configure_split_k_gemm(
            self._bucket, widths, tuple(map(self._get_operand_layout, group))
        )
        if configured is None:
            return
        split_k, buffers = configured.blocks.split_k, list[Buffer | None]()
        for operand, width in zip(group, widths, strict=True):
            partials = self.allocate((split_k, self.batch.n_rows, width), get_accumulator_dtype(self.batch.dtype))
            buffers += partials, operand.source, operand.weight
            self._partial_sums[operand] = GemmOperand(partials, None, operand.dropout_mask)
        self._add_gemm_launch(configured, *buffers, *[None] * (6 - len(buffers)))

    def _get_operand_arguments(
        self, operands: Sequence[GemmOperand], count: int
    ) -> tuple[list[Buffer | None], GemmOperandLayouts]:
        """Return the buffers and the layouts of a kernel that takes `count` operands."""
        self._split_deep_operands(operands)
        operands = [self._partial_sums.get(operand, operand) for operand in operands]
        buffers = [buffer for source, weight, mask, _ in operands for buffer in (source, weight, mask)]
        unused = [None] * (count - len(operands))
        return [*buffers, *unused * 3], (*map(self._get_operand_layout, operands), *unused)

    def add_gemm(self, gemm: Gemm) -> None:
        buffers, layouts = self._get_operand_arguments(gemm.operands, 2)
        configured = gemm_config.configure_gemm_epilogue(self._bucket, self._get_width(gemm.out), layouts, gemm.tanh)
        self._add_gemm_launch(configured, gemm.out, *buffers, gemm.bias, gemm.tanh_output)

    def add_accumulate(self, accumulate: Accumulate) -> None:
        launcher, size = gemm_config.configure_accumulate(), math.prod(self.formats[accumulate.out.name].shape)
        self.add_launch(launcher, ceil_div(size, launcher.get_size("BLOCK")), accumulate, (size,))

    def add_cell_forward(self, cell: CellForward) -> None:
        state, gates = cell.state, next((operand.source for operand in cell.operands if operand.weight is None), None)
        buffers, layouts = self._get_operand_arguments([operand for operand in cell.operands if operand.weight], 2)
        recurrent = self._get_operand_layout(GemmOperand(state.hidden, cell.recurrent_weight))
        self._add_gemm_launch(
            gemm_config.configure_cell_forward(self._bucket, recurrent.k, layouts, recurrent),
            *(state.new_hidden, state.new_cell_state, state.gates, state.hidden, state.cell_state, state.dropout_mask),
            *(gates, *buffers, cell.recurrent_weight, cell.input_bias, cell.recurrent_bias),
        )

    def add_cell_backward(self, cell: CellBackward) -> None:
        state, (buffers, layouts) = cell.state, self._get_operand_arguments(cell.operands, 3)
        self._add_gemm_launch(
            gemm_config.configure_cell_backward(self._bucket, self._get_width(state.hidden), layouts),
            *(cell.grad_input_gates, cell.grad_recurrent_gates, cell.grad_hidden, cell.grad_cell_state, *buffers),
            *(state.gates, state.hidden, state.cell_state, state.new_cell_state, state.dropout_mask),
        )

    def _get_tensors(self, fields: BufferFields) -> dict[str, Tensor]:
        return {name: cast(Tensor, buffer and _SymbolicTensor(self, buffer)) for name, buffer in fields.items()}

    def add_attention(self, attention: AttentionForward | AttentionBackward, options: AttentionOptions) -> None:
        operands = Operands(**self._get_tensors(attention.operands))
        options = options._replace(**self._get_tensors(attention.options))  # type: ignore[arg-type]
        self.attention_plan = plan = select_plan(operands, options, self._bucket.n_rows)
        self.cycles += persistent_config.estimate_attention_cycles(self._bucket, plan.key_width + plan.value_width)
        if isinstance(attention, AttentionForward):
            outputs = AttentionOutput(**self._get_tensors(attention.outputs))
            plan.write_results(self.add_launch, operands, options, outputs)
            return
        shape, dtype = plan.workspace_shape, get_accumulator_dtype(self.batch.dtype)
        entry = BufferFormat(dtype, shape, compute_dense_strides(shape), math.prod(shape), ALL_STEPS)
        self.formats[ATTENTION_WORKSPACE] = entry
        self.own_views[ATTENTION_WORKSPACE] = BufferView(ATTENTION_WORKSPACE, 0, entry)
        plan.write_step_gradients(
            self.add_launch,
            operands,
            options,
            cast(Tensor, attention.probabilities),
            GradOutputs(**self._get_tensors(attention.grad_outputs)),
            compute_copy_strides(plan.context_shape, False),
            Gradients(**self._get_tensors(attention.gradients)),
            cast(Tensor, Buffer(ATTENTION_WORKSPACE)),
        )

    def create_sequence(self) -> LaunchSequence:
        formats = [self.formats[name] for name in self.indices]
        types = tuple(
            BufferType(
                entry.dtype,
                name not in _UNALIGNED_STEPS
                and (entry.period == 1 or entry.step_stride * entry.dtype.itemsize % 16 == 0),
            )
            for name, entry in zip(self.indices, formats, strict=True)
        )
        strides = tuple(entry.step_stride for entry in formats)
        counts, numbers = tuple(self.program_counts), tuple(self.numbers)
        return LaunchSequence(tuple(self.phases), counts, numbers, types, strides, self.batch.device, True)


@cache_results
def _lower_steps(
    program: Program, formats: tuple[BufferFormat, ...], batch: BatchShape, options: AttentionOptions
) -> _LoweredSteps:
    names = [buffer.name for buffer in program.loop_buffers]
    lowering = _Lowering(program, dict(zip(names, formats, strict=True)), batch)
    for instruction in program.loop:
        match instruction:
            case Gemm():
                lowering.add_gemm(instruction)
            case Accumulate():
                lowering.add_accumulate(instruction)
            case CellForward():
                lowering.add_cell_forward(instruction)
            case CellBackward():
                lowering.add_cell_backward(instruction)
            case AttentionForward() | AttentionBackward():
                lowering.add_attention(instruction, options)
            case _:
                lowering.cycles += add_token_phases(
                    lowering.add_launch, lowering.allocate, instruction, lowering.formats, batch
                )
    return _LoweredSteps(
        lowering.create_sequence(),
        list(lowering.indices),
        lowering.own_views,
        lowering.scratch_size,
        lowering.attention_plan,
        lowering.cycles / len(lowering.phases),
    )


def lower_loop(layout: BufferLayout) -> LoweredLoop:
    """Calls that differ only in their step count share all of the work but the offsets."""
    views, batch = layout.views, BatchShape(layout.dtype, layout.device_index, math.prod(layout.extents.rows))
    formats = tuple([views[buffer.name].format for buffer in layout.program.loop_buffers])
    lowered = _lower_steps(layout.program, formats, batch, layout.options)
    all_views: Mapping[str, BufferView] = views | lowered.own_views
    return LoweredLoop(lowered, LoweredLaunches(lowered.sequence, [all_views[name] for name in lowered.names]))


class _CopySignature(NamedTuple):
    kind: CopyKind
    dtypes: tuple[torch.dtype | None, ...]  # of each buffer of `copy_steps`


@cache_results
def _create_copy_sequence(copies: tuple[_CopySignature, ...], device: int) -> LaunchSequence:
    """Return the sequence without its sizes, which is the part that calls with other lengths share."""
    phases, types = [], list[BufferType]()
    for kind, dtypes in copies:
        pointers: list[Pointer | None] = []
        for dtype in dtypes:
            pointers.append(None if dtype is None else Pointer(len(types)))
            types += [] if dtype is None else [BufferType(dtype, False)]
        phases.append(Phase(configure_copy(kind.name), tuple(pointers)))
    return LaunchSequence(tuple(phases), (0,), (), tuple(types), (0,) * len(types), device, False)


def lower_copies(layout: BufferLayout, copies: Sequence[Copy]) -> LoweredLaunches | None:
    """Each copy is a phase with buffers of its own, whose views start at its first entry."""
    if not copies:
        return None
    rows, all_lengths = layout.extents.rows, layout.views.get("input_lengths")
    # The kernel sees [steps, rows, width]: a beam's rows and a history's channels are dense.
    row_axis = 2 if len(rows) > 1 and rows[1] > 1 else 1
    views, signatures, program_counts, numbers = list[BufferView](), [], [], []
    for copy in copies:
        out, source, step_count = layout.locate_copy(copy)
        lengths = None if copy.kind in (CopyKind.TO_FIRST, CopyKind.TO_LAST) else all_lengths
        views += filter(None, (out, source, lengths))
        signatures.append(
            _CopySignature(
                copy.kind, (out.format.dtype, source and source.format.dtype, lengths and lengths.format.dtype)
            )
        )
        source_strides = (0, 0) if source is None else (source.format.strides[0], source.format.strides[row_axis])
        strides = out.format.strides[0], out.format.strides[row_axis], *source_strides
        width = math.prod(out.format.shape[1 + layout.row_axis_count :])
        program_counts.append(count_copy_programs(step_count * layout.row_count, width))
        numbers.append((*strides, layout.row_count, step_count, width))
    sequence = _create_copy_sequence(tuple(signatures), layout.device_index)
    return LoweredLaunches(sequence.replace_sizes(tuple(program_counts), tuple(numbers)), views)
