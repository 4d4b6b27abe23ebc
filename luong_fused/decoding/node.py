"""The whole decoder as one autograd node, without the dispatcher."""

import itertools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..backends.live_rows import can_skip_padded_steps
from ..core import runtime
from ..core.options import AttentionOptions
from . import ops
from .config import DecoderConfig
from .execution import finish_unrolled, prepare_memory, run_backward, run_forward
from .forward import is_step_tensor
from .inputs import DecoderInputs, Tensors
from .plan import DecoderPlan, get_plan, remove_option_tensors
from .pytorch_lstm import can_run_pytorch_lstm, run_pytorch_lstm

_ROW_PREFIXES = "hidden", "cell", "context", "history", "keys", "values", "input_lengths", "last_"


class _NodeCall(NamedTuple):
    call: DecoderInputs
    plan: DecoderPlan
    storages: Tensors | None  # if `unroll` has taken the steps already
    result_names: list[str]  # filled by the forward pass


class _Context(Protocol):
    config: DecoderConfig
    options: AttentionOptions  # without its tensors, which autograd keeps
    plan: DecoderPlan
    names: tuple[str, ...]
    result_names: list[str]
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]

    def set_materialize_grads(self, value: bool) -> None: ...

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, node_call: _NodeCall, *inputs: Tensor) -> tuple[Tensor, ...]:
        call, plan, storages, result_names = node_call
        results = run_forward(call, plan, True) if storages is None else finish_unrolled(call, plan, storages, True)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, results.pop("workspace"))
        result_names += results
        ctx.config, ctx.plan, ctx.names, ctx.result_names = call.config, plan, tuple(call.tensors), result_names
        ctx.options = remove_option_tensors(call.options, call.options.padding_cache)
        return tuple(results.values())

    @staticmethod
    def backward(ctx: _Context, *grad_results: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tensors = dict(zip((*ctx.names, "workspace"), ctx.saved_tensors, strict=True))
        pairs = zip(ctx.result_names, grad_results, strict=True)
        tensors |= {f"grad_{name}": gradient for name, gradient in pairs if gradient is not None}
        call = DecoderInputs(ctx.config, tensors, tensors.get("keys", tensors["inputs"]), ctx.options)
        needs_grad = frozenset(itertools.compress(ctx.names, ctx.needs_input_grad[1:]))
        if runtime.is_ordinary_backward(grad_results):
            gradients = run_backward(call, ctx.plan, needs_grad)
        else:
            gradients = ops.compute_gradients(call, needs_grad, ctx.plan.extents.capacity)
        return None, *map(gradients.get, ctx.names)


_apply = runtime.get_direct_apply(_Decode)


def run_prepared_node(call: DecoderInputs, plan: DecoderPlan, storages: Tensors | None = None) -> Tensors:
    """Take the steps of `call`, whose memory is prepared, unless `unroll` has taken them into `storages`."""
    if runtime.needs_gradient(call.tensors.values()):
        node_call = _NodeCall(call, plan, storages, [])
        outputs = _apply(node_call, *call.tensors.values())
        return dict(zip(node_call.result_names, outputs, strict=True))
    if storages is None:
        return run_forward(call, plan, False)
    results = finish_unrolled(call, plan, storages, "workspace" in storages)
    results.pop("workspace", None)
    return results


def _reorder_rows(tensors: Tensors, order: Tensor, time_axis: int | None) -> Tensors:
    def reorder(name: str, tensor: Tensor) -> Tensor:
        if name in ("inputs", "outputs"):
            return tensor.index_select(0 if time_axis else 1, order)
        if is_step_tensor(name):
            return tensor.index_select(1, order)
        has_rows = name in ("output", "weights") or name.startswith(_ROW_PREFIXES)
        return tensor.index_select(0, order) if has_rows else tensor

    return {name: reorder(name, tensor) for name, tensor in tensors.items()}


def run_node(call: DecoderInputs, plan: DecoderPlan | None = None) -> Tensors:
    """Run `call` after `prepare_inputs`. `plan` is that of the call before it."""
    config, options, lengths = call.config, call.options, call.tensors.get("input_lengths")
    if "keys" not in call.tensors and can_run_pytorch_lstm(call):
        return run_pytorch_lstm(call)
    if lengths is not None and can_skip_padded_steps(config.backend, lengths) and (lengths[:-1] < lengths[1:]).any():
        order = lengths.argsort(descending=True, stable=True)
        options = options._replace(
            lengths=None if options.lengths is None else options.lengths[order],
            present=None if options.present is None else options.present[order],
            key_cache=None,
            padding_cache=None,
        )
        call = call._replace(tensors=_reorder_rows(call.tensors, order, config.time_axis), options=options)
        return _reorder_rows(run_node(call), order.argsort(), config.time_axis)
    plan = plan or get_plan(call)
    return run_prepared_node(prepare_memory(call, plan.extents.step_count > 1 or torch.is_grad_enabled()), plan)
