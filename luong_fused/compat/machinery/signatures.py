"""Let a swapped method keep the parameter names and defaults of the user's method."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple


class Signature(NamedTuple):
    """Read from the code object, because `inspect.signature` evaluates annotations, which may fail."""

    names: tuple[str, ...]  # of the positional parameters after `self`
    defaults: dict[str, object]
    other_parameters: tuple[str, ...]  # "*", "**" and the keyword-only names

    def __str__(self) -> str:
        return f"({', '.join((*self.names, *self.other_parameters))})"

    def is_compatible(self, other: "Signature") -> bool:
        return len(self.names) == len(other.names) and self.other_parameters == other.other_parameters

    def find_last_renamed(self, other: "Signature") -> int:
        """Return the position, from 1, of the last parameter whose name differs in `other`, or 0."""
        pairs = enumerate(zip(self.names, other.names, strict=False), 1)
        return max((position for position, (name, other_name) in pairs if name != other_name), default=0)


def get_signature(method: Callable[..., object]) -> Signature:
    function = inspect.unwrap(method)
    code = function.__code__
    names = code.co_varnames[1 : code.co_argcount]
    stars = [star for star, flag in (("*", inspect.CO_VARARGS), ("**", inspect.CO_VARKEYWORDS)) if code.co_flags & flag]
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    return Signature(names, defaults, (*stars, *code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]))


def adapt_signature(method: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    """Return `method` with the signature of `original`, whose parameters have the same positions."""
    signature = get_signature(original)
    names, defaults = signature.names, signature.defaults

    @functools.wraps(original)
    def call_positionally(layer: object, /, *args: object, **kwargs: object) -> object:
        remaining = names[len(args) :]
        if any(name not in kwargs and name not in defaults for name in remaining):
            return original(layer, *args, **kwargs)  # raises its TypeError
        values = [kwargs.pop(name) if name in kwargs else defaults[name] for name in remaining]
        return method(layer, *args, *values, **kwargs)

    # By `repr`, because a default may be a tensor.
    return method if repr(signature) == repr(get_signature(method)) else call_positionally
