"""Launch configurations for kernels/step.py, and the number of programs per row."""

import math
from typing import Literal, NamedTuple

import torch

from . import step
from .config import MAX_SHORT_SOURCE, KernelConfig, KernelConfigs, cache_results, round_up_to_power_of_two
from .launch import Launcher

# block_k · block_n is an element budget for num_warps warps, not a shape: the tile's shape follows the width.
KERNEL_CONFIGS: KernelConfigs = {
    ("step", 2): KernelConfig(1, 32, 512, 8, 1),
    ("step", 4): KernelConfig(1, 16, 512, 8, 1),
    ("step", 8): KernelConfig(1, 4, 512, 8, 1),
}
MAX_ROW_BYTES = 16384  # in the accumulator dtype: a step holds whole rows in registers
ROW_BYTES_PER_THREAD = 128  # a thread holds this much of each of the query, v and the context at once
MAX_TINY_SOURCE = 16  # up to this length the tile is smaller; more sizes would compile more variants
MAX_SPLITS = 64
RESIDENT_PROGRAMS = 2  # per SM, with the warps of KERNEL_CONFIGS
WIDE_ROW = 1024  # columns from which a 16-bit `step_backward` has too few loads in flight with the usual tile
POSITIONS_PER_LAUNCH = 96  # a program reads about this many positions in the time of one extra launch

type Stage = Literal["values", "softmax", "after values", "all"]


class OccupancyHint(NamedTuple):
    """What the tile choice needs to know about the grid. It varies little with lengths, so few variants compile."""

    programs: int = 1  # programs per row that fill the GPU: a power of two
    overlapping: bool = False  # whether an SM gets more programs than it can hold with all their warps
    tiny: bool = False  # whether a row reads at most MAX_TINY_SOURCE positions


