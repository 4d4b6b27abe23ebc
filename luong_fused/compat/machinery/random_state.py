"""Undo the random draws of fused code that then falls back, so that the original code draws the same numbers."""

import random
from collections.abc import Callable

import torch
from torch import nn

from ...core import runtime

_DETERMINISTIC_MODULES = nn.Linear, nn.Embedding, nn.Conv2d


def may_draw(module: nn.Module | None) -> bool:
    """Return False if a call of `module` is known to draw no random number."""
    if module is None:
        return False
    known = type(module)
    is_deterministic = known in _DETERMINISTIC_MODULES or (isinstance(module, nn.Dropout) and not module.training)
    return not (is_deterministic and runtime.is_unmodified_module(module, known))


def save_state(layer: nn.Module | None = None) -> Callable[[], None]:
    """Return a function that restores Python's generator and PyTorch's default CPU and CUDA generators.

    It also restores the attributes of `layer`, whose cached projections may hold what was drawn.
    """
    cuda_generators = () if runtime.is_capturing() else torch.cuda.default_generators
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *cuda_generators)]
    attributes = {} if layer is None else vars(layer)
    python_state, saved_attributes = random.getstate(), attributes.copy()

    def restore_state() -> None:
        attributes.update(saved_attributes)
        random.setstate(python_state)
        for generator, state in states:
            generator.set_state(state)

    return restore_state
