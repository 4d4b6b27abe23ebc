"""`create_decoder`: a whole decoder over the caller's own cells and linear layers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .. import reference
from ..attention.binding import Score, Step
from ..attention.memory_batch import MemoryBatch
from ..attention.projections import Projections, add_zero_gradient
from ..core import arguments, runtime
from ..core.options import HISTORIES, Location, Window, compute_next_history, compute_valid_mask
from ..decoding.config import DecoderConfig, Dropouts, get_style
from ..decoding.inputs import Modules, Tensors
from . import cells as recurrent
from .decoder_binding import AttentionStep
from .decoder_calls import DecoderCalls

type Projection = nn.Module | Tensor | tuple[Tensor, Tensor | None]


class _Affine(NamedTuple):
    weight: Tensor | None = None
    bias: Tensor | None = None


def _check_projection(name: str, projection: object, accepts_function: bool = False) -> None:
    if isinstance(projection, tuple):
        weight, bias = projection if len(projection) == 2 else (None, None)
        is_valid = isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))
    else:
        is_valid = projection is None or isinstance(projection, (nn.Module, Tensor))
    if not (is_valid or (accepts_function and callable(projection))):
        expected = "an nn.Linear, a weight or (weight, bias)" + ", or any callable" * accepts_function
        raise TypeError(f"{name} must be {expected}, got {type(projection).__name__}")


def _get_fallback_reason(projection: object) -> str | None:
    """Return why `projection` must be called, or None if it is a weight or a plain linear layer."""
    if projection is None or isinstance(projection, (Tensor, tuple)):
        return None
    return runtime.get_module_fallback_reason(projection, nn.Linear)


def _read_affine(projection: object) -> _Affine:
    """Return the weight and bias of a projection without a fallback reason."""
    if isinstance(projection, nn.Module):
        return _Affine(*runtime.get_weight_and_bias(projection))
    return _Affine(*projection) if isinstance(projection, tuple) else _Affine(cast(Tensor | None, projection))


def _apply_projection(projection: Projection | None, rows: Tensor) -> Tensor:
    if isinstance(projection, nn.Module):
        return projection(rows)
    weight, bias = _read_affine(projection)
    return rows if weight is None else linear(rows, weight, bias)


def _get_output_size(projection: Projection) -> int:
    if not isinstance(projection, nn.Module):
        return cast(Tensor, _read_affine(projection).weight).shape[0]
    if not isinstance(size := getattr(projection, "out_features", None), int):
        raise TypeError(f"output_projection must have an integer out_features, got a {type(projection).__name__}")
    return size


@dataclass(frozen=True, eq=False)
class FunctionalDecoder(DecoderCalls):
    """What `create_decoder` returns. It owns no parameters, and reads its modules' present ones at each call."""

    cells: recurrent.Cells
    style: str
    is_batch_first: bool
    query_projection: Projection | None
    key_projection: Projection | Callable[[Tensor], Tensor] | None
    score_projection: Projection | None
    location: Location | None
    history: str
    output_projection: Projection | None
    hidden_first: bool
    feedback_first: bool
    dropout: float
    recurrent_dropout: float

    __call__ = DecoderCalls.forward

    @property
    def batch_first(self) -> bool:
        return self.is_batch_first

    def modules(self) -> Iterator[nn.Module]:
        """Yield every module that a step reads or calls."""
        cells = self.cells if isinstance(self.cells, tuple) else (self.cells,)
        for part in (*cells, self.query_projection, self.score_projection, self.output_projection):
            if isinstance(part, nn.Module):
                yield from part.modules()

    def _list_modules(self) -> Iterator[nn.Module]:
        yield from self.modules()
        if isinstance(self.key_projection, nn.Module):
            yield from self.key_projection.modules()

    def _get_cells(self) -> recurrent.Cells:
        return self.cells

    def _get_history(self) -> str:
        return "" if self.location is None else self.history

    def _create_config(self, memory_batch: MemoryBatch, time_axis: int | None) -> DecoderConfig:
        return DecoderConfig(
            *get_style(self.style),
            "none" if self.output_projection is None else "tanh",
            "hidden, context" if self.hidden_first else "context, hidden",
            self.feedback_first,
            time_axis=time_axis,
            need_weights=memory_batch.call_options.need_weights,
            backend=memory_batch.backend,
            dropouts=Dropouts(
                between_cells=recurrent.get_layer_dropout(self.cells, self.dropout),
                recurrent=self.recurrent_dropout,
                weights=memory_batch.call_options.dropout_p or 0.0,
                outputs=self.dropout,
            ),
        )

    def _get_fallback_reason(self) -> str | None:
        for name in ("query_projection", "score_projection", "output_projection"):
            if reason := _get_fallback_reason(getattr(self, name)):
                return f"{name} {reason}"
        return recurrent.get_fallback_reason(self.cells)

    def _read_parameters(self) -> Tensors:
        output_weight, output_bias = _read_affine(self.output_projection)
        query_bias = _read_affine(self.query_projection).bias
        named = {"output_weight": output_weight, "output_bias": output_bias, "query_bias": query_bias}
        return recurrent.read_parameters(self.cells) | {name: each for name, each in named.items() if each is not None}

    def _get_key_parameters(self) -> list[Tensor | None]:
        """Return all that the keys, `v` and the location term are made from."""
        tensors: list[Tensor | None] = [*(self.location or ())]
        for projection in (self.key_projection, self.score_projection):
            if _get_fallback_reason(projection) is None:
                tensors += _read_affine(projection)
            elif isinstance(projection, nn.Module):
                tensors += *projection.parameters(), *projection.buffers()
        return tensors

    def _create_key_projections(self, memory: Tensor) -> Projections:
        """Return the projections without the query's. A score projection that must be called is left out too."""
        v, location = None, None
        if self.score_projection is not None and _get_fallback_reason(self.score_projection) is None:
            weight, bias = _read_affine(self.score_projection)
            if weight is None or weight.dim() not in (1, 2) or (weight.dim() == 2 and weight.shape[0] != 1):
                shape = None if weight is None else list(weight.shape)
                raise ValueError(f"score_projection must have a weight of shape [1, width] or [width], got {shape}")
            v, location = add_zero_gradient(weight.flatten(), bias), self.location
        if _get_fallback_reason(self.key_projection) is None:
            key_weight, key_bias = _read_affine(self.key_projection)
            return Projections(None, key_weight, key_bias, v, location)
        return Projections(v=v, location=location, key_function=self._call_key_projection)

    def _call_key_projection(self, memory: Tensor) -> Tensor:
        """The caller's function sees the memory in the caller's layout."""
        project = cast(Callable[[Tensor], Tensor], self.key_projection)
        keys = project(memory if self.batch_first else memory.transpose(0, 1))
        leading = memory.shape[:2] if self.batch_first else (memory.shape[1], memory.shape[0])
        arguments.check_operand("the result of key_projection", keys, memory, (*leading, "width"))
        return keys if self.batch_first else keys.transpose(0, 1)

    def _get_score_parameters(self) -> Sequence[Tensor | None]:
        return _read_affine(self.query_projection).weight, *self._get_key_parameters()

    def _create_projections(self, memory: Tensor) -> Projections:
        return self._create_key_projections(memory)._replace(query_weight=_read_affine(self.query_projection).weight)

    def _get_attention_owner(self) -> object:
        return _get_fallback_reason(self.score_projection) is None

    def _bind_attention(self, memory_batch: MemoryBatch) -> Step:
        return Step(memory_batch, Score(self._get_key_parameters, self._create_key_projections), self._get_history())

    def _attend_by_score_module(
        self, step: Step, query: Tensor, history: Tensor | None, mask: Tensor | None, window: Window | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The kernels cannot call a module for the score, so this is the reference with its B · S · A memory."""

        def compute_scores(queries: Tensor, keys: Tensor, histories: Tensor | None = None) -> Tensor:
            summed = queries.unsqueeze(2) + keys.unsqueeze(1)
            if histories is not None and self.location is not None:
                summed = summed + reference.location_term(histories, self.location)
            return _apply_projection(self.score_projection, summed.tanh()).squeeze(3)

        batch = step.memory_batch
        present = compute_valid_mask(batch.options, batch.like.shape[1])
        context, weights = reference.attend(
            compute_scores,
            query,
            batch.convert_layout(step.keys),
            values=batch.convert_layout(batch.memory if batch.values is None else batch.values),
            key_padding_mask=None if present is None else ~present,
            scale=batch.options.scale,
            window=window,
            dropout_p=batch.call_options.dropout_p or 0.0,
            history=history,
            step_mask=mask,
        )
        assert weights is not None
        return context, weights, None if history is None else compute_next_history(history, weights, self.history)

    def _attend(
        self, step: Step, index: int, query: Tensor, history: Tensor | None, mask: Tensor | None, window: Window | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        query = _apply_projection(self.query_projection, query)
        if _get_fallback_reason(self.score_projection) is not None:
            return self._attend_by_score_module(step, query, history, mask, window)
        context, weights, _, history = step.attend(
            query, None, mask, window, history, step.memory_batch.call_options.dropout_p
        )
        return context, weights, history

    def _project_output(self, hidden: Tensor, context: Tensor) -> Tensor:
        joined = torch.cat([hidden, context] if self.hidden_first else [context, hidden], -1)
        return _apply_projection(self.output_projection, joined).tanh()

    def _create_modules(self, memory_batch: MemoryBatch, step: AttentionStep, position: int | Tensor) -> Modules:
        recurrent.check_stacking(self.cells)
        output_size = None if self.output_projection is None else _get_output_size(self.output_projection)
        channels = HISTORIES.get(self._get_history(), 0)
        return Modules(
            recurrent.create_sizes(self.cells, self.style, output_size, memory_batch.get_context_size(), channels),
            recurrent.create_cell_runner(self.cells),
            functools.partial(self._attend, cast(Step, step)),
            None if self.output_projection is None else self._project_output,
        )


def create_decoder(
    cells: recurrent.GivenCells,
    style: str = "input-feeding",
    batch_first: bool = True,
    *,
    query_projection: Projection | None = None,
    key_projection: Projection | Callable[[Tensor], Tensor] | None = None,
    score_projection: Projection | None = None,
    location: Location | None = None,
    history: str = "both",
    output_projection: Projection | None = None,
    hidden_first: bool = False,
    feedback_first: bool = False,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    training: bool | None = None,
) -> FunctionalDecoder:
    """Return a decoder over your own modules, with the call, `unroll` and `bind` of `AttentionDecoder`.

    It is cheap and immutable, and owns no parameters: create it inside your module's `forward`.

    cells, style, batch_first: as for `AttentionDecoder`.
    query_projection: an `nn.Linear`, a weight or `(weight, bias)`, applied to the top hidden state.
    key_projection: the same, or any callable, applied once to the memory. A callable gets zeros at the padding.
    score_projection: None for the dot score; an `nn.Linear(A, 1)` or a vector, [A], for the additive score.
    location, history: a `Location` for the additive score, and its history as in `LocationAttention`.
    output_projection: as `query_projection`. An output is its tanh on [context; hidden], or else [hidden; context].
    hidden_first: whether `output_projection` reads [hidden; context].
    feedback_first: whether the first cell reads [feedback; input].
    dropout: on the outputs and, unless they are an `nn.LSTM` or `nn.GRU` with its own, between the cells.
    recurrent_dropout: on each new hidden state, so that the masked state recurs.
    training: whether those two dropouts apply. It must be given if either is above 0.
    """
    checked = recurrent.check_cells(cells)
    if get_style(style).feedback == "output" and output_projection is None:
        raise ValueError(
            f"style {style!r} feeds back the projected output, so output_projection must be given, got None; "
            "style 'context-feeding' needs none"
        )
    _check_projection("query_projection", query_projection)
    _check_projection("key_projection", key_projection, accepts_function=True)
    _check_projection("score_projection", score_projection)
    _check_projection("output_projection", output_projection)
    if location is not None:
        if not isinstance(location, Location):
            raise TypeError(f"location must be a luong_fused.Location, got {type(location).__name__}")
        if score_projection is None:
            raise ValueError("location belongs to the additive score, and needs score_projection, got None")
        if history not in HISTORIES:
            raise ValueError(f"history must be one of {tuple(HISTORIES)}, got {history!r}")
    if dropout != 0 or recurrent_dropout != 0:
        arguments.check_probability("dropout", dropout)
        arguments.check_probability("recurrent_dropout", recurrent_dropout)
        if training is None:
            raise ValueError(
                f"training must be given with dropout={dropout} and recurrent_dropout={recurrent_dropout}, got None; "
                "pass your module's self.training"
            )
        if recurrent_dropout and recurrent.is_rnn_module(checked) and recurrent.count_cells(checked) > 1:
            raise ValueError(
                f"recurrent_dropout needs a list of cells or a single layer, got a {type(checked).__name__} "
                f"with {recurrent.count_cells(checked)} layers"
            )
    return FunctionalDecoder(
        checked,
        style,
        batch_first,
        query_projection,
        key_projection,
        score_projection,
        location,
        history,
        output_projection,
        hidden_first,
        feedback_first,
        dropout if training else 0.0,
        recurrent_dropout if training else 0.0,
    )
