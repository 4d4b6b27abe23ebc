"""The steps of a search, one at a time: the host calls the decoder and the caller's functions."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..backends.torch import search as operations
from ..core.fallback_log import log_fallback
from .search_batch import ActiveBatch, are_row_independent
from .search_beams import BeamHypotheses
from .search_greedy import GreedyHypotheses
from .state import DecoderState

type Function = Callable[[Tensor], Tensor]
type Step = Callable[[Tensor, DecoderState | None], tuple[Tensor, Tensor | None, DecoderState]]


class Decoder(Protocol):
    @property
    def batch_first(self) -> bool: ...

    @property
    def bind(self) -> Callable[..., Step]: ...


class SearchFunctions(NamedTuple):
    decoder: Decoder
    embed: Function
    project: Function
    rescore: Callable[[Tensor, Tensor], Tensor] | None


def check_vocabulary(size: int, previous_size: int, end: int) -> int:
    """Return `size`. At the first step `previous_size` is 0."""
    if previous_size and size != previous_size:
        raise ValueError(
            f"project must score the same number of tokens at every step, got {previous_size} and then {size}"
        )
    if end >= size:
        raise ValueError(f"end must be one of the {size} tokens that project scores, got {end}")
    return size


def _apply_rescore(
    batch: ActiveBatch,
    rescore: Callable[[Tensor, Tensor], Tensor],
    logits: Tensor,
    paths: Tensor,
    end: int,
    dtype: torch.dtype,
) -> Tensor:
    log_probabilities = logits.log_softmax(2, dtype=dtype).masked_fill_(operations.has_no_token(logits), -torch.inf)
    scores = batch.call_function("rescore", rescore, (0, end), log_probabilities, paths)
    if scores.shape != log_probabilities.shape:
        raise ValueError(
            f"rescore must score the {log_probabilities.shape[2]} tokens that project scores, got {scores.shape[2]}"
        )
    return scores


class HostSteps:
    def __init__(
        self,
        functions: SearchFunctions,
        step: Step,
        state: DecoderState | None,
        batch: ActiveBatch,
        hypotheses: GreedyHypotheses | BeamHypotheses,
        end: int,
        dtype: torch.dtype,
        need_weights: bool,
    ) -> None:
        """`state` is for B rows, and `dtype` is that of the sums."""
        self.vocabulary, self.weights = 0, list[Tensor]()  # the weights of each step, [b, hypotheses, S]
        self._functions, self._step, self._batch, self._hypotheses = functions, step, batch, hypotheses
        self._state = None if state is None else state.map(lambda tensor: tensor.unsqueeze(1))
        self._end, self._dtype, self._need_weights = end, dtype, need_weights

    def advance(self, length: int, max_length: int) -> int:
        """Extend the hypotheses of `length` tokens, and return their new length."""
        (_, embed, project, rescore), batch, hypotheses, end = self._functions, self._batch, self._hypotheses, self._end
        output, weights, state = self._step(batch.call_function("embed", embed, (end,), hypotheses.tokens), self._state)
        if self._need_weights and weights is not None:
            self.weights.append(weights)
        scores = batch.call_function("project", project, (0,), output)
        self.vocabulary = check_vocabulary(scores.shape[2], self.vocabulary, end)
        if rescore is not None and hypotheses.paths is not None:
            scores = _apply_rescore(batch, rescore, scores, hypotheses.paths, end, self._dtype)
        self._state = hypotheses.advance(scores, state, length + 1)
        return length + 1

    def can_select(self) -> bool:
        decoder = self._functions.decoder
        if hasattr(decoder, "modules") and not are_row_independent(decoder.modules()):
            reason = "the decoder has a hook or a part of another class, which may hold data for each sentence"
        elif not hasattr(self._step, "select"):
            reason = "the decoder's step has no select"
        else:
            return True
        log_fallback("beam_search runs the finished sentences too", reason)
        return False

    def select(self, indices: Tensor) -> None:
        """Keep the batch elements at `indices`."""
        self._step, self._state = self._step.select(indices), self._state.select(indices)  # type: ignore[attr-defined, union-attr]
