"""Run the program of a decoder's forward or backward pass on a call's tensors."""

import torch
from torch import Tensor

from .. import backends
from ..autograd.gradients import compute_memory_gradients
from ..backends.batched import BatchedSteps
from ..backends.buffer_layout import BufferLayout, create_steps_view, create_view
from ..backends.interface import Executor, NeedsInputGrad, Operands
from ..backends.live_rows import LiveRows, can_skip_padded_steps
from ..backends.program import ATTENTION_WORKSPACE, FirstStateGradient, Gemm, MemoryGradients, Program, WeightGradient
from ..core import runtime
from .forward import InputMode
from .inputs import DecoderInputs, Tensors
from .plan import DecoderPlan

_OPTION_TENSORS = "lengths", "present", "key_cache"


def prepare_memory(call: DecoderInputs, is_repeated: bool = True) -> DecoderInputs:
    """Let the backend prepare the keys and values, and add the options' tensors to the others."""
    if "keys" not in call.tensors:
        return call
    tensors, backend = call.tensors, backends.load(call.config.backend)
    keys, values, options = backend.prepare(
        tensors["keys"], tensors.get("values"), tensors.get("v"), call.options, is_repeated
    )
    changed = {"keys": keys, "values": values, **{name: getattr(options, name) for name in _OPTION_TENSORS}}
    tensors = {name: tensor for name, tensor in (tensors | changed).items() if tensor is not None}
    return DecoderInputs(call.config, tensors, call.memory, options)


def restore_options(call: DecoderInputs) -> DecoderInputs:
    """Put the tensors that `prepare_memory` added back into the options."""
    lengths, present, key_cache = map(call.tensors.get, _OPTION_TENSORS)
    return call._replace(options=call.options._replace(lengths=lengths, present=present, key_cache=key_cache))


def _create_executor(call: DecoderInputs, layout: BufferLayout) -> Executor:
    """Add the program's storages and results to `call.tensors`, and return its executor."""
    call.tensors.update(layout.allocate(call.tensors["inputs"]))
    return backends.load(call.config.backend).create_executor(layout, call.tensors, call.options)


def _get_results(call: DecoderInputs, layout: BufferLayout) -> Tensors:
    return {name: call.tensors[name] for name in layout.allocations if name != "scratch"}


def run_forward(call: DecoderInputs, plan: DecoderPlan, is_training: bool) -> Tensors:
    """Return the results of a call whose memory is prepared and, if `is_training`, the tensor "workspace"."""
    call = call.add_tensors({})
    with runtime.without_autocast():
        layout = plan.prepare_forward(call, is_training)
        _run_program(call, layout)
    return _get_results(call, layout)


def run_single_step(call: DecoderInputs, layout: BufferLayout) -> Tensors:
    """As `run_forward`, for a single step whose tensors `layout` describes as they are."""
    tensors, options, program = call.tensors, call.options, layout.program
    results = layout.allocate(tensors["inputs"])
    tensors = tensors | results
    for name in _OPTION_TENSORS:
        if (tensor := getattr(options, name)) is not None:
            tensors[name] = tensor
    with runtime.without_autocast():
        _run_single_step(backends.load(call.config.backend).create_executor(layout, tensors, options), program)
    results.pop("scratch", None)
    return results


def _run_single_step(executor: Executor, program: Program) -> None:
    if program.prologue:
        executor.run_copies(program.prologue)
    executor.run_steps(range(1))
    if program.epilogue:
        executor.run_copies(program.epilogue)


def run_backward(call: DecoderInputs, plan: DecoderPlan, needs_grad: frozenset[str]) -> Tensors:
    """Return the gradients by input name. `call.tensors` includes the workspace and "grad_<result>" of used results."""
    call = restore_options(call)
    with runtime.without_autocast():
        call = prepare_memory(call)  # a hook on the saved tensors may have changed their strides
        layout = plan.prepare_backward(call, needs_grad)
        _run_program(restore_options(call), layout)
    return {name: call.tensors[f"grad_{name}"] for name in needs_grad if f"grad_{name}" in call.tensors}


