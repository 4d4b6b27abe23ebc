"""A kernel that does little but reciprocals, to measure the special-function ceiling."""

import triton
import triton.language as tl

from luong_fused.kernels.additive import reciprocal

REPEATS = tl.constexpr(256)


@triton.jit
def chain(values: tl.tensor):  # type: ignore[no-untyped-def]
    pointers = values + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(pointers)
    for _ in tl.static_range(REPEATS):
        x = reciprocal(x + 1)
    tl.store(pointers, x)
