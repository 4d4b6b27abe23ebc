"""`fuse` on the whole Tacotron 2 of torchaudio and of SpeechBrain. `make test-peers` installs them; else these skip."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from benchmarks.released import released
from luong_fused import fuse, unfuse
from luong_fused.compat.machinery.probing import FixedDropout

from .cases import DEVICE, normal, tensor
from .test_decoder import graph_size
from .test_released_layers import assert_no_spare_branches, trained

pytestmark = pytest.mark.filterwarnings("ignore")
MELS, MAX_STEPS = 3, 5
LENGTHS = tensor([6, 4, 2])


class Torchaudio:
    stops_early, most_steps = "decoder_early_stopping", "decoder_max_step"

    @staticmethod
    def model(frames):
        make = released("torchaudio.models.tacotron2", bare=2).Tacotron2
        mask_padding = False  # with it, the original's backward pass fails
        return make(mask_padding, MELS, 9, frames, 6, 6, 1, 3, 7, MAX_STEPS, 0.2, True, 8, 5, 3, 5, 0.3, 4, 2, 3, 4)

    @staticmethod
    def train(model, tokens, frames, n_frames):
        return model(tokens, LENGTHS, frames, n_frames)


class SpeechBrain:
    stops_early, most_steps = "early_stopping", "max_decoder_steps"

    @staticmethod
    def model(frames):
        make = released("speechbrain.lobes.models.Tacotron2").Tacotron2
        return make(True, MELS, 9, 6, 3, 1, 6, 8, 5, 3, 5, frames, 7, 4, MAX_STEPS, 0.5, 0.3, 0.2, 4, 3, 2)

    @staticmethod
    def train(model, tokens, frames, n_frames):
        return model((tokens, LENGTHS, frames, None, n_frames))


@pytest.fixture(params=[Torchaudio, SpeechBrain])
def toolkit(request):
    return request.param


def pair(toolkit, frames=1, dtype=torch.float64):
    original = toolkit.model(frames).to(DEVICE, dtype)
    fused = copy.deepcopy(original)
    report = fuse(fused)
    assert list(report.swapped) == ["decoder.attention_layer", "decoder"] and not report.left, str(report)
    return original, fused


def assert_train_alike(toolkit, original, fused):
    given = torch.randint(9, (3, 6), device=DEVICE), normal(3, MELS, 4, dtype=torch.float64), tensor([4, 2, 3])
    with FixedDropout():
        found, expected = (trained(model, lambda x: toolkit.train(x, *given)) for model in (fused, original))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def synthesised(decoder, memory, lengths=LENGTHS):
    torch.manual_seed(1)
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        return decoder.infer(memory, lengths), [str(warning.message) for warning in caught]


def test_whole_models_train_and_synthesise_as_before(backend, toolkit, fallback_log):
    (original, fused), tokens = pair(toolkit), torch.randint(9, (3, 6), device=DEVICE)
    assert_no_spare_branches(fused.decoder)
    assert_train_alike(toolkit, original, fused)
    for training in (True, False):
        with FixedDropout(), torch.inference_mode():
            torch.testing.assert_close(*(model.train(training).infer(tokens, LENGTHS) for model in (fused, original)))
    assert not fallback_log()


@pytest.mark.parametrize(("batch", "frames", "steps"), [(3, 2, 3), (1, 1, 3), (3, 1, 1)])
def test_frames_per_step_one_sentence_and_one_step(toolkit, batch, frames, steps, fallback_log):
    decoders = [model.decoder for model in pair(toolkit, frames)]
    memory, truth = (normal(batch, *shape, dtype=torch.float64) for shape in ((6, 6), (frames * steps, MELS)))
    with FixedDropout():
        torch.testing.assert_close(*(trained(x, lambda x: x(memory, truth.mT, LENGTHS[:batch])) for x in decoders))
        torch.testing.assert_close(*(synthesised(decoder, memory, LENGTHS[:batch])[0] for decoder in decoders))
    assert not fallback_log()


@pytest.mark.parametrize("stops_early", [True, False])
def test_synthesis_stops_warns_and_drops_as_before(toolkit, stops_early):
    """The prenet's dropout is on, and draws the original's numbers. 70 steps are two pieces of an unrolling."""
    decoders, memory = [model.decoder.eval() for model in pair(toolkit)], normal(3, 6, 6, dtype=torch.float64)
    for decoder in decoders:
        vars(decoder).update({toolkit.stops_early: False, toolkit.most_steps: 70})
    gates = synthesised(decoders[0], memory)[0][2 if toolkit is Torchaudio else 1].sigmoid()
    gates = gates if toolkit is Torchaudio else gates.view(70, 3).T
    steps = set()
    for threshold in (0.0, float(gates[:, :30].amax(1).min()) - 1e-6, 1.0):
        for decoder in decoders:
            vars(decoder).update({toolkit.stops_early: stops_early, "gate_threshold": threshold})
        (expected, expected_warnings), (found, found_warnings) = (synthesised(x, memory) for x in decoders)
        torch.testing.assert_close(found, expected)
        assert found_warnings == expected_warnings
        steps.add(found[0].shape[2])
    assert len(steps) == (3 if stops_early else 1) and bool(found_warnings) == (toolkit is Torchaudio)


def test_synthesis_with_gradients_keeps_its_loop(toolkit, fallback_log):
    decoders, memory = [model.decoder for model in pair(toolkit)], normal(3, 6, 6, dtype=torch.float64)
    with FixedDropout():
        torch.testing.assert_close(*(trained(decoder, lambda x: x.infer(memory, LENGTHS)[0]) for decoder in decoders))
    assert "it synthesises with gradients" in fallback_log()[0]


def test_autocast(toolkit, fallback_log):
    decoders = [model.decoder for model in pair(toolkit, dtype=torch.float32)]
    memory, truth = normal(3, 6, 6), normal(3, MELS, 3)
    for decoder in decoders:
        decoder.gate_threshold = 1.0
    with FixedDropout(), torch.autocast(DEVICE, torch.bfloat16):
        expected, found = (
            (trained(decoder, lambda x: x(memory, truth, LENGTHS)[:2]), synthesised(decoder, memory)[0][:2])
            for decoder in decoders
        )
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)
    assert not fallback_log()


def test_pickling_and_unfuse(toolkit, fallback_log):
    original, fused = pair(toolkit)
    fused = pickle.loads(pickle.dumps(fused))
    assert_train_alike(toolkit, original, fused)
    assert unfuse(fused) == ["decoder", "decoder.attention_layer"] and type(fused.decoder) is type(original.decoder)
    assert_train_alike(toolkit, original, fused)
    assert not fallback_log()


def test_the_graph_does_not_grow(toolkit):
    decoder, memory = pair(toolkit, dtype=torch.float32)[1].decoder, normal(3, 6, 6)
    assert len({graph_size(decoder(memory, normal(3, MELS, steps), LENGTHS)[0]) for steps in (2, 9)}) == 1


def test_a_hook_leaves_the_loop_in_place(toolkit):
    models = pair(toolkit)
    for name in ("attention_rnn", "decoder_rnn", "gate_layer", "linear_projection", "attention_layer.query_layer"):
        hooks = [
            model.decoder.get_submodule(name).register_forward_pre_hook(lambda _, x: (2 * x[0], *x[1:]))
            for model in models
        ]
        assert fuse(models[1]).left and name in models[1].decoder._get_fallback_reason()
        assert_train_alike(toolkit, *models)
        for hook in hooks:
            hook.remove()


def test_an_edited_synthesis_is_left(toolkit):
    decoder = toolkit.model(1).decoder
    known = type(decoder)

    def infer(self, memory, memory_lengths):
        return known.infer(self, 2 * memory, memory_lengths)

    decoder.__class__ = type("Edited", (known,), {"infer": infer})
    report = fuse(decoder)
    assert list(report.swapped) == ["attention_layer"] and "differs from the replacement's" in report.left[""]


def test_another_class_named_decoder_is_not_reported(toolkit):
    decoder = type("Decoder", (nn.Module,), {})()
    decoder.attention = toolkit.model(1).decoder.attention_layer
    assert not fuse(decoder).left
