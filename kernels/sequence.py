"""Kernels in which a program processes a block of queries, with GEMMs on the tensor cores.

If the source fits one tile, scores and context stay in registers, and each pass is one launch. For a small batch,
several programs recompute the same scores and each stores one split of the results. A longer source goes through a
padded scratch buffer in three launches that each fill the GPU: score tiles, `row_softmax` and `weighted_sum`.
"""

import triton
import triton.language as tl

from .additive import compute_additive_scores
from .launch import kernel
from .softmax import (
    MASKED_SCORE,
    compute_d_center_terms,
    compute_d_scores,
    compute_d_softmax,
    compute_shifted_exp,
    compute_softmax_stats,
    load_key_mask,
    load_source_length,
    mask_scores,
    normalise_exps,
    scale_weights,
    store_weights,
)
from .tiles import (
    PITCH_UNIT,
    compute_row_dots,
    get_accumulator_dtype,
    get_row_pointers,
    get_stride_unit,
    load_tile,
    multiply_add,
    multiply_rounded,
    pad_to_pitch,
    split_program,
    store_tile,
    store_vector,
    store_weighted_rows,
)
from .workspace import get_field_pointers


@triton.jit
def _get_query_block(program: tl.tensor, n_queries: tl.tensor, BLOCK_T: tl.constexpr):
    """Return the batch index, query indices, rows and row mask of a block.

    Masked rows repeat the last query, so that loads need no mask.
    """
    batch_index, block = split_program(program, tl.cdiv(n_queries, BLOCK_T))
    t = block * BLOCK_T + tl.arange(0, BLOCK_T)
    row_mask = t < n_queries
    t = tl.minimum(t, n_queries - 1)
    return batch_index, t, batch_index * n_queries + t, row_mask


@triton.jit
def _get_owned_row_mask(split: tl.tensor, n_splits: tl.tensor, BLOCK_T: tl.constexpr) -> tl.tensor:
    """Return a mask of the block's queries whose weights, or workspace rows, `split` stores."""
    return tl.arange(0, BLOCK_T) * n_splits // BLOCK_T == split


@kernel
def sequence_forward(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, v: tl.tensor, query_factors: tl.tensor,
    key_factors: tl.tensor, lengths: tl.tensor, present: tl.tensor, attention_mask: tl.tensor, center: tl.tensor,
    dropout_mask: tl.tensor, context: tl.tensor, weights: tl.tensor, probabilities: tl.tensor, scratch: tl.tensor,
    query_batch_stride: tl.int64, query_stride: tl.int64, key_batch_stride: tl.int64, key_stride: tl.int64,
    value_batch_stride: tl.int64, value_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32, n_splits: tl.int32,
    radius: tl.int32, falloff: tl.float64, scale: tl.float64,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, BLOCK_T: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, NUM_GROUPS: tl.constexpr, PRECISION: tl.constexpr,
):
    """Compute one tile of masked scores, and store it in `scratch`.

    If `scratch` is None, the tile spans the whole source: store the weights and the context instead.
    """
    n_blocks = tl.cdiv(n_keys, BLOCK_S)
    query_tile, inner_index = split_program(tl.program_id(0), n_splits if scratch is None else n_blocks)
    block, split = (0, inner_index) if scratch is None else (inner_index, 0)
    batch_index, t, rows, row_mask = _get_query_block(query_tile, n_queries, BLOCK_T)
    positions = block * BLOCK_S + tl.arange(0, BLOCK_S)
    key_mask = load_key_mask(present, batch_index, positions, load_source_length(lengths, batch_index, n_keys), n_keys)
    query_pointers = get_row_pointers(
        query, batch_index, t, (query_batch_stride, query_stride), get_stride_unit(KEY_WIDTH)
    )
    key_pointers = get_row_pointers(
        keys, batch_index, positions, (key_batch_stride, key_stride), get_stride_unit(KEY_WIDTH)
    )

    # [BLOCK_T, BLOCK_S]
    scores = tl.zeros([BLOCK_T, BLOCK_S], get_accumulator_dtype(query.dtype))
    if scratch is None or tl.max(key_mask.to(tl.int32)) != 0:
        if v is None:
            scores = compute_row_dots(
                query_pointers, row_mask, key_pointers, key_mask, KEY_WIDTH, BLOCK_D, NUM_GROUPS, PRECISION
            )
        else:
            scores = compute_additive_scores(
                query_pointers, key_pointers, key_mask, v,
                query_factors + query_tile * (PADDED_WIDTH * BLOCK_T),
                key_factors + (batch_index * n_blocks + block) * (PADDED_WIDTH * BLOCK_S),
                scale, KEY_WIDTH, PADDED_WIDTH, NUM_GROUPS,
            )
    scores = mask_scores(
        scores, key_mask[None, :], attention_mask, center, rows[:, None], positions[None, :], n_keys, radius, scale
    )

    if scratch is None:
        exps = compute_shifted_exp(scores, tl.max(scores, 1, keep_dims=True))
        softmax = normalise_exps(exps, tl.sum(exps, 1, keep_dims=True))
        in_bounds = row_mask[:, None] & (positions < n_keys)[None, :]
        scaling_args = center, dropout_mask, rows[:, None], positions[None, :], n_keys, falloff
        store_weights(
            softmax, in_bounds & _get_owned_row_mask(split, n_splits, BLOCK_T)[:, None], probabilities, weights,
            *scaling_args,
        )
        row_pointers = get_row_pointers(
            values, batch_index, positions, (value_batch_stride, value_stride), get_stride_unit(VALUE_WIDTH)
        )
        store_weighted_rows(
            context + rows * VALUE_WIDTH, row_mask, scale_weights(softmax, in_bounds, *scaling_args), row_pointers,
            key_mask, split, n_splits, VALUE_WIDTH, BLOCK_D, PRECISION,
        )
    else:
        store_tile(scratch + rows * pad_to_pitch(n_keys), row_mask, positions, scores, pad_to_pitch(n_keys))


