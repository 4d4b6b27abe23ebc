"""Masking, the softmax, the Gaussian and dropout that follow it, and their gradients.

A row is one query, with index batch_index · T + t. `rows` and `positions` broadcast against each other, so each helper
works on a single row or on a tile of rows. A masked score is -inf, and its weight is exactly zero.
"""

import triton
import triton.language as tl

from .tiles import multiply_rounded

MASKED_SCORE = tl.constexpr(float("-inf"))


@triton.jit
def load_source_length(lengths: tl.tensor, batch_index: tl.tensor, n_keys: tl.tensor) -> tl.tensor:
    """Return lengths[batch_index] clamped to [0, n_keys], or `n_keys` if `lengths` is None."""
    end = n_keys
    if lengths is not None:
        end = tl.minimum(tl.maximum(tl.load(lengths + batch_index).to(tl.int64), 0), n_keys).to(tl.int32)
    return end


@triton.jit
def compute_window_bounds(center: tl.tensor, rows: tl.tensor, radius: tl.tensor):
    """Return a window's positions [first, end). A NaN center selects all of them; `scale_weights` then yields NaN."""
    middle = tl.floor(tl.load(center + rows))
    clamped = tl.where(tl.abs(middle) < 2.0**30, middle, -(2.0**30)).to(tl.int32)  # so ± radius cannot overflow
    return clamped - radius, tl.where(middle == middle, clamped + radius + 1, 2**31 - 1)


@triton.jit
def compute_key_range(
    lengths: tl.tensor, center: tl.tensor, batch_index: tl.tensor, row: tl.tensor, n_keys: tl.tensor, radius: tl.tensor
):
    """Return the range [first, end) of source positions that `row` has to read."""
    first, end = tl.zeros_like(n_keys), load_source_length(lengths, batch_index, n_keys)
    if center is not None:
        window_first, window_end = compute_window_bounds(center, row, radius)
        first = tl.minimum(tl.maximum(window_first, 0), end)
        end = tl.maximum(tl.minimum(window_end, end), first)
    return first, end


@triton.jit
def load_key_mask(present: tl.tensor, batch_index: tl.tensor, positions: tl.tensor, end: tl.tensor, n_keys: tl.tensor):
    """Return a mask of `positions` that is False at padding, which must not be loaded."""
    key_mask = positions < end
    if present is not None:
        key_mask = key_mask & (tl.load(present + batch_index * n_keys + positions, key_mask, 0) != 0)
    return key_mask


@triton.jit
def mask_scores(
    scores: tl.tensor, key_mask: tl.tensor, attention_mask: tl.tensor, center: tl.tensor,
    rows: tl.tensor, positions: tl.tensor, n_keys: tl.tensor, radius: tl.tensor, scale: tl.tensor,
) -> tl.tensor:
    """Return scores · scale, with MASKED_SCORE at padding, outside `attention_mask` and outside the window."""
    allowed = key_mask
    if attention_mask is not None:
        allowed = allowed & (tl.load(attention_mask + rows * n_keys + positions, key_mask, 0) != 0)
    if center is not None:
        first, end = compute_window_bounds(center, rows, radius)
        allowed = allowed & (positions >= first) & (positions < end)
    return tl.where(allowed, multiply_rounded(scores, tl.full([], scale, scores.dtype)), MASKED_SCORE)


