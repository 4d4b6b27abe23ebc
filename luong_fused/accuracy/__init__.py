"""The accuracy rule. `baseline` holds the eager PyTorch code that the demo compares with."""

from .rule import Verdict, evaluate, judge

__all__ = ["Verdict", "evaluate", "judge"]
