"""Helpers of the location kernels: the convolution, the hidden layer and grouped GEMMs.

The features f are a GEMM of the history's sliding windows with the filters. A tap is one (history channel, offset) pair
of a filter. SHAPE is a `location_config.LocationShape`.

A block of positions is too short to distribute over warps. The GEMMs here therefore have a leading axis of NUM_GROUPS,
one group per warp, which partitions the taps or the width: a warp keeps its products in its own registers until the
final reduction. If that needs too many registers, NUM_GROUPS is 1.
"""

# mypy: allow-untyped-defs
# fmt: off
import triton
import triton.language as tl

from .additive import approximate_tanh
from .launch import has_ptx
from .softmax import load_key_mask
from .tiles import get_accumulator_dtype, load_vector, multiply_add


@triton.jit
def load_opaque_key_mask(
    present: tl.tensor, batch_index: tl.tensor, positions: tl.tensor, end: tl.tensor, n_keys: tl.tensor,
):
    """`load_key_mask` with its producer hidden: Triton lays out a tl.dot for the narrowest load it can trace."""
    key_mask = load_key_mask(present, batch_index, positions, end, n_keys)
    if has_ptx() and present is not None:
        opaque = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [key_mask.to(tl.int32)], tl.int32, False, 1)
        key_mask = opaque != 0
    return key_mask


