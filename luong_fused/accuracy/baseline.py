"""The demo's eager PyTorch baselines, with their projections hoisted out of the loop. The benchmarks extend them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .. import reference
from ..decoding.state import DecoderState
from ..modules import AttentionalState, AttentionDecoder, LuongAttention


class ProjectedMemory(NamedTuple):
    """The operands of the attention that do not depend on the query."""

    keys: Tensor
    values: Tensor
    padding_mask: Tensor | None  # [B, 1, S], True at padding
    query_weight: Tensor | None = None
    v: Tensor | None = None  # None for a dot-product score


class EagerState(NamedTuple):
    """Each field is [B, beam, width]."""

    feedback: Tensor
    hidden: Tensor
    cell: Tensor


class DecoderWeights(NamedTuple):
    lstm_parameters: Sequence[Tensor]
    output_weight: Tensor | None


type AttentionStep = Callable[[Tensor], tuple[Tensor, Tensor | None]]
type AttentionFunction = Callable[[Tensor, ProjectedMemory], tuple[Tensor, Tensor | None]]
type StepFunction = Callable[[Tensor, EagerState, DecoderWeights, ProjectedMemory], tuple[Tensor, EagerState]]


def create_padding_mask(sequences: Tensor, lengths: Tensor) -> Tensor:
    """Return the [B, 1, S] mask of `sequences`, [B, S, width], which is True at padding."""
    return torch.arange(sequences.shape[1], device=sequences.device) >= lengths[:, None, None]


def project_memory(
    score: str, memory: Tensor, padding_mask: Tensor | None, parameters: Sequence[Tensor]
) -> ProjectedMemory:
    if score == "dot":
        return ProjectedMemory(memory, memory, padding_mask)
    if score == "general":
        return ProjectedMemory(linear(memory, parameters[0]), memory, padding_mask)
    if score == "additive":
        return ProjectedMemory(memory, memory, padding_mask, v=parameters[0])
    (weight, v), width = parameters, memory.shape[2]
    return ProjectedMemory(linear(memory, weight[:, -width:]), memory, padding_mask, weight[:, :-width].contiguous(), v)


def compute_weights(query: Tensor, memory: ProjectedMemory) -> Tensor:
    """Return the [B, T, S] attention weights of `query`, [B, T, Q]."""
    query = query if memory.query_weight is None else linear(query, memory.query_weight)
    if memory.v is None:
        scores = torch.bmm(query, memory.keys.mT)
    else:
        hidden = torch.tanh(query[:, :, None] + memory.keys[:, None])
        # torch.compile fuses a multiply and a sum with the tanh; eager PyTorch is faster with a GEMM.
        scores = (hidden * memory.v).sum(-1) if torch.compiler.is_compiling() else hidden @ memory.v
    return (scores if memory.padding_mask is None else scores.masked_fill(memory.padding_mask, -torch.inf)).softmax(-1)


def compute_attention(query: Tensor, memory: ProjectedMemory) -> tuple[Tensor, Tensor]:
    weights = compute_weights(query, memory)
    return torch.bmm(weights, memory.values), weights


def run_single_call(
    score: str,
    query: Tensor,
    memory: Tensor,
    padding_mask: Tensor | None,
    parameters: Sequence[Tensor],
    attention: AttentionFunction = compute_attention,
) -> tuple[Tensor, Tensor | None]:
    """Attend once. The general score projects whichever of `query` and `memory` has fewer rows."""
    if score == "general" and query.shape[1] <= memory.shape[1]:
        return attention(query @ parameters[0], ProjectedMemory(memory, memory, padding_mask))
    return attention(query, project_memory(score, memory, padding_mask, parameters))


def bind_memory(memory: ProjectedMemory, attention: AttentionFunction = compute_attention) -> AttentionStep:
    return lambda query: attention(query, memory)


def run_dependent_steps(step: AttentionStep, inputs: Tensor) -> Tensor:
    """Return the stacked contexts. Query `t` is `inputs[t]` plus 0.1 times context `t - 1`."""
    contexts: list[Tensor] = []
    for query in inputs.unbind():
        if contexts:
            previous, width = contexts[-1], query.shape[-1]
            if previous.shape[-1] != width:
                previous = nn.functional.pad(previous, (0, width - previous.shape[-1]))  # a negative pad truncates
            query = torch.add(query, previous, alpha=0.1)
        contexts.append(step(query)[0])
    return torch.stack(contexts)


def run_lstm_cell(step_input: Tensor, state: EagerState, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    cell_input = torch.cat([step_input, state.feedback], 2).flatten(0, 1)
    previous = state.hidden.flatten(0, 1), state.cell.flatten(0, 1)
    # torch.lstm_cell is one fused kernel on a GPU, but torch.compile optimises the formula better.
    hidden, cell = (
        reference.lstm_cell(cell_input, *previous, *parameters)
        if torch.compiler.is_compiling()
        else torch.lstm_cell(cell_input, previous, *parameters)
    )
    return hidden.view(state.hidden.shape), cell.view(state.hidden.shape)


def compute_output(hidden: Tensor, context: Tensor, output_weight: Tensor | None) -> Tensor:
    if output_weight is None:
        return torch.cat([hidden, context], 2)
    return linear(torch.cat([context, hidden], 2), output_weight).tanh()


def run_input_feeding_step(
    step_input: Tensor, state: EagerState, decoder: DecoderWeights, memory: ProjectedMemory
) -> tuple[Tensor, EagerState]:
    hidden, cell = run_lstm_cell(step_input, state, decoder.lstm_parameters)
    context, weights = compute_attention(hidden, memory)
    return weights, EagerState(compute_output(hidden, context, decoder.output_weight), hidden, cell)


def create_decoder(attention: LuongAttention) -> AttentionDecoder:
    """Return an input-feeding decoder with one LSTM cell. Its inputs and outputs are as wide as the queries."""
    width = attention.query_size
    cell = nn.LSTMCell(2 * width, width)
    return AttentionDecoder(cell, attention, AttentionalState(width, attention.memory_size, width))


class EagerDecoder:
    """A decoder of `create_decoder` in eager PyTorch, on the same parameters. `beam_search` accepts it too."""

    batch_first = True

    def __init__(self, decoder: AttentionDecoder, step_function: StepFunction = run_input_feeding_step) -> None:
        assert isinstance(decoder.attention, LuongAttention)
        self._attention, self._step_function = decoder.attention, step_function
        output_weight = None if decoder.attentional_state is None else decoder.attentional_state.output.weight
        self._weights = DecoderWeights(tuple(decoder.cells.parameters()), output_weight)
        self._feedback_width = self._attention.query_size

    def _create_step(
        self, memory: Tensor, lengths: Tensor
    ) -> Callable[[Tensor, EagerState | None], tuple[Tensor, EagerState]]:
        attention, padding_mask = self._attention, create_padding_mask(memory, lengths)
        projected = project_memory(attention.score, memory, padding_mask, list(attention.parameters()))

        def run_step(step_input: Tensor, state: EagerState | None) -> tuple[Tensor, EagerState]:
            if state is None:
                # The initial state requires a gradient as later states do, so that one compiled graph serves all steps.
                state = EagerState._make(
                    step_input.new_zeros(*step_input.shape[:2], width, requires_grad=torch.is_grad_enabled())
                    for width in (self._feedback_width, attention.query_size, attention.query_size)
                )
            return self._step_function(step_input, state, self._weights, projected)

        return run_step

    def _run_steps(self, inputs: Tensor, memory: Tensor, lengths: Tensor) -> tuple[list[EagerState], Tensor]:
        run_step, state, states, all_weights = self._create_step(memory, lengths), None, [], []
        for step_input in inputs.transpose(0, 1).contiguous().unsqueeze(2).unbind():
            weights, state = run_step(step_input, state)
            states.append(state)
            all_weights.append(weights)
        return states, torch.cat(all_weights, 1)

    def __call__(self, inputs: Tensor, memory: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        states, weights = self._run_steps(inputs, memory, lengths)
        return torch.cat([state.feedback for state in states], 1), weights

    def bind(
        self, memory: Tensor, lengths: Tensor, **_: object
    ) -> Callable[[Tensor, DecoderState | None], tuple[Tensor, Tensor, DecoderState]]:
        run_step = self._create_step(memory, lengths)

        def run_search_step(step_input: Tensor, state: DecoderState | None) -> tuple[Tensor, Tensor, DecoderState]:
            previous = None
            if state is not None:
                (hidden,), (cell,) = cast("tuple[tuple[Tensor], tuple[Tensor]]", (state.hidden, state.cell))
                previous = EagerState(cast("Tensor", state.output), hidden, cell)
            weights, current = run_step(step_input, previous)
            return current.feedback, weights, DecoderState((current.hidden,), (current.cell,), current.feedback)

        return run_search_step
