"""The additive score in cache-sized tiles of PyTorch operations: nothing of size B · T · S · A exists.

On the CPU, tanh(q + k) = 1 - 2 e^-2q / (e^-2q + e^2k): the exponentials cost (T + S) · A, not T · S · A.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...core.options import AttentionOptions, compute_valid_mask
from ..interface import Gradients, NeedsInputGrad, Operands
from .location import LocationTerm
from .positions import get_finite_memory
from .tiles import Tile, iterate_tiles

EXPONENT_LIMIT = 17.0  # e^2x loses 2|x| roundings
SMALL_ARGUMENTS = 1 / 16  # below it, a tanh made by subtraction has too few correct digits for d_v
HARMLESS_ROUNDINGS = 16  # of a score
MIN_QUERIES_TO_SEPARATE = 4
MIN_ELEMENTS_TO_TILE = 1 << 15  # of B · T · S · A. Below it, the number of operations decides the time.

_ONE, _MINUS_ONE = (torch.tensor(number, dtype=torch.float32, device="cpu") for number in (1, -1))


def _compute_magnitude(tensor: Tensor) -> float:
    if not tensor.numel():
        return 0.0
    low, high = tensor.aminmax()
    return max(-low.item(), high.item())  # NaN fails every comparison with a limit


def _compute_exp(tensor: Tensor, coefficient: float) -> Tensor:
    return (tensor * (coefficient * 1.4426950408889634)).exp2_()  # PyTorch's exp2 is the faster on the CPU


def compute_key_exponentials(keys: Tensor) -> Tensor | None:
    """e^k, or None where the tanh cannot be made from separate exponentials."""
    return _compute_exp(keys, 1) if keys.is_cpu and _compute_magnitude(keys) <= EXPONENT_LIMIT else None


def _iterate_tanh_tiles(
    query: Tensor,
    keys: Tensor,
    options: AttentionOptions,
    term: LocationTerm | None,
    by_subtraction: bool,
    by_position: bool = False,
) -> Iterator[Tile]:
    """As `iterate_tiles`, with each buffer holding its tanh(q + k + term). The caller may overwrite it.

    `by_subtraction` is the CPU's faster way, and is off by roundings of 1 however small the tanh.
    """
    separated = by_subtraction and term is None and _compute_magnitude(query) <= EXPONENT_LIMIT
    if separated and options.key_cache is None:
        separated = query.shape[1] >= MIN_QUERIES_TO_SEPARATE and _compute_magnitude(keys) <= EXPONENT_LIMIT
    cached = options.key_cache if separated else None
    for tile in iterate_tiles(query, keys, options, by_position, 0 if term is None else term.width):
        # Exponentials are taken a tile at a time, so that they are still in the cache when they are used.
        if tile.queries.start == tile.positions.start == 0:
            query_term = (query if tile.whole else query[tile.batch_indices]).unsqueeze(2)
            query_term = _compute_exp(query_term, -2) if separated else 2 * query_term if by_subtraction else query_term
        if tile.queries.start == 0:
            k = tile.select_memory(keys if cached is None else cached).unsqueeze(1)
            k = _compute_exp(k, 2) if separated and cached is None else k
        out = tile.buffer
        q = query_term if out.shape[1] == query_term.shape[1] else query_term[:, tile.queries]
        if separated:
            denominator = torch.add(q, k, out=out) if cached is None else torch.addcmul(q, k, k, out=out)
            torch.addcdiv(_ONE, q, denominator, value=-2, out=out)
        else:
            multiple = 2 if by_subtraction else 1
            torch.add(q, k, alpha=multiple, out=out)
            if term is not None:
                term.add_to(tile, multiple)
            if by_subtraction:  # PyTorch's CPU sigmoid is several times faster than its tanh
                torch.add(_MINUS_ONE, out.sigmoid_(), alpha=2, out=out)
            else:
                out.tanh_()
        yield tile


def _sum_rows(weights: Tensor, tile: Tensor) -> Tensor:
    """[b, i, j] and a dense [b, i, j, A] to [b, i, A]. A batched product leaves each thread the rows that it wrote."""
    b, i, j, width = tile.shape
    return torch.bmm(weights.contiguous().view(b * i, 1, j), tile.view(b * i, j, width)).view(b, i, width)


def compute_scores(operands: Operands, options: AttentionOptions) -> Tensor:
    """[B, T, S]; anything at the padding."""
    query, keys, v = operands.query, operands.keys, operands.v
    assert v is not None
    if operands.history is None and query.shape[1] * keys.numel() < MIN_ELEMENTS_TO_TILE:
        return (query.unsqueeze(2) + keys.unsqueeze(1)).tanh_() @ v
    term = None if operands.history is None else LocationTerm(operands, options)
    result = _compute_tiled_scores(query, keys, v, options, term, query.is_cpu)
    # By subtraction a score is off by about ‖v‖ roundings. That matters if ‖v‖ is large while the scores are not.
    excess = abs(options.scale) * torch.linalg.vector_norm(v).item() - HARMLESS_ROUNDINGS if query.is_cpu else 0.0
    if excess <= 0:
        return result
    present = compute_valid_mask(options, keys.shape[1])
    largest = _compute_magnitude(result if present is None else result.where(present.unsqueeze(1), 0))
    return (
        _compute_tiled_scores(query, keys, v, options, term, False)
        if excess > 2 * abs(options.scale) * largest
        else result
    )


def _compute_tiled_scores(
    query: Tensor, keys: Tensor, v: Tensor, options: AttentionOptions, term: LocationTerm | None, by_subtraction: bool
) -> Tensor:
    result, v = query.new_zeros(*query.shape[:2], keys.shape[1]), v.contiguous()
    for tile in _iterate_tanh_tiles(query, keys, options, term, by_subtraction):
        b, t, s, width = tile.buffer.shape
        columns = tile.buffer.as_strided((b * t, width, s), (s * width, 1, width))
        tile.select_scores(result).copy_(torch.bmm(v.expand(b * t, 1, width), columns).view(b, t, s))
    return result


def _measure_leading_argument(d_scores: Tensor, query: Tensor, keys: Tensor) -> float:
    """The size of q + k where d_scores is largest. q and k themselves may be large and cancel."""
    if not d_scores.numel():
        return 0.0
    row, position = divmod(int(d_scores.abs().argmax()), keys.shape[1])
    batch_index, index = divmod(row, query.shape[1])
    return _compute_magnitude(query[batch_index, index] + keys[batch_index, position])


def compute_gradients(
    d_scores: Tensor, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad
) -> Gradients:
    """All that `needs` asks for and the score reaches, in one pass over the tiles."""
    query, keys, v = operands.query, operands.keys, operands.v
    assert v is not None
    d_query = query.new_zeros(query.shape) if needs.query else None
    d_keys = keys.new_zeros(keys.shape) if needs.keys else None
    d_v = torch.zeros_like(v) if needs.v else None
    term = None if operands.history is None else LocationTerm(operands, options, needs)
    by_position = not (needs.query or needs.history) and query.shape[1] > 1
    one = v.new_ones(())
    by_subtraction = query.is_cpu and (
        not needs.v or _measure_leading_argument(d_scores, query, keys) >= SMALL_ARGUMENTS
    )
    for tile in _iterate_tanh_tiles(
        query, get_finite_memory(keys, options), options, term, by_subtraction, by_position
    ):
        d_tile, tanh = (
            tile.permute_to_storage_order(tile.select_scores(d_scores)).contiguous(),
            tile.permute_to_storage_order(tile.buffer),
        )
        if d_v is not None:
            d_v += _sum_rows(d_tile, tanh).sum((0, 1))
        slope = torch.addcmul(one, tanh, tanh, value=-1, out=tanh)
        if term is not None:
            term.add_gradients(tile, d_tile, slope)
        if d_query is not None:
            tile.select_queries(d_query).add_(_sum_rows(d_tile, slope))
        if d_keys is None:
            continue
        part = tile.select_memory(d_keys)
        if by_position:
            part += _sum_rows(d_tile, slope)
        elif slope.shape[1] == 1:
            part.addcmul_(d_tile.mT, slope[:, 0])
        elif len(slope) == 1:
            part[0, :, None].baddbmm_(d_tile.permute(2, 0, 1).contiguous(), slope[0].transpose(0, 1))
        else:
            part += slope.mul_(d_tile.unsqueeze(3)).sum(1)
    result = Gradients(None if d_query is None else d_query.mul_(v), None if d_keys is None else d_keys.mul_(v), v=d_v)
    if term is None or operands.filters is None:
        return result
    return result._replace(
        history=term.compute_history_gradient(),
        filters=None if term.d_filters is None else term.d_filters.view(operands.filters.shape),
        location_weight=None if term.d_weight is None else term.d_weight.mul_(v.unsqueeze(1)),
    )


def compute_query_gradients(
    d_scores: Tensor, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad
) -> tuple[Tensor | None, Tensor | None]:
    """d_query and d_history. For d_query alone, 1 - tanh² = 4 e^-2q / (e^k + e^-2q / e^k)² takes one pass fewer."""
    query, keys, v = operands.query, operands.keys, operands.v
    if (
        v is None
        or options.key_cache is None
        or operands.history is not None
        or not _compute_magnitude(query) <= EXPONENT_LIMIT
    ):
        result = compute_gradients(
            d_scores, operands, options, NeedsInputGrad(query=needs.query, history=needs.history)
        )
        return result.query, result.history
    total, query_exponentials = query.new_zeros(query.shape), _compute_exp(query, -2)
    for tile in iterate_tiles(query, keys, options):
        q, k = tile.select_queries(query_exponentials).unsqueeze(2), tile.select_memory(options.key_cache).unsqueeze(1)
        torch.addcdiv(k, q, k, out=tile.buffer).pow_(-2)
        tile.select_queries(total).add_(_sum_rows(tile.select_scores(d_scores), tile.buffer))
    return total.mul_(query_exponentials).mul_(4 * v), None
