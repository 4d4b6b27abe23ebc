"""Attention through the reference, for modes that support only PyTorch's own operations."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from .. import reference
from ..backends.interface import AttentionOutput, Operands
from ..core.options import AttentionOptions, Location, Window, compute_next_history, compute_valid_mask


def attend_by_reference(operands: Operands, options: AttentionOptions, need_weights: bool = True) -> AttentionOutput:
    query, keys, values, v, center, history, filters, location_weight = operands
    present = compute_valid_mask(options, keys.shape[1])
    # The torch backend widens a bound 16-bit memory, hence the casts.
    keys = keys.to(query.dtype)
    keywords: reference.Keywords = {
        "values": None if values is None else values.to(query.dtype),
        "step_mask": options.mask,
        "key_padding_mask": None if present is None else ~present,
        "scale": options.scale,
        "window": None if center is None else Window(center, options.radius, options.sigma or None),
        "dropout_factor": options.dropout,
    }
    location = None
    if filters is not None and location_weight is not None:
        location = Location(filters, location_weight)
        keywords["history"], keywords["masks_history"] = history, options.masks_history
    if v is None:
        context, weights = reference.dot_attention(query, keys, **keywords)
    else:
        context, weights = reference.additive_attention(query, keys, v, location=location, **keywords)
    assert weights is not None
    carried = compute_next_history(history, weights, options.carry) if options.carry and history is not None else None
    return AttentionOutput(context, weights if need_weights else None, None, carried)


def differentiate[Input: Tensor | None](
    function: Callable[[list[Input]], Sequence[Tensor | None]],
    inputs: Sequence[Input],
    grad_outputs: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of `function(inputs)` by autograd, so that they can be differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views stop the graph traversal here: in a decoder, the query itself depends on the keys.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        results = function(cast(list[Input], views))
    pairs = [
        (result, gradient)
        for result, gradient in zip(results, grad_outputs, strict=True)
        if result is not None and gradient is not None and result.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    outputs, d_outputs = zip(*pairs, strict=True)
    targets = [view for view, need in zip(views, needs, strict=True) if need and view is not None]
    gradients = iter(torch.autograd.grad(outputs, targets, d_outputs, create_graph=create_graph, allow_unused=True))
    return [next(gradients) if need else None for need in needs]
