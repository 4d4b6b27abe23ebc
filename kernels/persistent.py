"""A persistent kernel: the kernels of a decoder step run as its phases, with a grid barrier after each.

Each phase is a kernel called as a device function, so its arithmetic is written once. The programs of a phase are
distributed over the resident programs with a stride of `tl.num_programs`.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Pointer(NamedTuple):
    """A pointer argument of a phase. At step `t` it is the entry `t + shift` of the buffer `buffer_index`."""

    buffer_index: int
    shift: int = 0
    period: int = 1  # the entries wrap around after this many; 0: they do not wrap


@triton.jit
def synchronize_grid(counter: tl.tensor, target: tl.tensor):
    """Wait until `counter` reaches `target`. Every program must be resident, which a cooperative launch guarantees."""
    tl.debug_barrier()
    tl.atomic_add(counter, 1, sem="release", scope="gpu")
    while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < target:
        pass
    tl.debug_barrier()


@triton.jit
def _locate_entry(buffers: tl.tuple, step_strides: tl.tuple, step: tl.tensor, POINTER: tl.constexpr) -> tl.tensor:
    pointer = buffers[POINTER.buffer_index]
    if POINTER.period == 0:
        pointer += (step + POINTER.shift).to(tl.int64) * step_strides[POINTER.buffer_index]
    elif POINTER.period > 1:
        pointer += ((step + POINTER.shift) % POINTER.period).to(tl.int64) * step_strides[POINTER.buffer_index]
    return pointer


@triton.jit
def _run_phase(
    buffers: tl.tuple, step_strides: tl.tuple, step: tl.tensor, program_count: tl.tensor, numbers: tl.tuple,
    FUNCTION: tl.constexpr, POINTERS: tl.constexpr, CONSTANTS: tl.constexpr,
):
    pointers = [None if ENTRY is None else _locate_entry(buffers, step_strides, step, ENTRY) for ENTRY in POINTERS]
    # Not pipelined: no load may move above a barrier.
    for program in tl.range(tl.program_id(0), program_count, tl.num_programs(0), num_stages=1, disable_licm=True):
        FUNCTION(*pointers, *numbers, *CONSTANTS, tl.cast(program, tl.int32))  # the interpreter has a plain int
        tl.debug_barrier()  # the next program reuses the shared memory


@triton.jit
def run_phases(
    counter: tl.tensor, first_step: tl.tensor, direction: tl.tensor, step_count: tl.tensor,
    buffers: tl.tuple, step_strides: tl.tuple, program_counts: tl.tuple, numbers: tl.tuple,
    FUNCTIONS: tl.constexpr, POINTERS: tl.constexpr, CONSTANTS: tl.constexpr, PHASE_COUNT: tl.constexpr,
):
    """Run `step_count` steps. `counter` starts at zero; without one, the phases must be independent of each other.

    `program_counts`, `numbers`, `FUNCTIONS`, `POINTERS` and `CONSTANTS` have one entry per phase.
    """
    target = 0
    # Neither loop hoists its invariants: those of all the phases would be in registers at once, and spill.
    for iteration in tl.range(0, step_count, num_stages=1, disable_licm=True):
        for phase in tl.static_range(PHASE_COUNT):
            _run_phase(
                buffers, step_strides, first_step + iteration * direction, program_counts[phase], numbers[phase],
                FUNCTIONS[phase], POINTERS[phase], CONSTANTS[phase],
            )
            if counter is not None:
                target += tl.num_programs(0)
                synchronize_grid(counter, target)
