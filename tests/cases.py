"""Inputs and checks that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import luong_fused
from luong_fused import accuracy, reference
from luong_fused.core import call_guard, runtime

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAVED = Path(__file__).with_name("saved")  # files of earlier releases
SCORES = ["dot", "general", "concat", "additive"]
CORES = ["dot", "additive"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
# Queries (None: a 2-D query) and source length, one pair for each route through the kernels.
REGIMES = {"step": (None, 9), "split step": (None, 131), "short sequence": (17, 9), "long sequence": (17, 131)}

every_score = pytest.mark.parametrize("score", SCORES)
every_core = pytest.mark.parametrize("score", CORES)
every_regime = pytest.mark.parametrize(("n_queries", "n_keys"), REGIMES.values(), ids=REGIMES)
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
needs_interpreter = pytest.mark.skipif(DEVICE == "cuda", reason="watches the interpreter's loads")


def ours(score):
    return getattr(luong_fused, f"{score}_attention")


def oracle(score):
    return getattr(reference, f"{score}_attention")


def memory_name(score):
    return "keys" if score == "additive" else "memory"


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE, dtype)


def tensor(data, dtype=None):
    return torch.tensor(data, dtype=dtype, device=DEVICE)


def make_inputs(score, batch=2, n_queries=3, n_keys=5, width=6, dtype=torch.float32, value_width=None, size=1.0):
    """The tensor arguments of `<score>_attention`, by name. Widths differ wherever the score lets them."""
    query_width = width if score in CORES else width + 1
    rows = (batch,) if n_queries is None else (batch, n_queries)
    inputs = {"query": size * normal(*rows, query_width), memory_name(score): size * normal(batch, n_keys, width)}
    if score == "general":
        inputs["weight"] = normal(query_width, width) / query_width**0.5
    elif score == "concat":
        inputs |= {"weight": normal(width + 2, query_width + width) / query_width**0.5}
        inputs |= {"v": normal(width + 2), "bias": normal(width + 2)}
    elif score == "additive":
        inputs["v"] = normal(width)
    if value_width is not None:
        inputs["values"] = normal(batch, n_keys, value_width)
    return {name: value.to(dtype) for name, value in inputs.items()}


def make_location_inputs(batch=2, n_queries=None, n_keys=9, width=6, dtype=torch.float32, shape=(3, 2, 5), **more):
    """The same for the additive score with a location term. `shape` is that of the filters."""
    inputs = make_inputs("additive", batch, n_queries, n_keys, width, dtype, **more)
    location = {
        "history": normal(*inputs["query"].shape[:-1], shape[1], n_keys),
        "filters": normal(*shape) / (shape[1] * shape[2]) ** 0.5,
        "location_weight": normal(width, shape[0]) / shape[0] ** 0.5,
    }
    return inputs | {name: value.to(dtype) for name, value in location.items()}


def make_decoder(
    score="general", cells="L", style="input-feeding", dtype=torch.float64, width=6, combine="concat", **more
):
    """For inputs of width 3 and a memory of `width`. With `combine` None there is no attentional state.

    `cells` has an L for each LSTM cell and a G for each GRU cell, or is "nn.LSTM" or "nn.GRU" for two layers of those.
    """
    like, output = {"device": DEVICE, "dtype": dtype}, width if combine == "add" else width - 1
    first = 3 + {"input-feeding": output, "luong": 0}.get(style, width)
    if cells.startswith("nn."):
        made = getattr(torch.nn, cells[3:])(first, width, 2, **like)
    else:
        sizes = [first, *[width + 1] * (len(cells) - 1), width]
        made = [
            (torch.nn.LSTMCell if kind == "L" else torch.nn.GRUCell)(below, size, **like)
            for kind, below, size in zip(cells, sizes, sizes[1:], strict=False)
        ]
    if score in ("last", "sum", "both"):
        attention = luong_fused.LocationAttention(width, width, width + 2, 3, 5, score, bias=True, **like)
    else:
        attention = luong_fused.LuongAttention(score, width, bias=score == "concat", **like)
    state = combine and luong_fused.AttentionalState(width, width, output, combine, bias=True, **like)
    return luong_fused.AttentionDecoder(made, attention, state, style, **more)


def make_gradients(score, inputs):
    query, memory = inputs["query"], inputs[memory_name(score)]
    widths = inputs.get("values", memory).shape[2], memory.shape[1]
    return [normal(*query.shape[:-1], width, dtype=query.dtype) for width in widths]


def run(score, inputs, d_results=None, **options):
    """Our results and gradients, by name."""
    return accuracy.evaluate(ours(score), inputs, options, d_results or make_gradients(score, inputs))


def assert_accurate(score, inputs, d_results=None, function=None, **options):
    verdicts = accuracy.judge(
        function or ours(score), score, inputs, options, d_results or make_gradients(score, inputs)
    )
    assert {"context", "d_query"} <= set(verdicts)
    assert_passed(verdicts)


def assert_passed(verdicts):
    assert verdicts and {name: verdict for name, verdict in verdicts.items() if not verdict.passed} == {}


def assert_same(found, expected):
    """For float64."""
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)


def torchrun(module, *arguments):
    """What `module` prints when it runs as two CPU processes."""
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command, environment = [sys.executable, "-m", *launcher, "-m", module, *arguments], {"CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=200)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


class Allocations(TorchDispatchMode):
    """Every operation in the block and the size, in elements, of every new tensor, on the route of eager calls."""

    def __enter__(self):
        self.sizes, self.operations = [], []
        self._count, runtime._dispatch_modes = runtime._dispatch_modes, lambda: 0
        self._get_allocator = runtime.get_allocator  # which bypasses the dispatcher
        runtime.get_allocator = lambda device: (
            lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
        )
        return super().__enter__()

    def __exit__(self, *error):
        runtime._dispatch_modes, runtime.get_allocator = self._count, self._get_allocator
        call_guard.clear_caches()  # their guards would match under any other dispatch mode
        return super().__exit__(*error)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.operations.append(function.__name__)
        results = function(*arguments, **(keywords or {}))
        storages = lambda tree: [(x, x.untyped_storage()) for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]  # noqa: E731
        known = {storage.data_ptr() for _, storage in storages((arguments, keywords))}
        if function is not torch.ops.aten.set_.source_Storage_storage_offset:
            self.sizes += [s.nbytes() // x.element_size() for x, s in storages(results) if s.data_ptr() not in known]
        return results
