"""The arguments of a binding: a batch of memories, with its masks and options."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import backends
from ..core import arguments, cache_validation
from ..core.arguments import CallOptions
from ..core.options import AttentionOptions


def swap_time[Value](tensor: Value) -> Value:
    """Swap the first two axes of a 3-D tensor. Return anything else unchanged, for the checks to report."""
    return tensor.transpose(0, 1) if isinstance(tensor, Tensor) and tensor.dim() == 3 else tensor  # type: ignore[return-value]


def _select_masks(options: AttentionOptions, indices: Tensor) -> AttentionOptions:
    lengths, present, mask = (
        None if tensor is None else tensor.index_select(0, indices)
        for tensor in (options.lengths, options.present, options.mask)
    )
    return options._replace(lengths=lengths, present=present, mask=mask)


class MemoryBatch:
    """The masks, the lengths and the backend are read here, once. The memory and the values are the caller's own."""

    # Every attribute but `options`. The compiler of PyTorch 2.11 can trace neither copy.copy nor __dict__.
    _SHARED: tuple[str, ...] = (
        "batch_first",
        "is_single_call",
        "backend",
        "sources",
        "like",
        "_source_versions",
        "call_options",
    )

    def __init__(
        self, memory: Tensor, call_options: CallOptions, batch_first: bool = True, is_single_call: bool = False
    ) -> None:
        """With `is_single_call`, the binding ends with one call of the library, so no unrecorded change can occur."""
        arguments.check_memory("memory", memory)
        if call_options.dropout_p is not None:
            arguments.check_probability("dropout_p", call_options.dropout_p)
        self.batch_first, self.is_single_call, self.backend = batch_first, is_single_call, backends.backend_name(memory)
        self.call_options = call_options if call_options.values is None else call_options._replace(values=None)
        self.sources = memory, None if call_options.values is memory else call_options.values  # in the caller's layout
        self.like = self.convert_layout(memory.detach())  # for its batch-first shape, its dtype and its device
        if not batch_first:
            call_options = call_options._replace(values=swap_time(call_options.values))
        self.options = arguments.create_attention_options(self.like, call_options, copy=True)
        self._record_versions()

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        self._record_versions()  # a copy's tensors have new version counters

    @property
    def memory(self) -> Tensor:
        return self.sources[0]

    @property
    def values(self) -> Tensor | None:
        """None if they are the memory."""
        return self.sources[1]

    def get_context_size(self) -> int:
        memory, values = self.sources
        return (memory if values is None else values).shape[2]

    def _record_versions(self) -> None:
        self._source_versions = None if torch.compiler.is_compiling() else self._get_versions()

    def _get_versions(self) -> tuple[object, list[int | None]]:
        return cache_validation.get_optimizer_token(), [cache_validation.get_version(tensor) for tensor in self.sources]

    def check_unchanged(self) -> None:
        """Raise if the memory was changed in place, as a reused buffer is, unless an optimizer has stepped."""
        if not torch.compiler.is_compiling():
            now = self._get_versions()
            if (
                self._source_versions is not None
                and self._source_versions[0] is now[0]
                and self._source_versions != now
            ):
                raise RuntimeError("the memory was changed in place after it was bound; bind it again")
            self._source_versions = now

    def convert_layout[Value](self, tensor: Value) -> Value:
        """Convert between the caller's layout and batch-first, in either direction."""
        return tensor if self.batch_first else swap_time(tensor)

    def select(self, indices: Tensor) -> "MemoryBatch":
        return _Selection(self, indices)

    def get_call_keywords(self, mask: Tensor | None = None) -> dict[str, object]:
        """Return the non-default keywords of the unbound call that is equivalent to a step with `mask`."""
        call_options, options = self.call_options, self.options
        mask = None if mask is None else arguments.convert_step_mask(mask, self.like)
        if options.mask is not None:
            mask = options.mask if mask is None else mask & options.mask
        mask = None if mask is None else arguments.mark_step_mask(mask)
        result = call_options._replace(
            values=self.values, lengths=options.lengths, mask=mask, key_padding_mask=None
        )._asdict()
        if options.present is not None and mask is None and call_options.key_padding_mask is None:
            result["mask"] = options.present
        elif options.present is not None:
            result["key_padding_mask"] = ~options.present
        is_default = {"scale": call_options.scale == 1, "need_weights": call_options.need_weights}
        return {name: value for name, value in result.items() if value is not None and not is_default.get(name)}

    def call_layer[Result](
        self, layer: Callable[..., Result], query: Tensor, mask: Tensor | None, **extra_keywords: object
    ) -> Result:
        """Run that unbound call, with each of `extra_keywords` that is not None as a further keyword."""
        keywords = self.get_call_keywords(mask) | {
            name: value for name, value in extra_keywords.items() if value is not None
        }
        with backends.use_backend(self.backend):
            return layer(query, self.memory, **keywords)

    def drop_query_mask(self) -> "MemoryBatch":
        rest = object.__new__(type(self))
        for name in self._SHARED:
            setattr(rest, name, getattr(self, name))
        rest.options = self.options._replace(mask=None)
        return rest


class _Selection(MemoryBatch):
    """A subset of a batch. Its memory, values and window are gathered from the caller's at each access."""

    _SHARED = *MemoryBatch._SHARED[:-1], "_call_options", "_indices"

    def __init__(self, parent: MemoryBatch, indices: Tensor) -> None:
        self.batch_first, self.is_single_call, self.backend = parent.batch_first, parent.is_single_call, parent.backend
        self.sources, self._source_versions = parent.sources, parent._source_versions
        self.like = parent.like.new_empty(()).expand(indices.shape[0], *parent.like.shape[1:])
        self._call_options: CallOptions = (
            parent._call_options if isinstance(parent, _Selection) else parent.call_options
        )
        with torch.inference_mode(False):  # the new binding may be used with gradients later
            self.options = _select_masks(parent.options, indices)
            self._indices: Tensor = parent._indices[indices] if isinstance(parent, _Selection) else indices.clone()

    def _gather(self, source: Tensor) -> Tensor:
        return source.index_select(0 if self.batch_first else 1, self._indices)

    @property
    def memory(self) -> Tensor:
        return self._gather(self.sources[0])

    @property
    def values(self) -> Tensor | None:
        return None if self.sources[1] is None else self._gather(self.sources[1])

    @property
    def call_options(self) -> CallOptions:  # type: ignore[override]
        if (window := self._call_options.window) is None:
            return self._call_options
        return self._call_options._replace(window=window._replace(center=window.center.index_select(0, self._indices)))
