"""The options of an attention call: masks, the local window, the location term, dropout and the scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from .named_tuples import allow_graph_breaks

Results = tuple[Tensor, Tensor | None]  # the context, and the weights if they are needed
HISTORIES = {"last": 1, "sum": 1, "both": 2}  # the histories that a loop can carry, and their channels


@allow_graph_breaks
class Window(NamedTuple):
    """Local attention: the softmax covers the positions within `radius` of floor(`center`).

    `center` is [B] or [B, T]. With `sigma`, the weights are then multiplied by
    exp(-(position - center)² / 2 sigma²), without renormalising, and `center` gets a gradient.
    """

    center: Tensor
    radius: int
    sigma: float | None = None


class Location(NamedTuple):
    """Location-sensitive attention: weight @ conv1d(history, filters) is added to the keys of the additive score.

    `filters` is [C, I, K] with K odd, for a history of I channels. `weight` is [A, C].
    """

    filters: Tensor
    weight: Tensor


@allow_graph_breaks
class AttentionOptions(NamedTuple):
    """The checked options of one call that have no gradient. Tensors are contiguous and on the query's device."""

    lengths: Tensor | None = None  # [B], integers, not yet clamped
    present: Tensor | None = None  # [B, S], False at padding
    mask: Tensor | None = None  # [B, T, S], False where one query may not attend
    dropout: Tensor | None = None  # [B, T, S], 0 or 1 / (1 - p)
    key_cache: Tensor | None = None  # the backend's own, from `prepare`; may be as large as the keys
    radius: int = 0
    sigma: float = 0.0  # 0: no Gaussian
    scale: float = 1.0
    masks_history: bool = True  # the history counts as zero at the padding
    carry: str = ""  # one of HISTORIES, if the call also returns the next step's history
    padding_cache: object = None  # the backend's own, from `prepare`; small


def compute_valid_mask(options: AttentionOptions, source_length: int) -> Tensor | None:
    """Return a [B, S] mask that is False at padding of either kind, or None if there is no padding."""
    if options.lengths is None:
        return options.present
    inside = torch.arange(source_length, device=options.lengths.device) < options.lengths.unsqueeze(1)
    return inside if options.present is None else inside & options.present


def compute_source_ends(options: AttentionOptions, memory: Tensor) -> Tensor:
    """Return [B]: the index after each source's last valid position, however its padding is given."""
    batch_size, source_length, _ = memory.shape
    present = compute_valid_mask(options, source_length)
    if present is None or not source_length:
        return torch.full((batch_size,), source_length, device=memory.device)
    return (present * torch.arange(1, source_length + 1, device=memory.device)).amax(1)


def compute_next_history(history: Tensor, weights: Tensor, carry: str) -> Tensor:
    """Return [..., I, S]: the last weights, their running sum, or both."""
    last = weights.to(get_accumulator_dtype(weights.dtype))
    if carry == "last":
        return last.unsqueeze(-2).clone()
    summed = history[..., -1, :] + last
    return torch.stack([last, summed] if carry == "both" else [summed], -2)


def reorder_hypotheses(hypotheses: Tensor, parents: Tensor) -> Tensor:
    """Gather `hypotheses`, [B, beam, ...], along the beam at `parents`, [B, new beam]."""
    if parents.dim() != 2 or parents.shape[0] != hypotheses.shape[0]:
        raise ValueError(f"parents must have shape [{hypotheses.shape[0]}, beam], got {list(parents.shape)}")
    trailing = hypotheses.shape[2:]
    return hypotheses.gather(1, parents.view(*parents.shape, *[1] * len(trailing)).expand(-1, -1, *trailing))


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that sums and the softmax run in."""
    return dtype if dtype is torch.float64 else torch.float32
