"""Detect any change to a tree of modules in less time than it takes to check them and read their parameters again."""

from collections.abc import Iterable, Sequence, Sized
from itertools import repeat
from operator import getitem, is_

from torch import Tensor, nn

from . import runtime

_IGNORED_ATTRIBUTES = vars(nn.Module()).keys() - {"training", *runtime.MODULE_TABLES}  # no call reads them


class ModuleSnapshot:
    """The classes of `modules` and the identities of their attributes, parameters, children and hooks.

    It keeps all of those alive. It does not cover a tensor's values or metadata, nor the items of a mutable attribute.
    """

    def __init__(self, modules: Iterable[nn.Module], parameters: Iterable[Tensor | None]) -> None:
        """A tensor attribute that is not among `parameters` is taken for state, and may be replaced."""
        self._modules, parameter_identities = [*modules], {*map(id, parameters)}
        self._types = [*map(type, self._modules)]
        self._subclasses = [cls for cls in {*self._types} if not cls.__module__.startswith("torch.")]
        self._methods = self._list_methods()
        tables = [
            *runtime.GLOBAL_HOOKS,
            *(vars(each)[name] for each in self._modules for name in runtime.MODULE_TABLES),
        ]
        entries = [(table, key) for table in tables if table for key, _ in table.items()]
        for attributes in map(vars, self._modules):
            tables.append(attributes)
            entries += [
                (attributes, name)
                for name, value in attributes.items()
                if name not in _IGNORED_ATTRIBUTES
                and (id(value) in parameter_identities or not isinstance(value, Tensor))
            ]
        self._tables: Sequence[Sized] = tables
        self._sizes = [*map(len, tables)]
        self._owners, self._keys = [table for table, _ in entries], [key for _, key in entries]
        self._values = [*map(getitem, self._owners, self._keys)]

    def _list_methods(self) -> list[object]:
        return [*map(getattr, self._subclasses, repeat("forward")), *map(getattr, self._subclasses, repeat("__call__"))]

    def is_valid(self) -> bool:
        """Whether nothing has been added, removed or replaced. Do not call it while torch.compile traces."""
        try:
            return (
                [*map(len, self._tables)] == self._sizes
                and all(map(is_, map(getitem, self._owners, self._keys), self._values))
                and [*map(type, self._modules)] == self._types
                and self._list_methods() == self._methods
            )
        except KeyError:
            return False
