"""Location-sensitive attention: the function, the bound step and the layer."""

import copy

import pytest
import torch
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import luong_fused
from luong_fused import Location, LocationAttention, Window, accuracy, additive_attention, reference
from luong_fused.backends.torch import tiles

from .cases import (
    DEVICE,
    DTYPES,
    assert_accurate,
    assert_same,
    make_gradients,
    make_location_inputs,
    normal,
    run,
    tensor,
)
from .compiler_process import compiling

WIDE = torch.float64
every_history = pytest.mark.parametrize("history", ["last", "sum", "both"])


def bound(query, keys, v, history, **keywords):
    return luong_fused.bind(keys, v, **keywords)(query, history=history)


either_way = pytest.mark.parametrize("function", [None, bound], ids=["unbound", "bound"])


@pytest.mark.accuracy
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("n_queries", "n_keys"), [(None, 9), (3, 70)])
def test_the_accuracy_rule(backend, dtype, n_queries, n_keys):
    inputs = make_location_inputs(2, n_queries, n_keys, 70, dtype, value_width=40)
    assert_accurate("additive", inputs, function=bound, lengths=[n_keys, n_keys // 2], scale=0.5)


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (32, 2, 31), (10, 1, 201), (70, 3, 3)], ids=["coverage", "tacotron", "speech", "many channels"]
)
@pytest.mark.sanitized
def test_filters_of_any_shape(backend, shape):
    """The third is wider than the source."""
    assert_accurate("additive", make_location_inputs(1, None, 40, 20, shape=shape), lengths=[37])


@pytest.mark.sanitized
def test_a_width_and_filters_that_take_several_tiles(backend):
    """Each block of positions also reaches the history of the blocks on either side."""
    assert_accurate("additive", make_location_inputs(1, None, 100, 300, shape=(5, 2, 139)), lengths=[99])


def test_more_queries_than_the_kernels_take_at_once(triton_backend, monkeypatch):
    monkeypatch.setattr("luong_fused.backends.triton.location.MAX_QUERIES_AT_ONCE", 2)
    monkeypatch.setattr("luong_fused.kernels.location_config.MIN_SCRATCH_BUDGET", 0)
    assert_accurate("additive", make_location_inputs(2, 5, 11, 10), lengths=[11, 4])


@compiling
def test_the_largest_tile_fits_the_least_shared_memory():
    """A batch that fills the GPU takes more positions at once, and a padding mask changes how products are laid out."""
    from tools import offline

    query, keys, v, history, *location = (
        torch.empty(shape, device="meta", requires_grad=True)
        for shape in ((8, 1024), (8, 500, 1024), (1024,), (8, 1, 500), (10, 1, 201), (1024, 10))
    )
    padding = torch.zeros(8, 500, dtype=torch.bool, device="meta")
    with offline.record_launches("sm_86") as launches:
        context, _ = bound(query, keys, v, history, location=Location(*location), key_padding_mask=padding)
        context.sum().backward()
        (launch,) = (launch for launch in launches if launch.name == "location_backward")
        assert (launch.keywords["NUM_GROUPS"], launch.keywords["BLOCK_S"]) == (8, 32), launch.keywords
        assert launch.compile().metadata.shared <= offline.SHARED_BYTES["sm_86"]


@either_way
@pytest.mark.sanitized
def test_every_option(backend, function):
    inputs = make_location_inputs(2, 2, 37, 5) | {"center": 30 * torch.rand(2, 2).to(DEVICE)}
    masks = {"key_padding_mask": normal(2, 37) > 1, "mask": normal(2, 2, 37) > -1, "lengths": [37, 20]}
    assert_accurate("additive", inputs, function=function, window=Window(None, 9, 4.0), dropout_p=0.2, **masks)


@either_way
@pytest.mark.parametrize("unused", [0, 1])
def test_a_loss_on_one_result(backend, function, unused):
    inputs = make_location_inputs(value_width=3)
    gradients = make_gradients("additive", inputs)
    gradients[unused] = None
    assert_accurate("additive", inputs, gradients, function, need_weights=unused == 0)


@pytest.mark.parametrize("size", [1e-4, 30])
def test_tanh_arguments_of_any_size(backend, size):
    inputs = make_location_inputs(1, None, 9, 32, size=size)
    assert_accurate("additive", inputs | {"history": size * inputs["history"], "v": inputs["v"] / min(size, 1)})


@pytest.mark.parametrize("tile_rows", [1, 7, 40])
@either_way
def test_every_tiling_of_the_torch_backend(monkeypatch, tile_rows, function):
    for name in ("CPU_TILE_BYTES", "DEVICE_TILE_BYTES"):
        monkeypatch.setattr(tiles, name, tile_rows * 10 * 4)
    with luong_fused.use_backend("torch"):
        assert_accurate("additive", make_location_inputs(3, 4, 11), function=function, lengths=[11, 0, 3])


