"""The decoder of clovaai/deep-text-recognition-benchmark, its forks and their cells, for `fuse`."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..core import runtime
from ..decoding.config import DecoderConfig
from ..decoding.inputs import DecoderOutput
from .machinery.base import AFFINE, EMBEDDING, LINEAR, Described, Part, Replacement, fused, require
from .machinery.decoders import DecoderReplacement, decode_greedily, embed_tokens, require_large_projection
from .machinery.probe import Probe
from .machinery.scores import get_score_vector

_CONFIG = DecoderConfig("context", attends_first=True, feedback_first=True, need_weights=False)


class AttentionCell(Replacement):
    _attributes = "rnn"
    _bypassed = {"i2h": LINEAR, "score": AFFINE}
    _called = ("h2h",)
    i2h: nn.Linear
    h2h: nn.Linear
    score: nn.Linear
    rnn: nn.LSTMCell

    @fused
    def forward(self, prev_hidden: Sequence[Tensor], batch_H: Tensor, char_onehots: Tensor) -> tuple[object, Tensor]:
        inputs, weights = self._create_cell_input(prev_hidden[0], batch_H, char_onehots)
        return self.rnn(inputs, prev_hidden), weights.unsqueeze(2)

    def _create_cell_input(self, hidden: Tensor, memory: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Return [context; embedded], and the weights."""
        require(hidden.shape[:-1] == memory.shape[:1])
        context, weights = self._attend(self._call_linear("h2h", hidden), memory, at_once=True)
        return torch.cat([context, embedded], 1), weights

    def _describe(self, memory: Tensor) -> Described:
        return Described(
            memory, projections=lambda _: Projections(None, self.i2h.weight, v=get_score_vector(self.score))
        )

    def _create_probe_state(self, probe: Probe) -> object:
        return tuple(probe.create_normal(self.rnn.hidden_size) for _ in range(2))

    def _run_probe(self, probe: Probe) -> object:
        width, state = self.i2h.in_features, self._create_probe_state(probe)
        return self(state, probe.create_memory(width), probe.create_normal(self.rnn.input_size - width))


class AttentionGRUCell(AttentionCell):
    """PaddleOCR2Pytorch's."""

    _probe_dtype = torch.float32  # the original casts its inputs to it

    @fused
    def forward(self, prev_hidden: Tensor, batch_H: Tensor, char_onehots: Tensor) -> tuple[object, Tensor]:  # type: ignore[override]
        inputs, weights = self._create_cell_input(prev_hidden, batch_H, char_onehots.float())
        return (self.rnn(inputs, prev_hidden),) * 2, weights.unsqueeze(1)

    def _create_probe_state(self, probe: Probe) -> object:
        return probe.create_normal(self.rnn.hidden_size)


class _Recogniser(DecoderReplacement):
    _attention_name, _cells_name, _query_name = "attention_cell", "attention_cell.rnn", "attention_cell.h2h"
    _attention_class: ClassVar[type[AttentionCell]] = AttentionCell
    _bypassed = {_query_name: AFFINE, _cells_name: Part(nn.LSTMCell)}
    _generator_name = "generator"
    _class_count_name: ClassVar[str] = "num_classes"
    _probe_dtype = torch.float32  # the originals' states have no other
    hidden_size: int

    def _get_embedding(self) -> nn.Embedding | None:
        """Return None for one-hot inputs."""
        return None

    def _get_key_layer(self) -> nn.Linear:
        return cast(AttentionCell, runtime.get_submodule(self, self._attention_name)).i2h

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        if (embedding := self._get_embedding()) is not None:
            return embed_tokens(embedding, tokens)
        zeros = tokens.new_zeros(*tokens.shape, getattr(self, self._class_count_name), dtype=torch.float32)
        return zeros.scatter_(-1, tokens.long().unsqueeze(-1), 1)

    def _decode(
        self, memory: Tensor, tokens: Tensor | None, step_count: int, is_greedy: bool, need_outputs: bool = False
    ) -> tuple[Tensor, DecoderOutput | None]:
        """Return what `decode_greedily` does. Greedy decoding reads one column of `tokens`, and None means zeros."""
        generator, width = runtime.get_submodule(self, self._generator_name), self.hidden_size
        if is_greedy:
            require_large_projection(memory, self._get_key_layer())
            is_plain = runtime.is_unmodified_module(generator, nn.Linear)  # the original calls it at each step
            require(is_plain, f"{self._generator_name} has hooks, or is not a plain Linear")
        tokens = memory.new_zeros(memory.shape[0], 1, dtype=torch.long) if tokens is None else tokens
        known_count = 1 if is_greedy else step_count
        require(step_count > 0 and tokens.shape[:-1] == memory.shape[:1] and tokens.shape[1] >= known_count)
        zeros = memory.new_zeros(memory.shape[0], width, dtype=torch.float32)
        return decode_greedily(
            self._create_call(_CONFIG, {"hidden0": zeros}, memory),
            self._embed_tokens(tokens[:, :known_count].to(memory.device)),
            [is_greedy] * (step_count - 1),
            self._embed_tokens,
            lambda _, outputs, __: generator(outputs[..., :width].contiguous().float()),
            need_outputs=need_outputs,
            token_layers=None if need_outputs else (self._get_embedding(), generator),
        )

    def _create_probe_arguments(self, probe: Probe) -> tuple[Tensor, Tensor]:
        """Return a memory and a text."""
        width = self._get_key_layer().in_features
        return probe.create_memory(width), probe.create_tokens(getattr(self, self._class_count_name), 2)


