"""The registered op `luong_fused::attend`, for tracing, dispatch modes and tensors that a kernel cannot read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from .. import backends
from ..backends.interface import AttentionOutput, Gradients, GradOutputs, NeedsInputGrad, Operands
from ..core import runtime
from ..core.arguments import check_length_range
from ..core.options import AttentionOptions, compute_next_history, get_accumulator_dtype
from . import flops
from .fallback import attend_by_reference, differentiate
from .gradients import compute_gradients

# Exported programs hold this signature, so an argument can only be added at the end, with a default.
_ARGUMENTS = (
    "Tensor query, Tensor keys, Tensor? values, Tensor? v, Tensor? center, Tensor? lengths, Tensor? present, "
    "Tensor? mask, Tensor? dropout, SymInt radius, float sigma, float scale, bool need_weights, str backend, "
    "Tensor? history=None, Tensor? filters=None, Tensor? location_weight=None, bool masks_history=True"
)


class OpArguments(NamedTuple):
    """The arguments of the op, in its order."""

    query: Tensor
    keys: Tensor
    values: Tensor | None
    v: Tensor | None
    center: Tensor | None
    lengths: Tensor | None
    present: Tensor | None
    mask: Tensor | None
    dropout: Tensor | None
    radius: int
    sigma: float
    scale: float
    need_weights: bool
    backend: str
    history: Tensor | None = None
    filters: Tensor | None = None
    location_weight: Tensor | None = None
    masks_history: bool = True

    @staticmethod
    def parse(arguments: Sequence[object]) -> "OpArguments":
        """Name the arguments that the dispatcher has checked against the schema."""
        return OpArguments(*arguments)  # type: ignore[arg-type]

    @staticmethod
    def create(backend: str, operands: Operands, options: AttentionOptions, need_weights: bool) -> "OpArguments":
        query, keys, values, v, center, history, filters, location_weight = operands
        # The torch backend widens a bound 16-bit memory, hence the casts.
        keys, values = keys.to(query.dtype), None if values is None else values.to(query.dtype)
        return OpArguments(
            query, keys, values, v, center, options.lengths, options.present, options.mask, options.dropout,
            options.radius, options.sigma, options.scale, need_weights, backend, history, filters, location_weight,
            options.masks_history,
        )  # fmt: skip

    def get_operands(self) -> Operands:
        center = None if self.center is None else self.center.contiguous()
        return Operands(
            self.query, self.keys, self.values, self.v, center, self.history, self.filters, self.location_weight
        )

    def get_options(self) -> AttentionOptions:
        tensors = self.lengths, self.present, self.mask, self.dropout
        lengths, present, mask, dropout = (None if tensor is None else tensor.contiguous() for tensor in tensors)
        return AttentionOptions(
            lengths,
            present,
            mask,
            dropout,
            radius=self.radius,
            sigma=self.sigma,
            scale=self.scale,
            masks_history=self.masks_history,
        )


def attend_by_op(backend: str, operands: Operands, options: AttentionOptions, need_weights: bool) -> AttentionOutput:
    call = OpArguments.create(backend, operands, options, need_weights or options.carry != "")
    context, weights, _ = torch.ops.luong_fused.attend(*call)
    carried = (
        compute_next_history(operands.history, weights, options.carry)
        if options.carry and operands.history is not None
        else None
    )
    return AttentionOutput(context, weights if need_weights else None, None, carried)


def compute_gradients_by_op(
    backend: str,
    operands: Operands,
    options: AttentionOptions,
    probabilities: Tensor,
    grad_outputs: GradOutputs,
    needs: NeedsInputGrad,
) -> Gradients:
    d_context, d_weights, d_carried = (None if gradient is None else gradient.to_dense() for gradient in grad_outputs)
    if d_carried is not None:
        d_weights = d_carried.sum(-2) if d_weights is None else d_carried.sum(-2) + d_weights
    needs = needs._replace(values=needs.values and d_context is not None)
    call = OpArguments.create(backend, operands, options, True)
    results = iter(torch.ops.luong_fused.attend_backward(probabilities, d_context, d_weights, needs, *call))
    gradients = Gradients(*(next(results) if need else None for need in needs))
    if d_carried is not None and gradients.history is not None and options.carry != "last":
        channel_offset = gradients.history.shape[-2] - 1
        return gradients._replace(
            history=gradients.history + torch.nn.functional.pad(d_carried[..., -1:, :], (0, 0, channel_offset, 0))
        )
    return gradients


def compute_gradients_by_reference(
    operands: Operands, options: AttentionOptions, grad_outputs: GradOutputs, needs: NeedsInputGrad
) -> Gradients:
    def compute_outputs(inputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        output = attend_by_reference(Operands._make(inputs), options)
        return output.context, output.weights, output.carried

    return Gradients(*differentiate(compute_outputs, operands, grad_outputs, needs))


@torch.library.custom_op("luong_fused::attend", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
def _attend(*arguments: object) -> tuple[Tensor, Tensor, Tensor]:
    """Return the context, the weights (empty unless needed) and the softmax before any Gaussian or dropout."""
    call = OpArguments.parse(arguments)
    operands, options = call.get_operands(), call.get_options()
    if options.lengths is not None and options.lengths.is_cpu:
        check_length_range(options.lengths.tolist(), call.keys.shape[1])  # tracing could not read them
    plan = backends.load(call.backend).plan(operands, options)
    context, weights, probabilities, _ = plan.attend(operands, options, call.need_weights, True)
    assert probabilities is not None
    probabilities = probabilities.clone() if weights is probabilities else probabilities
    return context, call.query.new_empty(0) if weights is None else weights, probabilities


@_attend.register_fake
def _infer_output_shapes(*arguments: object) -> tuple[Tensor, Tensor, Tensor]:
    call = OpArguments.parse(arguments)
    rows, source_length = call.query.shape[:-1], call.keys.shape[1]
    return (
        call.query.new_empty((*rows, (call.keys if call.values is None else call.values).shape[2])),
        call.query.new_empty((*rows, source_length) if call.need_weights else 0),
        call.query.new_empty((*rows, source_length), dtype=get_accumulator_dtype(call.query.dtype)),
    )


@torch.library.custom_op(
    "luong_fused::attend_backward",
    mutates_args=(),
    schema=f"(Tensor probabilities, Tensor? d_context, Tensor? d_weights, bool[] needs, {_ARGUMENTS}) -> Tensor[]",
)
def _attend_backward(
    probabilities: Tensor, d_context: Tensor | None, d_weights: Tensor | None, needs: list[bool], *arguments: object
) -> list[Tensor]:
    """Return the gradients that `needs` asks for, in the order of the operands."""
    call = OpArguments.parse(arguments)
    operands, options = call.get_operands(), call.get_options()
    plan = backends.load(call.backend).plan(operands, options)
    gradients = compute_gradients(
        plan, operands, options, probabilities.contiguous(), GradOutputs(d_context, d_weights), NeedsInputGrad(*needs)
    )
    return [gradient for gradient in gradients if gradient is not None]


@_attend_backward.register_fake
def _infer_gradient_shapes(
    _: Tensor, d_context: Tensor | None, d_weights: Tensor | None, needs: list[bool], *arguments: object
) -> list[Tensor]:
    operands = OpArguments.parse(arguments).get_operands()
    return [
        tensor.new_empty(tensor.shape)
        for tensor, need in zip(operands, needs, strict=True)
        if need and tensor is not None
    ]


class _OpContext(FunctionCtx):
    """A type for the attributes of the op's context."""

    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Tensor, ...]
    saved_names: list[str]
    call: OpArguments  # without its tensors


