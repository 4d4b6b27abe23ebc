"""The score kernels as differentiable operations, written once for both backends."""

from .attend import CallPlan, attend, is_direct

__all__ = ["CallPlan", "attend", "is_direct"]
