"""One unbound call. A call with new metadata runs every check; a repeat matches a guard and runs its plan."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import autograd, backends
from ..backends.interface import AttentionOutput, Operands
from ..core import arguments, call_guard, runtime
from ..core.arguments import CallOptions, cast
from ..core.call_guard import CallGuard
from ..core.options import AttentionOptions, Location, Results
from ..core.runtime import PLAIN_TENSOR_TYPES
from .projections import Projections, ScoreParameters

_MAX_VARIANTS = 4  # of the calls with the same shapes, such as those of training and of validation


class LayerSizes(NamedTuple):
    query_size: int
    memory_size: int

    def check_memory(self, memory: Tensor) -> None:
        if memory.shape[2] != self.memory_size:
            raise ValueError(f"memory must have width memory_size, {self.memory_size}, got shape {list(memory.shape)}")


class _CheckedCall(NamedTuple):
    guard: CallGuard
    call: autograd.CallPlan
    derived_metadata: tuple[object, ...]  # of the operands, where the arguments' metadata does not determine it


@call_guard.cache_results
def _get_checked_calls(*key: object) -> list[_CheckedCall]:
    """Return the list of the calls under `key` that have passed the checks, newest first."""
    return []


def attend_once(
    query: Tensor,
    memory: Tensor,
    score: ScoreParameters,
    call_options: CallOptions,
    history: Tensor | None = None,
    keys: Tensor | None = None,
    layer_sizes: LayerSizes | None = None,
) -> Results:
    """Check the batch-first arguments of a function or a layer, and attend. `keys` replaces the projected memory."""
    values, lengths, mask, key_padding_mask, _, need_weights, window, dropout_p = call_options
    location = score.location if score.location is not None and isinstance(score.location, Location) else ()
    guarded = (
        query, memory, keys, history, score.weight, score.v, score.bias, score.location, *location, values, lengths,
        mask, key_padding_mask, None if window is None else getattr(window, "center", window),
    )  # fmt: skip
    backend = checked_calls = checked = None
    if not is_dynamo_compiling() and type(query) in PLAIN_TENSOR_TYPES and type(memory) in PLAIN_TENSOR_TYPES:
        backend = backends.backend_name(memory)
        checked_calls = _get_checked_calls(score.name, query.shape, memory.shape, backend, need_weights, layer_sizes)
        for candidate in checked_calls:
            if candidate.guard.matches(guarded):
                checked = candidate
                break
    if checked is None:
        _check_arguments(query, memory, score, call_options, history, keys, layer_sizes)

    copy = torch.is_grad_enabled() if checked is None else checked.call.needs_grad
    options, center = arguments.convert_call_options(memory, call_options, copy, checked is not None), None
    if dropout_p != 0 or not (window is options.mask is None):
        options, center = arguments.add_query_options(options, query, memory, None, window, dropout_p)
    projections = score.create_projections(memory, query if keys is None else None)
    if keys is not None:
        memory, values = keys, memory if values is None else values
        projections = projections._replace(key_weight=None, key_bias=None)
    operands = _project(query, memory, values, projections, options, center, history)

    if checked_calls is not None:
        # The strides of projected keys depend on whether the padding had to be zeroed.
        metadata = operands.values is None, projections.key_weight is None or operands.keys.stride()
        if checked is None or checked.derived_metadata != metadata or not checked.call.applies_to(options):
            assert backend is not None
            checked, tensors = None, [argument for argument in guarded if isinstance(argument, Tensor)]
            if autograd.is_direct(backend, operands, options) and runtime.are_readable(*tensors):
                call = autograd.CallPlan(backend, operands, options, need_weights, is_reused=True)
                checked = _CheckedCall(CallGuard(guarded), call, metadata)
                checked_calls[:] = checked, *checked_calls[: _MAX_VARIANTS - 1]
    if checked is None:
        output = autograd.attend(backend or backends.backend_name(memory), operands, options, need_weights)
    else:
        output = checked.call.run(operands, options)
    return output.context, output.weights


def _check_arguments(
    query: Tensor,
    memory: Tensor,
    score: ScoreParameters,
    call_options: CallOptions,
    history: Tensor | None,
    keys: Tensor | None,
    layer_sizes: LayerSizes | None,
) -> None:
    """Run the checks that depend only on metadata."""
    if layer_sizes is not None:
        arguments.check_memory("memory", memory)
        arguments.check_query(query, memory, layer_sizes.query_size)
        layer_sizes.check_memory(memory)
    score.check(query, memory)
    if keys is not None:
        width = memory.shape[2] if score.weight is None else score.weight.shape[0]
        arguments.check_operand("keys", keys, memory, (*memory.shape[:2], width))
    arguments.check_call_options(memory, call_options)
    if history is not None or score.location is not None:
        arguments.check_history(history, score.location, query, memory)


def _project(
    query: Tensor,
    memory: Tensor,
    values: Tensor | None,
    projections: Projections,
    options: AttentionOptions,
    center: Tensor | None,
    history: Tensor | None,
) -> Operands:
    """Cast for autocast and apply `projections`."""
    autocast = runtime.get_autocast_dtype(memory)
    projections, keys, values = projections.apply(memory, values, options, autocast)
    query = projections.query(query if autocast is None else cast(query, autocast))
    return Operands(query, keys, values, projections.v, center, history, *projections.location or ())


def attend_with_options(
    query: Tensor,
    memory: Tensor,
    projections: Projections,
    call_options: CallOptions,
    options: AttentionOptions,
    center: Tensor | None,
    history: Tensor | None,
) -> AttentionOutput:
    """Attend with any projections. The caller has checked all arguments."""
    operands = _project(query, memory, call_options.values, projections, options, center, history)
    return autograd.attend(backends.backend_name(memory), operands, options, call_options.need_weights)
