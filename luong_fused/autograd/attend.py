"""Select the dispatch path for checked operands, and run the eager path as one autograd node."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from .. import backends
from ..backends.interface import AttentionOutput, Gradients, GradOutputs, NeedsInputGrad, Operands, Plan
from ..core import runtime
from ..core.call_guard import CallGuard
from ..core.named_tuples import get_constructor
from ..core.options import AttentionOptions
from .deferred import Link, PendingSteps, StepResults, compute_weight_gradient
from .fallback import attend_by_reference
from .gradients import compute_gradients, compute_memory_gradients, merge_gradients
from .ops import attend_by_op, compute_gradients_by_op, compute_gradients_by_reference

_make_operands, _make_output = get_constructor(Operands), get_constructor(AttentionOutput)
_make_grad_outputs = get_constructor(GradOutputs)


def attend(backend: str, operands: Operands, options: AttentionOptions, need_weights: bool) -> AttentionOutput:
    """Run the eager node, the registered op or the reference, whichever the caller's mode allows first."""
    if is_direct(backend, operands, options):
        return CallPlan(backend, operands, options, need_weights).run(operands, options)
    if backend == "reference" or runtime.needs_plain_operations():
        return attend_by_reference(operands, options, need_weights)
    return attend_by_op(backend, operands, options, need_weights)


def is_direct(backend: str, operands: Operands, options: AttentionOptions) -> bool:
    """Whether a call may bypass the dispatcher, which would cost more than a step's kernel."""
    return backend != "reference" and runtime.is_eager(*operands, options.lengths, options.present, options.mask)


def _get_settings(options: AttentionOptions) -> tuple[object, ...]:
    return options.radius, options.sigma, options.scale, options.mask is None, options.dropout is None


class _CheckedBackward(NamedTuple):
    guard: CallGuard  # of `GradOutputs` that a kernel can read
    plan: Plan


class CallPlan:
    """The part of an eager call that depends only on its operands' metadata and the grad mode. It holds no tensor."""

    def __init__(
        self,
        backend: str,
        operands: Operands,
        options: AttentionOptions,
        need_weights: bool,
        query_weight: Tensor | None = None,
        has_step_keys: bool = False,
        is_reused: bool = False,
    ) -> None:
        """Plan for `operands`, whose query is projected by `query_weight` if there is one.

        has_step_keys: whether the keys are a step's own, so that their gradient cannot be deferred.
        is_reused: whether later calls will use this plan, which repays specializing it.
        """
        self.backend, self.need_weights, self.has_step_keys = backend, need_weights, has_step_keys
        self._settings, self.needs_grad = _get_settings(options), False
        if torch.is_grad_enabled():
            self.needs_grad = True in [x.requires_grad for x in (query_weight, *operands) if x is not None]
        if query_weight is not None:
            projected = operands.query.new_empty(*operands.query.shape[:-1], query_weight.shape[0])
            operands = operands._replace(query=projected)
        plan = backends.load(backend).plan(operands, options)
        self.plan, self.is_reused = plan.specialize() if is_reused else plan, is_reused
        self.last_backward: _CheckedBackward | None = None

    def applies_to(self, options: AttentionOptions) -> bool:
        """Whether a call with the same arguments' metadata may use this plan."""
        return _get_settings(options) == self._settings

    def plan_backward(self, grad_outputs: GradOutputs) -> Plan | None:
        """Return the plan of an eager backward pass, or None if the pass needs the registered op or the reference."""
        if not runtime.is_ordinary_backward(grad_outputs):
            return None
        if not self.is_reused:
            return self.plan
        checked = self.last_backward = _CheckedBackward(CallGuard(grad_outputs), self.plan.specialize())
        return checked.plan

    def run(
        self,
        operands: tuple[Tensor | None, ...],
        options: AttentionOptions,
        query_weight: Tensor | None = None,
        link: Link | None = None,
    ) -> AttentionOutput:
        """Attend with the fields of `Operands`, whose query is first projected by `query_weight`, if there is one.

        With a `link` from `DeferredGradients`, the tensors that a loop's steps share get their gradients from there.
        """
        if self.needs_grad:
            return _make_output(_apply(self, options, link, query_weight, *operands))
        operands = _make_operands(operands) if query_weight is None else _project_query(query_weight, *operands)
        return self.plan.attend(operands, options, self.need_weights, False)


def _project_query(query_weight: Tensor, query: Tensor | None, *other_operands: Tensor | None) -> Operands:
    assert query is not None
    return _make_operands((linear(query if query.ndim == 2 else query.contiguous(), query_weight), *other_operands))


@functools.cache
def _get_operand_needs(needs_input_grad: tuple[bool, ...]) -> NeedsInputGrad:
    """The projected query needs a gradient if the query or its weight does."""
    _call, _options, _link, query_weight, query, *other_operands = needs_input_grad
    return NeedsInputGrad(query or query_weight, *other_operands)


