"""The location term, a tile at a time: the convolution is a product with the history's windows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.options import AttentionOptions, compute_valid_mask
from ..interface import NeedsInputGrad, Operands
from .tiles import Tile


class LocationTerm:
    """Adds the term to each tile in turn, and sums its gradients. `d_weight` is not yet multiplied by v."""

    def __init__(self, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad = NeedsInputGrad()) -> None:  # noqa: B008 (immutable)
        history, filters, weight, v = operands.history, operands.filters, operands.location_weight, operands.v
        assert history is not None and filters is not None and weight is not None and v is not None
        self._history, self._filters, self._size, self._weight = history, filters.flatten(1), filters.shape[2], weight
        self._present = compute_valid_mask(options, history.shape[3]) if options.masks_history else None
        self.width = self._filters.shape[1]  # of a position's window
        self._scaled_weight = v.unsqueeze(1) * self._weight
        self.d_filters = torch.zeros_like(self._filters) if needs.filters else None
        self.d_weight = self._weight.new_zeros(self._weight.shape) if needs.location_weight else None
        padded_length = history.shape[3] + self._size - 1
        self._d_padded = history.new_zeros(*history.shape[:3], padded_length) if needs.history else None

    def _get_span(self, tile: Tile) -> slice:
        """The positions of the padded history that the tile's windows cover."""
        return slice(tile.positions.start, tile.positions.stop + self._size - 1)

    def add_to(self, tile: Tile, multiple: float) -> None:
        history = tile.select_queries(self._history)
        if self._present is not None:
            history = history.where(self._present[tile.batch_indices, None, None], 0)
        padded = pad(history, (self._size // 2, self._size // 2))[..., self._get_span(tile)]
        windows = tile.permute_to_storage_order(padded.unfold(3, self._size, 1).transpose(2, 3))  # [b, t, s, I, K]
        self._windows = windows.reshape(-1, self.width)
        self._features = self._windows @ self._filters.T
        tile.permute_to_storage_order(tile.buffer).flatten(0, 2).addmm_(self._features, self._weight.T, alpha=multiple)

    def add_gradients(self, tile: Tile, d_scores: Tensor, slope: Tensor) -> None:
        """For the tile that was last added to. `d_scores` and the tanh's `slope` are in its stored order."""
        d_column, slope = d_scores.reshape(-1, 1), slope.flatten(0, 2)
        if self.d_weight is not None:
            self.d_weight += ((self._features * d_column).T @ slope).T
        if self.d_filters is None and self._d_padded is None:
            return
        d_features = (slope @ self._scaled_weight).mul_(d_column)
        if self.d_filters is not None:
            self.d_filters.addmm_(d_features.T, self._windows)
        if self._d_padded is not None:
            b, t, s, _ = tile.buffer.shape
            size, length = self._size, s + 2 * (self._size - 1)
            d_windows = pad(self._filters.T @ d_features.view(b * t, s, -1).mT, (size - 1, size - 1))
            # Each tap's row is read one position further to the left, which lines its terms up with the history.
            shape = b, t, self.width // size, size, s + size - 1
            strides = t * self.width * length, self.width * length, size * length, length - 1, 1
            tile.select_queries(self._d_padded)[..., self._get_span(tile)] += d_windows.as_strided(
                shape, strides, size - 1
            ).sum(3)

    def compute_history_gradient(self) -> Tensor | None:
        if self._d_padded is None:
            return None
        result = self._d_padded.narrow(3, self._size // 2, self._history.shape[3])
        return (
            result.contiguous() if self._present is None else result.where(self._present[:, None, None], 0).contiguous()
        )
