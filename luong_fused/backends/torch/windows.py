"""Local attention: gather each query's window, so that the rest of the source is not read."""

import torch
from torch import Tensor

from ...core.options import AttentionOptions, compute_valid_mask
from ..interface import Operands


class Windows:
    """The windows of a call, cut out as a batch of B · T short sentences with one query each."""

    def __init__(self, operands: Operands, options: AttentionOptions) -> None:
        query, keys, values, v, center, _, _, _ = operands
        assert center is not None
        batch, self.size, self.source_length = len(query), 2 * options.radius + 1, keys.shape[1]
        self.rows, center = query.shape[:-1], center.view(batch, -1, 1)
        first = (center.floor() - options.radius).nan_to_num_().clamp_(0, self.source_length - self.size)
        self.positions = first.long() + torch.arange(self.size, device=query.device)  # [B, T, size]
        self.batch_indices = torch.arange(batch, device=query.device).view(batch, 1, 1)
        present, values = (
            compute_valid_mask(options, self.source_length),
            None if values is None else self.select_memory(values),
        )
        self.operands = Operands(
            self.select_queries(query), self.select_memory(keys), values, v, (center - first).view(-1, 1)
        )
        self.options = options._replace(
            lengths=None,
            present=None if present is None else self.select_memory(present),
            mask=None if options.mask is None else self.select_scores(options.mask),
            dropout=None if options.dropout is None else self.select_scores(options.dropout),
            key_cache=None,
            padding_cache=None,
        )

    @staticmethod
    def is_profitable(operands: Operands, options: AttentionOptions) -> bool:
        """Gathering a position costs about as much as attending to three in place."""
        query, center = operands.query, operands.center
        if center is None or operands.history is not None or not query.numel():
            return False
        query_count = query.shape[1] if query.dim() == 3 else 1
        narrow = 3 * query_count * (2 * options.radius + 1) < operands.keys.shape[1]
        return narrow and not (center.is_cpu and center.isnan().any())  # a window around NaN covers the sentence

    def select_memory(self, memory: Tensor) -> Tensor:
        if not memory.is_contiguous():
            return memory[self.batch_indices, self.positions].flatten(0, 1)
        rows = memory.flatten(0, 1).index_select(0, (self.batch_indices * self.source_length + self.positions).view(-1))
        return rows.unflatten(0, (-1, self.size))

    def select_queries(self, rows: Tensor) -> Tensor:
        return rows.reshape(self.rows.numel(), 1, rows.shape[-1])

    def select_scores(self, scores: Tensor) -> Tensor:
        return self.select_queries(scores.reshape(*self.positions.shape[:2], -1).gather(2, self.positions))

    def scatter_scores(self, scores: Tensor) -> Tensor:
        whole = scores.new_zeros(*self.positions.shape[:2], self.source_length)
        return whole.scatter_(2, self.positions, scores.view(self.positions.shape))

    def restore_queries(self, rows: Tensor) -> Tensor:
        return rows.resize_(*self.positions.shape[:2], rows.shape[-1])