@triton.jit
def load_history_mask(
    present: tl.tensor, batch_index: tl.tensor, positions: tl.tensor, end: tl.tensor, n_keys: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    """Return where the history is read. The comparison is unsigned, so a negative position is out of bounds."""
    history_mask = positions.to(tl.uint32) < (end if SHAPE.masks_history else n_keys).to(tl.uint32)
    if SHAPE.masks_history and present is not None:
        history_mask = load_key_mask(present, batch_index, tl.where(history_mask, positions, end), end, n_keys)
    return history_mask


@triton.jit
def load_windows(
    history: tl.tensor, present: tl.tensor, batch_index: tl.tensor, positions: tl.tensor, taps: tl.tensor,
    end: tl.tensor, n_keys: tl.tensor, SHAPE: tl.constexpr,
) -> tl.tensor:
    """Load the value of one query's history under each tap at each position. `taps` and `positions` broadcast."""
    SIZE: tl.constexpr = SHAPE.filter_size
    shifts = tl.where(taps < SHAPE.history_channels * SIZE, taps % SIZE - SIZE // 2, n_keys)
    history_mask = load_history_mask(present, batch_index, positions + shifts, end, n_keys, SHAPE)
    return tl.load(history + (taps // SIZE * n_keys + shifts) + positions, history_mask, 0.0)


@triton.jit
def make_group_indices(NUM_GROUPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """Return arange(NUM_GROUPS · SIZE) as [NUM_GROUPS, SIZE]."""
    return SIZE * tl.arange(0, NUM_GROUPS)[:, None] + tl.arange(0, SIZE)[None, :]


@triton.jit
def sum_groups(acc: tl.tensor) -> tl.tensor:
    """Return tl.sum(acc, 0) by halving, which passes through shared memory once and shuffles no element."""
    if acc.shape[0] == 1:
        result = tl.reshape(acc, acc.shape[1], acc.shape[2])
    else:
        pairs = tl.reshape(acc, 2, acc.shape[0] // 2, acc.shape[1], acc.shape[2])
        low, high = tl.split(tl.permute(pairs, 1, 2, 3, 0))
        result = sum_groups(low + high)
    return result


@triton.jit
def multiply_add_groups(left: tl.tensor, right: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Apply `multiply_add` to each group. With a single group, all warps compute one GEMM."""
    if acc.shape[0] == 1:
        result = multiply_add(sum_groups(left), sum_groups(right), sum_groups(acc), PRECISION)[None, :, :]
    else:
        result = multiply_add(left, right, acc, PRECISION)
    return result


@triton.jit
def _move_evens_first(tile: tl.tensor) -> tl.tensor:
    """Reorder every eight elements of the last axis as 0 2 4 6 1 3 5 7."""
    return tl.reshape(tl.trans(tl.reshape(tile, tile.numel // 8, 4, 2)), tile.shape)


@triton.jit
def permute_chained_operands(left: tl.tensor, right: tl.tensor):
    """Return the operands of a GEMM whose `left` is the result of another GEMM.

    That result has adjacent columns in one thread, whereas a TF32 GEMM needs columns four apart. K may be summed in any
    order, so both operands are permuted along K, and `left` needs no layout conversion.
    """
    if right.dtype == tl.float32:
        left, right = _move_evens_first(left), tl.trans(_move_evens_first(tl.trans(right)))
    return left, right


@triton.jit
def convolve_history(
    history: tl.tensor, filters: tl.tensor, present: tl.tensor, batch_index: tl.tensor, positions: tl.tensor,
    end: tl.tensor, n_keys: tl.tensor,
    SHAPE: tl.constexpr, NUM_GROUPS: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_TAPS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Return the features f, [positions, BLOCK_C], in the dtype of `filters`."""
    TAPS: tl.constexpr = SHAPE.history_channels * SHAPE.filter_size
    channels = tl.arange(0, BLOCK_C)[None, :, None]
    # [NUM_GROUPS, positions, BLOCK_C]
    acc = tl.zeros([NUM_GROUPS, positions.shape[0], BLOCK_C], get_accumulator_dtype(filters.dtype))
    for start in tl.range(0, TAPS, NUM_GROUPS * BLOCK_TAPS, num_stages=1):
        taps = (start + make_group_indices(NUM_GROUPS, BLOCK_TAPS))[:, None, :]
        # [NUM_GROUPS, positions, BLOCK_TAPS]
        windows = load_windows(history, present, batch_index, positions[None, :, None], taps, end, n_keys, SHAPE)
        # [NUM_GROUPS, BLOCK_C, BLOCK_TAPS]
        filter_tile = tl.load(
            filters + channels * TAPS + taps, (channels < SHAPE.feature_channels) & (taps < TAPS), 0.0
        )
        acc = multiply_add_groups(windows, tl.trans(filter_tile), acc, PRECISION)
    return sum_groups(acc).to(filters.dtype.element_ty)


@triton.jit
def compute_hidden_layer(
    query: tl.tensor, key_pointers: tl.tensor, key_mask: tl.tensor, features: tl.tensor, weight: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr, C: tl.constexpr, NUM_GROUPS: tl.constexpr, BLOCK_D: tl.constexpr, RELATIVE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Return tanh(q + k + W f) from column `start` on, its column indices, and those rows of W.

    RELATIVE asks for a tanh with a small relative error, which its derivative does not need.
    """
    columns, channels = start + make_group_indices(NUM_GROUPS, BLOCK_D), tl.arange(0, features.shape[1])[None, None, :]
    rows, tile_columns = columns[:, :, None], columns[:, None, :]
    # [NUM_GROUPS, BLOCK_D, BLOCK_C]
    weight_rows = tl.load(weight + rows * C + channels, (rows < WIDTH) & (channels < C), 0.0)
    q = load_vector(query, columns, WIDTH)[:, None, :]  # a 3-D load would impose its layout
    # [NUM_GROUPS, positions, BLOCK_D], as is the result
    pointers = key_pointers[None, :, None] + tile_columns
    k = tl.load(pointers, key_mask[None, :, None] & (tile_columns < WIDTH), 0.0).to(q.dtype)
    # [NUM_GROUPS, positions, BLOCK_C]
    group_features = tl.broadcast_to(features[None, :, :], NUM_GROUPS, features.shape[0], features.shape[1])
    acc = multiply_add_groups(group_features, tl.trans(weight_rows), k, PRECISION)
    return approximate_tanh(acc + q, weight.dtype.element_ty, RELATIVE), columns, weight_rows
