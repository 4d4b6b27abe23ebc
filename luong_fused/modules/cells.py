"""A decoder's recurrent part: a list of `nn.LSTMCell` and `nn.GRUCell`, or one `nn.LSTM` or `nn.GRU`."""

import functools
import itertools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from ..core import runtime
from ..decoding.config import CellSize, DecoderSizes, get_style
from ..decoding.inputs import CELL_PARAMETERS, Tensors

type CellList = nn.ModuleList | tuple[nn.Module, ...]
type Cells = CellList | nn.LSTM | nn.GRU
type GivenCells = nn.LSTMCell | nn.GRUCell | Sequence[nn.LSTMCell | nn.GRUCell] | Cells
_CLASSES = nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU
_TORCH_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def _find_class(module: object) -> type[nn.Module] | None:
    """Quantised cells are not subclasses of the plain ones, but have their names."""
    for known in _CLASSES:
        if isinstance(module, known):
            return known
    return next((known for known in _CLASSES if type(module).__name__ == known.__name__), None)


def is_rnn_module(cells: Cells) -> bool:
    return not isinstance(cells, (nn.ModuleList, tuple))


def check_cells(cells: GivenCells) -> Cells:
    """Return an `nn.LSTM` or `nn.GRU` as it is, and cells as a tuple."""
    if _find_class(cells) in (nn.LSTM, nn.GRU):
        rnn = cast(nn.LSTM, cells)
        if rnn.bidirectional:
            raise ValueError(f"cells must run in one direction, got a bidirectional {type(rnn).__name__}")
        if projection := getattr(rnn, "proj_size", 0):
            raise ValueError(f"cells must have no projection, got an LSTM with proj_size={projection}")
        return rnn
    listed = tuple(cells) if isinstance(cells, (Sequence, nn.ModuleList)) else (cells,)
    if not listed or not all(_find_class(cell) in (nn.LSTMCell, nn.GRUCell) for cell in listed):
        raise TypeError(
            "cells must be an nn.LSTM, an nn.GRU, an nn.LSTMCell or nn.GRUCell, or a list of such cells, "
            f"got {[type(cell).__name__ for cell in listed]}"
        )
    return listed


def get_cell_sizes(cells: Cells) -> tuple[CellSize, ...]:
    if is_rnn_module(cells):
        rnn = cast(nn.RNNBase, cells)
        return (CellSize(rnn.hidden_size, _find_class(rnn) is nn.LSTM),) * rnn.num_layers
    listed = cast(Sequence[nn.RNNCellBase], cells)
    return tuple([CellSize(cell.hidden_size, _find_class(cell) is nn.LSTMCell) for cell in listed])


def count_cells(cells: Cells) -> int:
    return cast(nn.RNNBase, cells).num_layers if is_rnn_module(cells) else len(cast(CellList, cells))


def get_layer_dropout(cells: Cells, dropout: float) -> float:
    """Return the dropout between the cells: an `nn.LSTM`'s or `nn.GRU`'s own, or else the decoder's `dropout`."""
    if not is_rnn_module(cells):
        return dropout
    rnn = cast(nn.RNNBase, cells)
    return rnn.dropout if rnn.training else 0.0


def check_stacking(cells: Cells) -> None:
    listed = () if is_rnn_module(cells) else cast(Sequence[nn.RNNCellBase], cells)
    for index, (below, above) in enumerate(itertools.pairwise(listed)):
        if above.input_size != below.hidden_size:
            raise ValueError(
                f"cells[{index + 1}].input_size must equal cells[{index}].hidden_size, {below.hidden_size}, "
                f"got {above.input_size}"
            )


def create_sizes(
    cells: Cells, style: str, output_size: int | None, context_size: int, history_channels: int
) -> DecoderSizes:
    """Return a decoder's sizes from its modules' attributes. `output_size` is None without an output projection."""
    cell_sizes, first = get_cell_sizes(cells), cast(nn.RNNBase, cells if is_rnn_module(cells) else cells[0])  # type: ignore[index]
    output_size = cell_sizes[-1].hidden_size + context_size if output_size is None else output_size
    sizes = DecoderSizes(0, cell_sizes, output_size, context_size, 0, history_channels)
    return sizes.add_input_size(first.input_size, get_style(style).feedback)


def get_fallback_reason(cells: Cells) -> str | None:
    """Return why reading the weights would not do what calling the cells does, or None."""
    if is_rnn_module(cells):
        reason = runtime.get_module_fallback_reason(cells, _find_class(cells) or nn.GRU)
        return reason and f"cells {reason}"
    for index, cell in enumerate(cast(CellList, cells)):
        if reason := runtime.get_module_fallback_reason(cell, _find_class(cell) or nn.GRUCell):
            return f"cells[{index}] {reason}"
    return None


def read_parameters(cells: Cells) -> Tensors:
    """Return the weights of cells without a fallback reason, by the names of `decoding/inputs.py`."""
    if is_rnn_module(cells):
        rnn = cast(nn.RNNBase, cells)
        names = _TORCH_NAMES if rnn.bias else _TORCH_NAMES[:2]
        layers = [[getattr(rnn, f"{name}_l{index}") for name in names] for index in range(rnn.num_layers)]
    else:
        layers = [runtime.get_cell_parameters(cell) for cell in cast(CellList, cells)]
    return {
        f"{name}{index}": weight
        for index, weights in enumerate(layers)
        for name, weight in zip(CELL_PARAMETERS, weights, strict=False)
        if weight is not None
    }


def _call_cell(cells: CellList, index: int, inputs: Tensor, state: Tensors) -> Tensors:
    """A cell takes [rows, width], so a beam is flattened."""
    hidden, cell_state, rows = state[f"hidden{index}"], state.get(f"cell{index}"), inputs.flatten(0, -2)
    if cell_state is None:
        return {f"hidden{index}": cells[index](rows, hidden.flatten(0, -2)).view(hidden.shape)}
    new_hidden, new_cell_state = cells[index](rows, (hidden.flatten(0, -2), cell_state.flatten(0, -2).to(hidden.dtype)))
    return {
        f"hidden{index}": new_hidden.view(hidden.shape),
        f"cell{index}": new_cell_state.view(hidden.shape).to(cell_state.dtype),
    }


def _call_rnn(rnn: nn.RNNBase, index: int, inputs: Tensor, state: Tensors) -> Tensors:
    """Run all the layers on a sequence of one step. The module draws its own dropout."""
    kinds, layers = ["hidden", "cell"] if "cell0" in state else ["hidden"], range(rnn.num_layers)
    dtype, rows = state["hidden0"].dtype, inputs.flatten(0, -2).unsqueeze(int(rnn.batch_first))
    given = [torch.stack([state[f"{kind}{layer}"] for layer in layers]).flatten(1, -2).to(dtype) for kind in kinds]
    results = rnn(rows, tuple(given))[1] if len(kinds) == 2 else [rnn(rows, given[0])[1]]
    return {
        f"{kind}{layer}": result[layer]
        .view(state["hidden0"].shape)
        .to(state["cell0"].dtype if kind == "cell" else result.dtype, copy=True)
        for kind, result in zip(kinds, results, strict=True)
        for layer in layers
    }


def create_cell_runner(cells: Cells) -> functools.partial[Tensors]:
    """Return `Modules.run_cell`."""
    return functools.partial(_call_rnn if is_rnn_module(cells) else _call_cell, cells)  # type: ignore[arg-type]
