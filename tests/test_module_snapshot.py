"""A step of a search skips the checks of its modules only while none of them has changed."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from luong_fused import AttentionalState, AttentionDecoder, LuongAttention, create_decoder
from luong_fused.core.module_snapshot import ModuleSnapshot

from .cases import DEVICE, assert_same, normal

OPTIONS = {"device": DEVICE, "dtype": torch.float64}


class Scaled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


def replace_hook_table(module):
    module._forward_hooks = type(module._forward_hooks)()
    module.register_forward_hook(lambda module, args, output: -output)


def rename_attribute(module):
    module.renamed = vars(module).pop("in_features")


LINEAR_CHANGES = {
    "parameter": lambda linear: setattr(linear, "weight", nn.Parameter(linear.weight.detach().cos())),
    "bias": lambda linear: setattr(linear, "bias", nn.Parameter(linear.weight.detach()[:, 0].cos())),
    "hook": lambda linear: linear.register_forward_hook(lambda module, args, output: -output),
    "pre-hook": lambda linear: linear.register_forward_pre_hook(lambda module, args: -args[0]),
    "hook table": replace_hook_table,
    "forward": lambda linear: setattr(linear, "forward", lambda inputs: -inputs @ linear.weight.T),
    "class": lambda linear: setattr(linear, "__class__", Scaled),
    "parametrisation": lambda linear: parametrize.register_parametrization(linear, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", [*LINEAR_CHANGES.values(), nn.Module.eval, rename_attribute])
def test_a_snapshot_notices_a_change(change):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    snapshot = ModuleSnapshot(model.modules(), model.parameters())
    assert snapshot.is_valid()
    change(model[0])
    assert not snapshot.is_valid()


def test_a_snapshot_notices_a_child_a_global_hook_and_the_method_of_a_subclass(monkeypatch):
    model = nn.Sequential(first := Scaled(1, 1))
    snapshot = ModuleSnapshot(model.modules(), ())
    model[0] = copy.deepcopy(first)
    assert not snapshot.is_valid()
    model[0] = first
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert not snapshot.is_valid()
    assert snapshot.is_valid()
    monkeypatch.setattr(Scaled, "forward", nn.Linear.forward)
    assert not snapshot.is_valid()


def test_a_snapshot_watches_a_tensor_attribute_only_if_it_is_a_parameter():
    module = nn.Module()
    module.weight, module.previous_weights = torch.ones(1), torch.ones(1)
    snapshot = ModuleSnapshot([module], [module.weight])
    module.previous_weights = torch.ones(1)
    assert snapshot.is_valid()
    module.weight = torch.ones(1)
    assert not snapshot.is_valid()


@pytest.mark.parametrize("change", LINEAR_CHANGES)
@pytest.mark.parametrize("target", ["attentional_state", "output_projection", "key_projection"])
@torch.no_grad()
def test_a_bound_step_follows_a_change_after_repeated_steps(target, change):
    cell, linear = nn.LSTMCell(8, 4, **OPTIONS), nn.Linear(4, 4, bias=False, **OPTIONS)
    state = AttentionalState(4, 4, 4, **OPTIONS)
    if target == "attentional_state":
        decoder = AttentionDecoder([cell], LuongAttention("general", 4, **OPTIONS), state)
    else:
        decoder = create_decoder(cell, key_projection=linear, output_projection=state.output)
    memory, row = normal(2, 5, 4, dtype=torch.float64), normal(2, 4, dtype=torch.float64)
    step = decoder.bind(memory)
    before = [step(row)[0] for _ in range(4)][-1]
    LINEAR_CHANGES[change](linear if target == "key_projection" else state.output)
    expected = decoder(row[:, None], memory)[0][:, 0]
    assert_same(step(row)[0], expected)
    assert torch.allclose(before, expected) == ((target, change) == ("key_projection", "bias"))  # which cancels
