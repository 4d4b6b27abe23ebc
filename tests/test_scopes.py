"""After `fuse`, a memory is projected once in each scope, and nothing is kept or trusted beyond it."""

import copy
import gc
import pickle
import sys
import types
import weakref

import pytest
import torch
from torch import nn

from luong_fused import fuse, reuse_memory
from luong_fused.compat import reuse
from luong_fused.core import runtime

from . import peers
from .cases import DEVICE, SAVED, assert_same, normal

projected = peers.projected  # a fixture


@pytest.fixture
def models():
    original = peers.Decoder(peers.Attn("concat", 4)).to(DEVICE, torch.float64)
    fused = copy.deepcopy(original)
    fuse(fused)
    return original, fused


def batch():
    return normal(2, 4, dtype=torch.float64), normal(5, 2, 4, dtype=torch.float64)


def has_hooks(model):
    """What `torch.cuda.make_graphed_callables` refuses."""
    return any(part._backward_hooks or part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def test_a_fused_model_has_no_hooks_and_its_own_class(models):
    assert not has_hooks(models[1]) and type(models[1]) is peers.Decoder


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_make_graphed_callables(models):
    original, fused = models
    graphed = torch.cuda.make_graphed_callables(fused, tuple(x.requires_grad_() for x in batch()))
    inputs = [x.requires_grad_() for x in batch()]
    assert_same(*(torch.autograd.grad(model(*inputs), [*inputs, *model.parameters()]) for model in (graphed, original)))


@pytest.mark.parametrize("release", ["0.1.1", "0.2.0"])
def test_the_hooks_of_an_earlier_pickle_still_open_a_scope_and_fuse_removes_them(release, monkeypatch):
    saved, scopes = torch.load(SAVED / f"layers-{release}.pt", weights_only=False)["fused"], []
    model, find = saved["layer"], reuse._find_call_scope
    monkeypatch.setattr(reuse, "_find_call_scope", lambda: scopes.append(find()) or scopes[-1])
    for hooked in (True, False):
        assert has_hooks(model) is hooked
        scopes.clear()
        torch.testing.assert_close(model(*saved["arguments"]), saved["results"])
        assert len(set(scopes)) == 1 and None not in scopes
        fuse(model)


def test_a_replica_uses_its_own_weights(models, projected):
    (original, fused), inputs = models, batch()
    replica = fused._replicate_for_data_parallel()
    replica.attention = copy.deepcopy(fused.attention)
    for layer in (original.attention, replica.attention):
        nn.init.ones_(layer.v)
    assert_same(replica(*inputs), original(*inputs))
    assert len(projected) == 1


def test_a_module_that_fuse_never_saw_is_no_scope(models, projected):
    class Trainer(nn.Module):
        def forward(self, model, query, memory):
            model(query, memory)
            model.attention.attn.weight.data.mul_(2)
            return model(query, memory)

    inputs = batch()
    assert_same(*(Trainer()(model, *inputs) for model in models))
    assert len(projected) == 2


@pytest.mark.parametrize("explicit", [False, True])
def test_nothing_outlives_the_scope(models, projected, explicit):
    query, memory = batch()
    gc.disable()
    try:
        with torch.no_grad():
            if explicit:
                with reuse_memory():
                    models[1].attend(query, memory)
            else:
                models[1](query, memory)
        memory = weakref.ref(memory)
        assert memory() is None and [keys() for keys in projected] == [None]
    finally:
        gc.enable()
    assert b"scope" not in pickle.dumps(models[1])


def test_inference_mode_reuses_within_a_block_but_not_within_a_call(models, projected):
    original, fused = models
    with torch.inference_mode():
        inputs = batch()
        assert_same(fused(*inputs), original(*inputs))
        assert len(projected) == 6
        with reuse_memory():
            assert_same(fused(*inputs), original(*inputs))
        assert len(projected) == 7


@pytest.mark.parametrize(("mode", "count"), [(torch.no_grad, 1), (torch.inference_mode, 4)])
def test_blocks_within_a_call_share_its_scope_unless_the_memory_could_change_unseen(models, projected, mode, count):
    def attend(model, memory):
        with reuse_memory():
            model.attend(query, memory)

    with mode():
        query, memory = batch()
        models[1].forward = lambda: [attend(models[1], memory) for _ in range(4)]
        models[1]()
    assert len(projected) == count


@pytest.mark.parametrize(("names_its_graph", "count"), [(True, 3), (False, 5)])
def test_a_call_that_makes_captures_itself_shares_nothing_between_them(
    models, projected, monkeypatch, names_its_graph, count
):
    fused, inputs, now = models[1], batch(), types.SimpleNamespace(graph=None)
    monkeypatch.setattr(runtime, "is_capturing", lambda: now.graph is not None)
    monkeypatch.setattr(reuse, "_get_capturing_graph", lambda: now.graph if names_its_graph else None)

    def forward():
        for now.graph in (None, object(), object()):
            fused.attend(fused.attend(*inputs), inputs[1])

    fused.forward = forward
    fused()
    assert len(projected) == count


def test_a_call_that_make_graphed_callables_captures_is_a_scope(models, projected, monkeypatch):
    def capture():
        return models[1](*batch())

    monkeypatch.setattr(runtime, "is_capturing", lambda: True)
    monkeypatch.setattr(reuse, "_GRAPHED_CALL", capture.__code__)
    capture()
    assert len(projected) == 1


def test_a_frame_keeps_an_extra_local_until_it_returns():
    """Call scopes depend on this behaviour of `f_locals`, and on the variables of `nn.Module.__call__`."""

    def get_callers_scope():
        return weakref.ref(reuse._get_frame_scope(sys._getframe(1)))

    def call():
        first, second = get_callers_scope(), get_callers_scope()
        assert first() is second() is not None
        return first

    assert call()() is None
    assert reuse._MODULE_CALL.co_varnames[:3] == ("self", "args", "kwargs")


class StepDecoder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, query, memory):
        return self.attention(query[None], memory)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        attention = peers.Attn("concat", 4)
        self.step, self.loop = StepDecoder(attention), peers.Decoder(attention)

    def forward(self, query, memory):
        return self.step(query, memory)

    def update_weights(self):
        self.step.attention.attn.weight.data.mul_(2)

    def infer_with_layer(self, query, memory):
        return [self.step.attention(query[None], memory) for _ in range(3)]

    def infer_with_steps(self, query, memory):
        return [self.step(query, memory) for _ in range(3)]

    def update_between_loops(self, query, memory):
        return [(self.loop(query, memory), self.update_weights()) for _ in range(3)]

    def update_between_calls(self, query, memory):
        return [(self(query, memory), self.update_weights()) for _ in range(3)]

    def update_between_blocks(self, query, memory):
        for _ in range(3):
            with reuse_memory():
                weights = self.step.attention(query[None], memory)
            self.update_weights()
        return [weights]

    def stream(self, query, memory):
        for _ in range(3):
            yield self.step(query, memory)


METHOD_SCOPES = {"infer_with_layer": 1, "infer_with_steps": 1, "update_between_loops": 3, "update_between_calls": 3}


@pytest.mark.parametrize(
    ("method", "projection_count"), [*METHOD_SCOPES.items(), ("update_between_blocks", 3), ("stream", 3)]
)
@torch.no_grad()
def test_a_method_other_than_forward_is_a_scope_for_single_steps(method, projection_count, projected):
    original, inputs = Model().to(DEVICE, torch.float64), batch()
    fused = copy.deepcopy(original)
    fuse(fused)
    for _ in range(2):
        projected.clear()
        assert_same(*(list(getattr(model, method)(*inputs)) for model in (fused, original)))
        assert [keys() for keys in projected] == [None] * projection_count
        for model in (fused, original):
            model.update_weights()
