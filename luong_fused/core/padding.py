"""Keep NaN and Inf in the padding out of PyTorch's matrix products, where 0 · NaN would spread them."""

import math

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from . import runtime
from .options import AttentionOptions, compute_valid_mask


def is_known_finite(tensor: Tensor) -> bool:
    """Whether `tensor` is on the CPU and finite. Reading another device would synchronize with it."""
    return tensor.is_cpu and math.isfinite(tensor.sum().item())


def _zero_padding(memory: Tensor, present: Tensor) -> Tensor:
    return torch.where(present.unsqueeze(2), memory, 0)


class _ZeroPadding(torch.autograd.Function):
    """Attention's gradient is already zero at the padding, so the backward pass need not mask it again."""

    @staticmethod
    def forward(ctx: FunctionCtx, memory: Tensor, present: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return _zero_padding(memory, present)

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def ensure_finite_padding(memory: Tensor, options: AttentionOptions) -> Tensor:
    """Return `memory` if its padding is known to be finite, else a copy. Only attention may consume it."""
    if options.lengths is None and options.present is None:
        return memory
    eager = runtime.is_eager(memory)
    if eager and is_known_finite(memory):
        return memory
    present = compute_valid_mask(options, memory.shape[1])
    assert present is not None
    return _ZeroPadding.apply(memory, present) if eager else _zero_padding(memory, present)
