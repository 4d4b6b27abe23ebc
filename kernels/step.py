"""Kernels in which a program processes one query: a decoder step, a beam hypothesis or a local window.

The forward pass reads the memory once for both scores and context. A long source is split across programs, and
`reduce_splits` combines their partial results. In the backward pass, one program runs three stages for its row. For a
long source, the first stage is a separate launch split along S, and the other two are split along the width.

A memory tile is [passes, segments, NUM_ROW_GROUPS, GROUP_WIDTH]. A row group, usually one warp, takes one source
position per pass and reads that row in segments of GROUP_WIDTH columns. Triton distributes the last two axes over
threads, so each thread reduces the first two locally, and row groups do not synchronise until the end of the source.

Every kernel here is also a device function: see `tiles.get_program_index` for the parameter `program`.
"""

import triton
import triton.language as tl

from .additive import MAX_APPROXIMATE_NORM, approximate_tanh, tanh
from .launch import kernel
from .softmax import (
    MASKED_SCORE,
    compute_d_center_terms,
    compute_d_scores,
    compute_d_softmax,
    compute_key_range,
    compute_shifted_exp,
    load_key_mask,
    mask_scores,
    merge_online_softmax,
    normalise_exps,
    scale_weights,
    store_weights,
    update_online_softmax,
)
from .tiles import (
    get_accumulator_dtype,
    get_program_index,
    get_row_pointers,
    get_stride_unit,
    load_tile,
    load_vector,
    multiply_rounded,
    pad_to_pitch,
    reduce_across_warps,
    split_program,
    store_vector,
)
from .workspace import get_field_pointers

SCORE_BLOCK_S = tl.constexpr(256)  # positions per iteration, in loops that read no memory rows


@triton.jit
def get_split_range(first: tl.tensor, end: tl.tensor, split: tl.tensor, n_splits: tl.tensor, BLOCK: tl.constexpr):
    """Return the range of [first, end) that `split` processes. Split sizes are multiples of BLOCK."""
    size = tl.cdiv(tl.cdiv(end - first, n_splits), BLOCK) * BLOCK
    start = first + split * size
    return start, tl.minimum(start + size, end)


@triton.jit
def _split_row_index(row: tl.tensor, n_queries: tl.tensor):
    """Return the batch index and the query index. The division is in int32, several times faster than in int64."""
    return split_program(row.to(tl.int32), n_queries)


