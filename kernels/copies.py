"""Copy the entries of a decoder's buffers from and to the caller's tensors, with a cast and any strides."""

import triton.language as tl

from .config import cache_results
from .launch import Launcher, kernel
from .tiles import get_program_index, split_program

BLOCK_M, BLOCK_N = tl.constexpr(16), tl.constexpr(128)


@kernel
def copy_steps(
    out: tl.tensor, source: tl.tensor, lengths: tl.tensor,
    out_step_stride: tl.int64, out_row_stride: tl.int64, source_step_stride: tl.int64, source_row_stride: tl.int64,
    n_rows: tl.int32, n_steps: tl.int32, width: tl.int32, KIND: tl.constexpr, program: tl.tensor = None,
):
    """out[step, row] = source[step, row], or zeros if `source` is None. `KIND` says how `lengths` applies.

    "SEQUENCE" writes zeros from each row's length on, "TO_LENGTH" writes zeros except at that length, and
    "FROM_LENGTH" reads the step at that length.
    """
    row_block, column_block = split_program(get_program_index(program), tl.cdiv(width, BLOCK_N))
    flat_rows = row_block * BLOCK_M + tl.arange(0, BLOCK_M)
    # [BLOCK_M] each
    steps, rows = flat_rows // n_rows, flat_rows % n_rows
    is_written = steps < n_steps
    is_read, source_steps = is_written, steps
    if lengths is not None:
        row_lengths = tl.load(lengths + rows).to(tl.int64)
        if KIND == "FROM_LENGTH":
            source_steps = row_lengths
        else:
            is_read &= steps < row_lengths if KIND == "SEQUENCE" else steps == row_lengths
    elif KIND == "TO_LENGTH":
        is_read &= steps == n_steps - 1
    columns = (column_block * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    # [BLOCK_M, BLOCK_N]
    tile = tl.zeros([BLOCK_M, BLOCK_N], out.dtype.element_ty)
    if source is not None:
        row_pointers = source + source_steps * source_step_stride + rows * source_row_stride
        tile = tl.load(row_pointers[:, None] + columns, is_read[:, None] & (columns < width), 0.0).to(tile.dtype)
    row_pointers = out + steps * out_step_stride + rows * out_row_stride
    tl.store(row_pointers[:, None] + columns, tile, is_written[:, None] & (columns < width))


@cache_results
def configure_copy(kind: str) -> Launcher:
    return Launcher(copy_steps, 4, 1, KIND=kind)


def count_copy_programs(row_count: int, width: int) -> int:
    return -(-row_count // BLOCK_M.value) * -(-width // BLOCK_N.value)
