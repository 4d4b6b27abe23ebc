"""Global attention: the layer that owns the parameters of a score, and its bound step."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ..attention.binding import Companions, Score, Step
from ..attention.functional import document_keywords
from ..attention.memory_batch import MemoryBatch, swap_time
from ..attention.projection_cache import ProjectionCache
from ..attention.projections import Projections, ScoreParameters
from ..attention.single_call import LayerSizes, attend_once
from ..backends.interface import AttentionOutput
from ..core import arguments, runtime
from ..core.arguments import CallOptions, Integers, check_sizes
from ..core.options import Results, Window
from .bypass import Bypass

_PARAMETER_NAMES = {"dot": (), "general": ("weight",), "concat": ("weight", "v", "bias")}
SCORES = tuple(_PARAMETER_NAMES)


def initialize_parameter(parameter: Tensor | None, fan_in: int) -> None:
    """Initialize `parameter` as `nn.Linear` does."""
    if parameter is not None:
        nn.init.uniform_(parameter, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))


class LuongAttention(nn.Module):
    """Global attention with the "dot", "general" or "concat" score.

    With `batch_first=False` the memory, the values, a 3-D query and its context are time-first. Masks, windows
    and the weights are batch-first either way, as in `nn.MultiheadAttention`. `dropout_p` applies in training mode.
    """

    weight: Tensor
    v: Tensor
    bias: Tensor | None

    def __init__(
        self,
        score: str,
        query_size: int,
        memory_size: int | None = None,
        attention_size: int | None = None,
        batch_first: bool = True,
        *,
        bias: bool = False,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if score not in SCORES:
            raise ValueError(f"score must be one of {SCORES}, got {score!r}")
        if score != "concat" and (bias or attention_size is not None):
            raise ValueError(f"bias and attention_size belong to the concat score, got them with {score!r}")
        memory_size = query_size if memory_size is None else memory_size
        attention_size = query_size if attention_size is None else attention_size
        check_sizes(query_size=query_size, memory_size=memory_size, attention_size=attention_size)
        if score == "dot" and memory_size != query_size:
            raise ValueError(f"the dot score needs memory_size equal to query_size, {query_size}, got {memory_size}")
        arguments.check_probability("dropout_p", dropout_p)
        self.score, self.query_size, self.memory_size = score, query_size, memory_size
        self.batch_first, self.dropout_p = batch_first, dropout_p
        weights = {"general": (query_size, memory_size), "concat": (attention_size, query_size + memory_size)}
        shapes = {
            "weight": weights.get(score),
            "v": (attention_size,) if score == "concat" else None,
            "bias": (attention_size,) if bias else None,
        }
        for name, shape in shapes.items():
            parameter = None if shape is None else nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.register_parameter(name, parameter)
        # The dot score has no parameter to say where a layer built around this one should put its own.
        self._placement = torch.empty(0, device=device, dtype=dtype)
        LuongAttention.reset_parameters(self)

    def reset_parameters(self) -> None:
        if self.score != "dot":
            initialize_parameter(self.weight, self.weight.shape[1])
            initialize_parameter(self.bias, self.weight.shape[1])
            initialize_parameter(self.v, self.weight.shape[0])

    def extra_repr(self) -> str:
        return f"{self.score!r}, {self.query_size}, memory_size={self.memory_size}, batch_first={self.batch_first}"

    def get_prototype(self) -> Tensor:
        """Return a tensor with the layer's device and dtype."""
        return vars(self).get("_placement", torch.empty(0)) if self.weight is None else self.weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.score == "dot" and not self.get_prototype().is_meta:
            self._placement = fn(self.get_prototype())
        elif self.score == "dot":  # `to` cannot copy from the meta device, and `to_empty` should move the layer
            self._placement = fn(torch.empty_like(self.get_prototype(), device="cpu"))
        return super()._apply(fn, recurse)

    def _get_score_parameters(self) -> Sequence[Tensor | None]:
        return () if self.score == "dot" else runtime.get_parameters(self, _PARAMETER_NAMES[self.score])

    def _get_score(self) -> ScoreParameters:
        return ScoreParameters(self.score, *self._get_score_parameters())  # type: ignore[arg-type]

    def _projections(self, memory: Tensor) -> Projections:
        """Return the projections for binding a batch-first memory."""
        LayerSizes(self.query_size, self.memory_size).check_memory(memory)
        score = self._get_score()
        if score.weight is not None:
            arguments.check_operand("weight", score.weight, memory, score.weight.shape)
        return score.create_projections(memory, None)

    def _get_dropout_p(self) -> float:
        return self.dropout_p if self.training else 0.0

    def _attend(
        self, query: Tensor, memory: Tensor, call_options: CallOptions, keys: Tensor | None, history: Tensor | None
    ) -> Results:
        if not self.batch_first:
            query, memory, keys = swap_time(query), swap_time(memory), swap_time(keys)
            call_options = call_options._replace(values=swap_time(call_options.values))
        sizes = LayerSizes(self.query_size, self.memory_size)
        context, weights = attend_once(query, memory, self._get_score(), call_options, history, keys, sizes)
        return context if self.batch_first else swap_time(context), weights

    @document_keywords
    def forward(
        self,
        query: Tensor,
        memory: Tensor,
        values: Tensor | None = None,
        lengths: Integers | None = None,
        mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        scale: float = 1.0,
        need_weights: bool = True,
        window: Window | None = None,
        dropout_p: float | None = None,
        keys: Tensor | None = None,
    ) -> Results:
        """Context and weights for `query`, [B, Q] or [B, T, Q], and `memory`, [B, S, M].

        `keys` replaces the projected memory. `dropout_p` is by default the layer's own in training mode, and else 0.
        """
        dropout_p = self._get_dropout_p() if dropout_p is None else dropout_p
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        return self._attend(query, memory, call_options, keys, None)

    @document_keywords
    def bind(
        self,
        memory: Tensor,
        *,
        values: Tensor | None = None,
        lengths: Integers | None = None,
        mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        scale: float = 1.0,
        need_weights: bool = True,
        window: Window | None = None,
        dropout_p: float | None = None,
    ) -> "LayerStep":
        """Project `memory` once for a decoder loop, and return the step to call with each query."""
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        return self._bind(MemoryBatch(memory, call_options, self.batch_first))

    def _bind(self, memory_batch: MemoryBatch, companions: Companions | None = None) -> "LayerStep":
        return LayerStep(self, LuongAttention, memory_batch, companions=companions)


