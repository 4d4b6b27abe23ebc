"""Run the real launch code for a GPU that is not there, compile what it launches, and read the machine code."""

import collections
import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

import luong_fused
from luong_fused.kernels import config, gemm_config, launch
from luong_fused.kernels.launch import Launcher, PointerType
from luong_fused.kernels.launch_sequence import FusedKernel, LaunchSequence

# The shared memory that one program may use. An offline compile does not check it.
SHARED_BYTES = {
    "sm_80": 163 << 10,
    "sm_86": 99 << 10,
    "sm_89": 99 << 10,
    "sm_90": 227 << 10,
    "sm_100": 227 << 10,
    "sm_120": 99 << 10,
    "gfx942": 64 << 10,
}


class _AbsentDriver:
    def __init__(self, architecture: str) -> None:
        nvidia = architecture.startswith("sm_")
        self.target = GPUTarget("cuda", int(architecture[3:]), 32) if nvidia else GPUTarget("hip", architecture, 64)

    def get_current_target(self) -> GPUTarget:
        return self.target

    get_current_device = get_current_target  # Triton keeps one kernel cache per device

    def get_current_stream(self, device: object) -> int:
        return 0


def _read_binary(compiled: CompiledKernel, tool: triton.knobs.NvidiaTool, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.run([tool.path, option, cubin.name], capture_output=True, text=True, check=True).stdout


def resources(compiled: CompiledKernel) -> tuple[int, int]:
    """Registers, and bytes spilled."""
    usage = _read_binary(compiled, triton.knobs.nvidia.cuobjdump, "-res-usage")
    registers, spilled = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(spilled)


class Launch(NamedTuple):
    launcher: Launcher
    programs: int
    tensors: Sequence[Tensor | None]
    numbers: Sequence[float]
    keywords: dict[str, object]

    @property
    def name(self) -> str:
        return self.launcher.function.__name__

    @property
    def variant(self) -> tuple[object, ...]:
        """Equal for launches that share a compiled kernel, given aligned tensors."""
        dtypes = tuple(None if tensor is None else tensor.dtype for tensor in self.tensors)
        return self.name, *self.keywords.items(), dtypes

    def compile(self) -> CompiledKernel:
        """Call it inside `record_launches`."""
        return self.launcher.compile((*self.tensors, *self.numbers), lambda compiled: resources(compiled)[1])


@contextlib.contextmanager
def record_launches(architecture: str) -> Iterator[list[Launch]]:
    """Collect what the block's calls would launch on `architecture`. Pass them meta tensors."""
    launches: list[Launch] = []

    def record(launcher: Launcher, programs: int, tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> None:
        if programs:
            launches.append(Launch(launcher, programs, tensors, numbers, launcher.get_keywords()))

    with (
        mock.patch.object(driver, "_active", _AbsentDriver(architecture)),
        mock.patch.object(Launcher, "__call__", record),
        mock.patch.object(launch, "check_device", lambda tensor: None),
        mock.patch.object(gemm_config, "get_max_shared_memory", lambda device: SHARED_BYTES[architecture]),
        luong_fused.use_backend("triton"),
    ):
        config.clear_launcher_caches()  # their tiles may follow the architecture
        try:
            yield launches
        finally:
            config.clear_launcher_caches()


class FusedLaunch(NamedTuple):
    kernel: FusedKernel
    types: tuple[PointerType, ...]

    def fits(self, architecture: str) -> bool:
        """Return whether it runs as one launch there, without spills. Call it inside `record_launches`."""
        compiled = self.kernel.compile(self.types)
        return compiled.metadata.shared <= SHARED_BYTES[architecture] and not resources(compiled)[1]


@contextlib.contextmanager
def record_fused_launches(runs_separately: bool = True) -> Iterator[list[FusedLaunch]]:
    """Inside `record_launches`, collect the persistent kernels and, with `runs_separately`, their phases."""
    launches: list[FusedLaunch] = []

    def record(sequence: LaunchSequence, *_: object) -> str | None:
        types = tuple(PointerType(*buffer_type) for buffer_type in sequence.buffer_types)
        launches.append(FusedLaunch(sequence.fused, types))
        return "it is being recorded" if runs_separately else None

    with mock.patch.object(LaunchSequence, "run_fused", record):
        yield launches


class MachineCode:
    """What NVIDIA's tools say about one compiled kernel."""

    def __init__(self, compiled: CompiledKernel) -> None:
        self.shared: int = compiled.metadata.shared
        self.threads: int = 32 * compiled.metadata.num_warps
        self.registers, self.spilled = resources(compiled)

        self.opcodes: list[str] = []
        labels, loops = {}, []
        for line in _read_binary(compiled, triton.knobs.nvidia.nvdisasm, "-c").splitlines():
            if label := re.match(r"(\.L_\w+):", line):
                labels[label[1]] = len(self.opcodes)
            elif instruction := re.search(r"/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)", line):
                self.opcodes.append(instruction[1])
                if (jump := re.search(r"BRA.*\((\.L_\w+)\)", line)) and jump[1] in labels:
                    loops.append((labels[jump[1]], len(self.opcodes)))
        self.inner_loops = [
            collections.Counter(self.opcodes[start:end])
            for start, end in loops
            if not any(start <= other[0] and other[1] <= end and other != (start, end) for other in loops)
        ]

    @property
    def uses_tensor_cores(self) -> bool:
        return any("MMA" in opcode.split(".")[0] for opcode in self.opcodes)

    @property
    def widest_load(self) -> int:
        """In bytes per thread, from global memory."""
        loads = [opcode.split(".") for opcode in self.opcodes if opcode.startswith("LDG") and opcode != "LDGDEPBAR"]
        sizes = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}
        return max((next((sizes[part] for part in parts if part in sizes), 4) for parts in loads), default=0)

    def slots(self, elements: int, factored: bool) -> float:
        """Issue slots per element in the longest inner loop, or the factored additive one, which covers `elements`.

        A multiprocessor issues 128 lanes a clock, but only 16 of special functions: those count eightfold.
        """
        loops = [loop for loop in self.inner_loops if not factored or loop["MUFU.RCP"] > 4 * loop["MUFU.EX2"]]
        loop = max(loops, key=lambda loop: loop.total())
        return max(loop.total(), 8 * (loop["MUFU.RCP"] + loop["MUFU.EX2"])) * self.threads / elements
