"""Masks, shapes and strides: the promised behaviour, and the faults that other attention code has had."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import luong_fused
from luong_fused import Window, autograd, dot_attention, reference
from luong_fused.backends.interface import Operands
from luong_fused.core.options import AttentionOptions

from . import memory_guard
from .cases import (
    DEVICE,
    Allocations,
    assert_accurate,
    assert_same,
    every_core,
    every_regime,
    every_score,
    make_gradients,
    make_inputs,
    make_location_inputs,
    memory_name,
    needs_interpreter,
    normal,
    oracle,
    ours,
    run,
    tensor,
)

both_kernels = pytest.mark.parametrize("n_queries", [None, 17])


def scored(scores, n_queries, dtype=torch.float32, **options):
    """Our weights for one sentence with these dot scores."""
    query = torch.ones((1, 1) if n_queries is None else (1, n_queries, 1), dtype=dtype, device=DEVICE)
    return (
        dot_attention(query, tensor(scores, dtype).view(1, -1, 1), **options)[1].reshape(-1, len(scores))[-1].tolist()
    )


def test_reference_matches_hand_computed_values():
    query, memory = torch.tensor([[1.0, 2.0]]), torch.tensor([[[1.0, 0.0], [0.0, 1.0]]])
    weight, v = torch.tensor([[1.0, 0.0, 3.0, 0.0]]), torch.tensor([2.0])
    for (context, weights), (first, second) in [
        (reference.dot_attention(query, memory), (1, 2)),
        (reference.general_attention(query, memory, torch.tensor([[0.0, 3.0], [1.0, 0.0]])), (2, 3)),
        (reference.concat_attention(query, memory, weight, v, -v), (2 * math.tanh(2), 2 * math.tanh(-1))),
        (reference.additive_attention(query, memory, torch.tensor([1.0, 0.0])), (math.tanh(2), math.tanh(1))),
    ]:
        share = 1 / (1 + math.exp(second - first))
        assert weights[0].tolist() == pytest.approx([share, 1 - share]) == context[0].tolist()


@every_score
@every_regime
def test_empty_sentence_gives_zeros(backend, score, n_queries, n_keys):
    found = run(score, make_inputs(score, 2, n_queries, n_keys, 3), lengths=[2, 0])
    assert all(value.isfinite().all() for value in found.values())
    for name in ("context", "weights", "d_query", f"d_{memory_name(score)}"):
        assert found[name][0].any() and not found[name][1].any(), name


@both_kernels
def test_masking_comes_before_the_softmax(backend, n_queries):
    assert scored([-100, 100], n_queries, mask=tensor([[1, 0]])) == [1, 0]
    assert scored([-60000, 0], n_queries, torch.float16, lengths=[1]) == [1, 0]


@both_kernels
def test_masks_are_intersected_and_sized_by_the_source(backend, n_queries):
    masks = {"mask": tensor([[0, 7, 2, 1, 1]]), "key_padding_mask": tensor([[False, True, False, False, False]])}
    assert scored([0] * 5, n_queries, lengths=[4], **masks) == [0, 0, 0.5, 0.5, 0]


@every_core
@every_regime
def test_a_mask_for_each_query(backend, score, n_queries, n_keys):
    n_queries = n_queries or 2
    mask = normal(1, n_queries, n_keys) > 0
    mask[0, 1] = False
    inputs = make_inputs(score, 1, n_queries, n_keys, 3)
    assert_accurate(score, inputs, mask=mask)
    assert not ours(score)(**inputs, mask=mask)[1][~mask].any()


@every_score
def test_sizes_of_one_keep_their_axes(backend, score):
    for batch, n_queries, n_keys, width in itertools.product((1, 2), (None, 1, 2), (1, 2), (1, 2)):
        inputs = make_inputs(score, batch, n_queries, n_keys, width, torch.float64)
        assert_same(ours(score)(**inputs), oracle(score)(**inputs))


@every_score
@pytest.mark.parametrize(
    "sizes",
    [(0, 2, 3, 4), (0, 17, 131, 4), (2, 0, 3, 4), (2, None, 0, 4), (2, 17, 0, 4), (2, None, 3, 0), (2, 17, 3, 0)],
)
def test_sizes_of_zero(backend, score, sizes):
    inputs = make_inputs(score, *sizes, torch.float64)
    gradients, lengths = make_gradients(score, inputs), [sizes[2]] * sizes[0]
    with luong_fused.use_backend("reference"):
        expected = run(score, inputs, gradients, lengths=lengths)
    assert_same(run(score, inputs, gradients, lengths=lengths), expected)


def _padding_options(kind, n_keys):
    keep = torch.arange(n_keys, device=DEVICE) < tensor([[n_keys - 3]])
    if kind == "lengths":
        return keep, {"lengths": [n_keys - 3]}
    keep[0, 1] = False
    return keep, {"key_padding_mask": ~keep} if kind == "key_padding_mask" else {"mask": keep[:, None]}


@every_score
@every_regime
@pytest.mark.parametrize(
    ("kind", "poison"), [("lengths", torch.nan), ("key_padding_mask", torch.inf), ("mask", -torch.inf)]
)
def test_a_sentence_alone_equals_itself_padded_with_poison(backend, score, n_queries, n_keys, kind, poison):
    if backend == "triton" and score in ("general", "concat") and n_keys > 9:
        pytest.skip("projections are the same on both backends")
    inputs = make_inputs(score, 1, n_queries, n_keys, 3, torch.float64, value_width=2 if kind == "mask" else None)
    (keep,), options = _padding_options(kind, n_keys)
    sources = [name for name in ("memory", "keys", "values") if name in inputs]
    d_context, d_weights = make_gradients(score, inputs)
    with luong_fused.use_backend("reference"):
        alone = run(
            score, inputs | {name: inputs[name][:, keep] for name in sources}, [d_context, d_weights[..., keep]]
        )
    for name in sources:
        inputs[name][:, ~keep] = poison
    d_weights[..., ~keep] = poison  # as an entropy loss would send
    padded = run(score, inputs, [d_context, d_weights], **options)
    for name, axis in (("weights", -1), *((f"d_{name}", 1) for name in sources)):
        moved = padded[name].movedim(axis, 0)
        assert not moved[~keep].any()
        padded[name] = moved[keep].movedim(0, axis)
    assert_same(padded, alone)


@needs_interpreter
@every_core
@every_regime
@pytest.mark.parametrize("kind", ["lengths", "key_padding_mask"])
def test_kernels_never_load_padding(triton_backend, score, n_queries, n_keys, kind):
    inputs = make_inputs(score, 1, n_queries, n_keys, 4)
    keep, options = _padding_options(kind, n_keys)
    with memory_guard.loads_of(inputs[memory_name(score)]) as loads:
        run(score, inputs, **options)
    assert loads[keep].all() and not loads[~keep].any()


@needs_interpreter
@every_core
@pytest.mark.parametrize("n_keys", [9, 131])
def test_a_step_reads_a_time_first_memory_once_in_place(triton_backend, score, n_keys):
    inputs, stored = make_inputs(score, 2, None, n_keys, 4), normal(n_keys, 2, 4)
    with memory_guard.loads_of(stored) as loads:
        ours(score)(**inputs | {memory_name(score): stored.transpose(0, 1)})
    assert (loads == 1).all()


@needs_interpreter
@pytest.mark.parametrize("n_keys", [30, 3000])
def test_a_local_step_reads_its_window_alone(triton_backend, n_keys):
    inputs = make_inputs("dot", 1, None, n_keys, 4)
    inputs["query"].requires_grad_()
    with memory_guard.loads_of(inputs["memory"]) as loads:
        dot_attention(**inputs, window=Window(tensor([20.7]), 3, 1.5))[0].sum().backward()
    assert loads[0].any(1).nonzero().flatten().tolist() == list(range(17, 24))


@every_core
@every_regime
def test_nan_in_a_real_position_propagates(backend, score, n_queries, n_keys):
    inputs = make_inputs(score, 2, n_queries, n_keys, 3)
    inputs[memory_name(score)][0, 1, 0] = torch.nan
    found = run(score, inputs, lengths=[4, 4])
    assert found["context"][0].isnan().all() and found["weights"][0, ..., :4].isnan().all()
    assert found["d_query"][0].isnan().all() and not found["weights"][..., 4:].any()
    assert all(found[name][1].isfinite().all() for name in ("context", "weights", "d_query"))


@every_core
@every_regime
def test_a_loss_on_the_weights_alone(backend, score, n_queries, n_keys):
    inputs = make_inputs(score, 1, n_queries, n_keys, 3, value_width=2)
    assert_accurate(score, inputs, [None, make_gradients(score, inputs)[1]])


@every_core
@every_regime
def test_without_weights(backend, score, n_queries, n_keys):
    inputs = make_inputs(score, 1, n_queries, n_keys, 3, torch.float64)
    assert_accurate(score, inputs, [make_gradients(score, inputs)[0], None], need_weights=False)
    assert_same(ours(score)(**inputs, need_weights=False), oracle(score)(**inputs, need_weights=False))


@every_score
@both_kernels
def test_sliced_and_expanded_gradients(backend, score, n_queries):
    inputs = make_inputs(score, 2, n_queries, 5, 8, torch.float64)
    leaves = [value.requires_grad_() for value in inputs.values()]
    mixing = normal(8 + inputs["query"].shape[-1], dtype=torch.float64)
    for loss in (
        lambda context, weights: (torch.cat([context, inputs["query"]], -1) @ mixing).square().sum(),
        lambda context, weights: context.sum() + weights[..., 1].sum(),
    ):
        found, expected = (torch.autograd.grad(loss(*f(score)(**inputs)), leaves) for f in (ours, oracle))
        assert_same(found, expected)


@every_core
@both_kernels
def test_offsets_beyond_32_bits(backend, score, n_queries):
    stride = 2**30 + 64  # fits 32 bits; twice it does not
    size = 2 * stride + 40
    # NumPy's zeros take no memory until they are written.
    storage = (
        torch.from_numpy(np.zeros(size, np.float16))
        if DEVICE == "cpu"
        else normal(1).new_empty(size, dtype=torch.float16)
    )
    inputs = make_inputs(score, 3, n_queries, 3, 8, torch.float16)
    name, gradients = memory_name(score), make_gradients(score, inputs)
    expected = run(score, inputs, gradients)
    for strides in ((stride, 8, 1), (8, stride, 1)):
        far = storage.as_strided((3, 3, 8), strides).copy_(inputs[name])
        torch.testing.assert_close(run(score, inputs | {name: far}, gradients), expected)


@every_core
def test_more_than_65535_sentences(backend, score):
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("too slow to interpret; the fake driver checks the grid")
    assert_accurate(score, make_inputs(score, 70_000, None, 2, 2))


@every_core
@every_regime
def test_repeatable_and_read_only(backend, score, n_queries, n_keys):
    inputs = make_inputs(score, 1, n_queries, n_keys, 3)
    gradients = make_gradients(score, inputs)
    given = [*inputs.values(), *gradients]
    copies = [value.clone() for value in given]
    first, second = (run(score, inputs, gradients, lengths=[n_keys - 1], scale=0.5) for _ in range(2))
    torch.testing.assert_close((first, given), (second, copies), rtol=0, atol=0)


@both_kernels
def test_the_context_may_be_changed_in_place(backend, n_queries):
    inputs = make_inputs("dot", 1, n_queries, 5, 3, torch.float64)
    query = inputs["query"].requires_grad_()
    found, expected = (torch.autograd.grad(f("dot")(**inputs)[0].mul_(2).sum(), query) for f in (ours, oracle))
    assert_same(found, expected)


@both_kernels
def test_kernels_clamp_lengths(triton_backend, n_queries):
    """Lengths on a GPU reach the kernels unchecked."""
    inputs = make_inputs("dot", 3, n_queries, 5, 3, torch.float64)
    found = autograd.attend("triton", Operands(*inputs.values()), AttentionOptions(tensor([-4, 9, 2**32 + 1])), True)
    assert_same(found[:2], reference.dot_attention(**inputs, lengths=[0, 5, 5]))


@pytest.mark.parametrize("with_location", [False, True])
def test_nothing_of_size_queries_by_keys_by_width_exists(backend, monkeypatch, with_location):
    if backend == "torch" and DEVICE == "cuda":
        pytest.skip("a GPU's tiles are larger than these inputs")
    monkeypatch.setattr("luong_fused.backends.torch.tiles.CPU_TILE_BYTES", 1 << 15)  # scaled down with the inputs
    monkeypatch.setattr("luong_fused.kernels.location_config.MIN_SCRATCH_BUDGET", 1 << 13)
    n_queries, n_keys, width = 32, 64, 64
    inputs = make_location_inputs(1, n_queries, n_keys, width, shape=(2, 1, 3))
    query, keys, v, history, *location = (value.requires_grad_() for value in inputs.values())
    term = {"location": luong_fused.Location(*location)} if with_location else {}
    saved = {}

    def keep(value):
        saved[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes() // 4
        return value.detach()

    with Allocations() as made, torch.autograd.graph.saved_tensors_hooks(keep, lambda value: value):
        step = luong_fused.bind(keys, v, **term)
        loop = sum(step(query[:, t], history=history[:, t] if term else None)[0].sum() for t in range(n_queries))
        whole = luong_fused.additive_attention(query, keys, v, **term, history=history if term else None)[0]
        (loop + whole.sum()).backward()
    assert max(made.sizes) < n_queries * n_keys * width / 8
    assert sum(saved.values()) < 3 * (query.numel() + keys.numel() + n_queries * n_keys)


class Wrapped(torch.Tensor):
    """A subclass without storage of its own, as quantised and sharded tensors are."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        arguments, keywords = tree_map_only(Wrapped, lambda wrapper: wrapper.inner, (arguments, keywords or {}))
        return function(*arguments, **keywords)


