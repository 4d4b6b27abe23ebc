"""Validate a cached result against the tensors that it was computed from."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import runtime

_get_address = Tensor.data_ptr


class _OptimizerState:
    token: object = None  # a token that is replaced after any optimizer's step


def _reset_optimizer_token(*_: object) -> None:
    # Only a constant is written: a counter would make torch.compile trace an optimizer again at every step.
    _OptimizerState.token = None


register_optimizer_step_post_hook(_reset_optimizer_token)


def get_optimizer_token() -> object:
    """Return the same token until any optimizer steps. Fused optimizers change no tensor's version."""
    if _OptimizerState.token is None:
        _OptimizerState.token = object()
    return _OptimizerState.token


def get_version(tensor: Tensor | None) -> int | None:
    """Return the version counter, or None if `tensor` has none."""
    return None if tensor is None or tensor.is_inference() else tensor._version


def find_aliases(tensors: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> list[bool] | None:
    """Return whether each of `tensors` shares storage with one of `sources`, or None if that is unknown."""
    if not runtime.is_eager(*tensors, *sources):
        return None
    addresses = {tensor.untyped_storage().data_ptr() for tensor in sources if tensor is not None}
    return [tensor is not None and tensor.untyped_storage().data_ptr() in addresses for tensor in tensors]


class VersionSnapshot:
    """The state of `tensors` when something was computed from them."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._identities = [*map(id, tensors)]  # valid because `_states` keeps the tensors alive
        present = [tensor for tensor in tensors if tensor is not None]
        self._states = [(tensor, tensor.requires_grad, get_version(tensor)) for tensor in present]
        self._addressed = present if runtime.is_eager(*present) else []
        self._addresses = [*map(_get_address, self._addressed)]
        self._optimizer_token, self._has_graph = get_optimizer_token(), torch.is_grad_enabled()
        self._backward_passes: list[None] = []

    def watch(self, *results: Tensor | None) -> None:
        """Expire once a backward pass reaches any of `results`: it frees their graph, and an update follows."""
        passes = self._backward_passes  # the hook must not keep the tensors alive
        for result in results:
            if result is not None and result.grad_fn is not None:
                result.grad_fn.register_prehook(lambda _: passes.append(None))

    def depend_on(self, earlier: "VersionSnapshot") -> None:
        """Expire together with `earlier`, from whose results these derive. Call it before `watch`."""
        self._backward_passes = earlier._backward_passes
        self._has_graph &= earlier._has_graph

    def is_valid(self, tensors: Sequence[Tensor | None] | None = None) -> bool:
        """Whether the tensors are unchanged, and gradients would be recorded as they were.

        If they may have been replaced by other objects, pass the current `tensors`.
        """
        if self._optimizer_token is not _OptimizerState.token or self._backward_passes:
            return False
        if tensors is not None and [*map(id, tensors)] != self._identities:
            return False
        for tensor, requires_grad, count in self._states:
            if tensor.requires_grad is not requires_grad or (count is not None and tensor._version != count):
                return False
        has_addresses = [*map(_get_address, self._addressed)] == self._addresses
        return has_addresses and (self._has_graph or not torch.is_grad_enabled())
