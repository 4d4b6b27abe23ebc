"""Queries of the state of PyTorch and its modules, many of which need PyTorch's private API.

The private functions are looked up below. If a later PyTorch lacks one, nothing counts as eager, and calls take the
registered ops. A module's tables of hooks, parameters and children, and a tensor's version, have no such fallback.
"""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.module_tracker import ModuleTracker

type SavedTensorHooks = tuple[Callable[[Tensor], object], Callable[[object], Tensor]]  # pack and unpack

missing: list[str] = []


class _ForwardAD(Protocol):
    _current_level: int


def _get_private[Value](path: str, default: Value) -> Value:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        missing.append(path)
        return default


def _public_softmax_backward(d_softmax: Tensor, softmax: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return softmax * (d_softmax - (softmax * d_softmax).sum(axis, keepdim=True))


without_autocast: Callable[[], AbstractContextManager[object]] = _get_private(
    "_C._DisableAutocast", lambda: torch.autocast(_get_accelerator_type(), enabled=False)
)
softmax_backward = _get_private("_softmax_backward_data", _public_softmax_backward)
assert_on_device: Callable[[Tensor, str], None] = _get_private("_assert_async", lambda condition, message: None)
get_backward_pass_id = _get_private("_C._current_graph_task_id", lambda: -1)  # -1 outside any backward pass
call_after_backward: Callable[[Callable[[], object]], None] = _get_private(
    "autograd.Variable._execution_engine.queue_callback", lambda callback: None
)
_any_autocast = _get_private("_C._is_any_autocast_enabled", lambda: True)
_in_functorch = _get_private("_C._are_functorch_transforms_active", lambda: False)
_forward_gradients_enabled = _get_private("_C._is_fwd_grad_enabled", lambda: True)
_dispatch_modes = _get_private("_C._len_torch_dispatch_stack", lambda: 0)
_is_batched = _get_private("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
get_saved_tensor_hooks: Callable[[bool], SavedTensorHooks | None] = _get_private(
    "_C._autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: None
)
_pop_saved_tensor_hooks = _get_private("_C._autograd._pop_saved_tensors_default_hooks", lambda: None)
_push_saved_tensor_hooks = _get_private("_C._autograd._push_saved_tensors_default_hooks", lambda pack, unpack: None)
_is_zero_tensor = _get_private("Tensor._is_zerotensor", lambda tensor: False)
GLOBAL_HOOKS = [
    _get_private(f"nn.modules.module._global_{kind}_hooks", {0: None})
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
# The attributes of a module that hold its parameters, its children and the hooks of its calls.
MODULE_TABLES = (
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)
# So that an exported program which returns a named tuple can be saved.
name_for_export: Callable[..., None] = _get_private(
    "utils._pytree._register_namedtuple", lambda kind, serialized_type_name: None
)
_current_trace = _get_private("_guards.CompileContext.current_trace_id", object)
# Where PyTorch still has its old tracer, a trace of a kernel would hold only the allocation of its results.
_in_jit_trace: Callable[[], bool] = getattr(torch._C, "_is_tracing", bool)
_forward_ad = cast(_ForwardAD, torch.autograd.forward_ad)
if _get_private("autograd.forward_ad._current_level", None) is None:
    _forward_ad = types.SimpleNamespace(_current_level=-1)
# Shortcuts of torch.compile's runtime. Without them every call runs all checks, and allocates and views as usual.
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
# `as_strided` without the dispatcher and without autograd. The offset is added to the tensor's own.
reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = getattr(
    _guards,
    "_reinterpret_tensor",
    lambda tensor, shape, strides, offset: tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset),
)
_CELL_PARAMETERS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
PLAIN_TENSOR_TYPES, _DENSE = (Tensor, nn.Parameter), torch.strided


def _get_accelerator_type() -> str:
    return (torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")).type


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether operations simply run, with nothing to trace, transform or intercept them, and `tensors` are readable."""
    return get_execution_mode() == "eager" and are_readable(*tensors)


def are_readable(*tensors: Tensor | None) -> bool:
    """Whether the values of each tensor lie at its address: it is no subclass, lazy zero, lazy negation or sparse."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in PLAIN_TENSOR_TYPES
            or _is_zero_tensor(tensor)
            or tensor.is_neg()
            or tensor.layout is not _DENSE
        ):
            return False
    return True


def needs_plain_operations() -> bool:
    """Whether the caller understands only PyTorch's own operations: torch.func, forward AD, ONNX, jit.trace."""
    return _in_functorch() or _forward_ad._current_level >= 0 or is_jit_tracing() or torch.onnx.is_in_onnx_export()


def is_inside_function() -> bool:
    """Whether an autograd Function's forward is running, such as a reentrant checkpoint's."""
    return not (_forward_gradients_enabled() or torch.is_inference_mode_enabled())


def get_grad_mode() -> int | None:
    """Return 2 with gradients, 1 under `no_grad`, 0 in a Function or `inference_mode`, and None under forward AD.

    With a tensor guard, this covers all thread state that a dispatch path depends on, except autocast's dtype.
    """
    if _forward_ad._current_level >= 0:
        return None
    return 2 if torch.is_grad_enabled() else 1 if _forward_gradients_enabled() else 0


@functools.cache
def get_stream_query(device: torch.device) -> Callable[[], object] | None:
    """Return a function that identifies the current stream of `device`, or None if it has only one."""
    if device.type == "cuda" and hasattr(torch._C, "_cuda_getCurrentRawStream"):
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    return functools.partial(torch.accelerator.current_stream, device) if device.type in ("cuda", "xpu") else None


def create_tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a function that tells whether its arguments have the metadata of `tensors`, which it does not hold.

    It compares type, dtype, device, shape, strides, `requires_grad`, and the tensor's and the thread's dispatch keys.
    Those cover layouts, lazy zeros and negations, autocast, inference mode, dispatch modes, `torch.func` and tracing.
    """
    if (guard_type := getattr(_guards, "TensorGuards", None)) is None:
        return lambda *_: False
    return guard_type(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def get_allocator(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Return `empty_strided(shape, strides, dtype)` without the dispatcher. `device` must be current for it."""
    allocator = getattr(_guards, f"_empty_strided_{device.type}", None)
    return allocator or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))


