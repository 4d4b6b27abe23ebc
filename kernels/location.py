"""One step of the location-sensitive score, v · tanh(q + k + W f), where f is a convolution of the history.

A program processes part of one query. Neither f nor the tanh is saved: the backward pass recomputes them.

Forward: `location_scores`, split along S, then `location_context`, split along the width of the values.
Backward: `location_values`, `location_backward` and `history_gradient`, each split along S.

Every kernel here is also a device function: see `tiles.get_program_index` for the parameter `program`.
"""

import triton
import triton.language as tl

from .launch import kernel
from .location_term import (
    compute_hidden_layer,
    convolve_history,
    load_history_mask,
    load_opaque_key_mask,
    multiply_add_groups,
    permute_chained_operands,
    sum_groups,
)
from .softmax import (
    MASKED_SCORE,
    compute_d_scores,
    compute_key_range,
    compute_shifted_exp,
    compute_softmax_stats,
    load_key_mask,
    load_source_length,
    mask_scores,
    normalise_exps,
    scale_weights,
    store_weights,
)
from .step import SCORE_BLOCK_S, compute_row_d_softmax, get_split_range, reduce_row_gradients
from .tiles import (
    get_accumulator_dtype,
    get_program_index,
    get_row_pointers,
    get_stride_unit,
    load_tile,
    load_vector,
    multiply_add,
    pad_to_pitch,
    split_program,
    store_tile,
    store_vector,
)
from .workspace import copy_field, get_field_pointers

HISTORY_BLOCK = tl.constexpr(32)  # the positions, and the filter offsets, in one tile of `history_gradient`


