"""The batch elements that a search still runs. The caller's own functions receive all B of them, in order."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from ..core import runtime
from ..core.fallback_log import log_fallback


def are_row_independent(modules: Iterable[nn.Module]) -> bool:
    """Whether `modules` run only PyTorch's code and this package's, which hold no per-row data."""
    return all(
        type(part).__module__.startswith(("torch.", "luong_fused.")) and runtime.is_unmodified_module(part, type(part))
        for part in modules
    )


class ActiveBatch:
    def __init__(self, size: int) -> None:
        self.size = size
        self.rows: Tensor | None = None  # the active batch indices, once any has been dropped
        self._rows_by_count: dict[int, Tensor] = {}

    def select(self, indices: Tensor) -> None:
        """Keep the active batch elements at `indices`."""
        self.rows = self._rows_by_count[len(indices)] = indices if self.rows is None else self.rows[indices]

    def scatter_rows(self, tensor: Tensor, fill: int) -> Tensor:
        """Return [B, ...], with `tensor` in the rows that were active when it was computed and `fill` in the others."""
        if len(tensor) == self.size:
            return tensor
        result = tensor.new_full((self.size, *tensor.shape[1:]), fill)
        return result.index_copy_(0, self._rows_by_count[len(tensor)], tensor)

    def stack_steps(self, steps: Sequence[Tensor]) -> Tensor:
        """Return [B, steps, ...], with zeros from the step at which a row was dropped."""
        if self.rows is None:
            return torch.stack(tuple(steps), 1)
        runs = itertools.groupby(steps, len)
        return torch.cat([self.scatter_rows(torch.stack(tuple(run), 1), 0) for _, run in runs], 1)

    def call_function(
        self, name: str, function: Callable[..., Tensor], fills: Sequence[int], *tensors: Tensor
    ) -> Tensor:
        """Return the active rows of a caller's `function` of `tensors`, whose dropped rows are set to `fills`."""
        rows = self.rows
        if rows is not None and (
            runtime.is_unmodified_module(function, nn.Embedding) or runtime.is_unmodified_module(function, nn.Linear)
        ):
            rows = None
        if rows is not None:
            reason = "it is not a plain nn.Embedding or nn.Linear, and may hold data for each sentence"
            log_fallback(f"beam_search gives {name} the finished sentences too", reason)
            tensors = tuple(map(self.scatter_rows, tensors, fills))
        result, argument = function(*tensors), tensors[0]
        if not isinstance(result, Tensor):
            raise TypeError(f"{name} must return a tensor, got {type(result).__name__}")
        shape, expected = result.shape, argument.shape
        if len(shape) != 3 or shape[0] != expected[0] or shape[1] != expected[1]:
            raise ValueError(
                f"{name} must return the shape [{expected[0]}, {expected[1]}, width] for {list(expected)}, "
                f"got {list(shape)}"
            )
        if result.device != argument.device:
            raise ValueError(
                f"{name} must return a tensor on the memory's device, {argument.device}, got {result.device}"
            )
        return result if rows is None else result.index_select(0, rows)
