"""The kernels of a search, as backends/search.py defines its step.

`select_top_tokens` reads the logits once: a program takes one vocabulary slice of one hypothesis, and stores its top-k
list and its partial softmax statistics. `advance_beams` merges the lists of a batch element, in descending order, into
the pool of finished hypotheses and the next beam. `gather_parent_rows` then copies each new hypothesis's state from its
parent. After the last step, `trace_hypotheses` follows the choices back from the pool.

The kernels of a step are also device functions: see `tiles.get_program_index` for the parameter `program`. What changes
from step to step therefore arrives in a tensor, `length_constants`, and not as a number.
"""

import triton
import triton.language as tl

from .launch import kernel
from .softmax import MASKED_SCORE, compute_shifted_exp
from .tiles import get_accumulator_dtype, get_program_index, split_program

INVALID_SCORE = tl.constexpr(float("inf"))  # NaN is mapped to this too
NO_INDEX = tl.constexpr(2**31 - 1)
PATH_BLOCK = tl.constexpr(32)
# A row of `slice_stats` holds the slice's maximum, its sum of exponentials, and then its top-k scores.
MAX_OFFSET, SUM_OFFSET, SCORES_OFFSET = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# `length_constants`, in float64: the length after the step, its length factor, and that of the next length.
LENGTH_OFFSET, FACTOR_OFFSET, NEXT_FACTOR_OFFSET = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _find_argmax(scores: tl.tensor, indices: tl.tensor):
    """Return the highest score, and the lowest of the `indices` that have it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, indices, NO_INDEX))


@triton.jit
def _mask_repeated_ngrams(
    scores: tl.tensor, tokens: tl.tensor, first_token: tl.tensor, path: tl.tensor, n_written: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Mask the last token of each n-gram of `path` whose first `size` - 1 tokens equal the end of `path`."""
    n_ngrams = tl.where(size > 0, n_written - size + 1, 0)
    for start in range(0, n_ngrams, PATH_BLOCK):
        # [PATH_BLOCK]
        ngrams = start + tl.arange(0, PATH_BLOCK)
        repeats = ngrams < n_ngrams
        for offset in range(size - 1):
            repeats &= tl.load(path + ngrams + offset, ngrams < n_ngrams, -1) == tl.load(path + n_ngrams + offset)
        forbidden = tl.load(path + ngrams + size - 1, repeats, -1).to(tl.int32)
        token = tl.max(forbidden)
        while token >= first_token:
            scores = tl.where(tokens == token, MASKED_SCORE, scores)
            token = tl.max(tl.where(forbidden < token, forbidden, -1))
    return scores


@kernel
def select_top_tokens(
    logits: tl.tensor, length_constants: tl.tensor, log_prob_sums: tl.tensor, paths: tl.tensor,
    slice_stats: tl.tensor, listed_tokens: tl.tensor,
    vocabulary: tl.int32, n_slices: tl.int32, n_listed: tl.int32,
    end: tl.int32, min_length: tl.int32, ngram_size: tl.int32, path_stride: tl.int64,
    BLOCK: tl.constexpr, program: tl.tensor = None,
):
    """Store the statistics and the top-k list of one slice of an unfinished row.

    `slice_stats` is [rows, slices, SCORES_OFFSET + n_listed], and `listed_tokens` is [rows, slices, n_listed].
    """
    row, slice_index = split_program(get_program_index(program), n_slices)
    list_index, length = row * n_slices + slice_index, tl.load(length_constants + LENGTH_OFFSET).to(tl.int32)
    if tl.load(log_prob_sums + row) > MASKED_SCORE:
        stats = slice_stats + list_index * (SCORES_OFFSET + n_listed)
        # [BLOCK] each
        tokens = slice_index * BLOCK + tl.arange(0, BLOCK)
        scores = tl.load(logits + row * vocabulary + tokens, tokens < vocabulary).to(log_prob_sums.dtype.element_ty)
        scores = tl.where(tokens < vocabulary, tl.where(scores == scores, scores, INVALID_SCORE), MASKED_SCORE)
        row_max = tl.max(scores)
        tl.store(stats + MAX_OFFSET, row_max)
        tl.store(stats + SUM_OFFSET, tl.sum(compute_shifted_exp(scores, row_max)))

        scores = tl.where((tokens == end) & (length <= min_length), MASKED_SCORE, scores)
        if paths is not None:
            path = paths + row * path_stride
            scores = _mask_repeated_ngrams(scores, tokens, slice_index * BLOCK, path, length - 1, ngram_size)
        for rank in range(n_listed):
            best, token = _find_argmax(scores, tokens)
            tl.store(stats + SCORES_OFFSET + rank, best)
            tl.store(listed_tokens + list_index * n_listed + rank, token)
            scores = tl.where(tokens == token, MASKED_SCORE, scores)


