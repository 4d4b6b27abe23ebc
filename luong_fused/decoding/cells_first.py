"""When nothing is fed back, the cells can run alone, and all their queries are then one call of the attention."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import autograd
from ..backends.batched import apply_dropout_mask
from .config import DecoderConfig
from .graph import Linear, build_graph
from .inputs import CELL_PARAMETERS, DecoderInputs, Tensors, infer_sizes
from .plan import DecoderPlan
from .preparation import zero_padded_steps
from .stepwise import apply_linear, create_attention_operands, slice_weights

_CELL_PREFIXES = *CELL_PARAMETERS, "input", "hidden", "cell", "recurrent_dropout"


def can_run_cells_first(call: DecoderInputs, plan: DecoderPlan) -> bool:
    config = call.config
    return (
        config.feedback == "nothing"
        and "keys" in call.tensors
        and not (config.attends_first or plan.sizes.history_channels)
        and config.query_cell == -1
        and plan.extents.step_count != 1
    )


def run_cells_first(call: DecoderInputs, run_cells: Callable[[DecoderInputs], Tensors]) -> Tensors:
    config, tensors, axis = call.config, call.tensors, call.config.time_axis
    cell_tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(_CELL_PREFIXES)}
    cell_config = DecoderConfig(time_axis=axis, backend=config.backend)
    results = run_cells(DecoderInputs(cell_config, cell_tensors, tensors["inputs"]))

    # From here on, batch-first.
    def get_steps(name: str | None) -> Tensor | None:
        return tensors[name].transpose(0, 1) if name in tensors else None

    hiddens = results["outputs"] if axis else results["outputs"].transpose(0, 1)
    queries = apply_dropout_mask(hiddens, get_steps("query_dropout"))
    if "query_weight" in tensors:
        queries = linear(queries, tensors["query_weight"], tensors.get("query_bias"))
    centers, mask, dropout = get_steps("centers"), get_steps("mask"), get_steps("weights_dropout")
    options = call.options._replace(
        mask=None if mask is None else mask.squeeze(2).contiguous(),
        dropout=None if dropout is None else dropout.squeeze(2).contiguous(),
    )
    operands = create_attention_operands(tensors, queries, None if centers is None else centers.contiguous(), None)
    contexts, weights, _, _ = autograd.attend(config.backend, operands, options, config.need_weights)
    graph = build_graph(config, infer_sizes(call), tensors)
    if isinstance(projection := graph.operations[-1], Linear):
        sources = [contexts if operand.value == "context" else hiddens for operand in projection.operands]
        masks = [get_steps(operand.dropout_mask) for operand in projection.operands]
        outputs = apply_linear(projection, list(map(apply_dropout_mask, sources, masks)), slice_weights(graph, tensors))
    else:
        outputs = torch.cat([hiddens, contexts], -1)

    def finalize(steps: Tensor, time_axis: int | None) -> Tensor:
        """Copy a result, because the backward pass may read it and the caller may change it."""
        steps = zero_padded_steps(steps, tensors.get("input_lengths"), 1)
        return (steps if time_axis else steps.transpose(0, 1)).clone(memory_format=torch.contiguous_format)

    is_own = config.activation != "tanh" and axis and "input_lengths" not in tensors and outputs.is_contiguous()
    results["outputs"] = outputs if is_own else finalize(outputs, axis)
    return results if weights is None else results | {"weights": finalize(weights, 1)}