@triton.jit
def _make_index_grid(SIZE: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """Return arange(SIZE) as [SIZE / INNER, INNER].

    Positions become [passes, NUM_ROW_GROUPS], and columns [segments, GROUP_WIDTH].
    """
    return tl.arange(0, SIZE // INNER)[:, None] * INNER + tl.arange(0, INNER)[None, :]


@triton.jit
def _repeat_per_segment(per_row: tl.tensor, NUM_SEGMENTS: tl.constexpr) -> tl.tensor:
    """Broadcast [passes, NUM_ROW_GROUPS] to a flat [passes · NUM_SEGMENTS · NUM_ROW_GROUPS]."""
    repeated = tl.broadcast_to(per_row[:, None, :], per_row.shape[0], NUM_SEGMENTS, per_row.shape[1])
    return tl.reshape(repeated, per_row.shape[0] * NUM_SEGMENTS * per_row.shape[1])


@triton.jit
def _load_rows(
    memory: tl.tensor, strides: tl.tuple, batch_index: tl.tensor, positions: tl.tensor, key_mask: tl.tensor,
    first_column: tl.tensor, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, GROUP_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load a memory tile of BLOCK_D columns. The load is 2-D, since Triton versions lay out a 4-D one differently."""
    NUM_SEGMENTS: tl.constexpr = BLOCK_D // GROUP_WIDTH
    row_pointers = get_row_pointers(
        memory, batch_index, _repeat_per_segment(positions, NUM_SEGMENTS), strides, get_stride_unit(WIDTH)
    )
    segments = tl.arange(0, row_pointers.shape[0]) // positions.shape[1] % NUM_SEGMENTS
    columns = first_column + segments[:, None] * GROUP_WIDTH + tl.arange(0, GROUP_WIDTH)[None, :]
    # [passes · NUM_SEGMENTS · NUM_ROW_GROUPS, GROUP_WIDTH]
    tile = tl.load(
        row_pointers[:, None] + columns, _repeat_per_segment(key_mask, NUM_SEGMENTS)[:, None] & (columns < WIDTH), 0.0
    )
    tile = tl.reshape(tile, positions.shape[0], NUM_SEGMENTS, positions.shape[1], GROUP_WIDTH)
    return tile.to(get_accumulator_dtype(memory.dtype))


@triton.jit
def _multiply_by_vector(tile: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """Return each row's dot product with `vector`, [segments, GROUP_WIDTH], as [passes, NUM_ROW_GROUPS]."""
    broadcast = vector[None, :, None, :]
    # With several segments, a thread first adds its own products, which rounds them.
    return tl.sum(tl.sum(multiply_rounded(tile, broadcast) if tile.shape[1] == 1 else tile * broadcast, 1), 2)


@triton.jit
def _accumulate_weighted_rows(acc: tl.tensor, weights: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Add each row group's weighted rows to `acc`, [segments, NUM_ROW_GROUPS, GROUP_WIDTH]."""
    return acc + tl.sum(weights[:, None, :, None] * tile, 0)


@triton.jit
def _reduce_row_groups(acc: tl.tensor) -> tl.tensor:
    """Sum `acc`, [segments, NUM_ROW_GROUPS, GROUP_WIDTH], over row groups to [segments · GROUP_WIDTH]."""
    return reduce_across_warps(tl.reshape(tl.permute(acc, 0, 2, 1), acc.shape[0] * acc.shape[2], acc.shape[1]))


@triton.jit
def _store_per_row(pointer: tl.tensor, positions: tl.tensor, values: tl.tensor, row_mask: tl.tensor):
    """Store [passes, NUM_ROW_GROUPS] from each row group's first lane. A plain store would gather: two barriers."""
    lanes = tl.arange(0, 32)[None, None, :]
    tl.store(pointer + positions[:, :, None] + lanes, values[:, :, None], row_mask[:, :, None] & (lanes == 0))


@triton.jit
def _normalise_stored_scores(
    scores: tl.tensor, weights: tl.tensor, center: tl.tensor, dropout_mask: tl.tensor, row: tl.tensor,
    start: tl.tensor, stop: tl.tensor, first: tl.tensor, end: tl.tensor,
    row_max: tl.tensor, row_sum: tl.tensor, n_keys: tl.tensor, falloff: tl.tensor,
):
    """Replace the stored scores of [start, stop) with their softmax. Only [first, end) holds valid scores."""
    for offset in range(start, stop, SCORE_BLOCK_S):
        positions = offset + tl.arange(0, SCORE_BLOCK_S)
        in_bounds = positions < stop
        # [SCORE_BLOCK_S]
        stored = tl.load(
            scores + row * n_keys + positions, in_bounds & (positions >= first) & (positions < end), MASKED_SCORE
        )
        tl.debug_barrier()
        softmax = normalise_exps(compute_shifted_exp(stored, row_max), row_sum)
        store_weights(softmax, in_bounds, scores, weights, center, dropout_mask, row, positions, n_keys, falloff)


@kernel
def step_forward(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, v: tl.tensor, lengths: tl.tensor, present: tl.tensor,
    attention_mask: tl.tensor, center: tl.tensor, dropout_mask: tl.tensor, context: tl.tensor, weights: tl.tensor,
    probabilities: tl.tensor, partials: tl.tensor,
    query_batch_stride: tl.int64, query_stride: tl.int64, key_batch_stride: tl.int64, key_stride: tl.int64,
    value_batch_stride: tl.int64, value_stride: tl.int64, n_queries: tl.int32, n_keys: tl.int32, n_splits: tl.int32,
    radius: tl.int32, falloff: tl.float64, scale: tl.float64,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    BLOCK_S: tl.constexpr, NUM_ROW_GROUPS: tl.constexpr, GROUP_WIDTH: tl.constexpr, STAGES: tl.constexpr,
    program: tl.tensor = None,
):
    """Compute one row's context and weights.

    With `partials`, which has a padded row per program, store the unnormalised context, `row_max` and `row_sum` there.
    """
    row, split = split_program(get_program_index(program), 1 if partials is None else n_splits)
    batch_index, t = _split_row_index(row, n_queries)
    first, end = compute_key_range(lengths, center, batch_index, row, n_keys, radius)
    start, stop = (first, end) if partials is None else get_split_range(first, end, split, n_splits, 1)
    key_columns, value_columns = _make_index_grid(BLOCK_KEY, GROUP_WIDTH), tl.arange(0, BLOCK_VALUE)
    # [segments, GROUP_WIDTH]
    q = load_vector(
        get_row_pointers(query, batch_index, t, (query_batch_stride, query_stride), 1), key_columns, KEY_WIDTH
    )
    if v is not None:
        v_row = load_vector(v, key_columns, KEY_WIDTH)
        scaled_v = v_row * tl.full([], scale, q.dtype)
        squared_norm = tl.sum(tl.sum(multiply_rounded(scaled_v, scaled_v), 0), 0)

    # [NUM_ROW_GROUPS]: each row group keeps its own online softmax.
    group_maxes, group_sums = tl.full([NUM_ROW_GROUPS], MASKED_SCORE, q.dtype), tl.zeros([NUM_ROW_GROUPS], q.dtype)
    # [segments, NUM_ROW_GROUPS, GROUP_WIDTH]
    acc = tl.zeros([BLOCK_VALUE // GROUP_WIDTH, NUM_ROW_GROUPS, GROUP_WIDTH], q.dtype)
    for offset in tl.range(start, stop, BLOCK_S, num_stages=STAGES):
        # [passes, NUM_ROW_GROUPS], as are the mask and the scores
        positions = offset + _make_index_grid(BLOCK_S, NUM_ROW_GROUPS)
        key_mask = load_key_mask(present, batch_index, positions, stop, n_keys)
        strides = key_batch_stride, key_stride
        # [passes, segments, NUM_ROW_GROUPS, GROUP_WIDTH]
        key_tile = _load_rows(keys, strides, batch_index, positions, key_mask, 0, KEY_WIDTH, BLOCK_KEY, GROUP_WIDTH)
        value_tile = key_tile
        if values is not None:
            strides = value_batch_stride, value_stride
            value_tile = _load_rows(
                values, strides, batch_index, positions, key_mask, 0, VALUE_WIDTH, BLOCK_VALUE, GROUP_WIDTH
            )
        if v is None:
            scores = _multiply_by_vector(key_tile, q)
        elif keys.dtype.element_ty == q.dtype and squared_norm > MAX_APPROXIMATE_NORM * MAX_APPROXIMATE_NORM:
            scores = _multiply_by_vector(tanh(key_tile + q[None, :, None, :]), v_row)
        else:
            scores = _multiply_by_vector(
                approximate_tanh(key_tile + q[None, :, None, :], keys.dtype.element_ty, False), v_row
            )
        scores = mask_scores(scores, key_mask, attention_mask, None, row, positions, n_keys, radius, scale)
        if probabilities is not None:
            _store_per_row(probabilities + row * n_keys, positions, scores, positions < stop)
        group_maxes, group_sums, rescale, exps = update_online_softmax(group_maxes, group_sums, scores)
        exps = scale_weights(exps, key_mask, center, dropout_mask, row, positions, n_keys, falloff)
        acc = _accumulate_weighted_rows(acc * rescale[None, :, None], exps, value_tile)

    row_max, row_sum, rescales = merge_online_softmax(group_maxes, group_sums)
    if partials is None:
        reduced = _reduce_row_groups(acc * normalise_exps(rescales, row_sum)[None, :, None])
        store_vector(context + row * VALUE_WIDTH, value_columns, reduced, VALUE_WIDTH)
        if probabilities is not None:
            tl.debug_barrier()
            _normalise_stored_scores(
                probabilities, weights, center, dropout_mask, row, 0, n_keys, first, end, row_max, row_sum, n_keys,
                falloff,
            )
    else:
        partial = partials + (row * n_splits + split) * pad_to_pitch(VALUE_WIDTH + 2)
        store_vector(partial, value_columns, _reduce_row_groups(acc * rescales[None, :, None]), VALUE_WIDTH)
        tl.store(partial + VALUE_WIDTH, row_max)
        tl.store(partial + VALUE_WIDTH + 1, row_sum)


@kernel
def reduce_splits(
    partials: tl.tensor, lengths: tl.tensor, center: tl.tensor, dropout_mask: tl.tensor,
    context: tl.tensor, weights: tl.tensor, probabilities: tl.tensor,
    n_queries: tl.int32, n_keys: tl.int32, n_splits: tl.int32, radius: tl.int32, falloff: tl.float64,
    VALUE_WIDTH: tl.constexpr, NUM_PROGRAMS: tl.constexpr, BLOCK_D: tl.constexpr, program: tl.tensor = None,
):
    """Combine a row's `partials`, at most 2 · NUM_PROGRAMS. Each program stores a slice of context and weights."""
    row, program_in_row = split_program(get_program_index(program), NUM_PROGRAMS)
    first, end = compute_key_range(lengths, center, _split_row_index(row, n_queries)[0], row, n_keys, radius)
    splits, columns = tl.arange(0, 2 * NUM_PROGRAMS), program_in_row * BLOCK_D + tl.arange(0, BLOCK_D)
    row_pointers, split_mask = partials + (row * n_splits + splits) * pad_to_pitch(VALUE_WIDTH + 2), splits < n_splits
    # [2 · NUM_PROGRAMS]
    split_maxes = tl.load(row_pointers + VALUE_WIDTH, split_mask, MASKED_SCORE)
    split_sums = tl.load(row_pointers + VALUE_WIDTH + 1, split_mask, 0.0)
    # [2 · NUM_PROGRAMS, BLOCK_D]
    acc = load_tile(row_pointers, split_mask, columns, VALUE_WIDTH)
    row_max, row_sum, rescales = merge_online_softmax(split_maxes, split_sums)
    reduced = tl.sum(acc * normalise_exps(rescales, row_sum)[:, None], 0)
    store_vector(context + row * VALUE_WIDTH, columns, reduced, VALUE_WIDTH)
    if probabilities is not None:
        start, stop = get_split_range(0, n_keys, program_in_row, NUM_PROGRAMS, 32)
        _normalise_stored_scores(
            probabilities, weights, center, dropout_mask, row, start, stop, first, end, row_max, row_sum, n_keys,
            falloff,
        )


@triton.jit
def compute_row_d_softmax(
    value_dots: tl.tensor, d_next_history: tl.tensor, probabilities: tl.tensor, d_weights: tl.tensor,
    center: tl.tensor, dropout_mask: tl.tensor, row: tl.tensor, positions: tl.tensor,
    first: tl.tensor, end: tl.tensor, n_keys: tl.tensor, falloff: tl.tensor, HISTORY_CHANNELS: tl.constexpr,
):
    """`compute_d_softmax` for one row, whose weights were added to each channel of the next history."""
    in_range = (positions >= first) & (positions < end)
    stored = tl.zeros(positions.shape, probabilities.dtype.element_ty)
    if value_dots is not None:
        stored = tl.load(value_dots + positions, in_range, 0.0)
    if d_next_history is not None:
        for channel in tl.static_range(HISTORY_CHANNELS):
            stored += tl.load(d_next_history + (row * HISTORY_CHANNELS + channel) * n_keys + positions, in_range, 0.0)
    return compute_d_softmax(
        stored, in_range, probabilities, d_weights, center, dropout_mask, row, positions, n_keys, falloff
    )


@triton.jit
def reduce_row_gradients(
    value_dots: tl.tensor, d_next_history: tl.tensor, probabilities: tl.tensor, d_weights: tl.tensor,
    center: tl.tensor, dropout_mask: tl.tensor, row: tl.tensor,
    first: tl.tensor, end: tl.tensor, n_keys: tl.tensor, falloff: tl.tensor, HISTORY_CHANNELS: tl.constexpr,
):
    """Return one row's `delta`, the sum of softmax · d_softmax, and its d_center."""
    # [SCORE_BLOCK_S]
    delta_terms = tl.zeros([SCORE_BLOCK_S], probabilities.dtype.element_ty)
    d_center_terms = tl.zeros_like(delta_terms)
    for offset in range(first, end, SCORE_BLOCK_S):
        block = offset + tl.arange(0, SCORE_BLOCK_S)
        softmax, _, d_softmax = compute_row_d_softmax(
            value_dots, d_next_history, probabilities, d_weights, center, dropout_mask, row, block, first, end, n_keys,
            falloff, HISTORY_CHANNELS,
        )
        delta_terms += softmax * d_softmax
        if center is not None:
            d_center_terms += compute_d_center_terms(softmax * d_softmax, center, row, block, falloff)
    return tl.sum(delta_terms), tl.sum(d_center_terms)


@triton.jit
def _copy_vectors(
    query: tl.tensor, d_context: tl.tensor, fields: tl.tuple, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
):
    """Copy `query` and `d_context` to the workspace. Both loads precede the stores, so their latencies overlap."""
    for offset in tl.static_range(0, max(KEY_WIDTH, VALUE_WIDTH), 1024):
        columns = offset + tl.arange(0, 512 if max(KEY_WIDTH, VALUE_WIDTH) <= 512 else 1024)
        q = load_vector(query, columns, KEY_WIDTH)
        d_context_block = tl.zeros_like(q) if d_context is None else load_vector(d_context, columns, VALUE_WIDTH)
        tl.store(fields.query + columns, q, columns < pad_to_pitch(KEY_WIDTH))
        tl.store(fields.d_context + columns, d_context_block, columns < pad_to_pitch(VALUE_WIDTH))


@kernel
def step_backward(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, v: tl.tensor, lengths: tl.tensor, present: tl.tensor,
    center: tl.tensor, dropout_mask: tl.tensor, probabilities: tl.tensor, d_context: tl.tensor, d_weights: tl.tensor,
    workspace: tl.tensor, d_query: tl.tensor, d_center: tl.tensor, scratch: tl.tensor,
    query_batch_stride: tl.int64, query_stride: tl.int64, key_batch_stride: tl.int64, key_stride: tl.int64,
    value_batch_stride: tl.int64, value_stride: tl.int64, d_batch_stride: tl.int64, d_stride: tl.int64,
    n_queries: tl.int32, n_keys: tl.int32, n_splits: tl.int32, radius: tl.int32, falloff: tl.float64, scale: tl.float64,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, FULL_WORKSPACE: tl.constexpr, VALUES: tl.constexpr,
    SOFTMAX: tl.constexpr, QUERY: tl.constexpr, BLOCK_S: tl.constexpr, NUM_ROW_GROUPS: tl.constexpr,
    BLOCK_D: tl.constexpr, GROUP_WIDTH: tl.constexpr, STAGES: tl.constexpr, program: tl.tensor = None,
):
    """Store one row of `workspace` and of `d_query`.

    The VALUES stage stores d_context · values in the field `d_scores`. If several programs read it, that is the field
    of `scratch`, a short workspace.
    """
    UNSPLIT: tl.constexpr = SOFTMAX and scratch is None
    row, split = split_program(get_program_index(program), 1 if UNSPLIT else n_splits)
    batch_index, t = _split_row_index(row, n_queries)
    first, end = compute_key_range(lengths, center, batch_index, row, n_keys, radius)
    fields = get_field_pointers(workspace, row, n_keys, KEY_WIDTH * FULL_WORKSPACE, VALUE_WIDTH * FULL_WORKSPACE)
    query_row = get_row_pointers(query, batch_index, t, (query_batch_stride, query_stride), 1)
    key_strides, value_strides = (key_batch_stride, key_stride), (value_batch_stride, value_stride)
    d_context_row, value_dots = None, None
    if d_context is not None:
        d_context_row = get_row_pointers(d_context, batch_index, t, (d_batch_stride, d_stride), 1)
        value_dots = fields.d_scores if scratch is None else get_field_pointers(scratch, row, n_keys).d_scores
    if SOFTMAX and FULL_WORKSPACE and split == 0:
        _copy_vectors(query_row, d_context_row, fields, KEY_WIDTH, VALUE_WIDTH)

    if VALUES and d_context is not None:
        start, stop = (first, end) if UNSPLIT else get_split_range(first, end, split, n_splits, 1)
        for column in range(0, VALUE_WIDTH, BLOCK_D):
            # [segments, GROUP_WIDTH]
            d_context_block = load_vector(d_context_row, column + _make_index_grid(BLOCK_D, GROUP_WIDTH), VALUE_WIDTH)
            for offset in tl.range(start, stop, BLOCK_S, num_stages=STAGES):
                positions = offset + _make_index_grid(BLOCK_S, NUM_ROW_GROUPS)
                key_mask = load_key_mask(present, batch_index, positions, stop, n_keys)
                # [passes, segments, NUM_ROW_GROUPS, GROUP_WIDTH]
                tile = _load_rows(
                    values, value_strides, batch_index, positions, key_mask, column, VALUE_WIDTH, BLOCK_D, GROUP_WIDTH
                )
                # [passes, NUM_ROW_GROUPS]
                dots = _multiply_by_vector(tile, d_context_block)
                if VALUE_WIDTH > BLOCK_D:
                    dots += tl.load(value_dots + positions, key_mask & (column > 0), 0.0)
                    tl.debug_barrier()
                _store_per_row(value_dots, positions, dots, positions < stop)
            tl.debug_barrier()

    if SOFTMAX:
        delta, d_center_sum = reduce_row_gradients(
            value_dots, None, probabilities, d_weights, center, dropout_mask, row, first, end, n_keys, falloff, 0
        )
        if d_center is not None and split == 0:
            tl.store(d_center + row, d_center_sum)

        if QUERY and d_query is not None:
            for column_offset in range(0, KEY_WIDTH if UNSPLIT else BLOCK_D, BLOCK_D):
                column = column_offset + split * BLOCK_D
                if v is not None:
                    q = load_vector(query_row, column + _make_index_grid(BLOCK_D, GROUP_WIDTH), KEY_WIDTH)
                    v_block = load_vector(v, column + tl.arange(0, BLOCK_D), KEY_WIDTH)
                # [segments, NUM_ROW_GROUPS, GROUP_WIDTH]
                acc = tl.zeros([BLOCK_D // GROUP_WIDTH, NUM_ROW_GROUPS, GROUP_WIDTH], delta.dtype)
                for offset in tl.range(first, end, BLOCK_S, num_stages=STAGES):
                    positions = offset + _make_index_grid(BLOCK_S, NUM_ROW_GROUPS)
                    key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
                    # [passes, segments, NUM_ROW_GROUPS, GROUP_WIDTH]
                    tile = _load_rows(
                        keys, key_strides, batch_index, positions, key_mask, column, KEY_WIDTH, BLOCK_D, GROUP_WIDTH
                    )
                    if v is not None:
                        tile = approximate_tanh(tile + q[None, :, None, :], keys.dtype.element_ty, False)
                        tile = 1 - tile * tile
                    softmax, _, d_softmax = compute_row_d_softmax(
                        value_dots, None, probabilities, d_weights, center, dropout_mask, row, positions, first, end,
                        n_keys, falloff, 0,
                    )
                    acc = _accumulate_weighted_rows(acc, compute_d_scores(softmax, d_softmax, delta, scale), tile)
                reduced = _reduce_row_groups(acc) if v is None else _reduce_row_groups(acc) * v_block
                store_vector(d_query + row * KEY_WIDTH, column + tl.arange(0, BLOCK_D), reduced, KEY_WIDTH)

        pitch = pad_to_pitch(n_keys)
        start, stop = (0, pitch) if UNSPLIT else get_split_range(0, pitch, split, n_splits, 32)
        for offset in range(start, stop, SCORE_BLOCK_S):
            # [SCORE_BLOCK_S]
            block = offset + tl.arange(0, SCORE_BLOCK_S)
            softmax, final_weights, d_softmax = compute_row_d_softmax(
                value_dots, None, probabilities, d_weights, center, dropout_mask, row, block, first, end, n_keys,
                falloff, 0,
            )
            tl.debug_barrier()
            tl.store(fields.weights + block, final_weights, block < stop)
            tl.store(fields.d_scores + block, compute_d_scores(softmax, d_softmax, delta, scale), block < stop)
