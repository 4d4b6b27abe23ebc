"""`run_decoder`, which every decoder calls, and its choice of a dispatch path. Every path gives the same answer."""

import enum

import torch

from ..backends.batched import apply_dropout_mask
from ..core import runtime
from ..core.fallback_log import log_fallback
from . import cells_first, node, ops, stepwise
from .inputs import DecoderInputs, DecoderOutput
from .plan import DecoderPlan, get_plan
from .preparation import arrange_steps, finalize_outputs, prepare_inputs
from .repeated_step import run_repeated_step


class DispatchPath(enum.Enum):
    MODULES = "calls its modules step by step"
    REFERENCE = "runs the reference step by step"
    REGISTERED_OP = "goes through the dispatcher"
    NODE = "runs as one node"


STEPWISE_PATHS = DispatchPath.MODULES, DispatchPath.REFERENCE


def select_dispatch_path(call: DecoderInputs, is_unrolled: bool = False) -> DispatchPath:
    """Return the fastest path that `call` can take, and log the reason if that is a slow one."""
    options, path = call.options, DispatchPath.REFERENCE
    if call.modules is not None:  # whoever supplied them has logged why
        return DispatchPath.MODULES
    if call.config.backend == "reference":
        reason = "the backend is 'reference'"
    elif runtime.is_eager(*call.tensors.values(), options.lengths, options.present, options.mask):
        return DispatchPath.NODE
    elif runtime.needs_plain_operations():
        reason = "torch.func, forward AD and ONNX export need plain operations"
    elif not is_unrolled and torch.compiler.is_compiling():
        return DispatchPath.REGISTERED_OP
    else:
        reason = "its operations are traced or intercepted, or one of its tensors is not a plain one"
        path = DispatchPath.REFERENCE if is_unrolled else DispatchPath.REGISTERED_OP
    log_fallback(f"a decoder {path.value}", reason)
    return path


def run_decoder(call: DecoderInputs) -> DecoderOutput:
    """Check `call` and run all its steps. An invalid call raises ValueError or TypeError before any random draw."""
    is_inferring = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if is_inferring and (results := run_repeated_step(call)) is not None:
        return finalize_outputs(call, results, None)
    path = select_dispatch_path(call)
    if path in STEPWISE_PATHS and call.config.time_axis is not None and runtime.can_leave_graph():
        return _run_outside_graph(call, path)
    return _run_path(call, path)


def _run_path(call: DecoderInputs, path: DispatchPath) -> DecoderOutput:
    plan = get_plan(call) if path is DispatchPath.NODE else DecoderPlan(call)
    is_stepwise = path in STEPWISE_PATHS or plan.extents.step_count == 0
    call, masks = prepare_inputs(call, plan, may_fold=path is DispatchPath.NODE and not is_stepwise)
    if masks.inputs is not None:
        mask = arrange_steps(masks.inputs, call.config.time_axis)
        call.tensors["inputs"] = apply_dropout_mask(call.tensors["inputs"], mask)
    if is_stepwise:
        results = stepwise.run_stepwise(call)
    elif cells_first.can_run_cells_first(call, plan):
        results = cells_first.run_cells_first(call, node.run_node if path is DispatchPath.NODE else ops.run_op)
    elif path is DispatchPath.NODE:
        results = node.run_node(call, plan)
    else:
        results = ops.run_op(call)
    return finalize_outputs(call, results, masks.outputs)


# A trace would hold every step.
_run_outside_graph = torch.compiler.disable(_run_path)
