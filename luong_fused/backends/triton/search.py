"""The launches of kernels/search.py: a step on tensors, or the same step as phases of a decoder's loop."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.fallback_log import log_fallback
from ...core.options import get_accumulator_dtype
from ...kernels import search_config
from ...kernels.config import cache_results
from ...kernels.gemm_config import BatchShape
from ...kernels.launch import Launcher
from ...kernels.search import SCORES_OFFSET
from ...kernels.search_config import TENSORS_PER_LAUNCH
from ..buffer_layout import BufferFormat
from ..program import Buffer, FeedArgmax, GatherParents, RankBeams, TokenInstruction
from ..search import Beams, BeamState, Hypotheses, SearchOptions, compute_length_factor
from ..torch import search as operations

# Each pointer is a tensor, or a buffer of a program. `_launch_now` takes the former.
type Launch[Pointer] = Callable[[Launcher, int, Sequence[Pointer | None], Sequence[float]], None]


class LengthConstants(NamedTuple):
    table: Tensor  # [steps, 4]: each step's `length_constants`, padded to a multiple of 16 bytes
    rows: Sequence[Tensor]


@cache_results
def create_length_constants(lengths: range, length_penalty: float, device: torch.device) -> LengthConstants:
    """The copy is complete on return and nothing writes to the table, so every stream may read it."""
    rows = [
        (length, compute_length_factor(length, length_penalty), compute_length_factor(length + 1, length_penalty), 0)
        for length in lengths
    ]
    table = torch.tensor(rows, dtype=torch.float64, device=device)
    return LengthConstants(table, table.unbind())


def get_ranking_fallback_reason(vocabulary: int, options: SearchOptions, dtype: torch.dtype) -> str | None:
    """Return why the kernels cannot rank sums of `dtype`, or None."""
    if search_config.configure_ranking(vocabulary, options.beam, options.normalises, dtype.itemsize) is None:
        return f"a beam of {options.beam} on {vocabulary} tokens is too wide for its kernels"
    return None


def _launch_now(
    launcher: Launcher, program_count: int, tensors: Sequence[Tensor | None], numbers: Sequence[float]
) -> None:
    launcher(program_count, tensors, numbers)


def _launch_ranking[Pointer](
    launch: Launch[Pointer],
    allocate: Callable[[tuple[int, ...], torch.dtype], Pointer],
    logits: Pointer,
    length_constants: Pointer,
    old: Mapping[str, Pointer | None],
    new: Mapping[str, Pointer | None],
    shape: Sequence[int],
    dtype: torch.dtype,
    path_strides: tuple[int, int],
    options: SearchOptions,
) -> tuple[int, int]:
    """Rank `logits` of `shape`, and return the count and the length of the top-k lists.

    `old` and `new` have the fields of `Beams`, with sums of `dtype`. The pool of `old` is updated in place.
    """
    batch_size, parent_count, vocabulary = shape
    ranking = search_config.configure_ranking(vocabulary, options.beam, options.normalises, dtype.itemsize)
    assert ranking is not None
    # At most one token of a list ends its hypothesis, so one more than the beam is enough.
    list_count, list_length = batch_size * parent_count * ranking.n_slices, min(options.beam + 1, options.n_ranked)
    lists = (
        allocate((list_count, SCORES_OFFSET.value + list_length), dtype),
        allocate((list_count, list_length), torch.int32),
    )
    sizes, step = (vocabulary, ranking.n_slices, list_length), (length_constants, old["sums"], old["paths"])
    launch(
        ranking.select_top_tokens,
        list_count,
        (logits, *step, *lists),
        (*sizes, options.end, options.min_length, options.ngram_size, path_strides[0]),
    )
    kept = old["max_lengths"], old["last_length_factors"], old["pool_scores"], old["pool_endings"]
    launch(
        ranking.advance_beams,
        batch_size,
        (*lists, *step, *kept, new["tokens"], new["choices"], new["sums"], new["paths"]),
        (*sizes, parent_count, options.beam, options.n_ranked, options.end, *path_strides),
    )
    return list_count, list_length


class _RowCopy[Pointer](NamedTuple):
    old: Pointer | None
    new: Pointer | None
    width: int


_NO_COPY = _RowCopy(None, None, 0)


def _launch_gather[Pointer](
    launch: Launch[Pointer],
    choices: Pointer,
    state: Sequence[_RowCopy[Pointer]],
    lookup: _RowCopy[Pointer] | None,
    shape: Sequence[int],
    beam: int,
) -> None:
    """Reorder `state` by the `choices` among logits of `shape`. The first launch also does the embedding `lookup`."""
    batch_size, parent_count, vocabulary = shape
    for group in [*itertools.batched(state, TENSORS_PER_LAUNCH)] or [()]:
        copies, tensor_count = [*group, *[_NO_COPY] * (TENSORS_PER_LAUNCH - len(group))], len(group) + bool(lookup)
        (embedding, inputs, input_width), lookup = lookup or _NO_COPY, None
        launch(
            search_config.configure_parent_gather(),
            batch_size * beam * tensor_count,
            (choices, embedding, inputs, *[pointer for copy in copies for pointer in (copy.old, copy.new)]),
            (*[copy.width for copy in copies], input_width, tensor_count, parent_count, beam, vocabulary),
        )


def _reorder_state[State: BeamState](state: State, choices: Tensor, shape: Sequence[int]) -> State:
    (batch_size, beam), parent_count, copies = choices.shape, shape[1], []

    def allocate_reordered(old: Tensor) -> Tensor:
        if old.shape[:2] != (batch_size, parent_count):
            raise ValueError(
                f"the decoder's state must have shape [{batch_size}, {parent_count}, ...], got {list(old.shape)}"
            )
        new = old.new_empty(batch_size, beam, *old.shape[2:])
        copies.append(_RowCopy(old.contiguous(), new, old.shape[2:].numel()))
        return new

    state = state.map(allocate_reordered)
    _launch_gather(_launch_now, choices, copies, None, shape, beam)
    return state


def advance_beams[State: BeamState](
    beams: Beams, scores: Tensor, state: State, options: SearchOptions, length: int
) -> tuple[Beams, State]:
    """As in the `torch` backend, but the pool is updated in place. It takes three launches, or two if it is greedy."""
    sums, paths = beams.sums, beams.paths
    if (reason := get_ranking_fallback_reason(scores.shape[2], options, sums.dtype)) is not None:
        log_fallback("beam_search ranks with PyTorch's operations", reason)
        return operations.advance_beams(beams, scores, state, options, length)
    new = beams._replace(
        tokens=torch.empty_like(beams.pool_endings),
        choices=torch.empty_like(beams.pool_endings),
        sums=torch.empty_like(beams.pool_scores),
        paths=None if paths is None else paths.new_empty(len(paths), options.beam, length),
        are_all_live=False,
    )
    index = (length - 1) % search_config.STEPS_PER_LAUNCH
    lengths = range(length - index, length - index + search_config.STEPS_PER_LAUNCH)
    _launch_ranking(
        _launch_now,
        lambda shape, dtype: sums.new_empty(shape, dtype=dtype),
        scores.contiguous(),
        create_length_constants(lengths, options.length_penalty, sums.device).rows[index],
        beams._asdict(),
        new._asdict(),
        scores.shape,
        sums.dtype,
        (length - 1, length),
        options,
    )
    return new, _reorder_state(state, new.choices, scores.shape) if options.beam > 1 else state


def add_token_phases(
    add_phase: Launch[Buffer],
    allocate: Callable[[tuple[int, ...], torch.dtype], Buffer],
    instruction: TokenInstruction,
    formats: Mapping[str, BufferFormat],
    batch: BatchShape,
) -> float:
    """Lower `instruction`, and return its estimated cycles."""
    shape = formats[instruction.logits.name].shape

    def get_row_width(buffer: Buffer | None) -> int:
        return 0 if buffer is None else math.prod(formats[buffer.name].shape[len(shape) - 1 :])

    match instruction:
        case RankBeams(logits, length_constants, beams, options):
            dtype, path_strides = get_accumulator_dtype(batch.dtype), (get_row_width(beams["paths"]),) * 2
            list_count, list_length = _launch_ranking(
                add_phase, allocate, logits, length_constants, beams, beams, shape, dtype, path_strides, options
            )
            return search_config.estimate_argmax_cycles(batch.device, list_count, list_length)
        case GatherParents(choices, state, embedding, inputs):
            copies = [_RowCopy(old, new, get_row_width(new)) for old, new in state]
            _launch_gather(
                add_phase, choices, copies, _RowCopy(embedding, inputs, get_row_width(inputs)), shape, shape[1]
            )
            return search_config.estimate_argmax_cycles(batch.device, batch.n_rows * (len(state) + 1), 0)
        case FeedArgmax(logits, table, inputs):
            launcher = search_config.configure_argmax()
            add_phase(launcher, batch.n_rows, (logits, table, inputs), (shape[-1], get_row_width(inputs)))
            block_count = -(-shape[-1] // launcher.get_size("BLOCK"))
            return search_config.estimate_argmax_cycles(batch.device, batch.n_rows, block_count)


def trace_hypotheses(
    choices: Tensor, pool_scores: Tensor, pool_endings: Tensor, vocabulary: int, end: int, need_nodes: bool
) -> Hypotheses:
    """As in the `torch` backend, in one launch."""
    batch_size, step_count, beam = choices.shape
    if beam > search_config.MAX_BEAM:
        return operations.trace_hypotheses(choices, pool_scores, pool_endings, vocabulary, end, need_nodes)
    tokens, scores = choices.new_empty(batch_size, beam, step_count), pool_scores.new_empty(batch_size, beam)
    parent_nodes, max_lengths = torch.empty_like(tokens) if need_nodes else None, choices.new_empty(batch_size)
    search_config.configure_trace()(
        batch_size,
        (choices, pool_scores.contiguous(), pool_endings.contiguous(), tokens, scores, parent_nodes, max_lengths),
        (step_count, beam, vocabulary, end),
    )
    if (max_length := max([1, *max_lengths.tolist()])) < step_count:
        tokens = tokens[..., :max_length].contiguous()
    return Hypotheses(tokens, scores, None if parent_nodes is None else parent_nodes[..., :max_length])
