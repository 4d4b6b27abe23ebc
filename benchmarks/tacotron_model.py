"""A look-alike of the decoder of NVIDIA/tacotron2, which no package ships.

It has the original's names and arguments, by which `fuse` knows it, and likewise keeps its state in attributes.
"""

import contextlib
import io
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from .released_models import MEL_COUNT, Released, Sizes, get_method
from .workloads import Workload

type Outputs = tuple[Tensor, Tensor, Tensor]  # the frames, the gates and the attention weights


class LinearWrapper(nn.Module):
    def __init__(self, input_width: int, output_width: int, bias: bool = False) -> None:
        super().__init__()
        self.linear_layer = nn.Linear(input_width, output_width, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear_layer(inputs)


class ConvolutionWrapper(nn.Module):
    def __init__(self, channel_count: int, size: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(2, channel_count, size, padding=size // 2, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.conv(inputs)


class LocationTerm(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        channel_count, _, size = workload.filters
        self.location_conv = ConvolutionWrapper(channel_count, size)
        self.location_dense = LinearWrapper(channel_count, workload.attention_width)

    def forward(self, history: Tensor) -> Tensor:
        return self.location_dense(self.location_conv(history).mT)


class Attention(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.query_layer = LinearWrapper(workload.query_width, workload.attention_width)
        self.memory_layer = LinearWrapper(workload.memory_width, workload.attention_width)
        self.v, self.location_layer = LinearWrapper(workload.attention_width, 1), LocationTerm(workload)
        self.score_mask_value = -torch.inf

    def forward(
        self, query: Tensor, memory: Tensor, keys: Tensor, history: Tensor, padding: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        scores = self.v((self.query_layer(query)[:, None] + self.location_layer(history) + keys).tanh())[..., 0]
        if padding is not None:
            scores.data.masked_fill_(padding, self.score_mask_value)
        weights = scores.softmax(1)
        return (weights[:, None] @ memory)[:, 0], weights


class Prenet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = LinearWrapper(MEL_COUNT, width), LinearWrapper(width, width)

    def forward(self, frames: Tensor) -> Tensor:
        return dropout(self.second(dropout(self.first(frames).relu())).relu())  # in eval mode too


class Decoder(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width, memory_width = workload.query_width, workload.memory_width
        self.n_mel_channels, self.n_frames_per_step, self.max_decoder_steps = MEL_COUNT, 1, workload.steps
        self.p_attention_dropout = self.p_decoder_dropout = 0.1
        self.gate_threshold = 1.0  # so that random weights end no utterance
        self.prenet, self.attention_layer = Prenet(width // 4), Attention(workload)
        self.attention_rnn = nn.LSTMCell(width // 4 + memory_width, width)
        self.decoder_rnn = nn.LSTMCell(width + memory_width, width)
        self.linear_projection = LinearWrapper(width + memory_width, MEL_COUNT, bias=True)
        self.gate_layer = LinearWrapper(width + memory_width, 1, bias=True)

    def get_go_frame(self, memory: Tensor) -> Tensor:
        return memory.new_zeros(len(memory), self.n_mel_channels)

    def initialize_decoder_states(self, memory: Tensor, mask: Tensor | None) -> None:
        batch_size, source_length, memory_width = memory.shape
        zeros = memory.new_zeros(batch_size, self.attention_rnn.hidden_size)
        self.attention_hidden = self.attention_cell = self.decoder_hidden = self.decoder_cell = zeros
        self.attention_weights = self.attention_weights_cum = memory.new_zeros(batch_size, source_length)
        self.attention_context = memory.new_zeros(batch_size, memory_width)
        self.memory, self.processed_memory, self.mask = memory, self.attention_layer.memory_layer(memory), mask

    def parse_decoder_inputs(self, frames: Tensor) -> Tensor:
        return frames.permute(2, 0, 1)

    def parse_decoder_outputs(
        self, frames: Sequence[Tensor], gates: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> Outputs:
        return torch.stack([*frames], 2), torch.stack([*gates], 1), torch.stack([*weights], 1)

    def run_step(self, inputs: Tensor) -> Outputs:
        state = self.attention_hidden, self.attention_cell
        hidden, self.attention_cell = self.attention_rnn(torch.cat([inputs, self.attention_context], 1), state)
        query = self.attention_hidden = dropout(hidden, self.p_attention_dropout, self.training)
        history = torch.stack([self.attention_weights, self.attention_weights_cum], 1)
        context, weights = self.attention_layer(query, self.memory, self.processed_memory, history, self.mask)
        self.attention_context, self.attention_weights = context, weights
        self.attention_weights_cum = self.attention_weights_cum + weights
        state = self.decoder_hidden, self.decoder_cell
        hidden, self.decoder_cell = self.decoder_rnn(torch.cat([query, context], 1), state)
        self.decoder_hidden = dropout(hidden, self.p_decoder_dropout, self.training)
        features = torch.cat([self.decoder_hidden, context], 1)
        return self.linear_projection(features), self.gate_layer(features), weights

    def forward(self, memory: Tensor, decoder_inputs: Tensor, memory_lengths: Tensor) -> Outputs:
        inputs = self.prenet(torch.cat([self.get_go_frame(memory)[None], self.parse_decoder_inputs(decoder_inputs)]))
        positions = torch.arange(0, memory_lengths.max().item(), out=memory_lengths.new_zeros(0))
        self.initialize_decoder_states(memory, positions >= memory_lengths[:, None])
        frames, gates, weights = zip(*[self.run_step(row) for row in inputs[:-1]], strict=True)
        return self.parse_decoder_outputs(frames, torch.stack(gates)[..., 0].unbind(), weights)

    def inference(self, memory: Tensor) -> Outputs:
        self.initialize_decoder_states(memory, None)
        steps = [self.run_step(self.prenet(self.get_go_frame(memory)))]
        while not steps[-1][1].data.sigmoid() > self.gate_threshold:
            if len(steps) == self.max_decoder_steps:
                print("Warning! Reached max decoder steps")
                break
            steps.append(self.run_step(self.prenet(steps[-1][0])))
        return self.parse_decoder_outputs(*zip(*steps, strict=True))


def create_nvidia_tacotron(sizes: Sizes) -> Released:
    memory, frames, lengths = sizes.memory(), sizes.normal(MEL_COUNT, sizes.workload.steps), sizes.lengths()

    def synthesise_utterance(model: nn.Module) -> object:
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):  # it prints at the step limit
            return get_method(model, "inference")(memory[:1])

    model = sizes.move_model(Decoder(sizes.workload))
    return Released(model, lambda model: model(memory, frames, lengths), synthesise_utterance)