def test_the_reference_by_hand():
    """One position's score is tanh(2 · its left neighbour's history)."""
    location = Location(torch.tensor([[[1.0, 0.0, 0.0]]]), torch.tensor([[2.0]]))
    history, zeros = torch.tensor([[[0.5, 0.25, 9.0]]]), torch.zeros(1, 3, 1)
    weights = reference.additive_attention(zeros[:, 0], zeros, torch.ones(1), location=location, history=history)[1]
    torch.testing.assert_close(weights[0], torch.tensor([0.0, 1.0, 0.5]).tanh().softmax(0))


@either_way
def test_what_lies_at_the_padding_reaches_nothing(backend, function):
    inputs = make_location_inputs(2, None, 9, dtype=WIDE)
    gradients, options = make_gradients("additive", inputs), {"lengths": [5, 0]}
    clean = accuracy.evaluate(reference.additive_attention, inputs, options, gradients)
    for name, axis in (("keys", 1), ("history", 2)):
        inputs[name][0].narrow(axis - 1, 5, 4).fill_(torch.nan)
        inputs[name][1] = torch.inf
    found = accuracy.evaluate(function or additive_attention, inputs, options, gradients)
    assert_same(found, clean)
    assert not found["d_history"][0, :, 5:].any() and not found["context"][1].any()


@pytest.mark.parametrize("sizes", [(0, None, 3, 4), (2, 0, 3, 4), (2, None, 0, 4), (2, None, 3, 0), (1, 1, 1, 1)])
def test_sizes_of_zero_and_one(backend, sizes):
    inputs = make_location_inputs(*sizes, WIDE)
    gradients = make_gradients("additive", inputs)
    assert_same(
        run("additive", inputs, gradients), accuracy.evaluate(reference.additive_attention, inputs, {}, gradients)
    )


def test_strided_operands(backend):
    inputs = make_location_inputs(2, 2)
    assert_accurate("additive", {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in inputs.items()})


def test_finite_differences(backend):
    def loop(query, keys, v, history, filters, weight):
        step = luong_fused.bind(keys, v, location=Location(filters, weight), lengths=[4])
        for _ in range(2):
            query, weights = step(query, history=history)
            history = history + weights[:, None]
        return query, weights

    tensors = [value.requires_grad_() for value in make_location_inputs(1, None, 5, 3, WIDE, (2, 2, 3)).values()]
    assert gradcheck(loop, tensors, fast_mode=True, atol=1e-7, rtol=1e-6)
    assert gradgradcheck(loop, tensors, fast_mode=True, atol=1e-7, rtol=1e-6)


def test_compiled(backend):
    torch.compiler.reset()
    compiled = torch.compile(additive_attention, fullgraph=True, backend="aot_eager")
    assert_accurate("additive", make_location_inputs(2, 2), function=compiled, lengths=tensor([9, 4]))


def test_keys_for_one_step(backend):
    inputs = make_location_inputs(dtype=WIDE)

    def shifted(query, keys, v, history, location):
        return luong_fused.bind(keys, v, location=location)(query, history=history, keys=keys.sin())

    def expected(query, keys, **rest):
        return reference.additive_attention(query, keys.sin(), values=keys, **rest)

    gradients = make_gradients("additive", inputs)
    assert_same(*(accuracy.evaluate(function, inputs, {}, gradients) for function in (shifted, expected)))


class Loop:
    """A layer, a memory and queries, and the same loop written with the reference."""

    def __init__(self, history="both", **keywords):
        self.layer = LocationAttention(3, 4, 5, 2, 3, history, bias=True, device=DEVICE, dtype=WIDE, **keywords)
        self.memory, self.queries = (normal(*shape, dtype=WIDE).requires_grad_() for shape in ((2, 6, 4), (3, 2, 3)))
        self.leaves = [self.memory, self.queries, *self.layer.parameters()]

    def expected(self, queries, memory=None, lengths=(6, 4)):
        layer, memory = self.layer, self.memory if memory is None else memory
        last = total = torch.zeros(*queries.shape[1:-1], 6, device=DEVICE, dtype=WIDE)
        for query in queries:
            history = torch.stack({"last": [last], "sum": [total], "both": [last, total]}[layer.history], -2)
            context, last = reference.additive_attention(
                query @ layer.weight[:, :3].T,
                memory @ layer.weight[:, 3:].T + layer.bias,
                layer.v,
                values=memory,
                location=Location(layer.filters, layer.location_weight),
                history=history,
                lengths=lengths,
            )
            total = total + last
        return context, last

    def outcome(self, results):
        return results, grad(sum(result.square().sum() for result in results), self.leaves)


