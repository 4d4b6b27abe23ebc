"""Decide whether a bound step may read a layer's parameters without calling the layer."""

import sys
from types import FrameType

import torch
from torch import nn

from ..core import runtime
from ..core.fallback_log import log_fallback


def _is_forward_running(layer: nn.Module) -> bool:
    code = getattr(layer.forward, "__code__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (frame.f_code is code and frame.f_locals.get(frame.f_code.co_varnames[0]) is layer):
        frame = frame.f_back
    return frame is not None


class Bypass:
    """A predicate: `layer` is an unmodified `layer_class`, or was bound inside its own `forward`."""

    def __init__(self, layer: nn.Module, layer_class: type[nn.Module]) -> None:
        self._layer, self._layer_class = layer, layer_class
        self._is_inside_forward = not (
            runtime.is_unmodified_module(layer, layer_class) or torch.compiler.is_compiling()
        ) and _is_forward_running(layer)

    def __call__(self) -> bool:
        return self._is_inside_forward or runtime.is_unmodified_module(self._layer, self._layer_class)

    def log_call(self) -> None:
        """Log why a step calls the layer."""
        reason = runtime.get_module_fallback_reason(self._layer, self._layer_class)
        log_fallback("a bound step calls its layer", f"the {self._layer_class.__name__} {reason}")
