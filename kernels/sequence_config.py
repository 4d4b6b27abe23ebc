"""Launch configurations for kernels/sequence.py and kernels/additive.py."""


import math
from typing import NamedTuple

import torch

from . import additive, sequence
from .config import (
    MAX_SHORT_SOURCE,
    KernelConfig,
    KernelConfigs,
    cache_results,
    get_dot_precision,
    round_up_to_power_of_two,
)
from .launch import Launcher

# Upper bounds, with block_m along T, block_k along S and block_n along the width. For a short source, block_k · block_n
# is an element budget: the tile's shape follows S. float32 keeps block_m below 64, where a warp splits its operands
# into TF32 values in its own registers instead of through shared memory.
KERNEL_CONFIGS: KernelConfigs = {
    ("short_dot", 2): KernelConfig(64, 64, 128, 8, 3),
    ("short_dot", 4): KernelConfig(32, 64, 64, 4, 3),
    ("short_dot", 8): KernelConfig(16, 64, 32, 8, 1),
    ("short_additive", 2): KernelConfig(16, 64, 128, 8, 2),
    ("short_additive", 4): KernelConfig(16, 64, 64, 8, 2),
    ("short_additive", 8): KernelConfig(8, 64, 32, 8, 1),
    ("long_dot", 2): KernelConfig(64, 128, 128, 8, 2),
    ("long_dot", 4): KernelConfig(32, 128, 32, 4, 3),
    ("long_dot", 8): KernelConfig(32, 32, 16, 4, 1),
    ("long_additive", 2): KernelConfig(16, 64, 64, 4, 1),
    ("long_additive", 4): KernelConfig(16, 64, 64, 4, 1),
    ("long_additive", 8): KernelConfig(8, 64, 64, 4, 1),
    ("weighted_sum", 2): KernelConfig(64, 64, 128, 8, 3),
    ("weighted_sum", 4): KernelConfig(32, 32, 128, 4, 3),
    ("weighted_sum", 8): KernelConfig(32, 16, 32, 4, 1),
    ("memory_gradient", 2): KernelConfig(32, 128, 256, 8, 3),
    ("memory_gradient", 4): KernelConfig(16, 32, 128, 4, 3),
    ("memory_gradient", 8): KernelConfig(16, 32, 32, 4, 1),
    ("additive_backward", 2): KernelConfig(1, 16, 128, 4, 1),
    ("additive_backward", 4): KernelConfig(1, 16, 128, 4, 1),
    ("additive_backward", 8): KernelConfig(1, 8, 64, 2, 1),
}
MIN_MMA_SIZE = 16  # of a tensor core tile
MIN_BLOCK_S = 32  # of a short source's tile
NOMINAL_LONG_SOURCE = 512  # the length assumed for every long source


class Extent(NamedTuple):
    """What the tile choice depends on. Lengths fall into four buckets, so a kernel compiles four variants."""

    n_keys: int  # rounded up to 32, 64 or MAX_SHORT_SOURCE; otherwise NOMINAL_LONG_SOURCE
    is_short: bool  # whether one tile holds the source
    sm_count: int  # per batch element: a power of two
    is_plain: bool = True  # whether no mask, window, dropout or d_weights needs registers for each score

    @property
    def n_queries(self) -> int:
        """The assumed target length: that of the source, up to MAX_SHORT_SOURCE."""
        return min(self.n_keys, MAX_SHORT_SOURCE)

    def get_gemm_sizes(self, width: int) -> dict[str, int]:
        """Return the sizes of one batch element's GEMM, keyed by the fields of `KernelConfig`."""
        return {"block_m": self.n_queries, "block_k": self.n_keys, "block_n": width}


def _round_down_to_power_of_two(size: int) -> int:
    """Return the largest power of two that is at most `size`, or 1."""
    return round_up_to_power_of_two(max(size, 1) + 1) // 2


