"""The GEMMs and the cells of one decoder step, in PyTorch operations that write into the step's tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..program import Buffer, CellBackward, CellForward, Gemm, GemmOperand
from .plan import widen

MIN_ELEMENTS_TO_SHARD, MAX_ROWS_TO_SHARD = 1 << 17, 512

# The tensor of each buffer at one step, and None for None. A weight is [K, N], so it multiplies from the right.
StepTensors = dict[Buffer | None, Tensor]

_sigmoid_backward = torch.ops.aten.sigmoid_backward.default
_tanh_backward = torch.ops.aten.tanh_backward.default


def _count_shards(rows: Tensor, weight: Tensor) -> int:
    """Return the number of threads among which to shard a weight's columns. BLAS runs a thin GEMM on a single one."""
    if weight.numel() < MIN_ELEMENTS_TO_SHARD or not rows.is_cpu or rows.numel() > MAX_ROWS_TO_SHARD * len(weight):
        return 1
    return math.gcd(torch.get_num_threads(), weight.shape[1])


def _sum_products(operands: Sequence[GemmOperand], step: StepTensors) -> Tensor:
    """Return the sum of `operands`, which have weights, before any mask on a result."""
    total, shard_count = None, 0
    for source, weight_buffer, mask, is_gradient in operands:
        rows, weight = step[source], step[weight_buffer]
        shard_count = shard_count or _count_shards(rows, weight)
        matrix = (rows if mask is None or is_gradient else (rows * step[mask]).to(rows.dtype)).flatten(0, -2)
        if shard_count == 1:
            total = torch.mm(matrix, weight) if total is None else total.addmm_(matrix, weight)
            continue
        (k, n), (stride_k, stride_n) = weight.shape, weight.stride()
        shards = weight.as_strided(
            (shard_count, k, n // shard_count), (n // shard_count * stride_n, stride_k, stride_n)
        )
        matrix = matrix.expand(shard_count, -1, -1)
        total = torch.bmm(matrix, shards) if total is None else total.baddbmm_(matrix, shards)
    assert total is not None
    return widen(total if shard_count == 1 else total.transpose(0, 1)).reshape(*rows.shape[:-1], weight.shape[1])


def _sum_operands(operands: Sequence[GemmOperand], addend: Buffer | None, step: StepTensors) -> Tensor:
    """Return the sum of `operands` and `addend` as a new tensor in the accumulator dtype."""
    fusable = [operand for operand in operands if operand.weight and not (operand.is_gradient and operand.dropout_mask)]
    total = _sum_products(fusable, step) if fusable else None
    for operand in operands:
        if operand not in fusable:
            term = step[operand.source] if operand.weight is None else _sum_products([operand], step)
            term = term if operand.dropout_mask is None else term * step[operand.dropout_mask]
            total = widen(term).clone() if total is None else total.add_(term)
    assert total is not None
    return total if addend is None else total.add_(step[addend])


def run_gemm(gemm: Gemm, step: StepTensors) -> None:
    total = _sum_operands(gemm.operands, gemm.bias, step)
    if gemm.tanh:
        torch.tanh(total, out=step[gemm.out])
    else:
        step[gemm.out].copy_(_tanh_backward(total, widen(step[gemm.tanh_output])) if gemm.tanh_output else total)


def run_cell_forward(cell: CellForward, step: StepTensors) -> None:
    state = cell.state
    hidden, new_hidden = step[state.hidden], step[state.new_hidden]
    recurrent, width = GemmOperand(state.hidden, cell.recurrent_weight), hidden.shape[-1]
    if state.cell_state is None:
        sizes = 2 * width, width
        input_gates, input_candidate = _sum_operands(cell.operands, cell.input_bias, step).split_with_sizes(sizes, -1)
        gate_sums, recurrent_candidate = _sum_operands([recurrent], cell.recurrent_bias, step).split_with_sizes(
            sizes, -1
        )
        reset_gate, update_gate = gate_sums.add_(input_gates).sigmoid_().chunk(2, -1)
        candidate = torch.addcmul(input_candidate, reset_gate, recurrent_candidate).tanh_()
        new_hidden.copy_(torch.lerp(candidate, widen(hidden), update_gate))
        gates = reset_gate, update_gate, candidate, recurrent_candidate
    else:
        gate_sums = _sum_operands([*cell.operands, recurrent], cell.input_bias, step)
        if cell.recurrent_bias is not None:
            gate_sums.add_(step[cell.recurrent_bias])
        input_gate, forget_gate, candidate, output_gate = gate_sums.chunk(4, -1)
        candidate = candidate.contiguous().tanh()  # the tanh of a slice is several times slower
        gate_sums.sigmoid_()
        new_cell_state = step[state.new_cell_state]
        torch.addcmul(forget_gate * step[state.cell_state], input_gate, candidate, out=new_cell_state)
        torch.mul(new_cell_state.tanh(), output_gate, out=new_hidden)
        gates = input_gate, forget_gate, candidate, output_gate
    if state.dropout_mask is not None:
        new_hidden.mul_(step[state.dropout_mask])
    if state.gates is not None:
        torch.cat(gates, -1, out=step[state.gates])


def run_cell_backward(cell: CellBackward, step: StepTensors) -> None:
    state, grad = cell.state, _sum_operands(cell.operands, cell.grad_hidden, step)
    if state.dropout_mask is not None:
        grad.mul_(step[state.dropout_mask])
    gates = widen(step[state.gates]).chunk(4, -1)
    if state.cell_state is None:
        reset_gate, update_gate, candidate, recurrent_candidate = gates
        grad_candidate = _tanh_backward(grad - torch.mul(grad, update_gate, out=step[cell.grad_hidden]), candidate)
        grad_reset = _sigmoid_backward(grad_candidate * recurrent_candidate, reset_gate)
        grad_update = _sigmoid_backward(grad * (step[state.hidden] - candidate), update_gate)
        torch.cat([grad_reset, grad_update, grad_candidate], -1, out=step[cell.grad_input_gates])
        torch.cat([grad_reset, grad_update, grad_candidate * reset_gate], -1, out=step[cell.grad_recurrent_gates])
        return
    input_gate, forget_gate, candidate, output_gate = gates
    tanh_output = step[state.new_cell_state].tanh()
    grad_cell_state = _tanh_backward(grad * output_gate, tanh_output).add_(step[cell.grad_cell_state])
    grad_gates = [
        _sigmoid_backward(grad_cell_state * candidate, input_gate),
        _sigmoid_backward(grad_cell_state * step[state.cell_state], forget_gate),
        _tanh_backward(grad_cell_state * input_gate, candidate),
        _sigmoid_backward(grad * tanh_output, output_gate),
    ]
    torch.cat(grad_gates, -1, out=step[cell.grad_input_gates])
    torch.mul(grad_cell_state, forget_gate, out=step[cell.grad_cell_state])
    if cell.grad_hidden is not None:
        step[cell.grad_hidden].zero_()
