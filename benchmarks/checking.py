"""Check a provider's results by the accuracy rule before it is timed."""

import math

import torch

from luong_fused.accuracy.rule import compute_verdicts

from .case import Reference, Results
from .providers import PYTORCH_PROVIDERS

# For two correct float32 computations that the accuracy rule does not relate, such as searches that break a tie apart.
EQUIVALENCE_TOLERANCE = 1e-3


def check_results(provider: str, results: Results, reference: Reference, dtype: torch.dtype) -> float:
    """Return the largest relative error in `results`. Raise AssertionError if one exceeds its limit.

    PyTorch's own providers need only compute the same function. In a 16-bit `dtype` they are not held to a limit,
    because a correct one can lose a gradient whose terms nearly cancel.
    """
    assert results.keys() == reference.exact.keys(), f"{provider} gave {list(results)}, not {list(reference.exact)}"
    verdicts = compute_verdicts(results, reference.exact, [reference.eager], dtype, reference.term_sizes, 0.0)
    tolerance = EQUIVALENCE_TOLERANCE if provider in PYTORCH_PROVIDERS else reference.tolerance
    if provider not in PYTORCH_PROVIDERS or dtype.itemsize >= 4:
        for name, (error, limit) in verdicts.items():
            limit += tolerance
            assert error <= limit, f"{provider}: {name} has a relative error of {error:.2g}; the limit is {limit:.2g}"
    errors = [verdict.error if math.isfinite(verdict.error) else math.inf for verdict in verdicts.values()]
    return float(f"{max(errors):.2g}")
