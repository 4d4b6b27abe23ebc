"""Cut B · T · S · A into cache-sized tiles, for the additive score."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.options import AttentionOptions, compute_source_ends
from .positions import get_positions

CPU_TILE_BYTES = 8 << 20  # within the last-level cache, and enough work to hide the cost of calling an operation
DEVICE_TILE_BYTES = 64 << 20

_thread_state = threading.local()


class Tile(NamedTuple):
    batch_indices: slice
    queries: slice
    positions: slice
    buffer: Tensor  # [b, t, s, A], shared with the other tiles
    whole: bool  # it is the only tile, as in most steps, where slicing would be a tenth of the time
    by_position: bool  # the buffer is stored as [b, s, t, A]

    def permute_to_storage_order(self, tensor: Tensor) -> Tensor:
        """`tensor`, [b, t, s, ...], with its axes in the order that the buffer is stored in."""
        return tensor.transpose(1, 2) if self.by_position else tensor

    def select_queries(self, tensor: Tensor) -> Tensor:
        return tensor if self.whole else tensor[self.batch_indices, self.queries]

    def select_memory(self, tensor: Tensor) -> Tensor:
        return tensor if self.whole else tensor[self.batch_indices, self.positions]

    def select_scores(self, tensor: Tensor) -> Tensor:
        return tensor if self.whole else tensor[self.batch_indices, self.queries, self.positions]


def iterate_tiles(
    query: Tensor, keys: Tensor, options: AttentionOptions, by_position: bool = False, window_width: int = 0
) -> Iterator[Tile]:
    """The tiles that are not all padding, the queries changing fastest.

    `window_width` is what a location term holds for each position, which must fit as well.
    """
    (batch, query_count, width), source_length = query.shape, keys.shape[1]
    if not (query.numel() and source_length):
        return

    def create_tile(batch_indices: slice, queries: slice, positions: slice, whole: bool) -> Tile:
        b, t, s = (
            batch_indices.stop - batch_indices.start,
            queries.stop - queries.start,
            positions.stop - positions.start,
        )
        strides = (t * s * width, width, t * width, 1) if by_position else (t * s * width, s * width, width, 1)
        return Tile(batch_indices, queries, positions, buffer.as_strided((b, t, s, width), strides), whole, by_position)

    rows = max(
        1,
        (CPU_TILE_BYTES if query.is_cpu else DEVICE_TILE_BYTES) // (max(width, window_width, 1) * query.element_size()),
    )
    buffer = _get_buffer(query, min(rows, batch * query_count * source_length) * width)
    if batch * query_count * source_length <= rows:
        yield create_tile(slice(0, batch), slice(0, query_count), slice(0, source_length), True)
        return
    # Tiles that span several queries reuse their keys while those are in the cache.
    tile_positions = _compute_part_size(source_length, rows // min(query_count, 16))
    tile_queries = _compute_part_size(query_count, rows // tile_positions)
    ends = None
    if query.is_cpu:
        ends = (
            compute_source_ends(options, keys).tolist()
            if (cached := get_positions(options)) is None
            else cached.get_source_ends(keys)
        )
    for batch_indices in _list_slices(batch, _compute_part_size(batch, rows // (source_length * query_count))):
        for positions in _list_slices(source_length if ends is None else max(ends[batch_indices]), tile_positions):
            for queries in _list_slices(query_count, tile_queries):
                yield create_tile(batch_indices, queries, positions, False)


def _list_slices(size: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def _compute_part_size(size: int, max_size: int) -> int:
    """The size of the fewest equal parts of `size` that are each at most `max_size`, or 1."""
    return -(-size // -(-size // max(1, max_size)))


def _get_buffer(like: Tensor, size: int) -> Tensor:
    """On the CPU each thread keeps one: the system would clear a new one page by page, at every step."""
    if not like.is_cpu or size * like.element_size() > CPU_TILE_BYTES:
        return like.new_empty(size)
    cached = getattr(_thread_state, "buffer", None)
    if cached is None or cached.dtype is not like.dtype or cached.numel() < size:
        with torch.inference_mode(False):
            cached = _thread_state.buffer = like.new_empty(CPU_TILE_BYTES // like.element_size())
    return cached