@triton.jit
def _insert_entry(entries: tl.tensor, beam_indices: tl.tensor, insert_index: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Insert `entry` at `insert_index`, shift the later entries by one, and drop the last."""
    shifted = tl.gather(entries, tl.maximum(beam_indices - 1, 0), 0)
    return tl.where(beam_indices < insert_index, entries, tl.where(beam_indices == insert_index, entry, shifted))


@triton.jit
def _extend_paths(
    paths: tl.tensor, new_paths: tl.tensor, parent_rows: tl.tensor, rows: tl.tensor, beam_mask: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, path_stride: tl.tensor, new_path_stride: tl.tensor,
):
    """Store each parent's path, followed by its new token, in `new_paths`, which may be `paths`."""
    for start in range(0, length, PATH_BLOCK):
        positions = start + tl.arange(0, PATH_BLOCK)[None, :]
        is_old = positions < length - 1
        # [BLOCK_BEAM, PATH_BLOCK]
        old = tl.load(paths + parent_rows[:, None] * path_stride + positions, beam_mask[:, None] & is_old, 0)
        extended = tl.where(is_old, old, tokens[:, None])
        tl.debug_barrier()  # every warp has read these positions
        mask = beam_mask[:, None] & (positions < length)
        tl.store(new_paths + rows[:, None] * new_path_stride + positions, extended, mask)


@kernel
def advance_beams(
    slice_stats: tl.tensor, listed_tokens: tl.tensor, length_constants: tl.tensor, log_prob_sums: tl.tensor,
    paths: tl.tensor, max_lengths: tl.tensor, last_length_factors: tl.tensor, pool_scores: tl.tensor,
    pool_endings: tl.tensor, new_tokens: tl.tensor, new_choices: tl.tensor, new_sums: tl.tensor, new_paths: tl.tensor,
    vocabulary: tl.int32, n_slices: tl.int32, n_listed: tl.int32, n_parents: tl.int32, beam: tl.int32,
    n_ranked: tl.int32, end: tl.int32, path_stride: tl.int64, new_path_stride: tl.int64,
    NORMALISES: tl.constexpr, BLOCK_BEAM: tl.constexpr, BLOCK_SLICES: tl.constexpr, program: tl.tensor = None,
):
    """Select the next beam of one batch element per program, and update its pool in place.

    If `n_parents` equals `beam`, `new_sums` and `new_paths` may be the old tensors.
    """
    batch_index, beam_indices = get_program_index(program).to(tl.int64), tl.arange(0, BLOCK_BEAM)
    rows, beam_mask = batch_index * beam + beam_indices, beam_indices < beam
    # [BLOCK_BEAM] each
    pool, endings = tl.load(pool_scores + rows, beam_mask, MASKED_SCORE), tl.load(pool_endings + rows, beam_mask, 0)
    length = tl.load(length_constants + LENGTH_OFFSET).to(tl.int32)
    length_factor = tl.load(length_constants + FACTOR_OFFSET).to(pool.dtype)
    next_length_factor = tl.load(length_constants + NEXT_FACTOR_OFFSET).to(pool.dtype)
    is_last_step = length >= tl.load(max_lengths + batch_index)

    # [BLOCK_BEAM, BLOCK_SLICES]: one top-k list per parent and slice
    parents, slices = beam_indices[:, None], tl.arange(0, BLOCK_SLICES)[None, :]
    parent_sums = tl.load(log_prob_sums + batch_index * n_parents + parents, parents < n_parents, MASKED_SCORE)
    list_mask, lists = (parent_sums > MASKED_SCORE) & (slices < n_slices), parents * n_slices + slices
    slice_stats += batch_index * n_parents * n_slices * (SCORES_OFFSET + n_listed)
    listed_tokens += batch_index * n_parents * n_slices * n_listed
    slice_maxes = tl.load(slice_stats + lists * (SCORES_OFFSET + n_listed) + MAX_OFFSET, list_mask, MASKED_SCORE)
    has_invalid_score = tl.max(slice_maxes) == INVALID_SCORE
    if NORMALISES:
        slice_sums = tl.load(slice_stats + lists * (SCORES_OFFSET + n_listed) + SUM_OFFSET, list_mask, 0.0)
        row_max = tl.max(slice_maxes, 1, keep_dims=True)
        log_row_sum = tl.log(tl.sum(slice_sums * compute_shifted_exp(slice_maxes, row_max), 1, keep_dims=True))

    # [BLOCK_BEAM] each
    next_sums, next_choices = tl.full([BLOCK_BEAM], MASKED_SCORE, pool.dtype), tl.full([BLOCK_BEAM], end, tl.int32)
    # cursors: [BLOCK_BEAM, BLOCK_SLICES], the next unread entry of each list
    cursors, rank, n_next = tl.zeros([BLOCK_BEAM, BLOCK_SLICES], tl.int32), tl.zeros_like(beam), tl.zeros_like(beam)
    max_rank = tl.where(has_invalid_score, 0, tl.where(is_last_step, beam, n_ranked))
    while (rank < max_rank) & (n_next < beam):
        has_more = list_mask & (cursors < n_listed)
        scores = tl.load(
            slice_stats + lists * (SCORES_OFFSET + n_listed) + SCORES_OFFSET + cursors, has_more, MASKED_SCORE
        )
        choices = parents * vocabulary + tl.load(listed_tokens + lists * n_listed + cursors, has_more, 0)
        is_allowed = scores > MASKED_SCORE
        if NORMALISES:
            scores = scores - row_max - log_row_sum
        best, choice = _find_argmax(tl.where(is_allowed, scores + parent_sums, MASKED_SCORE), choices)
        cursors += (is_allowed & (choices == choice)).to(tl.int32)
        if best == MASKED_SCORE:
            rank = max_rank
        elif is_last_step | (choice % vocabulary == end):
            score = best * length_factor
            insert_index = tl.where(rank < beam, tl.sum((pool >= score).to(tl.int32)), BLOCK_BEAM)
            pool = _insert_entry(pool, beam_indices, insert_index, score)
            endings = _insert_entry(
                endings, beam_indices, insert_index, (length - 1).to(tl.int64) * beam * vocabulary + choice
            )
        else:
            next_sums = tl.where(beam_indices == n_next, best, next_sums)
            next_choices = tl.where(beam_indices == n_next, choice, next_choices)
            n_next += 1
        rank += 1

    best_sum = tl.max(next_sums)
    score_bound = tl.maximum(best_sum * next_length_factor, best_sum * tl.load(last_length_factors + batch_index))
    is_finished = score_bound <= tl.min(tl.where(beam_mask, pool, INVALID_SCORE))
    next_sums, next_choices = tl.where(is_finished, MASKED_SCORE, next_sums), tl.where(is_finished, end, next_choices)

    tl.debug_barrier()  # every warp has read the old pool and sums
    tl.store(pool_scores + rows, tl.where(has_invalid_score, INVALID_SCORE, pool), beam_mask)
    tl.store(pool_endings + rows, endings, beam_mask)
    tl.store(new_tokens + rows, next_choices % vocabulary, beam_mask)
    tl.store(new_choices + rows, next_choices, beam_mask)
    tl.store(new_sums + rows, next_sums, beam_mask)
    if paths is not None:
        parent_rows = batch_index * n_parents + next_choices // vocabulary
        _extend_paths(
            paths, new_paths, parent_rows, rows, beam_mask, next_choices % vocabulary, length, path_stride,
            new_path_stride,
        )


@triton.jit
def _copy_row(
    is_selected: tl.tensor, old: tl.tensor, new: tl.tensor, width: tl.tensor, parent_row: tl.tensor, row: tl.tensor,
    BLOCK: tl.constexpr,
):
    if old is not None:
        for start in range(0, tl.where(is_selected, width, 0), BLOCK):
            columns = start + tl.arange(0, BLOCK)
            # [BLOCK]
            values = tl.load(old + parent_row * width + columns, columns < width)
            tl.store(new + row * width + columns, values, columns < width)


@kernel
def gather_parent_rows(
    choices: tl.tensor, embedding: tl.tensor, inputs: tl.tensor,
    old_0: tl.tensor, new_0: tl.tensor, old_1: tl.tensor, new_1: tl.tensor, old_2: tl.tensor, new_2: tl.tensor,
    old_3: tl.tensor, new_3: tl.tensor, old_4: tl.tensor, new_4: tl.tensor, old_5: tl.tensor, new_5: tl.tensor,
    width_0: tl.int32, width_1: tl.int32, width_2: tl.int32, width_3: tl.int32, width_4: tl.int32, width_5: tl.int32,
    input_width: tl.int32, n_tensors: tl.int32, n_parents: tl.int32, beam: tl.int32, vocabulary: tl.int32,
    BLOCK: tl.constexpr, program: tl.tensor = None,
):
    """Copy one row of one tensor per program. No width is constexpr, because a history's is the source length.

    With an `embedding`, the last of the `n_tensors` is `inputs`, which gets the row of the chosen token.
    """
    row, tensor = split_program(get_program_index(program), n_tensors)
    choice = tl.load(choices + row).to(tl.int32)
    parent_row, token = row // beam * n_parents + choice // vocabulary, (choice % vocabulary).to(tl.int64)
    _copy_row(tensor == n_tensors - 1, embedding, inputs, input_width, token, row, BLOCK)
    _copy_row(tensor == 0, old_0, new_0, width_0, parent_row, row, BLOCK)
    _copy_row(tensor == 1, old_1, new_1, width_1, parent_row, row, BLOCK)
    _copy_row(tensor == 2, old_2, new_2, width_2, parent_row, row, BLOCK)
    _copy_row(tensor == 3, old_3, new_3, width_3, parent_row, row, BLOCK)
    _copy_row(tensor == 4, old_4, new_4, width_4, parent_row, row, BLOCK)
    _copy_row(tensor == 5, old_5, new_5, width_5, parent_row, row, BLOCK)


@kernel
def feed_argmax(
    logits: tl.tensor, embedding: tl.tensor, inputs: tl.tensor, vocabulary: tl.int32, input_width: tl.int32,
    BLOCK: tl.constexpr, program: tl.tensor = None,
):
    """Store the embedding of one row's `torch.argmax` per program or, without an `embedding`, its one-hot vector."""
    row = get_program_index(program).to(tl.int64)
    best, token = tl.full([], MASKED_SCORE, get_accumulator_dtype(logits.dtype)), tl.zeros_like(vocabulary)
    first_nan = tl.full([], NO_INDEX, tl.int32)
    for start in range(0, vocabulary, BLOCK):
        # [BLOCK] each
        tokens = start + tl.arange(0, BLOCK)
        scores = tl.load(logits + row * vocabulary + tokens, tokens < vocabulary).to(best.dtype)
        scores = tl.where(tokens < vocabulary, scores, MASKED_SCORE)
        first_nan = tl.minimum(first_nan, tl.min(tl.where(scores == scores, NO_INDEX, tokens)))
        block_best, block_token = _find_argmax(scores, tokens)
        token, best = tl.where(block_best > best, block_token, token), tl.maximum(block_best, best)
    token = tl.where(first_nan < NO_INDEX, first_nan, token)
    if embedding is None:
        for start in range(0, input_width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(inputs + row * input_width + columns, tl.where(columns == token, 1.0, 0.0), columns < input_width)
    else:
        _copy_row(True, embedding, inputs, input_width, token.to(tl.int64), row, BLOCK)


@kernel
def trace_hypotheses(
    choices: tl.tensor, pool_scores: tl.tensor, pool_endings: tl.tensor,
    tokens: tl.tensor, scores: tl.tensor, parent_nodes: tl.tensor, max_lengths: tl.tensor,
    step_count: tl.int32, beam: tl.int32, vocabulary: tl.int32, end: tl.int32, BLOCK_BEAM: tl.constexpr,
):
    """Store the `Hypotheses` of one batch element's pool per program, and the greatest of their lengths.

    `choices` is [B, step_count, beam]. `tokens` and the optional `parent_nodes` are [B, beam, step_count].
    """
    batch_index, beam_indices = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_BEAM)
    # [BLOCK_BEAM] each
    rows, beam_mask = batch_index * beam + beam_indices, beam_indices < beam
    pool, endings = tl.load(pool_scores + rows, beam_mask, MASKED_SCORE), tl.load(pool_endings + rows, beam_mask, 0)
    pool = tl.where(tl.max(pool) == INVALID_SCORE, float("nan"), pool)
    tl.store(scores + rows, pool, beam_mask)
    lengths = tl.where(pool > MASKED_SCORE, endings // (beam * vocabulary) + 1, 0).to(tl.int32)
    tl.store(max_lengths + batch_index, tl.max(lengths))
    last_choices, parents = (endings % (beam * vocabulary)).to(tl.int32), tl.zeros_like(beam_indices)
    for distance in range(step_count):
        step = step_count - 1 - distance
        step_choices = tl.load(choices + (batch_index * step_count + step) * beam + parents, step < lengths - 1, 0)
        step_choices = tl.where(step == lengths - 1, last_choices, step_choices.to(tl.int32))
        parents, offsets = step_choices // vocabulary, rows * step_count + step
        tl.store(tokens + offsets, tl.where(step < lengths, step_choices % vocabulary, end), beam_mask)
        if parent_nodes is not None:
            tl.store(parent_nodes + offsets, tl.where(step < lengths, step * beam + parents, -1), beam_mask)
