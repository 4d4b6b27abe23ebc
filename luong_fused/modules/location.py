"""Location-sensitive attention: a layer whose score also sees where earlier steps attended."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ..attention.functional import document_keywords
from ..attention.memory_batch import MemoryBatch, swap_time
from ..attention.projections import ScoreParameters
from ..core import arguments, runtime
from ..core.arguments import CallOptions, Indices, Integers, check_sizes
from ..core.options import (
    HISTORIES,
    Location,
    Results,
    Window,
    compute_next_history,
    get_accumulator_dtype,
    reorder_hypotheses,
)
from .luong import LayerStep, LuongAttention, initialize_parameter


class LocationAttention(LuongAttention):
    """The concat score with a location term: v · tanh(W [q; m] + b + location_weight @ conv1d(history, filters)).

    The history is the "last" weights, the "sum" of all earlier weights, or "both", as in Tacotron 2.
    It starts as zeros. The other arguments are those of `LuongAttention`.
    """

    def __init__(
        self,
        query_size: int,
        memory_size: int | None = None,
        attention_size: int | None = None,
        channels: int = 32,
        kernel_size: int = 31,
        history: str = "both",
        *,
        batch_first: bool = True,
        bias: bool = False,
        dropout_p: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = query_size, memory_size, attention_size
        super().__init__("concat", *sizes, batch_first, bias=bias, dropout_p=dropout_p, device=device, dtype=dtype)
        check_sizes(channels=channels, kernel_size=kernel_size)
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")
        if history not in HISTORIES:
            raise ValueError(f"history must be one of {tuple(HISTORIES)}, got {history!r}")
        self.history = history
        self.filters = nn.Parameter(self.v.new_empty(channels, HISTORIES[history], kernel_size))
        self.location_weight = nn.Parameter(self.v.new_empty(len(self.v), channels))
        self._reset_location()

    def _reset_location(self) -> None:
        initialize_parameter(self.filters, self.filters.shape[1] * self.filters.shape[2])
        initialize_parameter(self.location_weight, self.filters.shape[0])

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_location()

    def extra_repr(self) -> str:
        sizes = f"{self.query_size}, memory_size={self.memory_size}"
        return f"{sizes}, history={self.history!r}, batch_first={self.batch_first}"

    def _get_score_parameters(self) -> Sequence[Tensor | None]:
        return runtime.get_parameters(self, ("weight", "v", "bias", "filters", "location_weight"))

    def _get_score(self) -> ScoreParameters:
        weight, v, bias, filters, location_weight = self._get_score_parameters()
        return ScoreParameters("concat", weight, v, bias, Location(filters, location_weight))  # type: ignore[arg-type]

    def create_initial_history(self, rows: Sequence[int], memory: Tensor) -> Tensor:
        """Return zeros, for queries of the batch-first shape `rows` and a batch-first memory."""
        return memory.new_zeros(
            *rows, HISTORIES[self.history], memory.shape[1], dtype=get_accumulator_dtype(memory.dtype)
        )

    @document_keywords
    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        memory: Tensor,
        history: Tensor | None = None,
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
        """Context and weights for one `history`, [B, I, S] or [B, T, I, S]. None stands for zeros."""
        if history is None:
            arranged_query, arranged = (query, memory) if self.batch_first else (swap_time(query), swap_time(memory))
            arguments.check_memory("memory", arranged)
            arguments.check_query(arranged_query, arranged)
            history = self.create_initial_history(arranged_query.shape[:-1], arranged)
        dropout_p = self._get_dropout_p() if dropout_p is None else dropout_p
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        return self._attend(query, memory, call_options, keys, history)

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
    ) -> "LocationStep":
        """Project `memory` once for a decoder loop, and return a step that carries the history from call to call."""
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        return self._bind(MemoryBatch(memory, call_options, self.batch_first))

    def _bind(self, memory_batch: MemoryBatch) -> "LocationStep":  # type: ignore[override]
        return LocationStep(self, memory_batch)


class LocationStep(LayerStep):
    """The result of `LocationAttention.bind`. `history` is the next call's history; None means zeros."""

    _layer: LocationAttention

    def __init__(self, layer: LocationAttention, memory_batch: MemoryBatch) -> None:
        super().__init__(layer, LocationAttention, memory_batch, layer.history)
        self.history: Tensor | None = None
        self._backward_pass = -1 if torch.compiler.is_compiling() else runtime.get_backward_pass_id()

    def advance(
        self,
        query: Tensor,
        history: Tensor | None,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
        window: Window | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Context, weights and the history after `history`. The step's own is neither read nor changed."""
        if history is None:
            arranged = self.memory_batch.convert_layout(query)
            arguments.check_query(arranged, self.memory_batch.like)
            history = self._layer.create_initial_history(arranged.shape[:-1], self.memory_batch.like)
        context, weights, _, carried = self._attend_as_layer(query, keys, mask, window, history)
        if carried is None:
            assert weights is not None
            carried = compute_next_history(history, weights, self._carry)
        return context, weights if self.memory_batch.call_options.need_weights else None, carried

    def __call__(
        self,
        query: Tensor,
        *,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
        window: Window | None = None,
        history: Tensor | None = None,
    ) -> Results:
        """As `Step`. `history` replaces the one that the step carries."""
        if history is None:
            if not torch.compiler.is_compiling() and runtime.get_backward_pass_id() not in (-1, self._backward_pass):
                raise RuntimeError(
                    "a checkpointed step is being run again, after its history has moved on: "
                    "pass history= into the checkpoint, and return step.history from it"
                )
            history = self.history
            if history is not None and history.ndim == 3 and isinstance(query, Tensor) and query.ndim == 3:
                beam = self.memory_batch.convert_layout(query).shape[1]  # which begins here
                history = history.unsqueeze(1).expand(-1, beam, -1, -1)
        context, weights, self.history = self.advance(query, history, keys, mask, window)
        return context, weights

    def reorder(self, parents: Tensor) -> None:
        """Give each hypothesis of a beam the history of its parent. `parents` is [B, beam]."""
        if self.history is not None:
            self.history = reorder_hypotheses(
                self.history if self.history.dim() == 4 else self.history.unsqueeze(1), parents
            )

    def select(self, indices: Indices) -> Self:
        """Return a binding for the batch elements at `indices`, with their history."""
        indices = arguments.get_batch_indices(indices, self.memory_batch.like)
        selection = super().select(indices)
        selection.history = None if self.history is None else self.history.index_select(0, indices)
        return selection
