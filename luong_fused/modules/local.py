"""Luong's local attention: a layer that chooses the window for another."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..attention.functional import document_keywords
from ..attention.memory_batch import MemoryBatch, swap_time
from ..core import arguments
from ..core.arguments import CallOptions, Indices, Integers, check_sizes
from ..core.options import Results, Window, compute_source_ends, compute_valid_mask, get_accumulator_dtype
from .bypass import Bypass
from .location import LocationAttention
from .luong import LayerStep, LuongAttention, initialize_parameter


class _Extents(NamedTuple):
    """The range of valid positions of each source, as [B] tensors."""

    starts: Tensor | None  # None: at 0
    lengths: Tensor


class LocalAttention(nn.Module):
    """Luong's local attention around a `LuongAttention`: a window of `radius` positions each side of a centre.

    "monotonic" (local-m) centres it on the target position. "predictive" (local-p) learns the centre,
    length · sigmoid(vp · tanh(Wp query)), and multiplies the weights by a Gaussian with sigma = radius / 2.
    """

    def __init__(self, attention: LuongAttention, alignment: str = "predictive", radius: int = 10) -> None:
        super().__init__()
        if not isinstance(attention, LuongAttention) or isinstance(attention, LocationAttention):
            raise TypeError(f"attention must be a LuongAttention, got {type(attention).__name__}")
        if alignment not in ("monotonic", "predictive"):
            raise ValueError(f"alignment must be 'monotonic' or 'predictive', got {alignment!r}")
        arguments.check_window_size(radius, None)
        self.attention, self.alignment, self.radius = attention, alignment, radius
        if alignment == "predictive":
            check_sizes(radius=radius)
            like = attention.get_prototype()
            self.position_weight = nn.Parameter(like.new_empty(attention.query_size, attention.query_size))
            self.position_v = nn.Parameter(like.new_empty(attention.query_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reset the position predictor. The wrapped attention has its own `reset_parameters`."""
        for parameter in self.parameters(recurse=False):
            initialize_parameter(parameter, self.attention.query_size)

    def extra_repr(self) -> str:
        return f"{self.alignment!r}, radius={self.radius}"

    def window(self, query: Tensor, lengths: Tensor, position: int | Tensor | None = None) -> Window:
        """Return the window for `query`, in sources of `lengths` [B]. `position` is as in `forward`."""
        return self._compute_window(query, lengths, position, self._get_predictor_parameters())

    def _has_default_window(self) -> bool:
        return type(self).window is LocalAttention.window and "window" not in self.__dict__

    def _get_predictor_parameters(self) -> Sequence[Tensor]:
        return (self.position_weight, self.position_v) if self.alignment == "predictive" else ()

    def _compute_window(
        self, query: Tensor, lengths: Tensor, position: int | Tensor | None, predictor: Sequence[Tensor]
    ) -> Window:
        query = query if self.attention.batch_first else swap_time(query)
        lengths = lengths if query.dim() == 2 else lengths[:, None]
        if predictor:
            weight, v = predictor
            logit = torch.tanh(linear(query, weight)) @ v
            # In 16 bits a centre beyond 256 would lose whole positions.
            return Window(
                lengths * torch.sigmoid(logit.to(get_accumulator_dtype(logit.dtype))), self.radius, self.radius / 2
            )
        if position is None:
            raise ValueError("monotonic attention needs position=, the number of this decoder step, got None")
        if isinstance(position, Tensor):
            rows = query.shape[:-1]
            if not any(arguments.has_shape(position, shape) for shape in ((), rows[:1], rows, (1, *rows[1:]))):
                raise ValueError(f"position must have shape [{rows[0]}] or {list(rows)}, got {list(position.shape)}")
            position = position[:, None] if position.dim() == 1 and query.dim() == 3 else position
            return Window(torch.minimum(position, lengths - 1).expand(rows), self.radius)
        return Window((lengths - 1).clamp_(max=position).view(-1), self.radius)

    def _compute_source_window(
        self, query: Tensor, extents: _Extents, position: int | Tensor | None, predictor: Sequence[Tensor] = ()
    ) -> Window:
        """`predictor` is a binding's copy of the layer's own."""
        batch_first_query = query if self.attention.batch_first else swap_time(query)
        arguments.check_query_shape(batch_first_query, extents.lengths.shape[0], self.attention.query_size)
        arguments.check_device("query", query, extents.lengths)
        if predictor and self._has_default_window():
            window = self._compute_window(query, extents.lengths, position, predictor)
        else:
            window = self.window(query, extents.lengths, position)
        if extents.starts is None:
            return window
        starts = extents.starts if window.center.dim() == 1 else extents.starts[:, None]
        return window._replace(center=window.center + starts)

    def _compute_extents(self, memory: Tensor, call_options: CallOptions) -> _Extents:
        """The padding may be given in any way, and may come before a sentence as well as after it."""
        memory = memory if self.attention.batch_first else swap_time(memory)
        arguments.check_memory("memory", memory)
        if call_options.window is not None:
            raise ValueError("LocalAttention chooses its own window; pass window= to LuongAttention instead")
        options = arguments.create_attention_options(memory, call_options._replace(values=None))
        present, ends = compute_valid_mask(options, memory.shape[1]), compute_source_ends(options, memory)
        if options.present is None or present is None:
            return _Extents(None, ends)
        starts = torch.minimum((present.cumsum(1) == 0).sum(1), ends)
        return _Extents(starts, ends - starts)

    @document_keywords
    def forward(
        self,
        query: Tensor,
        memory: Tensor,
        position: int | Tensor | None = None,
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
        """Context and weights, as from the wrapped layer. `window` must be None.

        Only monotonic attention uses `position`, the target position: one number for all queries, or a tensor,
        [B] or [B, T]. A 3-D query without it is a whole target, at positions 0 to T - 1.
        """
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        if position is None and isinstance(query, Tensor) and query.dim() == 3:
            position = torch.arange(query.shape[1 if self.attention.batch_first else 0], device=query.device)[None]
        window = self._compute_source_window(query, self._compute_extents(memory, call_options), position)
        return self.attention(query, memory, **call_options._replace(window=window)._asdict(), keys=keys)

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
    ) -> "LocalStep":
        """As `LuongAttention.bind`. The step takes `position=`."""
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        return self._bind(MemoryBatch(memory, call_options, self.attention.batch_first))

    def _compute_batch_extents(self, memory_batch: MemoryBatch) -> _Extents:
        padding = CallOptions(
            lengths=memory_batch.options.lengths,
            mask=memory_batch.options.present,
            window=memory_batch.call_options.window,
        )
        return self._compute_extents(memory_batch.convert_layout(memory_batch.like), padding)

    def _bind(self, memory_batch: MemoryBatch) -> "LocalStep":
        extents = self._compute_batch_extents(memory_batch)
        return LocalStep(self, extents, self.attention._bind(memory_batch, self._get_predictor_parameters))


