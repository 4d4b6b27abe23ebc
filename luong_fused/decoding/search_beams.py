"""The hypotheses of a beam search. A step keeps only its choices, and the results are traced back from the pool."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, inf

from ..backends.search import Beams, SearchOptions, compute_length_factor
from ..backends.torch import search as operations
from .search_batch import ActiveBatch
from .state import DecoderState

STEPS_BETWEEN_CHECKS = 4  # reading which batch elements have finished synchronises with a GPU


class SearchOutput(NamedTuple):
    tokens: Tensor  # [B, beam, length]
    scores: Tensor  # [B, beam]
    weights: Tensor | None  # [B, beam, length, S]


def create_column(numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `numbers` as [B, 1]. If they are all equal, no copy from the host is needed."""
    if len(set(numbers)) > 1:
        return torch.tensor(numbers, dtype=dtype, device=device).unsqueeze(1)
    return torch.full((len(numbers), 1), numbers[0] if numbers else 0, dtype=dtype, device=device)


class BeamHypotheses:
    def __init__(
        self,
        batch: ActiveBatch,
        options: SearchOptions,
        starts: Tensor,
        max_lengths: Sequence[int],
        paths: Tensor | None,
        dtype: torch.dtype,
        uses_kernels: bool,
    ) -> None:
        self._batch, self._options = batch, options
        self._advance, self._trace = operations.advance_beams, operations.trace_hypotheses
        if uses_kernels:
            from ..backends.triton import search as kernels

            self._advance, self._trace = kernels.advance_beams, kernels.trace_hypotheses
        is_free = operations.is_free_to_read(starts) and not uses_kernels
        self._steps_between_checks = 1 if is_free else STEPS_BETWEEN_CHECKS
        shape, device = (batch.size, options.beam), starts.device
        self.beams = Beams(
            tokens=starts,
            choices=starts,
            sums=torch.zeros_like(starts, dtype=dtype),
            paths=paths,
            pool_scores=starts.new_full(shape, -inf, dtype=dtype),
            pool_endings=starts.new_full(shape, options.end),
            max_lengths=create_column(max_lengths, torch.int64, device),
            last_length_factors=create_column(
                [compute_length_factor(length, options.length_penalty) for length in max_lengths], dtype, device
            ),
            rows=torch.arange(batch.size, device=device).unsqueeze(1),
            are_all_live=batch.size > 0,
        )
        self.choices: list[Tensor] = []  # of each step
        self._selections: list[tuple[Tensor, Beams]] = []  # each selection's indices, and the beams before it

    @property
    def tokens(self) -> Tensor:
        return self.beams.tokens

    @property
    def paths(self) -> Tensor | None:
        return self.beams.paths

    def advance(self, scores: Tensor, state: DecoderState, length: int) -> DecoderState:
        self.beams, state = self._advance(self.beams, scores, state, self._options, length)
        self.choices.append(self.beams.choices)
        return state

    def find_unfinished(self, length: int) -> list[int] | None:
        """Return the rows that have a live hypothesis, or None if they are not checked at this `length`."""
        if self.beams.are_all_live or length % self._steps_between_checks:
            return None
        return [row for row, best in enumerate(self.beams.sums[:, 0].tolist()) if best > -inf]

    def select(self, indices: Tensor) -> None:
        self._selections.append((indices, self.beams))
        selected = Beams(*(part[indices] if isinstance(part, Tensor) else part for part in self.beams))  # type: ignore[arg-type]
        self.beams = selected._replace(rows=self.beams.rows[: len(indices)])

    def _merge_pools(self) -> tuple[Tensor, Tensor]:
        """Return the pool scores and endings of all B batch elements, the dropped ones included."""
        scores, endings = self.beams.pool_scores, self.beams.pool_endings
        for indices, beams in reversed(self._selections):
            scores = beams.pool_scores.index_copy(0, indices, scores)
            endings = beams.pool_endings.index_copy(0, indices, endings)
        return scores, endings

    def collect_results(self, vocabulary: int, weights: Sequence[Tensor]) -> SearchOutput:
        """`weights` are those of every step, or empty."""
        choices, beam = self._batch.stack_steps(self.choices), self._options.beam
        tokens, scores, nodes = self._trace(choices, *self._merge_pools(), vocabulary, self._options.end, bool(weights))
        if nodes is None:
            return SearchOutput(tokens, scores, None)
        # Until the first ranking, a batch element has one hypothesis.
        steps = [weights[0].expand(-1, beam, -1), *weights[1 : tokens.shape[2]]]
        by_node = self._batch.stack_steps(steps).flatten(1, 2)
        batch_indices = torch.arange(len(nodes), device=nodes.device)[:, None, None]
        return SearchOutput(tokens, scores, by_node[batch_indices, nodes].masked_fill_((nodes < 0).unsqueeze(3), 0))
