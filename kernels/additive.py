"""The additive score, v · tanh(q + k), and its gradients.

tanh(q + k) = 1 - 2r with r = 1 / (1 + e^2q · e^2k), so the inner loops need no exponential. Where this factored form
would overflow or lose precision, a tile falls back to the direct form. The kernel decides that per tile.
"""

import triton
import triton.language as tl

from .launch import has_ptx, kernel
from .softmax import load_key_mask, load_source_length
from .tiles import (
    PITCH_UNIT,
    get_accumulator_dtype,
    get_row_pointers,
    get_stride_unit,
    load_tile,
    load_vector,
    split_program,
    store_tile,
    store_vector,
)

# While |q| and |k| are within this limit, a product of two denominators overflows only if both r are negligible.
MAX_FACTORED_INPUT = tl.constexpr(17.0)
# Below this |q + k|, 1 - 2r loses too many digits to cancellation.
MIN_FACTORED_ARGUMENT = tl.constexpr(1 / 16)
# A score computed from 1 - 2r has an error of about ‖scale · v‖ roundings, which is acceptable up to this norm.
MAX_APPROXIMATE_NORM = tl.constexpr(16.0)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    if has_ptx() and x.dtype == tl.float32:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1 / x
    return result


@triton.jit
def compute_exp_2x(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 2.8853900817779268)  # 2 / ln 2


@triton.jit
def compute_tanh_from_exp(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) with an absolute error of one rounding of 1: enough for a derivative or for 16-bit inputs."""
    return 1 - 2 * reciprocal(compute_exp_2x(x) + 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) with a small relative error at any magnitude, unlike the hardware approximation."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    SERIES_LIMIT: tl.constexpr = 0.04 if x.dtype == tl.float32 else 0.0004
    return tl.where(square < SERIES_LIMIT, series, compute_tanh_from_exp(x))


@triton.jit
def approximate_tanh(x: tl.tensor, DTYPE: tl.constexpr, RELATIVE: tl.constexpr) -> tl.tensor:
    """Return the cheapest tanh for DTYPE inputs: its relative error is small if RELATIVE, else its absolute error."""
    if has_ptx() and tl.bfloat16 == DTYPE:
        # One instruction, and four times as accurate as bfloat16 itself.
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    elif RELATIVE:
        result = tanh(x)
    else:
        result = compute_tanh_from_exp(x)
    return result


@kernel
def exponentials(
    operand: tl.tensor, factors: tl.tensor, lengths: tl.tensor, present: tl.tensor,
    batch_stride: tl.int64, row_stride: tl.int64, n_rows: tl.int32,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):
    """Store factors[batch_index, block, column, row] = e^2x, padded to whole tiles. NaN beyond MAX_FACTORED_INPUT."""
    tile, column_block = split_program(tl.program_id(0), tl.cdiv(PADDED_WIDTH, BLOCK_D))
    batch_index, block = split_program(tile, tl.cdiv(n_rows, BLOCK))
    rows, columns = block * BLOCK + tl.arange(0, BLOCK), column_block * BLOCK_D + tl.arange(0, BLOCK_D)
    key_mask = load_key_mask(present, batch_index, rows, load_source_length(lengths, batch_index, n_rows), n_rows)
    row_pointers = get_row_pointers(operand, batch_index, rows, (batch_stride, row_stride), get_stride_unit(WIDTH))
    # [BLOCK, BLOCK_D]
    x = load_tile(row_pointers, key_mask, columns, WIDTH).to(factors.dtype.element_ty)
    result = tl.where(tl.abs(x) <= MAX_FACTORED_INPUT, compute_exp_2x(x), float("nan"))
    column_pointers = factors + (tile * PADDED_WIDTH + columns) * BLOCK
    store_tile(column_pointers, columns < PADDED_WIDTH, tl.arange(0, BLOCK), tl.trans(result), BLOCK)


@triton.jit
def compute_factored_scores(
    query_factors: tl.tensor, key_factors: tl.tensor, v: tl.tensor,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_S: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Return [BLOCK_T, BLOCK_S]. A thread owns one position and all queries; each warp group, part of the width."""
    # [NUM_GROUPS, BLOCK_T, BLOCK_S]
    first = 4 * tl.arange(0, NUM_GROUPS)[:, None, None]
    q = query_factors + first * BLOCK_T + tl.arange(0, BLOCK_T)[None, :, None]
    k = key_factors + first * BLOCK_S + tl.arange(0, BLOCK_S)[None, None, :]
    acc = tl.zeros([NUM_GROUPS, BLOCK_T, BLOCK_S], key_factors.dtype.element_ty)
    for start in tl.range(0, PADDED_WIDTH, 4 * NUM_GROUPS, loop_unroll_factor=1):
        v_sum = tl.zeros([NUM_GROUPS, 1, 1], acc.dtype)
        for i in tl.static_range(0, 4, 2):
            # Two terms share one reciprocal: v0 / d0 + v1 / d1 = (v0 d1 + v1 d0) / (d0 d1).
            v0, v1 = load_vector(v, start + first + i, WIDTH), load_vector(v, start + first + i + 1, WIDTH)
            d0 = tl.load(q + i * BLOCK_T) * tl.load(k + i * BLOCK_S) + 1
            d1 = tl.load(q + (i + 1) * BLOCK_T) * tl.load(k + (i + 1) * BLOCK_S) + 1
            acc += (v0 * d1 + v1 * d0) * reciprocal(d0 * d1)
            v_sum += v0 + v1
        acc -= 0.5 * v_sum  # centred in every iteration: Σv - 2Σv·r would cancel
        q += 4 * NUM_GROUPS * BLOCK_T
        k += 4 * NUM_GROUPS * BLOCK_S
    return -2 * tl.sum(acc, 0)


