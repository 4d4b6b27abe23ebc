"""The whole decoder as a registered op, so that a trace holds one node whatever T is."""

import math
from collections.abc import Collection, Sequence
from typing import Protocol, get_type_hints

import torch
from torch import Tensor

from ..autograd import flops
from ..autograd.fallback import differentiate
from ..backends.buffer_layout import BufferLayout
from ..backends.interface import NeedsInputGrad
from ..core import runtime
from ..core.arguments import check_length_range
from ..core.options import AttentionOptions
from .config import DecoderConfig
from .execution import prepare_memory, restore_options, run_backward, run_forward
from .forward import InputMode, build_forward_program
from .graph import ATTENTION_PARAMETERS, build_graph
from .inputs import DecoderInputs, Tensors, check_inputs, infer_sizes
from .plan import get_plan, is_matrix, select_gradients
from .stepwise import create_attention_operands, run_stepwise

# Exported programs hold the op's name and arguments. Count up whenever the schema or a tensor's name changes.
VERSION = 3

type Setting = bool | int | float | str | None
_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", int | None: "int?"}
_CONFIG_FIELDS = [name for name in DecoderConfig._fields if name != "dropouts"]  # the masks are drawn beforehand
_OPTION_FIELDS = ["radius", "sigma", "scale", "masks_history", "carry"]
_SETTINGS = ", ".join(
    f"{_SCHEMA_TYPES.get(get_type_hints(owner)[name], 'str')} {name}"
    for owner, names in ((DecoderConfig, _CONFIG_FIELDS), (AttentionOptions, _OPTION_FIELDS))
    for name in names
)


def _flatten_call(call: DecoderInputs) -> tuple[str, list[Tensor], list[Setting]]:
    """Return the names of the tensors, joined by spaces, the tensors, and the settings."""
    dtype, options = call.tensors["inputs"].dtype, call.options
    tensors = {name: tensor for name, tensor in call.tensors.items() if name != "key_cache"}
    for name, tensor in (("lengths", options.lengths), ("present", options.present)):
        tensors |= {} if tensor is None else {name: tensor}
    # The torch backend widens a bound 16-bit memory.
    tensors |= {name: tensors[name].to(dtype) for name in ("keys", "values") if name in tensors}
    settings = [getattr(call.config, name) for name in _CONFIG_FIELDS]
    return " ".join(tensors), list(tensors.values()), settings + [getattr(options, name) for name in _OPTION_FIELDS]


def _unflatten_call(names: str, flat_tensors: Sequence[Tensor], settings: Sequence[Setting]) -> DecoderInputs:
    tensors = dict(zip(names.split(), flat_tensors, strict=True))
    config = DecoderConfig(**dict(zip(_CONFIG_FIELDS, settings, strict=False)))  # type: ignore[arg-type]
    options = AttentionOptions(**dict(zip(_OPTION_FIELDS, settings[len(_CONFIG_FIELDS) :], strict=True)))  # type: ignore[arg-type]
    return restore_options(DecoderInputs(config, tensors, tensors.get("keys", tensors["inputs"]), options))


def _make_options_contiguous(call: DecoderInputs) -> DecoderInputs:
    """A compiler may choose any strides for an op's arguments."""
    return restore_options(
        call.add_tensors(
            {name: call.tensors[name].contiguous() for name in call.tensors.keys() & {"lengths", "present"}}
        )
    )


def get_result_names(call: DecoderInputs) -> list[str]:
    graph = build_graph(call.config, infer_sizes(call), call.tensors)
    state = [f"last_{value}" for value in graph.state if value != "output"]
    return ["outputs", *(["weights"] if "weights" in graph.values else []), *state]


@torch.library.custom_op(
    f"luong_fused::decode_v{VERSION}",
    mutates_args=(),
    schema=f"(str names, Tensor[] tensors, bool keep, {_SETTINGS}) -> Tensor[]",
)
def _decode(names: str, tensors: list[Tensor], keep: bool, *settings: Setting) -> list[Tensor]:
    """Return the results and then, with `keep`, the workspace for a backward pass."""
    call = _make_options_contiguous(_unflatten_call(names, tensors, settings))
    if (lengths := call.options.lengths) is not None and lengths.is_cpu:
        check_length_range(lengths.tolist(), call.memory.shape[1])  # a trace could not read them
    results = run_forward(prepare_memory(call), get_plan(call), keep)
    return [results[name] for name in get_result_names(call) + ["workspace"] * keep]


@_decode.register_fake
def _create_fake_results(names: str, tensors: list[Tensor], keep: bool, *settings: Setting) -> list[Tensor]:
    call = _unflatten_call(names, tensors, settings)
    sizes, extents = check_inputs(call)
    program = build_forward_program(call.config, sizes, call.tensors, InputMode.SEQUENCE, keep)
    results = BufferLayout(program, extents, call.tensors, call.options).allocate(call.tensors["inputs"])
    return [results[name] for name in get_result_names(call) + ["workspace"] * keep]