UNREADABLE = {
    "wrapped": Wrapped,
    "negated lazily": lambda x: torch.complex(x, -x).conj().imag,
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
}


@every_core
@pytest.mark.parametrize("bound", [False, True])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_tensors_whose_values_are_not_at_their_address(backend, score, bound, kind):
    def outcome(function, given):
        *leaves, d_context, d_weights = given.values()
        # One operand learns, so that the backward pass meets the others as they came.
        learner = leaves[name == "query"] = leaves[name == "query"].clone().requires_grad_()
        query, keys, *scoring, values = leaves
        if function is None:
            results = luong_fused.bind(keys, *scoring, values=values)(query)
        else:
            results = function(query, keys, *scoring, values=values)
        return results, torch.autograd.grad(results, learner, (d_context, d_weights))

    inputs = make_inputs(score, 2, None, 5, 3, torch.float64, value_width=2)
    inputs |= dict(zip(("d_context", "d_weights"), make_gradients(score, inputs), strict=True))
    for name, plain in inputs.items():
        expected = outcome(oracle(score), inputs | {name: torch.zeros_like(plain) if kind == "zero" else plain})
        assert_same(outcome(None if bound else ours(score), inputs | {name: UNREADABLE[kind](plain)}), expected)


def test_a_sparse_gradient(backend):
    query, memory = (value.requires_grad_() for value in make_inputs("dot", 3, None, 5, 3, torch.float64).values())
    found, expected = (
        torch.autograd.grad(torch.embedding(f("dot")(query, memory)[0], tensor([2, 0]), sparse=sparse).sum(), memory)
        for f, sparse in ((ours, True), (oracle, False))
    )
    assert_same(found, expected)