@kernel
def row_softmax(
    scratch: tl.tensor, center: tl.tensor, dropout_mask: tl.tensor,
    weights: tl.tensor, probabilities: tl.tensor, padded_weights: tl.tensor,
    n_keys: tl.int32, falloff: tl.float64, BLOCK_S: tl.constexpr,
):
    """Store the weights of one row of masked scores, and a padded copy for the vector loads of `weighted_sum`."""
    row, pitch = tl.program_id(0).to(tl.int64), pad_to_pitch(n_keys)
    scores = scratch + row * pitch
    row_max, row_sum = compute_softmax_stats(scores, n_keys, BLOCK_S)  # narrow score tiles do not fill the pitch
    inverse_sum = 1 / row_sum
    for offset in range(0, pitch, BLOCK_S):
        positions = offset + tl.arange(0, BLOCK_S)
        # [BLOCK_S]
        exps = compute_shifted_exp(tl.load(scores + positions, positions < n_keys, MASKED_SCORE), row_max)
        softmax = tl.where(exps == 0, 0.0, exps * inverse_sum)
        final_weights = store_weights(
            softmax, positions < n_keys, probabilities, weights, center, dropout_mask, row, positions, n_keys, falloff
        )
        store_vector(padded_weights + row * pitch, positions, final_weights, pitch)


@kernel
def weighted_sum(
    weights: tl.tensor, memory: tl.tensor, lengths: tl.tensor, present: tl.tensor, out: tl.tensor,
    weight_stride: tl.int64, batch_stride: tl.int64, row_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32,
    WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
):
    """Store one tile of weights @ memory. The rows of `weights` are padded; `weight_stride` is in pitch units."""
    query_tile, column_block = split_program(tl.program_id(0), tl.cdiv(WIDTH, BLOCK_D))
    batch_index, _, rows, row_mask = _get_query_block(query_tile, n_queries, BLOCK_T)
    columns = column_block * BLOCK_D + tl.arange(0, BLOCK_D)
    end = load_source_length(lengths, batch_index, n_keys)
    # [BLOCK_T, BLOCK_D]
    acc = tl.zeros([BLOCK_T, BLOCK_D], get_accumulator_dtype(out.dtype))
    for offset in range(0, end, BLOCK_S):
        positions = offset + tl.arange(0, BLOCK_S)
        # [BLOCK_T, BLOCK_S]
        left = load_tile(weights + rows * weight_stride * PITCH_UNIT, row_mask, positions, pad_to_pitch(n_keys))
        row_pointers = get_row_pointers(
            memory, batch_index, positions, (batch_stride, row_stride), get_stride_unit(WIDTH)
        )
        # [BLOCK_S, BLOCK_D]
        right = load_tile(row_pointers, load_key_mask(present, batch_index, positions, end, n_keys), columns, WIDTH)
        acc = multiply_add(left, right, acc, PRECISION)
    store_tile(out + rows * WIDTH, row_mask, columns, acc, WIDTH)


