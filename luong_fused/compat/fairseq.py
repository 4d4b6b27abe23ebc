"""The attention layer of fairseq's LSTM model and, for `fuse`, its decoder."""

from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..core.arguments import CallOptions
from ..decoding.config import DecoderConfig, Dropouts
from ..modules import cells as recurrent
from .machinery.base import AFFINE, LINEAR, WRAPPER, Described, Replacement, fused, require
from .machinery.decoders import DecoderReplacement, name_state, run_or_fall_back, stack_state
from .machinery.probe import Probe
from .machinery.scores import is_mask, masked_softmax

type _Cache = dict[str, dict[str, Tensor]]


class AttentionLayer(Replacement):
    _attributes, _branch_count = "output_proj", 1
    _called = ("input_proj",)

    def __init__(self, input_embed_dim: int, source_embed_dim: int, output_embed_dim: int, bias: bool = False) -> None:
        super().__init__()
        self.input_proj = nn.Linear(input_embed_dim, source_embed_dim, bias)
        self.output_proj = nn.Linear(input_embed_dim + source_embed_dim, output_embed_dim, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def _compute_output(self, context: Tensor, query: Tensor) -> Tensor:
        return torch.tanh(self._call_linear("output_proj", torch.cat([context, query], 1)))

    @fused
    def forward(self, input: Tensor, source_hids: Tensor, encoder_padding_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Output and weights [S, B] for `input` [B, Q], `source_hids` [S, B, M] and a mask [S, B], True at padding."""
        require(
            source_hids.dim() == 3 and input.shape[:-1] == source_hids.shape[1:2] and is_mask(encoder_padding_mask, 2)
        )
        context, weights = self._attend(self._call_linear("input_proj", input), source_hids, encoder_padding_mask)
        return self._compute_output(context, input), weights.t().contiguous()

    def _plain(self, input: Tensor, source_hids: Tensor, encoder_padding_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        weights = masked_softmax((source_hids * self._call_linear("input_proj", input)).sum(2), encoder_padding_mask, 0)
        return self._compute_output((weights.unsqueeze(2) * source_hids).sum(0), input), weights

    def _describe(self, memory: Tensor, padding: Tensor | None) -> Described:
        return Described(memory.transpose(0, 1), CallOptions(key_padding_mask=None if padding is None else padding.t()))

    def _run_probe(self, probe: Probe) -> object:
        query = probe.create_normal(self.input_proj.in_features)
        memory = probe.create_memory(self.input_proj.out_features, 1)
        return self(query, memory, None), self(query, memory, probe.create_mask(at_padding=True).T)


class _Dropout(Protocol):
    p: float
    training: bool
    apply_during_inference: bool

    def __call__(self, inputs: Tensor) -> Tensor: ...


class LSTMDecoder(DecoderReplacement):
    _entry = "extract_features"
    _attention_name, _cells_name, _output_name = "attention", "layers", "attention.output_proj"
    _attention_class = AttentionLayer
    _attributes = """layers num_layers hidden_size residuals need_attn training additional_fc adaptive_softmax
        get_cached_state set_incremental_state p apply_during_inference"""
    _operations, _branch_count, _wrapper_branch_count = "dropout hasattr jit annotate Dict Optional str", 29, 3
    _bypassed = {"attention.input_proj": LINEAR, "attention.output_proj": AFFINE, "dropout_out_module": WRAPPER}
    _called = "embed_tokens", "dropout_in_module", "encoder_hidden_proj", "encoder_cell_proj"
    additional_fc: nn.Module
    attention: AttentionLayer
    dropout_in_module: _Dropout
    dropout_out_module: _Dropout
    embed_tokens: nn.Embedding
    encoder_cell_proj: nn.Module
    encoder_hidden_proj: nn.Module | None
    num_layers: int
    get_cached_state: Callable[[_Cache], tuple[list[Tensor], list[Tensor], Tensor]]
    set_incremental_state: Callable[[_Cache, str, dict[str, Tensor]], object]

    @fused
    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: Sequence[Tensor] | None = None,
        incremental_state: _Cache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        is_search, dropout = incremental_state is not None, self.dropout_out_module
        require(not (is_search and torch.is_grad_enabled()), "its incremental steps record gradients")
        require(encoder_out is not None and prev_output_tokens.dim() == 2 and prev_output_tokens.shape[1] > 0)
        memory, hiddens, cells, padding = cast(Sequence[Tensor], encoder_out)[:4]
        require(memory.dim() == 3 and len(memory) > 0 and is_mask(padding, 2))
        tokens = prev_output_tokens[:, -1:] if incremental_state else prev_output_tokens
        inputs = self.dropout_in_module(self.embed_tokens(tokens)).transpose(0, 1)
        if incremental_state:
            *state, output = self.get_cached_state(incremental_state)
            require(isinstance(output, Tensor))
        else:
            state = [list(part[: self.num_layers]) for part in (hiddens, cells)]
            if self.encoder_hidden_proj is not None:
                state = [[*map(self.encoder_hidden_proj, state[0])], [*map(self.encoder_cell_proj, state[1])]]
        first = name_state(self._get_cells(), state) | ({"output": output} if incremental_state else {})
        probability = dropout.p if dropout.training or dropout.apply_during_inference else 0.0
        config = DecoderConfig(
            "output",
            activation="tanh",
            time_axis=0,
            need_weights=bool(self.need_attn and not self.training),
            dropouts=Dropouts(between_cells=probability, outputs=probability),
        )
        # fairseq's search gathers the memory anew at every step, so no binding would be used twice.
        call = self._create_call(config, first, memory, padding, len(inputs) == 1, may_bind=not is_search)
        outputs, weights, last = run_or_fall_back(call, inputs)
        if incremental_state is not None:
            hiddens, cells = stack_state(last, [part[0] for part in state])
            cached = {"prev_hiddens": hiddens, "prev_cells": cells, "input_feed": outputs[-1].clone()}
            self.set_incremental_state(incremental_state, "cached_state", cached)
        outputs = outputs.transpose(0, 1)
        if hasattr(self, "additional_fc") and self.adaptive_softmax is None:
            outputs = dropout(self.additional_fc(outputs))
        return outputs, None if weights is None else weights.to(inputs.dtype)

    def _describe(self, memory: Tensor, padding: Tensor | None, single_step: bool) -> Described:
        def project(_: Tensor | None) -> Projections:
            weight = self.attention.input_proj.weight  # m · (W q) = (m W) · q, so a loop applies W once
            return Projections(weight) if single_step else Projections(key_weight=weight.T)

        return self.attention._describe(memory, padding)._replace(projections=project)

    def _find_unsupported_option(self) -> str | None:
        if self.residuals:
            return "it has residuals, which the fused loop does not compute"
        return recurrent.get_fallback_reason(self._get_cells())

    def _run_probe(self, probe: Probe) -> object:
        self.dropout_in_module.p, self.dropout_out_module.p = 0.2, 0.3
        width, tokens = self.attention.input_proj.out_features, probe.create_tokens(self.embed_tokens.num_embeddings)
        state = [probe.create_normal(self.num_layers, width, batch_axis=1) for _ in range(2)]
        encoder_out = probe.create_memory(width, 1), *state, probe.create_mask(at_padding=True).T
        results = []
        for self.dropout_out_module.apply_during_inference in (True, False):
            results.append(self.extract_features(tokens, encoder_out, None))
            with torch.no_grad():
                cache: _Cache = {}
                results += [self.extract_features(tokens[:, :end], encoder_out, cache) for end in (2, 3)]
        return results, cache
