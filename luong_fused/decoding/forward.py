"""Translate a step's graph into the program of the forward pass.

Step `t` reads the state at index `t` of each buffer and writes index `t + 1`.
"""

import enum
from collections.abc import Collection

from ..backends.program import (
    ALL_STEPS,
    SOURCE_LENGTH,
    AttentionForward,
    Buffer,
    BufferFields,
    BufferSpec,
    CellBuffers,
    CellForward,
    ColumnSlice,
    Copy,
    CopyKind,
    Gemm,
    GemmOperand,
    Program,
    StepInstruction,
)
from .config import DecoderConfig, DecoderSizes
from .graph import ATTENTION_PARAMETERS, Attention, Cell, Linear, Operand, Operation, build_graph

INFERENCE_CHUNK_SIZE = 64  # steps whose input projection is computed at once if no backward pass follows


class InputMode(enum.Enum):
    SEQUENCE = "all the inputs are known"
    UNROLLED = "the tensor 'input' is replaced before each step"
    STREAMED = "likewise, without gradients, and the result 'outputs' is only the last step's"
    SINGLE_STEP = "one step without gradients, which reads the caller's tensors and writes the results in place"


def get_buffer(name: str | None, shift: int = 0) -> Buffer | None:
    return None if name is None else Buffer(name, shift)


class ValueBuffers:
    """The buffers that hold the values of a graph. The backward program reads the same ones."""

    def __init__(
        self, config: DecoderConfig, sizes: DecoderSizes, names: Collection[str], mode: InputMode, is_training: bool
    ) -> None:
        self.config, self.graph, self._names = config, build_graph(config, sizes, names), names
        self._mode, self._is_training = mode, is_training
        self.specs: dict[str, BufferSpec] = {}
        self.slices = dict(self.graph.slices)
        self.time_axes: dict[str, int | None] = {name: 0 for name in names if is_step_tensor(name)}
        self.time_axes["inputs"] = config.time_axis
        graph = self.graph
        for value, (shape, is_accumulator) in graph.values.items():
            if value == "input":
                continue
            is_result = value == "weights" or (value in graph.outputs and mode is not InputMode.STREAMED)
            if is_training or is_result or (value in graph.state and "input_lengths" in names):
                period = ALL_STEPS
            else:
                period = 2 if value in graph.state else 1
            storage = "workspace" if is_training and value != "weights" else "scratch"
            self.specs[f"{value}_steps"] = BufferSpec(storage, shape, period, is_accumulator)  # type: ignore[arg-type]
        if is_training:
            for index, cell in enumerate(sizes.cells):
                self.specs[f"hidden{index}_gates"] = BufferSpec("workspace", (4 * cell.hidden_size,), ALL_STEPS)
        if "keys" in names:
            storage, period = ("workspace", ALL_STEPS) if is_training else ("scratch", 1)
            self.specs["probabilities"] = BufferSpec(storage, (SOURCE_LENGTH,), period, True)  # type: ignore[arg-type]

    def locate(self, value: str, lag: int = 0) -> Buffer:
        if value == "input":
            return Buffer({InputMode.SEQUENCE: "input_steps", InputMode.SINGLE_STEP: "inputs"}.get(self._mode, "input"))
        if self._mode is InputMode.SINGLE_STEP:
            if lag and value in self._names:
                return Buffer(value)
            if not lag and value in ("output", "weights"):
                return Buffer("outputs" if value == "output" else value)
            if not lag and value in self.graph.state:
                return Buffer(f"last_{value}")
        return Buffer(f"{value}_steps", 1 - lag)

    def locate_operand(self, operand: Operand) -> GemmOperand:
        source = self.locate(operand.value, operand.lag)
        return GemmOperand(source, get_buffer(operand.weight), get_buffer(operand.dropout_mask))

    def locate_cell(self, cell: Cell) -> CellBuffers:
        return CellBuffers(
            self.locate(cell.output, 1),
            None if cell.cell_state is None else self.locate(cell.cell_state, 1),
            self.locate(cell.output),
            None if cell.cell_state is None else self.locate(cell.cell_state),
            Buffer(f"{cell.output}_gates") if self._is_training else None,
            get_buffer(cell.dropout_mask),
        )

    def find(self, name: str) -> Buffer | None:
        return Buffer(name) if name in self._names else None

    def locate_attention_operands(self, attention: Attention) -> BufferFields:
        return {name: self.find(name) for name in ATTENTION_PARAMETERS} | {
            "query": self.locate(attention.query.value, attention.query.lag),
            "center": self.find("centers"),
            "history": self.locate("history", 1) if attention.has_history else None,
        }

    def locate_attention_options(self) -> BufferFields:
        return {name: self.find(name) for name in ("lengths", "present", "mask")} | {
            "dropout": self.find("weights_dropout")
        }

    def split_outputs(self, name: str) -> dict[str, Buffer]:
        """Return each output value's columns of the tensor `name`, which is the outputs or their gradient."""
        self.time_axes[name], start, blocks = self.config.time_axis, 0, {}
        for value in self.graph.outputs:
            stop = start + (self.graph.values[value].shape[0] or 0)
            self.slices[f"{name}[{value}]"], start = ColumnSlice(name, start, stop), stop
            blocks[value] = Buffer(f"{name}[{value}]")
        return blocks


