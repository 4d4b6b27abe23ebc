"""Launch compiled kernels directly. Only this file and launch_sequence.py use Triton's semi-public API.

Triton's own launch binds and classifies every argument, which takes longer than a decoder step's kernel.
Here no number is specialised, so a compiled kernel depends only on the constants, the device, and each
tensor's presence, dtype and 16-byte alignment: the key of `Launcher`.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.driver import DriverBase
from triton.compiler import CompiledKernel
from triton.language.target_info import is_cuda
from triton.runtime import driver

INTERPRETED: bool = triton.knobs.runtime.interpret
NOMINAL_SM_COUNT, NOMINAL_SHARED_MEMORY = 132, 227 << 10  # an H100's, for tensors that are not on a GPU
FOLLOW_PYTORCH_PRECISION = "pytorch's"  # as the constant PRECISION: `get_float32_precision()` at each launch

if INTERPRETED:
    from . import interpreter

    interpreter.install()

_logger = logging.getLogger("luong_fused")
# Two threads that compiled one kernel at once would each load it, and Triton would drop the first.
compile_lock = threading.Lock()


def kernel(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit` for a kernel whose parameters are tensors, then typed numbers, then constants."""
    parameters = inspect.signature(function).parameters
    numbers = [name for name, parameter in parameters.items() if isinstance(parameter.annotation, tl.dtype)]
    return triton.jit(function, do_not_specialize=numbers)


@triton.constexpr_function
def has_ptx() -> bool:
    return not INTERPRETED and is_cuda()


@functools.cache
def get_sm_count(device: int) -> int:
    return NOMINAL_SM_COUNT if device < 0 else torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def get_max_shared_memory(device: int) -> int:
    """Return the bytes of shared memory that one program may use."""
    return NOMINAL_SHARED_MEMORY if device < 0 else driver.active.utils.get_device_properties(device)["max_shared_mem"]


@functools.cache
def _is_nvidia(active_driver: DriverBase) -> bool:
    return active_driver.get_current_target().backend == "cuda"


def is_nvidia_target() -> bool:
    return not INTERPRETED and _is_nvidia(driver.active)


def get_float32_precision() -> str:
    """Three TF32 products keep float32's accuracy. One is used only if PyTorch has been told to use TF32."""
    if not is_nvidia_target():
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def check_device(tensor: Tensor) -> None:
    if not (tensor.is_cuda or INTERPRETED):
        raise ValueError(
            f"backend 'triton' needs tensors on a GPU, got {tensor.device}; "
            "use backend 'torch', or set TRITON_INTERPRET=1 before starting Python"
        )


def count_spills(compiled: CompiledKernel) -> int:
    compiled._init_handles()
    return compiled.n_spills


