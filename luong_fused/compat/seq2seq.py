"""The layer and the model of bentrevett/pytorch-seq2seq's tutorials 3 and 4, for `fuse`.

The layer has `attn_fc` and `v_fc`, or in earlier editions `attn` and `v`, which in the first is a bare parameter.
"""

import random
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor, nn

from ..attention import projections
from ..attention.projections import Projections
from ..core import runtime
from ..decoding.config import DecoderConfig
from .machinery.base import AFFINE, DROPOUT, EMBEDDING, WRAPPER, Described, Part, Replacement, fused, require
from .machinery.decoders import (
    DecoderReplacement,
    decode_greedily,
    draw_events,
    embed_tokens,
    get_rnn_fallback_reason,
    select_known_steps,
)
from .machinery.probe import Probe
from .machinery.scores import copy_for_backward, get_score_vector, skip_context


class Attention(Replacement):
    _bypassed = dict.fromkeys(("attn_fc", "v_fc", "attn", "v"), AFFINE)

    @fused
    def forward(self, hidden: Tensor, encoder_outputs: Tensor) -> Tensor:
        """The weights, [B, S], for `hidden` [B, H] and `encoder_outputs` [S, B, M]."""
        return self._compute_weights(hidden, encoder_outputs, None)

    def _compute_weights(self, hidden: Tensor, encoder_outputs: Tensor, mask: Tensor | None) -> Tensor:
        require(hidden.dim() == 2 and encoder_outputs.dim() == 3)
        return self._attend(copy_for_backward(hidden), encoder_outputs, mask, at_once=True)[1]

    def _get_parts(self) -> tuple[nn.Linear, nn.Linear | Tensor]:
        return (self.attn, self.v) if runtime.get_submodule(self, "attn_fc") is None else (self.attn_fc, self.v_fc)  # type: ignore[return-value]

    def _describe(self, encoder_outputs: Tensor, mask: Tensor | None) -> Described:
        memory = copy_for_backward(encoder_outputs).transpose(0, 1)

        def project(_: Tensor | None) -> Projections:
            linear, v = self._get_parts()
            vector = v if isinstance(v, Tensor) else get_score_vector(v)
            return projections.concat(linear.weight, vector, linear.bias, linear.weight.shape[1] - memory.shape[2])

        call_options = skip_context(memory)._replace(key_padding_mask=None if mask is None else mask == 0)
        return Described(memory, call_options, project)

    def _get_bypassed_parameters(self) -> list[Tensor | None]:
        v = self._get_parts()[1]
        return [*super()._get_bypassed_parameters(), v if isinstance(v, Tensor) else None]

    def _find_unsupported_option(self) -> str | None:
        if (runtime.get_submodule(self, "attn_fc") is None) == (runtime.get_submodule(self, "attn") is None):
            return "it has neither attn_fc nor attn, or has both"
        return None

    def _create_probe_arguments(self, probe: Probe) -> tuple[Tensor, Tensor]:
        linear = self._get_parts()[0]
        width = linear.out_features if linear.out_features < linear.in_features else linear.in_features // 2
        return probe.create_normal(width), probe.create_memory(linear.in_features - width, batch_axis=1)

    def _run_probe(self, probe: Probe) -> object:
        return self(*self._create_probe_arguments(probe))


