"""One step of a recurrent cell and its gradient, as epilogues of the GEMMs of kernels/gemm.py.

A cell is an LSTM if it has a `cell_state`, and otherwise a GRU. Its saved `gates` are [M, 4, H]: the input, forget,
candidate and output gates of an LSTM; or the reset, update and candidate gates of a GRU and the recurrent projection of
its candidate. `dropout_mask` multiplies the new hidden state.

Both kernels are also device functions: see `tiles.get_program_index` for the parameter `program`.
"""

import triton
import triton.language as tl

from .additive import reciprocal, tanh
from .gemm import accumulate_gemm, accumulate_operand, get_tile_coordinates, load_upcast, store_transposed
from .launch import kernel
from .tiles import get_accumulator_dtype, get_program_index


@triton.jit
def _compute_sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1 + tl.exp(-x))


@triton.jit
def _add_bias(acc: tl.tensor, bias: tl.tensor, columns: tl.tensor, column_mask: tl.tensor) -> tl.tensor:
    if bias is not None:
        acc += tl.load(bias + columns, column_mask, 0.0).to(acc.dtype)[:, None]
    return acc


@triton.jit
def _store_gates(row_pointers: tl.tensor, row_mask: tl.tensor, units: tl.tensor, gates: tl.tuple, H: tl.constexpr):
    """Store each [units, rows] tile of `gates`, H columns after the previous one."""
    for index in tl.static_range(len(gates)):
        store_transposed(row_pointers + index * H, row_mask, units, gates[index], H)


@kernel
def cell_forward(
    new_hidden: tl.tensor, new_cell_state: tl.tensor, gates: tl.tensor, hidden: tl.tensor, cell_state: tl.tensor,
    dropout_mask: tl.tensor, precomputed_gates: tl.tensor, first: tl.tensor, first_weight: tl.tensor,
    first_dropout: tl.tensor, second: tl.tensor, second_weight: tl.tensor, second_dropout: tl.tensor,
    recurrent_weight: tl.tensor, input_bias: tl.tensor, recurrent_bias: tl.tensor,
    n_rows: tl.int32,
    H: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, RECURRENT: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr, program: tl.tensor = None,
):
    """Compute one cell step. The input projection sums `precomputed_gates`, up to two operands and `input_bias`."""
    UNITS: tl.constexpr = BLOCK_N // 4
    rows, first_unit = get_tile_coordinates(get_program_index(program), H, BLOCK_M, UNITS)
    units, row_mask = first_unit + tl.arange(0, UNITS), rows < n_rows
    # The tile holds four pre-activations per unit. For a GRU, the last two are the candidate's input projection and
    # recurrent projection.
    gate_index, unit = tl.arange(0, BLOCK_N) // UNITS, first_unit + tl.arange(0, BLOCK_N) % UNITS
    if cell_state is None:
        columns = tl.minimum(gate_index, 2) * H + unit
        input_mask, recurrent_mask = (unit < H) & (gate_index != 3), (unit < H) & (gate_index != 2)
    else:
        columns = gate_index * H + unit
        input_mask, recurrent_mask = unit < H, unit < H
    # [UNITS, BLOCK_M]
    old_state = load_upcast((hidden if cell_state is None else cell_state) + rows * H, row_mask, units, H)

    # [BLOCK_N, BLOCK_M]
    acc = tl.zeros([BLOCK_N, BLOCK_M], old_state.dtype)
    acc = _add_bias(_add_bias(acc, input_bias, columns, input_mask), recurrent_bias, columns, recurrent_mask)
    if first is not None:
        acc = accumulate_gemm(
            acc, first, first_weight, first_dropout, rows, n_rows, columns, input_mask, FIRST, BLOCK_K, PRECISION
        )
    if second is not None:
        acc = accumulate_gemm(
            acc, second, second_weight, second_dropout, rows, n_rows, columns, input_mask, SECOND, BLOCK_K, PRECISION
        )
    acc = accumulate_gemm(
        acc, hidden, recurrent_weight, None, rows, n_rows, columns, recurrent_mask, RECURRENT, BLOCK_K, PRECISION
    )

    # [UNITS, BLOCK_M] each: the pre-activations, in the order of the saved gates
    even, odd = tl.split(tl.permute(tl.reshape(acc, [2, 2, UNITS, BLOCK_M]), [2, 3, 0, 1]))
    gate_0, gate_2 = tl.split(even)
    gate_1, gate_3 = tl.split(odd)
    if precomputed_gates is not None:
        row_pointers = precomputed_gates + rows * (3 if cell_state is None else 4) * H
        gate_0 += load_upcast(row_pointers, row_mask, units, H)
        gate_1 += load_upcast(row_pointers + H, row_mask, units, H)
        gate_2 += load_upcast(row_pointers + 2 * H, row_mask, units, H)
        if cell_state is not None:
            gate_3 += load_upcast(row_pointers + 3 * H, row_mask, units, H)
    gate_0, gate_1 = _compute_sigmoid(gate_0), _compute_sigmoid(gate_1)
    if cell_state is None:
        reset_gate, update_gate, recurrent_candidate = gate_0, gate_1, gate_3
        candidate = tanh(gate_2 + reset_gate * recurrent_candidate)
        result = candidate + update_gate * (old_state - candidate)
        saved_gates = reset_gate, update_gate, candidate, recurrent_candidate
    else:
        input_gate, forget_gate = gate_0, gate_1
        candidate, output_gate = tanh(gate_2), _compute_sigmoid(gate_3)
        new_cell = forget_gate * old_state + input_gate * candidate
        store_transposed(new_cell_state + rows * H, row_mask, units, new_cell, H)
        result = output_gate * tanh(new_cell)
        saved_gates = input_gate, forget_gate, candidate, output_gate
    if dropout_mask is not None:
        result *= load_upcast(dropout_mask + rows * H, row_mask, units, H)
    store_transposed(new_hidden + rows * H, row_mask, units, result, H)
    if gates is not None:
        _store_gates(gates + rows * 4 * H, row_mask, units, saved_gates, H)