def is_step_tensor(name: str) -> bool:
    """Whether the input tensor `name` is time-first, with an entry for each step."""
    return name in ("mask", "centers") or "dropout" in name


def translate_operation(operation: Operation, buffers: ValueBuffers) -> StepInstruction:
    if isinstance(operation, Attention):
        outputs = {
            "context": buffers.locate("context"),
            "weights": buffers.locate("weights") if "weights" in buffers.graph.values else None,
            "probabilities": Buffer("probabilities"),
            "carried": buffers.locate("history") if operation.has_history else None,
        }
        return AttentionForward(
            buffers.locate_attention_operands(operation), buffers.locate_attention_options(), outputs
        )
    operands = [buffers.locate_operand(operand) for operand in operation.operands]
    if isinstance(operation, Linear):
        return Gemm(buffers.locate(operation.output), operands, get_buffer(operation.bias), operation.tanh)
    biases = get_buffer(operation.input_bias), get_buffer(operation.recurrent_bias)
    return CellForward(buffers.locate_cell(operation), operands, Buffer(str(operation.recurrent.weight)), *biases)


def build_forward_program(
    config: DecoderConfig, sizes: DecoderSizes, names: Collection[str], mode: InputMode, is_training: bool
) -> Program:
    """Its results are "outputs", "weights" and, for each value of the state but the output, "last_<value>"."""
    buffers = ValueBuffers(config, sizes, names, mode, is_training)
    graph, specs, is_single_step = buffers.graph, buffers.specs, mode is InputMode.SINGLE_STEP
    loop = [translate_operation(operation, buffers) for operation in graph.operations]
    prologue = [
        Copy(CopyKind.TO_FIRST, Buffer(f"{value}_steps"), buffers.find(value))
        for value in graph.state
        if not (is_single_step and value in names)
    ]

    specs["outputs"] = BufferSpec("result", (sizes.output,))
    epilogue = [
        Copy(CopyKind.SEQUENCE, columns, buffers.locate(value))
        for value, columns in buffers.split_outputs("outputs").items()
    ]
    if mode is InputMode.STREAMED:
        buffers.time_axes["outputs"] = None
        epilogue = [copy._replace(kind=CopyKind.FROM_LENGTH) for copy in epilogue]
    if "weights" in graph.values:
        specs["weights"] = BufferSpec("result", (SOURCE_LENGTH,))
        buffers.time_axes["weights"] = None if config.time_axis is None else 1
        epilogue.append(Copy(CopyKind.SEQUENCE, Buffer("weights"), buffers.locate("weights")))
    for value in graph.state:
        if value != "output":
            specs[f"last_{value}"] = specs[f"{value}_steps"]._replace(storage="result", period=1)
            epilogue.append(Copy(CopyKind.FROM_LENGTH, Buffer(f"last_{value}"), Buffer(f"{value}_steps")))
    if is_single_step:
        epilogue = [] if "output" in graph.values else epilogue[: len(graph.outputs)]

    before_loop, after_loop, chunk_size = [], [], None if is_training else INFERENCE_CHUNK_SIZE
    if mode is InputMode.SEQUENCE:
        # No step needs another's input projection, so it is one large GEMM. The same holds for an output projection
        # that is not fed back, if every step's state is kept.
        hidden_size, is_lstm = sizes.cells[0]
        specs["input_steps"] = BufferSpec("scratch", (sizes.input,), ALL_STEPS)
        specs["input_gates"] = BufferSpec("scratch", ((3 + is_lstm) * hidden_size,), chunk_size or ALL_STEPS)
        prologue.append(Copy(CopyKind.SEQUENCE, Buffer("input_steps"), Buffer("inputs")))
        index, cell = next((index, cell) for index, cell in enumerate(loop) if isinstance(cell, CellForward))
        operands = list(cell.operands)
        before_loop.append(Gemm(Buffer("input_gates"), [operands.pop(-config.feedback_first)]))
        loop[index] = cell._replace(operands=[GemmOperand(Buffer("input_gates")), *operands])
        if is_training and isinstance(loop[-1], Gemm) and config.feedback != "output":
            after_loop.append(loop[-1])
            del loop[-1]
    return Program(
        specs,
        buffers.slices,
        buffers.time_axes,
        prologue,
        before_loop,
        loop,
        after_loop,
        epilogue,
        is_single_step=is_single_step,
        chunk_size=chunk_size,
    )
