"""What a decoder carries from one step to the next."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import runtime
from ..core.arguments import Indices, get_batch_indices
from ..core.options import reorder_hypotheses

type CellStates = Tensor | Sequence[Tensor | None]


class DecoderState(NamedTuple):
    """The state of an `AttentionDecoder`. Whatever is None stands for zeros.

    hidden: a [B, H] for each cell, or [cells, B, H] as `nn.LSTM` and `nn.GRU` give it, or [B, H] for a single cell.
    cell: the same for the LSTMs' cell states.
    output: [B, O], the last output, which input feeding passes on.
    history: [B, I, S], for a `LocationAttention`.
    position: the number of steps so far, or [B] of them. Only a monotonic `LocalAttention` counts them.
    context: [B, V], the last context, which context feeding passes on.

    The decoder returns `hidden` and `cell` as tuples. In a beam, every tensor has the beam's axis after the batch's.
    """

    hidden: CellStates | None = None
    cell: CellStates | None = None
    output: Tensor | None = None
    history: Tensor | None = None
    position: int | Tensor = 0
    context: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "DecoderState":
        """The state with `change` applied to each tensor, whose first axis is the batch."""

        def changed(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else change(tensor)

        hidden, cell = (
            None if part is None else tuple(map(changed, split_by_cell(part))) for part in (self.hidden, self.cell)
        )
        position = change(self.position) if isinstance(self.position, Tensor) else self.position
        return DecoderState(hidden, cell, changed(self.output), changed(self.history), position, changed(self.context))

    def detach(self) -> "DecoderState":
        """The same state without its graph, for truncated backpropagation."""
        return self.map(Tensor.detach)

    def select(self, indices: Indices) -> "DecoderState":
        """The state of the sentences at `indices`, to go with `step.select(indices)`."""
        return self.map(lambda tensor: tensor.index_select(0, get_batch_indices(indices, tensor)))

    def reorder(self, parents: Tensor) -> "DecoderState":
        """The state of a new beam, in which each hypothesis continues one of `parents`, [B, beam]."""
        return self.map(lambda tensor: reorder_hypotheses(tensor, parents))


type GivenState = DecoderState | Tensor | tuple[Tensor, Tensor] | None  # or as an nn.GRU or nn.LSTM takes it

runtime.name_for_export(DecoderState, serialized_type_name="luong_fused.DecoderState")
torch.serialization.add_safe_globals([DecoderState])  # an exported program saves its example inputs


def split_by_cell(part: CellStates) -> Sequence[Tensor | None]:
    """`hidden` or `cell`, as one tensor for each cell."""
    if isinstance(part, Tensor):
        return part.unbind() if part.dim() > 2 else (part,)
    return part
