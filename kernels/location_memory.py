"""The gradients of the keys, v, W and the filters, from the backward workspace of a location-sensitive score.

A program keeps its accumulators in registers while it loops over the queries, which restricts it to BLOCK_D columns. To
avoid repeating the convolution for each column block, the convolution and its gradient are separate kernels. The three
run on a few queries at a time: `location_features`, `location_memory_gradients`, then `filter_gradient`.

`d_scores`, `query` and `history` are fields of one workspace. Every output sum must be zero-initialised, and a program
adds only to the elements that it owns.
"""

# mypy: allow-untyped-defs
# fmt: off
import triton
import triton.language as tl

from .additive import approximate_tanh
from .launch import kernel
from .location_term import convolve_history, load_windows, multiply_add_groups, permute_chained_operands, sum_groups
from .softmax import load_key_mask, load_source_length
from .tiles import (
    PITCH_UNIT,
    get_row_pointers,
    get_stride_unit,
    load_tile,
    load_vector,
    multiply_add,
    split_program,
    store_tile,
)


@triton.jit
def _add_in_place(pointers: tl.tensor, in_bounds: tl.tensor, addend: tl.tensor):
    acc = tl.load(pointers, in_bounds, 0.0) + addend
    tl.debug_barrier()  # several threads may have loaded an element that one of them stores
    tl.store(pointers, acc, in_bounds)


@triton.jit
def _add_tile_in_place(
    row_pointers: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr,
):
    _add_in_place(row_pointers[:, None] + columns[None, :], row_mask[:, None] & (columns < WIDTH)[None, :], tile)


