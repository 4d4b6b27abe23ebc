"""The accuracy rule, in every dtype, regime and range."""

import importlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import luong_fused
from luong_fused import Window, accuracy
from luong_fused.backends.torch import tiles
from luong_fused.kernels import config

from .cases import (
    CORES,
    DEVICE,
    DTYPES,
    REGIMES,
    SCORES,
    assert_accurate,
    every_core,
    every_regime,
    every_score,
    make_gradients,
    make_inputs,
    make_location_inputs,
    memory_name,
    normal,
    oracle,
    ours,
)


@every_core
@every_regime
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.accuracy
def test_cores(backend, score, n_queries, n_keys, dtype):
    assert_accurate(score, make_inputs(score, 2, n_queries, n_keys, 30, dtype), lengths=[n_keys, n_keys // 2])


@pytest.mark.parametrize("score", ["general", "concat"])
@pytest.mark.parametrize("n_queries", [None, 17])  # general projects the memory once T exceeds S
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.accuracy
def test_projections(backend, score, n_queries, dtype):
    assert_accurate(score, make_inputs(score, 2, n_queries, 9, 30, dtype), lengths=[9, 4])


@every_core
@pytest.mark.parametrize(
    ("n_queries", "width"),
    [(None, 1), (None, 500), (None, 1000), (None, 2048), (None, 4096), (None, 4100), (17, 1), (17, 500)],
)
@pytest.mark.accuracy
def test_widths(backend, score, n_queries, width):
    assert_accurate(score, make_inputs(score, 1, n_queries, 3, width), scale=width**-0.5)


@every_core
@pytest.mark.parametrize("n_keys", [31, 32, 33, 64, 65, 128, 129, 257])
@pytest.mark.parametrize("n_queries", [None, 17])
@pytest.mark.accuracy
@pytest.mark.sanitized
def test_tile_edges(triton_backend, score, n_queries, n_keys):
    assert_accurate(score, make_inputs(score, 1, n_queries, n_keys, 4), scale=0.3)


@every_core
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("n_keys", [50, 100])
@pytest.mark.accuracy
def test_the_other_shipped_tiles(triton_backend, score, n_keys, dtype):
    assert_accurate(score, make_inputs(score, 1, 17, n_keys, 4, dtype), lengths=[n_keys - 9])


@every_core
@pytest.mark.accuracy
def test_rows_longer_than_every_block(triton_backend, score):
    assert_accurate(score, make_inputs(score, 1, 17 if score == "dot" else None, 530, 4))


@pytest.mark.parametrize(("width", "value_width"), [(130, 3), (3, 270)])
@pytest.mark.accuracy
@pytest.mark.sanitized
def test_more_queries_and_columns_than_one_tile(triton_backend, width, value_width):
    assert_accurate("dot", make_inputs("dot", 1, 66, 130, width, value_width=value_width), scale=0.2)


@every_regime
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.accuracy
def test_saturated_softmax(backend, n_queries, n_keys, dtype):
    inputs = make_inputs("dot", 1, n_queries, n_keys, 32, dtype, size=15)
    assert (inputs["query"].float() @ inputs["memory"][0].float().T).abs().max() > 1000
    assert_accurate("dot", inputs)


@pytest.mark.parametrize(
    ("score", "regime"),
    [*((score, regime) for score in CORES for regime in REGIMES), ("location", "step"), ("location", "split step")],
)
@pytest.mark.parametrize("width", [4, 7])
@pytest.mark.accuracy
def test_huge_scores(backend, score, regime, width):
    """Compiled, a fused multiply-add can leave a score one rounding apart in the lanes that share it.

    The weights are one-hot here, and the rule's allowance for such scores would pass almost anything.
    """
    shape = 3, *REGIMES[regime], width
    if score == "dot":
        inputs = make_inputs(score, *shape, size=3e4)
    else:
        inputs = make_location_inputs(*shape) if score == "location" else make_inputs(score, *shape)
        score, inputs["v"] = "additive", 1e9 * inputs["v"]
    options, gradients = {"scale": 0.7}, make_gradients(score, inputs)
    found, expected = (accuracy.evaluate(f, inputs, options, gradients) for f in (ours(score), oracle(score)))
    assert ((expected["weights"] == 0) | (expected["weights"] == 1)).all()
    torch.testing.assert_close(found, expected)


def test_one_hot_weights_give_no_score_gradient(backend):
    """The rule's allowance for large scores would hide the noise of the context · d_context shortcut."""
    for n_queries in (None, 17):
        inputs = make_inputs("dot", 1, n_queries, 5, 32, size=100)
        found = accuracy.evaluate(luong_fused.dot_attention, inputs, {}, make_gradients("dot", inputs))
        assert ((found["weights"] == 0) | (found["weights"] == 1)).all()
        assert not found["d_query"].any()


@pytest.mark.parametrize("n_queries", [None, 17])
@pytest.mark.parametrize("size", [1e-5, 1e-2, 0.1, 4, 8, 30, 1e4])
@pytest.mark.accuracy
def test_tanh_arguments_of_any_size(backend, n_queries, size):
    inputs = make_inputs("additive", 1, n_queries, 9, 32, size=size)
    inputs["v"] /= min(size, 1)  # so that small arguments still decide the weights
    assert_accurate("additive", inputs)


@pytest.mark.parametrize("size", [1e-5, 0.1, 4, 30])
@pytest.mark.parametrize("offsets", [(0, 0), (16, -16), (-16, 16), (-16, -16), (16, 16), (25, 0)], ids=str)
def test_tanh_arguments_of_any_size_in_a_bound_step(size, offsets):
    """The torch backend keeps e^k for these, and its query gradient squares e^k + e^-2q / e^k."""
    inputs = make_inputs("additive", 2, None, 9, 32, size=size)
    inputs["v"] /= min(size, 1)
    inputs["query"][..., :5] += offsets[0]
    inputs["keys"][..., :5] += offsets[1]
    with luong_fused.use_backend("torch"):
        assert_accurate("additive", inputs, function=_bound("additive"))


@pytest.mark.parametrize("offset", [12, 16, 25, 60])
def test_large_arguments_that_cancel(backend, offset):
    """e^2q overflows and e^2k underflows, though q + k is small."""
    inputs = make_inputs("additive", 1, 17, 9, 32, size=0.3)
    inputs["query"][..., :5] += offset
    inputs["keys"][..., :5] -= offset
    assert_accurate("additive", inputs)


@pytest.mark.parametrize("n_queries", [None, 17])
@pytest.mark.parametrize("offset", [1, 16])
@pytest.mark.parametrize("size", [1e-5, 1e-3])
def test_arguments_that_cancel_to_almost_nothing(backend, n_queries, offset, size):
    """Neither q nor k is small, but every tanh is."""
    inputs = make_inputs("additive", 1, n_queries, 9, 32, size=size)
    inputs["query"][..., :5] += offset
    inputs["keys"][..., :5] -= offset
    assert_accurate("additive", inputs | {"v": inputs["v"] / size})


@pytest.mark.parametrize("large", [10, 17, 21.75, 23])
def test_paired_denominators_do_not_overflow(backend, large):
    """At 21.75 each denominator is finite but the product of a pair is not, which would drop the small term."""
    inputs = make_inputs("additive", 1, 17, 9, 32, size=0.5)
    inputs["query"][..., ::2] = inputs["keys"][..., ::2] = large
    assert_accurate("additive", inputs | {"v": inputs["v"] / 8})


@every_core
@pytest.mark.parametrize("n_keys", [40, 131])
@pytest.mark.accuracy
@pytest.mark.sanitized
def test_a_step_rescales_as_it_walks_several_blocks(triton_backend, score, n_keys):
    assert_accurate(score, make_inputs(score, 1, None, n_keys, 512), scale=0.1)


@pytest.mark.parametrize("size", [1e-3, 1])
@pytest.mark.parametrize("norm", [15, 17, 1000])
@pytest.mark.accuracy
def test_a_step_is_accurate_with_either_tanh(triton_backend, size, norm):
    """Up to a norm of 16 it takes the cheaper one, whose error does not shrink with its argument."""
    inputs = make_inputs("additive", 2, None, 9, 32, size=size)
    assert_accurate("additive", inputs | {"v": norm * inputs["v"] / inputs["v"].norm()})


@pytest.fixture
def two_multiprocessors(monkeypatch):
    """A GPU that a tiny batch fills."""
    for module in ("plan", "sequence"):
        monkeypatch.setattr(
            importlib.import_module(f"luong_fused.backends.triton.{module}"), "get_sm_count", lambda _: 2
        )
    config.clear_launcher_caches()
    yield
    config.clear_launcher_caches()


@pytest.mark.parametrize(
    ("n_queries", "n_keys"), [(None, 40), (None, 131), (None, 400), (70, 50), (70, 100), (70, 140)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.accuracy
def test_the_tiles_of_a_large_batch(triton_backend, two_multiprocessors, n_queries, n_keys, dtype):
    inputs = make_inputs("dot", 3, n_queries, n_keys, 264, dtype)
    assert_accurate("dot", inputs, lengths=[n_keys, n_keys - 9, 3], scale=0.1)


@pytest.mark.parametrize("n_keys", [20, 50])
@pytest.mark.accuracy
@pytest.mark.sanitized
def test_programs_share_out_the_results_of_a_small_batch(triton_backend, n_keys):
    inputs = make_inputs("dot", 1, 17, n_keys, 300, value_width=270) | {"center": n_keys * normal(1, 17).sigmoid()}
    assert_accurate("dot", inputs, scale=0.1, dropout_p=0.25, window=Window(None, 9, 4.0))


def test_sums_are_centred(backend):
    """With v of one sign, sum(v) - 2 sum(v r) cancels."""
    inputs = make_inputs("additive", 1, 17, 5, 1024, size=0.1)
    assert_accurate("additive", inputs | {"v": torch.ones_like(inputs["v"])})


@pytest.mark.parametrize("tile_rows", [1, 7, 40, 200])
@pytest.mark.parametrize("n_queries", [None, 2, 9])
@pytest.mark.parametrize("bound", [False, True])
def test_every_tiling_of_the_torch_backend(monkeypatch, tile_rows, n_queries, bound):
    for name in ("CPU_TILE_BYTES", "DEVICE_TILE_BYTES"):
        monkeypatch.setattr(tiles, name, tile_rows * 6 * 4)
    with luong_fused.use_backend("torch"):
        inputs, function = make_inputs("additive", 5, n_queries, 11, 6), _bound("additive") if bound else None
        assert_accurate("additive", inputs, function=function, lengths=[11, 0, 3, 10, 1])


@every_score
def test_the_rule_rejects_small_faults(score):
    inputs = make_inputs(score, 2, 3, 9, 30, size=0.5)
    gradients = make_gradients(score, inputs)
    verdicts = accuracy.judge(lambda **x: oracle(score)(**x, scale=1.001), score, inputs, {}, gradients)
    assert not any(verdict.passed for verdict in verdicts.values())

    half = {name: value.bfloat16() for name, value in inputs.items()}
    verdicts = accuracy.judge(lambda **x: [0 * y for y in oracle(score)(**x)], score, half, {}, gradients)
    assert not any(verdict.passed for verdict in verdicts.values())


def _laid_out(value, layout):
    if layout == "time-first" and value.dim() == 3:
        return value.transpose(0, 1).contiguous().transpose(0, 1)
    if layout == "width-first":
        return value.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "sliced":
        return torch.cat([value.new_zeros(*value.shape[:-1], 3), value], -1)[..., 3:]
    return value[:1].expand_as(value) if layout == "expanded" else value


@st.composite
def calls(draw, float32_steps=False, few_widths=False):
    torch.manual_seed(draw(st.integers(0, 2**20)))
    score = draw(st.sampled_from(SCORES))
    # In 16 bits a projection's rounding is luck on tensors this small, for the reference as for us.
    dtype = draw(st.sampled_from(DTYPES if score in CORES else DTYPES[2:]))
    batch, n_keys = draw(st.integers(1, 2)), draw(st.integers(1, 40) | st.sampled_from([70, 130]))
    n_queries = draw(st.sampled_from([None, 1, 2, 17, 20]))
    if float32_steps:
        dtype, batch, n_queries = torch.float32, batch + 1, n_queries and 1
    widths = st.sampled_from([6, 24]) if few_widths else st.integers(1, 24)
    inputs = make_inputs(score, batch, n_queries, n_keys, draw(widths), dtype, draw(st.none() | widths))
    layouts = st.sampled_from(["dense", "time-first", "width-first", "sliced", "expanded"])
    gradients = [_laid_out(gradient, draw(layouts)) for gradient in make_gradients(score, inputs)]
    inputs = {name: _laid_out(value, draw(layouts)) for name, value in inputs.items()}
    options = {"scale": draw(st.sampled_from([1.0, 0.25, -0.5]))}
    if draw(st.booleans()):
        options["lengths"] = draw(st.lists(st.integers(0, n_keys), min_size=batch, max_size=batch))
    if draw(st.booleans()):
        options["key_padding_mask"] = _laid_out(normal(batch, n_keys) > 0.7, draw(layouts))
    shapes = [
        (batch, n_keys),
        (batch, 1, n_keys),
        (1, 1, n_keys),
        (batch, n_queries or 1, n_keys),
        (1, n_queries or 1, n_keys),
    ]
    if shape := draw(st.none() | st.sampled_from(shapes)):
        mask = (normal(*shape) > -0.7).to(draw(st.sampled_from([torch.bool, torch.uint8, torch.int64])))
        options["mask"] = _laid_out(mask, draw(layouts))
    if draw(st.booleans()):
        shape = draw(st.sampled_from([(batch,), (batch, n_queries or 1)]))
        inputs["center"] = ((n_keys + 6) * torch.rand(shape) - 3).to(DEVICE, torch.promote_types(dtype, torch.float32))
        options["window"] = Window(
            None, draw(st.sampled_from([0, 1, 4, 100])), draw(st.sampled_from([None, 2.0, 30.0]))
        )
    if draw(st.booleans()):
        options["dropout_p"] = 0.25
    unused = draw(st.sampled_from([None, 0, 1]))
    if unused is not None:
        gradients[unused] = None
        options["need_weights"] = unused == 0 or draw(st.booleans())
    return score, inputs, gradients, options


def _bound(score):
    def core(query, **keywords):
        return luong_fused.bind(keywords.pop(memory_name(score)), **keywords)(query)

    def layer(query, memory, weight, v=None, bias=None, **common):
        sizes = query.shape[-1], memory.shape[2], None if v is None else len(v)
        attention = luong_fused.LuongAttention(score, *sizes, device="meta")
        attention._parameters.update(weight=weight, v=v, bias=bias)
        return attention.bind(memory, **common)(query)

    return core if score in CORES else layer


def _check_calls(strategy, count, bound):
    @settings(max_examples=count)
    @given(strategy)
    def check(call):
        score, inputs, gradients, options = call
        assert_accurate(score, inputs, gradients, _bound(score) if bound else None, **options)

    check()


@pytest.mark.parametrize("bound", [False, True])
def test_any_sizes_strides_and_masks(backend, bound):
    """On a GPU nearly every example compiles kernels of its own, about four, so their number bounds the time."""
    _check_calls(calls(few_widths=backend == "triton" and DEVICE == "cuda"), 300 if backend == "torch" else 40, bound)


@pytest.mark.parametrize("bound", [False, True])
def test_any_strides_and_masks_on_the_large_cpu_paths(large_cpu_paths, bound):
    _check_calls(calls(float32_steps=True), 300, bound)


@pytest.mark.parametrize("bound", [False, True])
def test_any_strides_and_masks_on_the_small_cpu_paths(small_cpu_paths, bound):
    _check_calls(calls(), 200, bound)


@every_score
@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("lengths", [[5, 2, 0], [0, 0, 0]])
@pytest.mark.parametrize("time_first", [False, True])
def test_the_large_cpu_paths_ignore_the_padding(large_cpu_paths, score, bound, lengths, time_first):
    inputs = make_inputs(score, 3, None)
    memory = inputs[memory_name(score)]
    memory[torch.arange(5) >= torch.tensor(lengths)[:, None]] = torch.nan
    inputs[memory_name(score)] = _laid_out(memory, "time-first" if time_first else "dense")
    assert_accurate(score, inputs, function=_bound(score) if bound else None, lengths=lengths)
