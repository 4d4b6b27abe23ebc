"""The sizes for which a decoder's loop is configured, and its choice between one launch and separate launches.

Every phase takes its tiles from one bucket of the row count and one of the source length, so a model compiles few
variants. Both choices follow from the shapes alone.
"""

from collections.abc import Sequence

from .config import MAX_SHORT_SOURCE, round_up_to_power_of_two
from .gemm_config import L2_BANDWIDTH, MAX_FMA_ROWS, MIN_MMA_SIZE, BatchShape
from .launch import Launcher, get_sm_count

ROW_BUCKETS = 16, 64, 128, 256
# A phase that takes the GPU fewer estimated cycles than this finishes before the host has launched the next one.
# On an H200 this estimate corresponds to about 10 microseconds, and a slow host took 7 to 10 for a launch.
MAX_CYCLES_PER_PHASE: float = 8000


def get_row_bucket(batch: BatchShape, is_training: bool) -> int:
    """Return the row count to configure for. A search of a few hypotheses is worth its own variant."""
    if batch.n_rows <= MAX_FMA_ROWS[batch.dtype.itemsize] and not is_training:
        return round_up_to_power_of_two(batch.n_rows)
    return next((size for size in ROW_BUCKETS if batch.n_rows <= size), round_up_to_power_of_two(batch.n_rows))


def get_typical_source_length(source_length: int) -> int:
    """Return the length that stands for all short sources, or for all long ones."""
    return MAX_SHORT_SOURCE // 2 if source_length <= MAX_SHORT_SOURCE else 2 * MAX_SHORT_SOURCE


def estimate_attention_cycles(bucket: BatchShape, row_width: int) -> float:
    """Estimate the cycles to read a key and a value, `row_width` elements together, at each position of each row.

    It assumes a short source: otherwise one row bucket could need the kernels of both kinds of launch.
    """
    size = bucket.n_rows * get_typical_source_length(MAX_SHORT_SOURCE) * row_width * bucket.dtype.itemsize
    return size / (get_sm_count(bucket.device) * L2_BANDWIDTH)


def select_num_warps(launchers: Sequence[Launcher]) -> int:
    """Return the warps of a kernel whose phases are `launchers`: the most of any, unless some are float32 GEMMs.

    Further warps repeat a float32 tile's split into TF32 values, which takes 1.6 times as long with eight as with four.
    """
    float32_gemms = [
        launcher
        for launcher in launchers
        if launcher.follows_precision
        and "BLOCK_M" in launcher.constants
        and launcher.get_size("BLOCK_M") >= MIN_MMA_SIZE
    ]
    return max(launcher.warps for launcher in float32_gemms or launchers)


def is_host_bound(cycles_per_phase: float) -> bool:
    """Whether one launch is faster. Otherwise separate ones are, since each then has its own number of warps."""
    return cycles_per_phase < MAX_CYCLES_PER_PHASE
