"""The small GEMMs of a decoder step, and their element-wise epilogues.

Tiles are transposed, [BLOCK_N, BLOCK_M]: the weight is the left operand, so that 64 of its rows fill a tensor core
instruction at any batch size. M indexes batch elements or beam hypotheses, and every tensor except the weights is a
contiguous [M, width]. A kernel sums GEMM operands. Each is three tensors (source, weight, dropout mask) and a
`GemmOperandLayout`.

Every kernel here is also a device function: see `tiles.get_program_index` for the parameter `program`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .additive import tanh
from .launch import kernel
from .tiles import get_accumulator_dtype, get_program_index, load_vector, multiply_add, split_program

MIN_MMA_SIZE = tl.constexpr(16)  # of a tensor core tile. A smaller BLOCK_M uses scalar FMAs.


class GemmOperandLayout(NamedTuple):
    """The layout of an operand. Its weight, [N, K], is read in place; the backward pass swaps the two strides."""

    k: int = 0  # 0: the operand has no weight, and its source is added directly
    stride_n: int = 0
    stride_k: int = 0
    split_k: int = 1  # a source without a weight may be [split_k, M, N], the output of `split_k_gemm`
    masks_result: bool = True  # whether the dropout mask multiplies the result (True) or the source (False)


@triton.jit
def get_tile_coordinates(program: tl.tensor, width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return the row indices, [BLOCK_M], and the first column of the tile of `program`."""
    m_block, n_block = split_program(program, tl.cdiv(width, BLOCK_N))
    return m_block * BLOCK_M + tl.arange(0, BLOCK_M), n_block * BLOCK_N


