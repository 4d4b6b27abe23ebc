"""The launch path, through Triton's real launcher and a driver that only watches."""

import contextlib
import ctypes
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import luong_fused

from .cases import REGIMES, Allocations, make_inputs
from .compiler_process import compiling
from .test_binding import assert_freed_without_the_cycle_collector

pytestmark = pytest.mark.device if not torch.cuda.is_available() else []  # a GPU's minutes are for the real driver
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint32)))


@contextlib.contextmanager
def fake_gpu():
    from tools import fake_driver

    fake_driver.install()
    with luong_fused.use_backend("triton"):
        yield fake_driver.launch_count


@contextlib.contextmanager
def every_launch_checked():
    """Repeat each launch through Triton's own path: both must hand the driver the same kernel and parameters."""
    from luong_fused.kernels.launch import Launcher
    from tools import fake_driver

    cached_launch, seen, kernels, n_parameters = Launcher.__call__, [], set(), [0]
    observer = _Observer(
        lambda programs, kernel, words: seen.append((programs, kernel, [words[i][0] for i in range(n_parameters[0])]))
    )

    def launch_both_ways(launcher, programs, tensors, numbers):
        given = [tensor for tensor in tensors if tensor is not None]
        assert len({tensor.device for tensor in given}) == 1
        n_parameters[0] = len(given) + len(numbers)
        seen.clear()
        for _ in range(2):  # the second is certain to be cached
            cached_launch(launcher, programs, tensors, numbers)
        if programs:
            launcher.function[(programs,)](*tensors, *numbers, **launcher.get_keywords())
            assert len(seen) == 3 and seen[0] == seen[1] == seen[2], (launcher.function.__name__, seen)
            kernels.add(seen[0][1])

    slot = ctypes.c_void_p.in_dll(fake_driver.install(), "observer")
    slot.value = ctypes.cast(observer, ctypes.c_void_p).value
    try:
        with fake_gpu(), mock.patch.object(Launcher, "__call__", launch_both_ways):
            yield kernels
    finally:
        slot.value = None


@compiling
def test_every_kernel_launches_as_triton_would():
    from tools import exercises

    with every_launch_checked() as kernels:
        exercises.cores(torch.float32, 512, device="cpu")
        exercises.location(torch.float32, 512, device="cpu", filters=[(1, 1, 1)])
    assert len(kernels) > 30, kernels


@compiling
def test_the_key_holds_every_kind_of_specialisation():
    from luong_fused.kernels import sequence_config

    def floats(offset=0, dtype=torch.float32):
        return torch.empty(64, dtype=dtype)[offset:]

    launch = sequence_config.configure_exponentials(4, 4, 16)
    with every_launch_checked() as kernels:
        for numbers in itertools.product((0, 1, 3, 16, 2**31, 2**40 + 1), (1, 16, 17), (1, 16, 17)):
            launch(1, (floats(), floats(), None, None), numbers)
        assert len(kernels) == 1, "a number was specialised"
        different = [
            (floats(1), floats(), None, None),
            (floats(), floats(2), None, None),
            (floats(dtype=torch.float16), floats(), None, None),
            (floats(), floats(), floats(dtype=torch.int32), None),
            (floats(), floats(), floats(dtype=torch.int64), None),
            (floats(), floats(), None, floats(dtype=torch.bool)),
        ]
        for tensors in different * 2:
            launch(1, tensors, (1, 1, 1))
        sequence_config.configure_exponentials(4, 4, 32)(1, (floats(), floats(), None, None), (1, 1, 1))
        assert len(kernels) == 2 + len(different), kernels