@kernel
def cell_backward(
    d_input_gates: tl.tensor, d_recurrent_gates: tl.tensor, d_hidden: tl.tensor, d_cell_state: tl.tensor,
    first: tl.tensor, first_weight: tl.tensor, first_dropout: tl.tensor,
    second: tl.tensor, second_weight: tl.tensor, second_dropout: tl.tensor,
    third: tl.tensor, third_weight: tl.tensor, third_dropout: tl.tensor,
    gates: tl.tensor, hidden: tl.tensor, cell_state: tl.tensor, new_cell_state: tl.tensor, dropout_mask: tl.tensor,
    n_rows: tl.int32, H: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
    program: tl.tensor = None,
):
    """Compute the gradient of one step's gate pre-activations.

    For an LSTM, the input and recurrent projections have the same gradient, which is stored in `d_input_gates` only.
    The gradient of the new hidden state is the sum of three GEMM operands and `d_hidden`, which may be None for an
    LSTM. `d_hidden` and `d_cell_state` are overwritten with the part of the old state's gradient that bypasses the
    gates.
    """
    rows, first_unit = get_tile_coordinates(get_program_index(program), H, BLOCK_M, BLOCK_N)
    units, row_mask = first_unit + tl.arange(0, BLOCK_N), rows < n_rows
    # [BLOCK_N, BLOCK_M]
    d_new_hidden = tl.zeros([BLOCK_N, BLOCK_M], get_accumulator_dtype(gates.dtype))
    if d_hidden is not None:
        d_new_hidden = load_upcast(d_hidden + rows * H, row_mask, units, H)
    d_new_hidden = accumulate_operand(
        d_new_hidden, first, first_weight, first_dropout, rows, n_rows, units, H, FIRST, BLOCK_K, PRECISION
    )
    d_new_hidden = accumulate_operand(
        d_new_hidden, second, second_weight, second_dropout, rows, n_rows, units, H, SECOND, BLOCK_K, PRECISION
    )
    d_new_hidden = accumulate_operand(
        d_new_hidden, third, third_weight, third_dropout, rows, n_rows, units, H, THIRD, BLOCK_K, PRECISION
    )
    if dropout_mask is not None:
        d_new_hidden *= load_upcast(dropout_mask + rows * H, row_mask, units, H)

    row_pointers = gates + rows * 4 * H
    # [BLOCK_N, BLOCK_M] each
    gate_0, gate_1 = load_upcast(row_pointers, row_mask, units, H), load_upcast(row_pointers + H, row_mask, units, H)
    candidate = load_upcast(row_pointers + 2 * H, row_mask, units, H)
    gate_3 = load_upcast(row_pointers + 3 * H, row_mask, units, H)
    old_state = load_upcast((hidden if cell_state is None else cell_state) + rows * H, row_mask, units, H)
    if cell_state is None:
        reset_gate, update_gate, recurrent_candidate = gate_0, gate_1, gate_3
        d_candidate = d_new_hidden * (1 - update_gate) * (1 - candidate * candidate)
        d_reset = d_candidate * recurrent_candidate * reset_gate * (1 - reset_gate)
        d_update = d_new_hidden * (old_state - candidate) * update_gate * (1 - update_gate)
        _store_gates(d_input_gates + rows * 3 * H, row_mask, units, (d_reset, d_update, d_candidate), H)
        _store_gates(
            d_recurrent_gates + rows * 3 * H, row_mask, units, (d_reset, d_update, d_candidate * reset_gate), H
        )
        tl.debug_barrier()  # several threads may have loaded an element that one of them stores
        store_transposed(d_hidden + rows * H, row_mask, units, d_new_hidden * update_gate, H)
    else:
        input_gate, forget_gate, output_gate = gate_0, gate_1, gate_3
        tanh_output = tanh(load_upcast(new_cell_state + rows * H, row_mask, units, H))
        d_new_cell = load_upcast(d_cell_state + rows * H, row_mask, units, H)
        d_new_cell += d_new_hidden * output_gate * (1 - tanh_output * tanh_output)
        d_input = d_new_cell * candidate * input_gate * (1 - input_gate)
        d_forget = d_new_cell * old_state * forget_gate * (1 - forget_gate)
        d_candidate = d_new_cell * input_gate * (1 - candidate * candidate)
        d_output = d_new_hidden * tanh_output * output_gate * (1 - output_gate)
        _store_gates(d_input_gates + rows * 4 * H, row_mask, units, (d_input, d_forget, d_candidate, d_output), H)
        tl.debug_barrier()
        store_transposed(d_cell_state + rows * H, row_mask, units, d_new_cell * forget_gate, H)
        if d_hidden is not None:
            store_transposed(d_hidden + rows * H, row_mask, units, tl.zeros_like(d_new_hidden), H)
