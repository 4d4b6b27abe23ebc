"""Launch configurations for kernels/gemm.py and kernels/cells.py.

These GEMMs are so small that they are bound by L2 reads, not by arithmetic. A program reads (block_m + block_n) · K
elements, so a few large tiles read fewer bytes in total, while many small tiles read on more SMs in parallel. Among the
tiles within the limits of KERNEL_CONFIGS, `select_block_sizes` picks the one with the lowest estimated read time.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import cells, gemm
from .config import KernelConfig, KernelConfigs, cache_results, get_dot_precision, round_up_to_power_of_two
from .gemm import GemmOperandLayout
from .launch import Launcher, get_max_shared_memory, get_sm_count

# Upper bounds on the block sizes.
KERNEL_CONFIGS: KernelConfigs = {
    ("gemm", 2): KernelConfig(128, 256, 128, 8, 4),
    ("gemm", 4): KernelConfig(64, 64, 128, 8, 4),
    ("gemm", 8): KernelConfig(16, 16, 32, 4, 1),
    ("cell_forward", 2): KernelConfig(64, 256, 128, 8, 4),
    ("cell_forward", 4): KernelConfig(32, 64, 128, 8, 4),
    ("cell_forward", 8): KernelConfig(16, 16, 32, 4, 1),
    ("cell_backward", 2): KernelConfig(32, 256, 64, 8, 4),
    ("cell_backward", 4): KernelConfig(16, 64, 128, 8, 4),
    ("cell_backward", 8): KernelConfig(16, 16, 32, 4, 1),
}
MIN_MMA_SIZE: int = gemm.MIN_MMA_SIZE.value
# By element size: up to this M, a tensor core would mostly multiply padding. Scalar FMAs allow a much smaller BLOCK_N,
# so that every SM reads part of the weight. A program then holds FMA_ACCUMULATOR_SIZE partial sums.
MAX_FMA_ROWS, FMA_ACCUMULATOR_SIZE = {2: 2, 4: 8, 8: 0}, 8192
WARPGROUP_BLOCK_N = 64  # what four warps multiply in one instruction, directly from shared memory
MAX_SPLIT_K, MIN_K_PER_SPLIT = 16, 128
ELEMENTWISE_BLOCK_SIZE = 512  # elements
# Bytes per cycle for one SM: from L2 while all other SMs also read, and from shared memory to the tensor cores.
L2_BANDWIDTH, SHARED_MEMORY_BANDWIDTH = 34, 42
LAUNCH_CYCLES = 2300  # the gap between two kernels of a CUDA graph

type GemmOperandLayouts = tuple[GemmOperandLayout | None, ...]  # one per operand of a kernel


class BatchShape(NamedTuple):
    """What the block sizes of a launch depend on, besides its operand layouts."""

    dtype: torch.dtype
    device: int
    n_rows: int


class GemmSize(NamedTuple):
    n: int
    k: int


class BlockSizes(NamedTuple):
    block_m: int
    block_n: int
    split_k: int = 1

    def count_programs(self, n_rows: int, widths: Sequence[int]) -> int:
        return -(-n_rows // self.block_m) * sum(-(-width // self.block_n) for width in widths) * self.split_k


NARROW_FLOAT32_BLOCKS = BlockSizes(2 * MIN_MMA_SIZE, MIN_MMA_SIZE)


class GridLauncher(NamedTuple):
    launcher: Launcher
    blocks: BlockSizes
    widths: tuple[int, ...]
    cycles: float  # estimated

    def count_programs(self, n_rows: int) -> int:
        return self.blocks.count_programs(n_rows, self.widths)


def estimate_cycles(shape: BatchShape, gemms: Sequence[GemmSize], blocks: BlockSizes) -> float:
    """Estimate the cycles to read the operands of `gemms`, and to write and read any split-K partial sums."""
    row_bytes = shape.dtype.itemsize * max(size.k for size in gemms) / blocks.split_k
    partial_sum_bytes = 8 * blocks.block_m * blocks.block_n * (blocks.split_k > 1)
    l2_bytes = (blocks.block_m + blocks.block_n) * row_bytes + partial_sum_bytes
    # A float32 operand is split into two TF32 values, so the source passes through shared memory twice more.
    shared_memory_bytes = l2_bytes + 2 * blocks.block_m * row_bytes * (shape.dtype is torch.float32)
    programs_per_sm = blocks.count_programs(shape.n_rows, [size.n for size in gemms]) / get_sm_count(shape.device)
    return max(
        math.ceil(programs_per_sm) * shared_memory_bytes / SHARED_MEMORY_BANDWIDTH,
        programs_per_sm * l2_bytes / L2_BANDWIDTH,
    )


def _list_powers_of_two(minimum: int, maximum: int) -> list[int]:
    return [minimum << shift for shift in range(max(1, (maximum // minimum).bit_length()))]


def select_block_sizes(family: str, shape: BatchShape, gemms: Sequence[GemmSize], max_split_k: int = 1) -> BlockSizes:
    """Return the block sizes for `gemms`: an FMA tile for small M, otherwise the tile with the fewest cycles."""
    limits = KERNEL_CONFIGS[family, shape.dtype.itemsize]
    fma_rows, width = MAX_FMA_ROWS[shape.dtype.itemsize], gemms[0].n
    # A second FMA block along M is still faster if tensor core tiles would leave most SMs idle.
    is_narrow = max_split_k == 1 and width * 8 <= WARPGROUP_BLOCK_N * get_sm_count(shape.device)
    if 0 < shape.n_rows <= fma_rows * (1 + is_narrow):
        block_n = round_up_to_power_of_two(-(-shape.n_rows // fma_rows) * width // get_sm_count(shape.device))
        # With a small K, more programs gain nothing.
        min_block_n = min(round_up_to_power_of_two(FMA_ACCUMULATOR_SIZE // 4 // gemms[0].k), WARPGROUP_BLOCK_N)
        return BlockSizes(
            min(fma_rows, round_up_to_power_of_two(shape.n_rows)), max(4, min_block_n, min(block_n, MIN_MMA_SIZE))
        )
    # With a smaller BLOCK_N, every warp would repeat the TF32 split of the same float32 operands. That is still faster
    # where a narrow tile gives each program an SM of its own.
    narrow = NARROW_FLOAT32_BLOCKS
    fits_one_wave = narrow.count_programs(shape.n_rows, [width]) <= get_sm_count(shape.device)
    if shape.dtype is torch.float32 and max_split_k == 1 and shape.n_rows >= narrow.block_m and fits_one_wave:
        return narrow
    min_mma_block_n = min(WARPGROUP_BLOCK_N, limits.block_n) if shape.dtype is torch.float32 else MIN_MMA_SIZE
    block_ms = _list_powers_of_two(MIN_MMA_SIZE, min(limits.block_m, round_up_to_power_of_two(shape.n_rows)))
    choices = itertools.product(
        block_ms, _list_powers_of_two(min_mma_block_n, limits.block_n), _list_powers_of_two(1, max_split_k)
    )
    # Ties go to the smaller tile: more programs, each with lower latency.
    candidates = itertools.starmap(BlockSizes, choices)
    return min(candidates, key=lambda blocks: (estimate_cycles(shape, gemms, blocks), blocks.block_m * blocks.block_n))


def _create_launcher(
    family: str, function: object, shape: BatchShape, blocks: BlockSizes, **constants: object,
) -> Launcher:
    limits = KERNEL_CONFIGS[family, shape.dtype.itemsize]
    layouts = [layout for layout in constants.values() if isinstance(layout, GemmOperandLayout)]
    bytes_per_k = (blocks.block_m + blocks.block_n) * shape.dtype.itemsize
    bytes_per_k += blocks.block_m * max(4, shape.dtype.itemsize) * any(not layout.masks_result for layout in layouts)
    # Reserve two stages of shared memory for layout conversions and split operands.
    max_block_k = get_max_shared_memory(shape.device) // ((limits.num_stages + 2) * bytes_per_k)
    k = max(layout.k // layout.split_k for layout in layouts)
    block_k = _list_powers_of_two(MIN_MMA_SIZE, min(limits.block_k, max_block_k, round_up_to_power_of_two(k) // 2))[-1]
    if blocks.block_m < MIN_MMA_SIZE:
        block_k = min(FMA_ACCUMULATOR_SIZE // (blocks.block_m * blocks.block_n), round_up_to_power_of_two(k), 512)
    return Launcher(
        function, limits.num_warps if blocks.block_n > WARPGROUP_BLOCK_N else 4, limits.num_stages, **constants,
        BLOCK_M=blocks.block_m, BLOCK_N=blocks.block_n, BLOCK_K=block_k, PRECISION=get_dot_precision(shape.dtype),
    )


def _configure_operand_sum(
    family: str, function: object, shape: BatchShape, n_columns: int, layouts: GemmOperandLayouts, **constants: object
) -> GridLauncher:
    """Configure a kernel that sums the operands of `layouts` and of any layout among `constants`."""
    constants |= dict(zip(("FIRST", "SECOND", "THIRD"), layouts, strict=False))
    if k := sum(layout.k for layout in constants.values() if isinstance(layout, GemmOperandLayout)):
        blocks = select_block_sizes(family, shape, [GemmSize(n_columns, k)])
    else:
        block_n = min(WARPGROUP_BLOCK_N, round_up_to_power_of_two(n_columns))
        blocks = BlockSizes(ELEMENTWISE_BLOCK_SIZE // block_n, block_n)
    cycles = estimate_cycles(shape, [GemmSize(n_columns, k)], blocks)
    return GridLauncher(_create_launcher(family, function, shape, blocks, **constants), blocks, (n_columns,), cycles)


@cache_results
def configure_gemm_epilogue(shape: BatchShape, width: int, layouts: GemmOperandLayouts, tanh: bool) -> GridLauncher:
    return _configure_operand_sum("gemm", gemm.gemm_epilogue, shape, width, layouts, WIDTH=width, TANH=tanh)


@cache_results
def configure_cell_forward(
    shape: BatchShape, width: int, layouts: GemmOperandLayouts, recurrent: GemmOperandLayout,
) -> GridLauncher:
    return _configure_operand_sum(
        "cell_forward", cells.cell_forward, shape, 4 * width, layouts, H=width, RECURRENT=recurrent
    )


@cache_results
def configure_cell_backward(shape: BatchShape, width: int, layouts: GemmOperandLayouts) -> GridLauncher:
    return _configure_operand_sum("cell_backward", cells.cell_backward, shape, width, layouts, H=width)


@cache_results
def configure_split_k_gemm(
    shape: BatchShape, widths: tuple[int, ...], layouts: tuple[GemmOperandLayout, ...],
) -> GridLauncher | None:
    """Return None if the GEMMs would finish sooner inside their consumer kernels, which needs no extra launch."""
    gemms = [GemmSize(width, layout.k) for width, layout in zip(widths, layouts, strict=True)]
    blocks = select_block_sizes(
        "gemm", shape, gemms, min(MAX_SPLIT_K, min(layout.k for layout in layouts) // MIN_K_PER_SPLIT)
    )
    unsplit_cycles = sum(
        estimate_cycles(shape, [size], select_block_sizes("cell_backward", shape, [size])) for size in gemms
    )
    if blocks.block_m < MIN_MMA_SIZE or unsplit_cycles < estimate_cycles(shape, gemms, blocks) + LAUNCH_CYCLES:
        return None
    first, second, *_ = (*(layout._replace(split_k=blocks.split_k) for layout in layouts), None)
    launcher = _create_launcher(
        "gemm", gemm.split_k_gemm, shape, blocks,
        FIRST_WIDTH=widths[0], FIRST=first, SECOND_WIDTH=widths[-1], SECOND=second,
    )
    return GridLauncher(launcher, blocks, widths, estimate_cycles(shape, gemms, blocks))


@cache_results
def configure_accumulate() -> Launcher:
    return Launcher(gemm.accumulate, 4, 1, BLOCK=ELEMENTWISE_BLOCK_SIZE)
