"""Addressing, loads, stores and GEMMs on tiles.

Widths are constexpr, because Triton vectorises a runtime size only if it is divisible by 16, and 500 and 1000 are the
most common widths. Strides are passed divided by `get_stride_unit(width)`; multiplying them again in the kernel tells
the compiler their alignment.
"""

import math

import triton
import triton.language as tl

from .launch import has_ptx

# Scratch rows along S and the fields of a backward workspace are padded to a multiple of this many elements.
PITCH_UNIT = tl.constexpr(32)


@triton.constexpr_function
def get_stride_unit(width: int) -> int:
    return math.gcd(width, 8)


@triton.constexpr_function
def get_accumulator_dtype(pointer: tl.dtype) -> tl.dtype:
    return tl.float64 if pointer.element_ty == tl.float64 else tl.float32


@triton.jit
def pad_to_pitch(size: tl.tensor) -> tl.tensor:
    return (size + PITCH_UNIT - 1) // PITCH_UNIT * PITCH_UNIT


@triton.jit
def get_program_index(program: tl.tensor) -> tl.tensor:
    """Return `program`, which a persistent kernel passes to a device function, or the grid's index if it is None."""
    return tl.program_id(0) if program is None else program


@triton.jit
def split_program(program: tl.tensor, inner_count: tl.tensor):
    """Return divmod(program, inner_count): the quotient as int64, since it multiplies strides, the rest as int32."""
    return (program // inner_count).to(tl.int64), (program % inner_count).to(tl.int32)


@triton.jit
def get_row_pointers(base: tl.tensor, batch_index: tl.tensor, rows: tl.tensor, strides: tl.tuple, UNIT: tl.constexpr):
    return base + (batch_index * strides[0] + rows.to(tl.int64) * strides[1]) * UNIT


@triton.jit
def load_tile(row_pointers: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a [rows, columns] tile. Rows where `row_mask` is False are never read, and are zero."""
    return tl.load(row_pointers[:, None] + columns[None, :], row_mask[:, None] & (columns < WIDTH)[None, :], 0.0)


@triton.jit
def store_tile(row_pointers: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr):
    in_bounds = row_mask[:, None] & (columns < WIDTH)[None, :]
    tl.store(row_pointers[:, None] + columns[None, :], tile.to(row_pointers.dtype.element_ty), in_bounds)


@triton.jit
def load_vector(pointer: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + columns, columns < WIDTH, 0.0).to(get_accumulator_dtype(pointer.dtype))


@triton.jit
def store_vector(pointer: tl.tensor, columns: tl.tensor, vector: tl.tensor, WIDTH: tl.constexpr):
    tl.store(pointer + columns, vector.to(pointer.dtype.element_ty), columns < WIDTH)


@triton.jit
def multiply_rounded(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Return left · right, rounded immediately: the compiler cannot contract it into a later addition.

    With FMA contraction, the lanes of a reduction would each keep their own product exact, and their results would
    differ by one rounding. A score must have the same value at every use, since exp(score - row_max) amplifies one
    rounding error at 1e9 into a factor of e^64.
    """
    left, right = tl.broadcast(left, right)
    return tl.fma(left, right, tl.zeros_like(left))


@triton.constexpr_function
def compute_log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def reduce_across_warps(partials: tl.tensor) -> tl.tensor:
    """Sum 2-D `partials` over axis 1, which is distributed over warps. In tl.sum every warp would do the whole sum."""
    for _ in tl.static_range(compute_log2(partials.shape[1])):
        even, odd = tl.split(tl.reshape(partials, partials.shape[0], partials.shape[1] // 2, 2))
        partials = even + odd
    return tl.reshape(partials, partials.shape[0])


@triton.jit
def _hide_producer(tile: tl.tensor) -> tl.tensor:
    """Hide a float64 tile's producer: Triton 3.6 cannot compile its tl.dot if it depends on a loaded mask."""
    return tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [tile], tl.float64, False, 1)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Return acc + left @ right, computed on the tensor cores in the dtype of `right`."""
    if has_ptx() and right.dtype == tl.float64:
        left, right = _hide_producer(left), _hide_producer(right)
    return tl.dot(left.to(right.dtype), right, acc, input_precision=PRECISION, out_dtype=acc.dtype)


@triton.jit
def _load_slices(
    row_pointers: tl.tensor, row_mask: tl.tensor, first_column: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, NUM_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Load BLOCK_D columns from `first_column` as [NUM_GROUPS, rows, BLOCK_D / NUM_GROUPS]."""
    SLICE: tl.constexpr = BLOCK_D // NUM_GROUPS
    columns = first_column + tl.arange(0, NUM_GROUPS)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]
    return tl.load(row_pointers[None, :, None] + columns, row_mask[None, :, None] & (columns < WIDTH), 0.0)


@triton.jit
def compute_row_dots(
    left_pointers: tl.tensor, left_mask: tl.tensor, right_pointers: tl.tensor, right_mask: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, NUM_GROUPS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the dot product of every left row with every right row, [M, N], BLOCK_D columns per iteration.

    If NUM_GROUPS > 1, each warp takes its own slice of those columns, so that no warp repeats another's loads.
    """
    M: tl.constexpr = left_pointers.shape[0]
    N: tl.constexpr = right_pointers.shape[0]
    if NUM_GROUPS == 1:
        # [M, N]
        acc = tl.zeros([M, N], get_accumulator_dtype(right_pointers.dtype))
        for start in range(0, WIDTH, BLOCK_D):
            columns = start + tl.arange(0, BLOCK_D)
            # [M, BLOCK_D] and [N, BLOCK_D]
            left = load_tile(left_pointers, left_mask, columns, WIDTH)
            right = load_tile(right_pointers, right_mask, columns, WIDTH)
            acc = multiply_add(left, tl.trans(right), acc, PRECISION)
    else:
        # [NUM_GROUPS, M, N]
        partials = tl.zeros([NUM_GROUPS, M, N], get_accumulator_dtype(right_pointers.dtype))
        for start in range(0, WIDTH, BLOCK_D):
            # [NUM_GROUPS, M or N, BLOCK_D / NUM_GROUPS]
            left = _load_slices(left_pointers, left_mask, start, WIDTH, BLOCK_D, NUM_GROUPS)
            right = _load_slices(right_pointers, right_mask, start, WIDTH, BLOCK_D, NUM_GROUPS)
            partials = multiply_add(left, tl.permute(right, 0, 2, 1), partials, PRECISION)
        acc = tl.reshape(reduce_across_warps(tl.reshape(tl.permute(partials, 1, 2, 0), M * N, NUM_GROUPS)), M, N)
    return acc


@triton.jit
def store_weighted_rows(
    out_pointers: tl.tensor, out_mask: tl.tensor, weights: tl.tensor, row_pointers: tl.tensor, row_mask: tl.tensor,
    split: tl.tensor, n_splits: tl.tensor, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
):
    """Store one split of out = weights @ rows, BLOCK_D columns at a time: a full-width accumulator would spill."""
    cast_weights = weights.to(row_pointers.dtype.element_ty)
    for start in range(split * BLOCK_D, WIDTH, n_splits * BLOCK_D):
        columns = start + tl.arange(0, BLOCK_D)
        # [queries, BLOCK_D]
        zeros = tl.zeros([weights.shape[0], BLOCK_D], weights.dtype)
        acc = multiply_add(cast_weights, load_tile(row_pointers, row_mask, columns, WIDTH), zeros, PRECISION)
        store_tile(out_pointers, out_mask, columns, acc, WIDTH)
