"""A step of a beam search in PyTorch operations. On the CPU it reads tensors to skip work."""

import torch
from torch import Tensor, inf

from ..search import Beams, BeamState, Hypotheses, SearchOptions, compute_length_factor

GROUP_SIZE = 128  # choices that share a maximum
MIN_GROUPS_PER_RESULT = 8


def is_free_to_read(tensor: Tensor) -> bool:
    """On any other device, reading a tensor makes the host wait."""
    return tensor.is_cpu


def has_no_token(logits: Tensor) -> Tensor:
    """Return [..., 1]: whether a row's log-softmax is NaN only because every token is forbidden."""
    return logits.amax(-1, keepdim=True) == -inf


def mask_forbidden_tokens(scores: Tensor, paths: Tensor | None, options: SearchOptions, length: int) -> None:
    """Add -inf to the tokens that `options` forbid. Adding keeps a NaN."""
    if length <= options.min_length:
        scores.select(2, options.end).sub_(inf)
    if paths is not None and 0 < options.ngram_size < length:
        ngrams = paths.unfold(2, options.ngram_size, 1)
        repeats = (ngrams[..., :-1] == ngrams[:, :, -1:, 1:]).all(3)
        scores.scatter_add_(2, ngrams[..., -1], torch.where(repeats, -inf, scores.new_zeros(())))


