"""A decoder and one batch of memories, as the arguments of `run_decoder`."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from ..attention.binding import Score, Step, arrange_for_steps
from ..attention.memory_batch import MemoryBatch
from ..attention.projections import Projections
from ..core import arguments, runtime
from ..core.fallback_log import log_fallback
from ..core.module_snapshot import ModuleSnapshot
from ..core.options import Window
from ..decoding.config import DecoderConfig
from ..decoding.inputs import (
    DecoderInputs,
    Modules,
    Tensors,
    get_attention_tensors,
    get_cached_attention_tensors,
    project_if_opaque,
)
from ..decoding.preparation import cast_for_autocast
from . import cells
from .local import LocalAttention


class AttentionStep(Protocol):
    """A bound attention, for a decoder that calls its modules."""

    def select(self, indices: Tensor) -> Self: ...


class DecoderParts:
    """What a kind of decoder says about its modules. Each method reads their present state."""

    @property
    def batch_first(self) -> bool:
        raise NotImplementedError

    def _list_modules(self) -> Iterator[nn.Module]:
        """Yield every module whose attributes the other methods read."""
        raise NotImplementedError

    def _get_cells(self) -> cells.Cells:
        raise NotImplementedError

    def _create_config(self, memory_batch: MemoryBatch, time_axis: int | None) -> DecoderConfig:
        raise NotImplementedError

    def _get_fallback_reason(self) -> str | None:
        """Return why reading the weights would not do what calling the modules does, or None."""
        raise NotImplementedError

    def _read_parameters(self) -> Tensors:
        """Return the weights that are not among the attention's `Projections`."""
        raise NotImplementedError

    def _get_score_parameters(self) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def _create_projections(self, memory: Tensor) -> Projections:
        raise NotImplementedError

    def _get_history(self) -> str:
        """Return the history of the location term, or "" without one."""
        raise NotImplementedError

    def _get_local_attention(self) -> LocalAttention | None:
        return None

    def _get_attention_owner(self) -> object:
        """Return what `_bind_attention` binds, so that its replacement is noticed."""
        return None

    def _bind_attention(self, memory_batch: MemoryBatch) -> AttentionStep:
        raise NotImplementedError

    def _create_modules(self, memory_batch: MemoryBatch, step: AttentionStep, position: int | Tensor) -> Modules:
        """`step` is from `_bind_attention`, and `position` is that of the first step."""
        raise NotImplementedError

    def _list_parameters(self) -> list[Tensor]:
        return list(self._read_parameters().values())


class _CheckedModules(NamedTuple):
    """What a bound step without gradients has read from modules that have no fallback reason."""

    snapshot: ModuleSnapshot
    config: DecoderConfig
    carry: str


