"""The layers: parameters, layouts, and the rest of Luong's model."""

import pytest
import torch
from torch.autograd import grad

from luong_fused import AttentionalState, LocalAttention, LuongAttention, Window, reference

from .cases import DEVICE, DTYPES, assert_same, normal, oracle, tensor

WIDE = {"device": DEVICE, "dtype": torch.float64}
LAYERS = {
    "general": (lambda: LuongAttention("general", 3, 4), {"weight": (3, 4)}),
    "concat": (lambda: LuongAttention("concat", 3, 4, 5, bias=True), {"weight": (5, 7), "v": (5,), "bias": (5,)}),
    "state": (lambda: AttentionalState(3, 4, 5, bias=True), {"output.weight": (5, 7), "output.bias": (5,)}),
    "added state": (lambda: AttentionalState(3, 4, 5, "add"), {"output.weight": (5, 4), "query.weight": (5, 3)}),
    "local": (lambda: LocalAttention(LuongAttention("dot", 3)), {"position_weight": (3, 3), "position_v": (3,)}),
}


def wide(*shape):
    return normal(*shape, dtype=torch.float64).requires_grad_()


@pytest.mark.parametrize(("make", "shapes"), LAYERS.values(), ids=LAYERS)
def test_checkpoint_format_1(make, shapes):
    """Saved models depend on these names and shapes."""
    assert {name: tuple(value.shape) for name, value in make().state_dict().items()} == shapes


@pytest.mark.parametrize("name", LAYERS)
def test_reset_parameters_fills_everything_and_follows_the_seed(name):
    def reset(seed):
        layer = LAYERS[name][0]().requires_grad_(False)
        for parameter in layer.parameters():
            parameter.fill_(torch.nan)
        torch.manual_seed(seed)
        layer.reset_parameters()
        return torch.cat([parameter.flatten() for parameter in layer.parameters()])

    assert reset(1).abs().max() < 1
    assert reset(1).equal(reset(1)) and not reset(1).equal(reset(2))


@pytest.mark.parametrize("score", ["dot", "general", "concat"])
def test_time_first(backend, score):
    layer = LuongAttention(score, 3, batch_first=False, **WIDE)
    query, memory, values = wide(4, 2, 3), wide(5, 2, 3), wide(5, 2, 6)
    leaves = [query, memory, values, *layer.parameters()]
    batch_first = [x.transpose(0, 1) for x in (query, memory, values)]
    context, weights = oracle(score)(*batch_first[:2], *layer.parameters(), values=batch_first[2], lengths=[5, 2])
    expected = context.transpose(0, 1), weights, grad(context.square().sum(), leaves)
    step = layer.bind(memory, values=values, lengths=[5, 2])
    for context, weights in (
        layer(query, memory, values=values, lengths=[5, 2]),
        step(query),
        step(query, keys=step.keys),
    ):
        assert_same((context, weights, grad(context.square().sum(), leaves, retain_graph=True)), expected)


def test_dropout_applies_in_training_mode_only():
    layer, query, memory = LuongAttention("dot", 3, dropout_p=0.5), normal(4, 3), normal(4, 9, 3)
    assert not layer(query, memory)[1].all() and not layer.bind(memory)(query)[1].all()
    assert layer.eval()(query, memory)[1].all() and layer.bind(memory)(query)[1].all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("combine", "output_size"), [("concat", 5), ("add", 5), ("add", 3)])
def test_attentional_state(dtype, combine, output_size):
    layer = AttentionalState(3, 4, output_size, combine, bias=True, device=DEVICE, dtype=dtype)
    leaves = [
        normal(2, 6, 3, dtype=dtype).requires_grad_(),
        normal(2, 6, 4, dtype=dtype).requires_grad_(),
        *layer.parameters(),
    ]
    assert len(leaves) == (5 if (combine, output_size) == ("add", 5) else 4)
    formula = reference.attentional_state if combine == "concat" else reference.added_state
    found, expected = ((y, grad(y.square().sum(), leaves)) for y in (layer(*leaves[:2]), formula(*leaves)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)  # so its error is the reference's own


@pytest.mark.parametrize("alignment", ["monotonic", "predictive"])
@pytest.mark.parametrize(
    "padding", [{"lengths": [9, 3]}, {"key_padding_mask": torch.arange(9, device=DEVICE) >= tensor([[9], [3]])}]
)
def test_local_attention(backend, alignment, padding):
    layer = LocalAttention(LuongAttention("general", 3, **WIDE), alignment, radius=2)
    query, memory, lengths = wide(2, 5, 3), wide(2, 9, 3), tensor([[9], [3]])
    leaves = [query, memory, *layer.parameters()]
    if alignment == "monotonic":
        window = Window(tensor([[0, 1, 2, 3, 4], [0, 1, 2, 2, 2]]), 2)
    else:
        window = Window(reference.predicted_center(query, lengths, layer.position_weight, layer.position_v), 2, 1.0)
    context, weights = reference.general_attention(query, memory, layer.attention.weight, window=window, **padding)
    expected = context, weights, grad(context.square().sum(), leaves)
    assert all(gradient.any() for gradient in expected[2])

    step = layer.bind(memory, **padding)
    looped = [torch.stack(part, 1) for part in zip(*(step(query[:, t], t) for t in range(5)), strict=True)]
    for context, weights in (layer(query, memory, **padding), looped):
        assert_same((context, weights, grad(context.square().sum(), leaves)), expected)
    beam = query[1:, 4:].expand(1, 2, 3)
    assert_same(step.select([1])(beam, 4)[1], expected[1][1:, 4:].expand(1, 2, 9))


def test_a_position_for_each_sentence_of_a_beam():
    layer = LocalAttention(LuongAttention("dot", 3), "monotonic", radius=0)
    weights = layer(normal(2, 2, 3), normal(2, 9, 3), tensor([1, 7]), lengths=[9, 4])[1]
    assert weights.argmax(2).tolist() == [[1, 1], [3, 3]]


@pytest.mark.parametrize("alignment", ["monotonic", "predictive"])
def test_local_attention_counts_from_the_first_real_position(backend, alignment):
    layer = LocalAttention(LuongAttention("dot", 3, **WIDE), alignment, radius=1)
    query, memory = wide(1, 4, 3), wide(1, 6, 3)
    padded, padding = torch.cat([wide(1, 5, 3), memory], 1), torch.arange(11, device=DEVICE)[None] < 5
    expected = layer(query, memory)[0]
    assert_same(layer(query, padded, key_padding_mask=padding)[0], expected)
    assert_same(layer.bind(padded, mask=~padding).select([0])(query[:, 3], 3)[0], expected[:, 3])


def test_a_position_predictor_is_made_where_a_dot_layer_lies():
    for layer in (LuongAttention("dot", 3, dtype=torch.float64), LuongAttention("dot", 3).double()):
        assert LocalAttention(layer).position_v.dtype is torch.float64
    assert LocalAttention(LuongAttention("dot", 3, device="meta")).position_v.is_meta
