"""Interpret a step's graph in an ordinary loop: on the decoder's modules, or on differentiable reference operations."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import reference
from ..autograd.fallback import attend_by_reference
from ..backends.batched import apply_dropout_mask
from ..backends.interface import Operands
from ..core.options import Window, get_accumulator_dtype
from .graph import Attention, Cell, Graph, Linear, Operand, build_graph
from .inputs import DecoderInputs, Tensors, infer_sizes
from .preparation import zero_padded_steps

type StepCallback = Callable[[int, Tensor], object]  # of each step's index and output


def slice_weights(graph: Graph, tensors: Tensors) -> Tensors:
    return tensors | {name: tensors[weight][:, start:stop] for name, (weight, start, stop) in graph.slices.items()}


def create_attention_operands(
    tensors: Tensors, query: Tensor, center: Tensor | None, history: Tensor | None
) -> Operands:
    get = tensors.get
    return Operands(
        query, tensors["keys"], get("values"), get("v"), center, history, get("filters"), get("location_weight")
    )


def apply_linear(operation: Linear, sources: Sequence[Tensor], tensors: Tensors) -> Tensor:
    """`sources` has the masked value of each operand."""
    total, bias = None, None if operation.bias is None else tensors[operation.bias]
    for operand, source in zip(operation.operands, sources, strict=True):
        if operand.weight is not None:
            source, bias = linear(source, tensors[operand.weight], bias), None
        total = source if total is None else total + source
    assert total is not None
    total = total if bias is None else total + bias
    return total.tanh() if operation.tanh else total


def _run_reference_cell(cell: Cell, inputs: Tensor, state: Tensors, tensors: Tensors) -> Tensors:
    names = cell.input_weight, cell.recurrent.weight, cell.input_bias, cell.recurrent_bias
    weights, hidden = [None if name is None else tensors[name] for name in names], state[cell.output]
    if cell.cell_state is None:
        return {cell.output: reference.gru_cell(inputs, hidden, *weights)}  # type: ignore[arg-type]
    new_hidden, cell_state = reference.lstm_cell(inputs, hidden, state[cell.cell_state], *weights)  # type: ignore[arg-type]
    return {cell.output: new_hidden.to(hidden.dtype), cell.cell_state: cell_state}


def _run_step(call: DecoderInputs, graph: Graph, tensors: Tensors, step: int, row: Tensor, state: Tensors) -> Tensors:
    """Return the values of one step."""
    modules, values, cell_index = call.modules, {"input": row}, 0

    def get_entry(name: str | None) -> Tensor | None:
        return tensors[name][step] if name in tensors else None

    def read(operand: Operand) -> Tensor:
        return apply_dropout_mask((state if operand.lag else values)[operand.value], get_entry(operand.dropout_mask))

    for operation in graph.operations:
        if isinstance(operation, Cell):
            if operation.output not in values:  # an nn.LSTM has run all its layers at the first
                parts = [read(operand) for operand in operation.operands]
                inputs = parts[0] if len(parts) == 1 else torch.cat([part.to(row.dtype) for part in parts], -1)
                if modules is None:
                    values |= _run_reference_cell(operation, inputs, state, tensors)
                else:
                    values |= modules.run_cell(cell_index, inputs, state)
            values[operation.output] = apply_dropout_mask(values[operation.output], get_entry(operation.dropout_mask))
            cell_index += 1
        elif isinstance(operation, Attention):
            query, history, mask = read(operation.query), state.get("history"), get_entry("mask")
            history = history.detach() if history is not None and call.config.detaches_history else history
            if modules is None:
                operands = create_attention_operands(tensors, query, get_entry("centers"), history)
                options = call.options._replace(mask=mask, dropout=get_entry("weights_dropout"))
                context, weights, _, history = attend_by_reference(operands, options, call.config.need_weights)
            else:
                center, options = get_entry("centers"), call.options
                window = None if center is None else Window(center, options.radius, options.sigma or None)
                context, weights, history = modules.attend(step, query, history, mask, window)
            results = {"context": context, "weights": weights, "history": history}
            values |= {name: result for name, result in results.items() if result is not None}
        elif modules is not None and modules.project is not None and operation.output == "output":
            sources = {operand.value: read(operand) for operand in operation.operands}
            context = sources.pop("context")
            values["output"] = modules.project(*sources.values(), context)  # type: ignore[call-arg]
        else:
            values[operation.output] = apply_linear(operation, [read(each) for each in operation.operands], tensors)
    return values


def run_stepwise(
    call: DecoderInputs, rows: Iterable[Tensor] | None = None, on_step: StepCallback | None = None
) -> Tensors:
    """Return what the node returns. `rows` replaces the inputs, and may grow while `on_step` runs."""
    sizes, axis, inputs = infer_sizes(call), call.config.time_axis, call.tensors["inputs"]
    graph, lengths = build_graph(call.config, sizes, call.tensors), call.tensors.get("input_lengths")
    tensors, source_length = slice_weights(graph, call.tensors), call.memory.shape[1]
    row_shape = inputs.shape[:-1] if axis is None else (inputs.shape[1 - axis],)
    state = {}
    for name in graph.state:
        shape, is_accumulator = graph.values[name]
        dtype = get_accumulator_dtype(inputs.dtype) if is_accumulator else inputs.dtype
        if name in tensors:
            state[name] = tensors[name].to(dtype) if is_accumulator else tensors[name]
        else:
            widths = [source_length if size is None else size for size in shape]
            state[name] = inputs.new_zeros((*row_shape, *widths), dtype=dtype)
    if rows is None:
        rows = [inputs] if axis is None else zero_padded_steps(inputs, lengths, axis).unbind(axis)

    outputs, weights = [], []
    for step, row in enumerate(rows):
        values = _run_step(call, graph, tensors, step, row, state)
        for name, previous in state.items():
            if lengths is not None:
                is_live = (lengths > step).view(-1, *[1] * (previous.dim() - 1))
                values[f"last_{name}"] = values[name].where(is_live, previous)
        state = {name: values.get(f"last_{name}", values[name]) for name in state}
        parts = [values[name] for name in graph.outputs]
        outputs.append(parts[0] if len(parts) == 1 else torch.cat(parts, -1))
        weights += [values["weights"]] if "weights" in graph.values else []
        if on_step is not None:
            on_step(step, outputs[-1])

    def stack(steps: list[Tensor], time_axis: int | None, width: int) -> Tensor:
        if time_axis is None:
            return steps[0].clone()
        if not steps:
            return inputs.new_empty((*row_shape, 0, width) if time_axis else (0, *row_shape, width))
        return zero_padded_steps(torch.stack(steps, time_axis), lengths, time_axis)

    results = {"outputs": stack(outputs, axis, sizes.output)}
    if "weights" in graph.values:
        results["weights"] = stack(weights, None if axis is None else 1, source_length)
    for name, value in state.items():
        if name != "output":
            results[f"last_{name}"] = value if outputs else value.clone()
    return results
