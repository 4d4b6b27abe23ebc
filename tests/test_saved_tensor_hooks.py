"""A saved-tensor hook may return each tensor with other strides."""

import pytest
import torch
from torch import nn

from luong_fused import AttentionDecoder, LocationAttention, LuongAttention, Window

from .cases import DEVICE, normal, tensor

PADDING = [[False] * 5, [False, True, False, False, True], [False, False, True, True, True]]


def pack_transposed(saved):
    saved = saved.detach()
    return saved.transpose(0, -1).contiguous().transpose(0, -1) if saved.dim() > 1 else saved.repeat_interleave(2)[::2]


def assert_hooks_change_no_gradient(function, *leaves):
    def compute_gradients():
        torch.manual_seed(0)
        return torch.autograd.grad(function().square().sum(), leaves)

    expected = compute_gradients()
    with torch.autograd.graph.saved_tensors_hooks(pack_transposed, lambda packed: packed):
        actual = compute_gradients()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("is_bound", [False, True])
def test_attention(backend, is_bound):
    layer = LuongAttention("concat", 4, dropout_p=0.3, device=DEVICE)
    query, memory = normal(3, 2, 4).requires_grad_(), normal(3, 5, 4).requires_grad_()
    options = {"mask": normal(3, 2, 5) > -1, "window": Window(normal(3, 2) + 2, 2, 1.0)}

    def attend():
        return (layer.bind(memory)(query, **options) if is_bound else layer(query, memory, **options))[0]

    assert_hooks_change_no_gradient(attend, query, memory, *layer.parameters())


@pytest.mark.parametrize(
    ("cell_type", "input_size", "create_attention", "style"),
    [
        (nn.GRUCell, 8, lambda: LocationAttention(4, channels=2, kernel_size=3), "context-feeding"),
        (nn.LSTMCell, 4, lambda: LuongAttention("dot", 4), "luong"),
    ],
)
def test_decoder(backend, cell_type, input_size, create_attention, style):
    decoder = AttentionDecoder(cell_type(input_size, 4), create_attention(), style=style).to(DEVICE)
    inputs, memory = normal(3, 2, 4), normal(3, 5, 4).requires_grad_()
    options = {"key_padding_mask": tensor(PADDING, torch.bool), "lengths": tensor([4, 5, 2])}
    assert_hooks_change_no_gradient(lambda: decoder(inputs, memory, **options)[0], memory, *decoder.parameters())