@triton.jit
def _multiply_transposed(
    left: tl.tensor, right: tl.tensor, NUM_GROUPS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return left.T @ right. Each warp multiplies the rows that it holds, so that none loads a whole operand."""
    ROWS: tl.constexpr = left.shape[0] // NUM_GROUPS
    # [NUM_GROUPS, columns of left, columns of right]
    zeros = tl.zeros([NUM_GROUPS, left.shape[1], right.shape[1]], left.dtype)
    left = tl.trans(tl.reshape(left.to(right.dtype), NUM_GROUPS, ROWS, left.shape[1]))
    return sum_groups(multiply_add_groups(left, tl.reshape(right, NUM_GROUPS, ROWS, right.shape[1]), zeros, PRECISION))


@kernel
def location_features(
    history: tl.tensor, filters: tl.tensor, lengths: tl.tensor, present: tl.tensor, features: tl.tensor,
    workspace_batch_stride: tl.int64, workspace_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32,
    SHAPE: tl.constexpr, NUM_GROUPS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_TAPS: tl.constexpr, PRECISION: tl.constexpr,
):
    """Store one block of `features`, [B, T, S, BLOCK_C], unless it starts beyond the source length."""
    row, block = split_program(tl.program_id(0), tl.cdiv(n_keys, BLOCK_S))
    batch_index, t = split_program(row, n_queries)
    positions, end = block * BLOCK_S + tl.arange(0, BLOCK_S), load_source_length(lengths, batch_index, n_keys)
    if block * BLOCK_S < end:
        history_row = get_row_pointers(history, batch_index, t, (workspace_batch_stride, workspace_stride), PITCH_UNIT)
        # [BLOCK_S, BLOCK_C]
        feature_tile = convolve_history(
            history_row, filters, present, batch_index, positions, end, n_keys, SHAPE, NUM_GROUPS, BLOCK_C, BLOCK_TAPS,
            PRECISION,
        )
        row_pointers = features + (row * n_keys + positions) * BLOCK_C
        store_tile(row_pointers, positions < end, tl.arange(0, BLOCK_C), feature_tile, BLOCK_C)


@kernel
def location_memory_gradients(
    keys: tl.tensor, v: tl.tensor, weight: tl.tensor, lengths: tl.tensor, present: tl.tensor,
    d_scores: tl.tensor, query: tl.tensor, features: tl.tensor,
    d_keys: tl.tensor, d_v_partials: tl.tensor, d_weight_partials: tl.tensor, d_feature_partials: tl.tensor,
    key_batch_stride: tl.int64, key_stride: tl.int64, workspace_batch_stride: tl.int64, workspace_stride: tl.int64,
    n_queries: tl.int32, n_keys: tl.int32,
    WIDTH: tl.constexpr, C: tl.constexpr, NUM_GROUPS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
):
    """Accumulate the gradients of one block of positions and one column block over all queries.

    The column block's partial d_features goes to `d_feature_partials`, [B, T, column blocks, S, C].
    """
    NUM_COLUMN_BLOCKS: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    partial, column_block = split_program(tl.program_id(0), NUM_COLUMN_BLOCKS)
    batch_index, block = split_program(partial, tl.cdiv(n_keys, BLOCK_S))
    positions, end = block * BLOCK_S + tl.arange(0, BLOCK_S), load_source_length(lengths, batch_index, n_keys)
    if block * BLOCK_S < end:
        columns, channels = column_block * BLOCK_D + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_C)
        key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
        row_pointers = get_row_pointers(
            keys, batch_index, positions, (key_batch_stride, key_stride), get_stride_unit(WIDTH)
        )
        # [BLOCK_D, BLOCK_S]: chained GEMMs distribute the first axis over warps.
        k = tl.trans(load_tile(row_pointers, key_mask, columns, WIDTH)).to(d_keys.dtype.element_ty)
        v_column = load_vector(v, columns, WIDTH)[:, None]
        # [BLOCK_D, BLOCK_C]
        weight_rows = load_tile(weight + columns * C, columns < WIDTH, channels, C)
        d_k, d_v, d_rows = tl.zeros_like(k), tl.zeros([BLOCK_D], k.dtype), tl.zeros([BLOCK_D, BLOCK_C], k.dtype)
        for t in tl.range(n_queries, disable_licm=True):
            row = batch_index * n_queries + t
            offset = (batch_index * workspace_batch_stride + t * workspace_stride) * PITCH_UNIT
            # [BLOCK_S, BLOCK_C]
            f = load_tile(features + (row * n_keys + positions) * BLOCK_C, key_mask, channels, BLOCK_C)
            q = load_vector(query + offset, columns, WIDTH)[:, None]
            d_score_block = tl.load(d_scores + offset + positions, key_mask, 0.0)[None, :]
            # [BLOCK_D, BLOCK_S]
            hidden = approximate_tanh(multiply_add(weight_rows, tl.trans(f), k, PRECISION) + q, f.dtype, True)
            d_preactivation = d_score_block * (1 - hidden * hidden) * v_column
            d_k += d_preactivation
            d_v += tl.sum(d_score_block * hidden, 1)
            d_rows = multiply_add(*permute_chained_operands(d_preactivation, f), d_rows, PRECISION)
            # [BLOCK_S, BLOCK_C]
            d_f = _multiply_transposed(d_preactivation, weight_rows, NUM_GROUPS, PRECISION)
            store_tile(
                d_feature_partials + ((row * NUM_COLUMN_BLOCKS + column_block) * n_keys + positions) * C, key_mask,
                channels, d_f, C,
            )
        _add_tile_in_place(d_keys + (batch_index * n_keys + positions) * WIDTH, key_mask, columns, tl.trans(d_k), WIDTH)
        _add_in_place(d_v_partials + partial * WIDTH + columns, columns < WIDTH, d_v)
        _add_tile_in_place(d_weight_partials + (partial * WIDTH + columns) * C, columns < WIDTH, channels, d_rows, C)


@kernel
def filter_gradient(
    history: tl.tensor, d_feature_partials: tl.tensor, lengths: tl.tensor, present: tl.tensor,
    d_filter_partials: tl.tensor,
    workspace_batch_stride: tl.int64, workspace_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32,
    SHAPE: tl.constexpr, NUM_COLUMN_BLOCKS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr,
    BLOCK_TAPS: tl.constexpr, PRECISION: tl.constexpr,
):
    """Accumulate the filter gradient of one block of positions and one block of taps over all queries."""
    TAPS: tl.constexpr = SHAPE.history_channels * SHAPE.filter_size
    C: tl.constexpr = SHAPE.feature_channels
    partial, tap_block = split_program(tl.program_id(0), (TAPS + BLOCK_TAPS - 1) // BLOCK_TAPS)
    batch_index, block = split_program(partial, tl.cdiv(n_keys, BLOCK_S))
    positions, end = block * BLOCK_S + tl.arange(0, BLOCK_S), load_source_length(lengths, batch_index, n_keys)
    if block * BLOCK_S < end:
        taps, channels = tap_block * BLOCK_TAPS + tl.arange(0, BLOCK_TAPS), tl.arange(0, BLOCK_C)
        key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
        # [BLOCK_TAPS, BLOCK_C]
        acc = tl.zeros([BLOCK_TAPS, BLOCK_C], d_filter_partials.dtype.element_ty)
        for t in range(n_queries):
            history_row = history + (batch_index * workspace_batch_stride + t * workspace_stride) * PITCH_UNIT
            # [BLOCK_TAPS, BLOCK_S]
            windows = load_windows(
                history_row, present, batch_index, positions[None, :], taps[:, None], end, n_keys, SHAPE
            )
            # [BLOCK_S, BLOCK_C]
            d_f = tl.zeros([BLOCK_S, BLOCK_C], acc.dtype)
            for column_block in tl.range(NUM_COLUMN_BLOCKS, loop_unroll_factor=4):
                block_row = (batch_index * n_queries + t) * NUM_COLUMN_BLOCKS + column_block
                row_pointers = d_feature_partials + (block_row * n_keys + positions) * C
                d_f += load_tile(row_pointers, key_mask, channels, C)
            acc = multiply_add(windows, d_f.to(d_feature_partials.dtype.element_ty), acc, PRECISION)
        _add_tile_in_place(d_filter_partials + (partial * C + channels) * TAPS, channels < C, taps, tl.trans(acc), TAPS)