@triton.jit
def compute_direct_scores(
    query_pointers: tl.tensor, key_pointers: tl.tensor, key_mask: tl.tensor, v: tl.tensor,
    WIDTH: tl.constexpr, NUM_GROUPS: tl.constexpr,
) -> tl.tensor:
    # [NUM_GROUPS, BLOCK_T, BLOCK_S]
    acc = tl.zeros([NUM_GROUPS, query_pointers.shape[0], key_pointers.shape[0]], get_accumulator_dtype(v.dtype))
    for start in tl.range(0, WIDTH, NUM_GROUPS, loop_unroll_factor=1):
        columns = start + tl.arange(0, NUM_GROUPS)[:, None, None]
        q = load_vector(query_pointers[None, :, None], columns, WIDTH)
        k = tl.load(key_pointers[None, None, :] + columns, key_mask[None, None, :] & (columns < WIDTH), 0.0)
        acc += load_vector(v, columns, WIDTH) * tanh(q + k.to(acc.dtype))
    return tl.sum(acc, 0)


@triton.jit
def compute_additive_scores(
    query_pointers: tl.tensor, key_pointers: tl.tensor, key_mask: tl.tensor, v: tl.tensor,
    query_factors: tl.tensor, key_factors: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, NUM_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Return a tile of scores in the factored form, recomputed in the direct form if that is too inaccurate."""
    # [BLOCK_T, BLOCK_S]
    scores = compute_factored_scores(
        query_factors, key_factors, v, WIDTH, PADDED_WIDTH, query_pointers.shape[0], key_pointers.shape[0], NUM_GROUPS
    )
    squares = tl.zeros([256], scores.dtype)
    for start in range(0, WIDTH, 256):
        v_block = load_vector(v, start + tl.arange(0, 256), WIDTH)
        squares += v_block * v_block
    # The factored form has an error of about ‖v‖ roundings. That matters if ‖v‖ is large while the scores are small.
    abs_scale = tl.abs(tl.full([], scale, scores.dtype))
    max_score = tl.max(tl.where(scores == scores, tl.abs(scores), float("inf")))
    if (max_score == float("inf")) | (
        abs_scale * tl.sqrt(tl.sum(squares)) > MAX_APPROXIMATE_NORM + 2 * abs_scale * max_score
    ):
        scores = compute_direct_scores(query_pointers, key_pointers, key_mask, v, WIDTH, NUM_GROUPS)
    return scores


@triton.jit
def _accumulate_over_queries(
    k: tl.tensor, v: tl.tensor, q_pointers: tl.tensor, d_pointers: tl.tensor, d_query_pointers: tl.tensor,
    in_bounds: tl.tensor, query_stride: tl.tensor, score_stride: tl.tensor, n_queries: tl.tensor,
    WIDTH: tl.constexpr, DTYPE: tl.constexpr, FACTORED: tl.constexpr,
):
    """For one tile of keys, add to d_query for every query, and return the sums for d_keys and d_v."""
    # [BLOCK_S, BLOCK_D]: a thread owns one column, so no reduction crosses lanes.
    keys_sum, v_sum = tl.zeros_like(k), tl.zeros_like(v)
    if FACTORED:
        k = 0.5 * compute_exp_2x(k)
    for _ in tl.range(0, n_queries, loop_unroll_factor=1):
        q = tl.load(q_pointers, in_bounds, 0.0).to(k.dtype)
        d_scores = tl.load(d_pointers)
        if FACTORED:
            one_minus_tanh = reciprocal(compute_exp_2x(q) * k + 0.5)
            weighted = d_scores - d_scores * one_minus_tanh
        else:
            t = approximate_tanh(q + k, DTYPE, True)
            one_minus_tanh, weighted = 1 - t, d_scores * t
        d_preactivation = one_minus_tanh * (d_scores + weighted)  # d_scores · (1 - tanh²)
        keys_sum += d_preactivation
        v_sum += tl.sum(weighted, 0, keep_dims=True)
        if d_query_pointers is not None:
            d_query_sum = tl.load(d_query_pointers, in_bounds)
            tl.store(d_query_pointers, d_query_sum + v * tl.sum(d_preactivation, 0, keep_dims=True), in_bounds)
            d_query_pointers += WIDTH
        q_pointers += query_stride
        d_pointers += score_stride
    return keys_sum, v_sum


@kernel
def additive_backward(
    keys: tl.tensor, query: tl.tensor, v: tl.tensor, d_scores: tl.tensor, lengths: tl.tensor, present: tl.tensor,
    d_query_partials: tl.tensor, d_keys: tl.tensor, d_v_partials: tl.tensor,
    key_batch_stride: tl.int64, key_stride: tl.int64, query_batch_stride: tl.int64, query_stride: tl.int64,
    score_batch_stride: tl.int64, score_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32, n_splits: tl.int32,
    WIDTH: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):
    """Compute d_query, d_keys and d_v in one pass. Strides are in elements; those of `d_scores` in pitch units.

    A program owns BLOCK_D columns in every n_splits-th block of one batch element. It stores d_keys there, adds to its
    slice of the zero-initialised `d_query_partials`, [B, n_splits, T, A], and stores its row of `d_v_partials`.
    """
    partial, column_block = split_program(tl.program_id(0), tl.cdiv(WIDTH, BLOCK_D))
    batch_index, split = split_program(partial, n_splits)
    columns = column_block * BLOCK_D + tl.arange(0, BLOCK_D)
    in_bounds = (columns < WIDTH)[None, :]
    # [1, BLOCK_D]
    v_row = load_vector(v, columns[None, :], WIDTH)
    q_pointers = query + batch_index * query_batch_stride + columns[None, :]
    d_query_pointers = None
    if d_query_partials is not None:
        d_query_pointers = d_query_partials + partial * n_queries * WIDTH + columns[None, :]

    first_query = tl.load(q_pointers, columns[None, :] < WIDTH * tl.minimum(n_queries, 1), 0.0).to(v_row.dtype)
    max_query = tl.zeros_like(v_row)
    for offset in range(0, n_queries, BLOCK_S):
        t = offset + tl.arange(0, BLOCK_S)[:, None]
        # [BLOCK_S queries, BLOCK_D]
        q = tl.load(q_pointers + t.to(tl.int64) * query_stride, in_bounds & (t < n_queries), 0.0)
        max_query = tl.maximum(max_query, tl.max(tl.abs(q.to(v_row.dtype)), 0, keep_dims=True))

    end = load_source_length(lengths, batch_index, n_keys)
    v_total = tl.zeros_like(v_row)
    for block in range(split, tl.cdiv(n_keys, BLOCK_S), n_splits):
        positions = block * BLOCK_S + tl.arange(0, BLOCK_S)
        key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
        # [BLOCK_S, BLOCK_D], as is the tile of keys
        keys_sum = tl.zeros([BLOCK_S, BLOCK_D], v_row.dtype)
        if tl.max(key_mask.to(tl.int32)) != 0:
            row_pointers = get_row_pointers(keys, batch_index, positions, (key_batch_stride, key_stride), 1)
            k = load_tile(row_pointers, key_mask, columns, WIDTH).to(v_row.dtype)
            d_pointers = d_scores + batch_index * score_batch_stride * PITCH_UNIT + positions[:, None]
            max_input = tl.max(tl.maximum(tl.max(tl.abs(k), 0, keep_dims=True), max_query))
            # Test q + k, since q and k may be large and cancel.
            max_argument = tl.max(tl.where(key_mask[:, None], tl.abs(first_query + k), 0.0))
            if (max_argument >= MIN_FACTORED_ARGUMENT) & (max_input <= MAX_FACTORED_INPUT):
                keys_sum, v_sum = _accumulate_over_queries(
                    k, v_row, q_pointers, d_pointers, d_query_pointers, in_bounds,
                    query_stride, score_stride * PITCH_UNIT, n_queries, WIDTH, keys.dtype.element_ty, True,
                )
            else:
                keys_sum, v_sum = _accumulate_over_queries(
                    k, v_row, q_pointers, d_pointers, d_query_pointers, in_bounds,
                    query_stride, score_stride * PITCH_UNIT, n_queries, WIDTH, keys.dtype.element_ty, False,
                )
            v_total += v_sum
            tl.debug_barrier()  # the next block reads d_query back
        if d_keys is not None:
            out_pointers = d_keys + (batch_index * n_keys + positions) * WIDTH
            store_tile(
                out_pointers, positions < n_keys, columns, tl.where(key_mask[:, None], v_row * keys_sum, 0.0), WIDTH
            )
    store_vector(d_v_partials + partial * WIDTH, columns[None, :], v_total, WIDTH)
