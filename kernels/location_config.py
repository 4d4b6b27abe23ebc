"""Launch configurations for kernels/location.py and kernels/location_memory.py."""

from typing import NamedTuple

import torch
import triton

from . import location, location_memory
from .config import KernelConfig, KernelConfigs, cache_results, get_dot_precision, round_up_to_power_of_two
from .launch import Launcher

# Upper bounds. A narrow width, many filters or a small batch lowers them.
KERNEL_CONFIGS: KernelConfigs = {
    # block_n is per warp
    ("location", 2): KernelConfig(1, 32, 32, 8, 2),
    ("location", 4): KernelConfig(1, 32, 32, 8, 2),
    ("location", 8): KernelConfig(1, 16, 16, 4, 1),
    # block_m is the queries per pass, and there is one warp per sixteen columns
    ("location_memory", 2): KernelConfig(16, 32, 64, 4, 3),
    ("location_memory", 4): KernelConfig(16, 32, 64, 4, 2),
    ("location_memory", 8): KernelConfig(16, 16, 32, 4, 1),
}
MAX_FEATURE_CHANNELS = 256  # a location kernel holds all features of a position in one tile
MIN_MMA_SIZE = 16  # of a tensor core tile
MAX_GROUPED_REGISTER_PRESSURE = 2  # above it, one warp cannot hold all features of a block
MAX_ACCUMULATOR_BYTES = 32768  # what a program of four warps can keep in registers besides its loads
MAX_WORK_PER_SM = 1024  # above it, the tiles no longer change
MIN_SCRATCH_BUDGET = 1 << 20  # elements: saving less than this does not justify another pass


