"""The layer and, for `fuse`, the decoder of PyTorch's translation tutorial."""

from typing import cast

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..decoding.config import DecoderConfig
from .machinery.base import AFFINE, DROPOUT, EMBEDDING, Described, Part, Replacement, fused, require
from .machinery.decoders import (
    DecoderReplacement,
    decode_greedily,
    embed_tokens,
    get_rnn_fallback_reason,
    require_large_projection,
    stack_state,
)
from .machinery.probe import Probe
from .machinery.scores import get_score_vector


class BahdanauAttention(Replacement):
    _bypassed = {"Ua": AFFINE, "Va": AFFINE}
    _called = ("Wa",)

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.Wa = nn.Linear(hidden_size, hidden_size)
        self.Ua = nn.Linear(hidden_size, hidden_size)
        self.Va = nn.Linear(hidden_size, 1)

    @fused
    def forward(self, query: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Context [B, 1, H] and weights [B, 1, S] for `query` [B, 1, H] and `keys` [B, S, H]."""
        require(query.shape[:-1] == (keys.shape[0], 1))
        return self._attend(self._call_linear("Wa", query), keys, at_once=True)

    def _plain(self, query: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.Va((self.Wa(query) + self.Ua(keys)).tanh()).transpose(1, 2).softmax(2)
        return weights.bmm(keys), weights

    def _describe(self, keys: Tensor) -> Described:
        return Described(
            keys, projections=lambda _: Projections(None, self.Ua.weight, self.Ua.bias, get_score_vector(self.Va))
        )

    def _run_probe(self, probe: Probe) -> object:
        return self(probe.create_normal(1, self.Wa.in_features), probe.create_memory(self.Ua.in_features))


class AttnDecoderRNN(DecoderReplacement):
    _attention_name, _cells_name, _query_name = "attention", "gru", "attention.Wa"
    _attention_class, _generator_name = BahdanauAttention, "out"
    _operations, _branch_count = "MAX_LENGTH SOS_token detach", 3
    _bypassed = {"attention.Wa": AFFINE, "dropout": DROPOUT, "embedding": EMBEDDING, "gru": Part(nn.GRU), "out": AFFINE}
    attention: BahdanauAttention
    dropout: nn.Dropout
    embedding: nn.Embedding
    gru: nn.GRU
    out: nn.Linear

    @fused
    def forward(
        self, encoder_outputs: Tensor, encoder_hidden: Tensor, target_tensor: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if target_tensor is None:
            require_large_projection(encoder_outputs, self.attention.Ua)
        step_count, batch_size = self._get_global("MAX_LENGTH"), encoder_outputs.shape[0]
        require(step_count > 0 and encoder_hidden.shape[:-1] == (1, batch_size))
        tokens = encoder_outputs.new_full((batch_size, 1), self._get_global("SOS_token"), dtype=torch.long)
        if target_tensor is not None:
            require(target_tensor.shape[:-1] == (batch_size,) and target_tensor.shape[1] >= step_count)
            tokens = torch.cat([tokens, target_tensor[:, : step_count - 1]], 1)
        call = self._create_call(DecoderConfig("context", True), {"hidden0": encoder_hidden[0]}, encoder_outputs)
        logits, result = decode_greedily(
            call,
            self._embed_tokens(tokens),
            [target_tensor is None] * (step_count - 1),
            self._embed_tokens,
            lambda _, outputs, __: self.out(outputs[..., : self.gru.hidden_size]),
        )
        assert result is not None and result.weights is not None
        return logits.log_softmax(-1), stack_state(result.state, [encoder_hidden])[0], result.weights

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.dropout(embed_tokens(self.embedding, tokens))

    def _get_global(self, name: str) -> int:
        """Return the present value of a global variable of the original's code, or 0 if that code has none."""
        values = [function.__globals__.get(name) for function, code in self._code_guards if name in code.co_names] or [
            0
        ]
        require(isinstance(values[0], int) and len({*values}) == 1, f"{name} is not one global integer")
        return cast(int, values[0])

    def _find_unsupported_option(self) -> str | None:
        return get_rnn_fallback_reason(self.gru, batch_first=True)

    def _run_probe(self, probe: Probe) -> object:
        probe.step_count = self._get_global("MAX_LENGTH")
        memory = probe.create_memory(self.attention.Ua.in_features)
        hidden = probe.create_normal(1, self.gru.hidden_size, batch_axis=1)
        return self(memory, hidden, probe.create_tokens(self.embedding.num_embeddings, 2)), self(memory, hidden)
