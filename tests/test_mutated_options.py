"""A caller may change lengths, masks and window centers in place between the forward and the backward pass."""

import pytest
import torch

from luong_fused import LocalAttention, LuongAttention, Window, use_backend

from .cases import DEVICE, assert_same, normal, tensor

MASK = [[[1, 1, 0, 1], [0, 1, 1, 1]], [[1, 1, 0, 0], [1, 0, 0, 0]]]
OPTIONS = {
    "lengths": lambda: ("lengths", tensor([4, 2])),
    "host lengths": lambda: ("lengths", torch.tensor([4, 2])),
    "padding mask": lambda: ("mask", tensor(MASK).bool()[:, 0].contiguous()),
    "single-row mask": lambda: ("mask", tensor(MASK).bool()[:, :1].contiguous()),
    "query mask": lambda: ("mask", tensor(MASK).bool()),
    "key_padding_mask": lambda: ("key_padding_mask", tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()),
    "center": lambda: ("window", tensor([3.0, 2.0], torch.float64)),
}
CASES = [
    (kind, option) for kind in ("call", "step", "local") for option in OPTIONS if (kind, option) != ("local", "center")
]


@pytest.mark.parametrize(("kind", "option"), CASES)
@pytest.mark.parametrize(
    ("name", "create_graph"), [("torch", False), ("torch", True), ("triton", False), ("reference", False)]
)
def test_changing_an_option_in_place_does_not_change_the_gradient(name, create_graph, kind, option):
    layer = LuongAttention("general", 3, device=DEVICE, dtype=torch.float64)
    layer = LocalAttention(layer, radius=1) if kind == "local" else layer
    query, memory = (normal(2, size, 3, dtype=torch.float64).requires_grad_() for size in (2, 4))

    def compute_gradients(mutate):
        keyword, value = OPTIONS[option]()
        keywords = {keyword: Window(value, 1) if keyword == "window" else value}
        with use_backend(name):
            context, _ = layer.bind(memory, **keywords)(query) if kind == "step" else layer(query, memory, **keywords)
        if mutate:
            value.zero_()
        return torch.autograd.grad(context.sin().sum(), (query, memory), create_graph=create_graph)

    assert_same(compute_gradients(True), compute_gradients(False))
