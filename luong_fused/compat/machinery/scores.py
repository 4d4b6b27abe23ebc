"""Helpers with which the adapters express another project's score in this library's terms."""

import torch
from torch import Tensor, nn

from ...attention.projections import add_zero_gradient
from ...core.arguments import CallOptions
from ...core.options import Location


def is_mask(mask: Tensor | None, axis_count: int) -> bool:
    return mask is None or (mask.dtype is torch.bool and mask.dim() == axis_count)


def copy_for_backward(tensor: Tensor) -> Tensor:
    """Copy a tensor that the fused code saves and the original does not, so that the caller may still overwrite it."""
    return tensor.clone() if torch.is_grad_enabled() and not torch.compiler.is_compiling() else tensor


def get_score_vector(layer: nn.Linear | nn.Conv2d) -> Tensor:
    """Return the v of a layer with one output."""
    return add_zero_gradient(layer.weight.flatten(), layer.bias)


def skip_context(memory: Tensor) -> CallOptions:
    """Return options for a caller that uses only the weights. Values of width 0 would have no address to replay."""
    return CallOptions(values=memory.new_zeros(*memory.shape[:2], 1))


def masked_softmax(scores: Tensor, padding: Tensor | None, axis: int = -1) -> Tensor:
    """Compute the weights for the plain code. A row that is all padding gets zeros."""
    if padding is None:
        return scores.softmax(axis)
    scores = scores.masked_fill(padding, -torch.inf).masked_fill(padding.all(axis, keepdim=True), 0)
    return scores.softmax(axis).masked_fill(padding, 0)


def check_convolution(convolution: nn.Conv1d | nn.Conv2d) -> str | None:
    """Return why `convolution` is not a centred one along the source, or None."""
    *other_sizes, size = convolution.kernel_size
    is_centred = convolution.padding in ("same", (*[0] * len(other_sizes), size // 2)) and size % 2 == 1
    is_dense = convolution.groups == 1 and {*convolution.stride, *convolution.dilation, *other_sizes} == {1}
    if is_centred and is_dense and convolution.padding_mode == "zeros":
        return None
    return "its convolution is strided, dilated, grouped, off centre or not padded with zeros"


def create_location(convolution: nn.Conv1d | nn.Conv2d, linear: nn.Linear) -> Location:
    return Location(convolution.weight.flatten(2), linear.weight)
