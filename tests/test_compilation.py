"""The real launch code compiles for every listed GPU, and its machine code keeps to the budgets."""

import collections
import functools
import math
from unittest import mock

import pytest
import torch

import luong_fused

from .cases import make_decoder
from .compiler_process import compiling

# A dtype for each architecture. `make test` takes sm_86, which has the least shared memory of NVIDIA's.
DTYPES = {"sm_80": "bfloat16", "sm_86": "float32", "sm_89": "float16", "sm_90": "float64", "sm_100": "bfloat16"}
DTYPES |= {"sm_120": "float32", "gfx942": "float32"}
# Every kernel at its largest tile. The budget tests take all tile sizes, on sm_90.
LARGEST = ((None, 50), (None, 400), (50, 100), (50, 400))


KERNELS = {
    *("step_forward", "reduce_splits", "step_backward", "exponentials", "additive_backward", "sequence_forward"),
    *("row_softmax", "weighted_sum", "value_products", "sequence_backward", "memory_gradient", "location_scores"),
    *("location_context", "location_backward", "history_gradient", "location_memory_gradients", "gemm_epilogue"),
    *("cell_forward", "cell_backward", "split_k_gemm", "copy_steps"),
    *("location_values", "location_features", "filter_gradient"),
}
WITH_TENSOR_CORES = (
    *("sequence_forward dot", "sequence_backward", "value_products", "weighted_sum", "memory_gradient"),
    *("location_scores", "location_backward", "location_memory_gradients", "split_k_gemm", "cell_forward"),
    *("history_gradient", "location_features", "filter_gradient"),
)
MAX_SLOTS = {"sequence_forward additive": 5, "additive_backward": 9}


def _compile_rows(architecture, dtype, width, options, regimes, filters, batches):
    from tools import exercises, kernel_report

    parts = (
        functools.partial(exercises.cores, regimes=regimes or exercises.REGIMES),
        functools.partial(exercises.location, filters=[filters]),
        functools.partial(exercises.decoder, batches=batches),
    )
    rows = list(
        kernel_report.rows(architecture, getattr(torch, dtype), width, options, parts, disassembles=not options)
    )
    expected = KERNELS | ({"accumulate"} if options else set())
    expected -= {"split_k_gemm"} if dtype == "float64" else set()  # its small tiles fill the GPU unsplit
    assert {row.kernel.split()[0] for row in rows} == expected, "a kernel was added, renamed or not reached"
    return rows


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [pytest.param(*case, marks=[pytest.mark.architectures] * (case[0] != "sm_86")) for case in DTYPES.items()],
)
@compiling
def test_every_option_fits_shared_memory_and_registers(architecture, dtype):
    from tools import offline

    for row in _compile_rows(architecture, dtype, 1000, True, LARGEST, (32, 2, 31), [512]):
        assert row.shared <= offline.SHARED_BYTES[architecture] and not row.spilled, row


@pytest.mark.architectures
@pytest.mark.parametrize(("architecture", "dtype"), [case for case in DTYPES.items() if case[0].startswith("sm_")])
@compiling
def test_each_kind_of_loop_compiles_as_one_kernel(architecture, dtype):
    """One that spills or needs too much shared memory takes separate launches: see test_persistent_loop.py."""
    from luong_fused.kernels import persistent_config
    from tools import exercises, offline

    like = {"device": "meta", "dtype": getattr(torch, dtype)}
    location_decoder = make_decoder("both", "L", "context-feeding", width=256).to(**like)
    with (
        mock.patch.object(persistent_config, "MAX_CYCLES_PER_PHASE", math.inf),
        offline.record_launches(architecture),
        offline.record_fused_launches(runs_separately=False) as launches,
    ):
        exercises.decoder(like["dtype"], 256, options=True, batches=[16])
        location_decoder(torch.empty(16, 2, 3, **like), torch.empty(16, 200, 256, **like))[0].sum().backward()
        fits = [(launch.kernel.is_cooperative, launch.fits(architecture)) for launch in launches]
    assert sum(is_loop for is_loop, _ in fits) == 4 and all(is_loop or fit for is_loop, fit in fits), fits


@pytest.mark.parametrize(
    ("dtype", "width", "filters"), [("bfloat16", 500, (10, 1, 201)), ("float32", 512, (1, 1, 1))], ids=str
)
@compiling
def test_budgets(dtype, width, filters):
    rows = _compile_rows("sm_90", dtype, width, False, None, filters, [64])
    vector = 8 if width * getattr(torch, dtype).itemsize % 16 else 16

    def named(name):
        actual = [row for row in rows if row.kernel.startswith(name)]
        assert actual, f"no kernel is called {name}"
        return actual

    for name, most in MAX_SLOTS.items():
        assert all(row.slots <= most for row in named(name)), named(name)
    for name in WITH_TENSOR_CORES:
        assert all(row.tensor_cores for row in named(name)), named(name)
    for name in ("gemm_epilogue", "cell_backward"):  # which may also have nothing to multiply
        assert any(row.tensor_cores for row in named(name)), named(name)
    for row in rows:
        assert row.spilled == 0, row
        # A window starts anywhere, and so may a caller's tensor.
        gathers = row.kernel.startswith(("location_features", "filter_gradient", "copy_steps"))
        assert row.load_bytes >= vector or gathers or row.kernel.endswith(("softmax", "reduce_splits")), row


def _record_launches(call):
    from tools import offline

    with offline.record_launches("sm_90") as launches:
        call()
    return launches


def _create_leaf(*shape):
    return torch.empty(shape, device="meta", requires_grad=True)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("mode", ["bound step", "sequence"])
@compiling
def test_lengths_1_to_512_need_at_most_four_variants(additive, mode):
    def train():
        for length in range(1, 513):
            query = _create_leaf(8, 512) if mode == "bound step" else _create_leaf(8, length, 512)
            step = luong_fused.bind(
                _create_leaf(8, length, 512), _create_leaf(512) if additive else None, lengths=[length] * 8
            )
            step(query)[0].sum().backward()

    variants = collections.defaultdict(set)
    for launch in _record_launches(train):
        variants[launch.name].add(launch.variant)
    counts = {name: len(actual) for name, actual in variants.items()}
    assert counts and max(counts.values()) <= 4, counts


@compiling
def test_a_small_batch_on_a_long_source_fills_the_gpu():
    launches = _record_launches(
        lambda: luong_fused.bind(_create_leaf(8, 2048, 1024))(_create_leaf(8, 1024))[0].sum().backward()
    )
    reading = [x.programs for x in launches if x.name in ("step_forward", "step_backward")]
    assert len(reading) == 3 and min(reading) >= 128, reading


@compiling
def test_float32_gemms_follow_pytorchs_setting():
    def precisions():
        launches = _record_launches(
            lambda: luong_fused.dot_attention(_create_leaf(2, 20, 8), _create_leaf(2, 9, 8))[0].sum().backward()
        )
        return {launch.keywords["PRECISION"] for launch in launches}

    assert precisions() == {"tf32x3"}, precisions()
    previous, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        assert precisions() == {"tf32"}, precisions()
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous
