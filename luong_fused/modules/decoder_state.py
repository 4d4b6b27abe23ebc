"""Convert between a `DecoderState`, as a caller gives and gets it, and the named tensors of `run_decoder`."""

from numbers import Integral

import torch
from torch import Tensor

from ..core.arguments import has_shape
from ..decoding.config import Feedback
from ..decoding.inputs import Tensors
from ..decoding.state import DecoderState, GivenState, split_by_cell
from .cells import Cells, get_cell_sizes, is_rnn_module


def convert_state(state: GivenState, cells: Cells) -> DecoderState:
    """Also accept the state in the form that a single cell, an `nn.LSTM` or an `nn.GRU` takes."""
    if state is None or isinstance(state, DecoderState):
        return state or DecoderState()
    sizes, expected = get_cell_sizes(cells), "a luong_fused.DecoderState or None"
    if is_rnn_module(cells) or len(sizes) == 1:
        if sizes[0].is_lstm and isinstance(state, (tuple, list)) and len(state) == 2:
            return DecoderState(*state)
        if not sizes[0].is_lstm and isinstance(state, Tensor):
            return DecoderState(state)
        expected = f"{'(h, c)' if sizes[0].is_lstm else 'a tensor'}, {expected}"
    raise TypeError(f"state must be {expected}, got {type(state).__name__}")


def flatten_state(state: DecoderState, cell_count: int, feedback: Feedback, has_history: bool) -> Tensors:
    tensors: dict[str, Tensor | None] = {}
    for field, part in (("hidden", state.hidden), ("cell", state.cell)):
        if part is not None:
            if len(entries := split_by_cell(part)) != cell_count:
                raise ValueError(
                    f"state.{field} must have an entry for each of the {cell_count} cells, got {len(entries)}"
                )
            tensors |= {f"{field}{index}": entry for index, entry in enumerate(entries)}
    if feedback != "nothing":
        tensors[feedback] = state.output if feedback == "output" else state.context
    if has_history:
        tensors["history"] = state.history
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def check_position(position: int | Tensor, rows: tuple[int, ...]) -> None:
    if isinstance(position, Tensor):
        if not has_shape(position, rows):
            raise ValueError(f"state.position must be a number or have shape {list(rows)}, got {list(position.shape)}")
    elif not isinstance(position, (Integral, torch.SymInt)):
        raise TypeError(f"state.position must be an integer or a tensor, got {type(position).__name__}")


def unflatten_state(tensors: Tensors, output: Tensor | None, position: int | Tensor) -> DecoderState:
    indices = [index for index in range(len(tensors)) if f"hidden{index}" in tensors]
    hidden = tuple([tensors[f"hidden{index}"] for index in indices])
    cell = tuple([tensors.get(f"cell{index}") for index in indices])
    return DecoderState(hidden, cell, output, tensors.get("history"), position, tensors.get("context"))
