"""Detect that a call repeats an earlier one, so that its checks and its plan still apply."""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import cast

import torch
from torch import Tensor

from . import runtime

MAX_CACHED_SHAPES = 4096
_cache_clearers: list[Callable[[], None]] = []


def cache_results[Function: Callable[..., object]](function: Function) -> Function:
    """Keep the results of `function`, which may refer to plans, in a bounded cache until `clear_caches`."""
    cached_function = functools.lru_cache(MAX_CACHED_SHAPES)(function)
    _cache_clearers.append(cached_function.cache_clear)
    return cast(Function, cached_function)


def clear_caches() -> None:
    for clear in _cache_clearers:
        clear()


class CallGuard:
    """The metadata of a call's arguments and the thread's modes. It holds no tensor.

    Create it while `runtime.is_eager` is true for the arguments, of which at least one must be a tensor.
    """

    __slots__ = "_aliases", "_autocast_dtype", "_check_tensors", "_device_type", "_grad_mode", "_is_checked", "_types"

    def __init__(self, arguments: Sequence[object]) -> None:
        self._types = [type(argument) for argument in arguments]
        self._is_checked = [isinstance(argument, Tensor) for argument in arguments]
        # PyTorch's guard rejects a tensor that occurs twice, so a repeat is compared with its first occurrence instead.
        self._aliases, identities = [], [*map(id, arguments)]
        for index in compress(range(len(arguments)), self._is_checked):
            if (first_index := identities.index(identities[index])) != index:
                self._aliases.append((first_index, index))
                self._is_checked[index] = False
        tensors = cast(list[Tensor], [*compress(arguments, self._is_checked)])
        self._check_tensors, self._grad_mode = runtime.create_tensor_guard(tensors), runtime.get_grad_mode()
        self._autocast_dtype = runtime.get_autocast_dtype(tensors[0])
        self._device_type = "" if self._autocast_dtype is None else tensors[0].device.type

    def matches(self, arguments: Sequence[object]) -> bool:
        """Whether each argument has its former type, each tensor its former metadata, and the modes are the same.

        The values of other arguments are not compared. Do not call it while torch.compile traces.
        """
        return (
            [type(argument) for argument in arguments] == self._types
            and self._check_tensors(*compress(arguments, self._is_checked))
            and (not self._aliases or all(arguments[first] is arguments[later] for first, later in self._aliases))
            and runtime.get_grad_mode() == self._grad_mode
            and (self._autocast_dtype is None or torch.get_autocast_dtype(self._device_type) is self._autocast_dtype)
        )
