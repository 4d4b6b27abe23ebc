"""The layers and the recurrent decoder of JoeyNMT 2.3.0."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..core import runtime
from ..core.arguments import CallOptions
from ..decoding.config import DecoderConfig, Dropouts
from .machinery.base import AFFINE, DROPOUT, LINEAR, Described, Replacement, fused, require
from .machinery.decoders import DecoderReplacement, State, get_probability, name_state, run_or_fall_back, stack_state
from .machinery.probe import Probe
from .machinery.scores import copy_for_backward, get_score_vector, masked_softmax
from .reuse import extend_search, follow_search


class _CallError(ValueError, AssertionError):
    """The original asserts."""


def _convert_mask(mask: Tensor) -> Tensor:
    return mask if mask.dtype is torch.bool else mask > 0


class LuongAttention(Replacement):
    _attributes, _branch_count = "proj_keys _check_input_shapes_forward", 3

    def __init__(self, hidden_size: int = 1, key_size: int = 1) -> None:
        super().__init__()
        self.key_layer = nn.Linear(key_size, hidden_size, bias=False)
        self.proj_keys: Tensor | None = None

    def compute_proj_keys(self, keys: Tensor) -> None:
        self.proj_keys = self.key_layer(keys)

    def _check_input_shapes_forward(self, query: Tensor, mask: Tensor, values: Tensor) -> None:
        batch, source_length = values.shape[:2]
        expected = (
            (batch, 1, self._get_query_size()),
            (batch, 1, source_length),
            (batch, source_length, self.key_layer.in_features),
        )
        for name, tensor, shape in zip(("query", "mask", "values"), (query, mask, values), expected, strict=True):
            if tensor.shape != shape:
                raise _CallError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")

    def _get_query_size(self) -> int:
        return self.key_layer.out_features

    @fused
    def forward(self, query: Tensor, mask: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Context and weights for `query` [B, 1, Q], `mask` [B, 1, S], True to keep, and `values` [B, S, M]."""
        self._check_input_shapes_forward(query=query, mask=mask, values=values)
        require(self.proj_keys is not None, "compute_proj_keys has not been called")
        return self._attend(
            self._project_query(query), self.proj_keys, mask, values, at_once=isinstance(self, BahdanauAttention)
        )

    def _plain(self, query: Tensor, mask: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self._check_input_shapes_forward(query=query, mask=mask, values=values)
        if self.proj_keys is None:
            raise _CallError("call compute_proj_keys(keys) before the first step")
        weights = masked_softmax(
            self._compute_plain_scores(self._project_query(query), self.proj_keys), ~_convert_mask(mask)
        )
        return weights @ values, weights

    def _project_query(self, query: Tensor) -> Tensor:
        return query

    def _compute_plain_scores(self, query: Tensor, keys: Tensor) -> Tensor:
        return query @ keys.mT

    def _create_score(self) -> Projections:
        return Projections()

    def _describe(self, keys: Tensor, mask: Tensor, values: Tensor) -> Described:
        return Described(keys, CallOptions(values=values, mask=_convert_mask(mask)), lambda _: self._create_score())

    def _run_probe(self, probe: Probe) -> object:
        self.compute_proj_keys(probe.create_memory(self.key_layer.in_features))
        query, values = probe.create_normal(1, self._get_query_size()), probe.create_memory(self.key_layer.in_features)
        return self(query, probe.create_mask(at_padding=False)[:, None], values)


class BahdanauAttention(LuongAttention):
    _attributes = f"{LuongAttention._attributes} proj_query compute_proj_query"
    _bypassed = {"energy_layer": AFFINE}
    _called = ("query_layer",)

    def __init__(self, hidden_size: int = 1, key_size: int = 1, query_size: int = 1) -> None:
        super().__init__(hidden_size, key_size)
        self.query_layer = nn.Linear(query_size, hidden_size, bias=False)
        self.energy_layer = nn.Linear(hidden_size, 1, bias=False)
        self.proj_query: Tensor | None = None

    def compute_proj_query(self, query: Tensor) -> Tensor:
        self.proj_query = self._call_linear("query_layer", query)
        return self.proj_query

    def _get_query_size(self) -> int:
        return self.query_layer.in_features

    def _project_query(self, query: Tensor) -> Tensor:
        self.compute_proj_query(query)
        assert self.proj_query is not None
        return self.proj_query

    def _compute_plain_scores(self, query: Tensor, keys: Tensor) -> Tensor:
        return self.energy_layer((query + keys).tanh()).transpose(1, 2)

    def _create_score(self) -> Projections:
        return Projections(v=get_score_vector(self.energy_layer))


def _convert_to_tuple(state: State) -> tuple[Tensor, ...]:
    return state if isinstance(state, tuple) else (state,)


def _get_hidden_state(state: object) -> object:
    return state[0] if isinstance(state, tuple) else state


def _track_search(forward: Callable[..., tuple[object, ...]]) -> Callable[..., tuple[object, ...]]:
    """JoeyNMT marks no search, but each step of its greedy one is given the hidden state that the last returned."""

    @functools.wraps(forward)
    def step(decoder: nn.Module, *args: object, **kwargs: object) -> tuple[object, ...]:
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return forward(decoder, *args, **kwargs)
        follow_search(decoder, _get_hidden_state(args[5] if len(args) > 5 else kwargs.get("hidden")))
        results = forward(decoder, *args, **kwargs)
        extend_search(decoder, _get_hidden_state(results[1]))
        return results

    return step


class RecurrentDecoder(DecoderReplacement):
    """Only for `fuse`. The attention's `proj_keys` and `proj_query` are not kept."""

    _attention_name, _cells_name, _output_name = "attention", "rnn", "att_vector_layer"
    _attention_class = LuongAttention
    _attributes = (
        "rnn input_feeding activation hidden_size compute_proj_keys _init_hidden _check_shapes_input_forward "
        "_check_shapes_input_forward_step"
    )
    _operations, _branch_count = "hasattr no_grad", 12
    _bypassed = {
        "emb_dropout": DROPOUT,
        "hidden_dropout": DROPOUT,
        "att_vector_layer": AFFINE,
        "attention.key_layer": AFFINE,
        "attention.query_layer": LINEAR,
    }
    _called = ("bridge_layer",)
    _unprobed = ("output_layer",)
    emb_dropout: nn.Dropout
    hidden_dropout: nn.Dropout
    attention: LuongAttention
    att_vector_layer: nn.Linear
    emb_size: int
    hidden_size: int
    output_layer: nn.Module
    rnn: nn.LSTM | nn.GRU
    _init_hidden: Callable[[Tensor | None], State]
    _check_shapes_input_forward: Callable[..., None]

    @_track_search
    @fused
    def forward(
        self,
        trg_embed: Tensor,
        encoder_output: Tensor,
        encoder_hidden: Tensor | None,
        src_mask: Tensor,
        unroll_steps: int,
        hidden: State | None = None,
        prev_att_vector: Tensor | None = None,
        **kwargs: object,
    ) -> tuple[object, ...]:
        require((hidden is not None or encoder_hidden is not None) and 0 < unroll_steps <= trg_embed.shape[1])
        rnn = self.rnn
        if hidden is None:
            hidden = self._init_hidden(encoder_hidden)
        else:
            parts = [copy_for_backward(part).transpose(0, 1) for part in _convert_to_tuple(hidden)]
            hidden = tuple(parts) if isinstance(hidden, tuple) else parts[0]
        self._check_shapes_input_forward(trg_embed, encoder_output, encoder_hidden, src_mask, hidden, prev_att_vector)
        state = _convert_to_tuple(hidden)
        first = name_state(rnn, state)
        if self.input_feeding and prev_att_vector is not None:
            first["output"] = copy_for_backward(prev_att_vector[:, 0])
        dropouts = Dropouts(
            cell_input=get_probability(self.emb_dropout),
            between_cells=rnn.dropout if rnn.training else 0.0,
            projection_input=get_probability(self.hidden_dropout),
        )
        config = DecoderConfig(
            "output" if self.input_feeding else "nothing", False, "tanh", "hidden, context", dropouts=dropouts
        )
        call = self._create_call(config, first, encoder_output, src_mask, unroll_steps == 1)
        vectors, weights, last = run_or_fall_back(call, copy_for_backward(trg_embed[:, :unroll_steps]))
        self.attention.proj_keys = None  # or it would be those of an earlier memory
        state = stack_state(last, state, 1)
        return self.output_layer(vectors), state if len(state) > 1 else state[0], weights, vectors

    def _describe(self, memory: Tensor, mask: Tensor, single_step: bool) -> Described:
        attention = self.attention

        def project(_: Tensor | None) -> Projections:
            weight, bias = runtime.get_weight_and_bias(attention.key_layer)
            if isinstance(attention, BahdanauAttention):
                return Projections(attention.query_layer.weight, weight, bias, attention._create_score().v)
            return Projections(weight.T) if single_step and bias is None else Projections(None, weight, bias)

        return Described(memory, CallOptions(mask=_convert_mask(mask)), project)

    def _always_projects_memory(self) -> bool:
        return isinstance(self.attention, BahdanauAttention)

    def _find_unsupported_option(self) -> str | None:
        rnn = self.rnn
        if self.activation is not torch.tanh:
            return f"its activation is not tanh, but {self.activation!r}"
        if not runtime.is_unmodified_module(rnn, nn.LSTM if isinstance(rnn, nn.LSTM) else nn.GRU):
            return "rnn has hooks, or is not a plain LSTM or GRU"
        if rnn.bidirectional or rnn.proj_size or not rnn.batch_first:
            return "rnn is bidirectional, projected or time-first"
        return None

    def _run_probe(self, probe: Probe) -> object:
        width, embedded = self.attention.key_layer.in_features, probe.create_normal(probe.step_count, self.emb_size)
        memory, mask = probe.create_memory(width), probe.create_mask(at_padding=False)[:, None]
        results = _, hidden, _, vectors = self(embedded, memory, probe.create_normal(width), mask, probe.step_count)
        return results, self(embedded, memory, None, mask, 1, hidden, vectors[:, -1:])