class MaskedAttention(Attention):
    """Tutorial 4's."""

    _known_as = "Attention"
    _numbers, _branch_count = (-1e10,), 1

    @fused
    def forward(self, hidden: Tensor, encoder_outputs: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        """`mask` is [B, S], and zero at the padding."""
        require(isinstance(mask, Tensor))
        return self._compute_weights(hidden, encoder_outputs, mask)

    def _run_probe(self, probe: Probe) -> object:
        return self(*self._create_probe_arguments(probe), probe.create_mask(at_padding=False))


class _Decoder(Protocol):
    """It takes one step."""

    dropout: nn.Dropout
    embedding: nn.Embedding
    fc_out: nn.Linear
    output_dim: int
    rnn: nn.GRU


class Seq2Seq(DecoderReplacement):
    _attention_name, _cells_name = "decoder.attention", "decoder.rnn"
    _attention_class, _generator_name = Attention, "decoder.fc_out"
    _attributes, _operations = "attention output_dim", "random all"
    _branch_count, _wrapper_branch_count = 3, 2
    _bypassed = {
        "decoder": WRAPPER,
        "decoder.dropout": DROPOUT,
        "decoder.embedding": EMBEDDING,
        "decoder.fc_out": AFFINE,
        "decoder.rnn": Part(nn.GRU),
    }
    _called = _unprobed = ("encoder",)
    decoder: _Decoder
    device: torch.device
    encoder: nn.Module

    @fused
    def forward(self, src: Tensor, trg: Tensor, teacher_forcing_ratio: float) -> Tensor:
        return self._translate((src,), trg, teacher_forcing_ratio, None)

    def _translate(self, source: tuple[Tensor, ...], target: Tensor, ratio: float, mask: Tensor | None) -> Tensor:
        """Return the logits, [T, B, vocabulary], which are zero at the first position."""
        decoder = self.decoder
        require(target.shape[1:] == source[0].shape[1:2] and len(target) > 1)
        memory, hidden = self.encoder(*source)
        require(isinstance(memory, Tensor) and memory.dim() == 3 and isinstance(hidden, Tensor))
        call = self._create_call(
            DecoderConfig("context", True, need_weights=False, time_axis=0), {"hidden0": hidden}, memory, mask
        )
        is_sampled = [not is_forced for is_forced in draw_events(ratio, len(target) - 1)[:-1]]
        logits, _ = decode_greedily(
            call,
            self._embed_tokens(select_known_steps(target, is_sampled, 0)),
            is_sampled,
            self._embed_tokens,
            lambda _, outputs, inputs: decoder.fc_out(torch.cat([outputs, inputs], -1)),
        )
        return nn.functional.pad(logits.to(self.device, torch.get_default_dtype()), (0, 0, 0, 0, 1, 0))

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.decoder.dropout(embed_tokens(self.decoder.embedding, tokens))

    def _describe(self, *memory_args: object) -> Described:
        memory, call_options, project = self._describe_attention(*memory_args)
        return Described(memory, call_options._replace(values=None), project)

    def _find_unsupported_option(self) -> str | None:
        if self.decoder.output_dim != self.decoder.fc_out.out_features:
            return "output_dim is not the width of fc_out"
        return get_rnn_fallback_reason(self.decoder.rnn, batch_first=False)

    def _create_probe_source(self, probe: Probe) -> tuple[Tensor, ...]:
        return (probe.create_mask(at_padding=False).T.long(),)

    def _run_probe(self, probe: Probe) -> object:
        rnn, embedding, results = self.decoder.rnn, self.decoder.embedding, []
        encoded = probe.create_memory(rnn.input_size - embedding.embedding_dim, 1), probe.create_normal(rnn.hidden_size)
        self.encoder.forward = lambda *source: results.append(source) or encoded  # type: ignore[func-returns-value]
        probe.step_count += 1
        source, target = self._create_probe_source(probe), probe.create_tokens(embedding.num_embeddings).T
        for ratio in (1.0, 0.0, 0.47):
            random.seed(1)  # then 0.47 forces the second and the fifth step
            results.append(self(*source, target, ratio))
        return results, random.random()


class MaskedSeq2Seq(Seq2Seq):
    """Tutorial 4's."""

    _known_as = "Seq2Seq"
    _attributes = f"{Seq2Seq._attributes} create_mask"
    create_mask: Callable[[Tensor], Tensor]
    src_pad_idx: int

    @fused
    def forward(  # type: ignore[override]
        self, src: Tensor, src_len: Tensor, trg: Tensor, teacher_forcing_ratio: float = 0.5
    ) -> Tensor:
        return self._translate((src, src_len), trg, teacher_forcing_ratio, self.create_mask(src))

    def _create_probe_source(self, probe: Probe) -> tuple[Tensor, ...]:
        return super()._create_probe_source(probe)[0] + self.src_pad_idx, probe.create_lengths()
