"""Derive the program of the backward pass from a step's graph.

The loop visits the operations in reverse. The gradient of a value is the sum, over the operands that read it, of the
reading operation's gradient times the operand's weight. After the loop, each weight's gradient is one large GEMM.
"""

from collections.abc import Collection

from ..backends.program import (
    ALL_STEPS,
    SOURCE_LENGTH,
    Accumulate,
    AttentionBackward,
    BatchedInstruction,
    Buffer,
    BufferSpec,
    CellBackward,
    Copy,
    CopyKind,
    FirstStateGradient,
    Gemm,
    GemmOperand,
    MemoryGradients,
    Program,
    StepInstruction,
    WeightGradient,
)
from .config import DecoderConfig, DecoderSizes
from .forward import InputMode, ValueBuffers, get_buffer
from .graph import ATTENTION_PARAMETERS, Attention, Cell, Linear, Operand, Operation, get_operands


class _BackwardBuilder:
    def __init__(
        self, config: DecoderConfig, sizes: DecoderSizes, names: Collection[str], needs_grad: Collection[str]
    ) -> None:
        self.config, self.sizes, self.names, self.needs_grad = config, sizes, names, needs_grad
        self.buffers = ValueBuffers(config, sizes, names, InputMode.SEQUENCE, is_training=True)
        self.graph = self.buffers.graph
        self.specs = {name: spec for name, spec in self.buffers.specs.items() if spec.storage == "workspace"}
        self.prologue: list[Copy] = []
        self.before_loop: list[Gemm] = []
        self.loop: list[StepInstruction] = []
        self.after_loop: list[BatchedInstruction] = []
        # By value: its gradient from outside the loop, and the gradient that bypasses every operand of the next step.
        self.external: dict[str, Buffer] = {}
        self.bypass: dict[str, Buffer] = {}
        self.readers: dict[str, list[GemmOperand]] = {value: [] for value in self.graph.values}

    def add_buffer(self, name: str, value: str, period: int = ALL_STEPS, is_accumulator: bool = False) -> Buffer:
        """Add a scratch buffer with the shape of `value`."""
        self.specs[name] = BufferSpec("scratch", self.graph.values[value].shape, period, is_accumulator)
        return Buffer(name)

    def clear_last(self, buffer: Buffer) -> None:
        """Zero the entry that the last step reads in place of a following step's gradient."""
        if (copy := Copy(CopyKind.TO_LAST, buffer)) not in self.prologue:
            self.prologue.append(copy)

    def get_linear_gradient(self, operation: Operation, operand: Operand | None = None) -> Buffer:
        """Return the gradient of the sum that `operand` enters. A GRU has a separate sum for its recurrent operand."""
        if not isinstance(operation, Cell):
            return Buffer("grad_output_sum" if operation.output == "output" else "grad_query_steps")
        is_separate = operation.cell_state is None and operand is operation.recurrent
        return Buffer(f"grad_{operation.output}_{'recurrent' if is_separate else 'input'}_gates")

    def add_result_gradients(self) -> None:
        """Copy the gradients of the results into time-first buffers."""
        blocks = self.buffers.split_outputs("grad_outputs") if "grad_outputs" in self.names else {}
        for value in self.graph.outputs:
            self.external[value] = self.add_buffer(f"grad_{value}_external", value)
            self.prologue.append(Copy(CopyKind.SEQUENCE, self.external[value], blocks.get(value)))
        if "grad_weights" in self.names:
            self.specs["grad_weights_steps"] = BufferSpec("scratch", (SOURCE_LENGTH,), ALL_STEPS)
            self.buffers.time_axes["grad_weights"] = None if self.config.time_axis is None else 1
            self.prologue.append(Copy(CopyKind.SEQUENCE, Buffer("grad_weights_steps"), Buffer("grad_weights")))
        for value in self.graph.state:
            if f"grad_last_{value}" in self.names:
                scattered = self.add_buffer(f"grad_last_{value}_steps", value, is_accumulator=True)
                self.prologue.append(Copy(CopyKind.TO_LENGTH, scattered, Buffer(f"grad_last_{value}")))

    def add_readers(self, operation: Operation) -> None:
        """Record what each operand of `operation` contributes to the gradient of its value."""
        for operand in get_operands(operation):
            value, lag, weight, mask = operand
            gradient = self.get_linear_gradient(operation, operand)
            reader = GemmOperand(Buffer(gradient.name, lag), get_buffer(weight), get_buffer(mask, lag), True)
            if operation.output == "output" and self.config.feedback != "output":
                self.external[value] = self.add_buffer(f"grad_{value}_external", value)
                self.before_loop.append(Gemm(self.external[value], [reader]))
            else:
                self.readers[value].append(reader)
            if lag:
                self.clear_last(gradient)

    def get_gradient_operands(self, value: str) -> list[GemmOperand]:
        return [*self.readers[value], *([GemmOperand(self.external[value])] if value in self.external else [])]

    def accumulate_last_gradient(self, value: str, out: Buffer) -> None:
        """Add the gradient of the last state to `out`, for each row at its own last step."""
        if f"grad_last_{value}" in self.names:
            self.loop.append(Accumulate(out, Buffer(f"grad_last_{value}_steps", 1)))

    def add_bypass(self, value: str, period: int = 1) -> None:
        self.bypass[value] = self.add_buffer(f"grad_{value}_bypass", value, period, is_accumulator=True)
        self.clear_last(self.bypass[value])
        self.accumulate_last_gradient(value, Buffer(self.bypass[value].name, 1))

    def add_output_projection(self, projection: Linear) -> None:
        gradient = self.add_buffer("grad_output_sum", "output")
        tanh_output = self.buffers.locate("output") if projection.tanh else None
        gemm = Gemm(gradient, self.get_gradient_operands("output"), tanh_output=tanh_output)
        if self.config.feedback == "output":
            self.loop.append(gemm)
        else:
            self.before_loop.insert(0, gemm)

    def add_cell(self, cell: Cell) -> None:
        gradients = self.get_linear_gradient(cell), self.get_linear_gradient(cell, cell.recurrent)
        width = (3 if cell.cell_state is None else 4) * (self.graph.values[cell.output].shape[0] or 0)
        self.specs |= {gradient.name: BufferSpec("scratch", (width,), ALL_STEPS) for gradient in gradients}
        if cell.cell_state is None or f"grad_last_{cell.output}" in self.names:
            self.add_bypass(cell.output)
        if cell.cell_state is not None:
            self.add_bypass(cell.cell_state)
        bypasses = self.bypass.get(cell.output), self.bypass.get(cell.cell_state or "")
        operands = self.get_gradient_operands(cell.output)
        self.loop.append(CellBackward(self.buffers.locate_cell(cell), operands, *gradients, *bypasses))

    def add_attention(self, attention: Attention) -> None:
        # The gradient of a projected query is kept for that of its weight. Otherwise it is not rounded to 16 bits.
        is_projected = "query_weight" in self.names
        self.specs["grad_query_steps"] = BufferSpec(
            "scratch", (self.sizes.key,), ALL_STEPS if is_projected else 1, not is_projected
        )
        first, *others = operands = self.get_gradient_operands("context")
        grad_context = first.source
        if others or first.weight is not None or first.dropout_mask is not None:
            grad_context = self.add_buffer("grad_context_sum", "context", 1, is_accumulator=True)
            self.loop.append(Gemm(grad_context, operands))
            self.accumulate_last_gradient("context", grad_context)
        if attention.has_history and not self.config.detaches_history:
            self.add_bypass("history", period=2)
        if "centers" in self.needs_grad:
            self.specs["grad_centers"] = BufferSpec("result", (), is_accumulator=True)
            self.buffers.time_axes["grad_centers"] = 0
        history = self.bypass["history"].name if "history" in self.bypass else None
        attention_operands = self.buffers.locate_attention_operands(attention)
        self.loop.append(
            AttentionBackward(
                attention_operands,
                self.buffers.locate_attention_options(),
                Buffer("probabilities"),
                {
                    "context": grad_context,
                    "weights": Buffer("grad_weights_steps") if "grad_weights" in self.names else None,
                    "carried": get_buffer(history, 1),
                },
                {
                    "query": Buffer("grad_query_steps"),
                    "center": Buffer("grad_centers") if "centers" in self.needs_grad else None,
                    "history": get_buffer(history),
                },
            )
        )
        # First, since it frees the attention's workspaces, which are the largest buffer.
        self.after_loop.insert(
            0, MemoryGradients(attention_operands, frozenset(ATTENTION_PARAMETERS) & {*self.needs_grad})
        )

    def add_parameter_gradients(self, operation: Linear | Cell) -> None:
        for operand in get_operands(operation):
            block = self.graph.slices.get(operand.weight or "")
            if (operand.weight if block is None else block.buffer) not in self.needs_grad:
                continue
            if block is not None:
                self.buffers.slices[f"grad_{operand.weight}"] = block._replace(buffer=f"grad_{block.buffer}")
            source, _, mask, _ = self.buffers.locate_operand(operand)
            gradient = self.get_linear_gradient(operation, operand)
            self.after_loop.append(WeightGradient(f"grad_{operand.weight}", gradient, source, mask))
            if operand.value == "input":
                self.prologue.append(Copy(CopyKind.SEQUENCE, self.add_buffer(source.name, "input"), Buffer("inputs")))
        biases: list[tuple[str | None, Operand | None]] = (
            [(operation.bias, None)]
            if isinstance(operation, Linear)
            else [(operation.input_bias, None), (operation.recurrent_bias, operation.recurrent)]
        )
        self.after_loop += [
            WeightGradient(f"grad_{bias}", self.get_linear_gradient(operation, operand))
            for bias, operand in biases
            if bias in self.needs_grad
        ]

    def add_input_gradients(self) -> None:
        if "inputs" in self.needs_grad:
            self.specs["grad_inputs"] = BufferSpec("result", (self.sizes.input,))
            self.buffers.time_axes["grad_inputs"] = self.config.time_axis
            self.after_loop.append(Gemm(Buffer("grad_inputs"), self.readers["input"]))
        for value in self.graph.state:
            if value in self.needs_grad:
                shape, is_accumulator = self.graph.values[value]
                self.specs[f"grad_{value}"] = BufferSpec("result", shape, 1, is_accumulator)
                operands = [reader for reader in self.readers[value] if reader.source.shift]
                addends = [f"grad_{value}_bypass", f"grad_last_{value}_steps"]
                operands += [GemmOperand(Buffer(name, 1)) for name in addends if name in self.specs]
                self.after_loop.append(FirstStateGradient(Gemm(Buffer(f"grad_{value}"), operands)))


def build_backward_program(
    config: DecoderConfig, sizes: DecoderSizes, names: Collection[str], needs_grad: Collection[str]
) -> Program:
    """`names` includes "grad_<result>" for each used result. It gives "grad_<name>" for each name in `needs_grad`."""
    builder = _BackwardBuilder(config, sizes, names, needs_grad)
    builder.add_result_gradients()
    for operation in builder.graph.operations:
        builder.add_readers(operation)
    for operation in reversed(builder.graph.operations):
        if isinstance(operation, Attention):
            builder.add_attention(operation)
            continue
        if isinstance(operation, Cell):
            builder.add_cell(operation)
        elif operation.output == "output":  # the attention writes the gradient of the query's projection itself
            builder.add_output_projection(operation)
        builder.add_parameter_gradients(operation)
    builder.add_input_gradients()
    return Program(
        builder.specs,
        builder.buffers.slices,
        builder.buffers.time_axes,
        builder.prologue,
        builder.before_loop,
        builder.loop,
        builder.after_loop,
        epilogue=(),
        is_backward=True,
    )
