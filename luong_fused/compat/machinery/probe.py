"""The inputs on which `fuse` compares a layer with its replacement."""

import torch
from torch import Tensor


class Probe:
    """Create seeded inputs for one batch, and record them so that their gradients and final values can be compared."""

    def __init__(self, lengths: tuple[int, ...], step_count: int, scale: float, dtype: torch.dtype) -> None:
        self.lengths, self.source_length, self.step_count = lengths, max(lengths), step_count
        self._scale, self._dtype, self._generator = scale, dtype, torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []
        self.arguments: list[Tensor] = []

    def record(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy of `tensor` that the layer may modify in place."""
        if tensor.is_floating_point():
            self.leaves.append(tensor.requires_grad_())
        self.arguments.append(tensor.clone(memory_format=torch.contiguous_format))
        return self.arguments[-1]

    def create_normal(self, *shape: int, batch_axis: int = 0) -> Tensor:
        """Return a tensor of `shape`, with the batch inserted at `batch_axis`."""
        shape = *shape[:batch_axis], len(self.lengths), *shape[batch_axis:]
        return self.record(self._scale * torch.randn(shape, generator=self._generator, dtype=self._dtype))

    def create_memory(self, width: int, batch_axis: int = 0) -> Tensor:
        return self.create_normal(self.source_length, width, batch_axis=batch_axis)

    def create_tokens(self, vocabulary_size: int, unread_count: int = 0) -> Tensor:
        """`unread_count` further columns show a loop whose length follows the tokens where the known one's does not."""
        shape = len(self.lengths), self.step_count + unread_count
        return self.record(torch.randint(vocabulary_size, shape, generator=self._generator))

    def create_lengths(self) -> Tensor:
        return self.record(torch.tensor(self.lengths))

    def create_mask(self, at_padding: bool) -> Tensor:
        """Return a [B, S] mask whose value at the padding is `at_padding`."""
        return self.record((torch.arange(self.source_length) >= torch.tensor(self.lengths)[:, None]) == at_padding)
