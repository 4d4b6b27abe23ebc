"""Run a decoder's program in PyTorch operations, on views of its buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core import runtime
from ...core.options import AttentionOptions, get_accumulator_dtype
from ..buffer_layout import BufferLayout, BufferView, create_steps_view, create_view
from ..interface import GradOutputs, NeedsInputGrad, Operands
from ..live_rows import create_live_mask
from ..program import (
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
)
from . import cells
from .cells import StepTensors
from .plan import OperationPlan, widen
from .positions import get_positions

_ROW_TENSORS = "keys", "values", "lengths", "present"  # the inputs without steps whose first axis is the batch


def _select_fields(fields: BufferFields, step: StepTensors) -> dict[str, Tensor]:
    return {name: step[buffer] for name, buffer in fields.items()}


def _write_fields(fields: BufferFields, results: object, step: StepTensors) -> None:
    for name, buffer in fields.items():
        if buffer is not None:
            step[buffer].copy_(getattr(results, name))


class OperationExecutor:
    """The `Executor` of the `torch` backend."""

    def __init__(self, layout: BufferLayout, tensors: dict[str, Tensor], options: AttentionOptions) -> None:
        self._layout, self._tensors, self._all_options = layout, tensors, options
        self.attention_plan: OperationPlan | None = None
        # For the first `_row_count` rows: the tensors that every step shares, and the entries of the others.
        self._row_count: int | None = -1
        self._options, self._shared = options, StepTensors()
        self._entries: list[tuple[Buffer, Sequence[Tensor]]] = []

    def _create_view(self, view: BufferView) -> Tensor:
        return create_view(self._tensors, view, view.format.shape, view.format.strides)

    def run_copies(self, copies: Sequence[Copy]) -> None:
        lengths = self._tensors.get("input_lengths")
        for copy in copies:
            out_view, source_view, count = self._layout.locate_copy(copy)
            out = self._create_view(out_view)
            if source_view is None or copy.kind is CopyKind.TO_LENGTH:
                out.zero_()
            if source_view is None:
                continue
            source = self._create_view(source_view)
            if lengths is None and copy.kind is CopyKind.TO_LENGTH:
                out[-1] = source[0]
            elif lengths is None or copy.kind is CopyKind.TO_FIRST:
                out.copy_(source)
            elif copy.kind is CopyKind.SEQUENCE:
                out.copy_(source).masked_fill_(~create_live_mask(lengths, count).unsqueeze(2), 0)
            else:
                indices = lengths, torch.arange(lengths.shape[0], device=lengths.device)
                if copy.kind is CopyKind.TO_LENGTH:
                    out[indices] = source[0].to(out.dtype)
                else:
                    out.copy_(source[indices])

    def run_step(self, step: int, row: Tensor) -> None:
        self._tensors["input"] = self._shared[Buffer("input")] = row
        with torch.no_grad(), runtime.without_autocast():
            self.run_steps(range(step, step + 1))

    def _create_step_views(self, row_count: int | None) -> None:
        layout, tensors, program = self._layout, self._tensors, self._layout.program
        self._row_count, self._shared, self._entries, self._options = row_count, {None: None}, [], self._all_options  # type: ignore[dict-item]
        entries: dict[str, Sequence[Tensor]] = {}
        for buffer in program.loop_buffers:
            name, view = buffer.name, layout.views[buffer.name]
            _, shape, strides, _, period = view.format
            if period != 1 and not program.is_single_step:
                if name not in entries:
                    steps = create_steps_view(tensors, view, 0, layout.count_entries(view, tensors))
                    entries[name] = (steps if row_count is None else steps[:, :row_count]).unbind()
                self._entries.append((buffer, entries[name]))
            elif name in program.loop_weights and not program.is_backward:
                self._shared[buffer] = create_view(tensors, view, shape[::-1], strides[::-1])
            else:
                is_whole = period == 1 and name in tensors
                tensor = tensors[name] if is_whole else create_view(tensors, view, shape, strides, buffer.shift)
                has_rows = row_count is not None and (name in program.buffers or name in _ROW_TENSORS)
                self._shared[buffer] = tensor[:row_count] if has_rows else tensor
        if row_count is not None and (positions := get_positions(self._options)) is not None:
            key_cache = self._options.key_cache
            self._options = self._options._replace(
                padding_cache=positions.select_first(row_count),
                key_cache=None if key_cache is None else key_cache[:row_count],
            )

    def _get_attention_arguments(
        self, instruction: AttentionForward | AttentionBackward, step: StepTensors
    ) -> tuple[OperationPlan, Operands, AttentionOptions]:
        operands = Operands(**_select_fields(instruction.operands, step))
        options = self._options._replace(**_select_fields(instruction.options, step))  # type: ignore[arg-type]
        if self.attention_plan is None:
            self.attention_plan = OperationPlan(operands)
        return self.attention_plan, operands, options

    def _run_attention(self, instruction: AttentionForward, step: StepTensors) -> None:
        plan, operands, options = self._get_attention_arguments(instruction, step)
        results = plan.attend(operands, options, instruction.outputs["weights"] is not None, True)
        _write_fields(instruction.outputs, results, step)

    def _run_attention_backward(self, instruction: AttentionBackward, step: StepTensors, index: int) -> None:
        plan, operands, options = self._get_attention_arguments(instruction, step)
        # With a widened query, its gradient is not rounded to 16 bits on the way.
        operands = Operands._make(None if tensor is None else widen(tensor) for tensor in operands)
        grad_outputs = GradOutputs(**_select_fields(instruction.grad_outputs, step))
        needs = NeedsInputGrad(**{name: buffer is not None for name, buffer in instruction.gradients.items()})
        gradients, packed = plan.compute_step_gradients(
            operands, options, step[instruction.probabilities], grad_outputs, needs
        )
        _write_fields(instruction.gradients, gradients, step)
        if ATTENTION_WORKSPACE not in self._tensors:
            extents, allocate = self._layout.extents, packed.new_empty if self._row_count is None else packed.new_zeros
            shape = extents.step_count, extents.rows[0], *packed.shape[1:]
            self._tensors[ATTENTION_WORKSPACE] = allocate(shape, dtype=get_accumulator_dtype(packed.dtype))
        self._tensors[ATTENTION_WORKSPACE][index, : self._row_count] = packed

    def run_steps(self, steps: range, row_count: int | None = None) -> None:
        if row_count != self._row_count:
            self._create_step_views(row_count)
        step = self._shared
        for index in steps:
            for buffer, entries in self._entries:
                step[buffer] = entries[(index + buffer.shift) % len(entries)]
            for instruction in self._layout.program.loop:
                match instruction:
                    case CellForward():
                        cells.run_cell_forward(instruction, step)
                    case AttentionForward():
                        self._run_attention(instruction, step)
                    case Gemm():
                        cells.run_gemm(instruction, step)
                    case CellBackward():
                        cells.run_cell_backward(instruction, step)
                    case AttentionBackward():
                        self._run_attention_backward(instruction, step, index)
                    case Accumulate(out, addend):
                        step[out].add_(step[addend])
