"""Construct named tuples quickly, or in a way that torch.compile can follow."""

import functools
from collections.abc import Callable, Iterable


def get_constructor[Fields: tuple[object, ...]](cls: type[Fields]) -> Callable[[Iterable[object]], Fields]:
    """Return an unchecked `cls._make`, which takes half the time of `cls(...)`. torch.compile cannot trace it."""
    return functools.partial(tuple.__new__, cls)


def allow_graph_breaks[Fields: tuple[object, ...]](cls: type[Fields]) -> type[Fields]:
    """Make `_replace` call the constructor. Otherwise PyTorch 2.11 empties its result when a graph ends."""
    cls._make = classmethod(lambda cls, fields: cls(*fields))  # type: ignore[attr-defined]
    return cls
