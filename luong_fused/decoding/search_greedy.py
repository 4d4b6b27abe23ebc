"""A beam of 1 on the CPU, where Python lists track the hypotheses faster than PyTorch operations."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, inf

from ..backends.search import SearchOptions, compute_length_factor
from ..backends.torch.search import has_no_token, mask_forbidden_tokens
from .search_batch import ActiveBatch
from .search_beams import SearchOutput
from .state import DecoderState


class _Hypothesis:
    def __init__(self, max_length: int) -> None:
        self.max_length, self.sum = max_length, 0.0
        self.tokens: list[int] = []


class GreedyHypotheses:
    """It has the methods of `BeamHypotheses`, and gives the same results."""

    def __init__(
        self,
        batch: ActiveBatch,
        options: SearchOptions,
        starts: Tensor,
        max_lengths: Sequence[int],
        paths: Tensor | None,
        dtype: torch.dtype,
    ) -> None:
        self._batch, self._options, self._dtype = batch, options, dtype
        self.tokens, self.paths = starts, paths
        self._all = self._active = [_Hypothesis(length) for length in max_lengths]
        self._unfinished = list(range(batch.size))

    def advance(self, scores: Tensor, state: DecoderState, length: int) -> DecoderState:
        options, end = self._options, self._options.end
        allowed = scores.log_softmax(2, dtype=self._dtype) if options.normalises else scores.to(self._dtype, copy=True)
        mask_forbidden_tokens(allowed, self.paths, options, length)
        best_scores, tokens = allowed.max(2)  # ties go to the lowest index, and NaN is the maximum
        listed_scores, listed_tokens, unfinished = best_scores.tolist(), tokens.tolist(), []
        for row in self._unfinished:
            hypothesis, (score,), (token,) = self._active[row], listed_scores[row], listed_tokens[row]
            if not math.isfinite(score):
                is_dead_end = score == -inf or (options.normalises and has_no_token(scores[row]))
                hypothesis.sum, hypothesis.tokens = -inf if is_dead_end else math.nan, []
                continue
            hypothesis.sum += score
            hypothesis.tokens.append(token)
            if token != end and length < hypothesis.max_length:
                unfinished.append(row)
        if 0 < len(unfinished) < len(listed_tokens):
            live = set(unfinished)
            tokens = tokens.new_tensor([token if row in live else [end] for row, token in enumerate(listed_tokens)])
        self._unfinished, self.tokens = unfinished, tokens
        if self.paths is not None:
            self.paths = torch.cat([self.paths, tokens.unsqueeze(2)], 2)
        return state

    def find_unfinished(self, length: int) -> list[int]:
        return self._unfinished

    def select(self, indices: Tensor) -> None:
        self._active, self._unfinished = [self._active[row] for row in indices.tolist()], list(range(len(indices)))
        self.tokens, self.paths = self.tokens[indices], None if self.paths is None else self.paths[indices]

    def collect_results(self, vocabulary: int, weights: Sequence[Tensor]) -> SearchOutput:
        options, like, lengths = self._options, self.tokens, [len(hypothesis.tokens) for hypothesis in self._all]
        max_length = max([1, *lengths])
        rows = [hypothesis.tokens + [options.end] * (max_length - len(hypothesis.tokens)) for hypothesis in self._all]
        scores = [
            hypothesis.sum * compute_length_factor(len(hypothesis.tokens) or 1, options.length_penalty)
            for hypothesis in self._all
        ]
        hypothesis_weights = None
        if weights:
            is_padding = torch.arange(max_length, device=like.device) >= like.new_tensor(lengths).view(-1, 1, 1)
            hypothesis_weights = (
                self._batch.stack_steps(weights[:max_length]).transpose(1, 2).masked_fill_(is_padding.unsqueeze(3), 0)
            )
        tokens = like.new_tensor(rows).view(-1, 1, max_length)
        return SearchOutput(tokens, like.new_tensor(scores, dtype=self._dtype).view(-1, 1), hypothesis_weights)