class LayerStep(Step):
    """A step that follows its layer. While the layer has hooks or another `forward`, it calls the layer."""

    def __init__(
        self,
        layer: LuongAttention,
        layer_class: type[nn.Module],
        memory_batch: MemoryBatch,
        carry: str = "",
        companions: Companions | None = None,
    ) -> None:
        """`layer_class` is the class whose `forward` the step replaces."""
        has_parameters = layer.score != "dot" or companions is not None
        super().__init__(
            memory_batch, Score(layer._get_score_parameters, layer._projections, has_parameters, companions), carry
        )
        self._layer, self._layer_class, self.bypasses_layer = layer, layer_class, Bypass(layer, layer_class)
        if self.bypasses_layer():
            self.get_cache()

    def _get_selection_source(self) -> ProjectionCache | None:
        return self.get_cache() if self.bypasses_layer() else None

    def _get_cache_with_keys(self) -> ProjectionCache:
        if not self.bypasses_layer():
            # Hooks such as pruning's recompute the weight at each call, so call the layer with zero queries.
            like = self.memory_batch.like
            self._layer(
                self.memory_batch.convert_layout(like.new_empty(like.shape[0], 0, self._layer.query_size)),
                self.memory_batch.memory,
            )
            if self.is_guarded():
                self.clear_cache()
        return super()._get_cache_with_keys()

    def _attend_as_layer(
        self, query: Tensor, keys: Tensor | None, mask: Tensor | None, window: Window | None, history: Tensor | None
    ) -> AttentionOutput:
        layer, memory_batch = self._layer, self.memory_batch
        if not (runtime.is_unmodified_module(layer, self._layer_class) or self.bypasses_layer()):
            self.bypasses_layer.log_call()
            keywords = {"keys": keys, "window": window, "history": history, "need_weights": bool(self._carry) or None}
            context, weights = memory_batch.call_layer(layer, query, mask, **keywords)
            return AttentionOutput(context, weights, None)
        if (dropout_p := memory_batch.call_options.dropout_p) is None:
            dropout_p = layer.dropout_p and layer._get_dropout_p()
        if memory_batch.batch_first:
            return self.attend(query, keys, mask, window, history, dropout_p)
        context, weights, _, carried = self.attend(swap_time(query), swap_time(keys), mask, window, history, dropout_p)
        return AttentionOutput(swap_time(context), weights, None, carried)

    def __call__(
        self,
        query: Tensor,
        *,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
        window: Window | None = None,
        history: Tensor | None = None,
    ) -> Results:
        """As `Step`, in the layer's layout."""
        output = self._attend_as_layer(query, keys, mask, window, history)
        return output.context, output.weights