class LocationShape(NamedTuple):
    """The SHAPE of kernels/location_term.py."""

    history_channels: int
    filter_size: int
    feature_channels: int
    masks_history: bool  # whether the history is read as zero at padding

    @property
    def taps(self) -> int:
        return self.history_channels * self.filter_size

    @property
    def block_channels(self) -> int:
        return max(MIN_MMA_SIZE, round_up_to_power_of_two(self.feature_channels))

    def estimate_register_pressure(self, dtype: torch.dtype) -> int:
        """Return the factor by which the bytes of a position's features shrink a tile's other axes."""
        return max(1, self.block_channels * dtype.itemsize // 64)


def _select_block_size(size: int, limit: int) -> int:
    return max(MIN_MMA_SIZE, min(round_up_to_power_of_two(size), limit))


def compute_work_per_sm(total: int, sm_count: int) -> int:
    """Return `total` / `sm_count`, rounded to a power of two so that few launchers serve all sizes."""
    return min(MAX_WORK_PER_SM, round_up_to_power_of_two(total // sm_count))


def _configure_convolution(
    function: triton.JITFunction, dtype: torch.dtype, shape: LocationShape, positions: int, width: int, **constants: int
) -> Launcher:
    """Each warp takes one group of the taps, and then one of the `width` if the kernel has a WIDTH."""
    limits, pressure = KERNEL_CONFIGS["location", dtype.itemsize], shape.estimate_register_pressure(dtype)
    if pressure > MAX_GROUPED_REGISTER_PRESSURE:
        groups, warps, columns = 1, 4, 256 // pressure
    else:
        # The reduction's cost is quadratic in the number of groups, so use fewer when the GPU is already full.
        limit = limits.num_warps // max(pressure, 4 if positions > 128 else 2 if positions > 64 else 1)
        groups = warps = max(1, min(limit, round_up_to_power_of_two(max(width, shape.taps)) // limits.block_n))
        columns = limits.block_n // pressure
    if "WIDTH" in function.arg_names:
        constants |= {"WIDTH": width, "BLOCK_D": _select_block_size(-(-width // groups), columns)}
    return Launcher(
        function, warps, limits.num_stages, SHAPE=shape, NUM_GROUPS=groups, **constants,
        BLOCK_S=_select_block_size(positions, min(limits.block_k, 64 // pressure)), BLOCK_C=shape.block_channels,
        BLOCK_TAPS=_select_block_size(-(-shape.taps // groups), min(columns, 32)), PRECISION=get_dot_precision(dtype),
    )


@cache_results
def configure_location_scores(dtype: torch.dtype, width: int, shape: LocationShape, positions: int) -> Launcher:
    """`positions` is `compute_work_per_sm` of the positions of all rows."""
    return _configure_convolution(location.location_scores, dtype, shape, positions, width)


@cache_results
def configure_location_backward(
    dtype: torch.dtype, width: int, value_width: int, shape: LocationShape, positions: int
) -> Launcher:
    return _configure_convolution(location.location_backward, dtype, shape, positions, width, VALUE_WIDTH=value_width)


@cache_results
def configure_location_context(dtype: torch.dtype, width: int, last: bool, summed: bool, columns: int) -> Launcher:
    """`columns` is `compute_work_per_sm` of the columns of all rows. Each program recomputes its row's softmax."""
    block_d = max(32, min(round_up_to_power_of_two(width), 512 if columns > 512 else 128 if columns > 128 else 32))
    return Launcher(
        location.location_context, 4, 1, WIDTH=width, LAST=int(last), SUMMED=int(summed),
        BLOCK_S=MAX_ACCUMULATOR_BYTES // max(4, dtype.itemsize) // block_d, BLOCK_D=block_d,
    )


@cache_results
def configure_location_values(width: int, value_width: int, history_channels: int) -> Launcher:
    return Launcher(
        location.location_values, 4, 1, WIDTH=width, VALUE_WIDTH=value_width, CHANNELS=history_channels,
        BLOCK_S=16, BLOCK_D=min(round_up_to_power_of_two(value_width), 64),
    )


@cache_results
def configure_history_gradient(dtype: torch.dtype, width: int, shape: LocationShape, summed: bool) -> Launcher:
    k = -(-shape.filter_size // location.HISTORY_BLOCK.value) * shape.block_channels
    warps = 4 if k * dtype.itemsize > 128 else 2
    return Launcher(
        location.history_gradient, warps, 1, WIDTH=width, SHAPE=shape, SUMMED=summed,
        BLOCK_C=shape.block_channels, BLOCK_K=_select_block_size(k, 64 * warps // dtype.itemsize),
        BLOCK_PARTIALS=4 * warps, BLOCK_D=128, PRECISION=get_dot_precision(dtype),
    )


@cache_results
def configure_location_features(dtype: torch.dtype, shape: LocationShape) -> Launcher:
    return _configure_convolution(location_memory.location_features, dtype, shape, MAX_WORK_PER_SM, 0)


@cache_results
def configure_location_memory_gradients(dtype: torch.dtype, width: int, shape: LocationShape) -> Launcher:
    limits = KERNEL_CONFIGS["location_memory", dtype.itemsize]
    pressure = shape.estimate_register_pressure(dtype)
    block_d = _select_block_size(width, min(limits.block_n, 256 // pressure))
    groups, warps = (1, 4) if pressure > MAX_GROUPED_REGISTER_PRESSURE else (block_d // 16, block_d // 16)
    return Launcher(
        location_memory.location_memory_gradients, warps, limits.num_stages, WIDTH=width, C=shape.feature_channels,
        NUM_GROUPS=groups, BLOCK_S=max(MIN_MMA_SIZE, limits.block_k // pressure), BLOCK_C=shape.block_channels,
        BLOCK_D=block_d, PRECISION=get_dot_precision(dtype),
    )


@cache_results
def configure_filter_gradient(dtype: torch.dtype, shape: LocationShape, n_column_blocks: int) -> Launcher:
    taps = _select_block_size(shape.taps, 16384 // (shape.block_channels * max(4, dtype.itemsize)))
    return Launcher(
        location_memory.filter_gradient, 8 if taps > 64 else 4, 1, SHAPE=shape,
        NUM_COLUMN_BLOCKS=n_column_blocks,
        BLOCK_S=_select_block_size(32, 64 // shape.estimate_register_pressure(dtype)), BLOCK_C=shape.block_channels,
        BLOCK_TAPS=taps, PRECISION=get_dot_precision(dtype),
    )


def compute_queries_per_pass(dtype: torch.dtype, n_queries: int, n_key_elements: int, scratch_per_query: int) -> int:
    """Limit the scratch to 4 times the keys or, in a long loop, 1/16 of the tanh output that PyTorch would save."""
    scratch_budget = max(MIN_SCRATCH_BUDGET, n_key_elements * max(4, n_queries // 16))
    max_queries = KERNEL_CONFIGS["location_memory", dtype.itemsize].block_m
    return max(1, min(n_queries, max_queries, scratch_budget // max(1, scratch_per_query)))