@triton.jit
def _has_visible_position(
    key_mask: tl.tensor, present: tl.tensor, offset: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Return whether the block that starts at `offset` has an unpadded position in [first, end)."""
    is_visible = (offset < end) & (offset + key_mask.shape[0] > first)
    if present is not None:
        is_visible = is_visible & (tl.max(key_mask.to(tl.int32)) != 0)
    return is_visible


@kernel
def location_scores(
    query: tl.tensor, keys: tl.tensor, v: tl.tensor, history: tl.tensor, filters: tl.tensor, weight: tl.tensor,
    lengths: tl.tensor, present: tl.tensor, attention_mask: tl.tensor, center: tl.tensor, scores: tl.tensor,
    query_batch_stride: tl.int64, query_stride: tl.int64, key_batch_stride: tl.int64, key_stride: tl.int64,
    n_queries: tl.int32, n_keys: tl.int32, n_blocks: tl.int32, radius: tl.int32, scale: tl.float64,
    WIDTH: tl.constexpr, SHAPE: tl.constexpr, NUM_GROUPS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr, program: tl.tensor = None,
):
    """Store the masked scores of one block of positions."""
    row, block = split_program(get_program_index(program), n_blocks)
    batch_index, t = split_program(row, n_queries)
    first, end = compute_key_range(lengths, center, batch_index, row, n_keys, radius)
    positions = block * BLOCK_S + tl.arange(0, BLOCK_S)
    key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
    # [BLOCK_S]
    block_scores = tl.zeros([BLOCK_S], scores.dtype.element_ty)
    if _has_visible_position(key_mask, present, block * BLOCK_S, first, end):
        # [BLOCK_S, BLOCK_C]
        features = convolve_history(
            history + row * SHAPE.history_channels * n_keys, filters, present, batch_index, positions,
            load_source_length(lengths, batch_index, n_keys), n_keys, SHAPE, NUM_GROUPS, BLOCK_C, BLOCK_TAPS, PRECISION,
        )
        query_row = get_row_pointers(query, batch_index, t, (query_batch_stride, query_stride), 1)
        row_pointers = get_row_pointers(
            keys, batch_index, positions, (key_batch_stride, key_stride), get_stride_unit(WIDTH)
        )
        # [NUM_GROUPS, BLOCK_S]
        acc = tl.zeros([NUM_GROUPS, BLOCK_S], block_scores.dtype)
        for start in tl.range(0, WIDTH, NUM_GROUPS * BLOCK_D, disable_licm=NUM_GROUPS == 1):
            # hidden: [NUM_GROUPS, BLOCK_S, BLOCK_D]
            hidden, columns, _ = compute_hidden_layer(
                query_row, row_pointers, key_mask, features, weight, start, WIDTH, SHAPE.feature_channels, NUM_GROUPS,
                BLOCK_D, True, PRECISION,
            )
            acc += tl.sum(hidden * load_vector(v, columns, WIDTH)[:, None, :], 2)
        block_scores = tl.sum(acc, 0)
    block_scores = mask_scores(block_scores, key_mask, attention_mask, center, row, positions, n_keys, radius, scale)
    tl.store(scores + row * n_keys + positions, block_scores, positions < n_keys)


@kernel
def location_context(
    scores: tl.tensor, values: tl.tensor, history: tl.tensor,
    lengths: tl.tensor, present: tl.tensor, center: tl.tensor, dropout_mask: tl.tensor,
    context: tl.tensor, weights: tl.tensor, probabilities: tl.tensor, next_history: tl.tensor,
    batch_stride: tl.int64, row_stride: tl.int64,
    n_queries: tl.int32, n_keys: tl.int32, n_column_blocks: tl.int32, falloff: tl.float64,
    WIDTH: tl.constexpr, LAST: tl.constexpr, SUMMED: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
    program: tl.tensor = None,
):
    """Store BLOCK_D columns of a row's context, and one split of its weights and of `next_history`.

    `next_history` has a channel for the weights if LAST, followed by one for their cumulative sum if SUMMED.
    """
    row, column_block = split_program(get_program_index(program), n_column_blocks)
    batch_index, columns = row // n_queries, column_block * BLOCK_D + tl.arange(0, BLOCK_D)
    row_max, row_sum = compute_softmax_stats(scores + row * n_keys, n_keys, SCORE_BLOCK_S)

    end = load_source_length(lengths, batch_index, n_keys)
    # [BLOCK_S, BLOCK_D]
    acc = tl.zeros([BLOCK_S, BLOCK_D], scores.dtype.element_ty)
    for offset in range(0, end, BLOCK_S):
        positions = offset + tl.arange(0, BLOCK_S)
        key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
        softmax = normalise_exps(
            compute_shifted_exp(tl.load(scores + row * n_keys + positions, key_mask, MASKED_SCORE), row_max), row_sum
        )
        final_weights = scale_weights(softmax, key_mask, center, dropout_mask, row, positions, n_keys, falloff)
        row_pointers = get_row_pointers(
            values, batch_index, positions, (batch_stride, row_stride), get_stride_unit(WIDTH)
        )
        acc += final_weights[:, None] * load_tile(row_pointers, key_mask, columns, WIDTH).to(acc.dtype)
    store_vector(context + row * WIDTH, columns, tl.sum(acc, 0), WIDTH)

    start, stop = get_split_range(0, n_keys, column_block, n_column_blocks, 32)
    for offset in range(start, stop, SCORE_BLOCK_S):
        block = offset + tl.arange(0, SCORE_BLOCK_S)
        in_bounds = block < stop
        # [SCORE_BLOCK_S]
        block_softmax = normalise_exps(
            compute_shifted_exp(tl.load(scores + row * n_keys + block, in_bounds, MASKED_SCORE), row_max), row_sum
        )
        block_weights = store_weights(
            block_softmax, in_bounds, probabilities, weights, center, dropout_mask, row, block, n_keys, falloff
        )
        if LAST:
            tl.store(next_history + row * (LAST + SUMMED) * n_keys + block, block_weights, in_bounds)
        if SUMMED:
            offsets = (row * (LAST + SUMMED) + LAST) * n_keys + block
            tl.store(next_history + offsets, tl.load(history + offsets, in_bounds, 0.0) + block_weights, in_bounds)


@kernel
def location_values(
    query: tl.tensor, values: tl.tensor, history: tl.tensor, lengths: tl.tensor, present: tl.tensor, center: tl.tensor,
    d_context: tl.tensor, workspace: tl.tensor, value_dots: tl.tensor,
    query_batch_stride: tl.int64, query_stride: tl.int64, value_batch_stride: tl.int64, value_stride: tl.int64,
    d_batch_stride: tl.int64, d_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32, n_blocks: tl.int32,
    radius: tl.int32,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr, program: tl.tensor = None,
):
    """Store d_context · values for one block of positions. An extra program per row copies to `workspace`."""
    row, block = split_program(get_program_index(program), n_blocks + 1)
    batch_index, t = split_program(row, n_queries)
    d_context_row = None if d_context is None else get_row_pointers(
        d_context, batch_index, t, (d_batch_stride, d_stride), 1
    )
    if block == n_blocks:
        fields = get_field_pointers(workspace, row, n_keys, WIDTH, VALUE_WIDTH, CHANNELS)
        copy_field(get_row_pointers(query, batch_index, t, (query_batch_stride, query_stride), 1), fields.query, WIDTH)
        copy_field(d_context_row, fields.d_context, VALUE_WIDTH)
        copy_field(history + row * CHANNELS * n_keys, fields.history, CHANNELS * n_keys)
    elif d_context is not None:
        first, end = compute_key_range(lengths, center, batch_index, row, n_keys, radius)
        if (block * BLOCK_S < end) & (block * BLOCK_S + BLOCK_S > first):
            positions = block * BLOCK_S + tl.arange(0, BLOCK_S)
            key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
            strides = value_batch_stride, value_stride
            row_pointers = get_row_pointers(values, batch_index, positions, strides, get_stride_unit(VALUE_WIDTH))
            # [BLOCK_S, BLOCK_D], as is each tile of values
            acc = tl.zeros([BLOCK_S, BLOCK_D], value_dots.dtype.element_ty)
            for start in tl.range(0, VALUE_WIDTH, BLOCK_D, loop_unroll_factor=8):  # so that the loads overlap
                columns = start + tl.arange(0, BLOCK_D)
                tile = load_tile(row_pointers, key_mask, columns, VALUE_WIDTH).to(acc.dtype)
                acc += tile * load_vector(d_context_row, columns[None, :], VALUE_WIDTH)
            tl.store(value_dots + row * n_keys + positions, tl.sum(acc, 1), positions < n_keys)


@kernel
def location_backward(
    query: tl.tensor, keys: tl.tensor, v: tl.tensor, history: tl.tensor, filters: tl.tensor, weight: tl.tensor,
    lengths: tl.tensor, present: tl.tensor, center: tl.tensor, dropout_mask: tl.tensor, probabilities: tl.tensor,
    value_dots: tl.tensor, d_weights: tl.tensor, d_next_history: tl.tensor,
    workspace: tl.tensor, d_query_partials: tl.tensor, d_features: tl.tensor, d_center: tl.tensor,
    query_batch_stride: tl.int64, query_stride: tl.int64, key_batch_stride: tl.int64, key_stride: tl.int64,
    first_row: tl.int64, n_queries: tl.int32, n_keys: tl.int32, n_blocks: tl.int32,
    radius: tl.int32, falloff: tl.float64, scale: tl.float64,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, SHAPE: tl.constexpr, NUM_GROUPS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr, program: tl.tensor = None,
):
    """For one block of positions, store its slice of `workspace`, its d_features and its partial d_query.

    `d_query_partials`, [rows, blocks, padded width], and `d_features`, [rows, S, BLOCK_C], start at `first_row`.
    """
    local_row, block = split_program(get_program_index(program), n_blocks)
    row, positions = first_row + local_row, block * BLOCK_S + tl.arange(0, BLOCK_S)
    batch_index, t = split_program(row, n_queries)
    first, end = compute_key_range(lengths, center, batch_index, row, n_keys, radius)
    row_value_dots = None if value_dots is None else value_dots + row * n_keys
    # [BLOCK_S] each
    softmax, final_weights, d_softmax = compute_row_d_softmax(
        row_value_dots, d_next_history, probabilities, d_weights, center, dropout_mask, row, positions, first, end,
        n_keys, falloff, SHAPE.history_channels,
    )
    delta, d_center_sum = reduce_row_gradients(
        row_value_dots, d_next_history, probabilities, d_weights, center, dropout_mask, row, first, end, n_keys,
        falloff, SHAPE.history_channels,
    )
    d_scores = compute_d_scores(softmax, d_softmax, delta, scale)
    fields = get_field_pointers(workspace, row, n_keys, WIDTH, VALUE_WIDTH, SHAPE.history_channels)
    tl.store(fields.weights + positions, final_weights, positions < pad_to_pitch(n_keys))
    tl.store(fields.d_scores + positions, d_scores, positions < pad_to_pitch(n_keys))
    if d_center is not None and block == 0:
        tl.store(d_center + row, d_center_sum)

    d_query_partial = d_query_partials + (local_row * n_blocks + block) * pad_to_pitch(WIDTH)
    # [BLOCK_S, BLOCK_C], as are the features
    d_feature_tile = tl.zeros([BLOCK_S, BLOCK_C], d_scores.dtype)
    key_mask = load_opaque_key_mask(present, batch_index, positions, end, n_keys)
    if _has_visible_position(key_mask, present, block * BLOCK_S, first, end):
        features = convolve_history(
            history + row * SHAPE.history_channels * n_keys, filters, present, batch_index, positions,
            load_source_length(lengths, batch_index, n_keys), n_keys, SHAPE, NUM_GROUPS, BLOCK_C, BLOCK_TAPS, PRECISION,
        )
        query_row = get_row_pointers(query, batch_index, t, (query_batch_stride, query_stride), 1)
        row_pointers = get_row_pointers(
            keys, batch_index, positions, (key_batch_stride, key_stride), get_stride_unit(WIDTH)
        )
        # [NUM_GROUPS, BLOCK_S, BLOCK_C]
        acc = tl.zeros([NUM_GROUPS, BLOCK_S, BLOCK_C], d_scores.dtype)
        for start in tl.range(0, WIDTH, NUM_GROUPS * BLOCK_D, disable_licm=NUM_GROUPS == 1):
            hidden, columns, weight_rows = compute_hidden_layer(
                query_row, row_pointers, key_mask, features, weight, start, WIDTH, SHAPE.feature_channels, NUM_GROUPS,
                BLOCK_D, False, PRECISION,
            )
            # [NUM_GROUPS, BLOCK_S, BLOCK_D]
            d_preactivation = d_scores[None, :, None] * (1 - hidden * hidden)
            d_preactivation *= load_vector(v, columns, WIDTH)[:, None, :]
            store_vector(d_query_partial, columns, tl.sum(d_preactivation, 1), WIDTH)
            if d_features is not None:
                acc = multiply_add_groups(*permute_chained_operands(d_preactivation, weight_rows), acc, PRECISION)
        d_feature_tile = sum_groups(acc)
    else:
        copy_field(None, d_query_partial, WIDTH)
    if d_features is not None:
        d_pointers = d_features + (local_row * n_keys + positions) * BLOCK_C
        store_tile(d_pointers, positions < n_keys, tl.arange(0, BLOCK_C), d_feature_tile, BLOCK_C)


@triton.jit
def _compute_transposed_convolution(
    d_features: tl.tensor, filters: tl.tensor, channel: tl.tensor, offset: tl.tensor, n_keys: tl.tensor,
    SHAPE: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the gradient of HISTORY_BLOCK positions of one history channel, from `offset` on.

    Through filter offset k, position p contributes to the features at p + SIZE // 2 - k. Write k as shift + r, with r <
    HISTORY_BLOCK. One GEMM reduces over shifts and feature channels, which leaves a sum over r along diagonals.
    """
    SIZE: tl.constexpr = SHAPE.filter_size
    lanes, sources = tl.arange(0, HISTORY_BLOCK), offset + SIZE // 2 - HISTORY_BLOCK + tl.arange(0, 2 * HISTORY_BLOCK)
    # [2 · HISTORY_BLOCK, HISTORY_BLOCK]
    acc = tl.zeros([2 * HISTORY_BLOCK, HISTORY_BLOCK], get_accumulator_dtype(filters.dtype))
    for start in range(0, (SIZE + HISTORY_BLOCK - 1) // HISTORY_BLOCK * BLOCK_C, BLOCK_K):
        k_indices = start + tl.arange(0, BLOCK_K)
        shifts, feature = k_indices // BLOCK_C * HISTORY_BLOCK, k_indices % BLOCK_C
        feature_rows = sources[:, None] - shifts[None, :]
        in_bounds = (feature_rows >= 0) & (feature_rows < n_keys) & (shifts < SIZE)[None, :]
        # [2 · HISTORY_BLOCK, BLOCK_K]
        d_feature_tile = tl.load(d_features + feature_rows * BLOCK_C + feature[None, :], in_bounds, 0.0)
        filter_offsets = shifts[:, None] + lanes[None, :]
        tap_mask = (feature < SHAPE.feature_channels)[:, None] & (filter_offsets < SIZE)
        # [BLOCK_K, HISTORY_BLOCK]
        taps = tl.load(
            filters + ((feature * SHAPE.history_channels + channel) * SIZE)[:, None] + filter_offsets, tap_mask, 0.0
        )
        acc = multiply_add(d_feature_tile, taps, acc, PRECISION)
    return tl.sum(tl.gather(acc, lanes[:, None] + HISTORY_BLOCK - lanes[None, :], 0), 1)


@kernel
def history_gradient(
    d_query_partials: tl.tensor, d_features: tl.tensor, filters: tl.tensor, d_next_history: tl.tensor,
    lengths: tl.tensor, present: tl.tensor, d_query: tl.tensor, d_history: tl.tensor,
    first_row: tl.int64, n_queries: tl.int32, n_keys: tl.int32, n_partials: tl.int32, n_tasks: tl.int32,
    WIDTH: tl.constexpr, SHAPE: tl.constexpr, SUMMED: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr, program: tl.tensor = None,
):
    """A row's first tasks each reduce BLOCK_D columns of its d_query. The rest each store a block of d_history."""
    local_row, task = split_program(get_program_index(program), n_tasks)
    row = first_row + local_row
    NUM_COLUMN_BLOCKS: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    if task < NUM_COLUMN_BLOCKS:
        if d_query is not None:
            columns = task * BLOCK_D + tl.arange(0, BLOCK_D)
            # [BLOCK_PARTIALS, BLOCK_D]
            acc = tl.zeros([BLOCK_PARTIALS, BLOCK_D], d_query_partials.dtype.element_ty)
            for start in range(0, n_partials, BLOCK_PARTIALS):
                partials = start + tl.arange(0, BLOCK_PARTIALS)
                row_pointers = d_query_partials + (local_row * n_partials + partials) * pad_to_pitch(WIDTH)
                acc += load_tile(row_pointers, partials < n_partials, columns, WIDTH)
            store_vector(d_query + row * WIDTH, columns, tl.sum(acc, 0), WIDTH)
    elif d_history is not None:
        offset = (task - NUM_COLUMN_BLOCKS) // SHAPE.history_channels * HISTORY_BLOCK
        channel = (task - NUM_COLUMN_BLOCKS) % SHAPE.history_channels
        batch_index, positions = row // n_queries, offset + tl.arange(0, HISTORY_BLOCK)
        offsets = (row * SHAPE.history_channels + channel) * n_keys + positions
        history_mask = load_history_mask(
            present, batch_index, positions, load_source_length(lengths, batch_index, n_keys), n_keys, SHAPE
        )
        # [HISTORY_BLOCK]
        d_history_block = _compute_transposed_convolution(
            d_features + local_row * n_keys * BLOCK_C, filters, channel, offset, n_keys, SHAPE, BLOCK_C, BLOCK_K,
            PRECISION,
        )
        d_history_block = tl.where(history_mask, d_history_block, 0.0)
        if SUMMED and d_next_history is not None:
            d_history_block += tl.load(
                d_next_history + offsets, positions < tl.where(channel == SHAPE.history_channels - 1, n_keys, 0), 0.0
            )
        tl.store(d_history + offsets, d_history_block.to(d_history.dtype.element_ty), positions < n_keys)
