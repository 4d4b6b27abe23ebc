"""Fused Luong attention for PyTorch: score, masked softmax and context in Triton kernels."""

import sys

from . import accuracy, compat, core, modules, reference
from .attention.binding import Step, bind
from .attention.functional import additive_attention, concat_attention, dot_attention, general_attention
from .backends import use_backend
from .compat import fuse, reuse_memory, unfuse
from .core.options import Location, Window
from .decoding import decode_v2  # noqa: F401 (registers an op)
from .decoding.search import beam_search
from .decoding.state import DecoderState
from .modules import (
    AttentionalState,
    AttentionDecoder,
    LocalAttention,
    LocationAttention,
    LuongAttention,
    create_decoder,
)

sys.modules[f"{__name__}.local"] = modules.local  # where pickles of 0.1 look for LocalAttention
sys.modules[f"{__name__}.core.rules"] = core.options  # where pickles of 0.1 to 0.3 look for Window and Location

__version__ = "0.4.0"
__all__ = [
    "AttentionDecoder",
    "AttentionalState",
    "DecoderState",
    "LocalAttention",
    "Location",
    "LocationAttention",
    "LuongAttention",
    "Step",
    "Window",
    "accuracy",
    "additive_attention",
    "beam_search",
    "bind",
    "compat",
    "concat_attention",
    "create_decoder",
    "dot_attention",
    "fuse",
    "general_attention",
    "reference",
    "reuse_memory",
    "unfuse",
    "use_backend",
]