def get_max_registers(warps: int) -> int:
    """Return the registers per thread that one program can use if it has an SM to itself."""
    return min(255, 65536 // (32 * warps))


@contextlib.contextmanager
def log_compilation(name: str) -> Iterator[None]:
    """Log the block at INFO, since a compilation takes seconds and looks like a hang."""
    _logger.info("compiling %s, unless Triton's cache has it", name)
    start = time.perf_counter()
    yield
    _logger.debug("%s was ready after %.1f s", name, time.perf_counter() - start)


@dataclasses.dataclass(frozen=True)
class PointerType:
    """Stands for a tensor in a compilation."""

    dtype: torch.dtype
    is_aligned: bool  # on 16 bytes

    def data_ptr(self) -> int:
        return 16 if self.is_aligned else 8


class LoadedKernel(NamedTuple):
    """A kernel on one device: run(programs, 1, 1, stream, *fixed, arguments), or with the arguments spread out."""

    current_device: Callable[[], int]
    current_stream: Callable[[int], int]
    run: Callable[..., None]
    fixed: Sequence[object]
    spread: bool
    owner: CompiledKernel  # of the handle among `fixed`, which it unloads when it is destroyed

    def launch(self, programs: int, stream: int, arguments: tuple[object, ...]) -> None:
        if self.spread:
            self.run(programs, 1, 1, stream, *self.fixed, *arguments)
        else:
            self.run(programs, 1, 1, stream, *self.fixed, arguments)


def load_kernel(compiled: CompiledKernel, n_arguments: int) -> LoadedKernel:
    """Skip the Python wrapper of Triton's C launcher, a third of a launch's time, if it only forwards its arguments."""
    wrapper, active = compiled.run, driver.active
    fixed = compiled.function, compiled.packed_metadata, None, None, None
    loaded = LoadedKernel(active.get_current_device, active.get_current_stream, wrapper, fixed, True, compiled)
    if (
        getattr(wrapper, "global_scratch_size", 1)
        or getattr(wrapper, "profile_scratch_size", 1)
        or getattr(wrapper, "gsan_enabled", False)
    ):
        return loaded
    # The arguments that it forwards differ between versions, so record them once.
    passed: list[object] = []
    spy, sentinels = copy.copy(wrapper), tuple(object() for _ in range(n_arguments))
    spy.launch = lambda *args: passed.extend(args)
    spy(5, 1, 1, 7, *fixed, *sentinels)
    if passed[:4] == [5, 1, 1, 7] and passed[-1] == sentinels:
        return loaded._replace(run=wrapper.launch, fixed=tuple(passed[4:-1]), spread=False)
    if passed[:4] == [5, 1, 1, 7] and tuple(passed[-n_arguments:]) == sentinels:
        return loaded._replace(run=wrapper.launch, fixed=tuple(passed[4:-n_arguments]))
    return loaded


type _LaunchKey = tuple[*tuple[object, ...], int]  # ends with the device


class Launcher:
    """One kernel with its constants fixed. Safe to share between threads and streams."""

    def __init__(self, function: triton.JITFunction, warps: int, stages: int, **constants: object) -> None:
        if "program" in function.arg_names:  # also a device function; as a kernel it reads `tl.program_id`
            constants["program"] = None
        self.function, self.warps, self.stages, self.constants = function, warps, stages, constants
        self.follows_precision = constants.get("PRECISION") == FOLLOW_PYTORCH_PRECISION
        self._constant_values = tuple(constants[name] for name in function.arg_names if name in constants)
        self._loaded: dict[_LaunchKey, LoadedKernel] = {}

    def get_size(self, name: str) -> int:
        """Return the integer constant `name`."""
        return cast(int, self.constants[name])

    def get_keywords(self) -> dict[str, object]:
        """Return the constants and the options that Triton would be given now."""
        precision = {"PRECISION": get_float32_precision()} if self.follows_precision else {}
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return self.constants | precision | options

    def get_constant_values(self) -> tuple[object, ...]:
        """Return the constants that Triton would be given now, in the order of the kernel's parameters."""
        keywords = self.get_keywords()
        return tuple(keywords[name] for name in self.function.arg_names if name in keywords)

    def get_number_types(self) -> tuple[str, ...]:
        return tuple(parameter.annotation_type for parameter in self.function.params if parameter.do_not_specialize)

    def compile(
        self, arguments: Sequence[object], spills: Callable[[CompiledKernel], int] = count_spills
    ) -> CompiledKernel:
        """Return the compiled kernel for `arguments`, from Triton's cache if it is there."""
        with log_compilation(self.function.__name__):
            compiled = self.function.warmup(*arguments, grid=(1,), **self.get_keywords())
            if is_nvidia_target() and spills(compiled):
                # ptxas spills a few registers to reach a round number of them, unless it is told how many it may use.
                limit = get_max_registers(self.warps)
                compiled = self.function.warmup(*arguments, grid=(1,), **self.get_keywords(), maxnreg=limit)
        return compiled

    def __call__(self, programs: int, tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> None:
        """Run `programs` programs on the current stream of the first tensor's device."""
        if not programs:
            return
        arguments, key = self._classify(tensors, numbers)
        loaded, device = self._loaded.get(key), key[-1]
        if loaded is None or loaded.current_device() != device:
            check_device(cast(Tensor, tensors[0]))
            with torch.cuda.device(device):  # does nothing for -1
                if is_nvidia_target():
                    if loaded is None:
                        with compile_lock:
                            loaded = self._loaded[key] = load_kernel(self.compile((*tensors, *numbers)), len(arguments))
                    loaded.launch(programs, loaded.current_stream(device), tuple(arguments))
                else:
                    # For AMD GPUs Triton also specialises on the size of a tensor's storage, which the key lacks.
                    self.function[(programs,)](*tensors, *numbers, **self.get_keywords())
        elif loaded.spread:
            loaded.run(programs, 1, 1, loaded.current_stream(device), *loaded.fixed, *arguments)
        else:
            loaded.run(programs, 1, 1, loaded.current_stream(device), *loaded.fixed, tuple(arguments))

    def get_loaded(
        self, tensors: Sequence[Tensor | None], numbers: Sequence[float]
    ) -> tuple[LoadedKernel, list[object]]:
        """Return the kernel of an earlier launch and its arguments after `tensors`, or raise KeyError."""
        return self._loaded[self._classify(tensors, ())[1]], [*numbers, *self._constant_values]

    def _classify(self, tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> tuple[list[object], _LaunchKey]:
        """Return the arguments and the key. Tensors become addresses, or Triton would query the driver for each."""
        arguments: list[object] = [*tensors, *numbers, *self._constant_values]
        device = tensors[0].get_device()  # type: ignore[union-attr]  # the first is never None
        kinds: list[object] = [*tensors, self.follows_precision and get_float32_precision(), device]
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                arguments[index] = address = tensor.data_ptr()
                kinds[index] = (tensor.dtype, "unaligned") if address & 15 else tensor.dtype
                if not address and tensor.numel():
                    name = self.function.arg_names[index]
                    raise ValueError(f"{name} has no storage for a kernel to read: it may be freed, sharded or fake")
        return arguments, tuple(kinds)  # type: ignore[return-value]
