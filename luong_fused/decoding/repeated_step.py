"""The short path for a search: a single step without gradients whose tensors have the metadata of the step before.

One guard then replaces the choice of a dispatch path, the lookup of the plan and the preparation of the inputs.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..backends.buffer_layout import Allocation, BufferLayout
from ..core import runtime
from ..core.call_guard import CallGuard, cache_results
from .execution import prepare_memory, run_single_step
from .inputs import DecoderInputs, Tensors
from .plan import get_plan
from .preparation import prepare_inputs

_NEED_PREPARATION = frozenset(("key_weight", "centers", "input_lengths"))


class _KnownStep(NamedTuple):
    guard: CallGuard
    layout: BufferLayout
    copies: dict[str, Allocation]  # of the tensors that must be cast, or that the backend cannot read in place


@cache_results
def _get_slot(*key: Hashable) -> list[_KnownStep]:
    """Return the list that holds the latest step for `key`, once there is one."""
    return []


def _plan_step(call: DecoderInputs, arguments: Sequence[Tensor | None]) -> _KnownStep:
    """Check `call`, and find what the general path would do to its tensors."""
    plan = get_plan(call)
    prepared = prepare_memory(prepare_inputs(call, plan, may_fold=False)[0], is_repeated=False)
    layout = plan.prepare_forward(prepared, is_training=False)
    copies = {
        name: Allocation(tuple(copy.shape), copy.stride(), copy.dtype)
        for name, tensor in call.tensors.items()
        if (copy := prepared.tensors[name]) is not tensor
    }
    return _KnownStep(CallGuard(arguments), layout, copies)


def run_repeated_step(call: DecoderInputs) -> Tensors | None:
    """Return the results of a call under `no_grad`, or None if it is no single step or needs the general path."""
    config, tensors, memory, options, modules = call
    if modules or options.mask is not None or any(config.dropouts) or config.backend == "reference":
        return None
    axis, inputs = config.time_axis, tensors["inputs"]
    if axis is not None and not (type(inputs) is Tensor and inputs.shape[axis : axis + 1] == (1,)):
        return None
    numbers = options.radius, options.sigma, options.scale, options.masks_history, options.carry
    slot = _get_slot(config, numbers, options.padding_cache is None, *tensors)
    arguments: tuple[Tensor | None, ...] = memory, options.lengths, options.present, options.key_cache
    arguments += tuple(tensors.values())
    known = slot[0] if slot else None
    if known is None or not known.guard.matches(arguments):
        if not (_NEED_PREPARATION.isdisjoint(tensors) and runtime.is_eager(*arguments)):
            return None
        slot[:] = [known := _plan_step(call, arguments)]
    if known.copies:
        allocate = runtime.select_allocator(inputs)
        call = call.add_tensors({name: allocate(*copy).copy_(tensors[name]) for name, copy in known.copies.items()})
    return run_single_step(call, known.layout)
