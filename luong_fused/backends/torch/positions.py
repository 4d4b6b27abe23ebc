"""The real positions of a batch, computed once for the steps of a bound loop.

With one query for each batch element, a product only streams the memory, and `bmm` streams the padding too. A sampled
product and a weighted embedding bag read the real rows alone, and read them faster.
"""

import functools
import warnings
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.options import AttentionOptions, compute_source_ends, compute_valid_mask
from ...core.padding import ensure_finite_padding

MIN_ELEMENTS_TO_SAMPLE = 1 << 20  # below it, the extra calls cost more than the padding
MIN_ELEMENTS_TO_SAMPLE_ONCE = 1 << 22  # a single call must also repay finding the rows


@functools.cache
def _suppress_sparse_warnings() -> None:
    """PyTorch warns about the first CSR tensor of a process, and our callers did not ask for one."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        none = torch.zeros(1, dtype=torch.int64, device="cpu")
        torch.sparse_csr_tensor(none, none[:0], none[:0], (0, 0), device="cpu")


class Positions:
    """Holds nothing of the memory's size, so a graph may keep it."""

    def __init__(self, present: Tensor | None, batch: int, source_length: int, has_finite_padding: bool) -> None:
        self.has_finite_padding = has_finite_padding  # the padding of the keys and values is known to be finite
        self._present, self._batch, self._source_length = present, batch, source_length
        self.padding = None if present is None else present.logical_not().unsqueeze_(1)
        self._ends: list[int] | None = None

    def select_first(self, row_count: int) -> "Positions":
        present = None if self._present is None else self._present[:row_count]
        return Positions(present, row_count, self._source_length, self.has_finite_padding)

    def get_source_ends(self, memory: Tensor) -> list[int]:
        if self._ends is None:
            self._ends = compute_source_ends(AttentionOptions(present=self._present), memory).tolist()
        return self._ends

    @functools.cached_property
    def _sample(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The valid rows of the flattened memory, the offset of each batch element, both as a CSR matrix, and zeros."""
        present = self._present
        if present is None:
            present = torch.ones(self._batch, self._source_length, dtype=torch.bool, device="cpu")
        rows, starts = present.reshape(-1).nonzero().view(-1), pad(present.sum(1).cumsum(0), (1, 0))
        zeros = rows.new_zeros(present.numel(), dtype=torch.float32)
        _suppress_sparse_warnings()
        matrix = torch.sparse_csr_tensor(
            starts, rows, zeros[: len(rows)], (self._batch, len(zeros)), device="cpu", check_invariants=False
        )
        return rows, starts, matrix, zeros

    @staticmethod
    def is_profitable(queries: Tensor, memory: Tensor, single_call: bool = False) -> bool:
        """Whether to use the two products below. Threads share them by batch element."""
        if memory.numel() < (MIN_ELEMENTS_TO_SAMPLE_ONCE if single_call else MIN_ELEMENTS_TO_SAMPLE):
            return False
        batch, query_count, _ = queries.shape
        return query_count == 1 < batch and memory.is_cpu and memory.dtype is torch.float32 and memory.is_contiguous()

    def compute_row_products(self, queries: Tensor, memory: Tensor) -> Tensor:
        """`queries @ memory.mT`, zero at the padding."""
        (rows, _, matrix, zeros), width = self._sample, memory.shape[2]
        columns = memory.as_strided((width, self._batch * self._source_length), (1, width))
        sampled = torch.sparse.sampled_addmm(matrix, queries.view(-1, width), columns, beta=0)
        return zeros.scatter(0, rows, sampled.values()).view(self._batch, 1, self._source_length)

    def compute_weighted_sum(self, weights: Tensor, memory: Tensor) -> Tensor:
        """`weights @ memory`, without the padding."""
        rows, starts, _, _ = self._sample
        # Given a table that requires a gradient, the bag would also prepare its own backward pass.
        table = memory.detach().view(-1, memory.shape[2])
        return torch.embedding_bag(table, rows, starts, False, 0, False, weights.take(rows), True)[0].unsqueeze_(1)


def add_positions(options: AttentionOptions, keys: Tensor, has_finite_padding: bool = False) -> AttentionOptions:
    present = compute_valid_mask(options, keys.shape[1])
    batch, source_length, _ = keys.shape
    return options._replace(
        lengths=None, present=present, padding_cache=Positions(present, batch, source_length, has_finite_padding)
    )


def get_positions(options: AttentionOptions) -> Positions | None:
    return cast("Positions | None", options.padding_cache)


def get_finite_memory(memory: Tensor, options: AttentionOptions) -> Tensor:
    """Return `memory` with finite padding."""
    positions = get_positions(options)
    return memory if positions is not None and positions.has_finite_padding else ensure_finite_padding(memory, options)