def select_allocator(like: Tensor) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """Return `empty_strided(shape, strides, dtype)` on the device of `like`, which may be fake or not current."""
    is_current = like.is_cpu or (like.is_cuda and like.get_device() == torch.cuda.current_device())
    # In deterministic mode the dispatcher fills new tensors.
    if is_current and type(like) in PLAIN_TENSOR_TYPES and not torch.are_deterministic_algorithms_enabled():
        return get_allocator(like.device)
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def is_inferring() -> bool:
    """Whether operations run now, and no gradient of them will be taken, even by running them again."""
    return not (torch.is_grad_enabled() or is_compiling() or is_inside_function())


def is_jit_tracing() -> bool:
    return not is_compiling() and _in_jit_trace()


def needs_plain_gradients(*gradients: Tensor | None) -> bool:
    """The same for a backward pass: it will be differentiated, or is under vmap, as in `jacobian(vectorize=True)`."""
    if torch.is_grad_enabled():
        return True
    if not is_compiling():
        for gradient in gradients:
            if gradient is not None and (_is_batched(gradient) or _in_functorch()):
                return True
    return False


def is_ordinary_backward(gradients: Iterable[Tensor | None]) -> bool:
    """Whether a backward pass may hand `gradients` to a kernel, and need not be differentiable itself."""
    if torch.is_grad_enabled() or get_execution_mode() != "eager":
        return False
    for gradient in gradients:  # noqa: SIM110 (a generator would double the cost)
        if gradient is not None and (_is_batched(gradient) or not are_readable(gradient)):
            return False
    return True


@torch.compiler.assume_constant_result
def _get_trace_name() -> str:
    return f"graph {_current_trace()}"


def get_execution_mode() -> str:
    """Return how operations run: "eager", "intercepted", or the name of the graph that torch.compile is tracing."""
    if is_compiling():
        return _get_trace_name() if is_dynamo_compiling() else "intercepted"
    intercepted = _dispatch_modes() or _in_functorch() or _forward_ad._current_level >= 0 or _in_jit_trace() or missing
    return "intercepted" if intercepted else "eager"


@torch.compiler.assume_constant_result
def _accepts_graph_break() -> bool:
    """Whether torch.compile, which is tracing, would accept a part that runs eagerly."""
    try:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        return not (tracer.one_graph or tracer.export or tracer.error_on_graph_break)
    except AttributeError:
        return False


def can_leave_graph() -> bool:
    """Whether torch.compile is tracing, and a part may run outside its graph."""
    return is_dynamo_compiling() and _accepts_graph_break()


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and True in [tensor.requires_grad for tensor in tensors]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_saved_tensor_hooks() -> bool:
    """Whether saved tensors are being intercepted, as non-reentrant checkpointing does."""
    return get_saved_tensor_hooks(True) is not None


def may_be_checkpointed() -> bool:
    """Whether the forward pass of a non-reentrant or a reentrant checkpoint may be running."""
    return get_saved_tensor_hooks(True) is not None or not (
        _forward_gradients_enabled() or torch.is_inference_mode_enabled()
    )