@every_history
@pytest.mark.parametrize("hooked", [False, True])
def test_the_layers_step_carries_its_history(backend, history, hooked):
    loop, calls = Loop(history), []
    if hooked:
        loop.layer.register_forward_hook(lambda *_: calls.append(1))
    step = loop.layer.bind(loop.memory, lengths=[6, 4])
    found = [step(query) for query in loop.queries][-1]
    assert_same(loop.outcome(found), loop.outcome(loop.expected(loop.queries)))
    assert len(calls) == 3 * hooked


def test_the_history_is_carried_without_weights_and_by_every_route(backend):
    loop = Loop()
    expected = loop.outcome(loop.expected(loop.queries)[:1])

    def run_loop():
        step = loop.layer.bind(loop.memory, lengths=tensor([6, 4]), need_weights=False)
        context, weights = [step(query) for query in loop.queries][-1]
        assert weights is None
        return (context,)

    torch.compiler.reset()
    for function in (run_loop, torch.compile(run_loop, fullgraph=True, backend="aot_eager")):
        assert_same(loop.outcome(function()), expected)
    loss = run_loop()[0].square().sum()
    assert_same(grad(loss, loop.leaves, create_graph=True, retain_graph=True), expected[1])
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert_same(grad(loss, loop.leaves), expected[1])


def test_a_beam_is_reordered_and_selected_with_its_history(backend):
    loop, parents = Loop(batch_first=False), tensor([[1, 1, 0], [0, 1, 0]])
    first, second, third = loop.queries[0], normal(2, 2, 3, dtype=WIDE), normal(2, 3, 3, dtype=WIDE)
    step = loop.layer.bind(loop.memory.transpose(0, 1), lengths=[6, 4])
    step(first)
    step(second.transpose(0, 1))
    step.reorder(parents)
    context, weights = step.select([1])(third[1:].transpose(0, 1))
    paths = torch.stack([first[1].expand(3, 3), second[1, parents[1]], third[1]])[:, None]
    assert_same(
        loop.outcome((context.transpose(0, 1), weights)), loop.outcome(loop.expected(paths, loop.memory[1:], [4]))
    )


def test_a_checkpointed_step_needs_its_history_passed():
    loop = Loop()
    step, history = loop.layer.bind(loop.memory, lengths=[6, 4]), torch.zeros(2, 2, 6, device=DEVICE, dtype=WIDE)
    for query in loop.queries:
        *found, history = checkpoint(
            lambda q, h: (*step(q, history=h), step.history), query, history, use_reentrant=False
        )
    assert_same(loop.outcome(tuple(found)), loop.outcome(loop.expected(loop.queries)))
    with pytest.raises(RuntimeError, match="pass history="):
        checkpoint(step, loop.queries[0], use_reentrant=False)[0].sum().backward()


def test_the_layer_alone_starts_from_zeros_and_keeps_its_names():
    loop = Loop()
    assert_same(
        copy.deepcopy(loop.layer)(loop.queries[0], loop.memory, lengths=[6, 4]), loop.expected(loop.queries[:1])
    )
    shapes = {name: tuple(value.shape) for name, value in loop.layer.state_dict().items()}
    assert shapes == {"weight": (5, 7), "v": (5,), "bias": (5,), "filters": (2, 2, 3), "location_weight": (5, 2)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"history": normal(2, 1, 9)}, r"history must have shape \[2, 2, 9\], got \[2, 1, 9\]"),
        ({"history": None}, "history must be given with a location"),
        ({"location": None}, "history needs location="),
        (
            {"location": Location(normal(3, 2, 4), normal(6, 3))},
            r"location.filters must have shape .*odd.* got \[3, 2, 4\]",
        ),
        (
            {"location": Location(normal(3, 2, 5), normal(3, 6))},
            r"location.weight must have shape \[6, 3\], got \[3, 6\]",
        ),
    ],
)
@either_way
def test_bad_arguments(change, message, function):
    inputs = make_location_inputs()
    inputs["location"] = Location(inputs.pop("filters"), inputs.pop("location_weight"))
    with pytest.raises(ValueError, match=message):
        (function or additive_attention)(**inputs | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LocationAttention(4, kernel_size=4), "kernel_size must be odd, got 4"),
        (lambda: LocationAttention(4, history="mean"), "history must be one of .* got 'mean'"),
        (lambda: luong_fused.bind(normal(1, 2, 3), location=Location(normal(1, 1, 1), normal(3, 1))), "needs v"),
    ],
)
def test_bad_layer_or_binding(call, message):
    with pytest.raises(ValueError, match=message):
        call()
