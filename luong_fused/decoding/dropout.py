"""Draw a decoder's dropout masks for all the steps at once, so that every dispatch path multiplies by the same ones."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..backends.buffer_layout import Extents
from ..core.arguments import draw_dropout_mask
from .config import DecoderConfig, DecoderSizes
from .inputs import Tensors


class DropoutMasks(NamedTuple):
    """Each is [T, rows, width] and holds 0 or 1 / (1 - p)."""

    in_loop: Tensors  # by the names that `graph.py` uses
    inputs: Tensor | None = None
    outputs: Tensor | None = None


NO_DROPOUT = DropoutMasks({})


def _pad_steps(mask: Tensor, before: int, after: int) -> Tensor:
    return pad(mask, (*[0, 0] * (mask.dim() - 1), before, after), value=1.0)


def draw_dropout_masks(config: DecoderConfig, sizes: DecoderSizes, extents: Extents, like: Tensor) -> DropoutMasks:
    """A mask on a value of the previous step has T + 1 entries: the backward pass reads one past the last step."""
    dropouts, hidden_sizes = config.dropouts, [cell.hidden_size for cell in sizes.cells]
    masks: dict[str, Tensor | None] = {}

    def draw(probability: float, width: int) -> Tensor | None:
        return draw_dropout_mask((extents.step_count, *extents.rows, width), probability, like) if probability else None

    def draw_pair(probability: float, left: int, right: int) -> tuple[Tensor | None, Tensor | None]:
        if (mask := draw(probability, left + right)) is None:
            return None, None
        return mask[..., :left] if left else None, mask[..., left:] if right else None

    if config.feedback_first:
        feedback, inputs = draw_pair(dropouts.cell_input, sizes.get_feedback_size(config.feedback), sizes.input)
    else:
        inputs, feedback = draw_pair(dropouts.cell_input, sizes.input, sizes.get_feedback_size(config.feedback))
    for index, width in enumerate(hidden_sizes[:-1]):
        masks[f"input_dropout{index + 1}"] = draw(dropouts.between_cells, width)
    query = draw(dropouts.query, hidden_sizes[config.query_cell])
    masks["query_dropout"] = _pad_steps(query, 0, 1) if query is not None and config.attends_first else query
    for index, width in enumerate(hidden_sizes):
        masks[f"recurrent_dropout{index}"] = draw(dropouts.recurrent, width)
    masks["output_hidden_dropout"], masks["output_context_dropout"] = draw_pair(
        dropouts.projection_input, hidden_sizes[-1], sizes.context
    )
    if feedback is not None and not config.attends_first:
        feedback = _pad_steps(feedback, 0, 1)
    outputs = draw(dropouts.outputs, sizes.output)
    if outputs is not None and config.feedback == "output":
        shifted = _pad_steps(outputs, 1, 0)  # the output before the first step is masked already
        feedback = shifted if feedback is None else feedback * shifted
    masks["input_dropout0"] = feedback
    if dropouts.weights:  # in float32 and batch-first, as the attention alone draws it
        query_count = extents.rows[1] if len(extents.rows) > 1 else extents.step_count
        shape = extents.rows[0], query_count, extents.source_length
        mask = draw_dropout_mask(shape, dropouts.weights, like.new_empty(0, dtype=torch.float32))
        masks["weights_dropout"] = arrange_by_step(mask, extents)
    return DropoutMasks({name: mask for name, mask in masks.items() if mask is not None}, inputs, outputs)


def arrange_by_step(mask: Tensor, extents: Extents) -> Tensor:
    """Convert the attention's [B, T or beam, S] to the loop's [T, B, queries of a step, S]."""
    return mask.unsqueeze(0) if len(extents.rows) > 1 else mask.transpose(0, 1).unsqueeze(2)
