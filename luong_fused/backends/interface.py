"""What a backend supplies, and the named tuples that go to it and come back.

There are two score kernels: dot, and additive (with `v`), which may have a location term (with `history`). A backward
pass has two halves. The first gives each query its gradients and writes a workspace. The second computes the gradients
of everything that the queries share from the workspaces of one call, or of a whole loop.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.named_tuples import allow_graph_breaks
from ..core.options import AttentionOptions
from .buffer_layout import BufferLayout
from .program import Copy


@allow_graph_breaks
class Operands(NamedTuple):
    """The differentiable inputs of a score kernel. [rows] is [B] or [B, T]."""

    query: Tensor  # [rows, A]
    keys: Tensor  # [B, S, A]
    values: Tensor | None = None  # [B, S, V]; None if they are the keys
    v: Tensor | None = None  # [A]
    center: Tensor | None = None  # [rows], contiguous, float32 or wider
    history: Tensor | None = None  # [rows, I, S]
    filters: Tensor | None = None  # [C, I, K]
    location_weight: Tensor | None = None  # [A, C]


class NeedsInputGrad(NamedTuple):
    """Which of the `Operands` need a gradient."""

    query: bool = False
    keys: bool = False
    values: bool = False
    v: bool = False
    center: bool = False
    history: bool = False
    filters: bool = False
    location_weight: bool = False


class Gradients(NamedTuple):
    """The gradients of the `Operands`; None where one is not needed, or is zero."""

    query: Tensor | None = None
    keys: Tensor | None = None
    values: Tensor | None = None
    v: Tensor | None = None
    center: Tensor | None = None
    history: Tensor | None = None
    filters: Tensor | None = None
    location_weight: Tensor | None = None


class AttentionOutput(NamedTuple):
    context: Tensor
    weights: Tensor | None
    probabilities: Tensor | None  # the softmax before any factor, for the backward pass; may be `weights` itself
    carried: Tensor | None = None  # the next step's history, if the options carry one


class GradOutputs(NamedTuple):
    """The gradients of a call's results; None for a result that was not used."""

    context: Tensor | None
    weights: Tensor | None
    carried: Tensor | None = None


class BackwardWorkspace(NamedTuple):
    """What the second half of a backward pass needs from each query. Only the plan that made it can read its fields."""

    weights: Tensor
    d_scores: Tensor
    query: Tensor
    d_context: Tensor | None
    history: Tensor | None = None


class Plan(Protocol):
    """How to run a score kernel on operands of given shapes and strides. It holds no tensor."""

    @property
    def workspace_shape(self) -> tuple[int, int, int]:
        """Of a packed workspace: [B, T, width], in the dtype of sums. Workspaces may be joined along T."""

    def specialize(self) -> "Plan":
        """Return a plan for calls that differ only in their tensors' values and addresses. It may skip lookups."""

    def run_gradients(
        self,
        compute: Callable[..., Gradients],
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> Gradients:
        """Return `compute(plan, operands, ...)`, which only calls the methods below. It may replay their launches."""

    def attend(
        self, operands: Operands, options: AttentionOptions, need_weights: bool, need_probabilities: bool
    ) -> AttentionOutput: ...

    def compute_query_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, BackwardWorkspace]:
        """The gradients of query, centre and history. The query's may be left to `compute_additive_gradients`."""

    def compute_step_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, Tensor]:
        """The same, with nothing left for later, and with the workspace packed into a tensor of its own."""

    def unpack(self, packed: Tensor) -> BackwardWorkspace: ...

    def sum_transposed_products(
        self, pairs: Sequence[tuple[Tensor, Tensor]], options: AttentionOptions, dtype: torch.dtype
    ) -> Tensor:
        """The sum of left.mT @ right over one or two pairs of a workspace's fields: [B, S, width]."""

    def compute_additive_gradients(
        self, workspace: BackwardWorkspace, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad
    ) -> Gradients:
        """What reaches the keys, v, the location term and, if needed, the query through the additive score."""


class Executor(Protocol):
    """Runs the copies and the loop of a decoder's `Program` on the tensors of one call."""

    @property
    def attention_plan(self) -> Plan | None:
        """The plan that wrote the ATTENTION_WORKSPACE of a backward program."""

    def run_copies(self, copies: Sequence[Copy]) -> None:
        """Run the program's prologue or its epilogue."""

    def run_steps(self, steps: range, row_count: int | None = None) -> None:
        """Run the loop at each of `steps`. It may skip all but the first `row_count` rows."""

    def run_step(self, step: int, row: Tensor) -> None:
        """Run one step with `row` as the tensor "input", in whatever grad mode and autocast the caller is."""


class Backend(Protocol):
    def prepare(
        self, keys: Tensor, values: Tensor | None, v: Tensor | None, options: AttentionOptions, repeated: bool = True
    ) -> tuple[Tensor, Tensor | None, AttentionOptions]:
        """Do once what every step of a loop would otherwise repeat. Doing it again changes nothing.

        Unless the step is `repeated`, only what a loop cannot run without.
        """

    def plan(self, operands: Operands, options: AttentionOptions) -> Plan: ...

    def create_executor(self, layout: BufferLayout, tensors: dict[str, Tensor], options: AttentionOptions) -> Executor:
        """`tensors` has the inputs and the allocations of `layout`. The executor adds its own buffers to it."""
