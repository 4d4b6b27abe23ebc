"""The whole decoder as a module: recurrent cells, attention and the attentional state."""

from collections.abc import Iterator, Sequence
from typing import cast

from torch import Tensor, nn

from ..attention.memory_batch import MemoryBatch
from ..attention.projections import Projections
from ..core import arguments, runtime
from ..core.options import HISTORIES, Window
from ..decoding.config import STYLES, DecoderConfig, DecoderSizes, Dropouts, get_style
from ..decoding.inputs import Modules, Tensors
from . import cells as recurrent
from .bypass import Bypass
from .decoder_binding import AttentionStep
from .decoder_calls import DecoderCalls
from .local import LocalAttention, LocalStep
from .location import LocationAttention, LocationStep
from .luong import LayerStep, LuongAttention
from .state import AttentionalState


class AttentionDecoder(DecoderCalls, nn.Module):
    """An RNN decoder with attention, whose whole loop is one operation. With q the top cell's hidden state, a step is

    "input-feeding": cells([input; last output]); context = attention(q)
    "context-feeding": cells([input; last context]); context = attention(q)
    "luong": cells(input); context = attention(q)
    "bahdanau": context = attention(last q); cells([input; context])

    and then output = dropout(attentional_state(q, context)), or without an attentional state, dropout([q; context]).
    `dropout` also falls between the cells, unless they are an `nn.LSTM` or `nn.GRU`, which has its own.
    The layout follows the attention's `batch_first`.
    """

    def __init__(
        self,
        cells: recurrent.GivenCells,
        attention: LuongAttention | LocalAttention,
        attentional_state: AttentionalState | None = None,
        style: str = "input-feeding",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        checked = recurrent.check_cells(cells)
        self.cells = nn.ModuleList(checked) if isinstance(checked, tuple) else checked
        if not isinstance(attention, (LuongAttention, LocalAttention)):
            expected = "a LuongAttention, LocalAttention or LocationAttention"
            raise TypeError(f"attention must be {expected}, got {type(attention).__name__}")
        if not isinstance(attentional_state, AttentionalState | None):
            actual = type(attentional_state).__name__
            raise TypeError(f"attentional_state must be an AttentionalState or None, got {actual}")
        arguments.check_probability("dropout", dropout)
        self.attention, self.attentional_state, self.style, self.dropout = attention, attentional_state, style, dropout
        self._check_parts()
        if attentional_state is not None:  # or the context's width is not known before the first call
            self.input_size()

    def extra_repr(self) -> str:
        return f"style={self.style!r}, dropout={self.dropout}"

    @property
    def batch_first(self) -> bool:
        return self._get_scorer().batch_first

    def _check_parts(self) -> None:
        cells, projection = self._get_cells(), self.attentional_state
        if get_style(self.style).feedback == "output" and projection is None:
            raise ValueError(
                f"style {self.style!r} feeds back the attentional state, so attentional_state must be given, got None; "
                "style 'context-feeding' needs none"
            )
        recurrent.check_stacking(cells)
        top = recurrent.get_cell_sizes(cells)[-1].hidden_size
        query_sizes = {"the attention's query_size": self._get_scorer().query_size}
        query_sizes |= {} if projection is None else {"attentional_state.query_size": projection.query_size}
        for name, size in query_sizes.items():
            if size != top:
                raise ValueError(f"{name} must equal the top cell's hidden_size, {top}, got {size}")

    def input_size(self, context_size: int | None = None) -> int:
        """The width of the inputs. Raises if the parts do not fit together.

        Without an attentional state, it may depend on `context_size`, which is by default the memory's width.
        """
        return self._get_sizes(self._get_scorer().memory_size if context_size is None else context_size).input

    def _get_sizes(self, context_size: int) -> DecoderSizes:
        self._check_parts()
        projection, channels = self.attentional_state, HISTORIES.get(self._get_history(), 0)
        if projection is None:
            return recurrent.create_sizes(self._get_cells(), self.style, None, context_size, channels)
        return recurrent.create_sizes(
            self._get_cells(), self.style, projection.output.out_features, projection.context_size, channels
        )

    def _get_attention_owner(self) -> LuongAttention | LocalAttention:
        return runtime.get_children(self)["attention"]  # type: ignore[return-value]

    def _get_scorer(self) -> LuongAttention:
        attention = runtime.get_children(self)["attention"]
        return attention.attention if isinstance(attention, LocalAttention) else attention  # type: ignore[return-value]

    def _get_local_attention(self) -> LocalAttention | None:
        attention = runtime.get_children(self)["attention"]
        return attention if isinstance(attention, LocalAttention) else None

    def _list_modules(self) -> Iterator[nn.Module]:
        return self.modules()

    def _get_cells(self) -> recurrent.Cells:
        return runtime.get_recurrent_child(self, "cells")  # type: ignore[return-value]

    def _get_history(self) -> str:
        scorer = self._get_scorer()
        return scorer.history if isinstance(scorer, LocationAttention) else ""

    def _create_config(self, memory_batch: MemoryBatch, time_axis: int | None) -> DecoderConfig:
        projection, (memory, values) = runtime.get_children(self).get("attentional_state"), memory_batch.sources
        name, width = ("memory", memory.shape[2]) if values is None else ("values", values.shape[2])
        if projection is None or self.style not in STYLES:
            self._check_parts()
        elif width != projection.context_size:
            raise ValueError(
                f"{name} must have the width of attentional_state.context_size, {projection.context_size}, got {width}"
            )
        cells, scorer, call_options = self._get_cells(), self._get_scorer(), memory_batch.call_options
        dropout = self.dropout if self.training else 0.0
        return DecoderConfig(
            *STYLES[self.style],
            "none" if projection is None else "tanh",
            "context" if projection is not None and projection.combine == "add" else "context, hidden",
            time_axis=time_axis,
            need_weights=call_options.need_weights,
            backend=memory_batch.backend,
            dropouts=Dropouts(
                between_cells=recurrent.get_layer_dropout(cells, dropout),
                weights=call_options.dropout_p
                if call_options.dropout_p is not None
                else scorer.dropout_p * scorer.training,
                outputs=dropout,
            ),
        )

    def _get_fallback_reason(self) -> str | None:
        scorer, local = self._get_scorer(), self._get_local_attention()
        parts: list[tuple[str, object, type[nn.Module]]] = [
            ("attention", scorer, LocationAttention if isinstance(scorer, LocationAttention) else LuongAttention)
        ]
        if local is not None:
            if local.alignment != "monotonic":
                return "its attention predicts each window from the query"
            if type(local).window is not LocalAttention.window or "window" in local.__dict__:
                return "its attention has its own window"
            parts.append(("attention", local, LocalAttention))
        if (projection := runtime.get_children(self).get("attentional_state")) is not None:
            parts.append(("attentional_state", projection, AttentionalState))
            layers = runtime.get_children(projection)
            parts += [(f"attentional_state.{name}", layers.get(name), nn.Linear) for name in ("output", "query")]
        for name, module, known in parts:
            if module is not None and not runtime.is_unmodified_module(module, known):
                return f"{name} {runtime.get_module_fallback_reason(module, known)}"
        return recurrent.get_fallback_reason(self._get_cells())

    def _read_parameters(self) -> Tensors:
        tensors = recurrent.read_parameters(self._get_cells())
        if (projection := runtime.get_children(self).get("attentional_state")) is not None:
            layers = runtime.get_children(projection)
            tensors["output_weight"], bias = runtime.get_weight_and_bias(layers["output"])
            if bias is not None:
                tensors["output_bias"] = bias
            if layers.get("query") is not None:
                tensors["output_hidden_weight"] = runtime.get_weight_and_bias(layers["query"])[0]
        return tensors

    def _get_score_parameters(self) -> Sequence[Tensor | None]:
        return self._get_scorer()._get_score_parameters()

    def _create_projections(self, memory: Tensor) -> Projections:
        return self._get_scorer()._projections(memory)

    def _create_bypass(self) -> Bypass:
        return Bypass(self, AttentionDecoder)

    def _bind_attention(self, memory_batch: MemoryBatch) -> LayerStep | LocalStep:
        return self.attention._bind(memory_batch)

    def _create_modules(self, memory_batch: MemoryBatch, step: AttentionStep, position: int | Tensor) -> Modules:
        def attend(
            index: int, query: Tensor, history: Tensor | None, mask: Tensor | None, window: Window | None
        ) -> tuple[Tensor, Tensor | None, Tensor | None]:
            query = memory_batch.convert_layout(query)
            if isinstance(step, LocalStep):
                context, weights = step(query, position + index, mask=mask)
            elif isinstance(step, LocationStep):
                context, weights, history = step.advance(query, history, mask=mask, window=window)
            else:
                context, weights = cast(LayerStep, step)(query, mask=mask, window=window)
            return memory_batch.convert_layout(context), weights, history

        sizes = self._get_sizes(memory_batch.get_context_size())
        return Modules(sizes, recurrent.create_cell_runner(self._get_cells()), attend, self.attentional_state)
