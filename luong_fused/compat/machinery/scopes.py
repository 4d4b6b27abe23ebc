"""What a scope caches for its layers, and for how long. compat/reuse.py finds the scope that is open."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...attention.binding import Step
from ...attention.projections import Projections
from ...core import runtime
from ...core.cache_validation import VersionSnapshot
from ...core.module_snapshot import ModuleSnapshot
from ...core.options import AttentionOptions


class Binding(NamedTuple):
    """A layer's last memory arguments, and their bound step once it has been created."""

    tensors: list[Tensor]
    snapshot: VersionSnapshot
    key: tuple[object, ...]  # the other arguments, the backend and the query's metadata
    step: Step | None


class KeyCache:
    """The projection of a memory without gradients. It outlives a binding: eole makes a new mask at every step."""

    def __init__(self, memory: Tensor) -> None:
        self.memory = memory  # in the caller's layout
        self._entry: tuple[Tensor, VersionSnapshot, torch.dtype | None] | None = None

    def substitute(self, score: Projections, memory: Tensor, parameters: Sequence[Tensor | None]) -> Projections:
        """Return `score` with the cached keys in place of its own projection of the batch-first `memory`."""
        if torch.is_grad_enabled() or score.v is None or score.key_weight is None:
            return score
        watched, autocast = [self.memory, *parameters], runtime.get_autocast_dtype(memory)
        keys, snapshot, former_autocast = self._entry or (memory, None, None)
        if snapshot is None or former_autocast is not autocast or not snapshot.is_valid(watched):
            keys = score.apply(memory, None, AttentionOptions(), autocast)[1]
            self._entry = keys, VersionSnapshot(watched), autocast
        return score._replace(key_weight=None, key_bias=None, make_keys=lambda: keys)


class Scope:
    def __init__(self) -> None:
        self.bindings: dict[nn.Module, Binding] = {}
        self._key_caches: dict[nn.Module, KeyCache] = {}
        self.graph: object = None  # the CUDA graph in whose capture the bindings were created
        self.is_used_by_loop = False  # whether one module call has looked it up more than once

    def get_key_cache(self, layer: nn.Module, memory: Tensor) -> KeyCache:
        if layer not in self._key_caches or self._key_caches[layer].memory is not memory:
            self._key_caches[layer] = KeyCache(memory)
        return self._key_caches[layer]

    def evict(self, predicate: Callable[[Tensor], bool] = lambda _: True) -> None:
        """Drop all that was computed from a tensor for which `predicate` is true."""
        self.bindings = {layer: each for layer, each in self.bindings.items() if not any(map(predicate, each.tensors))}
        self._key_caches = {layer: each for layer, each in self._key_caches.items() if not predicate(each.memory)}


class Search(Scope):
    """Toolkits do not mark the end of a search, so it holds aliases, and evicts each when the caller's tensor dies."""

    def __init__(self) -> None:
        super().__init__()
        self._aliases: dict[int, tuple[Tensor, tuple[object, ...], weakref.ref[Tensor]]] = {}
        self.last_step: weakref.ref[object] | None = None  # to an object that identifies the latest step
        self.step_count = 0
        self.checked_modules: ModuleSnapshot | None = None  # of a decoder without a fallback reason

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy or a pickle of the layer has None in its place."""
        return type(None), ()

    def has_memory(self) -> bool:
        return bool(self._aliases)

    def evict(self, predicate: Callable[[Tensor], bool] = lambda _: True) -> None:
        super().evict(predicate)
        if all(predicate(alias) for alias, _, _ in list(self._aliases.values())):
            self.checked_modules = None

    def ends_with(self, step: object) -> bool:
        return step is not None and self.last_step is not None and self.last_step() is step

    def get_alias(self, tensor: Tensor) -> Tensor:
        """Return a tensor with the storage and the version counter of `tensor`, which a binding may hold."""
        layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        alias, former_layout, _ = self._aliases.get(id(tensor), (tensor, None, None))
        if layout != former_layout:
            alias, release = tensor.detach(), functools.partial(_release_alias, weakref.ref(self), id(tensor))
            self._aliases[id(tensor)] = alias, layout, weakref.ref(tensor, release)
        return alias


def _release_alias(owner: weakref.ref[Search], identity: int, _: object) -> None:
    if (search := owner()) is not None:
        del search._aliases[identity]
        live_identities = {id(alias) for alias, _, _ in list(search._aliases.values())}
        search.evict(lambda tensor: id(tensor) not in live_identities)
