"""A benchmark case: its providers, which are the implementations to time, and the reference to check them against."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

type Results = dict[str, Tensor]
type Runner = Callable[[], Results]  # a provider that is timed only for scale returns no results


class Reference(NamedTuple):
    exact: Results  # of eager PyTorch in float64
    eager: Results  # of eager PyTorch in the case's dtype
    term_sizes: Mapping[str, float] = {}  # a result's error is relative to this size, if its norm is smaller
    tolerance: float = 0.0  # relative error allowed beyond the accuracy rule


class BenchmarkCase(NamedTuple):
    providers: Sequence[str]
    create_runner: Callable[[str], Runner]
    compute_reference: Callable[[], Reference]
    compute_checked_results: Callable[[str], Results] | None = None  # if the timed run's results are not comparable
    minimum_work: Mapping[str, float] = {}  # of any implementation, in the units of the ceilings
    is_capturable: bool = True  # in a CUDA graph


@contextlib.contextmanager
def cast_to_float64(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Cast `tensors` in place within the block, so that a reference runs a provider's own code on the same values."""
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, data in originals:
            tensor.data = data.double()
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def compute_float64_reference(run_eager: Runner, tensors: Iterable[Tensor]) -> Reference:
    """`tensors` must hold every floating-point input, incoming gradient and parameter that `run_eager` reads."""
    with cast_to_float64(tensors):
        exact = run_eager()
    return Reference(exact, run_eager())


def create_training_runner(forward: Callable[[], Tensor], leaves: Mapping[str, Tensor], grad_output: Tensor) -> Runner:
    """Return a runner that gives the output of `forward` and the gradient of each of `leaves`."""
    names, inputs = ["output", *(f"d_{name}" for name in leaves)], list(leaves.values())

    def run_training_step() -> Results:
        output = forward()
        return dict(zip(names, (output.detach(), *torch.autograd.grad(output, inputs, grad_output)), strict=True))

    return run_training_step


def discard_results(run: Callable[[], object]) -> Runner:
    def run_without_results() -> Results:
        run()
        return {}

    return run_without_results
