"""The data flow of one decoder step, as a list of operations on named values.

The forward and backward programs, the step-by-step loop and the gradient dependencies are all derived from it.
The values are "input", "hidden0", "cell0", ..., "query", "context", "weights", "history" and "output". Any other name
is that of an input tensor, which `inputs.py` lists.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..backends.program import SOURCE_LENGTH, ColumnSlice
from .config import DecoderConfig, DecoderSizes

ATTENTION_PARAMETERS = "keys", "values", "v", "filters", "location_weight"


class Operand(NamedTuple):
    """`linear(value * dropout_mask, weight)`. A `lag` of 1 reads the value of the previous step."""

    value: str
    lag: int = 0
    weight: str | None = None  # None: the identity
    dropout_mask: str | None = None


class Linear(NamedTuple):
    output: str
    operands: tuple[Operand, ...]
    bias: str | None
    tanh: bool = False


class Cell(NamedTuple):
    output: str
    operands: tuple[Operand, ...]  # in the order of the columns of `input_weight`
    input_weight: str
    recurrent: Operand
    cell_state: str | None  # None for a GRU
    input_bias: str | None
    recurrent_bias: str | None
    dropout_mask: str | None


class Attention(NamedTuple):
    """Its values are "context", "weights" and, with a location term, "history"."""

    query: Operand  # without a weight or a mask
    has_history: bool
    output: str = "context"


type Operation = Linear | Cell | Attention


class Value(NamedTuple):
    shape: tuple[int | None, ...]  # of one row
    is_accumulator: bool = False


class Graph(NamedTuple):
    operations: tuple[Operation, ...]
    values: dict[str, Value]
    state: tuple[str, ...]  # the values that the next step reads
    outputs: tuple[str, ...]  # the values whose concatenation is a step's output
    slices: dict[str, ColumnSlice]  # the weights that are column blocks of an input tensor


def get_operands(operation: Operation) -> tuple[Operand, ...]:
    if isinstance(operation, Attention):
        return (operation.query,)
    return (*operation.operands, operation.recurrent) if isinstance(operation, Cell) else operation.operands


def build_graph(config: DecoderConfig, sizes: DecoderSizes, names: Collection[str]) -> Graph:
    """Return the step of a decoder whose input tensors are `names`. Without "keys", the cells run alone."""
    values, slices = {"input": Value((sizes.input,))}, {}

    def find(name: str) -> str | None:
        return name if name in names else None

    def split_weight(weight: str, operands: list[Operand]) -> tuple[Operand, ...]:
        """Give each of `operands` its columns of `weight`."""
        if len(operands) == 1 or weight not in names:
            return tuple([Operand(value, lag, find(weight), mask) for value, lag, _, mask in operands])
        start, blocks = 0, []
        for value, lag, _, mask in operands:
            stop = start + (values[value].shape[0] or 0)
            slices[f"{weight}[{value}]"], start = ColumnSlice(weight, start, stop), stop
            blocks.append(Operand(value, lag, f"{weight}[{value}]", mask))
        return tuple(blocks)

    state = []
    for index, (hidden_size, is_lstm) in enumerate(sizes.cells):
        values[f"hidden{index}"] = Value((hidden_size,))
        state.append(f"hidden{index}")
        if is_lstm:
            values[f"cell{index}"] = Value((hidden_size,), is_accumulator=True)
            state.append(f"cell{index}")

    attention: list[Operation] = []
    if "keys" in names:
        values["context"] = Value((sizes.context,))
        if config.need_weights:
            values["weights"] = Value((SOURCE_LENGTH,))
        if sizes.history_channels:
            values["history"] = Value((sizes.history_channels, SOURCE_LENGTH), is_accumulator=True)
            state.append("history")
        hidden = f"hidden{config.query_cell % len(sizes.cells)}"
        query = Operand(hidden, int(config.attends_first), find("query_weight"), find("query_dropout"))
        if query.weight is not None or query.dropout_mask is not None:
            values["query"] = Value((sizes.key,))
            attention.append(Linear("query", (query,), find("query_bias")))
            query = Operand("query")
        attention.append(Attention(query, "history" in values))

    top = f"hidden{len(sizes.cells) - 1}"
    outputs = (top, "context") if attention else (top,)
    projection: list[Operation] = []
    if config.activation != "none":
        values["output"], outputs = Value((sizes.output,)), ("output",)
        context = Operand("context", 0, None, find("output_context_dropout"))
        hidden_operand = Operand(top, 0, find("output_hidden_weight"), find("output_hidden_dropout"))
        if config.projection_input == "context":
            operands = *split_weight("output_weight", [context]), hidden_operand
        elif config.projection_input == "context, hidden":
            operands = split_weight("output_weight", [context, hidden_operand])
        else:
            operands = split_weight("output_weight", [hidden_operand, context])
        projection.append(Linear("output", operands, find("output_bias"), config.activation == "tanh"))

    cell_inputs = [Operand("input")]
    if config.feedback != "nothing":
        feedback = Operand(config.feedback, int(not config.attends_first), None, find("input_dropout0"))
        cell_inputs.insert(0 if config.feedback_first else 1, feedback)
        state += [config.feedback] if feedback.lag else []
    cells: list[Operation] = []
    for index, (_, is_lstm) in enumerate(sizes.cells):
        cells.append(
            Cell(
                f"hidden{index}",
                split_weight(f"input_weight{index}", cell_inputs),
                f"input_weight{index}",
                Operand(f"hidden{index}", 1, f"recurrent_weight{index}"),
                f"cell{index}" if is_lstm else None,
                find(f"input_bias{index}"),
                find(f"recurrent_bias{index}"),
                find(f"recurrent_dropout{index}"),
            )
        )
        cell_inputs = [Operand(f"hidden{index}", 0, None, find(f"input_dropout{index + 1}"))]
    operations = [*attention, *cells] if config.attends_first else [*cells, *attention]
    return Graph((*operations, *projection), values, tuple(state), outputs, slices)


def find_gradient_dependencies(
    graph: Graph, config: DecoderConfig, used_results: Collection[str], step_count: int
) -> set[str]:
    """Return the input tensors that `used_results` depend on.

    The others get no gradient, as in PyTorch: zeros would let weight decay shrink a parameter that the loss never saw.
    """
    every_step = {*graph.outputs} if "outputs" in used_results else set()
    every_step |= {"weights"} & {*used_results}
    previous, reached = {value for value in graph.state if f"last_{value}" in used_results}, set[str | None]()
    for _ in range(step_count):
        values, following = every_step | previous, previous
        previous = set()
        for operation in reversed(graph.operations):
            if isinstance(operation, Attention):
                if not values & {"context", "weights", "history"}:
                    continue
                reached |= {*ATTENTION_PARAMETERS, "centers"} - (set() if "context" in values else {"values"})
                previous |= {"history"} if operation.has_history and not config.detaches_history else set()
            elif isinstance(operation, Cell):
                if not values & {operation.output, operation.cell_state}:
                    continue
                reached |= {operation.input_bias, operation.recurrent_bias}
                previous |= {operation.cell_state} if operation.cell_state else set()
            elif operation.output in values:
                reached.add(operation.bias)
            else:
                continue
            for operand in get_operands(operation):
                (previous if operand.lag else values).add(operand.value)
                reached.add(graph.slices[operand.weight].buffer if operand.weight in graph.slices else operand.weight)
        reached |= {"inputs"} if "input" in values else set()
        if previous == following:  # every earlier step repeats this one
            break
    return {name for name in reached | previous if name is not None}
