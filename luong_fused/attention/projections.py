"""A score as projections and a score kernel: general is one and the dot kernel; concat is two and the additive."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..core.arguments import cast, check_location, check_memory, check_operand, check_query
from ..core.named_tuples import allow_graph_breaks
from ..core.options import AttentionOptions, Location, compute_valid_mask
from ..core.padding import ensure_finite_padding


def project_rows(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if rows.dim() == 3 and not torch.compiler.is_compiling() and rows.stride(0) < rows.stride(1):
        return linear(rows.transpose(0, 1), weight, bias).transpose(0, 1)  # time-first: multiplied without a copy
    return linear(rows, weight, bias)


def add_zero_gradient(tensor: Tensor, bias: Tensor | None) -> Tensor:
    """Make `tensor` depend on a `bias` that cancels in the softmax: DDP needs a gradient for every parameter."""
    return tensor if bias is None else tensor + (0 * bias).sum()


@allow_graph_breaks
class Projections(NamedTuple):
    """The score kernel reads `linear(query, query_weight)` and `linear(memory, key_weight, key_bias)`."""

    query_weight: Tensor | None = None
    key_weight: Tensor | None = None
    key_bias: Tensor | None = None
    v: Tensor | None = None  # with it, the score is additive
    location: Location | None = None
    make_keys: Callable[[], Tensor] | None = None  # for keys that are no linear map of the memory; needs `v`
    key_function: Callable[[Tensor], Tensor] | None = None  # likewise, of the memory with zeros at its padding

    def check(self, memory: Tensor) -> int:
        """Check that they apply to `memory`, and return the width that queries must have."""
        width = memory.shape[2] if self.make_keys is None or self.v is None else self.v.shape[0]
        if self.key_function is not None:  # the width of its result is checked when it is called
            return width
        if self.key_weight is not None:
            check_operand("weight", self.key_weight, memory, ("any", width))
            width = self.key_weight.shape[0]
        if self.key_bias is not None:
            check_operand("bias", self.key_bias, memory, (width,))
        if self.v is not None:
            check_operand("v", self.v, memory, (width,))
        if self.location is not None:
            if self.v is None:
                raise ValueError("location belongs to the additive score, and needs v, got None")
            check_location(self.location, memory, width)
        if self.query_weight is not None:
            check_operand("weight", self.query_weight, memory, (width, "any"))
            width = self.query_weight.shape[1]
        return width

    def _cast(self, autocast: torch.dtype) -> "Projections":
        """`linear` casts the key weight itself, and autocast caches that."""
        query_weight, v = (None if tensor is None else cast(tensor, autocast) for tensor in (self.query_weight, self.v))
        location = self.location and Location(*(cast(tensor, autocast) for tensor in self.location))
        return Projections(query_weight, self.key_weight, self.key_bias, v, location, self.make_keys, self.key_function)

    def query(self, query: Tensor) -> Tensor:
        return query if self.query_weight is None else project_rows(query, self.query_weight)

    def apply(
        self, memory: Tensor, values: Tensor | None, options: AttentionOptions, autocast: torch.dtype | None
    ) -> tuple["Projections", Tensor, Tensor | None]:
        """Return these projections, the keys, and the values (None if they are the keys), cast for `autocast`."""
        projections, sources, values = self, memory, None if values is memory else values
        if autocast is not None:
            projections, memory = self._cast(autocast), cast(memory, autocast)
            values = None if values is None else cast(values, autocast)
        if self.make_keys is not None:
            return projections, self.make_keys(), memory if values is None else values
        if self.key_function is not None:
            present = compute_valid_mask(options, memory.shape[1])
            keys = cast(
                self.key_function(sources if present is None else sources.where(present.unsqueeze(2), 0)), autocast
            )
            projections._replace(key_function=None).check(keys)
            return projections, keys, memory if values is None else values
        if self.key_weight is None:
            return projections, memory, values
        # A NaN in the padding stays in its own row of the keys. Only the weight's gradient would mix it in.
        rows = (
            ensure_finite_padding(memory, options)
            if self.key_weight.requires_grad and torch.is_grad_enabled()
            else memory
        )
        return projections, project_rows(rows, self.key_weight, self.key_bias), memory if values is None else values


class ScoreParameters(NamedTuple):
    """A score as the caller gave it."""

    name: str  # "dot", "general", "concat" or "additive"
    weight: Tensor | None = None
    v: Tensor | None = None
    bias: Tensor | None = None
    location: Location | None = None

    def check(self, query: Tensor, memory: Tensor) -> None:
        """Check the query, the memory and the parameters against each other."""
        check_memory("keys" if self.name == "additive" else "memory", memory)
        width = memory.shape[2]
        check_query(query, memory, width if self.name in ("dot", "additive") else "width")
        if self.name == "general":
            check_operand("weight", self.weight, memory, (query.shape[-1], width))
        elif self.name == "concat":
            check_operand("weight", self.weight, memory, ("attention width", query.shape[-1] + width))
            assert self.weight is not None
            width = self.weight.shape[0]
        if self.name in ("concat", "additive"):
            check_operand("v", self.v, memory, (width,))
        if self.bias is not None:
            check_operand("bias", self.bias, memory, (width,))
        if self.location is not None:
            check_location(self.location, memory, width)

    def create_projections(self, memory: Tensor, query: Tensor | None) -> Projections:
        """With `query` None, the general score projects the memory."""
        if self.weight is None:
            return _NO_PROJECTIONS if self.v is None else Projections(v=self.v, location=self.location)
        if self.v is None:
            return general(self.weight, memory, query)
        return concat(self.weight, self.v, self.bias, self.weight.shape[1] - memory.shape[2], self.location)


_NO_PROJECTIONS = Projections()


def general(weight: Tensor, memory: Tensor, query: Tensor | None) -> Projections:
    """q · (W m) = (q W) · m: project the side with fewer rows. `query` is None when the memory is being bound."""
    if query is None or (query.dim() == 3 and not torch.compiler.is_compiling() and query.shape[1] > memory.shape[1]):
        return Projections(key_weight=weight)
    return Projections(query_weight=weight.T)


def concat(
    weight: Tensor, v: Tensor, bias: Tensor | None, query_width: int, location: Location | None = None
) -> Projections:
    """W [q; m] + b = Wq q + (Wm m + b)"""
    return Projections(weight[:, :query_width], weight[:, query_width:], bias, v, location)
