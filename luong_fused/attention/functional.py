"""The four attention functions."""

from collections.abc import Callable

from torch import Tensor

from ..core.arguments import CallOptions, Integers
from ..core.options import Location, Results, Window
from .projections import ScoreParameters
from .single_call import attend_once

_DOT = ScoreParameters("dot")
_KEYWORDS = """

    values: [B, S, V], what the context averages; by default the memory (or keys) itself.
    lengths: [B], each sentence's length, as an integer tensor or a list.
    mask: [B, S], [B, 1, S] or [B, T, S]; true where to attend.
    key_padding_mask: [B, S]; true at the padding.
    scale: multiplies the scores.
    need_weights: with False, the weights are returned as None.
    window: a `Window`, for local attention.
    dropout_p: the probability of dropping each weight.
    """


def document_keywords[Function: Callable[..., object]](function: Function) -> Function:
    """Add the shared keywords to the docstring."""
    function.__doc__ = (function.__doc__ or "").rstrip() + _KEYWORDS
    return function


@document_keywords
def dot_attention(
    query: Tensor,
    memory: Tensor,
    *,
    values: Tensor | None = None,
    lengths: Integers | None = None,
    mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float = 1.0,
    need_weights: bool = True,
    window: Window | None = None,
    dropout_p: float = 0.0,
) -> Results:
    """Context and weights for the score q · m. `query` is [B, M] or [B, T, M]; `memory` is [B, S, M]."""
    call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
    return attend_once(query, memory, _DOT, call_options)


@document_keywords
def general_attention(
    query: Tensor,
    memory: Tensor,
    weight: Tensor,
    *,
    values: Tensor | None = None,
    lengths: Integers | None = None,
    mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float = 1.0,
    need_weights: bool = True,
    window: Window | None = None,
    dropout_p: float = 0.0,
) -> Results:
    """Context and weights for the score q · (W m). `weight` is [Q, M]."""
    call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
    return attend_once(query, memory, ScoreParameters("general", weight), call_options)


@document_keywords
def concat_attention(
    query: Tensor,
    memory: Tensor,
    weight: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    *,
    values: Tensor | None = None,
    lengths: Integers | None = None,
    mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float = 1.0,
    need_weights: bool = True,
    window: Window | None = None,
    dropout_p: float = 0.0,
) -> Results:
    """Context and weights for the score v · tanh(W [q; m] + b). `weight` is [A, Q + M]; `v` and `bias` are [A]."""
    call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
    return attend_once(query, memory, ScoreParameters("concat", weight, v, bias), call_options)


@document_keywords
def additive_attention(
    query: Tensor,
    keys: Tensor,
    v: Tensor,
    *,
    location: Location | None = None,
    history: Tensor | None = None,
    values: Tensor | None = None,
    lengths: Integers | None = None,
    mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float = 1.0,
    need_weights: bool = True,
    window: Window | None = None,
    dropout_p: float = 0.0,
) -> Results:
    """Context and weights for the score v · tanh(q + k), on a query and keys that are already projected.

    With a `location`, its term of `history`, [B, I, S] or [B, T, I, S], is added inside the tanh.
    """
    call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
    return attend_once(query, keys, ScoreParameters("additive", v=v, location=location), call_options, history)
