"""Run the same launches for each step of a loop: one by one, or as the phases of `persistent.run_phases`.

The buffers arrive as addresses, so a step makes no PyTorch call. Where kernels do not take addresses (in the
interpreter, on other GPUs than NVIDIA's, and for meta tensors), each is a tensor with its entries along the first axis.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import mangle_type

from . import launch
from .config import cache_results
from .launch import Launcher, LoadedKernel, PointerType
from .persistent import Pointer, run_phases
from .persistent_config import select_num_warps

# A launch of more steps could outlast a display's watchdog.
MAX_STEPS_PER_LAUNCH = 256

type Buffers = Sequence[int] | Sequence[Tensor]
type Substitute = tuple[int, Callable[[int], None]]  # a phase's index, and a function of the step that does its work


class Phase(NamedTuple):
    launcher: Launcher
    pointers: tuple[Pointer | None, ...]


class BufferType(NamedTuple):
    dtype: torch.dtype
    has_aligned_steps: bool  # whether its entries lie a multiple of 16 bytes apart


class FusedKernel:
    """`run_phases` for one list of phases. No number is specialised, so one compiled kernel serves every length."""

    def __init__(self, phases: tuple[Phase, ...], is_cooperative: bool) -> None:
        self.phases, self.is_cooperative = phases, is_cooperative
        self.name = f"run_phases({', '.join(phase.launcher.function.__name__ for phase in phases)})"
        self.warps = select_num_warps([phase.launcher for phase in phases])
        self.follows_precision = any(phase.launcher.follows_precision for phase in phases)
        self.constants = self.get_constants()  # for a compiled kernel, which reads only their structure
        self.loaded: dict[tuple[object, ...], LoadedKernel | str] = {}  # a string says why it cannot run

    def get_constants(self) -> tuple[object, ...]:
        """Return the last four arguments of `run_phases`."""
        launchers = [phase.launcher for phase in self.phases]
        return (
            tuple(launcher.function for launcher in launchers),
            tuple(phase.pointers for phase in self.phases),
            tuple(launcher.get_constant_values()[:-1] for launcher in launchers),
            len(launchers),
        )

    def compile(self, types: Sequence[PointerType]) -> triton.compiler.CompiledKernel:
        index_of = run_phases.arg_names.index
        constants: dict[tuple[int, ...], object] = {}
        attributes = {}
        for index, pointer in enumerate(types):
            if pointer.is_aligned:
                attributes[index_of("buffers"), index] = [["tt.divisibility", 16]]
                attributes[index_of("step_strides"), index] = [["tt.divisibility", 16 // pointer.dtype.itemsize]]

        def declare(value: object, *path: int) -> object:
            """Register each leaf of a constant on its own, so that Triton's cache key covers a function's source."""
            if type(value) is tuple:
                return tuple(declare(part, *path, index) for index, part in enumerate(value))
            constants[path] = value
            return "constexpr"

        signature = [
            "*i32" if self.is_cooperative else declare(None, index_of("counter")),
            *["i32"] * 3,
            tuple(map(mangle_type, types)),
            ("i64",) * len(types),
            ("i32",) * len(self.phases),
            tuple(phase.launcher.get_number_types() for phase in self.phases),
        ]
        signature += [declare(value, index) for index, value in enumerate(self.get_constants(), len(signature))]
        options = {
            "num_warps": self.warps,
            "num_stages": max(phase.launcher.stages for phase in self.phases),
            "enable_fp_fusion": True,
            "launch_cooperative_grid": self.is_cooperative,
            # Otherwise ptxas spills to gain occupancy, although each program of a loop has an SM to itself.
            "maxnreg": launch.get_max_registers(self.warps),
        }
        source = ASTSource(run_phases, dict(zip(run_phases.arg_names, signature, strict=True)), constants, attributes)
        with launch.log_compilation(self.name):
            return triton.compile(source, options=options)

    def load(self, types: Sequence[PointerType]) -> LoadedKernel | str:
        """Return the kernel on the current device, or the reason why it does not fit there."""
        try:
            compiled = self.compile(types)
            if launch.count_spills(compiled):
                return "its phases together spill registers"
        except OutOfResources as error:
            return f"its phases together need too much {error.name}"
        return launch.load_kernel(compiled, len(run_phases.arg_names))


get_fused_kernel = cache_results(FusedKernel)


@cache_results
def _get_static_key(device: int, buffer_types: tuple[BufferType, ...]) -> object:
    """Return one token for equal arguments, which is faster to hash than they are."""
    return object()


class LaunchSequence:
    """It holds no tensor, and is safe to share between threads and streams. The buffers' device must be current."""

    def __init__(
        self,
        phases: tuple[Phase, ...],
        program_counts: tuple[int, ...],
        numbers: tuple[tuple[float, ...], ...],
        buffer_types: tuple[BufferType, ...],
        step_strides: tuple[int, ...],
        device: int,
        is_cooperative: bool,
    ) -> None:
        """Without `is_cooperative`, the phases must be independent of each other, and there is one step."""
        self.phases, self.program_counts, self.numbers = phases, program_counts, numbers
        self.buffer_types, self.step_strides, self.device = buffer_types, step_strides, device
        self.fused = get_fused_kernel(phases, is_cooperative)
        self._grid_size = max(program_counts)
        if is_cooperative:  # one program per SM is always resident
            self._grid_size = 1 if launch.INTERPRETED else min(self._grid_size, launch.get_sm_count(device))
        # The distinct pointer arguments, and for each phase a function that selects its own from them and a None.
        self._pointers = list(dict.fromkeys(pointer for phase in phases for pointer in phase.pointers if pointer))
        positions = {pointer: position for position, pointer in enumerate([*self._pointers, None])}
        self._selectors = [operator.itemgetter(*map(positions.get, phase.pointers)) for phase in phases]
        self._byte_strides = [
            stride * kind.dtype.itemsize for stride, kind in zip(step_strides, buffer_types, strict=True)
        ]
        self._static_key = _get_static_key(device, buffer_types)
        self._loaded: dict[tuple[object, ...], list[tuple[LoadedKernel, tuple[object, ...]]]] = {}

    def replace_sizes(self, program_counts: tuple[int, ...], numbers: tuple[tuple[float, ...], ...]) -> Self:
        """Return a copy of a sequence that is not cooperative, with these sizes."""
        sequence = object.__new__(type(self))
        sequence.__dict__.update(
            self.__dict__, program_counts=program_counts, numbers=numbers, _grid_size=max(program_counts), _loaded={}
        )
        return sequence

    def _get_key(self, addresses: Sequence[int]) -> tuple[object, ...]:
        are_aligned = math.gcd(16, *addresses) == 16
        alignments = () if are_aligned else [not address & 15 for address in addresses]
        return self._static_key, self.fused.follows_precision and torch.backends.cuda.matmul.fp32_precision, *alignments

    def _get_pointer_types(self, addresses: Sequence[int]) -> list[PointerType]:
        pairs = zip(self.buffer_types, addresses, strict=True)
        return [PointerType(kind.dtype, kind.has_aligned_steps and not address & 15) for kind, address in pairs]

    def run_fused(self, buffers: Buffers, steps: range, counter: int | Tensor | None) -> str | None:
        """Run at most MAX_STEPS_PER_LAUNCH `steps` as one launch. If that is not possible, return the reason."""
        if not self._grid_size:
            return None
        sizes = steps.start, steps.step, len(steps)
        arguments = counter, *sizes, tuple(buffers), self.step_strides, self.program_counts, self.numbers
        if type(buffers[0]) is not int:
            if not launch.INTERPRETED:
                return "its tensors are not on an NVIDIA GPU"
            run_phases[(self._grid_size,)](*arguments, *self.fused.get_constants())
            return None
        key = self._get_key(buffers)  # type: ignore[arg-type]
        if (loaded := self.fused.loaded.get(key)) is None:
            with launch.compile_lock:
                loaded = self.fused.loaded[key] = self.fused.load(self._get_pointer_types(buffers))  # type: ignore[arg-type]
        if isinstance(loaded, str):
            return loaded
        try:
            loaded.launch(self._grid_size, loaded.current_stream(self.device), (*arguments, *self.fused.constants))
        except RuntimeError as error:
            # As under MPS, where fewer SMs may be available. Any other error recurs in the separate launches.
            self.fused.loaded[key] = reason = f"the driver refused its cooperative launch: {error}"
            return reason
        return None

    def run_separately(self, buffers: Buffers, steps: range, substitute: Substitute | None = None) -> None:
        """Launch each phase of each of `steps` as a kernel of its own, except the one that `substitute` replaces."""
        replaced_index, run_substitute = substitute or (-1, None)
        if not isinstance(buffers[0], int):
            for step in steps:
                entries = [*(_select_entry(buffers, pointer, step) for pointer in self._pointers), None]  # type: ignore[arg-type]
                for index, phase in enumerate(self.phases):
                    if index == replaced_index and run_substitute is not None:
                        run_substitute(step)
                    else:
                        phase.launcher(self.program_counts[index], self._selectors[index](entries), self.numbers[index])
            return
        key = self._get_key(buffers)  # type: ignore[arg-type]
        if (kernels := self._loaded.get(key)) is None:
            kernels = self._loaded[key] = self._load_phases(self._get_pointer_types(buffers))  # type: ignore[arg-type]
        launches = list(zip(kernels, self.program_counts, self._selectors, strict=True))
        stream, strides = kernels[0][0].current_stream(self.device), self._byte_strides
        for step in steps:
            addresses = [
                buffers[index] + ((step + shift) % period if period else step + shift) * strides[index]
                for index, shift, period in self._pointers
            ] + [None]
            for index, ((loaded, numbers_and_constants), program_count, select) in enumerate(launches):
                if index == replaced_index and run_substitute is not None:
                    run_substitute(step)
                elif program_count:
                    loaded.launch(program_count, stream, select(addresses) + numbers_and_constants)

    def _load_phases(self, types: Sequence[PointerType]) -> list[tuple[LoadedKernel, tuple[object, ...]]]:
        key = self.device, launch.get_float32_precision()
        return [
            (
                _load_phase(launcher, tuple(pointer and types[pointer.buffer_index] for pointer in pointers), *key),
                (*numbers, *launcher.get_constant_values()),
            )
            for (launcher, pointers), numbers in zip(self.phases, self.numbers, strict=True)
        ]


def _select_entry(buffers: Sequence[Tensor], pointer: Pointer, step: int) -> Tensor:
    buffer, (_, shift, period) = buffers[pointer.buffer_index], pointer
    return buffer if period == 1 else buffer[(step + shift) % period if period else step + shift]


@cache_results
def _load_phase(launcher: Launcher, types: tuple[PointerType | None, ...], device: int, precision: str) -> LoadedKernel:
    """`device` is the current one and `precision` PyTorch's present setting: both are part of the cache key."""
    numbers = [0.0 if number_type.startswith("f") else 0 for number_type in launcher.get_number_types()]
    with launch.compile_lock:
        return launch.load_kernel(launcher.compile((*types, *numbers)), len(launcher.function.arg_names))
