"""Defer the gradients of the tensors that a loop's steps share to one pass after the last step.

Each step takes an empty link tensor as an extra input. The link is the output of a root node whose inputs are the
shared tensors, so autograd runs the root after all steps that a backward pass reaches. A step leaves its packed
`BackwardWorkspace` in the link's `PendingSteps`, and the root computes the gradients from all of them.

- Workspaces are kept for each backward pass, so retained graphs, partial gradients and nested passes stay correct.
- After a pass, no node holds a tensor of the memory's size, or a loss kept for logging would keep it alive.
- Each stream has its own root, so a workspace is only used on the stream that wrote it.
"""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..backends.interface import Gradients, NeedsInputGrad, Operands, Plan
from ..core import runtime
from ..core.options import AttentionOptions
from .gradients import compute_memory_gradients


def compute_weight_gradient(query: Tensor, d_projected: Tensor) -> Tensor:
    """Return the gradient of the weight in `linear(query, weight)`."""
    if query.ndim == 3:
        query, d_projected = query.flatten(0, 1), d_projected.flatten(0, 1)
    return d_projected.T @ query


class StepResults:
    """What the steps of one backward pass leave for the root. `plan`, `operands` and `options` are any one step's."""

    def __init__(self, plan: Plan, operands: Operands, options: AttentionOptions) -> None:
        self.plan, self.operands, self.options = plan, operands, options
        self.workspaces: list[Tensor] = []
        self.projections: list[tuple[Tensor, Tensor]] = []  # a query, and the gradient of its projection
        self.has_d_context = False

    def compute_gradients(self, needs: NeedsInputGrad) -> tuple[Tensor | None, Gradients]:
        """Return the gradients of the query weight and of the operands. Each list is freed as soon as it is used."""
        d_query_weight = None
        for rank in {query.ndim for query, _ in self.projections}:
            terms = zip(*[pair for pair in self.projections if pair[0].ndim == rank], strict=True)
            gradient = compute_weight_gradient(*[torch.cat(tensors, rank - 2) for tensors in terms])
            d_query_weight = gradient if d_query_weight is None else d_query_weight + gradient
        self.projections.clear()
        packed = self.workspaces[0] if len(self.workspaces) == 1 else torch.cat(self.workspaces, 1)
        self.workspaces.clear()
        needs = needs if self.has_d_context else needs._replace(values=False)
        return d_query_weight, compute_memory_gradients(
            self.plan, self.plan.unpack(packed), self.operands, self.options, needs
        )


class PendingSteps(dict[int, StepResults]):
    """The `StepResults` of one root, by the id of the backward pass."""

    def open(self, pass_id: int, plan: Plan, operands: Operands, options: AttentionOptions) -> StepResults:
        """Add the entry of a pass, until that pass ends: one that needs no shared gradient never runs the root."""
        runtime.call_after_backward(functools.partial(self.pop, pass_id, None))
        return self.setdefault(pass_id, StepResults(plan, operands, options))


class Link(Tensor):
    """A type for a plain tensor with this attribute."""

    pending: PendingSteps


class _RootContext(FunctionCtx):
    """A type for the attributes of `_Root`'s context."""

    needs_input_grad: tuple[bool, ...]
    pending: PendingSteps


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _RootContext, pending: PendingSteps, device: torch.device, *cache: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.pending = pending
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: _RootContext, _: None) -> tuple[Tensor | None, ...]:
        results = ctx.pending.pop(runtime.get_backward_pass_id(), None)
        if results is None:
            return None, None, None, *Gradients()
        _pending, _device, _query_weight, *operand_needs = ctx.needs_input_grad
        d_query_weight, gradients = results.compute_gradients(NeedsInputGrad(*operand_needs))
        return None, None, d_query_weight, *gradients


_apply_root = runtime.get_direct_apply(_Root)


class DeferredGradients:
    """The links for one set of shared tensors. Get them only while gradients are enabled. It is thread-safe."""

    def __init__(self, device: torch.device, query_weight: Tensor | None, operands: Sequence[Tensor | None]) -> None:
        """Defer the gradients of `query_weight` and of those `Operands` that are not None."""
        self._device, self._cache = device, (query_weight, *operands)
        self._get_stream = runtime.get_stream_query(device)
        self._links: dict[object, Link] = {}

    def get_link(self) -> Link:
        stream = self._get_stream and self._get_stream()
        if stream not in self._links:
            pending = PendingSteps()
            link = cast(Link, _apply_root(pending, self._device, *self._cache))
            link.pending = pending
            self._links.setdefault(stream, link)
        return self._links[stream]
