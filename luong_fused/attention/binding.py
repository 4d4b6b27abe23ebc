"""Bind a memory once, then attend to it at every decoder step."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import autograd
from ..autograd.deferred import DeferredGradients
from ..backends.interface import AttentionOutput, Operands
from ..core import arguments, runtime
from ..core.arguments import CallOptions, Indices, Integers, cast, check_memory, check_operand, check_query
from ..core.cache_validation import VersionSnapshot
from ..core.call_guard import CallGuard
from ..core.fallback_log import log_fallback
from ..core.module_snapshot import ModuleSnapshot
from ..core.options import AttentionOptions, Location, Results, Window, compute_valid_mask
from .functional import document_keywords
from .memory_batch import MemoryBatch
from .projection_cache import ProjectionCache, SelectionSource
from .projections import Projections

# A step with more queries than this computes its dense gradient at once.
_MAX_DEFERRED_QUERIES = 16

type Companions = Callable[[], Sequence[Tensor]]


class Score(NamedTuple):
    """Callbacks into the owner of the parameters. A binding calls them again whenever those may have changed."""

    parameters: Callable[[], Sequence[Tensor | None]]
    projections: Callable[[Tensor], Projections]  # for a memory
    replaceable: bool = True  # whether `parameters` may ever give other tensors
    companions: Companions | None = None  # further parameters to watch and copy, which the owner applies


class _CheckedStep(NamedTuple):
    """The result of a step's checks. It applies to later steps while `guard` matches and `snapshot` is valid."""

    guard: CallGuard
    snapshot: VersionSnapshot
    cache: ProjectionCache
    call: autograd.CallPlan
    deferred: DeferredGradients | None
    options: AttentionOptions | None  # the options of `call`, if they are the cache's own


