"""The kernels run on CUDA if there is a device, and under Triton's interpreter if not."""

import gc
import math
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")  # subprocesses inherit these

import luong_fused
from benchmarks import measure
from luong_fused.backends.torch import positions

from . import compiler_process, interpreter_overhead, memory_guard

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.backends.cudnn.allow_tf32 = False  # or the reference's convolution would be a lenient yardstick
if not torch.cuda.is_available():
    memory_guard.install()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _disable_small_cpu_paths(request, monkeypatch):
    """Nearly every test is small enough for them, and would then skip the code that it is meant for."""
    if "small_cpu_paths" not in request.fixturenames:
        monkeypatch.setattr("luong_fused.backends.torch.additive.MIN_ELEMENTS_TO_TILE", 0)
        monkeypatch.setattr("luong_fused.compat.machinery.decoders.MIN_CPU_PROJECTION_SIZE", 0)


@pytest.fixture
def small_cpu_paths():
    """Keep the default thresholds below which the `torch` backend takes its simplest paths."""
    if torch.cuda.is_available():
        pytest.skip("the tests' tensors are on the GPU")
    yield from _using("torch")


def _using(name):
    # In deterministic mode torch.empty is full of NaN, so a result that a kernel leaves unwritten shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    with luong_fused.use_backend(name):
        yield name
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def backend(request, monkeypatch):
    """With "triton" a decoder's loop is one launch whatever its size, and with "triton-separate" it never is."""
    name, _, launches = request.param.partition("-")
    if name == "triton":
        limit = -math.inf if launches == "separate" else math.inf
        monkeypatch.setattr("luong_fused.kernels.persistent_config.MAX_CYCLES_PER_PHASE", limit)
    yield from _using(name)


@pytest.fixture
def triton_backend(backend):
    return backend


def pytest_generate_tests(metafunc):
    """Run a test on each backend, unless it names its own. A test marked `decoder` takes both kinds of launch."""
    node = metafunc.definition
    if "backend" in metafunc.fixturenames and not any("backend" in x.args[0] for x in node.iter_markers("parametrize")):
        names = ["torch"] * ("triton_backend" not in metafunc.fixturenames) + ["triton"]
        metafunc.parametrize(
            "backend", names + ["triton-separate"] * bool(node.get_closest_marker("decoder")), indirect=True
        )


@pytest.fixture
def large_cpu_paths(monkeypatch):
    """Send small tensors the way that the `torch` backend sends large ones."""
    if torch.cuda.is_available():
        pytest.skip("the tests' tensors are on the GPU")
    monkeypatch.setattr(positions, "MIN_ELEMENTS_TO_SAMPLE", 1)
    monkeypatch.setattr(positions, "MIN_ELEMENTS_TO_SAMPLE_ONCE", 1)
    yield from _using("torch")


def pytest_addoption(parser):
    parser.addoption("--kernels-only", action="store_true", help="leave out the tests of the torch backend")


def pytest_configure(config):
    config.pluginmanager.import_plugin("tools.dead_context")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--kernels-only"):
        items[:] = [
            item for item in items if not hasattr(item, "callspec") or item.callspec.params.get("backend") != "torch"
        ]


def pytest_collection_finish():
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpreter_overhead.remove_overhead()
    gc.freeze()  # so that no garbage collection traverses the imported modules and the collected tests


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return measure.get_worker_count()


def pytest_sessionfinish():
    compiler_process.stop()
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture
def fallback_log(caplog, monkeypatch):
    """A function that returns the lines logged in this test about calls that left their fastest path."""
    monkeypatch.setattr("luong_fused.core.fallback_log._logged_messages", set())
    caplog.set_level("INFO", "luong_fused")
    return lambda: [record.getMessage() for record in caplog.records if record.module == "fallback_log"]
