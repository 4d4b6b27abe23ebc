"""The eager PyTorch baselines that only the benchmarks need: location attention, and the decoder's other forms."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, linear

from luong_fused import AttentionalState, AttentionDecoder, Location, LocationAttention, LuongAttention
from luong_fused.accuracy import baseline
from luong_fused.accuracy.baseline import DecoderWeights, EagerState, ProjectedMemory

type LocationStep = Callable[[Tensor, Tensor, ProjectedMemory, Location], tuple[Tensor, Tensor]]


def compute_location_term(history: Tensor, filters: Tensor, weight: Tensor) -> Tensor:
    """Return the [B, S, A] term for `history`, [B, I, S]."""
    return linear(conv1d(history, filters, padding=filters.shape[2] // 2).mT, weight)


def add_to_keys(memory: ProjectedMemory, term: Tensor) -> ProjectedMemory:
    return ProjectedMemory(memory.keys + term, memory.values, memory.padding_mask, memory.query_weight, memory.v)


def run_location_step(
    query: Tensor, history: Tensor, memory: ProjectedMemory, location: Location
) -> tuple[Tensor, Tensor]:
    term = compute_location_term(history, location.filters, location.weight)
    return baseline.compute_attention(query, add_to_keys(memory, term))


def bind_location(
    layer: LocationAttention, memory: Tensor, padding_mask: Tensor | None, step: LocationStep = run_location_step
) -> baseline.AttentionStep:
    """Return a step that updates its own history, on the parameters of `layer`."""
    projected = baseline.project_memory("concat", memory, padding_mask, (layer.weight, layer.v))
    location = Location(layer.filters, layer.location_weight)
    history = memory.new_zeros(len(memory), layer.filters.shape[1], memory.shape[1])

    def run_step(query: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal history
        context, weights = step(query, history, projected, location)
        if layer.history == "both":
            history = torch.cat([weights, history[:, 1:] + weights], 1)
        else:
            history = weights if layer.history == "last" else history + weights
        return context, weights

    return run_step


def create_decoder(
    attention: LuongAttention, style: str, has_output_projection: bool = True, has_gru: bool = False
) -> AttentionDecoder:
    """Return a decoder as wide as the queries, with one LSTM cell or, in style "luong", an `nn.LSTM` or `nn.GRU`."""
    if style == "input-feeding":
        return baseline.create_decoder(attention)
    width, memory_width = attention.query_size, attention.memory_size
    cells = (
        (nn.GRU if has_gru else nn.LSTM)(width, width, batch_first=True)
        if style == "luong"
        else nn.LSTMCell(width + memory_width, width)
    )
    output_projection = AttentionalState(width, memory_width, width) if has_output_projection else None
    return AttentionDecoder(cells, attention, output_projection, style)


def _run_context_feeding_step(
    step_input: Tensor, state: EagerState, decoder: DecoderWeights, memory: ProjectedMemory
) -> tuple[Tensor, EagerState]:
    hidden, cell = baseline.run_lstm_cell(step_input, state, decoder.lstm_parameters)
    context, weights = baseline.compute_attention(hidden, memory)
    return weights, EagerState(context, hidden, cell)


def _run_bahdanau_step(
    step_input: Tensor, state: EagerState, decoder: DecoderWeights, memory: ProjectedMemory
) -> tuple[Tensor, EagerState]:
    context, weights = baseline.compute_attention(state.hidden, memory)
    cell_state = EagerState(context, state.hidden, state.cell)
    hidden, cell = baseline.run_lstm_cell(step_input, cell_state, decoder.lstm_parameters)
    return weights, EagerState(context, hidden, cell)


def _attend_after_rnn(
    score: str,
    hiddens: Tensor,
    memory: Tensor,
    padding_mask: Tensor,
    parameters: Sequence[Tensor],
    output_weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    contexts, weights = baseline.run_single_call(score, hiddens, memory, padding_mask, parameters)
    assert weights is not None
    return baseline.compute_output(hiddens, contexts, output_weight), weights


def compile_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    torch.compiler.reset()  # earlier cases would count towards the recompilation limit
    return torch.compile(function, dynamic=False)


class BaselineDecoder(baseline.EagerDecoder):
    """A decoder of `create_decoder` in any style. `unroll` and the searches need input feeding."""

    def __init__(self, decoder: AttentionDecoder, is_compiled: bool = False) -> None:
        other_steps = {"context-feeding": _run_context_feeding_step, "bahdanau": _run_bahdanau_step}
        step = other_steps.get(decoder.style, baseline.run_input_feeding_step)
        super().__init__(decoder, compile_function(step) if is_compiled else step)
        self._attend_after_rnn = compile_function(_attend_after_rnn) if is_compiled else _attend_after_rnn
        self._style, self._rnn = decoder.style, decoder.cells
        if decoder.style != "input-feeding":
            self._feedback_width = self._attention.memory_size

    def __call__(
        self, inputs: Tensor, memory: Tensor, lengths: Tensor, input_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        attention, output_weight = self._attention, self._weights.output_weight
        if self._style == "input-feeding":
            outputs, weights = super().__call__(inputs, memory, lengths)
        elif self._style == "luong":
            padding_mask, parameters = baseline.create_padding_mask(memory, lengths), list(attention.parameters())
            outputs, weights = self._attend_after_rnn(
                attention.score, self._rnn(inputs)[0], memory, padding_mask, parameters, output_weight
            )
        else:
            states, weights = self._run_steps(inputs, memory, lengths)
            hiddens = torch.cat([state.hidden for state in states], 1)
            contexts = torch.cat([state.feedback for state in states], 1)
            outputs = baseline.compute_output(hiddens, contexts, output_weight)
        if input_lengths is None:
            return outputs, weights
        is_padding = baseline.create_padding_mask(inputs, input_lengths).mT
        return outputs.masked_fill(is_padding, 0), weights.masked_fill(is_padding, 0)

    def unroll(
        self,
        step_input: Tensor,
        memory: Tensor,
        next_input: Callable[[int, Tensor], Tensor],
        steps: int,
        *,
        lengths: Tensor,
    ) -> tuple[Tensor, Tensor]:
        run_step, state, outputs, all_weights = self._create_step(memory, lengths), None, [], []
        for t in range(steps):
            weights, state = run_step(step_input.unsqueeze(1), state)
            outputs.append(state.feedback)
            all_weights.append(weights)
            if t + 1 < steps:
                step_input = next_input(t, state.feedback.detach().squeeze(1))
        return torch.cat(outputs, 1), torch.cat(all_weights, 1)

    @torch.no_grad()
    def decode_greedily(
        self, memory: Tensor, embed: nn.Module, project: nn.Module, start: int, end: int, steps: int, lengths: Tensor
    ) -> Tensor:
        """Return the [B, length] tokens of a minimal argmax loop, which keeps no scores and pads no finished row."""
        run_step, state, all_tokens = self._create_step(memory, lengths), None, []
        tokens = torch.full((len(memory), 1), start, device=memory.device)
        has_ended = torch.zeros_like(tokens, dtype=torch.bool)
        for _ in range(steps):
            _, state = run_step(embed(tokens), state)
            all_tokens.append(tokens := project(state.feedback).argmax(2))
            if has_ended.logical_or_(tokens == end).all():
                break
        return torch.cat(all_tokens, 1)


type Decoder = AttentionDecoder | BaselineDecoder