@compiling
def test_a_launch_goes_to_the_tensors_device_and_its_current_stream():
    from triton.runtime import driver

    from luong_fused.kernels import additive
    from luong_fused.kernels.launch import Launcher

    current, asked = [0], []

    class OnDevice(torch.Tensor):
        def get_device(self):
            return self.index_of_device

    @contextlib.contextmanager
    def switch(device):
        previous, current[0] = current[0], device
        yield
        current[0] = previous

    with (
        fake_gpu(),
        mock.patch.object(driver.active, "get_current_device", lambda: current[0]),
        mock.patch.object(driver.active, "get_current_stream", lambda device: asked.append((device, current[0])) or 0),
        mock.patch.object(torch.cuda, "device", switch),
    ):
        launch = Launcher(additive.exponentials, 4, 1, WIDTH=4, PADDED_WIDTH=4, BLOCK=16, BLOCK_D=128)
        for device in (0, 1, 1, 0):
            tensor = torch.empty(64).as_subclass(OnDevice)
            tensor.index_of_device, asked[:] = device, []
            launch(1, (tensor, tensor, None, None), (1, 1, 1))
            assert set(asked) == {(device, device)}, asked
    assert len({id(loaded.owner) for loaded in launch._loaded.values()}) == 2, "two devices share a kernel handle"


@pytest.mark.parametrize("additive", [False, True])
@compiling
def test_a_bound_step_is_one_launch_each_way(additive):
    with fake_gpu() as count:
        for batch, n_keys in [(8, 1), (8, 50), (8, 128), (70_000, 1)]:
            keys = torch.zeros(batch, n_keys, 512, requires_grad=True)
            query = torch.zeros(batch, 512, requires_grad=True)
            start = count()
            step = luong_fused.bind(
                keys, torch.zeros(512, requires_grad=True) if additive else None, lengths=[1] * batch
            )
            steps = 10 if batch == 8 else 1
            for _ in range(steps):
                query = step(query)[0]
            assert count() - start == steps, count() - start
            query.backward(query)
            deferred = 2 if additive else 1
            assert count() - start == 2 * steps + deferred, count() - start


@pytest.mark.parametrize(("n_queries", "n_keys"), REGIMES.values(), ids=REGIMES)
@compiling
def test_a_replay_gives_the_driver_what_the_first_call_did(n_queries, n_keys):
    from luong_fused.kernels import config, launch

    launches, load_kernel, launch_directly = [], launch.load_kernel, launch.Launcher.__call__

    def load_logging_kernel(compiled, argument_count):
        return load_kernel(compiled, argument_count)._replace(
            run=lambda *args: launches.append((compiled.name, *args)), fixed=(), spread=True
        )

    def run_call():
        """Return the launches, with each address replaced by its tensor's name, and the number of direct ones."""
        inputs = make_inputs("dot", 2, n_queries, n_keys, 512, value_width=512)
        tensors = {name: value.cpu().requires_grad_() for name, value in inputs.items()}
        leaves, tensors["lengths"] = [*tensors.values()], torch.tensor([n_keys, 1])
        launches.clear()
        with mock.patch.object(launch.Launcher, "__call__", autospec=True, side_effect=launch_directly) as direct:
            tensors["context"], tensors["weights"] = luong_fused.dot_attention(**tensors)
            tensors["d_context"] = torch.zeros_like(tensors["context"])
            tensors |= dict(enumerate(torch.autograd.grad(tensors["context"], leaves, tensors["d_context"])))
        names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        describe = lambda x: str(names.get(x, "scratch")) if type(x) is int and x > 2**20 else x  # noqa: E731
        return [[*map(describe, arguments)] for arguments in launches], direct.call_count

    with fake_gpu(), mock.patch.object(launch, "load_kernel", load_logging_kernel), keep_allocations():
        config.clear_launcher_caches()
        try:
            (expected, first_count), _recording, (actual, replay_count) = run_call(), run_call(), run_call()
        finally:
            config.clear_launcher_caches()
    assert actual == expected and first_count == len(expected) >= 4 and replay_count == 0, (actual, expected)


@contextlib.contextmanager
def keep_allocations():
    """Keep every tensor whose address is read alive, so that no address is reused."""
    from luong_fused.backends.triton import replay

    tensors, get_address = [], torch.Tensor.data_ptr
    keep = lambda tensor: tensors.append(tensor) or get_address(tensor)  # noqa: E731
    with mock.patch.object(torch.Tensor, "data_ptr", keep), mock.patch.object(replay, "_get_address", keep):
        yield


