"""Luong attention as Luong, Pham and Manning (2015) write it: the oracle for every backend.

Slow, unchecked and large (concat builds [B, T, S, Q + M]). It shares no arithmetic with the rest of the package.
"""

from collections.abc import Callable, Sequence
from typing import TypedDict, Unpack

import torch
from torch import Tensor
from torch.nn.functional import conv1d, dropout, linear, pad

from .core.options import Location, Results, Window


class Keywords(TypedDict, total=False):
    """Those of `attend`."""

    values: Tensor | None
    lengths: Tensor | Sequence[int] | None
    mask: Tensor | None
    key_padding_mask: Tensor | None
    scale: float
    need_weights: bool
    window: Window | None
    dropout_p: float
    dropout_factor: Tensor | None
    history: Tensor | None
    masks_history: bool
    step_mask: Tensor | None


def dot_attention(query: Tensor, memory: Tensor, **common: Unpack[Keywords]) -> Results:
    """score = q · m"""
    return attend(lambda q, m: q @ m.transpose(1, 2), query, memory, **common)


def general_attention(query: Tensor, memory: Tensor, weight: Tensor, **common: Unpack[Keywords]) -> Results:
    """score = q · (W m)"""
    return attend(lambda q, m: q @ linear(m, weight).transpose(1, 2), query, memory, **common)


def concat_attention(
    query: Tensor, memory: Tensor, weight: Tensor, v: Tensor, bias: Tensor | None = None, **common: Unpack[Keywords]
) -> Results:
    """score = v · tanh(W [q; m] + b)"""

    def score(q: Tensor, m: Tensor) -> Tensor:
        pairs = [q[:, :, None].expand(-1, -1, m.shape[1], -1), m[:, None].expand(-1, q.shape[1], -1, -1)]
        return torch.tanh(linear(torch.cat(pairs, -1), weight, bias)) @ v

    return attend(score, query, memory, **common)


def additive_attention(
    query: Tensor, keys: Tensor, v: Tensor, *, location: Location | None = None, **common: Unpack[Keywords]
) -> Results:
    """score = v · tanh(q + k), or with `location` and `history`, v · tanh(q + k + W conv(history))"""

    def score(q: Tensor, k: Tensor, history: Tensor | None = None) -> Tensor:
        summed = q[:, :, None] + k[:, None]
        if location is not None:
            assert history is not None
            summed = summed + location_term(history, location)
        return torch.tanh(summed) @ v

    return attend(score, query, keys, **common)