class Step:
    """Attention to one bound memory: the result of `bind`. Call it once per decoder step."""

    def __init__(self, memory_batch: MemoryBatch, owner: Score, carry: str = "", masks_history: bool = True) -> None:
        """`carry` and `masks_history` are as in `AttentionOptions`."""
        self.memory_batch, self._owner, self._carry, self._masks_history = memory_batch, owner, carry, masks_history
        self._execution, self._needs_keys = runtime.get_execution_mode(), False
        self._cache: ProjectionCache | None = None
        self._last_step: _CheckedStep | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy rebuilds the cache at its first step, since graphs and versions belong to the original."""
        return {**self.__dict__, "_cache": None, "_last_step": None}

    def _get_watched_tensors(self) -> tuple[Tensor | None, ...]:
        owner = self._owner
        watched = *self.memory_batch.sources, *owner.parameters()
        return watched if owner.companions is None else (*watched, *owner.companions())

    def _prepare(self) -> ProjectionCache:
        return self._create_cache(*project_for_steps(self.memory_batch, self._owner.projections, self._needs_keys))

    def _create_cache(
        self, projections: Projections, keys: Tensor, values: Tensor | None, parent: ProjectionCache | None = None
    ) -> ProjectionCache:
        """`parent` is the cache from which a selection has taken its projections, keys and values."""
        memory_batch, options = self.memory_batch, self.memory_batch.options
        if projections.location is not None:
            options = options._replace(carry=self._carry, masks_history=self._masks_history)
        if parent is not None:
            companions = parent.companions
        else:
            companions = () if self._owner.companions is None else self._owner.companions()
        cache = ProjectionCache(memory_batch.backend, projections, keys, values, options, companions)
        if not torch.compiler.is_dynamo_compiling():
            watched, guarded = self._get_watched_tensors(), self.is_guarded()
            if guarded and not cache.reads_in_place(watched):
                cache = cache.copy_aliased_tensors(watched)
            cache.is_consistent, cache.snapshot = guarded or memory_batch.is_single_call, VersionSnapshot(watched)
            if parent is not None and parent.snapshot is not None:
                cache.snapshot.depend_on(parent.snapshot)
            derived = cache.get_tensors() if parent is None else (cache.keys, cache.values)
            cache.snapshot.watch(*(tensor for tensor in derived if not any(tensor is source for source in watched)))
        return cache

    def is_guarded(self) -> bool:
        """Whether a step now must not mix values from before and after a change that PyTorch does not record."""
        return not self.memory_batch.is_single_call and runtime.is_inferring()

    def _get_inference_cache(self, cache: ProjectionCache, snapshot: VersionSnapshot) -> ProjectionCache:
        """Return the cache for steps without gradients. It is rebuilt, since `cache` may already be inconsistent."""
        if cache.inference_cache is None:
            if cache.reads_in_place(self._get_watched_tensors()):
                cache.is_consistent = True
                return cache
            cache.inference_cache = self._prepare()
            if cache.inference_cache.snapshot is not None:
                cache.inference_cache.snapshot.depend_on(snapshot)
        return cache.inference_cache

    def get_cache(self, modules: ModuleSnapshot | None = None) -> ProjectionCache:
        """Return the cache, rebuilt if an unbound call would now compute other values or record another graph.

        modules: a snapshot of the parameters' owners that the caller has just validated.
        """
        execution = runtime.get_execution_mode()
        # A trace cannot validate a cache that eager code or another graph has created.
        is_cacheable = execution == "eager" or execution == self._execution
        if (
            is_cacheable
            and (cache := self._cache) is not None
            and cache.execution == execution
            and cache.autocast is runtime.get_autocast_dtype(cache.keys)
        ):
            if cache.snapshot is None:
                if cache.has_graph or not torch.is_grad_enabled():
                    return cache
            elif cache.snapshot.is_valid(
                self._get_watched_tensors()
                if self._owner.replaceable and (modules is None or modules is not cache.modules)
                else None
            ):
                cache.modules = modules
                if cache.is_consistent or torch.is_grad_enabled() or not runtime.is_inferring():
                    return cache
                return self._get_inference_cache(cache, cache.snapshot)
        self.memory_batch.check_unchanged()
        with _disable_saved_tensor_hooks(execution):
            cache = self._prepare()
        if is_cacheable:
            self._cache, self._last_step = cache, None
        else:
            log_fallback(
                "a bound step repeats the work of binding", "it was bound outside the graph or mode that runs it"
            )
        return cache

    def clear_cache(self) -> None:
        """Drop the cache. A step that calls its layer reads the current tensors, and so must its `keys`."""
        self._cache = self._last_step = None

    def get_companions(self, has_keys: bool) -> Sequence[Tensor]:
        """Return the `Score`'s companions from the cache that a step with or without its own keys reads."""
        return (self._get_cache_with_keys() if has_keys else self.get_cache()).companions

    def _get_cache_with_keys(self) -> ProjectionCache:
        """Return the cache, with the general score's weight applied to the memory and not to the query."""
        cache = self.get_cache()
        if cache.score.query_weight is not None and cache.score.v is None and not self._needs_keys:
            self._needs_keys = True
            self.clear_cache()
            return self.get_cache()
        return cache

    @property
    def keys(self) -> Tensor:
        """The projected memory, [B, S, A], zero at the padding. Add to it and pass the sum as `keys=`."""
        cache = self._get_cache_with_keys()
        is_cacheable = cache.is_copy or not self.is_guarded()
        if is_cacheable and cache.public_keys is not None and cache.public_keys[1].is_valid():
            return self.memory_batch.convert_layout(cache.public_keys[0])
        with _disable_saved_tensor_hooks(cache.execution):
            keys = cache.keys.to(arguments.get_compute_dtype(self.memory_batch.like))
            present = compute_valid_mask(self.memory_batch.options, keys.shape[1])
            keys = keys.clone() if present is None else torch.where(present.unsqueeze(2), keys, 0)
        if is_cacheable and cache.is_direct and not keys.is_inference():
            cache.public_keys = keys, VersionSnapshot([keys])
            cache.public_keys[1].watch(keys)
        return self.memory_batch.convert_layout(keys)

    def __call__(
        self,
        query: Tensor,
        *,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
        window: Window | None = None,
        history: Tensor | None = None,
    ) -> Results:
        """Return the context and the weights for `query`, [B, Q] or [B, beam, Q].

        keys: other projected keys for this step. The values stay as they were bound.
        mask: [B, S] or [B, beam, S]; true where this step may attend, among the positions that were bound.
        window: a `Window` for this step.
        history: [B, I, S] or [B, beam, I, S], for a binding with a `Location`.
        """
        output = self.attend(query, keys, mask, window, history, self.memory_batch.call_options.dropout_p)
        return output.context, output.weights

    def attend(
        self,
        query: Tensor,
        keys: Tensor | None,
        mask: Tensor | None,
        window: Window | None,
        history: Tensor | None,
        dropout_p: float | None,
    ) -> AttentionOutput:
        """Run a step on batch-first arguments. One that repeats the last step's metadata skips the checks."""
        memory_batch, owner = self.memory_batch, self._owner
        window = memory_batch.call_options.window if window is None else window
        guarded = query, keys, mask, history, None if window is None else getattr(window, "center", window)
        step = None if is_dynamo_compiling() else self._last_step
        if (
            step is not None
            and step.guard.matches(guarded)
            and step.snapshot.is_valid(self._get_watched_tensors() if owner.replaceable else None)
        ):
            cache = step.cache
        else:
            step, cache = None, self._check_arguments(query, keys, history)

        options, values, center, score = cache.options, cache.values, None, cache.score
        if cache.autocast is not None:
            query = cast(query, cache.autocast)
        if dropout_p or not (window is mask is options.mask is None):
            options, center = arguments.add_query_options(options, query, memory_batch.like, mask, window, dropout_p)
        if keys is None:
            step_keys = cache.keys
        else:
            step_keys, values = keys.to(cache.keys.dtype), cache.keys if values is None else values
            options = options._replace(key_cache=None, padding_cache=None)
        tensors = query, step_keys, values, score.v, center, history, *cache.location

        if step is None or (options is not step.options and not step.call.applies_to(options)):
            operands = Operands(*tensors)  # type: ignore[arg-type]
            if not (cache.is_direct and runtime.are_readable(query, step_keys, center, history, options.mask)):
                log_fallback("a bound step attends as an unbound call does", _get_fallback_reason(cache))
                operands = operands._replace(query=score.query(query))
                return autograd.attend(cache.backend, operands, options, memory_batch.call_options.need_weights)
            step = self._last_step = self._plan_step(CallGuard(guarded), cache, operands, options, keys is not None)
        link = None if step.deferred is None else step.deferred.get_link()
        return step.call.run(tensors, options, score.query_weight, link)

    def _plan_step(
        self, guard: CallGuard, cache: ProjectionCache, operands: Operands, options: AttentionOptions, has_keys: bool
    ) -> _CheckedStep:
        assert cache.snapshot is not None
        need_weights, query_weight = self.memory_batch.call_options.need_weights, cache.score.query_weight
        call = autograd.CallPlan(cache.backend, operands, options, need_weights, query_weight, has_keys, is_reused=True)
        _, query_count, _ = call.plan.workspace_shape
        is_deferred = call.needs_grad and query_count <= _MAX_DEFERRED_QUERIES
        deferred = cache.get_deferred_gradients(has_keys) if is_deferred else None
        return _CheckedStep(guard, cache.snapshot, cache, call, deferred, options if options is cache.options else None)

    def _check_arguments(self, query: Tensor, keys: Tensor | None, history: Tensor | None) -> ProjectionCache:
        """Check a step's operands, and return the cache that it reads."""
        cache, like = self.get_cache() if keys is None else self._get_cache_with_keys(), self.memory_batch.like
        check_query(query, like, cache.query_width)
        if history is not None or cache.score.location is not None:
            arguments.check_history(history, cache.score.location, query, like)
        if keys is not None:
            check_operand("keys", keys, like, cache.keys.shape)
        return cache

    def select(self, indices: Indices) -> Self:
        """Return a binding for the batch elements at `indices`, in that order, without projecting them again."""
        indices, cache = arguments.get_batch_indices(indices, self.memory_batch.like), self._get_selection_source()
        selection = copy.copy(self)
        selection.memory_batch, selection._execution = self.memory_batch.select(indices), runtime.get_execution_mode()
        selection._cache = None if cache is None else selection._select_cache(cache, indices)
        return selection

    def _select_cache(self, parent: ProjectionCache, indices: Tensor) -> ProjectionCache:
        keys, values, earlier = parent.selection_source or (parent.keys, parent.values, None)
        indices = indices.clone() if earlier is None else earlier.index_select(0, indices)
        selected_values = None if values is None else values.index_select(0, indices)
        cache = self._create_cache(parent.score, keys.index_select(0, indices), selected_values, parent)
        if cache.has_graph:  # or each further selection would lengthen the graph
            cache.selection_source = SelectionSource(keys, values, indices)
        return cache

    def _get_selection_source(self) -> ProjectionCache | None:
        return self.get_cache()


