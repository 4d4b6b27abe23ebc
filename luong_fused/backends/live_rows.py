"""On a CPU, skip the steps that lie past a row's input length. A GPU step takes as long for fewer rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

MIN_SKIPPED_FRACTION = 1 / 16  # of the batch: views of fewer rows have their own cost


def create_live_mask(input_lengths: Tensor, step_count: int) -> Tensor:
    """Return [T, B], true where a row has not ended."""
    return torch.arange(step_count, device=input_lengths.device).unsqueeze(1) < input_lengths


def can_skip_padded_steps(backend: str, input_lengths: Tensor | None) -> bool:
    return input_lengths is not None and input_lengths.is_cpu and backend == "torch"


class LiveRows:
    """The rows that have not ended at each of `steps`. The most are skipped if the longest rows come first."""

    def __init__(self, input_lengths: Tensor, steps: range) -> None:
        self._steps, self.mask = steps, create_live_mask(input_lengths, steps.stop)[steps.start :]
        self._indices = self.mask.flatten().nonzero()[:, 0]

    def find_runs(self) -> Iterator[tuple[range, int]]:
        """Yield consecutive runs of steps, each with the number of leading rows that it needs."""
        batch_size, start = self.mask.shape[1], 0
        row_counts = (self.mask * torch.arange(1, batch_size + 1, device="cpu")).amax(1).tolist()
        for index, count in enumerate([*row_counts, 0]):
            if row_counts[start] and (not count or count <= row_counts[start] - batch_size * MIN_SKIPPED_FRACTION):
                yield self._steps[start:index], row_counts[start]
                start = index
            if not count:
                return

    def gather(self, steps: Tensor) -> Tensor:
        """Return the live rows of `steps`, [T, B, width], as one matrix."""
        return steps.flatten(0, 1).index_select(0, self._indices)

    def scatter(self, rows: Tensor, out: Tensor) -> None:
        """The inverse of `gather`. It writes zeros where a row has ended."""
        out.zero_()[self.mask] = rows
