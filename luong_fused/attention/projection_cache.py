"""The projected memory and the other tensors that the steps of a binding share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..autograd.deferred import DeferredGradients
from ..backends.interface import Operands
from ..core import cache_validation, runtime
from ..core.cache_validation import VersionSnapshot
from ..core.module_snapshot import ModuleSnapshot
from ..core.options import AttentionOptions, Location
from .projections import Projections


class SelectionSource(NamedTuple):
    """A selection's keys and values are the batch elements of these at `indices`."""

    keys: Tensor
    values: Tensor | None
    indices: Tensor


class ProjectionCache:
    """The tensors that the steps share, and the modes under which they were computed.

    Some of its tensors may be the caller's own and others computed from those. A change that PyTorch does not record
    would reach only the first kind. So steps without gradients use a cache whose tensors are all of one kind.
    """

    def __init__(
        self,
        backend: str,
        projections: Projections,
        keys: Tensor,
        values: Tensor | None,
        options: AttentionOptions,
        companions: Sequence[Tensor],
    ) -> None:
        self.execution, self.autocast = runtime.get_execution_mode(), runtime.get_autocast_dtype(keys)
        self.backend, self.has_graph = backend, torch.is_grad_enabled()
        self.snapshot: VersionSnapshot | None = None  # None while torch.compile traces
        self.is_consistent = False  # whether steps without gradients may use it
        self.is_copy = False  # whether it was made for them, with none of the caller's tensors
        self.inference_cache: ProjectionCache | None = None  # the cache that they use otherwise
        self.selection_source: SelectionSource | None = None
        query_weight, v, location = projections.query_weight, projections.v, projections.location or (None, None)
        self.query_width = keys.shape[2] if query_weight is None else query_weight.shape[1]
        # Whether steps can bypass the dispatcher.
        self.is_direct = backend != "reference" and runtime.is_eager(
            keys, values, query_weight, v, *location, options.lengths, options.present, options.mask
        )
        if self.is_direct:
            keys, values, options = backends.load(backend).prepare(keys, values, v, options)
        self.score, self.keys, self.values, self.options, self.location = projections, keys, values, options, location
        self.companions = companions
        self.modules: ModuleSnapshot | None = None  # while it is valid, the owner has the parameters that were read
        self.decoder_tensors: dict[str, Tensor] | None = None  # a decoder's weights and memory, without gradients
        self.public_keys: tuple[Tensor, VersionSnapshot] | None = None
        self._deferred: dict[bool, DeferredGradients] = {}

    def get_deferred_gradients(self, has_step_keys: bool) -> DeferredGradients | None:
        """Return None if no shared tensor needs a gradient. Steps with their own keys share only the values."""
        keys, values, query_weight = self.keys, self.values, self.score.query_weight
        cache: Sequence[Tensor | None] = None, keys, values, self.score.v, None, None, *self.location
        if has_step_keys:
            cache = Operands(None, None, keys if values is None else values)  # type: ignore[arg-type]
        if True not in [tensor.requires_grad for tensor in (query_weight, *cache) if tensor is not None]:
            return None
        return self._deferred.setdefault(has_step_keys, DeferredGradients(keys.device, query_weight, cache))

    def get_tensors(self) -> tuple[Tensor | None, ...]:
        """Return every tensor that a step reads and that may alias or derive from one of the caller's."""
        return self.keys, self.values, self.score.query_weight, self.score.v, *self.location, *self.companions

    def reads_in_place(self, sources: Sequence[Tensor | None]) -> bool:
        """Whether a step reads only aliases of `sources`, and nothing that was computed from them."""
        options = self.options
        # A backend that has prepared the padding may also have found it finite.
        if options.key_cache is not None or (options.padding_cache is not None and options.present is not None):
            return False
        result = cache_validation.find_aliases([tensor for tensor in self.get_tensors() if tensor is not None], sources)
        return result is not None and all(result)

    def copy_aliased_tensors(self, sources: Sequence[Tensor | None]) -> "ProjectionCache":
        """Return this cache, or a new one with copies of its tensors that alias `sources`."""
        tensors, cache = self.get_tensors(), self
        result = cache_validation.find_aliases(tensors, sources) or [True] * len(tensors)
        if any(result):
            keys, values, query_weight, v, filters, location_weight, *companions = (
                tensor.clone() if is_alias and tensor is not None else tensor
                for tensor, is_alias in zip(tensors, result, strict=True)
            )
            assert keys is not None
            location = None if filters is None or location_weight is None else Location(filters, location_weight)
            projections = self.score._replace(query_weight=query_weight, v=v, location=location)
            cache = ProjectionCache(self.backend, projections, keys, values, self.options, companions)  # type: ignore[arg-type]
        cache.is_copy = True
        return cache
