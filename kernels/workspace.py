"""The layout of the backward workspace: what each query saves for the gradients of the tensors that queries share.

The workspace has one row per query, in the accumulator dtype. Every field starts at a multiple of PITCH_UNIT and is
padded with zeros. A short workspace has only the first two fields: it is the layout for widths and channels of zero.
"""

# mypy: allow-untyped-defs
from typing import NamedTuple

import triton
import triton.language as tl

from .tiles import PITCH_UNIT, pad_to_pitch


class WorkspaceFields[Address](NamedTuple):
    """The start of each field, as an offset or as a pointer."""

    weights: Address  # [S], after the Gaussian and dropout
    d_scores: Address  # [S]
    query: Address  # [key width]
    d_context: Address  # [value width]
    history: Address  # [history channels, S]
    end: Address  # as an offset, the width of a workspace row


@triton.jit
def _compute_pitch_offsets(
    n_keys: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """Return the offsets in units of PITCH_UNIT. It uses only arithmetic, so that the host can also call it."""
    d_scores = (n_keys + PITCH_UNIT - 1) // PITCH_UNIT
    query = 2 * d_scores
    d_context = query + (KEY_WIDTH + PITCH_UNIT - 1) // PITCH_UNIT
    history = d_context + (VALUE_WIDTH + PITCH_UNIT - 1) // PITCH_UNIT
    return WorkspaceFields(
        0, d_scores, query, d_context, history, history + (CHANNELS * n_keys + PITCH_UNIT - 1) // PITCH_UNIT
    )


def compute_field_offsets(
    n_keys: int,
    key_width: int = 0,
    value_width: int = 0,
    history_channels: int = 0,
) -> WorkspaceFields[int]:
    """Return the offsets in elements, on the host."""
    units = _compute_pitch_offsets.fn(n_keys, key_width, value_width, history_channels)
    return WorkspaceFields(*(int(offset * PITCH_UNIT) for offset in units))


@triton.jit
def get_field_pointers(
    workspace: tl.tensor,
    rows: tl.tensor,
    n_keys: tl.tensor,
    KEY_WIDTH: tl.constexpr = 0,
    VALUE_WIDTH: tl.constexpr = 0,
    CHANNELS: tl.constexpr = 0,
):
    """Return pointers to the fields of one row, or of a block of rows, of a contiguous `workspace`."""
    offsets = _compute_pitch_offsets(n_keys, KEY_WIDTH, VALUE_WIDTH, CHANNELS)
    start = workspace + rows * offsets.end * PITCH_UNIT
    return WorkspaceFields(
        start,
        start + offsets.d_scores * PITCH_UNIT,
        start + offsets.query * PITCH_UNIT,
        start + offsets.d_context * PITCH_UNIT,
        start + offsets.history * PITCH_UNIT,
        start + offsets.end * PITCH_UNIT,
    )


@triton.jit
def copy_field(vector: tl.tensor, field: tl.tensor, width: tl.tensor):
    """Copy `vector` into `field`, or zeros if it is None, and zero the field's padding columns."""
    for offset in range(0, pad_to_pitch(width), 512):
        columns = offset + tl.arange(0, 512)
        # [512]
        block = tl.zeros([512], field.dtype.element_ty)
        if vector is not None:
            block = tl.load(vector + columns, columns < width, 0.0).to(block.dtype)
        tl.store(field + columns, block, columns < pad_to_pitch(width))
