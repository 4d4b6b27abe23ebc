"""Replacements for the attention layers and decoders of other projects, with their results and checkpoints.

docs/migrating.md lists them, and gives the one-line change for those that can also be imported.
"""

from . import chatbot, eole, fairseq, joeynmt, opennmt, torchnlp, translation
from .reuse import reuse_memory
from .swap import Report, fuse, unfuse

__all__ = [
    "Report",
    "chatbot",
    "eole",
    "fairseq",
    "fuse",
    "joeynmt",
    "opennmt",
    "reuse_memory",
    "torchnlp",
    "translation",
    "unfuse",
]