@kernel
def value_products(
    d_context: tl.tensor, values: tl.tensor, lengths: tl.tensor, present: tl.tensor, scratch: tl.tensor,
    d_batch_stride: tl.int64, d_stride: tl.int64, batch_stride: tl.int64, row_stride: tl.int64, n_queries: tl.int32,
    n_keys: tl.int32,
    WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, NUM_GROUPS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Store one tile of d_context @ values.mT for a long source, as the VALUES stage of `step_backward` does."""
    query_tile, block = split_program(tl.program_id(0), tl.cdiv(n_keys, BLOCK_S))
    batch_index, t, rows, row_mask = _get_query_block(query_tile, n_queries, BLOCK_T)
    end = load_source_length(lengths, batch_index, n_keys)
    if block * BLOCK_S < end:
        positions = block * BLOCK_S + tl.arange(0, BLOCK_S)
        key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
        d_pointers = get_row_pointers(d_context, batch_index, t, (d_batch_stride, d_stride), get_stride_unit(WIDTH))
        row_pointers = get_row_pointers(
            values, batch_index, positions, (batch_stride, row_stride), get_stride_unit(WIDTH)
        )
        # [BLOCK_T, BLOCK_S]
        value_dots = compute_row_dots(
            d_pointers, row_mask, row_pointers, key_mask, WIDTH, BLOCK_D, NUM_GROUPS, PRECISION
        )
        store_tile(
            get_field_pointers(scratch, rows, n_keys).d_scores, row_mask, positions, value_dots, pad_to_pitch(n_keys)
        )


@kernel
def sequence_backward(
    keys: tl.tensor, values: tl.tensor, lengths: tl.tensor, present: tl.tensor, center: tl.tensor,
    dropout_mask: tl.tensor, probabilities: tl.tensor, d_context: tl.tensor, d_weights: tl.tensor, workspace: tl.tensor,
    d_query: tl.tensor, d_center: tl.tensor,
    key_batch_stride: tl.int64, key_stride: tl.int64, value_batch_stride: tl.int64, value_stride: tl.int64,
    d_batch_stride: tl.int64, d_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32, n_splits: tl.int32,
    falloff: tl.float64, scale: tl.float64,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr, NUM_GROUPS: tl.constexpr, PRECISION: tl.constexpr,
):
    """Store the workspace of a block of queries whose source fits one tile, and d_query for the dot score."""
    query_tile, split = split_program(tl.program_id(0), n_splits)
    batch_index, t, rows, row_mask = _get_query_block(query_tile, n_queries, BLOCK_T)
    owned_mask = row_mask & _get_owned_row_mask(split, n_splits, BLOCK_T)
    positions = tl.arange(0, BLOCK_S)
    key_mask = load_key_mask(present, batch_index, positions, load_source_length(lengths, batch_index, n_keys), n_keys)

    # [BLOCK_T, BLOCK_S]
    value_dots = tl.zeros([BLOCK_T, BLOCK_S], probabilities.dtype.element_ty)
    if d_context is not None:
        d_pointers = get_row_pointers(
            d_context, batch_index, t, (d_batch_stride, d_stride), get_stride_unit(VALUE_WIDTH)
        )
        row_pointers = get_row_pointers(
            values, batch_index, positions, (value_batch_stride, value_stride), get_stride_unit(VALUE_WIDTH)
        )
        value_dots = compute_row_dots(
            d_pointers, row_mask, row_pointers, key_mask, VALUE_WIDTH, BLOCK_D, NUM_GROUPS, PRECISION
        )
    softmax, final_weights, d_softmax = compute_d_softmax(
        value_dots, row_mask[:, None] & key_mask[None, :], probabilities, d_weights, center, dropout_mask,
        rows[:, None], positions[None, :], n_keys, falloff,
    )
    delta_terms = multiply_rounded(softmax, d_softmax)
    d_scores = compute_d_scores(softmax, d_softmax, tl.sum(delta_terms, 1, keep_dims=True), scale)
    if d_center is not None:
        d_center_terms = compute_d_center_terms(delta_terms, center, rows[:, None], positions[None, :], falloff)
        tl.store(d_center + rows, tl.sum(d_center_terms, 1), owned_mask)

    fields = get_field_pointers(workspace, rows, n_keys)
    store_tile(fields.weights, owned_mask, positions, final_weights, pad_to_pitch(n_keys))
    store_tile(fields.d_scores, owned_mask, positions, d_scores, pad_to_pitch(n_keys))
    if d_query is not None:
        row_pointers = get_row_pointers(
            keys, batch_index, positions, (key_batch_stride, key_stride), get_stride_unit(KEY_WIDTH)
        )
        store_weighted_rows(
            d_query + rows * KEY_WIDTH, row_mask, d_scores, row_pointers, key_mask, split, n_splits, KEY_WIDTH, BLOCK_D,
            PRECISION,
        )


@triton.jit
def _accumulate_transposed_gemm(
    acc: tl.tensor, left: tl.tensor, right: tl.tensor, right_strides: tl.tuple, left_strides: tl.tuple,
    batch_index: tl.tensor, positions: tl.tensor, columns: tl.tensor, n_queries: tl.tensor, pitch: tl.tensor,
    DTYPE: tl.constexpr, WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return acc + left.mT @ right for `positions` and `columns`, reduced over all queries."""
    for offset in range(0, n_queries, BLOCK_T):
        t = offset + tl.arange(0, BLOCK_T)
        row_mask = t < n_queries
        # [BLOCK_T, positions]
        weights = load_tile(
            get_row_pointers(left, batch_index, t, left_strides, PITCH_UNIT), row_mask, positions, pitch
        )
        # [BLOCK_T, columns]
        rows = load_tile(
            get_row_pointers(right, batch_index, t, right_strides, get_stride_unit(WIDTH)), row_mask, columns, WIDTH
        )
        acc = multiply_add(tl.trans(weights), rows.to(DTYPE), acc, PRECISION)
    return acc


@kernel
def memory_gradient(
    left: tl.tensor, right: tl.tensor, second_left: tl.tensor, second_right: tl.tensor,
    lengths: tl.tensor, out: tl.tensor,
    left_batch_stride: tl.int64, left_stride: tl.int64, batch_stride: tl.int64, row_stride: tl.int64,
    second_batch_stride: tl.int64, second_row_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32,
    WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
):
    """Store one tile of left.mT @ right + second_left.mT @ second_right. Both lefts are fields of one workspace."""
    tile, column_block = split_program(tl.program_id(0), tl.cdiv(WIDTH, BLOCK_D))
    batch_index, block = split_program(tile, tl.cdiv(n_keys, BLOCK_S))
    positions, columns = block * BLOCK_S + tl.arange(0, BLOCK_S), column_block * BLOCK_D + tl.arange(0, BLOCK_D)
    # [BLOCK_S, BLOCK_D]
    acc, left_strides = tl.zeros([BLOCK_S, BLOCK_D], get_accumulator_dtype(out.dtype)), (left_batch_stride, left_stride)
    if block * BLOCK_S < load_source_length(lengths, batch_index, n_keys):
        acc = _accumulate_transposed_gemm(
            acc, left, right, (batch_stride, row_stride), left_strides, batch_index, positions, columns,
            n_queries, pad_to_pitch(n_keys), out.dtype.element_ty, WIDTH, BLOCK_T, PRECISION,
        )
        if second_left is not None:
            acc = _accumulate_transposed_gemm(
                acc, second_left, second_right, (second_batch_stride, second_row_stride), left_strides, batch_index,
                positions, columns, n_queries, pad_to_pitch(n_keys), out.dtype.element_ty, WIDTH, BLOCK_T, PRECISION,
            )
    store_tile(out + (batch_index * n_keys + positions) * WIDTH, positions < n_keys, columns, acc, WIDTH)
