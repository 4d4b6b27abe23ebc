"""The instructions of one pass of a decoder, forward or backward, as a backend receives them.

A program names its buffers. It holds no tensor, batch size, step count or source length: `BufferLayout` adds the sizes.
"""

import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .search import SearchOptions

SOURCE_LENGTH = None  # in `BufferSpec.shape`
ATTENTION_WORKSPACE = "attention_workspace"  # the tensor, [T, *Plan.workspace_shape], that an executor allocates
ALL_STEPS = 0  # as a period: the buffer has one entry per step and one for the first state


class BufferSpec(NamedTuple):
    """A buffer that the program allocates. Each of its `period` entries is [rows, *shape]."""

    # The workspace is saved for the backward pass. A result is a tensor of its own, which the caller receives.
    storage: Literal["workspace", "scratch", "result"]
    shape: tuple[int | None, ...]
    period: int = 1
    is_accumulator: bool = False  # float32 or wider, instead of the dtype of the inputs


class ColumnSlice(NamedTuple):
    """The columns [start, stop) of another buffer."""

    buffer: str
    start: int
    stop: int


class Buffer(NamedTuple):
    """At step `t`, the entry `(t + shift) % period` of the buffer or input tensor `name`."""

    name: str
    shift: int = 0


class GemmOperand(NamedTuple):
    """`linear(source * dropout_mask, weight)`, or if `is_gradient`, `(source @ weight) * dropout_mask`."""

    source: Buffer
    weight: Buffer | None = None  # None: the identity
    dropout_mask: Buffer | None = None
    is_gradient: bool = False


class Gemm(NamedTuple):
    """out = sum(operands) + bias; then its tanh, or multiplied by 1 - tanh_output². A step takes two operands."""

    out: Buffer
    operands: Sequence[GemmOperand]
    bias: Buffer | None = None
    tanh: bool = False
    tanh_output: Buffer | None = None


class Accumulate(NamedTuple):
    """out += addend"""

    out: Buffer
    addend: Buffer


class CellBuffers(NamedTuple):
    """The state of a cell before and after a step. A GRU has no cell state."""

    hidden: Buffer
    cell_state: Buffer | None
    new_hidden: Buffer
    new_cell_state: Buffer | None
    gates: Buffer | None  # [rows, 4H]; None if no backward pass follows
    dropout_mask: Buffer | None  # of the new hidden state


class CellForward(NamedTuple):
    """An LSTM or GRU step. The input projection of its gates is `input_bias` plus the sum of up to two operands."""

    state: CellBuffers
    operands: Sequence[GemmOperand]
    recurrent_weight: Buffer
    input_bias: Buffer | None
    recurrent_bias: Buffer | None


class CellBackward(NamedTuple):
    """The gradient of the new hidden state is `grad_hidden` plus the sum of up to three operands.

    `grad_hidden` and `grad_cell_state` are updated in place to the gradients that bypass the gates.
    """

    state: CellBuffers
    operands: Sequence[GemmOperand]
    grad_input_gates: Buffer
    grad_recurrent_gates: Buffer  # for an LSTM, the same buffer
    grad_hidden: Buffer | None
    grad_cell_state: Buffer | None


# By the field names of `Operands`, `AttentionOptions`, `AttentionOutput`, `GradOutputs` or `Gradients`.
type BufferFields = Mapping[str, Buffer | None]


class AttentionForward(NamedTuple):
    operands: BufferFields
    options: BufferFields
    outputs: BufferFields


class AttentionBackward(NamedTuple):
    """It also writes each step's packed `BackwardWorkspace` into ATTENTION_WORKSPACE."""

    operands: BufferFields
    options: BufferFields
    probabilities: Buffer
    grad_outputs: BufferFields
    gradients: BufferFields


class RankBeams(NamedTuple):
    """One step of search.py on `logits`. `beams` has the fields of `Beams`, which are updated in place."""

    logits: Buffer
    length_constants: Buffer
    beams: BufferFields
    options: SearchOptions


