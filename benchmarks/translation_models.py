"""Look-alikes of the decoders of PyTorch's translation tutorial, bentrevett/pytorch-seq2seq and fairseq's LSTM.

They have the originals' names and arguments, by which `fuse` knows them, and do the same work at each step.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .released_models import BEAM, PAD, Released, Sizes

MAX_LENGTH, SOS_token = 10, 2  # the tutorial's decoder reads both from its module

type CachedState = dict[str, Tensor]
type IncrementalState = dict[str, CachedState]


class BahdanauAttention(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.Wa, self.Ua, self.Va = (nn.Linear(hidden_size, size) for size in (hidden_size, hidden_size, 1))

    def forward(self, query: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        weights = self.Va(torch.tanh(self.Wa(query) + self.Ua(keys))).mT.softmax(2)
        return weights @ keys, weights


class AttnDecoderRNN(nn.Module):
    def __init__(self, width: int, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(vocabulary_size, width), nn.Dropout(0.1)
        self.attention, self.gru = BahdanauAttention(width), nn.GRU(2 * width, width, batch_first=True)
        self.out = nn.Linear(width, vocabulary_size)

    def forward(
        self, encoder_outputs: Tensor, encoder_hidden: Tensor, target_tensor: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens = encoder_outputs.new_full((len(encoder_outputs),), SOS_token, dtype=torch.long)
        hidden, logits, alignments = encoder_hidden, [], []
        for step in range(MAX_LENGTH):
            context, weights = self.attention(hidden.transpose(0, 1), encoder_outputs)
            output, hidden = self.gru(torch.cat([self.dropout(self.embedding(tokens[:, None])), context], 2), hidden)
            logits.append(self.out(output))
            alignments.append(weights)
            tokens = logits[-1].detach()[:, 0].argmax(1) if target_tensor is None else target_tensor[:, step]
        return torch.cat(logits, 1).log_softmax(2), hidden, torch.cat(alignments, 1)


def create_tutorial_decoder(sizes: Sizes) -> Released:
    """It takes `MAX_LENGTH` steps, whatever the workload's count."""
    width = sizes.workload.query_width
    arguments = sizes.normal(sizes.workload.source, width).requires_grad_(), sizes.normal(width)[None]
    target = torch.randint(sizes.vocabulary, (sizes.workload.batch, MAX_LENGTH), device=sizes.device)
    return Released(
        sizes.move_model(AttnDecoderRNN(width, sizes.vocabulary)),
        lambda model: model(*arguments, target),
        torch.no_grad()(lambda model: model(*arguments)),
    )


