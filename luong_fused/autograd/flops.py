"""What `torch.utils.flop_counter.FlopCounterMode` counts for the registered ops: two for each multiply-add."""

import logging
from collections.abc import Callable

from ..backends.interface import NeedsInputGrad, Operands

# Importing it warns that Triton is missing, where that is so, and our callers did not ask for it.
_logger = logging.getLogger("torch.utils.flop_counter")
_was_disabled, _logger.disabled = _logger.disabled, True
from torch.utils.flop_counter import register_flop_formula  # noqa: E402

_logger.disabled = _was_disabled


def counts(op: object) -> Callable[[Callable[..., int]], object]:
    """Return a decorator that registers a function of the op's own arguments as its FLOP formula."""
    return lambda count: register_flop_formula(op, get_raw=True)(lambda *arguments, out_val: count(*arguments))


def count_attention_flops(operands: Operands, row_count: int, needs: NeedsInputGrad | None = None) -> int:
    """Count the forward pass over `row_count` queries or, with `needs`, the backward pass, as PyTorch would."""
    _, keys, values, v, _, _, filters, location_weight = operands
    score, context = keys.shape[2], (keys if values is None else values).shape[2]
    convolution, term = (0 if weight is None else weight.numel() for weight in (filters, location_weight))
    if needs is not None:
        score *= needs.query + needs.keys if v is None else 1 + needs.v
        context *= 1 + (needs.keys if values is None else needs.values)
        convolution, term = convolution * (needs.history + needs.filters), term * (1 + needs.location_weight)
    return 2 * row_count * keys.shape[1] * (score + context + convolution + term)