def _get_fallback_reason(cache: ProjectionCache) -> str:
    """Return why a step cannot bypass the dispatcher, and so cannot defer the memory's gradient."""
    if cache.backend == "reference":
        return "its backend is the reference"
    if torch.compiler.is_compiling():
        return "torch.compile or torch.export is tracing it"
    if cache.execution != "eager":
        return "a transform or a dispatch mode intercepts its operations"
    return "one of its tensors is not a plain dense tensor"


def project_for_steps(
    memory_batch: MemoryBatch, projections_for: Callable[[Tensor], Projections], needs_keys: bool = False
) -> tuple[Projections, Tensor, Tensor | None]:
    """`Projections.apply`, arranged for many steps. With `needs_keys`, general projects the memory."""
    memory, values = memory_batch.convert_layout(memory_batch.memory), memory_batch.convert_layout(memory_batch.values)
    projections = projections_for(memory)
    projections.check(memory)
    projections = arrange_for_steps(projections, memory, needs_keys)
    return projections.apply(memory, values, memory_batch.options, runtime.get_autocast_dtype(memory))


def arrange_for_steps(projections: Projections, memory: Tensor, needs_keys: bool = False) -> Projections:
    """Return equivalent projections that are faster over many steps on a CPU."""
    if (
        projections.key_weight is not None
        and projections.v is projections.query_weight is None
        and projections.key_bias is None
        and not needs_keys
        and _is_long_on_cpu(memory)
    ):
        projections = Projections(query_weight=projections.key_weight.T)
    if (query_weight := projections.query_weight) is not None and memory.is_cpu and query_weight.stride(1) == 1:
        projections = projections._replace(query_weight=query_weight.contiguous())  # a slice multiplies more slowly
    return projections


