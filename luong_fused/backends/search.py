"""What a backend does for one step of a beam search. b is the number of active batch elements.

A *choice* is parent · vocabulary + token: a token after a batch element's hypothesis. A step ranks the choices by
their sums, and equal sums by the lower choice. Those among the first `beam` that end go to the pool, and the first
`beam` that do not end are the next hypotheses. The search is finished once none of them could enter the pool.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

from torch import Tensor


class SearchOptions(NamedTuple):
    beam: int
    end: int
    min_length: int
    ngram_size: int  # 0: any may repeat
    length_penalty: float
    first_cutoff: int  # the minimum `max_length` in the batch
    normalises: bool  # whether a step gets logits, rather than scores to add as they are

    @property
    def n_ranked(self) -> int:
        """Each hypothesis has one way to end, so twice the beam refills it. A greedy search takes no second best."""
        return 2 * self.beam if self.beam > 1 else 1


def compute_length_factor(length: int, length_penalty: float) -> float:
    """Return the factor from a sum to a score. In float32 too it is neither zero nor infinite, so it makes no NaN."""
    return min(max(length**-length_penalty, 1e-30), 1e30)


class Beams(NamedTuple):
    """The hypotheses after a step. Before the first, there is one per batch element.

    An empty slot has the sum -inf and the choice `end`. A finished batch element has only empty slots.
    """

    tokens: Tensor  # [b, beam], the last of each hypothesis
    choices: Tensor  # [b, beam], which made each hypothesis
    sums: Tensor  # [b, beam], highest first
    paths: Tensor | None  # [b, beam, length], if an option reads them
    pool_scores: Tensor  # [b, beam], highest first and then oldest first; +inf first after a score of NaN or +inf
    pool_endings: Tensor  # [b, beam], (length - 1) · beam · vocabulary + the last choice
    max_lengths: Tensor  # [b, 1]
    last_length_factors: Tensor  # [b, 1], the length factor of each
    rows: Tensor  # [b, 1], counting from 0
    are_all_live: bool  # whether the host knows that no hypothesis has ended and no slot is empty


class Hypotheses(NamedTuple):
    """The contents of the pools. A *node* is a live hypothesis, numbered length · beam + its index in the beam."""

    tokens: Tensor  # [B, beam, length], padded with `end`
    scores: Tensor  # [B, beam]
    parent_nodes: Tensor | None  # [B, beam, length]: the node that each token follows, or -1 in the padding


class BeamState(Protocol):
    """Tensors of [b, hypotheses, ...] that are reordered with their hypotheses."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self: ...
