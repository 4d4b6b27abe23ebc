"""Layers: parameters and layouts. Pickles of earlier releases find their classes here."""

from .decoder import AttentionDecoder
from .functional_decoder import create_decoder
from .local import LocalAttention
from .location import LocationAttention
from .luong import SCORES, LuongAttention
from .state import AttentionalState

__all__ = [
    "SCORES",
    "AttentionDecoder",
    "AttentionalState",
    "LocalAttention",
    "LocationAttention",
    "LuongAttention",
    "create_decoder",
]
