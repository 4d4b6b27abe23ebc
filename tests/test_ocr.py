"""`fuse` on the decoder of deep-text-recognition-benchmark, as benchmarks/ocr_model.py computes it."""

import copy
import pickle

import pytest
import torch
from torch import nn

from benchmarks import ocr_model
from benchmarks.released_models import Sizes
from benchmarks.workloads import Workload
from luong_fused import fuse, unfuse

from .cases import DEVICE
from .test_decoder import graph_size
from .test_released_layers import assert_no_spare_branches, trained

SIZES = Sizes(Workload("tiny", 3, 4, 5, 8, 6, 8), DEVICE, torch.float32)


def pair(**options):
    original = ocr_model.ocr(SIZES).model
    for parameter in original.parameters():
        parameter.data.mul_(4 if parameter.dim() > 1 else 0.5)  # or the likeliest character would never change
    fused = copy.deepcopy(original)
    report = fuse(fused, **options)
    assert set(report.swapped) == ({"attention_cell"} if options else {"attention_cell", ""}), str(report)
    assert not report.left
    return original, fused


def assert_alike(original, fused, is_train, steps=4, tolerance=1e-4):
    memory, text = nn.Parameter(SIZES.memory()), torch.randint(ocr_model.CLASSES, (3, 6), device=DEVICE)
    original.memory = fused.memory = memory  # so that its gradient is compared
    found, expected = (trained(model, lambda x: x(memory, text, is_train, steps - 1)) for model in (fused, original))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return found[0][0]


@pytest.mark.parametrize(("is_train", "steps"), [(True, 4), (False, 4), (True, 1), (False, 1)])
def test_results_and_gradients(backend, is_train, steps, fallback_log):
    original, fused = pair()
    assert_no_spare_branches(fused)
    scores = assert_alike(original, fused, is_train, steps)
    assert len(scores.argmax(2).unique()) > 1 and not fallback_log()


@pytest.mark.accuracy
@pytest.mark.decoder
def test_evaluation_needs_no_text(backend, monkeypatch):
    (original, fused), memory = pair(), SIZES.memory()
    if backend == "triton":  # the loop runs on the device, so it calls no layer
        monkeypatch.setattr(fused.generator, "_call_impl", None)
    with torch.inference_mode():
        torch.testing.assert_close(fused(memory, None, False, 4), original(memory, None, False, 4))


def test_the_cell_alone(backend):
    assert_alike(*pair(decoders=False), True)


@pytest.mark.parametrize("is_train", [True, False])
def test_autocast(is_train):
    (original, fused), memory, text = pair(), SIZES.memory(), torch.randint(9, (3, 2), device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = fused(memory, text, is_train, 1)
        if not is_train:  # in bfloat16 a near tie can go either way, so the original follows our own first choice
            text = torch.stack([torch.zeros_like(text[:, 0]), found[:, 0].argmax(1)], 1)
        expected = original(memory, text, True, 1).to(original(memory, text, is_train, 1).dtype)
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)
    found.sum().backward()
    assert all(parameter.grad.dtype is torch.float32 for parameter in fused.parameters())


def test_pickling_and_unfuse():
    original, fused = pair()
    fused = pickle.loads(pickle.dumps(fused))
    assert_alike(original, fused, True)
    assert unfuse(fused) == ["", "attention_cell"] and type(fused) is ocr_model.Attention
    assert_alike(original, fused, True, tolerance=0)


def test_the_graph_does_not_grow():
    fused, memory, text = pair()[1], SIZES.memory(), torch.randint(9, (3, 9), device=DEVICE)
    assert graph_size(fused(memory, text, True, 2)) == graph_size(fused(memory, text, True, 8))


@pytest.mark.parametrize("name", ["attention_cell", "attention_cell.rnn", "attention_cell.h2h", "generator"])
def test_a_hook_leaves_the_loop_in_place(name, fallback_log):
    original, fused = pair()
    for model in (original, fused):
        model.get_submodule(name).register_forward_pre_hook(lambda _, given: None)
    assert_alike(original, fused, False)
    assert f"Attention ran its original code, because {name} has hooks" in fallback_log()[0]


def test_too_short_a_text_fails_as_in_the_original():
    with pytest.raises(IndexError):
        pair()[1](SIZES.memory(), torch.randint(9, (3, 2), device=DEVICE), True, 3)


def test_a_model_that_moves_its_states_to_another_device_is_swapped(monkeypatch):
    monkeypatch.setattr(ocr_model, "device", torch.device("meta"))
    pair()


def test_an_edited_loop_is_left():
    class Attention(ocr_model.Attention):
        def step(self, state, memory, characters):
            return super().step(state[::-1], memory, characters)

    report = fuse(Attention(6, 8, 5))
    assert list(report.swapped) == ["attention_cell"] and "differs from the replacement's" in report.left[""]
