"""Calls that together launch every kernel in every shipped configuration. Their results are not looked at."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import luong_fused
from luong_fused.accuracy.rule import Keywords

Exercise = Callable[..., None]
BATCH = 8
# Queries (None for a bound step) and source length.
REGIMES = ((None, 50), (None, 400), (50, 20), (50, 50), (50, 100), (50, 400))
DECODER_BATCHES = 1, 8, 64, 512  # from the products' narrowest tiles to their largest
FILTERS = ((32, 2, 31), (10, 1, 201), (1, 1, 1))  # Tacotron 2's, a speech recogniser's, and coverage


def _options(rows: Sequence[int], n_keys: int, values: Tensor) -> Keywords:
    center = torch.zeros(rows, device=values.device, requires_grad=True)
    return {
        "values": values,
        "key_padding_mask": torch.zeros(BATCH, n_keys, dtype=torch.bool, device=values.device),
        "mask": torch.ones(BATCH, center[0].numel(), n_keys, dtype=torch.bool, device=values.device),
        "window": luong_fused.Window(center, 150, 5.0),
        "dropout_p": 0.1,
    }


def _train(results: Sequence[Tensor | None]) -> None:
    tensors = [result for result in results if result is not None]
    torch.autograd.backward(tensors, [torch.zeros_like(tensor) for tensor in tensors])


def _leaves(dtype: torch.dtype, device: str) -> Callable[..., Tensor]:
    return lambda *shape: torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)


def cores(
    dtype: torch.dtype,
    width: int,
    options: bool = False,
    device: str = "meta",
    regimes: Sequence[tuple[int | None, int]] = REGIMES,
) -> None:
    """Train both cores on a time-first memory. `options` adds separate values, masks, a window and dropout."""
    leaf = _leaves(dtype, device)
    for n_queries, n_keys in regimes:
        for v in (None, leaf(width)):
            rows = (BATCH,) if n_queries is None else (BATCH, n_queries)
            common = _options(rows, n_keys, leaf(BATCH, n_keys, width)) if options else Keywords()
            common["lengths"] = [n_keys] * BATCH
            step = luong_fused.bind(leaf(n_keys, BATCH, width).transpose(0, 1), v, **common)
            _train(step(leaf(*rows, width))[: 1 + options])


def location(
    dtype: torch.dtype,
    width: int,
    options: bool = False,
    device: str = "meta",
    filters: Sequence[tuple[int, int, int]] = FILTERS,
) -> None:
    """Train a step of each location layer."""
    leaf = _leaves(dtype, device)
    for channels, history_channels, size in filters:
        history = "both" if history_channels == 2 else "sum"
        layer = luong_fused.LocationAttention(width, None, None, channels, size, history, device=device, dtype=dtype)
        common = _options((BATCH,), 150, leaf(BATCH, 150, width)) if options else Keywords()
        common["lengths"] = [150] * BATCH
        step = layer.bind(leaf(BATCH, 150, width), **common)
        step.history = leaf(BATCH, history_channels, 150).to(torch.promote_types(dtype, torch.float32))
        _train([*step(leaf(BATCH, width))[: 1 + options], step.history])


def decoder(
    dtype: torch.dtype,
    width: int,
    options: bool = False,
    device: str = "meta",
    batches: Sequence[int] = DECODER_BATCHES,
) -> None:
    """Train an input-feeding decoder with an LSTM under a GRU.

    `options` adds dropout, concat's projection, and the gradient of a last state that follows input lengths.
    """
    leaf = _leaves(dtype, device)
    cells = [nn.LSTMCell(2 * width, width), nn.GRUCell(width, width)]
    attention = luong_fused.LuongAttention("concat" if options else "general", width)
    state = luong_fused.AttentionalState(width, width, width, bias=options)
    model = luong_fused.AttentionDecoder(nn.ModuleList(cells), attention, state, dropout=0.1 * options).to(
        device, dtype
    )
    for batch in batches:
        inputs, memory, input_lengths = leaf(batch, 2, width), leaf(batch, 8, width), [2] * batch if options else None
        outputs, weights, last = model(inputs, memory, lengths=[8] * batch, input_lengths=input_lengths)
        _train([outputs, weights, *last.hidden][: 4 if options else 1])


PARTS: tuple[Exercise, ...] = cores, location, decoder
