"""Beam search on an untiled memory: the hypotheses of a batch element are the queries of one attention call."""

from collections.abc import Callable
from numbers import Integral, Real

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.search import SearchOptions
from ..backends.torch import search as operations
from ..core import arguments, runtime
from ..core.arguments import Integers
from ..core.fallback_log import log_fallback
from ..core.options import Window, get_accumulator_dtype
from .search_batch import ActiveBatch
from .search_beams import BeamHypotheses, create_column
from .search_device import DeviceSteps, read_search_layers
from .search_greedy import GreedyHypotheses
from .search_host import Decoder, Function, HostSteps, SearchFunctions, Step, check_vocabulary
from .state import DecoderState, GivenState

# Dropping finished batch elements copies the memory and needs a new plan, so it waits for this fraction of them and
# this many hypotheses.
MIN_DROPPED_FRACTION, MIN_DROPPED_ON_CPU, MIN_DROPPED_ON_GPU = 0.2, 8, 64
MAX_INTEGER = 2**31 - 1  # the kernels count tokens in 32 bits
MAX_LENGTH_PENALTY = 30  # so that no length to that power overflows


def _check_integer(name: str, number: object, minimum: int) -> int:
    if not isinstance(number, Integral) or int(number) < minimum:
        raise ValueError(
            f"{name} must be {'a positive integer' if minimum else 'an integer, 0 or more'}, got {number!r}"
        )
    return min(int(number), MAX_INTEGER)


def _check_per_sequence(name: str, argument: int | Integers, batch_size: int, minimum: int) -> list[int]:
    numbers = argument.tolist() if hasattr(argument, "tolist") else argument
    if not isinstance(numbers, (list, tuple)):
        return [_check_integer(name, numbers, minimum)] * batch_size
    if len(numbers) != batch_size:
        raise ValueError(f"{name} must be one number or have one entry per sentence, {batch_size}, got {len(numbers)}")
    return [_check_integer(f"{name}[{index}]", number, minimum) for index, number in enumerate(numbers)]


def _check_length_penalty(penalty: object) -> float:
    if not isinstance(penalty, Real):
        raise TypeError(f"length_penalty must be a number, got {type(penalty).__name__}")
    if not abs(float(penalty)) <= MAX_LENGTH_PENALTY:
        raise ValueError(f"length_penalty must lie in [-{MAX_LENGTH_PENALTY}, {MAX_LENGTH_PENALTY}], got {penalty}")
    return float(penalty)


def _check_functions(starts: list[int], **functions: object) -> None:
    for name, function in functions.items():
        if not callable(function) and not (name == "rescore" and function is None):
            raise TypeError(f"{name} must be a function or a module, got {type(function).__name__}")
    embed, max_start = functions["embed"], max(starts, default=0)
    if (
        isinstance(embed, nn.Embedding)
        and max_start >= len(embed.weight)
        and runtime.is_unmodified_module(embed, nn.Embedding)
    ):
        raise ValueError(f"start must be one of the {len(embed.weight)} tokens that embed knows, got {max_start}")


def _uses_kernels(memory: Tensor) -> bool:
    is_triton = backends.backend_name(memory) == "triton"
    if is_triton and not runtime.is_eager(memory):
        log_fallback("beam_search ranks with PyTorch's operations", "something traces or intercepts them")
        return False
    return is_triton


def _is_worth_dropping(tokens: Tensor, unfinished_count: int) -> bool:
    active_count, beam = tokens.shape
    finished_count = active_count - unfinished_count
    min_count = MIN_DROPPED_ON_CPU if tokens.is_cpu else MIN_DROPPED_ON_GPU
    return finished_count * beam >= min_count and finished_count >= MIN_DROPPED_FRACTION * active_count


def _create_device_steps(
    functions: SearchFunctions,
    step: Step,
    state: DecoderState | None,
    batch: ActiveBatch,
    hypotheses: BeamHypotheses,
    options: SearchOptions,
) -> DeviceSteps | None:
    """Return None, and log the reason, if a step needs the host."""
    if functions.rescore is not None:
        reason = "rescore is given"
    elif not hasattr(type(step), "create_loop_call"):
        reason = "the decoder is neither an AttentionDecoder nor from create_decoder"
    elif isinstance(loop_call := step.create_loop_call(state), str):  # type: ignore[attr-defined]
        reason = loop_call
    elif isinstance(layers := read_search_layers(loop_call.call, functions.embed, functions.project, options), str):
        reason = layers
    else:
        check_vocabulary(len(layers["logit_weight"]), 0, options.end)
        return DeviceSteps(loop_call, layers, batch, hypotheses, options)
    log_fallback("beam_search returns to the host at every step", reason)
    return None