def location_term(history: Tensor, location: Location) -> Tensor:
    """W conv(history): [B, T, I, S] to [B, T, S, A]"""
    (batch, n_queries, _, n_keys), (channels, _, size) = history.shape, location.filters.shape
    # The extra zero, which is cut off again, lets the source be empty.
    rows = pad(history.flatten(0, 1).to(location.filters.dtype), (size // 2, size // 2 + 1))
    features = conv1d(rows, location.filters)[:, :, :n_keys].reshape(batch, n_queries, channels, n_keys)
    return linear(features.transpose(2, 3), location.weight)


def attentional_state(query: Tensor, context: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """tanh(Wc [c; h])"""
    return torch.tanh(linear(torch.cat([context, query], -1), weight, bias))


def added_state(
    query: Tensor, context: Tensor, weight: Tensor, bias: Tensor | None = None, query_weight: Tensor | None = None
) -> Tensor:
    """tanh(Wc c + h), or tanh(Wc c + Wh h)"""
    return torch.tanh(linear(context, weight, bias) + (query if query_weight is None else linear(query, query_weight)))


def lstm_cell(
    x: Tensor, h: Tensor, c: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `nn.LSTMCell`"""
    i, f, g, o = (linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh)).chunk(4, -1)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


def gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None, b_hh: Tensor | None) -> Tensor:
    """As `nn.GRUCell`"""
    (x_r, x_z, x_n), (h_r, h_z, h_n) = linear(x, w_ih, b_ih).chunk(3, -1), linear(h, w_hh, b_hh).chunk(3, -1)
    z = torch.sigmoid(x_z + h_z)
    return (1 - z) * torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n) + z * h


def decoder_loop(
    inputs: Tensor,
    cells: Sequence[tuple[Tensor, Tensor, Tensor | None, Tensor | None]],
    attention: Callable[[int, Tensor], Results],
    state: Callable[[Tensor, Tensor], Tensor] | None,
    style: str,
    hidden: Sequence[Tensor],
    cell: Sequence[Tensor | None],
    output: Tensor | None = None,
    factors: Sequence[Tensor] | None = None,
    context: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor | None]]:
    """Outputs [B, T, O], weights [B, T, S] and the last hidden and cell states, for `inputs` [B, T, E].

    `cells` holds each cell's (w_ih, w_hh, b_ih, b_hh); one whose `cell` is None is a GRU. `attention(t, query)` gives
    context and weights, and `state(query, context)` the output, which without it is [query; context]. `output` and
    `context` are what the first step is fed. `factors` replays a dropout: a [B, T, width] for what each cell but the
    top one passes up, and then one for the outputs.
    """
    h, c, outputs, alignment = list(hidden), list(cell), [], []
    for t in range(inputs.shape[1]):
        x = inputs[:, t]
        if style == "bahdanau":
            context, weights = attention(t, h[-1])
        fed = {"input-feeding": output, "context-feeding": context, "bahdanau": context, "luong": None}[style]
        if fed is not None:
            x = torch.cat([x, fed], 1)
        for layer, parameters in enumerate(cells):
            if (before := c[layer]) is None:
                h[layer] = gru_cell(x, h[layer], *parameters)
            else:
                h[layer], c[layer] = lstm_cell(x, h[layer], before, *parameters)
            if layer + 1 < len(cells):
                x = h[layer] if factors is None else (h[layer] * factors[layer][:, t]).to(x.dtype)
        if style != "bahdanau":
            context, weights = attention(t, h[-1])
        assert context is not None and weights is not None
        output = torch.cat([h[-1], context], 1) if state is None else state(h[-1], context)
        output = output if factors is None else (output * factors[-1][:, t]).to(x.dtype)
        outputs.append(output)
        alignment.append(weights)
    return torch.stack(outputs, 1), torch.stack(alignment, 1), h, c


def predicted_center(query: Tensor, lengths: Tensor, weight: Tensor, v: Tensor) -> Tensor:
    """p = length · sigmoid(vp · tanh(Wp h)); `lengths` broadcasts against the result."""
    return lengths * torch.sigmoid(torch.tanh(linear(query, weight)) @ v)


def attend(
    score: Callable[..., Tensor],
    query: Tensor,
    memory: Tensor,
    *,
    values: Tensor | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float = 1.0,
    need_weights: bool = True,
    window: Window | None = None,
    dropout_p: float = 0.0,
    dropout_factor: Tensor | None = None,
    history: Tensor | None = None,
    masks_history: bool = True,
    step_mask: Tensor | None = None,
) -> Results:
    """weights = softmax(score), context = weights · values. `dropout_factor` replays an earlier draw.

    A `history` is passed on to `score`, with zeros at the padding if `masks_history`.
    `step_mask`, [B, T, S], hides positions as `mask` does, but is not padding even when T is 1.
    """
    queries = query if query.dim() == 3 else query[:, None]
    positions = torch.arange(memory.shape[1], device=memory.device)

    # keep: [B, 1, S] while it describes the sentence, [B, T, S] once it depends on the query.
    keep = torch.ones(memory.shape[0], 1, memory.shape[1], dtype=torch.bool, device=memory.device)
    if lengths is not None:
        keep = keep & (positions < torch.as_tensor(lengths, device=memory.device)[:, None, None])
    if key_padding_mask is not None:
        keep = keep & (key_padding_mask[:, None] == 0)
    if mask is not None:
        mask = (mask if mask.dim() == 3 else mask[:, None]) != 0
        if mask.shape[1] == 1:
            keep = keep & mask
    memory = memory.masked_fill(~keep.transpose(1, 2), 0)
    values = memory if values is None else values.masked_fill(~keep.transpose(1, 2), 0)
    if history is not None:
        history = history if query.dim() == 3 else history[:, None]
        history = history.masked_fill(~keep[:, None], 0) if masks_history else history
    if mask is not None:
        keep = keep & mask
    if step_mask is not None:
        keep = keep & step_mask
    if window is not None:
        center = window.center.to(torch.promote_types(window.center.dtype, torch.float32))
        center = center[:, None, None] if center.dim() == 1 else center[:, :, None]
        keep = keep & ~((positions - center.detach().floor()).abs() > window.radius)

    scores = scale * (score(queries, memory) if history is None else score(queries, memory, history))
    if window is not None:
        scores = scores.masked_fill(center.isnan(), torch.nan)
    scores = scores.masked_fill(~keep, -torch.inf)
    weights = scores.masked_fill(~keep.any(-1, keepdim=True), 0).softmax(-1)
    if window is not None and window.sigma is not None:
        distance = positions - center.to(torch.promote_types(center.dtype, weights.dtype))
        weights = weights * torch.exp(-(distance**2) / (2 * window.sigma**2)).to(weights.dtype)
    if dropout_p:
        dropout_factor = dropout(torch.ones(weights.shape, dtype=torch.float32, device=weights.device), dropout_p)
    if dropout_factor is not None:
        weights = (weights * dropout_factor).to(weights.dtype)
    weights = weights.masked_fill(~keep, 0)
    context = weights @ values
    weights = weights.to(context.dtype)  # on CUDA, autocast runs the softmax in float32

    if query.dim() == 2:
        context, weights = context[:, 0], weights[:, 0]
    return context, weights if need_weights else None