@torch.library.custom_op(
    f"luong_fused::decode_backward_v{VERSION}",
    mutates_args=(),
    schema=f"(str names, Tensor[] tensors, str needs_grad, SymInt? capacity, {_SETTINGS}) -> Tensor[]",
)
def _decode_backward(
    names: str, tensors: list[Tensor], needs_grad: str, capacity: int | None, *settings: Setting
) -> list[Tensor]:
    """Return the gradients of the tensors `needs_grad`. Without a workspace, the forward pass is run again."""
    call = _make_options_contiguous(_unflatten_call(names, tensors, settings))
    plan, prepared = get_plan(call, capacity), prepare_memory(call)
    if "workspace" not in call.tensors:
        prepared.tensors["workspace"] = run_forward(prepared, plan, True)["workspace"]
    gradients = run_backward(prepared, plan, frozenset(needs_grad.split()))
    return [
        gradients[name].to(call.tensors[name].dtype, copy=bool(gradients[name].storage_offset())).contiguous()
        for name in needs_grad.split()
    ]


@_decode_backward.register_fake
def _create_fake_gradients(names: str, tensors: list[Tensor], needs_grad: str, *_: Setting) -> list[Tensor]:
    named = dict(zip(names.split(), tensors, strict=True))
    return [named[name].new_empty(named[name].shape) for name in needs_grad.split()]


decode_op = getattr(torch.ops.luong_fused, f"decode_v{VERSION}")
backward_op = getattr(torch.ops.luong_fused, f"decode_backward_v{VERSION}")


def run_op(call: DecoderInputs) -> Tensors:
    """Run `call` after `prepare_inputs`."""
    names, tensors, settings = _flatten_call(call)
    results = decode_op(names, tensors, runtime.needs_gradient(tensors), *settings)
    return dict(zip(get_result_names(call), results, strict=False))


def compute_gradients(call: DecoderInputs, needs_grad: Collection[str], capacity: int | None = None) -> Tensors:
    """Run a backward pass that is traced, intercepted, batched or itself differentiated.

    `call.tensors` includes "grad_<result>" for each used result, and "workspace" if the forward pass kept it.
    """
    call, axis = restore_options(call), call.config.time_axis
    reached = select_gradients(call, needs_grad, 1 if axis is None else call.tensors["inputs"].shape[axis])
    names = [name for name in call.tensors if name in reached]
    grad_results = {name: tensor for name, tensor in call.tensors.items() if name.startswith("grad_")}
    if not names:
        return {}
    if runtime.needs_plain_gradients(*grad_results.values()):

        def compute_results(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
            results = run_stepwise(call.add_tensors(dict(zip(names, tensors, strict=True))))
            return [results[name.removeprefix("grad_")] for name in grad_results]

        inputs = [call.tensors[name] for name in names]
        gradients = differentiate(compute_results, inputs, list(grad_results.values()), [True] * len(names))
    else:
        dense = {name: gradient.to_dense() for name, gradient in grad_results.items()}
        all_names, tensors, settings = _flatten_call(call.add_tensors(dense))
        gradients = backward_op(all_names, tensors, " ".join(names), capacity, *settings)
    return {name: gradient for name, gradient in zip(names, gradients, strict=True) if gradient is not None}


class _Context(Protocol):
    names: str
    settings: Sequence[Setting]
    needs_input_grad: tuple[bool, list[bool], *tuple[bool, ...]]
    saved_tensors: tuple[Tensor, ...]

    def set_materialize_grads(self, value: bool) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def _save(ctx: _Context, inputs: tuple[str, list[Tensor], bool, *tuple[Setting, ...]], output: list[Tensor]) -> None:
    names, tensors, keep, *ctx.settings = inputs
    workspace = output[-1:] if keep else []
    ctx.names = f"{names} workspace" if keep else names
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*workspace)
    ctx.save_for_backward(*tensors, *workspace)


def _backward(ctx: _Context, grad_results: list[Tensor | None]) -> tuple[list[Tensor | None] | None, ...]:
    call, needs = _unflatten_call(ctx.names, ctx.saved_tensors, ctx.settings), ctx.needs_input_grad[1]
    pairs, names = zip(get_result_names(call), grad_results, strict=False), ctx.names.split()[: len(needs)]
    call = call.add_tensors({f"grad_{name}": gradient for name, gradient in pairs if gradient is not None})
    gradients = compute_gradients(call, [name for name, need in zip(names, needs, strict=True) if need])
    return None, [gradients.get(name) for name in names], None, *[None] * len(ctx.settings)


_decode.register_autograd(_backward, setup_context=_save)


def _count_flops(call: DecoderInputs, needs_grad: Collection[str] | None) -> int:
    """In the backward pass, every GEMM gives its rows a gradient, and its weight one if that is in `needs_grad`."""
    tensors, row_count, total = call.tensors, math.prod(call.tensors["inputs"].shape[:-1]), 0
    for name in filter(is_matrix, tensors):
        total += 2 * row_count * tensors[name].numel() * (1 + (name in (needs_grad or ())))
    if "keys" not in tensors:
        return total
    needs = None
    if needs_grad is not None:
        needs = NeedsInputGrad(query=True, history=True, **{name: name in needs_grad for name in ATTENTION_PARAMETERS})
    return total + flops.count_attention_flops(
        create_attention_operands(tensors, call.memory, None, None), row_count, needs
    )


@flops.counts(decode_op)
def _count_forward_flops(names: str, tensors: list[Tensor], keep: bool, *settings: Setting) -> int:
    return _count_flops(_unflatten_call(names, tensors, settings), None)


@flops.counts(backward_op)
def _count_backward_flops(names: str, tensors: list[Tensor], needs_grad: str, capacity: int, *settings: Setting) -> int:
    return _count_flops(_unflatten_call(names, tensors, settings), needs_grad.split())
