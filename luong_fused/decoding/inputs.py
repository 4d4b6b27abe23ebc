"""The arguments and results of `run_decoder`, and the check of their shapes.

The tensors of a call are a flat dictionary. A name that does not apply is left out; a missing state stands for zeros.

    inputs                     [B, T, E], [T, B, E] or one step's [rows, E], by `config.time_axis`
    input_lengths              [B], int64, within [0, T]
    hidden0, cell0, ...        [rows, H]: the first state of each cell, from the bottom up
    output, context, history   the rest of the first state
    input_weight0, recurrent_weight0, input_bias0, recurrent_bias0, ...   as PyTorch's cells hold them
    keys, values               [B, S, width]; with `key_weight` and `key_bias`, `keys` is the memory before them
    query_weight, query_bias, v, filters, location_weight
    centers                    [B, T or beam], of the windows
    output_weight, output_hidden_weight, output_bias

[rows] is [B] or [B, beam]. Without `keys` the cells run alone, and an output is the top hidden state.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..attention.projection_cache import ProjectionCache
from ..attention.projections import Projections
from ..backends.buffer_layout import Extents
from ..core import runtime
from ..core.arguments import check_location, check_operand, check_tensor
from ..core.named_tuples import allow_graph_breaks
from ..core.options import HISTORIES, AttentionOptions, Location, Window
from .config import CellSize, DecoderConfig, DecoderSizes

type Tensors = dict[str, Tensor]
CELL_PARAMETERS = "input_weight", "recurrent_weight", "input_bias", "recurrent_bias"


class Modules(NamedTuple):
    """The callables that replace the weights when a decoder's modules must be called."""

    sizes: DecoderSizes
    # From (cell index, input, previous state) to the new state of that cell, or of all the cells of an nn.LSTM.
    run_cell: Callable[[int, Tensor, Tensors], Tensors]
    # From (step, query, history, mask, window) to (context, weights, history).
    attend: Callable[
        [int, Tensor, Tensor | None, Tensor | None, Window | None], tuple[Tensor, Tensor | None, Tensor | None]
    ]
    project: Callable[[Tensor, Tensor], Tensor] | None  # from (top hidden state, context) to the output


@allow_graph_breaks
class DecoderInputs(NamedTuple):
    config: DecoderConfig
    tensors: Tensors
    memory: Tensor  # batch-first. Only its shape, dtype and device are read; for cells alone, pass any input.
    options: AttentionOptions = AttentionOptions()  # checked; a mask is [B, T or beam, S]
    modules: Modules | None = None

    def add_tensors(self, tensors: Tensors) -> "DecoderInputs":
        return DecoderInputs(self.config, self.tensors | tensors, self.memory, self.options, self.modules)


class DecoderOutput(NamedTuple):
    """None of its tensors shares storage with another."""

    outputs: Tensor  # in the layout of the inputs
    weights: Tensor | None  # [B, T, S], or one step's [rows, S]
    state: Tensors  # each row's after its own last step, without "output": see `select_last_output`


def get_attention_tensors(projections: Projections, keys: Tensor, values: Tensor | None) -> Tensors:
    """Name the tensors of the attention. `keys` is the memory unless `projections` has no key weight."""
    filters, location_weight = projections.location or (None, None)
    tensors = {
        "keys": keys,
        "values": values,
        "key_weight": projections.key_weight,
        "key_bias": projections.key_bias,
        "query_weight": projections.query_weight,
        "v": projections.v,
        "filters": filters,
        "location_weight": location_weight,
    }
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def get_cached_attention_tensors(cache: ProjectionCache) -> Tensors:
    return get_attention_tensors(cache.score._replace(key_weight=None, key_bias=None), cache.keys, cache.values)


def project_if_opaque(
    projections: Projections, memory: Tensor, values: Tensor | None, options: AttentionOptions
) -> tuple[Projections, Tensor, Tensor | None]:
    """Return the arguments of `get_attention_tensors`. Keys that come from a function are computed here."""
    if projections.make_keys is None and projections.key_function is None:
        return projections, memory, None if values is memory else values
    return projections.apply(memory, values, options, runtime.get_autocast_dtype(memory))


def infer_sizes(call: DecoderInputs) -> DecoderSizes:
    """Return the widths that the weights imply."""
    if call.modules is not None:
        return call.modules.sizes
    config, tensors = call.config, call.tensors
    cells: list[CellSize] = []

    def get_shape(name: str, rank: int = 2) -> tuple[int, ...]:
        check_tensor(name, tensors[name])
        if tensors[name].dim() != rank:
            raise ValueError(f"{name} must have {rank} axes, got the shape {list(tensors[name].shape)}")
        return tensors[name].shape

    while f"recurrent_weight{len(cells)}" in tensors:
        gate_count, hidden_size = get_shape(f"recurrent_weight{len(cells)}")
        cells.append(CellSize(hidden_size, bool(gate_count == 4 * hidden_size)))
    key = context = 0
    if "keys" in tensors:
        key = get_shape("key_weight")[0] if "key_weight" in tensors else get_shape("keys", 3)[2]
        context = get_shape("values" if "values" in tensors else "keys", 3)[2]
    if config.activation == "none":
        output = cells[-1].hidden_size + context
    else:
        output = get_shape("output_weight")[0] if "output_weight" in tensors else context
    channels = HISTORIES[call.options.carry] if "filters" in tensors else 0
    sizes = DecoderSizes(0, tuple(cells), output, context, key, channels)
    return sizes.add_input_size(get_shape("input_weight0")[1], config.feedback)