def _is_long_on_cpu(memory: Tensor) -> bool:
    """Whether general should project each query instead: fewer rows, and one memory in the cache rather than two.

    On a GPU that would add launches to every step, which cost more than they save.
    """
    return memory.is_cpu and runtime.is_eager(memory) and memory.shape[1] > 128


def _disable_saved_tensor_hooks(execution: str) -> contextlib.AbstractContextManager[None]:
    """Keep the cache's saved tensors out of a checkpointed step, whose recomputation must save the same ones."""
    if execution != "eager" or not runtime.has_saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class _BoundParameters(NamedTuple):
    v: Tensor | None
    location: Location | None

    def parameters(self) -> Sequence[Tensor | None]:
        return (self.v,) if self.location is None else (self.v, *self.location)

    def projections(self, keys: Tensor) -> Projections:
        return Projections(v=self.v, location=self.location)


@document_keywords
def bind(
    keys: Tensor,
    v: Tensor | None = None,
    *,
    location: Location | None = None,
    values: Tensor | None = None,
    lengths: Integers | None = None,
    mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    scale: float = 1.0,
    need_weights: bool = True,
    window: Window | None = None,
    dropout_p: float = 0.0,
) -> Step:
    """Bind `keys` [B, S, A] for a decoder loop: the dot score without `v`, the additive score with it.

    The steps share the checks and the masks, and the gradient of the keys is one pass after the last of them.
    With a `location`, each step takes `history=`.
    """
    check_memory("keys", keys)
    parameters = _BoundParameters(v, location)
    call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
    step = Step(MemoryBatch(keys, call_options), Score(parameters.parameters, parameters.projections, False))
    step.get_cache()
    return step
