"""Launch configurations for kernels/search.py. The vocabulary size selects among a few; no length affects them."""

from typing import NamedTuple

from . import search
from .config import cache_results, round_up_to_power_of_two
from .launch import Launcher, get_sm_count

# Maximum vocabulary size: (tokens per slice, warps). A single warp finds a maximum without a barrier.
SLICE_CONFIGS = {128: (128, 1), 64 * 512: (512, 1), 64 * 1024: (1024, 1), 2**31: (4096, 4)}
SLICE_COUNTS = 1, 16, 64, 256
# One program holds the first entry of every top-k list of its batch element, and a block of every path.
MAX_HEAD_BYTES, MAX_BEAM = 16384, 128
TENSORS_PER_LAUNCH = 6  # the (old, new) parameter pairs of `gather_parent_rows`
STEPS_PER_LAUNCH = 16  # of a search on the device. It is even, so that each launch starts at a ring buffer's entry 0.
ARGMAX_CYCLES = 600  # estimated: a load from L2, or an argmax across several warps


class RankingLaunchers(NamedTuple):
    n_slices: int
    select_top_tokens: Launcher
    advance_beams: Launcher


@cache_results
def configure_ranking(vocabulary: int, beam: int, normalises: bool, accumulator_bytes: int) -> RankingLaunchers | None:
    """Return None if one program cannot hold the top-k lists of a batch element."""
    block, warps = next(sizes for max_vocabulary, sizes in SLICE_CONFIGS.items() if vocabulary <= max_vocabulary)
    n_slices, block_beam = -(-vocabulary // block), round_up_to_power_of_two(beam)
    block_slices = next((count for count in SLICE_COUNTS if n_slices <= count), None)
    if block_slices is None or block_beam * block_slices * accumulator_bytes > MAX_HEAD_BYTES or beam > MAX_BEAM:
        return None
    merge_warps = min(16, max(1, block_beam * block_slices // 128, block_beam // 16))
    merge_launcher = Launcher(
        search.advance_beams, merge_warps, 1, NORMALISES=normalises, BLOCK_BEAM=block_beam, BLOCK_SLICES=block_slices
    )
    return RankingLaunchers(n_slices, Launcher(search.select_top_tokens, warps, 1, BLOCK=block), merge_launcher)


@cache_results
def configure_parent_gather() -> Launcher:
    return Launcher(search.gather_parent_rows, 4, 1, BLOCK=1024)


@cache_results
def configure_argmax() -> Launcher:
    return Launcher(search.feed_argmax, 4, 1, BLOCK=1024)


@cache_results
def configure_trace() -> Launcher:
    return Launcher(search.trace_hypotheses, 4, 1, BLOCK_BEAM=MAX_BEAM)


def estimate_argmax_cycles(device: int, program_count: int, argmax_count: int) -> float:
    """Estimate a phase of a persistent kernel, in which an SM runs its programs one after another."""
    return -(-program_count // get_sm_count(device)) * (1 + argmax_count) * ARGMAX_CYCLES