def _compute_top_k(sums: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, whose CPU kernel is not vectorised. `amax` is, and only the best groups can hold the best sums."""
    batch, size = sums.shape
    if not sums.is_cpu or size < count * GROUP_SIZE * MIN_GROUPS_PER_RESULT:
        return sums.topk(count)
    groups = sums.unfold(1, GROUP_SIZE, GROUP_SIZE).amax(2).topk(count, sorted=False).indices
    members = torch.arange(GROUP_SIZE, device=sums.device).add(groups.unsqueeze(2), alpha=GROUP_SIZE).flatten(1)
    if size % GROUP_SIZE:
        remainder = torch.arange(size - size % GROUP_SIZE, size, device=sums.device)
        members = torch.cat([members, remainder.expand(batch, -1)], 1)
    best, indices = sums.gather(1, members).topk(count)
    return best, members.gather(1, indices)


def _flatten_and_pad(sums: Tensor, min_count: int) -> Tensor:
    flat = sums.flatten(1)
    return (
        flat
        if flat.shape[1] >= min_count
        else torch.nn.functional.pad(flat, (0, min_count - flat.shape[1]), value=-inf)
    )


def _rank_exactly(sums: Tensor, scores: Tensor, last_sums: Tensor, options: SearchOptions) -> tuple[Tensor, Tensor]:
    """Return the best sums and their choices, also with ties and NaN. `topk` leaves the order of ties undefined."""
    is_dead = last_sums.unsqueeze(2) == -inf
    if options.normalises:
        is_dead |= has_no_token(scores)
    flat = _flatten_and_pad(sums.masked_fill_(is_dead, -inf), options.n_ranked)
    best, choices = _compute_top_k(flat, options.n_ranked)
    # Of those that tie for the last rank, take the lowest choices.
    negated = torch.arange(0, -flat.shape[1], -1, dtype=torch.int32, device=flat.device)
    tied = -_compute_top_k(torch.where(flat == best[:, -1:], negated, 1 - flat.shape[1]), options.n_ranked)[0]
    is_last = best == best[:, -1:]
    choices = torch.where(is_last, tied.gather(1, (is_last.cumsum(1) - 1).clamp_(min=0)), choices).sort().values
    ranked, order = flat.gather(1, choices).sort(descending=True, stable=True)
    # After NaN or +inf, a batch element fills its pool with +inf, which finishes it.
    is_invalid = ~(best[:, :1] < inf)
    return ranked.masked_fill_(is_invalid, inf), choices.gather(1, order).masked_fill_(is_invalid, options.end)


def _rank_choices(
    sums: Tensor, scores: Tensor, last_sums: Tensor, options: SearchOptions
) -> tuple[Tensor, Tensor, bool]:
    """Return at least `n_ranked` sums, their choices, and whether all of them are known to exceed -inf."""
    if not is_free_to_read(sums):
        return *_rank_exactly(sums, scores, last_sums, options), False
    ranked, choices = _compute_top_k(_flatten_and_pad(sums, options.n_ranked + 1), options.n_ranked + 1)
    higher = ranked[:, :-1]
    is_certain = higher > ranked[:, 1:]  # false for a tie, and for NaN, which `topk` puts first
    if is_certain.all():
        return higher, choices, True
    is_certain |= higher == -inf
    if not is_certain.all():
        rows = is_certain.all(1).logical_not_().nonzero()[:, 0]
        higher[rows], choices[rows, :-1] = _rank_exactly(sums[rows], scores[rows], last_sums[rows], options)
    return higher, choices, False


def _update_pool(beams: Beams, scores: Tensor, endings: Tensor) -> Beams:
    size = beams.pool_scores.shape[1]
    scores, order = torch.cat([beams.pool_scores, scores], 1).sort(descending=True, stable=True)
    endings = torch.cat([beams.pool_endings, endings], 1).gather(1, order[:, :size])
    return beams._replace(pool_scores=scores[:, :size], pool_endings=endings)


def _is_finished(sums: Tensor, beams: Beams, options: SearchOptions, length: int) -> Tensor:
    """Return [b, 1]: whether the best sum, even if it fell no further, would enter the pool at no length."""
    best = sums[:, :1]
    if options.length_penalty:
        best = torch.maximum(
            best * compute_length_factor(length + 1, options.length_penalty), best * beams.last_length_factors
        )
    return best <= beams.pool_scores[:, -1:]


def advance_beams[State: BeamState](
    beams: Beams, scores: Tensor, state: State, options: SearchOptions, length: int
) -> tuple[Beams, State]:
    """Return the hypotheses of `length` tokens, and their state, from `scores`, [b, hypotheses, vocabulary]."""
    beam, end, vocabulary, dtype = options.beam, options.end, scores.shape[2], beams.sums.dtype
    if options.normalises:
        all_sums = scores.log_softmax(2, dtype=dtype).add_(beams.sums.unsqueeze(2))
    else:
        all_sums = scores.to(dtype) + beams.sums.unsqueeze(2)
    mask_forbidden_tokens(all_sums, beams.paths, options, length)
    ranked, ranked_choices, is_full = _rank_choices(all_sums, scores, beams.sums, options)

    sums, choices = ranked[:, :beam], ranked_choices[:, :beam]
    tokens = choices % vocabulary
    are_all_live = beams.are_all_live and is_full
    if length >= options.first_cutoff or not is_free_to_read(tokens) or end in tokens:
        ends = ranked_choices[:, : options.n_ranked] % vocabulary == end
        if length >= options.first_cutoff:
            ends |= beams.max_lengths <= length
        ended = torch.where(
            ends[:, :beam],
            sums * compute_length_factor(length, options.length_penalty) if options.length_penalty else sums,
            -inf,
        )
        beams = _update_pool(beams, ended, choices + (length - 1) * beam * vocabulary)
        sums, order = ranked.masked_fill(ends, -inf).sort(descending=True, stable=True)
        sums, choices, are_all_live = sums[:, :beam], ranked_choices.gather(1, order[:, :beam]), False
    if not are_all_live:
        sums = sums.masked_fill(_is_finished(sums, beams, options, length), -inf)
        choices = choices.masked_fill(sums == -inf, end)
        tokens = choices % vocabulary

    paths = beams.paths
    if beam > 1:
        # Indexing copies whole rows in one operation, where `gather` reads an index for each element.
        parents = beams.rows, choices.div(vocabulary, rounding_mode="trunc")
        state, paths = state.map(lambda tensor: tensor[parents]), None if paths is None else paths[parents]
    if paths is not None:
        paths = torch.cat([paths, tokens.unsqueeze(2)], 2)
    return beams._replace(tokens=tokens, choices=choices, sums=sums, paths=paths, are_all_live=are_all_live), state


def _find_ancestors(links: Tensor, nodes: Tensor, count: int) -> Tensor:
    """Return [B, at least count, beam]: `nodes`, [B, beam], their parents in `links`, and so on, by pointer jumping."""
    chain = nodes
    for iteration in range((count - 1).bit_length()):
        links = links.gather(1, links) if iteration else links
        chain = torch.cat([chain, links.gather(1, chain)], 1)
    return chain.unflatten(1, (chain.shape[1] // nodes.shape[1], nodes.shape[1]))


def trace_hypotheses(
    choices: Tensor, pool_scores: Tensor, pool_endings: Tensor, vocabulary: int, end: int, need_nodes: bool
) -> Hypotheses:
    """Follow `choices`, [B, steps, beam], back from each ending.

    A node's code is its parent's node · vocabulary + its token, as an ending is. The nodes of length 0 lead to node 0.
    """
    beam = choices.shape[2]
    scores = pool_scores.masked_fill(pool_scores[:, :1] == inf, torch.nan)
    lengths = torch.where(scores > -inf, pool_endings // (beam * vocabulary) + 1, 0)
    max_length = max(int(lengths.max()), 1) if len(lengths) else 1
    positions = torch.arange(max_length, device=choices.device).unsqueeze(1)

    steps = torch.add(choices[:, :max_length], positions, alpha=beam * vocabulary)
    codes = torch.cat([torch.zeros_like(pool_endings), steps.flatten(1), pool_endings], 1)
    pool_nodes = torch.arange(codes.shape[1] - beam, codes.shape[1], device=codes.device).expand_as(pool_endings)
    chain = _find_ancestors(codes // vocabulary, pool_nodes, max_length)
    # [B, length, beam]: the distance from each position to its hypothesis's last token
    distances = (lengths - 1).unsqueeze(1) - positions
    is_padding = (distances < 0).mT
    codes = codes.gather(1, chain.gather(1, distances.clamp_(min=0)).mT.flatten(1)).view(is_padding.shape)
    parent_nodes = (codes // vocabulary).masked_fill_(is_padding, -1) if need_nodes else None
    return Hypotheses((codes % vocabulary).masked_fill_(is_padding, end), scores, parent_nodes)