def compute_num_splits(n_rows: int, n_positions: int, sm_count: int) -> tuple[int, OccupancyHint]:
    """Return `num_splits` along S: 1 unless the higher SM utilisation outweighs the reduction launch."""
    rows_per_sm = max(n_rows, 1) / sm_count
    if n_positions <= MAX_SHORT_SOURCE or n_positions * (math.ceil(rows_per_sm) - rows_per_sm) < POSITIONS_PER_LAUNCH:
        return 1, OccupancyHint(overlapping=rows_per_sm > RESIDENT_PROGRAMS, tiny=n_positions <= MAX_TINY_SOURCE)
    # One program per SM, or up to two if the splits stay long, which balances unequal source lengths.
    splits_to_fill = min(max(int(1 / rows_per_sm), 4 if rows_per_sm > 1 / 2 else 2), MAX_SPLITS // 2)
    num_splits = min(
        max(splits_to_fill, n_positions // MAX_SHORT_SOURCE), 2 * splits_to_fill, n_positions // MAX_TINY_SOURCE
    )
    return num_splits, OccupancyHint(round_up_to_power_of_two(splits_to_fill), splits_to_fill * rows_per_sm > 1)


def compute_bucket_splits(n_rows: int, n_positions: int, sm_count: int, row_bucket: int) -> tuple[int, OccupancyHint]:
    """Like `compute_num_splits`, with one hint for all short sources and one for all long ones in a `row_bucket`."""
    if n_positions <= MAX_SHORT_SOURCE or 2 * row_bucket > sm_count:
        return 1, OccupancyHint(overlapping=row_bucket > RESIDENT_PROGRAMS * sm_count)
    programs = min(max(4, round_up_to_power_of_two(sm_count // row_bucket + 1) // 2), MAX_SPLITS // 2)
    return min(sm_count // max(n_rows, 1), 2 * programs, n_positions // MAX_TINY_SOURCE), OccupancyHint(programs)


def _select_tile(
    dtype: torch.dtype, widths: tuple[int, ...], block_d: int, hint: OccupancyHint, max_block_s: int = 0,
    growth: int = 1,
) -> dict[str, int]:
    """Return the warps and the tile, `growth` times the usual one, that read `block_d` columns of these `widths`."""
    limits = KERNEL_CONFIGS["step", dtype.itemsize]
    threads_per_row = block_d * max(dtype.itemsize, 4) // ROW_BYTES_PER_THREAD
    # Every warp repeats a program's fixed work, so use fewer warps when other programs can fill the SM.
    warps = max(1, limits.num_warps // 2 if hint.overlapping else limits.num_warps, threads_per_row // 32)
    budget = growth * limits.block_k * limits.block_n * warps // limits.num_warps
    block_s = max(1, min(budget // block_d, (MAX_TINY_SOURCE if hint.tiny else max_block_s) or growth * limits.block_k))
    vector_size = math.gcd(16 // dtype.itemsize, *widths)  # elements per load
    group_width = min(block_d, vector_size * max(32, threads_per_row))
    num_row_groups = min(block_s, 32 * warps * vector_size // group_width)
    return {
        "warps": warps, "stages": 1, "BLOCK_S": block_s,
        "NUM_ROW_GROUPS": num_row_groups, "GROUP_WIDTH": group_width, "STAGES": limits.num_stages,
    }


def can_hold_rows(dtype: torch.dtype, key_width: int, value_width: int) -> bool:
    """Return whether `step_forward` can hold a row in registers. The other kernels accept any width."""
    return max(key_width, value_width) * max(dtype.itemsize, 4) <= MAX_ROW_BYTES


@cache_results
def configure_step_forward(dtype: torch.dtype, key_width: int, value_width: int, hint: OccupancyHint) -> Launcher:
    tile = _select_tile(dtype, (key_width, value_width), round_up_to_power_of_two(max(key_width, value_width)), hint)
    key_block, value_block = (
        max(round_up_to_power_of_two(width), tile["GROUP_WIDTH"]) for width in (key_width, value_width)
    )
    return Launcher(
        step.step_forward, KEY_WIDTH=key_width, VALUE_WIDTH=value_width, BLOCK_KEY=key_block, BLOCK_VALUE=value_block,
        **tile,
    )


@cache_results
def configure_reduce_splits(value_width: int, hint: OccupancyHint) -> Launcher:
    block_d = max(4, round_up_to_power_of_two(value_width) // hint.programs)
    return Launcher(step.reduce_splits, 4, 1, VALUE_WIDTH=value_width, NUM_PROGRAMS=hint.programs, BLOCK_D=block_d)


@cache_results
def configure_step_backward(
    dtype: torch.dtype, key_width: int, value_width: int, is_additive: bool, full_workspace: bool, stage: Stage,
    hint: OccupancyHint,
) -> Launcher:
    if stage == "after values":  # a program takes one block of columns, at least a cache line
        block_d = min(max(round_up_to_power_of_two(key_width) // hint.programs, 128 // dtype.itemsize), 1024)
        tile = _select_tile(dtype, (key_width,), block_d, hint, step.SCORE_BLOCK_S.value)
    elif stage == "softmax":  # for a sequence, which has many rows with little work each
        block_d, tile = 1, {"warps": 2, "stages": 1, "BLOCK_S": 1, "NUM_ROW_GROUPS": 1, "GROUP_WIDTH": 1, "STAGES": 1}
    else:
        block_d = min(round_up_to_power_of_two(max(key_width, value_width)), 2048)
        is_wide = dtype.itemsize == 2 and block_d >= WIDE_ROW and not (hint.overlapping or is_additive)
        tile = _select_tile(dtype, (key_width, value_width), block_d, hint, growth=4 if is_wide else 1)
    return Launcher(
        step.step_backward, KEY_WIDTH=key_width, VALUE_WIDTH=value_width, FULL_WORKSPACE=full_workspace,
        VALUES=stage in ("values", "all"), SOFTMAX=stage != "values", QUERY=stage in ("after values", "all"),
        BLOCK_D=block_d, **tile,
    )