class Attention(_Recogniser):
    _attributes, _branch_count = "generator hidden_size num_classes", 3

    @fused
    def forward(self, batch_H: Tensor, text: Tensor, is_train: bool = True, batch_max_length: int = 25) -> Tensor:
        return self._compute_logits(batch_H, text, is_train, batch_max_length + 1)

    def _compute_logits(self, memory: Tensor, text: Tensor, is_train: bool, step_count: int) -> Tensor:
        tokens = text if is_train else self._get_start_tokens(text, memory.shape[0])
        logits = self._decode(memory, tokens, step_count, not is_train)[0]
        return logits if is_train else logits.float()

    def _get_start_tokens(self, text: Tensor, batch_size: int) -> Tensor | None:
        return None

    def _run_probe(self, probe: Probe) -> object:
        memory, text = self._create_probe_arguments(probe)
        return [self(memory, text, is_train, probe.step_count - 1) for is_train in (True, False)]


class EmbeddingAttention(Attention):
    """A fork with an embedding. In greedy decoding, `text[0]` is the start token."""

    _known_as, _class_count_name = "Attention", "num_class"
    _attributes = "generator hidden_size num_class"
    _bypassed = {**Attention._bypassed, "char_embeddings": EMBEDDING}
    char_embeddings: nn.Embedding

    def _get_embedding(self) -> nn.Embedding:
        return self.char_embeddings

    def _get_start_tokens(self, text: Tensor, batch_size: int) -> Tensor:
        return text[0].expand(batch_size).unsqueeze(1)

    def _run_probe(self, probe: Probe) -> object:
        (memory, text), length = self._create_probe_arguments(probe), probe.step_count - 1
        return self(memory, text, True, length), self(memory, text[:, 0], False, length)


class TrainingModeAttention(EmbeddingAttention):
    """The same, where `training` selects teacher forcing."""

    _attributes = f"{EmbeddingAttention._attributes} training"

    @fused
    def forward(self, batch_H: Tensor, text: Tensor, max_label_length: int = 25) -> Tensor:  # type: ignore[override]
        return self._compute_logits(batch_H, text, self.training, max_label_length + 1)

    def _run_probe(self, probe: Probe) -> object:
        memory, text = self._create_probe_arguments(probe)
        return self(memory, text if self.training else text[:, 0], probe.step_count - 1)


class AttentionHead(_Recogniser):
    """PaddleOCR2Pytorch's recognition head."""

    _attention_class = AttentionGRUCell
    _attributes, _operations, _branch_count = Attention._attributes, "type", 4
    _bypassed = {**_Recogniser._bypassed, _Recogniser._cells_name: Part(nn.GRUCell)}

    @fused
    def forward(self, inputs: Tensor, targets: Tensor | None = None, batch_max_length: int = 25) -> Tensor:
        return self._decode(inputs, targets, batch_max_length, targets is None)[0]

    def _run_probe(self, probe: Probe) -> object:
        memory, text = self._create_probe_arguments(probe)
        return [self(memory, targets, probe.step_count) for targets in (text, None)]


class TableAttentionHead(_Recogniser):
    """PaddleOCR2Pytorch's table head, which always decodes greedily."""

    _attention_name, _attention_class = "structure_attention_cell", AttentionGRUCell
    _cells_name, _query_name = f"{_attention_name}.rnn", f"{_attention_name}.h2h"
    _generator_name, _class_count_name = "structure_generator", "elem_num"
    _attributes = (
        "structure_generator hidden_size elem_num max_elem_length training loc_type loc_generator loc_fea_trans"
    )
    _operations, _branch_count = "type int prod as_tensor NotImplementedError", 5
    _bypassed = {_query_name: AFFINE, _cells_name: Part(nn.GRUCell)}
    loc_fea_trans: nn.Module
    loc_generator: nn.Module
    max_elem_length: int

    @fused
    def forward(self, inputs: Sequence[Tensor], targets: object = None) -> dict[str, Tensor]:
        require(inputs[-1].dim() >= 3 and (targets is None or not self.training))
        memory = inputs[-1] if inputs[-1].dim() == 3 else inputs[-1].flatten(2).mT
        logits, result = self._decode(memory, None, self.max_elem_length + 1, True, need_outputs=True)
        features = cast(DecoderOutput, result).outputs[..., : self.hidden_size]
        if self.loc_type != 1:
            features = torch.cat([features, self.loc_fea_trans(memory.mT).mT], 2)
        return {"structure_probs": logits.softmax(-1), "loc_preds": self.loc_generator(features).sigmoid()}

    def _run_probe(self, probe: Probe) -> object:
        memory, text = self._create_probe_arguments(probe)
        # The layer that maps positions to steps takes only one source length.
        self.max_elem_length, self.loc_fea_trans = probe.step_count - 1, nn.AdaptiveAvgPool1d(probe.step_count)
        image = probe.create_normal(memory.shape[2], 2, 3)
        return self([image, memory]), self([image], None if self.training else text)