@torch.compiler.disable  # the loop follows the data, so a trace would break at every step
@torch.no_grad()
def beam_search(
    decoder: Decoder,
    memory: Tensor,
    embed: Function,
    project: Function,
    *,
    start: int | Integers,
    end: int,
    max_length: int | Integers,
    beam: int = 5,
    length_penalty: float = 0.0,
    min_length: int = 0,
    no_repeat_ngram_size: int = 0,
    rescore: Callable[[Tensor, Tensor], Tensor] | None = None,
    need_weights: bool = False,
    state: GivenState = None,
    values: Tensor | None = None,
    lengths: Integers | None = None,
    mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float = 1.0,
    window: Window | None = None,
    dropout_p: float | None = None,
) -> tuple[Tensor, ...]:
    """Return the tokens, [B, beam, length], and scores, [B, beam], of each sentence's hypotheses, best first.

    decoder: an `AttentionDecoder`, or a result of `create_decoder`. Put it in eval mode first if it has dropout.
    embed: from tokens, [B, beam], to the decoder's inputs, [B, beam, E].
    project: from the decoder's outputs, [B, beam, O], to logits, [B, beam, vocabulary]. -inf forbids a token.
    start: the token before the first. One number, or one for each sentence.
    end: the token that ends a hypothesis and fills the rest of its row.
    max_length: where a hypothesis that has not ended is cut off. One number, or one for each sentence.
    beam: the number of hypotheses. With 1 the search is greedy.
    length_penalty: a score is the sum of log-probabilities over length ** length_penalty. The length counts `end`.
    min_length: `end` is forbidden until a hypothesis has that many other tokens.
    no_repeat_ngram_size: a token is forbidden if it would repeat an n-gram of this size in its hypothesis.
    rescore: from the log-probabilities, [B, beam, vocabulary], and the tokens so far, [B, beam, length], to the
        scores to add in their place.
    need_weights: whether to return each hypothesis's attention weights too, [B, beam, length, S], zero after its end.
    state: the decoder's first state, for B sentences.

    With a plain `nn.Embedding` and `nn.Linear` and no `rescore`, a GPU takes many steps in one launch.
    The other keywords go to `decoder.bind`. At the first step the beam's axis has a size of 1. A hypothesis that does
    not exist has the score -inf, and a sentence that meets a logit of NaN or +inf has only scores of NaN.
    """
    arguments.check_memory("memory", memory)
    if not hasattr(decoder, "bind"):
        raise TypeError(f"decoder must be an AttentionDecoder, got {type(decoder).__name__}")
    batch, dtype = ActiveBatch(memory.shape[0 if decoder.batch_first else 1]), get_accumulator_dtype(memory.dtype)
    starts = _check_per_sequence("start", start, batch.size, 0)
    max_lengths = _check_per_sequence("max_length", max_length, batch.size, 1)
    _check_functions(starts, embed=embed, project=project, rescore=rescore)
    options = SearchOptions(
        beam=_check_integer("beam", beam, 1),
        end=_check_integer("end", end, 0),
        min_length=_check_integer("min_length", min_length, 0),
        ngram_size=_check_integer("no_repeat_ngram_size", no_repeat_ngram_size, 0),
        length_penalty=_check_length_penalty(length_penalty),
        first_cutoff=min(max_lengths, default=1),
        normalises=rescore is None,
    )
    common = {"values": values, "lengths": lengths, "mask": mask, "key_padding_mask": key_padding_mask, "scale": scale}
    step = decoder.bind(memory, **common, need_weights=need_weights, window=window, dropout_p=dropout_p)
    if hasattr(step, "start_single_call"):
        step.start_single_call(keeps_outputs=runtime.is_unmodified_module(project, nn.Linear))
    if state is not None and hasattr(step, "check_state"):
        state = step.check_state(state)
    if not (state is None or isinstance(state, DecoderState)):
        raise TypeError(f"state must be a luong_fused.DecoderState or None, got {type(state).__name__}")

    tokens = create_column(starts, torch.int64, memory.device)
    paths = tokens.new_empty(batch.size, 1, 0) if rescore is not None or options.ngram_size else None
    uses_kernels = _uses_kernels(memory)
    hypotheses: GreedyHypotheses | BeamHypotheses
    if beam == 1 and operations.is_free_to_read(memory) and not uses_kernels:
        hypotheses = GreedyHypotheses(batch, options, tokens, max_lengths, paths, dtype)
    else:
        hypotheses = BeamHypotheses(batch, options, tokens, max_lengths, paths, dtype, uses_kernels)

    functions = SearchFunctions(decoder, embed, project, rescore)
    steps: DeviceSteps | HostSteps | None = None
    if uses_kernels and isinstance(hypotheses, BeamHypotheses):
        steps = _create_device_steps(functions, step, state, batch, hypotheses, options)
    steps = steps or HostSteps(functions, step, state, batch, hypotheses, options.end, dtype, need_weights)

    length, length_limit, may_drop = 0, max(max_lengths, default=1), True
    while (length := steps.advance(length, length_limit)) < length_limit:
        if (unfinished := hypotheses.find_unfinished(length)) == []:
            break
        if may_drop and unfinished is not None and _is_worth_dropping(hypotheses.tokens, len(unfinished)):
            may_drop = steps.can_select()
            if may_drop:
                indices = arguments.get_batch_indices(unfinished, hypotheses.tokens)
                for part in (steps, hypotheses, batch):
                    part.select(indices)

    result = hypotheses.collect_results(steps.vocabulary, steps.weights)
    return (result.tokens, result.scores) if result.weights is None else (result.tokens, result.scores, result.weights)