@triton.jit
def load_transposed(row_pointers: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Load a [columns, rows] tile. Masked rows and columns beyond `width` are zero."""
    return tl.load(row_pointers[None, :] + columns[:, None], row_mask[None, :] & (columns < width)[:, None], 0.0)


@triton.jit
def load_upcast(row_pointers: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`load_transposed`, converted to the accumulator dtype."""
    return load_transposed(row_pointers, row_mask, columns, WIDTH).to(get_accumulator_dtype(row_pointers.dtype))


@triton.jit
def store_transposed(
    row_pointers: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, tile: tl.tensor, width: tl.tensor,
):
    """Store a [columns, rows] tile, except masked rows and columns beyond `width`."""
    mask = row_mask[None, :] & (columns < width)[:, None]
    tl.store(row_pointers[None, :] + columns[:, None], tile.to(row_pointers.dtype.element_ty), mask)


@triton.jit
def _accumulate_k_range(
    acc: tl.tensor, weight_rows: tl.tensor, column_mask: tl.tensor, stride_k: tl.tensor,
    source: tl.tensor, dropout_mask: tl.tensor, rows: tl.tensor, n_rows: tl.tensor,
    K: tl.tensor, k_start: tl.tensor, k_count: tl.tensor, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return acc + weight_rows @ (source · dropout_mask)[rows].T over K indices [k_start, k_start + k_count)."""
    USE_FMA: tl.constexpr = rows.shape[0] < MIN_MMA_SIZE
    if USE_FMA:
        # [BLOCK_N, BLOCK_M, BLOCK_K]
        fma_sums = tl.zeros([weight_rows.shape[0], rows.shape[0], BLOCK_K], acc.dtype)
    for offset in range(0, k_count, BLOCK_K):
        k_indices = k_start + offset + tl.arange(0, BLOCK_K)
        mask = column_mask[:, None] & (k_indices < K)[None, :]
        # [BLOCK_N, BLOCK_K]
        weight_tile = tl.load(weight_rows[:, None] + k_indices.to(tl.int64)[None, :] * stride_k, mask, 0.0)
        # [BLOCK_K, BLOCK_M]
        source_tile = load_transposed(source + rows * K, rows < n_rows, k_indices, K)
        if dropout_mask is not None:
            dropout_tile = load_transposed(dropout_mask + rows * K, rows < n_rows, k_indices, K)
            source_tile = (source_tile * dropout_tile).to(weight_tile.dtype)
        if USE_FMA:
            fma_sums += weight_tile.to(acc.dtype)[:, None, :] * tl.trans(source_tile).to(acc.dtype)[None, :, :]
        else:
            acc = multiply_add(weight_tile, source_tile.to(weight_tile.dtype), acc, PRECISION)
    if USE_FMA:
        acc += tl.sum(fma_sums, 2)
    return acc


@triton.jit
def accumulate_gemm(
    acc: tl.tensor, source: tl.tensor, weight: tl.tensor, dropout_mask: tl.tensor, rows: tl.tensor, n_rows: tl.tensor,
    columns: tl.tensor, column_mask: tl.tensor, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return acc + weight[columns] @ (source · dropout_mask)[rows].T."""
    weight_rows = weight + columns.to(tl.int64) * LAYOUT.stride_n
    return _accumulate_k_range(
        acc, weight_rows, column_mask, LAYOUT.stride_k, source, dropout_mask, rows, n_rows, LAYOUT.k, 0, LAYOUT.k,
        BLOCK_K, PRECISION,
    )


@triton.jit
def accumulate_operand(
    acc: tl.tensor, source: tl.tensor, weight: tl.tensor, dropout_mask: tl.tensor, rows: tl.tensor, n_rows: tl.tensor,
    columns: tl.tensor, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return `acc` plus one GEMM operand's result, or `acc` if `source` is None."""
    if source is not None:
        # [BLOCK_N, BLOCK_M]
        result = tl.zeros_like(acc)
        if weight is None:
            SPLIT_K: tl.constexpr = LAYOUT.split_k  # Triton 3.6 returns a field as an int, not a constexpr
            for split in tl.static_range(SPLIT_K):
                result += load_upcast(source + (split * n_rows + rows) * WIDTH, rows < n_rows, columns, WIDTH)
        else:
            result = accumulate_gemm(
                result, source, weight, None if LAYOUT.masks_result else dropout_mask, rows, n_rows, columns,
                columns < WIDTH, LAYOUT, BLOCK_K, PRECISION,
            )
        if dropout_mask is not None and LAYOUT.masks_result:
            result *= load_upcast(dropout_mask + rows * WIDTH, rows < n_rows, columns, WIDTH)
        acc += result
    return acc


@kernel
def gemm_epilogue(
    out: tl.tensor, first: tl.tensor, first_weight: tl.tensor, first_dropout: tl.tensor,
    second: tl.tensor, second_weight: tl.tensor, second_dropout: tl.tensor, bias: tl.tensor, tanh_output: tl.tensor,
    n_rows: tl.int32, WIDTH: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, TANH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
    program: tl.tensor = None,
):
    """Sum two GEMM operands and `bias`. Then apply tanh if TANH, or multiply by 1 - `tanh_output`² if given."""
    rows, first_column = get_tile_coordinates(get_program_index(program), WIDTH, BLOCK_M, BLOCK_N)
    columns = first_column + tl.arange(0, BLOCK_N)
    # [BLOCK_N, BLOCK_M]
    acc = tl.zeros([BLOCK_N, BLOCK_M], get_accumulator_dtype(out.dtype))
    if bias is not None:
        acc += load_vector(bias, columns, WIDTH)[:, None]
    acc = accumulate_operand(
        acc, first, first_weight, first_dropout, rows, n_rows, columns, WIDTH, FIRST, BLOCK_K, PRECISION
    )
    acc = accumulate_operand(
        acc, second, second_weight, second_dropout, rows, n_rows, columns, WIDTH, SECOND, BLOCK_K, PRECISION
    )
    if TANH:
        acc = tanh(acc)
    if tanh_output is not None:
        tanh_tile = load_upcast(tanh_output + rows * WIDTH, rows < n_rows, columns, WIDTH)
        acc *= 1 - tanh_tile * tanh_tile
    store_transposed(out + rows * WIDTH, rows < n_rows, columns, acc, WIDTH)


@kernel
def split_k_gemm(
    first_partials: tl.tensor, first: tl.tensor, first_weight: tl.tensor,
    second_partials: tl.tensor, second: tl.tensor, second_weight: tl.tensor, n_rows: tl.int32,
    FIRST_WIDTH: tl.constexpr, FIRST: tl.constexpr, SECOND_WIDTH: tl.constexpr, SECOND: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
    program: tl.tensor = None,
):
    """Compute up to two split-K GEMMs. The consumer kernel reduces the partial sums in a fixed order.

    A program selects its GEMM's arguments with `tl.where` and does not branch, so that both GEMMs share one pipeline's
    shared memory.
    """
    tile, split = split_program(get_program_index(program), FIRST.split_k)
    partials, source, weight = first_partials, first, first_weight
    width, K, stride_n, stride_k = FIRST_WIDTH, FIRST.k, FIRST.stride_n, FIRST.stride_k
    if second is not None:
        first_tile_count = tl.cdiv(n_rows, BLOCK_M) * tl.cdiv(FIRST_WIDTH, BLOCK_N)
        is_first = tile < first_tile_count
        tile = tl.where(is_first, tile, tile - first_tile_count)
        partials = tl.where(is_first, partials, second_partials)
        source, weight = tl.where(is_first, source, second), tl.where(is_first, weight, second_weight)
        width, K = tl.where(is_first, width, SECOND_WIDTH), tl.where(is_first, K, SECOND.k)
        stride_n = tl.where(is_first, stride_n, SECOND.stride_n)
        stride_k = tl.where(is_first, stride_k, SECOND.stride_k)
    rows, first_column = get_tile_coordinates(tile, width, BLOCK_M, BLOCK_N)
    columns = first_column + tl.arange(0, BLOCK_N)
    # [BLOCK_N, BLOCK_M]
    acc = tl.zeros([BLOCK_N, BLOCK_M], partials.dtype.element_ty)
    weight_rows, k_per_split = weight + columns.to(tl.int64) * stride_n, tl.cdiv(K, FIRST.split_k * BLOCK_K) * BLOCK_K
    acc = _accumulate_k_range(
        acc, weight_rows, columns < width, stride_k, source, None, rows, n_rows, K, split * k_per_split, k_per_split,
        BLOCK_K, PRECISION,
    )
    store_transposed(partials + (split * n_rows + rows) * width, rows < n_rows, columns, acc, width)


@kernel
def accumulate(out: tl.tensor, addend: tl.tensor, size: tl.int64, BLOCK: tl.constexpr, program: tl.tensor = None):
    """Add `addend` to `out` in place. Both have `size` elements."""
    # [BLOCK]
    offsets = get_program_index(program).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        out + offsets, tl.load(out + offsets, offsets < size) + tl.load(addend + offsets, offsets < size),
        offsets < size,
    )