class UnrolledSteps:
    """The forward pass, one step at a time. `call.tensors["input"]` is the first step's input."""

    def __init__(self, call: DecoderInputs, plan: DecoderPlan, is_training: bool, mode: InputMode) -> None:
        with torch.no_grad(), runtime.without_autocast():
            layout = plan.prepare_forward(call, is_training, mode)
            self.storages = layout.allocate(call.tensors["inputs"], ("workspace", "scratch"))
            call.tensors.update(self.storages)
            self._executor = backends.load(call.config.backend).create_executor(layout, call.tensors, call.options)
            self._executor.run_copies(layout.program.prologue)
            sources = [copy.source for copy in layout.program.epilogue if copy.out.name.startswith("outputs")]
            views = [layout.views[source.name] for source in sources if source is not None]
            self._outputs = [
                create_steps_view(call.tensors, view, 0, layout.count_entries(view, call.tensors)) for view in views
            ]

    def run_step(self, step: int, row: Tensor) -> Tensor:
        """Return the step's output, which may be a view of a buffer."""
        self._executor.run_step(step, row)
        first, *others = [entries[(step + 1) % len(entries)] for entries in self._outputs]
        return torch.cat([first, *others], -1) if others else first


def finish_unrolled(
    call: DecoderInputs, plan: DecoderPlan, storages: Tensors, is_training: bool, mode: InputMode = InputMode.UNROLLED
) -> Tensors:
    """As `run_forward`, for steps that `UnrolledSteps` has taken into `storages`."""
    call = call.add_tensors(storages | {"input": call.tensors["inputs"].select(call.config.time_axis or 0, 0)})
    layout = plan.prepare_forward(call, is_training, mode)
    _create_executor(call, layout).run_copies(layout.program.epilogue)
    return _get_results(call, layout) | {name: storages[name] for name in storages.keys() & {"workspace"}}


def _run_program(call: DecoderInputs, layout: BufferLayout) -> None:
    program, step_count, tensors = layout.program, layout.extents.step_count, call.tensors
    executor, lengths = _create_executor(call, layout), tensors.get("input_lengths")
    if program.is_single_step:
        _run_single_step(executor, program)
        return
    if lengths is not None and not (
        can_skip_padded_steps(call.config.backend, lengths) and lengths.lt(step_count).any()
    ):
        lengths = None
    if lengths is not None and program.is_backward:  # a row's last step reads the gradients of a skipped one
        for name in layout.allocations.keys() & {"scratch", "grad_centers"}:
            tensors[name].zero_()
    executor.run_copies(program.prologue)
    chunk_size, order = program.chunk_size or step_count, -1 if program.is_backward else 1
    for start in range(0, step_count, chunk_size):
        steps = range(start, min(step_count, start + chunk_size))
        live = None if lengths is None else LiveRows(lengths, steps)
        for gemm in program.before_loop:
            BatchedSteps(layout, tensors, steps, live).run_gemm(gemm)
        for run, row_count in [(steps, None)] if live is None else [*live.find_runs()][::order]:
            executor.run_steps(run[::order], row_count)

    batched = BatchedSteps(layout, tensors, steps, live)
    for instruction in program.after_loop:
        match instruction:
            case WeightGradient():
                batched.compute_weight_gradient(instruction)
            case Gemm():
                batched.run_gemm(instruction)
            case FirstStateGradient(gemm):
                BatchedSteps(layout, tensors, range(-1, 0)).run_gemm(gemm)
            case MemoryGradients():
                _compute_memory_gradients(instruction, executor, layout, call)
    executor.run_copies(program.epilogue)


def _compute_memory_gradients(
    instruction: MemoryGradients,
    executor: Executor,
    layout: BufferLayout,
    call: DecoderInputs,
) -> None:
    tensors = call.tensors
    workspaces, plan = tensors.pop(ATTENTION_WORKSPACE, None), executor.attention_plan
    if workspaces is None or plan is None:  # every step was skipped
        tensors |= {f"grad_{name}": tensors[name].new_zeros(tensors[name].shape) for name in instruction.names}
    elif instruction.names:
        fields = {}
        for name, buffer in instruction.operands.items():
            if buffer is not None and name != "center":  # of a query and a history, only the shape is read
                view = layout.views[buffer.name]
                is_input = buffer.name in tensors
                fields[name] = (
                    tensors[name] if is_input else create_view(tensors, view, view.format.shape, view.format.strides)
                )
        workspace = plan.unpack(workspaces.transpose(0, 1).flatten(1, 2))
        needs = NeedsInputGrad(**dict.fromkeys(instruction.names, True))
        gradients = compute_memory_gradients(plan, workspace, Operands(**fields), call.options, needs)
        tensors |= {f"grad_{name}": getattr(gradients, name) for name in instruction.names}
