"""The metadata that selects a plan, and the strides with which the kernels read tensors in place."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...kernels import config, location_config
from ...kernels.tiles import PITCH_UNIT, get_stride_unit

Strides = tuple[int, int]  # along the batch, and along the rows of one batch element
ALIGNMENT: int = PITCH_UNIT.value


class Layout(NamedTuple):
    """All that the choice of kernels depends on."""

    dtype: torch.dtype
    device: int
    query_shape: tuple[int, ...]
    query_strides: tuple[int, ...]
    key_shape: tuple[int, ...]
    key_strides: tuple[int, ...]
    value_width: int
    value_strides: tuple[int, ...]
    additive: bool
    radius: int | None  # of the window, if there is one
    location: location_config.LocationShape | None
    carry: str
    has_strided_parameters: bool = False  # whether v, the history or a location weight is not contiguous
    row_bucket: int = 0  # in a decoder's loop, the row count that the tiles are chosen for

    @property
    def query_count(self) -> int:
        return self.query_shape[1] if len(self.query_shape) == 3 else 1

    @property
    def visited_length(self) -> int:
        """The maximum number of source positions that one query reads."""
        return self.key_shape[1] if self.radius is None else min(self.key_shape[1], 2 * self.radius + 1)


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def round_up_to_pitch(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


@config.cache_results
def compute_kernel_strides(strides: tuple[int, ...], width: int, aligned: bool) -> Strides | None:
    """Return the strides of [B, width] or [B, rows, width] as a kernel takes them: in stride units if `aligned`.

    Return None if a row is not contiguous or, if `aligned`, is misaligned for vector loads.
    """
    if not width:
        return 0, 0
    batch_stride, row_stride = strides[0], strides[1] if len(strides) == 3 else 0
    unit = get_stride_unit(width) if aligned else 1
    if (strides[-1] != 1 and width > 1) or batch_stride % unit or row_stride % unit:
        return None
    return batch_stride // unit, row_stride // unit


def compute_copy_strides(shape: Sequence[int], aligned: bool) -> Strides:
    """Return the `compute_kernel_strides` of a result of `copy_dense`."""
    width = shape[-1] // get_stride_unit(shape[-1]) if aligned else shape[-1]
    return (shape[1] * width, width) if len(shape) == 3 else (width, 0)


def copy_dense(tensor: Tensor) -> Tensor:
    # Not contiguous(), which leaves the stride of an axis of size 1, or of an empty tensor, as it is.
    return tensor.clone(memory_format=torch.contiguous_format)


def make_readable(tensor: Tensor, aligned: bool = True) -> Tensor:
    """Return `tensor`, or a copy if a kernel cannot read it in place. It can read time-first and expanded rows."""
    return copy_dense(tensor) if compute_kernel_strides(tensor.stride(), tensor.shape[-1], aligned) is None else tensor


def get_strides(tensor: Tensor, aligned: bool = True) -> Strides:
    """Return the `compute_kernel_strides` of a result of `make_readable`."""
    return cast(Strides, compute_kernel_strides(tensor.stride(), tensor.shape[-1], aligned))


def get_workspace_strides(field: Tensor) -> Strides:
    """Return the strides of a workspace's field, in pitch units."""
    return field.stride(0) // ALIGNMENT, field.stride(1) // ALIGNMENT