def _check_weights(call: DecoderInputs, sizes: DecoderSizes) -> None:
    config, tensors, memory = call.config, call.tensors, call.memory
    shapes: dict[str, tuple[str, tuple[int | str, ...]]] = {}  # by name: its description and its shape
    width = sizes.input + sizes.get_feedback_size(config.feedback)
    for index, (hidden_size, is_lstm) in enumerate(sizes.cells):
        gates = (4 if is_lstm else 3) * hidden_size
        shapes[f"input_weight{index}"] = f"cells[{index}].weight_ih", (gates, width)
        shapes[f"recurrent_weight{index}"] = f"cells[{index}].weight_hh", (gates, hidden_size)
        shapes[f"input_bias{index}"] = f"cells[{index}].bias_ih", (gates,)
        shapes[f"recurrent_bias{index}"] = f"cells[{index}].bias_hh", (gates,)
        width = hidden_size
    if "keys" in tensors:
        batch_size, source_length, query_size = *memory.shape[:2], sizes.cells[config.query_cell].hidden_size
        for name in ("keys", "values"):  # the torch backend widens a bound 16-bit memory
            if name in tensors:
                check_operand(name, tensors[name], memory, (batch_size, source_length, "width"), True)
        if "query_weight" not in tensors and query_size != sizes.key:
            raise ValueError(f"the keys must have the query's width, {query_size}, got {sizes.key}")
        if "filters" in tensors:
            check_location(Location(tensors["filters"], tensors["location_weight"]), memory, sizes.key)
        projected = sizes.context if config.projection_input == "context" else sizes.context + width
        shapes |= {
            "key_weight": ("the key projection's weight", (sizes.key, tensors["keys"].shape[2])),
            "key_bias": ("the key projection's bias", (sizes.key,)),
            "query_weight": ("the query projection's weight", (sizes.key, query_size)),
            "query_bias": ("the query projection's bias", (sizes.key,)),
            "v": ("the score projection's weight", (sizes.key,)),
            "filters": ("location.filters", ("channels", sizes.history_channels, "odd size")),
            "output_weight": ("the output projection's weight", (sizes.output, projected)),
            "output_hidden_weight": ("the output projection's weight for the hidden state", (sizes.output, width)),
            "output_bias": ("the output projection's bias", (sizes.output,)),
        }
        is_added = config.activation != "none" and config.projection_input == "context"
        if is_added and "output_hidden_weight" not in tensors and width != sizes.output:
            raise ValueError(f"the top hidden state must have the output's width, {sizes.output}, got {width}")
    for name, (description, shape) in shapes.items():
        if name in tensors:
            check_operand(description, tensors[name], memory, shape)


def check_inputs(call: DecoderInputs) -> tuple[DecoderSizes, Extents]:
    """Check every tensor against the others and the memory: the kernels trust their shapes."""
    sizes, tensors, memory, axis = infer_sizes(call), call.tensors, call.memory, call.config.time_axis
    if call.modules is None:
        _check_weights(call, sizes)
    inputs, name = tensors["inputs"], "input" if axis is None else "inputs"
    check_tensor(name, inputs)
    batch_size = memory.shape[0] if "keys" in tensors else "batch"
    leading: tuple[int | str, ...]
    if axis is None:
        leading = (batch_size, "beam") if inputs.dim() > 2 else (batch_size,)
    else:
        leading = (batch_size, "steps") if axis else ("steps", batch_size)
    check_operand(name, inputs, memory, (*leading, sizes.input))
    rows = tuple(inputs.shape[:-1]) if axis is None else (inputs.shape[1 - axis],)
    source_length = memory.shape[1] if "keys" in tensors else 0

    state: dict[str, tuple[int, ...]] = {"output": (sizes.output,), "context": (sizes.context,)}
    state["history"] = sizes.history_channels, source_length
    for index, cell in enumerate(sizes.cells):
        state[f"hidden{index}"] = state[f"cell{index}"] = (cell.hidden_size,)
    for name, shape in state.items():
        if name in tensors:
            field = name.rstrip("0123456789")
            check_operand(f"state.{field}", tensors[name], memory, (*rows, *shape), field in ("cell", "history"))
    step_count = 1 if axis is None else inputs.shape[axis]
    return sizes, Extents(rows, step_count, step_count, source_length)
