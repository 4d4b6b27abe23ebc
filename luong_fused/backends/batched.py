"""The instructions that cover many steps at once, as large PyTorch operations. Both backends use them."""

import math

import torch
from torch import Tensor

from ..core import runtime
from .buffer_layout import BufferLayout, MatrixView, create_steps_view, create_view
from .live_rows import LiveRows
from .program import Buffer, Gemm, WeightGradient

_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def apply_dropout_mask(tensor: Tensor, mask: Tensor | None) -> Tensor:
    return tensor if mask is None else (tensor * mask).to(tensor.dtype)


class BatchedSteps:
    """Presents each buffer's entries at `steps` as one matrix, [steps · rows, width]; with `live`, the live rows."""

    def __init__(
        self, layout: BufferLayout, tensors: dict[str, Tensor], steps: range, live: LiveRows | None = None
    ) -> None:
        self._layout, self._tensors, self._live = layout, tensors, live
        self._first_step, self._step_count = steps.start, steps.stop - steps.start
        self._matrices: dict[tuple[Buffer, bool], Tensor] = {}
        self._column_sums: dict[Buffer, Tensor] = {}

    def _get_steps(self, buffer: Buffer) -> Tensor:
        view = self._layout.views[buffer.name]
        return create_steps_view(self._tensors, view, self._first_step + buffer.shift, self._step_count)

    def _locate_matrix(self, buffer: Buffer, is_transposed: bool) -> MatrixView | None:
        layout = self._layout
        storage, offset, (dtype, shape, _, step_stride, period) = layout.views[buffer.name]
        width, height = math.prod(shape[layout.row_axis_count :]), self._step_count * layout.row_count
        if self._step_count > 1 and step_stride != layout.row_count * width:
            return None
        index = self._first_step + buffer.shift
        shape, strides = ((width, height), (1, width)) if is_transposed else ((height, width), (width, 1))
        return MatrixView(storage, dtype, shape, strides, offset + (index % period if period else index) * step_stride)

    def _view_matrix(self, buffer: Buffer, is_transposed: bool = False) -> Tensor | None:
        """Return the matrix as a view of the buffer, or None if it cannot be one."""
        key, known = (buffer, is_transposed, self._first_step, self._step_count), self._layout.matrices
        if key not in known:
            known[key] = self._locate_matrix(buffer, is_transposed)
        if self._live is not None or (view := known[key]) is None:
            return None
        name, dtype, shape, strides, offset = view
        storage = self._tensors[name]
        return runtime.reinterpret(storage if storage.dtype is dtype else storage.view(dtype), shape, strides, offset)

    def _get_matrix(self, buffer: Buffer, is_transposed: bool = False) -> Tensor:
        if (key := (buffer, is_transposed)) not in self._matrices:
            matrix = self._view_matrix(buffer, is_transposed)
            if matrix is None and is_transposed:
                matrix = self._get_matrix(buffer).T
            elif matrix is None:
                steps = self._get_steps(buffer)
                matrix = steps.flatten(0, -2) if self._live is None else self._live.gather(steps)
            self._matrices[key] = matrix
        return self._matrices[key]

    def _get_weight(self, name: str, is_transposed: bool = False) -> Tensor:
        if not is_transposed and name in self._tensors:
            return self._tensors[name]
        view, order = self._layout.views[name], -1 if is_transposed else 1
        return create_view(self._tensors, view, view.format.shape[::order], view.format.strides[::order])

    def run_gemm(self, gemm: Gemm) -> None:
        view = self._view_matrix(gemm.out)
        out, total = view if view is not None and view.dtype is self._layout.dtype else None, None
        for source, weight, mask, is_gradient in gemm.operands:
            term = self._get_matrix(source)
            if mask is not None and not is_gradient:
                term, mask = apply_dropout_mask(term, self._get_matrix(mask)), None
            if weight is not None:
                matrix = self._get_weight(weight.name, not is_gradient)
                if mask is None and (total is None or total.dtype is term.dtype):
                    total = (
                        torch.mm(term, matrix, out=out) if total is None else torch.addmm(total, term, matrix, out=out)
                    )
                    continue
                term = torch.mm(term, matrix)
            term = term if mask is None else apply_dropout_mask(term, self._get_matrix(mask))
            total = term if total is None else torch.add(total, term, out=out)
        assert total is not None
        if gemm.bias is not None:
            total = torch.add(total, self._tensors[gemm.bias.name], out=out)
        if gemm.tanh_output is not None:
            result = torch.empty_like(total) if out is None else out
            total = _tanh_backward(total, self._get_matrix(gemm.tanh_output), grad_input=result)
        total = torch.tanh(total, out=out) if gemm.tanh else total
        if view is None and self._live is not None:
            self._live.scatter(total, self._get_steps(gemm.out))
        elif view is None:
            steps = self._get_steps(gemm.out)
            steps.copy_(total.view(steps.shape))
        elif total is not view:
            view.copy_(total)

    def compute_weight_gradient(self, instruction: WeightGradient) -> None:
        name, grad, source, mask = instruction
        if source is None:  # an LSTM's two biases have the same gradient
            known = self._column_sums.get(grad)
            self._tensors[name] = self._get_matrix(grad, True).sum(1) if known is None else known.clone()
            self._column_sums[grad] = self._tensors[name]
            return
        grad_columns, rows = self._get_matrix(grad, True), self._get_matrix(source)
        rows = rows if mask is None else apply_dropout_mask(rows, self._get_matrix(mask))
        if name in self._layout.program.slices:
            torch.mm(grad_columns, rows, out=self._get_weight(name))
        else:
            self._tensors[name] = torch.mm(grad_columns, rows)
        del self._matrices[source, False]  # it may be a copy, and no other instruction reads it