class Encoder(nn.Module):
    """It has no recurrence, so that the decoder takes most of the time."""

    def __init__(self, vocabulary_size: int, memory_width: int, width: int) -> None:
        super().__init__()
        self.embedding, self.bridge = nn.Embedding(vocabulary_size, memory_width), nn.Linear(memory_width, width)

    def forward(self, source: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        memory = self.embedding(source)
        return memory, self.bridge(memory[0]).tanh()


class Attention(nn.Module):
    def __init__(self, memory_width: int, width: int) -> None:
        super().__init__()
        self.attn_fc, self.v_fc = nn.Linear(width + memory_width, width), nn.Linear(width, 1, bias=False)

    def compute_scores(self, hidden: Tensor, memory: Tensor) -> Tensor:
        return self.v_fc(self.attn_fc(torch.cat([hidden.expand(len(memory), -1, -1), memory], 2)).tanh())[..., 0].T

    def forward(self, hidden: Tensor, encoder_outputs: Tensor) -> Tensor:
        return self.compute_scores(hidden, encoder_outputs).softmax(1)


class MaskedAttention(Attention):
    def forward(self, hidden: Tensor, encoder_outputs: Tensor, mask: Tensor) -> Tensor:  # type: ignore[override]
        return self.compute_scores(hidden, encoder_outputs).masked_fill(mask == 0, -1e10).softmax(1)


class Decoder(nn.Module):
    def __init__(self, vocabulary_size: int, memory_width: int, width: int, attention: Attention) -> None:
        super().__init__()
        self.output_dim, self.attention = vocabulary_size, attention
        self.embedding, self.dropout = nn.Embedding(vocabulary_size, width // 2), nn.Dropout(0.5)
        self.rnn = nn.GRU(width // 2 + memory_width, width)
        self.fc_out = nn.Linear(width + memory_width + width // 2, vocabulary_size)

    def forward(self, tokens: Tensor, hidden: Tensor, memory: Tensor, *mask: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.dropout(self.embedding(tokens))
        context = (self.attention(hidden, memory, *mask)[:, None] @ memory.transpose(0, 1))[:, 0]
        outputs, state = self.rnn(torch.cat([embedded, context], 1)[None], hidden[None])
        # The original synchronises with the device here too. Indices are equal even for the fake driver's NaNs.
        assert (outputs.argmax(2) == state.argmax(2)).all()
        return self.fc_out(torch.cat([state[0], context, embedded], 1)), state[0]


class Seq2Seq(nn.Module):
    def __init__(self, encoder: Encoder, decoder: Decoder, device: torch.device) -> None:
        super().__init__()
        self.encoder, self.decoder, self.device, self.src_pad_idx = encoder, decoder, device, PAD

    def decode(self, target: Tensor, ratio: float, memory: Tensor, hidden: Tensor, *mask: Tensor) -> Tensor:
        logits, tokens = torch.zeros(*target.shape, self.decoder.output_dim, device=self.device), target[0]
        for step in range(1, len(target)):
            step_logits, hidden = self.decoder(tokens, hidden, memory, *mask)
            logits[step], is_forced = step_logits, random.random() < ratio
            tokens = target[step] if is_forced else step_logits.argmax(1)
        return logits

    def forward(self, src: Tensor, trg: Tensor, teacher_forcing_ratio: float) -> Tensor:
        return self.decode(trg, teacher_forcing_ratio, *self.encoder(src))


class MaskedSeq2Seq(Seq2Seq):
    def create_mask(self, source: Tensor) -> Tensor:
        return source.T.ne(self.src_pad_idx)

    def forward(self, src: Tensor, src_len: Tensor, trg: Tensor, teacher_forcing_ratio: float = 0.5) -> Tensor:  # type: ignore[override]
        memory, hidden = self.encoder(src, src_len)
        return self.decode(trg, teacher_forcing_ratio, memory, hidden, self.create_mask(src))


def create_seq2seq(sizes: Sizes, is_masked: bool = False, teacher_forcing_ratio: float = 0.5) -> Released:
    widths, (source, target) = (sizes.workload.memory_width, sizes.workload.query_width), sizes.tokens()
    model_class, attention_class = (MaskedSeq2Seq, MaskedAttention) if is_masked else (Seq2Seq, Attention)
    decoder = Decoder(sizes.vocabulary, *widths, attention_class(*widths))
    arguments = (source.T, sizes.lengths(), target.T) if is_masked else (source.T, target.T)
    return Released(
        sizes.move_model(model_class(Encoder(sizes.vocabulary, *widths), decoder, torch.device(sizes.device))),
        lambda model: model(*arguments, teacher_forcing_ratio),
        torch.no_grad()(lambda model: model(*arguments, 0.0)),
    )


class AttentionLayer(nn.Module):
    def __init__(self, input_embed_dim: int, source_embed_dim: int, output_embed_dim: int, bias: bool = False) -> None:
        super().__init__()
        self.input_proj = nn.Linear(input_embed_dim, source_embed_dim, bias)
        self.output_proj = nn.Linear(input_embed_dim + source_embed_dim, output_embed_dim, bias)

    def forward(self, input: Tensor, source_hids: Tensor, encoder_padding_mask: Tensor | None) -> tuple[Tensor, Tensor]:
        scores = (source_hids * self.input_proj(input)).sum(2)
        if encoder_padding_mask is not None:
            scores = scores.float().masked_fill(encoder_padding_mask, -torch.inf).to(scores.dtype)
        weights = scores.softmax(0)
        return self.output_proj(torch.cat([(weights[..., None] * source_hids).sum(0), input], 1)).tanh(), weights


class FairseqDropout(nn.Module):
    def __init__(self, probability: float) -> None:
        super().__init__()
        self.p, self.apply_during_inference = probability, False

    def forward(self, inputs: Tensor) -> Tensor:
        if self.p > 0 and (self.training or self.apply_during_inference):
            return nn.functional.dropout(inputs, self.p)
        return inputs


class LSTMDecoder(nn.Module):
    """It always has attention, and so it has fewer branches than the original."""

    def __init__(self, vocabulary_size: int, memory_width: int, width: int, output_width: int) -> None:
        super().__init__()
        self.hidden_size, self.num_layers, self.residuals, self.need_attn = width, 2, False, True
        self.embed_tokens, self.adaptive_softmax = nn.Embedding(vocabulary_size, width, PAD), None
        self.dropout_in_module, self.dropout_out_module = FairseqDropout(0.1), FairseqDropout(0.2)
        self.encoder_hidden_proj, self.encoder_cell_proj = (
            nn.Linear(memory_width, width) if memory_width != width else None for _ in range(2)
        )
        self.layers = nn.ModuleList([nn.LSTMCell(2 * width, width), nn.LSTMCell(width, width)])
        self.attention = AttentionLayer(width, memory_width, width)
        if output_width != width:
            self.additional_fc = nn.Linear(width, output_width)
        self.fc_out = nn.Linear(output_width, vocabulary_size)

    def get_cached_state(self, cache: IncrementalState) -> tuple[list[Tensor], list[Tensor], Tensor]:
        state = cache["cached_state"]
        return list(state["prev_hiddens"]), list(state["prev_cells"]), state["input_feed"]

    def set_incremental_state(self, cache: IncrementalState | None, key: str, state: CachedState) -> None:
        if cache is not None:
            cache[key] = state

    def extract_features(
        self,
        prev_output_tokens: Tensor,
        encoder_out: Sequence[Tensor],
        incremental_state: IncrementalState | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        tokens, memory, padding = prev_output_tokens, encoder_out[0], encoder_out[3]
        if incremental_state:
            tokens, (hiddens, cells, output) = tokens[:, -1:], self.get_cached_state(incremental_state)
        else:
            hiddens, cells = list(encoder_out[1]), list(encoder_out[2])
            output = memory.new_zeros(len(tokens), self.hidden_size)
            if self.encoder_hidden_proj is not None and self.encoder_cell_proj is not None:
                hiddens = [self.encoder_hidden_proj(hidden) for hidden in hiddens]
                cells = [self.encoder_cell_proj(cell) for cell in cells]
        outputs, alignments = [], []
        for embedded in self.dropout_in_module(self.embed_tokens(tokens)).unbind(1):
            inputs = torch.cat([embedded, output], 1)
            for index, layer in enumerate(self.layers):
                previous = hiddens[index]
                hiddens[index], cells[index] = layer(inputs, (previous, cells[index]))
                inputs = self.dropout_out_module(hiddens[index])
                inputs = inputs + previous if self.residuals else inputs
            attended, weights = self.attention(hiddens[-1], memory, padding)
            outputs.append(output := self.dropout_out_module(attended))
            alignments.append(weights.T)
        state = {"prev_hiddens": torch.stack(hiddens), "prev_cells": torch.stack(cells), "input_feed": output}
        self.set_incremental_state(incremental_state, "cached_state", state)
        features = torch.stack(outputs, 1)
        if hasattr(self, "additional_fc"):
            features = self.dropout_out_module(self.additional_fc(features))
        return features, torch.stack(alignments, 1) if self.need_attn and not self.training else None

    def forward(
        self, tokens: Tensor, encoder_out: Sequence[Tensor], incremental_state: IncrementalState | None = None
    ) -> tuple[Tensor, Tensor | None]:
        features, weights = self.extract_features(tokens, encoder_out, incremental_state)
        return self.fc_out(features), weights


def create_fairseq_decoder(sizes: Sizes, output_width: int | None = None) -> Released:
    workload, target = sizes.workload, sizes.tokens()[1][:, :-1]
    tensors = (
        sizes.memory().requires_grad_(),
        *(sizes.normal(2, workload.memory_width) for _ in range(2)),
        sizes.padding(),
    )
    encoder_out = [tensor.transpose(0, 1) for tensor in tensors]

    @torch.no_grad()
    def decode_incrementally(model: nn.Module) -> object:
        """Like fairseq's search, it gathers the encoder's outputs anew for each step's hypotheses."""
        order = torch.arange(workload.batch, device=sizes.device).repeat_interleave(BEAM)
        cache: IncrementalState = {}
        return [
            model(target[order, : step + 1], [tensor.index_select(1, order) for tensor in encoder_out], cache)
            for step in range(workload.steps)
        ]

    widths = workload.memory_width, workload.query_width, output_width or workload.query_width
    model = sizes.move_model(LSTMDecoder(sizes.vocabulary, *widths))
    return Released(model, lambda model: model(target, encoder_out), decode_incrementally)
