"""Types and helpers for launch configurations. Each kernel family has its table and formulas in a `*_config.py`.

Nothing is autotuned at run time. `make tune` prints the tables for the current GPU.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from .launch import FOLLOW_PYTORCH_PRECISION


class KernelConfig(NamedTuple):
    block_m: int  # queries, or a decoder's batch elements
    block_k: int  # source positions, or the K of a weight
    block_n: int  # columns of the width
    num_warps: int
    num_stages: int


type KernelConfigs = dict[tuple[str, int], KernelConfig]  # keyed by kernel family and element size in bytes

MAX_SHORT_SOURCE = 128  # up to this length a source is one tile, and a step is one launch
_cache_clearers: list[Callable[[], None]] = []


def cache_results[Function: Callable[..., object]](function: Function) -> Function:
    """Cache the results of `function` until `clear_launcher_caches`."""
    cached_function = functools.lru_cache(4096)(function)
    _cache_clearers.append(cached_function.cache_clear)
    return cast(Function, cached_function)


def register_cache_clearer(clear: Callable[[], None]) -> None:
    """Make `clear_launcher_caches` also clear another cache that refers to launchers."""
    _cache_clearers.append(clear)


def clear_launcher_caches() -> None:
    """Apply a change to a KERNEL_CONFIGS table to everything except existing bindings."""
    for clear in _cache_clearers:
        clear()


def round_up_to_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def get_dot_precision(dtype: torch.dtype) -> str:
    return FOLLOW_PYTORCH_PRECISION if dtype is torch.float32 else "ieee"