class GatherParents(NamedTuple):
    """For each (old, new) in `state`, new = old[the parent in `choices`]; and inputs = embedding[the token in it]."""

    choices: Buffer
    state: Sequence[tuple[Buffer, Buffer]]
    embedding: Buffer
    inputs: Buffer
    logits: Buffer  # only its width is read


class FeedArgmax(NamedTuple):
    """inputs = embedding[argmax(logits)]"""

    logits: Buffer
    embedding: Buffer | None  # None: the identity, so that the inputs are one-hot
    inputs: Buffer


class CopyKind(enum.Enum):
    """A row's length is its entry in the tensor "input_lengths", or the step count T if there is none."""

    SEQUENCE = "each of the T steps, with zeros from the row's length on"
    TO_FIRST = "into the entry 0"
    TO_LAST = "into the entry T"
    FROM_LENGTH = "from the entry at the row's length"
    TO_LENGTH = "into the entry at the row's length, with zeros in the other T entries"


class Copy(NamedTuple):
    kind: CopyKind
    out: Buffer
    source: Buffer | None = None  # None: zeros


class WeightGradient(NamedTuple):
    """out = gradᵀ @ (source * dropout_mask), summed over the steps. Without a source, it is a bias's gradient."""

    out: str
    grad: Buffer
    source: Buffer | None = None
    dropout_mask: Buffer | None = None


class MemoryGradients(NamedTuple):
    """The gradients of the `Operands` fields in `names`, from the workspaces that `AttentionBackward` wrote."""

    operands: BufferFields
    names: frozenset[str]


class FirstStateGradient(NamedTuple):
    """A `Gemm` at step -1, where a shift of 1 selects the first step."""

    gemm: Gemm


type StepInstruction = Gemm | Accumulate | CellForward | CellBackward | AttentionForward | AttentionBackward
type TokenInstruction = RankBeams | GatherParents | FeedArgmax  # only the `triton` backend runs these
type BatchedInstruction = Gemm | WeightGradient | MemoryGradients | FirstStateGradient


@dataclass(frozen=True, eq=False)  # a cache key by identity
class Program:
    """Its five stages run in order. A batched instruction covers all the steps with one PyTorch operation."""

    buffers: Mapping[str, BufferSpec]
    slices: Mapping[str, ColumnSlice]
    time_axes: Mapping[str, int | None]  # of each input or result that has an entry per step; None: it has one step
    prologue: Sequence[Copy]
    before_loop: Sequence[Gemm]
    loop: Sequence[StepInstruction | TokenInstruction]
    after_loop: Sequence[BatchedInstruction]
    epilogue: Sequence[Copy]
    is_backward: bool = False  # the loop starts at the last step
    is_single_step: bool = False  # the loop reads the caller's tensors and writes the results in place
    chunk_size: int | None = None  # `before_loop` and `loop` alternate in chunks of this many steps

    @functools.cached_property
    def loop_buffers(self) -> tuple[Buffer, ...]:
        """Each distinct buffer argument of the instructions in `loop`."""
        return tuple(dict.fromkeys(_find_buffers(self.loop)))

    @functools.cached_property
    def loop_weights(self) -> frozenset[str]:
        """The names of the weights that the instructions in `loop` multiply by."""
        cells = [cell for cell in self.loop if isinstance(cell, CellForward)]
        operands = [operand for instruction in self.loop for operand in getattr(instruction, "operands", ())]
        weights = [operand.weight for operand in operands if isinstance(operand, GemmOperand)]
        return frozenset(weight.name for weight in (*weights, *(cell.recurrent_weight for cell in cells)) if weight)


def _find_buffers(tree: object) -> Iterator[Buffer]:
    if isinstance(tree, Buffer):
        yield tree
    elif isinstance(tree, (tuple, list, dict)):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from _find_buffers(part)