@triton.jit
def compute_shifted_exp(scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return exp(scores - row_max), and zero for a masked score, even if all scores are masked."""
    return tl.where(scores == MASKED_SCORE, 0.0, tl.exp(scores - row_max))


@triton.jit
def update_online_softmax(row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor):
    """Add axis 0 of `scores` to an online softmax.

    Return the new `row_max` and `row_sum`, the factor that rescales earlier accumulators, and exp(scores - row_max).
    """
    new_max = tl.maximum(row_max, tl.max(scores, 0))
    rescale, exps = compute_shifted_exp(row_max, new_max), compute_shifted_exp(scores, new_max)
    return new_max, row_sum * rescale + tl.sum(exps, 0), rescale, exps


@triton.jit
def merge_online_softmax(lane_maxes: tl.tensor, lane_sums: tl.tensor):
    """Merge per-lane online softmaxes. Return `row_max`, `row_sum` and each lane's rescaling factor."""
    row_max = tl.max(lane_maxes, 0)
    rescales = compute_shifted_exp(lane_maxes, row_max)
    return row_max, tl.sum(multiply_rounded(lane_sums, rescales), 0), rescales


@triton.jit
def compute_softmax_stats(scores: tl.tensor, n_scores: tl.tensor, BLOCK: tl.constexpr):
    """Return `row_max` and `row_sum` of one row of stored scores."""
    row_max, row_sum = tl.full([], MASKED_SCORE, scores.dtype.element_ty), tl.full([], 0, scores.dtype.element_ty)
    for offset in range(0, n_scores, BLOCK):
        positions = offset + tl.arange(0, BLOCK)
        row_max, row_sum, _, _ = update_online_softmax(
            row_max, row_sum, tl.load(scores + positions, positions < n_scores, MASKED_SCORE)
        )
    return row_max, row_sum


@triton.jit
def normalise_exps(exps: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """Return exps / row_sum. Zero stays zero, also in a fully masked row and when `row_sum` is NaN."""
    return tl.where(exps == 0, 0.0, exps / row_sum)


@triton.jit
def scale_weights(
    weights: tl.tensor, in_bounds: tl.tensor, center: tl.tensor, dropout_mask: tl.tensor,
    rows: tl.tensor, positions: tl.tensor, n_keys: tl.tensor, falloff: tl.tensor,
) -> tl.tensor:
    """Multiply `weights` by the Gaussian exp(-falloff · distance²), then by the dropout mask."""
    scaled = weights
    if center is not None:
        distance = (positions - tl.load(center + rows)).to(weights.dtype)
        gaussian = tl.exp(-tl.full([], falloff, weights.dtype) * distance * distance)
        scaled = tl.where(weights == 0, 0.0, weights * gaussian)
    if dropout_mask is not None:
        scaled = scaled * tl.load(dropout_mask + rows * n_keys + positions, in_bounds, 0.0).to(weights.dtype)
    return scaled


@triton.jit
def store_weights(
    softmax: tl.tensor, in_bounds: tl.tensor, probabilities: tl.tensor, weights: tl.tensor, center: tl.tensor,
    dropout_mask: tl.tensor, rows: tl.tensor, positions: tl.tensor, n_keys: tl.tensor, falloff: tl.tensor,
) -> tl.tensor:
    """Store `softmax` in `probabilities` and the final weights in `weights`, unless None. Return the latter."""
    final_weights = scale_weights(softmax, in_bounds, center, dropout_mask, rows, positions, n_keys, falloff)
    if probabilities is not None:
        tl.store(probabilities + rows * n_keys + positions, softmax, in_bounds)
    if weights is not None:
        tl.store(weights + rows * n_keys + positions, final_weights.to(weights.dtype.element_ty), in_bounds)
    return final_weights


@triton.jit
def compute_d_softmax(
    value_dots: tl.tensor, in_bounds: tl.tensor, probabilities: tl.tensor, d_weights: tl.tensor, center: tl.tensor,
    dropout_mask: tl.tensor, rows: tl.tensor, positions: tl.tensor, n_keys: tl.tensor, falloff: tl.tensor,
):
    """Return the softmax, the final weights and the softmax's gradient. `value_dots` is d_context · values."""
    softmax = tl.load(probabilities + rows * n_keys + positions, in_bounds, 0.0)
    d_final_weights = value_dots
    if d_weights is not None:
        d_final_weights += tl.load(d_weights + rows * n_keys + positions, in_bounds, 0.0).to(softmax.dtype)
    # an entropy loss gives a masked weight a gradient of -inf
    d_final_weights = tl.where(softmax == 0, 0.0, d_final_weights)
    final_weights = scale_weights(softmax, in_bounds, center, dropout_mask, rows, positions, n_keys, falloff)
    return softmax, final_weights, scale_weights(
        d_final_weights, in_bounds, center, dropout_mask, rows, positions, n_keys, falloff
    )


@triton.jit
def compute_d_center_terms(
    delta_terms: tl.tensor, center: tl.tensor, rows: tl.tensor, positions: tl.tensor, falloff: tl.tensor,
):
    """Return the summands of d_center. `delta_terms` is softmax · d_softmax."""
    distance = (positions - tl.load(center + rows)).to(delta_terms.dtype)
    return tl.where(delta_terms == 0, 0.0, delta_terms * distance * (2 * tl.full([], falloff, delta_terms.dtype)))


@triton.jit
def compute_d_scores(softmax: tl.tensor, d_softmax: tl.tensor, delta: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return the gradient of the unscaled scores.

    `delta` is the row's sum of softmax · d_softmax. Computing it as context · d_context would be inaccurate when the
    softmax is saturated.
    """
    return tl.where(softmax == 0, 0.0, softmax * (d_softmax - delta) * tl.full([], scale, softmax.dtype))