class LocalStep:
    """The result of `LocalAttention.bind`."""

    def __init__(self, layer: LocalAttention, extents: _Extents, step: LayerStep) -> None:
        self._layer, self._extents, self._step = layer, extents, step
        self._last_positions = extents.lengths - 1
        self._bypasses_layer = Bypass(layer, LocalAttention)

    @property
    def keys(self) -> Tensor:
        if self._step.is_guarded() and not self._bypasses_layer():
            self._step.clear_cache()
        return self._step.keys

    def __call__(
        self,
        query: Tensor,
        position: int | Tensor | None = None,
        *,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Results:
        """Context and weights. `keys` and `mask` are as for `Step`."""
        layer, step = self._layer, self._step
        if not self._bypasses_layer():
            self._bypasses_layer.log_call()
            return step.memory_batch.call_layer(layer, query, mask, position=position, keys=keys)
        if type(position) is int and layer.alignment == "monotonic" and layer._has_default_window():
            starts, center = self._extents.starts, self._last_positions.clamp(max=position)
            return step(
                query, keys=keys, mask=mask, window=Window(center if starts is None else center + starts, layer.radius)
            )
        may_be_copied = layer.alignment == "predictive" and step.is_guarded() and step.bypasses_layer()
        predictor = step.get_companions(keys is not None) if may_be_copied else ()
        return step(
            query, keys=keys, mask=mask, window=layer._compute_source_window(query, self._extents, position, predictor)
        )

    def select(self, indices: Indices) -> "LocalStep":
        """Return a binding for the batch elements at `indices`."""
        starts, lengths = self._extents
        indices = arguments.get_batch_indices(indices, lengths)
        with torch.inference_mode(False):  # the new binding may be used with gradients later
            selection = _Extents(None if starts is None else starts[indices], lengths[indices])
        return LocalStep(self._layer, selection, self._step.select(indices))