class _AttendContext(FunctionCtx):
    """A type for the attributes of `_Attend`'s context."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    call: CallPlan
    options: AttentionOptions
    pending: PendingSteps | None
    has_hooks: bool


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _AttendContext,
        call: CallPlan,
        options: AttentionOptions,
        link: Link | None,
        query_weight: Tensor | None,
        *tensors: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if query_weight is None:
            query, operands = None, _make_operands(tensors)
        else:
            query, operands = tensors[0], _project_query(query_weight, *tensors)
        context, weights, probabilities, carried = call.plan.attend(operands, options, call.need_weights, True)
        # The lengths and the padding mask are small private copies. Autograd frees the larger options after backward.
        mask, dropout, key_cache = options.mask, options.dropout, options.key_cache
        if not (mask is dropout is key_cache is None):
            options = options._replace(mask=None, dropout=None, key_cache=None)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(mask, dropout, key_cache, probabilities, query_weight, query, *operands)  # type: ignore[arg-type]
        ctx.call, ctx.options, ctx.has_hooks = call, options, runtime.get_saved_tensor_hooks(True) is not None
        ctx.pending = None if link is None else link.pending
        return context, weights, None, carried

    @staticmethod
    def backward(
        ctx: _AttendContext,
        d_context: Tensor | None,
        d_weights: Tensor | None,
        _d_probabilities: None,
        d_carried: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if d_context is d_weights is d_carried is None:
            return None, None, None, None, *Gradients()
        mask, dropout, key_cache, probabilities, query_weight, query, *tensors = ctx.saved_tensors
        call, options, needs = ctx.call, ctx.options, _get_operand_needs(ctx.needs_input_grad)
        if not (mask is dropout is key_cache is None):
            options = options._replace(mask=mask, dropout=dropout, key_cache=key_cache)
        operands, grad_outputs = _make_operands(tensors), _make_grad_outputs((d_context, d_weights, d_carried))
        last, pending = None if is_dynamo_compiling() else call.last_backward, ctx.pending
        results: StepResults | None = None
        plan = last.plan if last is not None and last.guard.matches(grad_outputs) else call.plan_backward(grad_outputs)
        if plan is not None and ctx.has_hooks:  # a hook such as `save_on_cpu` may have changed the strides
            options = options._replace(mask=_make_contiguous(mask), dropout=_make_contiguous(dropout))
            operands = operands._replace(center=_make_contiguous(operands.center))
            probabilities = probabilities.contiguous()
            plan = backends.load(call.backend).plan(operands, options)

        if plan is None and runtime.needs_plain_gradients(*grad_outputs):
            if query_weight is not None:  # the saved projection has no graph
                with torch.enable_grad():
                    operands = operands._replace(query=linear(query, query_weight))
            gradients = compute_gradients_by_reference(operands, options, grad_outputs, needs)
        elif plan is not None and pending is None:
            gradients = plan.run_gradients(compute_gradients, operands, options, probabilities, grad_outputs, needs)
        elif plan is not None and pending is not None and (pass_id := runtime.get_backward_pass_id()) >= 0:
            gradients, workspace = plan.compute_step_gradients(operands, options, probabilities, grad_outputs, needs)
            results = pending[pass_id] if pass_id in pending else pending.open(pass_id, plan, operands, options)
            results.workspaces.append(workspace)
            results.has_d_context |= d_context is not None
            if call.has_step_keys:
                gradients = _add_key_gradients(gradients, plan, workspace, operands, options, needs)
        else:  # traced, intercepted, or run by compiled autograd, whose passes have no id
            gradients = compute_gradients_by_op(call.backend, operands, options, probabilities, grad_outputs, needs)

        if query_weight is None or gradients.query is None:
            return None, None, None, None, *gradients
        (_, *other_gradients), d_projected = gradients, gradients.query
        return None, None, None, *_backward_projection(ctx, query, query_weight, d_projected, results), *other_gradients


def _make_contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _backward_projection(
    ctx: _AttendContext, query: Tensor, weight: Tensor, d_projected: Tensor, results: StepResults | None
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of `weight` and `query`. With `results`, the weight's is deferred."""
    _call, _options, _link, needs_weight, needs_query, *_ = ctx.needs_input_grad
    d_weight = None
    if needs_weight and results is None:
        d_weight = compute_weight_gradient(query, d_projected)
    elif needs_weight and results is not None:
        # An optimizer that runs in the backward pass may update a learned query before the deferred GEMM.
        may_change = ctx.has_hooks or (query if query._base is None else query._base).is_leaf
        results.projections.append((query.clone() if may_change else query, d_projected))
    return d_weight, d_projected @ weight if needs_query else None


def _add_key_gradients(
    gradients: Gradients,
    plan: Plan,
    workspace: Tensor,
    operands: Operands,
    options: AttentionOptions,
    needs: NeedsInputGrad,
) -> Gradients:
    """Add the gradients that depend on a step's own keys, and so cannot be deferred."""
    needs = needs._replace(query=False, values=False)
    return merge_gradients(gradients, compute_memory_gradients(plan, plan.unpack(workspace), operands, options, needs))


_apply = runtime.get_direct_apply(_Attend)