@compiling
def test_threads_launch_at_once():
    keys = torch.zeros(8, 50, 512)

    def decode(_):
        with luong_fused.use_backend("triton"):
            step = luong_fused.bind(keys)
            for _ in range(200):
                step(keys[:, 0])

    with fake_gpu() as count, ThreadPoolExecutor(4) as pool:
        start = count()
        list(pool.map(decode, range(4)))
        assert count() - start == 800, count() - start


@compiling
def test_a_kernel_that_spills_is_given_more_registers():
    from luong_fused.kernels import sequence_config
    from tools import fake_driver

    with fake_gpu():
        spilled = ctypes.c_int.in_dll(fake_driver.install(), "spilled_bytes")
        for spilled.value, width, limit in [(8, 12, 255), (0, 20, None)]:  # noqa: B020
            compiled = sequence_config.configure_exponentials(width, width, 16).compile(
                (torch.empty(64), torch.empty(64), None, None, 1, 1, 1)
            )
            assert compiled.metadata.maxnreg == limit, compiled.metadata


@compiling
def test_a_cached_launch_keeps_its_kernel_loaded():
    from luong_fused.kernels import additive
    from luong_fused.kernels.launch import Launcher
    from tools import fake_driver

    launch = Launcher(additive.exponentials, 4, 1, WIDTH=28, PADDED_WIDTH=28, BLOCK=16, BLOCK_D=128)
    arguments = 1, (torch.empty(64), torch.empty(64), None, None), (1, 1, 1)
    with fake_gpu() as count:
        launch(*arguments)
        additive.exponentials.device_caches.clear()  # as when another thread's copy takes its place there
        gc.collect()
        start = count()
        launch(*arguments)
        assert count() == start + 1
        (loaded,) = launch._loaded.values()
        fake_driver.install().cuModuleUnload(ctypes.c_void_p(loaded.owner.module))
        with pytest.raises(RuntimeError, match="refused by the fake driver"):
            launch(*arguments)


@compiling
def test_a_tensor_without_storage_is_never_launched():
    freed = torch.zeros(2, 5, 512)
    freed.untyped_storage().resize_(0)
    with fake_gpu(), pytest.raises(ValueError, match="keys has no storage"):
        luong_fused.dot_attention(torch.zeros(2, 512), freed)


def _cost_of_a_step(count, train):
    """Launches, and PyTorch operations other than allocation: what each step adds to a run."""
    found = []
    for n_steps in (4, 4, 8):
        start = count()
        with Allocations() as made:
            train(n_steps)
        # Autograd reports a detach to a dispatch mode whenever it saves or unpacks a result.
        operations = [name for name in made.operations if "empty" not in name and name != "detach.default"]
        found.append((count() - start, len(operations)))
    return tuple((more - fewer) / 4 for fewer, more in zip(*found[1:], strict=True))


@compiling
def test_a_location_step_is_two_launches_forward_and_three_backward():
    history = torch.zeros(8, 1, 500)
    query, keys, v, *location = (
        torch.zeros(shape, requires_grad=True) for shape in ((8, 512), (8, 500, 512), (512,), (1, 1, 1), (512, 1))
    )

    def run(n_steps, backward):
        step, context = luong_fused.bind(keys, v, location=luong_fused.Location(*location)), query
        for _ in range(n_steps):
            context = step(context, history=history)[0]
        if backward:
            torch.autograd.grad(context, [query, keys, v, *location], query)

    with fake_gpu() as count:
        found = [
            _cost_of_a_step(count, lambda n_steps, backward=backward: run(n_steps, backward))
            for backward in (False, True)
        ]
    assert found == [(2, 0), (5, 0)], found


@pytest.mark.parametrize("score", ["dot", "general", "concat"])
@compiling
def test_a_loop_is_freed_without_the_cycle_collector(score):
    with fake_gpu():
        for backward in (False, True):
            assert_freed_without_the_cycle_collector(score, backward)
