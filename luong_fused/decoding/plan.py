"""The work that depends only on a call's config and on its tensors' shapes, done once and cached.

A plan holds no tensor, so it cannot be stale, and threads and streams can share it. A call with new lengths gets a new
plan, but reuses the programs, which depend on no length.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.buffer_layout import BufferLayout
from ..backends.program import Buffer, Program
from ..core import runtime
from ..core.call_guard import cache_results
from ..core.options import AttentionOptions
from .backward import build_backward_program
from .config import DecoderConfig, DecoderSizes
from .forward import InputMode, build_forward_program
from .graph import build_graph, find_gradient_dependencies
from .inputs import DecoderInputs, check_inputs, infer_sizes

_SEQUENCES = "inputs", "grad_outputs", "grad_weights"
_get_metadata = attrgetter("shape", "dtype", "device", "requires_grad")


def compute_signature(tensors: Mapping[str, Tensor]) -> tuple[Hashable, ...]:
    values = tensors.values()
    return *tensors, *map(_get_metadata, values), *map(Tensor.stride, values)


def remove_option_tensors(options: AttentionOptions, padding_cache: object = None) -> AttentionOptions:
    return AttentionOptions(
        radius=options.radius,
        sigma=options.sigma,
        scale=options.scale,
        masks_history=options.masks_history,
        carry=options.carry,
        padding_cache=padding_cache,
    )


_build_forward_program = cache_results(build_forward_program)
_build_backward_program = cache_results(build_backward_program)


def _find_reached_inputs(
    config: DecoderConfig, sizes: DecoderSizes, names: frozenset[str], step_count: int
) -> frozenset[str]:
    used_results = {name.removeprefix("grad_") for name in names if name.startswith("grad_")}
    return frozenset(find_gradient_dependencies(build_graph(config, sizes, names), config, used_results, step_count))


_find_reached_inputs_cached = cache_results(_find_reached_inputs)


def is_matrix(name: str) -> bool:
    """Whether the input tensor `name` is the weight of a GEMM."""
    return name.startswith(
        ("input_weight", "recurrent_weight", "query_weight", "output_weight", "output_hidden_weight")
    )


def _is_readable(name: str, tensor: Tensor, program: Program) -> bool:
    """Whether the kernels can read `tensor` in place. `Backend.prepare` has seen to the keys and the values."""
    if name == "inputs" and Buffer("input") in program.loop_buffers:  # `unroll` has only a placeholder
        return True
    if name in _SEQUENCES and program.time_axes.get(name) is not None and not program.is_single_step:
        return tensor.stride(-1) == 1
    return is_matrix(name) or name in ("keys", "values", "key_cache") or tensor.is_contiguous()


def _find_weights_to_transpose(call: DecoderInputs, program: Program) -> list[str]:
    """A tensor core reads float32 only with K contiguous, and the backward pass's K is a weight's first axis."""
    if not program.is_backward or call.config.backend != "triton" or call.tensors["inputs"].dtype is not torch.float32:
        return []
    names = {program.slices[name].buffer if name in program.slices else name for name in program.loop_weights}
    return [name for name in sorted(names) if call.tensors[name].stride(0) != 1]


class _Pass(NamedTuple):
    layout: BufferLayout
    copied: list[str]  # the inputs that must be made contiguous
    transposed: list[str]  # the weights that are copied into column-major order


class DecoderPlan:
    """The checked sizes of a call, and the buffer layouts of its forward pass and of its backward passes."""

    def __init__(self, call: DecoderInputs, capacity: int | None = None) -> None:
        self.sizes, extents = check_inputs(call)
        self.extents = extents if capacity is None else extents._replace(capacity=capacity)
        self._passes: dict[Hashable, _Pass] = {}

    def prepare_pass(self, key: Hashable, call: DecoderInputs, build_program: Callable[[], Program]) -> BufferLayout:
        tensors, known = call.tensors, self._passes.get(key)
        if known is None:
            program = build_program()
            copied = [name for name, tensor in tensors.items() if not _is_readable(name, tensor, program)]
            transposed = _find_weights_to_transpose(call, program)
        for name in copied if known is None else known.copied:
            tensors[name] = tensors[name].clone(memory_format=torch.contiguous_format)
        for name in transposed if known is None else known.transposed:
            weight = tensors[name]
            tensors[name] = weight.new_empty_strided(weight.shape, (1, weight.shape[0])).copy_(weight)
        if known is None:
            layout = BufferLayout(program, self.extents, tensors, remove_option_tensors(call.options))
            known = self._passes[key] = _Pass(layout, copied, transposed)
        return known.layout

    def prepare_forward(
        self, call: DecoderInputs, is_training: bool, mode: InputMode = InputMode.SEQUENCE
    ) -> BufferLayout:
        """Return the layout of the forward pass, and replace the tensors of `call` that the kernels cannot read."""

        def build_program() -> Program:
            arguments = call.config, infer_sizes(call), frozenset(call.tensors)
            is_single_step = self.extents.step_count == 1 and mode is InputMode.SEQUENCE
            if is_single_step and not (is_training or "input_lengths" in call.tensors):
                return _build_forward_program(*arguments, InputMode.SINGLE_STEP, False)
            return _build_forward_program(*arguments, mode, is_training)

        return self.prepare_pass((is_training, mode), call, build_program)

    def prepare_backward(self, call: DecoderInputs, needs_grad: frozenset[str]) -> BufferLayout:
        """Likewise. A hook on the saved tensors may have changed their strides, so those are part of the key."""

        def build_program() -> Program:
            arguments = call.config, infer_sizes(call), frozenset(call.tensors)
            return _build_backward_program(*arguments, select_gradients(call, needs_grad, self.extents.step_count))

        return self.prepare_pass((needs_grad, *compute_signature(call.tensors)), call, build_program)


def select_gradients(call: DecoderInputs, needs_grad: Collection[str], step_count: int) -> frozenset[str]:
    """Return the names in `needs_grad` that the result gradients among `call.tensors` reach."""
    sizes = infer_sizes(call)
    # No dependency is longer than a path through every cell and the attention. A symbolic count is at least 2.
    longest = len(sizes.cells) + 2
    step_count = min(step_count, longest) if isinstance(step_count, int) else longest
    find = _find_reached_inputs_cached if runtime.is_eager() else _find_reached_inputs
    return find(call.config, sizes, frozenset(call.tensors), step_count).intersection(needs_grad)


@cache_results
def _get_plan_slot(*key: Hashable) -> list[DecoderPlan]:
    """Return the list that holds the plan for `key`, once there is one."""
    return []


def get_plan(call: DecoderInputs, capacity: int | None = None) -> DecoderPlan:
    """Return the plan of an eager call on plain tensors. The first call with its signature is checked."""
    options, lengths = call.options, call.options.lengths
    slot = _get_plan_slot(
        call.config,
        capacity,
        torch.is_grad_enabled(),
        runtime.get_autocast_dtype(call.memory),
        _get_metadata(call.memory),
        (options.radius, options.sigma, options.scale, options.masks_history, options.carry),
        (lengths is not None and lengths.dtype, options.present is None, options.mask is None),
        options.padding_cache is None,
        *compute_signature(call.tensors),
    )
    if not slot:
        slot.append(DecoderPlan(call, capacity))
    return slot[0]