def get_pack_hooks() -> list[Callable[[Tensor], object]]:
    """Return the active pack hooks, innermost first. PyTorch exposes only the top of their stack."""
    stack = []
    try:
        while not missing and (hooks := get_saved_tensor_hooks(True)) is not None:
            _pop_saved_tensor_hooks()
            stack.append(hooks)
    finally:
        for hooks in reversed(stack):
            _push_saved_tensor_hooks(*hooks)
    return [pack for pack, _ in stack]


def _has_modifying_global_hook() -> bool:
    """Whether any global hook may change a call. Those of the tracker in `FlopCounterMode` only observe."""
    return any(
        type(getattr(hook, "__self__", None)) is not ModuleTracker for table in GLOBAL_HOOKS for hook in table.values()
    )


def is_unmodified_module(module: object, base_class: type[nn.Module]) -> bool:
    """Whether calling `module` would run `base_class.forward` on its present parameters, and nothing else."""
    module_type = type(module)
    if module_type is not base_class and not (
        getattr(module_type, "forward", None) is base_class.forward and module_type.__call__ is base_class.__call__
    ):
        return False
    attributes, (forward, forward_pre, backward, backward_pre) = module.__dict__, GLOBAL_HOOKS
    return not (
        attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or "forward" in attributes
        or "parametrizations" in attributes["_modules"]
        or ((forward or forward_pre or backward or backward_pre) and _has_modifying_global_hook())
    )


def get_module_fallback_reason(module: object, base_class: type[nn.Module]) -> str | None:
    """Return why `is_unmodified_module` is false, as a predicate for the module's name, or None if it is true."""
    if is_unmodified_module(module, base_class):
        return None
    if not isinstance(module, base_class):
        return f"is not a plain {base_class.__name__}"
    if (
        type(module).forward is not base_class.forward
        or type(module).__call__ is not base_class.__call__
        or "forward" in module.__dict__
    ):
        return "has its own forward"
    return "has a parametrisation" if "parametrizations" in module._modules else "has hooks"


def remove_hooks(module: nn.Module, *hooks: Callable[..., object]) -> None:
    """Remove forward hooks and pre-hooks whose handles were not kept."""
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if hook in hooks]:
            del table[key]
            module._forward_hooks_always_called.pop(key, None)


def get_submodule(module: nn.Module, path: str) -> nn.Module:
    """Return the submodule at `path`, or None for an optional one. `getattr` is much slower, most of all on a miss."""
    if path in (children := module._modules):
        return children[path]  # type: ignore[return-value]
    child = module
    for name in path.split("."):
        if not isinstance(child, nn.Module):
            return None  # type: ignore[return-value]
        children = child._modules
        child = children[name] if name in children else child.__dict__.get(name)  # type: ignore[assignment]
    return child


@torch.compiler.assume_constant_result  # so it acts while torch.compile traces
def _set_allow_rnn(allowed: bool) -> bool:
    was_allowed, torch._dynamo.config.allow_rnn = torch._dynamo.config.allow_rnn, allowed
    return was_allowed


def get_recurrent_child(module: nn.Module, name: str) -> nn.Module:
    """Return a child that may be an `nn.LSTM` or `nn.GRU`, which torch.compile rejects unless `allow_rnn` is set."""
    if not is_dynamo_compiling():
        return module._modules[name]  # type: ignore[return-value]
    was_allowed = _set_allow_rnn(True)
    child = getattr(module, name)
    isinstance(child, nn.Module)  # the trace looks at it now
    _set_allow_rnn(was_allowed)
    return child


def get_children(module: nn.Module) -> dict[str, nn.Module]:
    return module._modules  # type: ignore[return-value]


def get_parameters(module: nn.Module, names: Sequence[str]) -> list[Tensor | None]:
    """Return these attributes. `nn.Module.__getattr__` would take ten times as long for each parameter."""
    parameters = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def get_cell_parameters(cell: nn.Module) -> list[Tensor]:
    """Return an unmodified cell's input weight and recurrent weight, and then their biases, which may be None."""
    return get_parameters(cell, _CELL_PARAMETERS)  # type: ignore[return-value]


def get_weight_and_bias(module: nn.Module) -> tuple[Tensor, Tensor | None]:
    """Return the parameters of an unmodified linear layer or convolution."""
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]  # type: ignore[return-value]
    return module.weight, module.bias  # type: ignore[return-value]


def get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast computes in on `tensor`'s device, or None if it is off there."""
    # The first check is far cheaper, but it leaves out MPS.
    if not (_any_autocast() or tensor.is_mps) or tensor.is_meta:
        return None
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def get_direct_apply(function: type[torch.autograd.Function]) -> Callable[..., tuple[Tensor, ...]]:
    """Return `function.apply` without its Python wrapper, which only serves torch.func. Call it when `is_eager`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