class DecoderBinding:
    """The bindings of the attention are made when they are first needed."""

    def __init__(self, decoder: DecoderParts, memory_batch: MemoryBatch, is_bound: bool = False) -> None:
        """A binding that `is_bound` serves many calls, and keeps the projected memory between them."""
        self.decoder, self.memory_batch, self._is_bound = decoder, memory_batch, is_bound
        self._fused_step: Step | None = None
        self._module_step: tuple[object, AttentionStep] | None = None  # with its owner
        self._checked: _CheckedModules | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_checked": None}

    def select(self, indices: Tensor) -> Self:
        selected = copy.copy(self)
        selected.memory_batch = self.memory_batch.select(indices)
        # A binding whose decoder has since been given hooks cannot read its weights.
        is_fused = self._fused_step is not None and self.decoder._get_fallback_reason() is None
        selected._fused_step = self._fused_step.select(indices) if self._fused_step and is_fused else None
        selected._module_step = self._module_step and (self._module_step[0], self._module_step[1].select(indices))
        return selected

    def create_inputs(self, time_axis: int | None, position: int | Tensor) -> DecoderInputs:
        """Return the call without its inputs, its state, and the options that depend on its steps."""
        is_repeatable = self._is_bound and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if is_repeatable and (checked := self._checked) is not None and checked.snapshot.is_valid():
            return self._read_bound_inputs(checked.config, checked.carry, checked.snapshot)
        decoder, batch = self.decoder, self.memory_batch
        config, options = decoder._create_config(batch, time_axis), batch.options
        if carry := decoder._get_history():
            options = options._replace(carry=carry)
        if self._is_bound and torch.is_grad_enabled():
            # A node for each step would give the memory a dense gradient each time. A bound attention defers it.
            reason: str | None = "it is a bound step that records gradients, which unroll does faster"
        else:
            reason = decoder._get_fallback_reason()
        if reason is not None:
            log_fallback("a decoder calls its modules step by step", reason)
            # The attention and an nn.LSTM or nn.GRU draw their own dropout.
            between_cells = 0.0 if cells.is_rnn_module(decoder._get_cells()) else config.dropouts.between_cells
            config = config._replace(dropouts=config.dropouts._replace(weights=0.0, between_cells=between_cells))
            return DecoderInputs(config, {"keys": batch.like}, batch.like, options, self.create_modules(position))
        if is_repeatable:
            parameters = *decoder._get_score_parameters(), *decoder._list_parameters()
            self._checked = _CheckedModules(ModuleSnapshot(decoder._list_modules(), parameters), config, carry)
        if self._is_bound:
            return self._read_bound_inputs(config, carry, None)
        memory, values = batch.convert_layout(batch.memory), batch.convert_layout(batch.values)
        projections = arrange_for_steps(decoder._create_projections(memory), memory)
        tensors = get_attention_tensors(*project_if_opaque(projections, memory, values, options))
        return DecoderInputs(config, decoder._read_parameters() | tensors, batch.like, options)

    def _read_bound_inputs(self, config: DecoderConfig, carry: str, modules: ModuleSnapshot | None) -> DecoderInputs:
        decoder, batch = self.decoder, self.memory_batch
        if self._fused_step is None:
            # As companions, the other weights are watched, and copied, together with the attention's.
            score = Score(decoder._get_score_parameters, decoder._create_projections, True, decoder._list_parameters)
            self._fused_step = Step(batch.drop_query_mask(), score)
        cache = self._fused_step.get_cache(modules)
        options = cache.options
        if carry or batch.options.mask is not None:
            options = options._replace(mask=batch.options.mask, carry=carry)
        if cache.decoder_tensors is not None:
            return DecoderInputs(config, cache.decoder_tensors, batch.like, options)
        tensors = dict(zip(decoder._read_parameters(), cache.companions, strict=True))
        tensors |= get_cached_attention_tensors(cache)
        # Autocast's casts of weights that are read in place would go stale unseen.
        if cache.autocast is not None and (cache.is_copy or batch.is_single_call):
            tensors = cast_for_autocast(tensors, options, cache.autocast)
        if cache.is_direct:
            cache.decoder_tensors = tensors
        return DecoderInputs(config, tensors, batch.like, options)

    def create_modules(self, position: int | Tensor) -> Modules:
        decoder, batch, owner = (
            self.decoder,
            self.memory_batch.drop_query_mask(),
            self.decoder._get_attention_owner(),
        )
        if not batch.is_single_call and runtime.is_inferring():
            # The modules read their present weights, so the attention may keep no projection of earlier ones.
            batch.is_single_call = True
            return decoder._create_modules(batch, decoder._bind_attention(batch), position)
        if self._module_step is None or self._module_step[0] is not owner:
            self._module_step = owner, decoder._bind_attention(batch)
        return decoder._create_modules(batch, self._module_step[1], position)

    def has_step_options(self) -> bool:
        batch = self.memory_batch
        has_window = batch.call_options.window is not None or self.decoder._get_local_attention() is not None
        return has_window or batch.options.mask is not None

    def add_step_options(
        self,
        call: DecoderInputs,
        query_count: int,
        position: int | Tensor,
        mask: Tensor | None = None,
        window: Window | None = None,
    ) -> DecoderInputs:
        """Add the masks and windows of `query_count` steps from `position`, or of the hypotheses of one step.

        `mask` is a step's own, and `window` replaces the binding's.
        """
        batch, local = self.memory_batch, self.decoder._get_local_attention()
        like, window = batch.like, batch.call_options.window if window is None else window
        queries = like.new_empty(()).expand(like.shape[0], query_count, local.attention.query_size if local else 0)
        if local is not None:
            extents = local._compute_batch_extents(batch)
            if call.modules is None:
                if call.config.time_axis is not None:
                    steps = torch.arange(query_count, device=like.device).unsqueeze(0)
                    position = steps + (position.unsqueeze(1) if isinstance(position, Tensor) else position)
                window = local._compute_source_window(batch.convert_layout(queries), extents, position)
        options, centers = arguments.add_query_options(call.options, queries, like, mask, window, None)
        call = call._replace(options=options)
        return call if centers is None else call.add_tensors({"centers": centers})