@every_core
@every_regime
def test_a_nan_centre_gives_nan(backend, score, n_queries, n_keys):
    context = ours(score)(**make_inputs(score, 2, n_queries, n_keys, 3), window=Window(tensor([torch.nan, 1]), 1))[0]
    assert context[0].isnan().all() and context[1].isfinite().all()


@both_kernels
def test_window_is_centred_on_the_floor_and_cut_to_the_sentence(backend, n_queries):
    def near(center, **options):
        return scored([0] * 12, n_queries, window=Window(tensor([center]), 1, options.pop("sigma", None)), **options)

    assert near(2.9)[:5] == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3, 0])
    assert near(-0.5)[:2] == [1, 0]
    assert near(3, lengths=[4])[:5] == [0, 0, 0.5, 0.5, 0]
    assert not any(near(9, lengths=[4]) + near(1e30) + near(-1e30))
    bell = [math.exp(-((position - 2.5) ** 2) / 8) / 3 for position in (1, 2, 3)]
    assert near(2.5, sigma=2.0)[:5] == pytest.approx([0, *bell, 0])


@every_core
@every_regime
@pytest.mark.parametrize("radius", [2, 70])
@pytest.mark.sanitized
def test_window_with_gaussian_and_dropout(backend, score, n_queries, n_keys, radius):
    inputs = make_inputs(score, 1, n_queries, n_keys, 3)
    inputs["center"] = n_keys * torch.rand(inputs["query"].shape[:-1]).to(DEVICE)
    assert_accurate(score, inputs, window=Window(None, radius, radius / 2), dropout_p=0.2, lengths=[n_keys - 1])


def test_dropout_scales_what_it_keeps_and_follows_the_seed(backend):
    def draw(seed, p=0.25):
        torch.manual_seed(seed)
        return scored([0] * 100, None, dropout_p=p)

    assert draw(1) == draw(1) != draw(2)
    assert sorted(set(draw(1))) == pytest.approx([0, 0.01 / 0.75])
    assert 10 < draw(1).count(0) < 40
    assert not any(draw(1, p=1.0))
