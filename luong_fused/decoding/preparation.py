"""The differentiable operations before and after a decoder's loop, which every dispatch path shares."""

import torch
from torch import Tensor

from ..attention.projections import project_rows
from ..backends.batched import apply_dropout_mask
from ..backends.live_rows import create_live_mask
from ..core import runtime
from ..core.arguments import cast
from ..core.options import AttentionOptions
from ..core.padding import ensure_finite_padding
from .config import DecoderConfig
from .dropout import NO_DROPOUT, DropoutMasks, arrange_by_step, draw_dropout_masks
from .inputs import DecoderInputs, DecoderOutput, Tensors
from .plan import DecoderPlan

# Up to either count of source positions, the output projection costs less on the values than on the contexts.
MAX_FOLDED_POSITIONS, MAX_FOLDED_POSITIONS_PER_STEP = 512, 4


def arrange_steps(steps: Tensor, time_axis: int | None) -> Tensor:
    """Convert a time-first tensor to the layout of the inputs."""
    return steps[0] if time_axis is None else steps.transpose(0, 1) if time_axis else steps


def zero_padded_steps(steps: Tensor, input_lengths: Tensor | None, time_axis: int | None) -> Tensor:
    if input_lengths is None or time_axis is None:
        return steps
    live = arrange_steps(create_live_mask(input_lengths, steps.shape[time_axis]), time_axis)
    return torch.where(live if steps.dim() == 2 else live.unsqueeze(2), steps, 0)


def cast_for_autocast(tensors: Tensors, options: AttentionOptions, dtype: torch.dtype) -> Tensors:
    """Accumulated state stays as wide as it is, and so does a memory that the backend has widened."""
    kept = ("cell", "history", "centers", *(() if options.padding_cache is None else ("keys", "values")))
    return {name: tensor if name.startswith(kept) else cast(tensor, dtype) for name, tensor in tensors.items()}


def _should_fold_output_projection(config: DecoderConfig, tensors: Tensors, plan: DecoderPlan) -> bool:
    """Wc (Σ w · value) = Σ w · (Wc value). On a GPU, one large GEMM before the loop saves two small ones per step."""
    _, step_count, _, source_length = plan.extents
    return (
        config.backend == "triton"
        and config.feedback == "output"
        and "output_weight" in tensors
        and "output_context_dropout" not in tensors
        and plan.sizes.output <= plan.sizes.context
        and source_length <= max(MAX_FOLDED_POSITIONS, MAX_FOLDED_POSITIONS_PER_STEP * step_count)
        and step_count > 1
        and torch.is_grad_enabled()
    )


def _project_memory(call: DecoderInputs, plan: DecoderPlan, may_fold: bool) -> DecoderInputs:
    config, tensors, context_weight = call.config, call.tensors, None
    if may_fold and _should_fold_output_projection(config, tensors, plan):
        context_weight, sizes = tensors.pop("output_weight"), (plan.sizes.context, plan.sizes.cells[-1].hidden_size)
        if config.projection_input == "context, hidden":
            context_weight, tensors["output_hidden_weight"] = context_weight.split_with_sizes(sizes, 1)
        elif config.projection_input == "hidden, context":
            tensors["output_hidden_weight"], context_weight = context_weight.split_with_sizes(sizes[::-1], 1)
        call = call._replace(config=config._replace(projection_input="context"))

    # A NaN in the padding stays in its own row of a projection. Only the weight's gradient would mix it in.
    memory = values = tensors["keys"]
    is_clean = False
    if "key_weight" in tensors:
        if is_clean := tensors["key_weight"].requires_grad and torch.is_grad_enabled():
            memory = ensure_finite_padding(memory, call.options)
        tensors["keys"] = project_rows(memory, tensors.pop("key_weight"), tensors.pop("key_bias", None))
        tensors["values"] = values = tensors.get("values", memory)
    if context_weight is not None:
        values = tensors.get("values", values)
        if context_weight.requires_grad and not (is_clean and values is memory):
            values = ensure_finite_padding(values, call.options)
        tensors["values"] = project_rows(values, context_weight)
    return call


def prepare_inputs(call: DecoderInputs, plan: DecoderPlan, may_fold: bool) -> tuple[DecoderInputs, DropoutMasks]:
    """Cast for autocast, draw the dropout masks, make the per-step tensors time-first and project the memory."""
    config, options, extents, masks = call.config, call.options, plan.extents, NO_DROPOUT
    autocast = None if call.modules is not None else runtime.get_autocast_dtype(call.memory)
    tensors = dict(call.tensors) if autocast is None else cast_for_autocast(call.tensors, options, autocast)
    if any(config.dropouts):
        masks = draw_dropout_masks(config, plan.sizes, extents, tensors["inputs"])
        tensors |= masks.in_loop
    if options.mask is not None:
        tensors["mask"], options = arrange_by_step(options.mask, extents), options._replace(mask=None)
    if "centers" in tensors:
        centers = zero_padded_steps(tensors["centers"], tensors.get("input_lengths"), 1)
        tensors["centers"] = centers.unsqueeze(0) if len(extents.rows) > 1 else centers.transpose(0, 1)
    call = DecoderInputs(config, tensors, call.memory, options, call.modules)
    return (_project_memory(call, plan, may_fold) if "keys" in tensors else call), masks


def finalize_outputs(call: DecoderInputs, results: Tensors, output_mask: Tensor | None) -> DecoderOutput:
    """Name the results of a loop, and apply the output dropout."""
    outputs, weights = results.pop("outputs"), results.pop("weights", None)
    state = {name.removeprefix("last_"): tensor for name, tensor in results.items()}
    if call.modules is not None and (autocast := runtime.get_autocast_dtype(call.memory)) is not None:
        outputs, state = cast(outputs, autocast), cast_for_autocast(state, call.options, autocast)
    if output_mask is not None:
        outputs = apply_dropout_mask(outputs, arrange_steps(output_mask, call.config.time_axis))
    if call.config.detaches_history and "history" in state:
        state["history"] = state["history"].detach()
    return DecoderOutput(outputs, weights, state)


def select_last_output(call: DecoderInputs, outputs: Tensor) -> Tensor:
    """Return a copy of each row's last output. A row without steps keeps the output of its first state, or zeros."""
    axis, lengths, first = call.config.time_axis, call.tensors.get("input_lengths"), call.tensors.get("output")
    if axis is None:
        return outputs.clone()
    if outputs.shape[axis] == 0:
        return outputs.new_zeros(outputs.shape[1 - axis], outputs.shape[2]) if first is None else first.clone()
    if lengths is None:
        return outputs.select(axis, -1).clone(memory_format=torch.contiguous_format)
    # For a length of 0, the index -1 selects a padded step, which is zero.
    rows = torch.arange(lengths.shape[0], device=lengths.device)
    last = outputs[rows, lengths - 1] if axis else outputs[lengths - 1, rows]
    return last if first is None else torch.where((lengths > 0).unsqueeze(1), last, first.to(last.dtype))