def _setup_context(ctx: _OpContext, inputs: tuple[object, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    call, (_, weights, probabilities) = OpArguments.parse(inputs), output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(probabilities, *([] if call.need_weights else [weights]))
    tensors = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    ctx.save_for_backward(probabilities, *tensors.values())
    ctx.saved_names, ctx.call = list(tensors), call._replace(**dict.fromkeys(tensors))  # type: ignore[arg-type]


def _backward(
    ctx: _OpContext, d_context: Tensor | None, d_weights: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    probabilities, *tensors = ctx.saved_tensors
    call = ctx.call._replace(**dict(zip(ctx.saved_names, tensors, strict=True)))  # type: ignore[arg-type]
    names = OpArguments._fields[: len(ctx.needs_input_grad)]  # arguments left at their defaults are dropped
    needs = NeedsInputGrad(
        *(name in names and ctx.needs_input_grad[names.index(name)] for name in NeedsInputGrad._fields)
    )
    grad_outputs, gradients = GradOutputs(d_context, d_weights if call.need_weights else None), Gradients()
    if runtime.needs_plain_gradients(*grad_outputs):
        gradients = compute_gradients_by_reference(call.get_operands(), call.get_options(), grad_outputs, needs)
    elif grad_outputs.context is not None or grad_outputs.weights is not None:
        gradients = compute_gradients_by_op(
            call.backend, call.get_operands(), call.get_options(), probabilities, grad_outputs, needs
        )
    return tuple(getattr(gradients, name, None) for name in names)


_attend.register_autograd(_backward, setup_context=_setup_context)


@flops.counts(torch.ops.luong_fused.attend)
def _count_forward_flops(*arguments: object) -> int:
    call = OpArguments.parse(arguments)
    return flops.count_attention_flops(call.get_operands(), math.prod(call.query.shape[:-1]))


@flops.counts(torch.ops.luong_fused.attend_backward)
def _count_backward_flops(
    _: Tensor, d_context: Tensor | None, d_weights: Tensor | None, needs: list[bool], *arguments: object
) -> int:
    call = OpArguments.parse(arguments)
    return flops.count_attention_flops(call.get_operands(), math.prod(call.query.shape[:-1]), NeedsInputGrad(*needs))
