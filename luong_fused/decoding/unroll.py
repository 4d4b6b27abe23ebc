"""Run a decoder whose every input follows from its last output.

The steps are taken into buffers without a graph. One node then takes the stacked inputs, returns the results and has
the ordinary backward pass. The number of steps is not known in advance, so this is done in segments of growing length.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..backends.batched import apply_dropout_mask
from ..core import arguments, runtime
from ..core.cache_validation import get_version
from .execution import UnrolledSteps, finish_unrolled, prepare_memory
from .forward import InputMode
from .inputs import DecoderInputs, DecoderOutput, Tensors
from .node import run_prepared_node
from .plan import DecoderPlan, get_plan
from .preparation import finalize_outputs, prepare_inputs, select_last_output
from .run import DispatchPath, select_dispatch_path
from .stepwise import StepCallback, run_stepwise

# In steps. Each later segment is as long as all those before it, so at most half of a buffer is unused.
FIRST_SEGMENT_LENGTH = 64

type NextInput = Callable[[int, Tensor], Tensor | None]
type SegmentOptions = Callable[[DecoderInputs, range], DecoderInputs]  # adds what depends on the steps' indices


@contextlib.contextmanager
def _forbid_changes(tensors: list[Tensor]) -> Iterator[None]:
    """Raise if the block changes any of `tensors`. A fused optimizer changes no version, so its steps are watched."""
    versions, updated = list(map(get_version, tensors)), list[Tensor]()

    def record_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        updated.extend(each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)

    with register_optimizer_step_post_hook(record_step):
        yield
    storages = {tensor.untyped_storage().data_ptr() for tensor in updated if runtime.are_readable(tensor)}
    is_updated = storages and any(tensor.untyped_storage().data_ptr() in storages for tensor in tensors)
    if is_updated or versions != list(map(get_version, tensors)):
        raise RuntimeError("next_input changed a parameter of the decoder or its memory, which the backward pass needs")


def _run_node(call: DecoderInputs, plan: DecoderPlan, rows: list[Tensor], on_step: StepCallback) -> Tensors:
    call = prepare_memory(call)
    steps = UnrolledSteps(call.add_tensors({"input": rows[0]}), plan, torch.is_grad_enabled(), InputMode.UNROLLED)
    for step, row in enumerate(rows):  # `on_step` appends to it
        on_step(step, steps.run_step(step, row))
    assert call.config.time_axis is not None
    call = call.add_tensors({"inputs": torch.stack(rows, call.config.time_axis)})
    if "centers" in call.tensors:  # its gradient has one entry per step taken
        call.tensors["centers"] = call.tensors["centers"][: len(rows)]
    return run_prepared_node(call, get_plan(call, plan.extents.capacity), steps.storages)


def _run_streamed(call: DecoderInputs, plan: DecoderPlan, rows: list[Tensor], on_step: StepCallback) -> Tensors:
    """As `_run_node`, without gradients. It frees each step's input, and returns only the last step's output."""
    call, axis = prepare_memory(call), call.config.time_axis or 0
    steps = UnrolledSteps(call.add_tensors({"input": rows[0]}), plan, False, InputMode.STREAMED)
    for step, row in enumerate(rows):
        on_step(step, steps.run_step(step, row))
        rows[step] = rows[0]
    call = call.add_tensors({"inputs": call.tensors["inputs"].narrow(axis, 0, len(rows))})
    results = finish_unrolled(call, get_plan(call, plan.extents.capacity), steps.storages, False, InputMode.STREAMED)
    return results | {"outputs": results["outputs"].unsqueeze(axis)}


class _Unrolling:
    def __init__(self, first_input: Tensor, next_input: NextInput, step_count: int, need_outputs: bool) -> None:
        self._is_streamed = not (need_outputs or torch.is_grad_enabled())
        self._next_input, self._step_count, self._like = next_input, step_count, first_input
        self.row: Tensor | None = first_input  # the next step's input

    def _request_input(self, step: int, output: Tensor) -> Tensor | None:
        try:
            row = self._next_input(step, output)
        except Exception as error:
            error.add_note(f"raised by next_input at step {step}")
            raise
        like = self._like
        if row is not None and not (
            isinstance(row, Tensor) and (row.shape, row.dtype, row.device) == (like.shape, like.dtype, like.device)
        ):
            arguments.check_operand(f"the result of next_input at step {step}", row, like, like.shape)
        return row

    def run_segment(self, call: DecoderInputs, steps: range) -> DecoderOutput:
        """`call` has inputs of the right shape, whose values are not read."""
        path, inputs = select_dispatch_path(call, is_unrolled=True), list(call.tensors.values())
        is_node, autocast = path is DispatchPath.NODE, runtime.get_autocast_dtype(self._like)
        plan = get_plan(call) if is_node else DecoderPlan(call)
        call, masks = prepare_inputs(call, plan, may_fold=is_node)
        rows: list[Tensor] = []
        dtype = call.tensors["inputs"].dtype

        def append_row(row: Tensor) -> None:
            row = row if masks.inputs is None else apply_dropout_mask(row, masks.inputs[len(rows)])
            # A copy, since the caller may reuse its tensor.
            row = row.to(dtype, memory_format=torch.contiguous_format, copy=True).contiguous()
            if is_node and not runtime.are_readable(row):
                kind = type(row).__name__
                raise TypeError(f"the input of step {steps[len(rows)]} must be a plain tensor, got {kind}")
            rows.append(row)

        def on_step(index: int, output: Tensor) -> None:
            self.row = None
            if steps[index] + 1 < self._step_count:
                output = arguments.cast(output.detach(), autocast)
                output = output.clone() if masks.outputs is None else apply_dropout_mask(output, masks.outputs[index])
                self.row = self._request_input(steps[index], output)
            if self.row is not None and index + 1 < len(steps):
                append_row(self.row)

        assert self.row is not None
        append_row(self.row)
        if not is_node:
            results = run_stepwise(call, rows, on_step)
        elif self._is_streamed and masks.outputs is None:
            results = _run_streamed(call, plan, rows, on_step)
        else:
            with _forbid_changes(inputs) if torch.is_grad_enabled() else contextlib.nullcontext():
                results = _run_node(call, plan, rows, on_step)
        return finalize_outputs(call, results, None if masks.outputs is None else masks.outputs[: len(rows)])


def _unroll(
    call: DecoderInputs,
    first_input: Tensor,
    next_input: NextInput,
    step_count: int,
    add_options: SegmentOptions | None,
    need_outputs: bool,
) -> DecoderOutput:
    axis, start = call.config.time_axis, 0
    segments: list[DecoderOutput] = []
    assert axis is not None
    unrolling, placeholder = _Unrolling(first_input, next_input, step_count, need_outputs), first_input.new_empty(())
    while unrolling.row is not None:
        steps = range(start, min(step_count, start + max(start, FIRST_SEGMENT_LENGTH)))
        if segments:
            call = call.add_tensors(segments[-1].state)
            if call.config.feedback == "output":
                call = call.add_tensors({"output": select_last_output(call, segments[-1].outputs)})
        segment_call = call if add_options is None else add_options(call, steps)
        shape = [*first_input.shape]
        shape.insert(axis, len(steps))
        segments.append(unrolling.run_segment(segment_call.add_tensors({"inputs": placeholder.expand(shape)}), steps))
        start = steps.stop
    if len(segments) == 1:
        return segments[0]
    weights = [segment.weights for segment in segments if segment.weights is not None]
    outputs = torch.cat([segment.outputs for segment in segments], axis)
    return DecoderOutput(outputs, torch.cat(weights, 1) if weights else None, segments[-1].state)


_unroll_outside_graph = torch.compiler.disable(_unroll)


def unroll_decoder(
    call: DecoderInputs,
    first_input: Tensor,
    next_input: NextInput,
    step_count: int,
    add_options: SegmentOptions | None = None,
    need_outputs: bool = True,
) -> DecoderOutput:
    """Take at least one step and at most `step_count`, from `first_input`, [B, E]. `call` has no inputs.

    Without `need_outputs`, the result's `outputs` may omit any step but the last, which saves their memory.
    """
    unroll = _unroll_outside_graph if runtime.can_leave_graph() else _unroll
    return unroll(call, first_input, next_input, step_count, add_options, need_outputs)
