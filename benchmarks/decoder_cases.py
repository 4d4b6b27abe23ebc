"""The cases that time more than the attention: a decoder's training step, a search, and a location loop."""

import contextlib
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import luong_fused
from luong_fused.accuracy import baseline

from . import baselines, measure
from .baselines import BaselineDecoder, Decoder
from .case import (
    BenchmarkCase,
    Reference,
    Results,
    Runner,
    cast_to_float64,
    compute_float64_reference,
    create_training_runner,
    discard_results,
)
from .checking import EQUIVALENCE_TOLERANCE
from .providers import FORCED_LAUNCH_PROVIDERS
from .workloads import SEARCHES, CaseConfig

BEAM, START, END = 5, 0, 1
STYLES = {  # of each mode that times the decoder's ordinary call
    "decoder": "input-feeding",
    "input lengths": "input-feeding",
    "context-feeding": "context-feeding",
    "headless": "context-feeding",
    "bahdanau": "bahdanau",
    "luong decoder": "luong",
}


class _Batch:
    def __init__(self, config: CaseConfig, memory_width: int) -> None:
        torch.manual_seed(0)
        size, source_length = config.workload.batch, config.workload.source
        self.dtype = getattr(torch, config.dtype)
        self.memory = self.draw_normal(size, source_length, memory_width).requires_grad_(config.training)
        full_lengths = torch.full((size,), source_length, device=measure.DEVICE)
        self.lengths = self.draw_lengths(source_length) if config.padded else full_lengths

    def draw_lengths(self, max_length: int) -> Tensor:
        return torch.randint((max_length + 1) // 2, max_length + 1, self.memory.shape[:1], device=measure.DEVICE)

    def draw_normal(self, *shape: int) -> Tensor:
        return 0.2 * torch.randn(shape, device=measure.DEVICE, dtype=self.dtype)


def _create_decoder(config: CaseConfig) -> tuple[_Batch, luong_fused.AttentionDecoder]:
    width = config.workload.query_width
    memory_width = width if config.score == "dot" else config.workload.memory_width
    attention_width = config.workload.attention_width if config.score == "concat" else None
    batch, style = _Batch(config, memory_width), STYLES.get(config.mode, "input-feeding")
    attention = luong_fused.LuongAttention(config.score, width, memory_width, attention_width)
    decoder = baselines.create_decoder(attention, style, config.mode != "headless", config.has_gru)
    return batch, decoder.to(measure.DEVICE, batch.dtype)


def _select_model(decoder: luong_fused.AttentionDecoder, provider: str) -> Decoder:
    return decoder if provider == "decoder" else BaselineDecoder(decoder, is_compiled=provider == "compile")


def _create_token_layers(config: CaseConfig, dtype: torch.dtype) -> tuple[nn.Embedding, nn.Linear]:
    width, vocabulary = config.workload.query_width, config.vocabulary
    return (
        nn.Embedding(vocabulary, width, device=measure.DEVICE, dtype=dtype),
        nn.Linear(width, vocabulary, device=measure.DEVICE, dtype=dtype),
    )


def _force_launches(run: Runner, is_one_launch: bool) -> Runner:
    """A loop that does not fit one kernel, or that a graph captures, still takes separate launches."""
    from luong_fused.kernels import persistent_config  # imports Triton, which a CPU run does not need

    def run_with_limit() -> Results:
        limit = persistent_config.MAX_CYCLES_PER_PHASE
        persistent_config.MAX_CYCLES_PER_PHASE = math.inf if is_one_launch else -math.inf
        try:
            return run()
        finally:
            persistent_config.MAX_CYCLES_PER_PHASE = limit

    return run_with_limit


def create_decoder_case(config: CaseConfig) -> BenchmarkCase:
    """The provider "bind" steps through `decoder.bind`.

    Two are timed only for scale: "lstm alone" is `nn.LSTM` without attention, and "every step" omits `input_lengths`.
    """
    batch, decoder = _create_decoder(config)
    size, steps, width = config.workload.batch, config.workload.steps, config.workload.query_width
    inputs = batch.draw_normal(size, steps, width).requires_grad_()
    grad_output = batch.draw_normal(size, steps, width + batch.memory.shape[2] * (decoder.attentional_state is None))
    input_lengths = batch.draw_lengths(steps) if config.mode == "input lengths" else None
    leaves = {"inputs": inputs, "memory": batch.memory, **dict(decoder.named_parameters())}

    def run_bound_steps() -> Tensor:
        step, state, outputs = decoder.bind(batch.memory, lengths=batch.lengths), None, []
        for step_input in inputs.unbind(1):
            output, _, state = step(step_input, state)
            outputs.append(output)
        return torch.stack(outputs, 1)

    def create_forward(model: Decoder, input_lengths: Tensor | None) -> Callable[[], Tensor]:
        return lambda: model(inputs, batch.memory, lengths=batch.lengths, input_lengths=input_lengths)[0]

    def create_runner(provider: str) -> Runner:
        if provider == "lstm alone":
            # cuDNN's LSTM is fastest in float16, which takes as long as bfloat16 would.
            dtype = torch.float16 if config.dtype == "bfloat16" and inputs.is_cuda else inputs.dtype
            lstm = nn.LSTM(width, width, batch_first=True).to(inputs.device, dtype)
            sequence = inputs.detach().to(dtype).requires_grad_()
            lstm_leaves = {"inputs": sequence, **dict(lstm.named_parameters())}
            return discard_results(create_training_runner(lambda: lstm(sequence)[0], lstm_leaves, sequence.detach()))
        if provider == "every step":
            return discard_results(create_training_runner(create_forward(decoder, None), leaves, grad_output))
        if provider in FORCED_LAUNCH_PROVIDERS:
            return _force_launches(create_runner("decoder"), provider == "one launch")
        if provider == "bind":
            return create_training_runner(run_bound_steps, leaves, grad_output)
        forward = create_forward(_select_model(decoder, provider), input_lengths)
        return create_training_runner(forward, leaves, grad_output)

    others = {"decoder": ["lstm alone", "bind"], "input lengths": ["every step"]}.get(config.mode, [])
    others += FORCED_LAUNCH_PROVIDERS if config.mode == "decoder" and inputs.is_cuda else ()
    return BenchmarkCase(
        ["eager", "compile", *others, "decoder"],
        create_runner,
        lambda: compute_float64_reference(create_runner("eager"), [*leaves.values(), grad_output]),
    )


def create_unroll_case(config: CaseConfig) -> BenchmarkCase:
    """Scheduled sampling: half of the inputs are the true token, and the others the argmax of the previous logits."""
    batch, decoder = _create_decoder(config)
    embed, project = _create_token_layers(config, batch.dtype)
    size, steps = config.workload.batch, config.workload.steps
    project.bias.data[START] = 10  # rounding must not change any provider's argmax
    targets = torch.randint(config.vocabulary, (steps, size), device=measure.DEVICE)
    is_forced = torch.rand(steps, size, device=measure.DEVICE) < 0.5
    grad_logits = batch.draw_normal(size, steps, config.vocabulary)
    modules = nn.ModuleDict({"embed": embed, "project": project, "decoder": decoder})
    leaves = {"memory": batch.memory, **dict(modules.named_parameters())}

    def sample_input(t: int, output: Tensor) -> Tensor:
        with torch.no_grad():
            tokens = torch.where(is_forced[t + 1], targets[t + 1], project(output).argmax(1))
        return embed(tokens)

    def create_runner(provider: str) -> Runner:
        model = _select_model(decoder, provider)

        def run_forward() -> Tensor:
            return project(model.unroll(embed(targets[0]), batch.memory, sample_input, steps, lengths=batch.lengths)[0])

        return create_training_runner(run_forward, leaves, grad_logits)

    return BenchmarkCase(
        ["eager", "compile", "decoder"],
        create_runner,
        lambda: compute_float64_reference(create_runner("eager"), [*leaves.values(), grad_logits]),
    )


def create_search_case(config: CaseConfig) -> BenchmarkCase:
    """The baselines run the same search with PyTorch's operations, on an untiled memory and on every row.

    `END` is forbidden, so each hypothesis has T tokens or, in an uneven search, its own limit in [T/2, T].
    The greedy baselines are a plain argmax loop instead, which has no scores to check.
    """
    batch, decoder = _create_decoder(config)
    embed, project = _create_token_layers(config, batch.dtype)
    steps, is_greedy = config.workload.steps, config.mode == "greedy"
    project.bias.data[END] = -torch.inf
    search = functools.partial(
        luong_fused.beam_search,
        start=START,
        end=END,
        beam=1 if is_greedy else BEAM,
        max_length=batch.draw_lengths(steps).tolist() if config.mode == "uneven search" else steps,
        lengths=batch.lengths,
    )

    def run_search(model: Decoder) -> Results:
        with contextlib.nullcontext() if model is decoder else luong_fused.use_backend("torch"):
            return {"scores": search(model, batch.memory, embed, project)[1]}

    def create_runner(provider: str) -> Runner:
        model = _select_model(decoder, provider)
        if is_greedy and isinstance(model, BaselineDecoder):
            arguments = batch.memory, embed, project, START, END, steps, batch.lengths
            return discard_results(functools.partial(model.decode_greedily, *arguments))
        return functools.partial(run_search, model)

    def compute_reference() -> Reference:
        """Rounding can break a near tie either way, which changes the tokens but hardly changes the scores."""
        tensors = batch.memory, embed.weight, *project.parameters(), *decoder.parameters()
        reference = compute_float64_reference(functools.partial(run_search, BaselineDecoder(decoder)), tensors)
        return reference._replace(tolerance=EQUIVALENCE_TOLERANCE)

    return BenchmarkCase(["eager", "compile", "decoder"], create_runner, compute_reference, is_capturable=False)


class _LocationTermSizes:
    """An eager location step that accumulates the squares of the terms in the location parameters' gradients.

    Those terms nearly cancel if the history is almost constant along the source, as a coverage vector is.
    """

    def __init__(self) -> None:
        self._squares = {"d_filters": 0.0, "d_location_weight": 0.0}

    def run_step(
        self, query: Tensor, history: Tensor, memory: baseline.ProjectedMemory, location: luong_fused.Location
    ) -> tuple[Tensor, Tensor]:
        squared_history, filters, weight = (x.detach().square() for x in (history, location.filters, location.weight))

        def accumulate_squares(grad_term: Tensor) -> None:
            operands = {
                "d_filters": (torch.ones_like(filters), weight),
                "d_location_weight": (filters, torch.ones_like(weight)),
            }
            for name, pair in operands.items():
                squared_terms = grad_term.square() * baselines.compute_location_term(squared_history, *pair)
                self._squares[name] += squared_terms.sum().item()

        term = baselines.compute_location_term(history, location.filters, location.weight)
        term.register_hook(accumulate_squares)
        return baseline.compute_attention(query, baselines.add_to_keys(memory, term))

    def get_sizes(self) -> dict[str, float]:
        return {name: square**0.5 for name, square in self._squares.items()}


def create_location_case(config: CaseConfig) -> BenchmarkCase:
    """The inputs get no gradient: a real decoder's are far narrower than its queries, and hardly add to the peak."""
    workload = config.workload
    batch, (channels, history_channels, kernel_size) = _Batch(config, workload.memory_width), workload.filters
    history = "both" if history_channels == 2 else "sum" if kernel_size == 1 else "last"
    widths = workload.query_width, workload.memory_width, workload.attention_width
    layer = luong_fused.LocationAttention(
        *widths, channels, kernel_size, history, device=measure.DEVICE, dtype=batch.dtype
    )
    inputs = batch.draw_normal(workload.steps, workload.batch, 1, workload.query_width)
    grad_contexts = batch.draw_normal(workload.steps, workload.batch, 1, workload.memory_width)
    padding_mask = baseline.create_padding_mask(batch.memory, batch.lengths)
    leaves = {"memory": batch.memory, **dict(layer.named_parameters())}

    def create_loop_runner(bind_step: Callable[[], baseline.AttentionStep]) -> Runner:
        return create_training_runner(lambda: baseline.run_dependent_steps(bind_step(), inputs), leaves, grad_contexts)

    def create_baseline_runner(step: baselines.LocationStep) -> Runner:
        return create_loop_runner(lambda: baselines.bind_location(layer, batch.memory, padding_mask, step))

    def create_runner(provider: str) -> Runner:
        if provider == "bind":
            return create_loop_runner(lambda: layer.bind(batch.memory, lengths=batch.lengths))
        step = baselines.run_location_step
        return create_baseline_runner(baselines.compile_function(step) if provider == "compile" else step)

    def compute_reference() -> Reference:
        term_sizes = _LocationTermSizes()
        with cast_to_float64([inputs, grad_contexts, *leaves.values()]):
            exact = create_baseline_runner(term_sizes.run_step)()
        return Reference(exact, create_runner("eager")(), term_sizes.get_sizes())

    return BenchmarkCase(["eager", "compile", "bind"], create_runner, compute_reference)


CASE_FACTORIES = {  # by mode
    **dict.fromkeys(STYLES, create_decoder_case),
    "unroll": create_unroll_case,
    **dict.fromkeys(SEARCHES, create_search_case),
}
