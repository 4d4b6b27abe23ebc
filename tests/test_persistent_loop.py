"""A decoder's loop as one launch, through Triton's real launcher and a driver that only watches."""

import contextlib
import ctypes
import logging
import math
from unittest import mock

import pytest
import torch

from .cases import Allocations, make_decoder
from .compiler_process import compiling
from .test_launch import fake_gpu, pytestmark  # noqa: F401


def train(decoder, step_count):
    inputs, memory = torch.zeros(4, step_count, 3), torch.zeros(4, 16, 16, requires_grad=True)
    outputs = decoder(inputs, memory)[0]
    torch.autograd.grad(outputs, [memory, *decoder.parameters()], outputs)


def count_work(count_launches, decoder, step_count):
    """Return the launches and the PyTorch operations of a warm training call."""
    train(decoder, step_count)
    start = count_launches()
    with Allocations() as made:
        train(decoder, step_count)
    return count_launches() - start, len(made.operations)


@contextlib.contextmanager
def record_log():
    from luong_fused.core import fallback_log

    logger, records = logging.getLogger("luong_fused"), []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    with mock.patch.object(fallback_log, "_logged_messages", set()), mock.patch.object(logger, "handlers", [handler]):
        logger.setLevel(logging.INFO)
        try:
            yield records
        finally:
            logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def reload_fused_kernels():
    from luong_fused.kernels import config

    config.clear_launcher_caches()
    try:
        yield
    finally:
        config.clear_launcher_caches()


@compiling
def test_a_call_is_at_most_eight_launches_and_a_long_loop_is_split():
    decoder = make_decoder("general", "L", dtype=torch.float32, width=16)
    with fake_gpu() as count:
        short, longest_single, split = (count_work(count, decoder, step_count) for step_count in (4, 256, 257))
    assert short == longest_single and short[0] <= 8 and split == (short[0] + 2, short[1]), (
        short,
        longest_single,
        split,
    )


@pytest.mark.parametrize("reason", ["size", "capture", "spills", "refusal"])
@compiling
def test_separate_launches_are_six_per_step_and_no_pytorch_operation(reason):
    from luong_fused.core import runtime
    from luong_fused.kernels import persistent_config
    from tools import fake_driver

    decoder = make_decoder("general", "L", dtype=torch.float32, width=16)
    patches = {
        "size": mock.patch.object(persistent_config, "MAX_CYCLES_PER_PHASE", -math.inf),
        "capture": mock.patch.object(runtime, "is_capturing", lambda: True),
    }
    with (
        fake_gpu() as count,
        reload_fused_kernels(),
        record_log() as log,
        patches.get(reason, contextlib.nullcontext()),
    ):
        fault = ctypes.c_int.in_dll(
            fake_driver.install(), "spilled_bytes" if reason == "spills" else "refuses_cooperative"
        )
        fault.value = 8 * (reason in ("spills", "refusal"))
        try:
            fewer, more = (count_work(count, decoder, step_count) for step_count in (4, 8))
        finally:
            fault.value = 0
    assert (more[0] - fewer[0], more[1] - fewer[1]) == (4 * 6, 0), (fewer, more)
    fallbacks = [line for line in log if "separately" in line]
    expected = {"spills": "spill registers", "refusal": "the driver refused its cooperative launch"}.get(reason)
    assert [expected in line for line in fallbacks] == ([True] if expected else []), log
    assert any(line.startswith("compiling run_phases(copy_steps") for line in log), log


@compiling
def test_a_loop_is_launched_cooperatively_on_at_most_one_program_per_sm():
    from tools import fake_driver

    decoder, grids = make_decoder("general", "L", dtype=torch.float32, width=16), []
    with fake_gpu(), torch.no_grad():
        for batch_size in (70, 250):
            decoder(torch.zeros(batch_size, 2, 3), torch.zeros(batch_size, 16, 16))
            grids.append(ctypes.c_uint.in_dll(fake_driver.install(), "last_cooperative_grid").value)
    assert grids == [70, 132], grids


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("score", ["general", "concat"])
@compiling
def test_one_model_compiles_at_most_24_kernels(score, dtype):
    from tools import offline

    like = {"device": "meta", "dtype": getattr(torch, dtype)}
    decoder = make_decoder(score, "L", width=512, combine="add").to(**like)
    with offline.record_launches("sm_90") as launches, offline.record_fused_launches(runs_separately=False) as fused:
        for batch_size in (1, 2, 3, 8, 9, 16, 17, 40, 64, 65, 130, 256):
            for source_length in (1, 16, 17, 64, 128, 129, 250, 400):
                memory = torch.empty(batch_size, source_length, 512, **like, requires_grad=True)
                inputs = torch.empty(batch_size, 2 + source_length % 11, 3, **like)
                decoder(inputs, memory, lengths=[1] * batch_size)[0].sum().backward()
    names = [variant[0] for variant in {launch.variant for launch in launches}]
    names += [launch.kernel.name for launch in set(fused)]
    assert len(names) <= 24, sorted(names)


@pytest.mark.parametrize("batch_size", [64, 128, 256])
@compiling
def test_the_cells_of_a_usual_batch_size_fill_the_gpu(batch_size):
    from tools import offline

    like = {"device": "meta", "dtype": torch.bfloat16}
    decoder = make_decoder("general", "L", width=1000, combine="add").to(**like)
    with offline.record_launches("sm_90") as launches:
        inputs, memory = torch.empty(batch_size, 2, 3, **like), torch.empty(batch_size, 50, 1000, **like)
        decoder(inputs, memory, lengths=[1] * batch_size)[0].sum().backward()
    program_counts = {launch.programs for launch in launches if launch.name.startswith("cell")}
    assert min(program_counts) > 120, program_counts


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_90", "bfloat16"), ("sm_90", "float32"), ("sm_86", "float16")])
@compiling
def test_a_translation_decoder_fits_one_launch(architecture, dtype):
    from luong_fused.kernels import persistent_config
    from tools import offline

    like = {"device": "meta", "dtype": getattr(torch, dtype)}
    decoder = make_decoder("general", "L", width=512, combine="add").to(**like)
    with (
        mock.patch.object(persistent_config, "MAX_CYCLES_PER_PHASE", math.inf),
        offline.record_launches(architecture),
        offline.record_fused_launches(runs_separately=False) as fused,
    ):
        decoder(torch.empty(64, 50, 3, **like), torch.empty(64, 50, 512, **like), lengths=[1] * 64)[0].sum().backward()
        loops = [launch.fits(architecture) for launch in fused if launch.kernel.is_cooperative]
    assert loops == [True, True], loops