def compute_extent(
    dtype: torch.dtype, is_additive: bool, batch: int, n_queries: int, n_keys: int, sm_count: int
) -> Extent:
    rounded = NOMINAL_LONG_SOURCE
    if 0 < n_keys <= MAX_SHORT_SOURCE:
        rounded = max(MIN_BLOCK_S, round_up_to_power_of_two(n_keys))
    # A float32 tile of MAX_SHORT_SOURCE positions holds so few queries that two more launches cost less than reading
    # the memory again for each query block.
    has_few_rows = dtype is torch.float32 and not is_additive and n_queries > MIN_MMA_SIZE
    is_short = rounded < MAX_SHORT_SOURCE if has_few_rows else rounded <= MAX_SHORT_SOURCE
    return Extent(rounded, is_short, _round_down_to_power_of_two(sm_count // max(batch, 1)))


def get_bucket_extent(n_keys: int) -> Extent:
    """Return one of two extents for the memory's gradients after a decoder's loop, which take little of its time."""
    is_short = n_keys <= MAX_SHORT_SOURCE
    return Extent(MAX_SHORT_SOURCE // 2 if is_short else NOMINAL_LONG_SOURCE, is_short, 2 if is_short else 8)


def _limit_warps(sizes: KernelConfig, min_block_size: int) -> KernelConfig:
    """Limit a small tile to four warps: more would repeat each other's loads."""
    return sizes if min_block_size >= 64 else sizes._replace(num_warps=min(sizes.num_warps, 4))


def _shrink_to_fill_gpu(sizes: KernelConfig, min_programs: int, k_axis: str, **gemm_sizes: int) -> KernelConfig:
    """Halve the tile until one batch element's GEMM has `min_programs` programs.

    Smaller tiles read their operands more often, but leave fewer SMs idle. The shared memory that this frees enlarges
    the block along `k_axis`, the reduction axis, so that a program waits for fewer loads.
    """
    padded_sizes = {axis: max(MIN_MMA_SIZE, round_up_to_power_of_two(size)) for axis, size in gemm_sizes.items()}
    tile = {axis: min(getattr(sizes, axis), padded_sizes[axis]) for axis in padded_sizes if axis != k_axis}
    programs = math.prod(padded_sizes[axis] // tile[axis] for axis in tile)
    while programs < min_programs and tile[longest := max(tile, key=tile.__getitem__)] > MIN_MMA_SIZE:
        tile[longest], programs = tile[longest] // 2, 2 * programs
    growth = _round_down_to_power_of_two(sum(getattr(sizes, axis) for axis in tile) // sum(tile.values()))
    k_block_size = min(getattr(sizes, k_axis) * min(growth, 4), padded_sizes[k_axis])
    return _limit_warps(sizes._replace(**tile, **{k_axis: k_block_size}), min(tile.values()))


def _select_short_source_config(
    family: str, dtype: torch.dtype, widths: tuple[int, int], shape: Extent,
) -> KernelConfig:
    sizes = KERNEL_CONFIGS[family, dtype.itemsize]
    block_m, block_n = sizes.block_m, max(MIN_MMA_SIZE, sizes.block_k * sizes.block_n // shape.n_keys)
    if family == "short_additive" or dtype.itemsize == 8:
        return sizes._replace(block_k=shape.n_keys, block_n=min(block_n, sizes.block_n))
    if dtype.itemsize == 4:  # each warp holds all the weights, as two TF32 values each
        block_m = min(block_m, block_m * sizes.block_k // shape.n_keys)
    elif block_n < sizes.block_n and sizes.num_stages > 2 and math.gcd(*widths) % 8 == 0:
        # Double block_n in the same shared memory. With narrower vector loads, the addresses would spill.
        sizes, block_n = sizes._replace(num_stages=sizes.num_stages - 1), 2 * block_n
    is_largest = shape.n_keys == MAX_SHORT_SOURCE
    if shape.n_keys == MIN_BLOCK_S or (is_largest and not shape.is_plain):
        block_m = MIN_MMA_SIZE
    block_m = max(MIN_MMA_SIZE, min(block_m, shape.n_queries // shape.sm_count))
    sizes = sizes._replace(block_m=block_m, block_k=shape.n_keys, block_n=block_n)
    return sizes if is_largest else _limit_warps(sizes, block_m)


def _select_score_config(is_additive: bool, dtype: torch.dtype, widths: tuple[int, int], shape: Extent) -> KernelConfig:
    """`widths` are those of the first and the second GEMM."""
    if shape.is_short:
        return _select_short_source_config("short_additive" if is_additive else "short_dot", dtype, widths, shape)
    if is_additive:
        return KERNEL_CONFIGS["long_additive", dtype.itemsize]
    limits = KERNEL_CONFIGS["long_dot", dtype.itemsize]
    return _shrink_to_fill_gpu(limits, shape.sm_count, "block_n", **shape.get_gemm_sizes(widths[0]))


def _compute_num_groups(dtype: torch.dtype, sizes: KernelConfig) -> int:
    """Return one group of columns per warp if a warp can hold the whole tile of scores, and otherwise 1."""
    fits = dtype.itemsize < 8 and sizes.block_m * sizes.block_k <= 512 * dtype.itemsize
    return sizes.num_warps if fits and sizes.block_n >= MIN_MMA_SIZE * sizes.num_warps else 1


def _create_launcher(function: object, dtype: torch.dtype, sizes: KernelConfig, **constants: int) -> Launcher:
    return Launcher(
        function, sizes.num_warps, sizes.num_stages, BLOCK_T=sizes.block_m, BLOCK_S=sizes.block_k,
        BLOCK_D=sizes.block_n, PRECISION=get_dot_precision(dtype), **constants,
    )


@cache_results
def configure_sequence_forward(
    dtype: torch.dtype, key_width: int, value_width: int, is_additive: bool, shape: Extent
) -> Launcher:
    sizes = _select_score_config(is_additive, dtype, (key_width, value_width), shape)
    groups = max(1, 32 * sizes.num_warps // sizes.block_k) if is_additive else _compute_num_groups(dtype, sizes)
    return _create_launcher(
        sequence.sequence_forward, dtype, sizes, KEY_WIDTH=key_width, VALUE_WIDTH=value_width,
        PADDED_WIDTH=-(-key_width // (4 * groups)) * 4 * groups, NUM_GROUPS=groups,
    )


@cache_results
def configure_exponentials(width: int, padded_width: int, block: int) -> Launcher:
    return Launcher(
        additive.exponentials, 4, 1, WIDTH=width, PADDED_WIDTH=padded_width, BLOCK=block, BLOCK_D=2048 // block
    )


@cache_results
def configure_row_softmax() -> Launcher:
    """Use one warp, whose reductions need no barrier."""
    return Launcher(sequence.row_softmax, 1, 1, BLOCK_S=512)


@cache_results
def configure_sequence_backward(dtype: torch.dtype, key_width: int, value_width: int, shape: Extent) -> Launcher:
    """For a long source, return only the first launch, `value_products`."""
    sizes = _select_score_config(False, dtype, (value_width, key_width), shape)
    groups = _compute_num_groups(dtype, sizes)
    if not shape.is_short:
        return _create_launcher(sequence.value_products, dtype, sizes, WIDTH=value_width, NUM_GROUPS=groups)
    return _create_launcher(
        sequence.sequence_backward, dtype, sizes, KEY_WIDTH=key_width, VALUE_WIDTH=value_width, NUM_GROUPS=groups
    )


@cache_results
def configure_weighted_sum(dtype: torch.dtype, width: int, shape: Extent) -> Launcher:
    sizes = KERNEL_CONFIGS["weighted_sum", dtype.itemsize]
    sizes = _shrink_to_fill_gpu(sizes, shape.sm_count, "block_k", **shape.get_gemm_sizes(width))
    return _create_launcher(sequence.weighted_sum, dtype, sizes, WIDTH=width)


@cache_results
def configure_memory_gradient(dtype: torch.dtype, workspace_dtype: torch.dtype, width: int, shape: Extent) -> Launcher:
    sizes = KERNEL_CONFIGS["memory_gradient", dtype.itemsize]
    if workspace_dtype is not dtype:  # both operands are rounded in registers
        sizes = sizes._replace(
            block_m=max(MIN_MMA_SIZE, sizes.block_m // 2), block_k=max(MIN_MMA_SIZE, sizes.block_k // 2)
        )
    sizes = _shrink_to_fill_gpu(sizes, shape.sm_count, "block_m", **shape.get_gemm_sizes(width))
    return _create_launcher(sequence.memory_gradient, dtype, sizes, WIDTH=width)


@cache_results
def configure_additive_backward(dtype: torch.dtype, width: int, needs_query: bool) -> Launcher:
    """Each block of positions adds to d_query in global memory, so `needs_query` doubles BLOCK_S."""
    sizes = KERNEL_CONFIGS["additive_backward", dtype.itemsize]
    block = sizes.block_k * (2 if needs_query and dtype.itemsize < 8 else 1)
    return Launcher(
        additive.additive_backward, sizes.num_warps, sizes.num_stages, WIDTH=width, BLOCK_S=block, BLOCK_D=sizes.block_n
    )
