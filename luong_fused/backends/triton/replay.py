"""Record the allocations and launches of a function once, and replay them for other tensors with the same metadata."""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from itertools import starmap
from operator import itemgetter

import torch
from torch import Tensor

from ...core import runtime
from ...kernels.launch import Launcher

# `Launcher.__call__`, or a function that records the launch. The decoder's tensors are then symbolic.
type Launch = Callable[[Launcher, int, Sequence[Tensor | None], Sequence[float]], None]
type Tensors = Sequence[Tensor | None]
type _LaunchArguments = tuple[Launcher, int, Sequence[Tensor | None], Sequence[float]]

MAX_REPLAYS = 32  # of one plan: a scale that changes at every call must not grow the cache
_ALIGNMENT = 16
_get_address = Tensor.data_ptr


class Replay:
    """Each kernel argument is an index into one list: the addresses of inputs, buffers and views, then constants."""

    def __init__(self, inputs: Tensors, launches: Sequence[_LaunchArguments], outputs: Tensors) -> None:
        """Raise KeyError if a kernel is not loaded for direct launches, as under the interpreter."""
        indices = {id(tensor): index for index, tensor in enumerate(inputs) if tensor is not None}
        self._get_inputs, input_count = itemgetter(*indices.values()), len(indices)
        indices = dict(zip(indices, range(input_count), strict=True))
        # A buffer is an output or a kernel's argument before any view of it is.
        used = [*outputs, *[tensor for _, _, tensors, _ in launches for tensor in tensors]]
        buffer_indices: dict[torch.UntypedStorage, int] = {}
        self._allocations, views = [], {}
        for tensor in used:
            if tensor is not None and id(tensor) not in indices:
                if (storage := tensor.untyped_storage()) in buffer_indices:
                    views[id(tensor)] = buffer_indices[storage], tensor.data_ptr() - storage.data_ptr()
                else:
                    indices[id(tensor)] = buffer_indices[storage] = len(indices)
                    self._allocations.append(((*tensor.shape,), tensor.stride(), tensor.dtype))
        self._views = [*views.values()]
        indices.update(zip(views, range(len(indices), len(indices) + len(views)), strict=True))
        self._output_indices = [None if tensor is None else indices[id(tensor)] - input_count for tensor in outputs]

        indices[id(None)] = len(indices)
        self._constants: list[object] = [None]
        self._launches, self._precision = [], None
        for launcher, programs, tensors, numbers in launches:
            kernel, constants = launcher.get_loaded(tensors, numbers)
            start = len(indices) - 1 + len(self._constants)
            self._constants += constants
            get_arguments = itemgetter(
                *map(indices.__getitem__, map(id, tensors)), *range(start, start + len(constants))
            )
            self._launches.append((kernel.run, programs, kernel.fixed, kernel.spread, get_arguments, kernel.owner))
            if self._precision is None and launcher.follows_precision:
                self._precision = torch.backends.cuda.matmul.fp32_precision
        like = self._get_inputs(inputs)[0]
        self._device, self._allocate, self._get_stream = (
            like.get_device(),
            runtime.get_allocator(like.device),
            kernel.current_stream,
        )
        self._get_device = kernel.current_device if self._device >= 0 and torch.cuda.device_count() > 1 else None

    def __call__(self, inputs: Tensors) -> Tensors | None:
        """Return the outputs, or None if the recorded kernels do not apply to these addresses or settings."""
        arguments = [*map(_get_address, self._get_inputs(inputs))]
        if (
            0 in arguments
            or math.gcd(_ALIGNMENT, *arguments) != _ALIGNMENT
            or (self._get_device is not None and self._get_device() != self._device)
            or (self._precision is not None and torch.backends.cuda.matmul.fp32_precision != self._precision)
        ):
            return None
        buffers = [*starmap(self._allocate, self._allocations)]
        arguments += map(_get_address, buffers)
        if self._views:
            arguments += [arguments[index] + offset for index, offset in self._views]
        arguments += self._constants  # type: ignore[arg-type]
        stream = self._get_stream(self._device)
        for run, programs, fixed, spread, get_arguments, _ in self._launches:
            if spread:
                run(programs, 1, 1, stream, *fixed, *get_arguments(arguments))
            else:
                run(programs, 1, 1, stream, *fixed, get_arguments(arguments))
        return [None if index is None else buffers[index] for index in self._output_indices]


class ReplayCache:
    """The replays of one plan, which fixes the shapes and the device. It holds no tensor, and is thread-safe."""

    def __init__(self, outer_launch: Launch | None = None) -> None:
        """With `outer_launch`, nothing is cached: each function is part of an enclosing one, which has the replay."""
        self._outer_launch = outer_launch
        self._replays: dict[Hashable, Replay | None] = {}

    def run(
        self, function: Callable[..., Tensors], args: tuple[object, ...], inputs: Tensors, *key: Hashable
    ) -> tuple[Tensors, Replay | None]:
        """Return `function(launch, *args)`, and its replay if it has one.

        function: it only allocates uninitialized tensors, takes views of them and launches. It returns some of those
            tensors, or None in their place.
        inputs: every tensor in `args` that it may pass to `launch`; at least two.
        key: all else that its allocations and launches depend on, besides the plan and the dtypes of `inputs`.
        """
        if self._outer_launch is not None:
            return function(self._outer_launch, *args), None
        key += tuple([None if tensor is None else tensor.dtype for tensor in inputs])
        replays = self._replays
        if key not in replays:
            return self._record(function, args, inputs, key)
        replay = replays[key]
        return (replay and replay(inputs)) or function(Launcher.__call__, *args), replay

    def _record(
        self, function: Callable[..., Tensors], args: tuple[object, ...], inputs: Tensors, key: Hashable
    ) -> tuple[Tensors, Replay | None]:
        launches: list[_LaunchArguments] = []

        def launch(launcher: Launcher, programs: int, tensors: Tensors, numbers: Sequence[float]) -> None:
            launcher(programs, tensors, numbers)
            if programs:
                launches.append((launcher, programs, tensors, numbers))

        outputs, replay = function(launch, *args), None
        present = [tensor for tensor in inputs if tensor is not None]
        addresses = [*map(_get_address, present)]
        # Kernels that were compiled for unaligned tensors, or a tensor that was passed twice, would not generalize.
        is_aligned = 0 not in addresses and math.gcd(_ALIGNMENT, *addresses) == _ALIGNMENT
        if is_aligned and len({*map(id, present)}) == len(present):
            with contextlib.suppress(KeyError):
                replay = Replay(inputs, launches, outputs) if launches else None
            if len(self._replays) >= MAX_REPLAYS:
                self._replays = {}
            self._replays[key] = replay
        return outputs, replay
