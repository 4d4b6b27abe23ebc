"""Behaviour that every adapter shares with its original, on the released packages. `make test-peers` installs them."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks import ocr_model, tacotron_model, translation_models
from benchmarks import released_models as models
from benchmarks.released import released
from benchmarks.workloads import Workload
from luong_fused import fuse, reuse_memory, use_backend
from luong_fused.compat.machinery.base import Replacement
from luong_fused.compat.machinery.probe import Probe
from luong_fused.compat.machinery.probing import FixedDropout

from . import peers
from .cases import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = models.Sizes(Workload("tiny", 2, 3, 6, 8, 8, 5, filters=(3, 1, 5)), DEVICE, torch.float32, 9)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def wrap_layer(layer):
    return models.Released(layer.to(DEVICE), None)


MODELS = {
    "chatbot dot": lambda: wrap_layer(peers.Attn("dot", 4)),
    "chatbot general": lambda: wrap_layer(peers.Attn("general", 4)),
    "chatbot concat": lambda: wrap_layer(peers.Attn("concat", 4)),
    "translation": lambda: translation_models.create_tutorial_decoder(SIZES),
    "seq2seq": lambda: wrap_layer(peers.seq2seq_attention("masked", 6, 4)),
    "seq2seq 3": lambda: translation_models.create_seq2seq(SIZES),
    "seq2seq 4": lambda: translation_models.create_seq2seq(SIZES, is_masked=True),
    "fairseq": lambda: translation_models.create_fairseq_decoder(SIZES),
    "torchnlp": lambda: wrap_layer(released("torchnlp.nn.attention", bare=2).Attention(4)),
    "onmt general": lambda: models.opennmt(SIZES),
    "onmt mlp": lambda: models.opennmt(SIZES, "mlp", "GRU"),
    "eole": lambda: models.eole(SIZES),
    "joeynmt bahdanau": lambda: models.joeynmt(SIZES),
    "joeynmt luong": lambda: models.joeynmt(SIZES, "luong", "gru"),
    **{
        f"speechbrain {x}": functools.partial(models.speechbrain, SIZES, x) for x in ("content", "location", "keyvalue")
    },
    **{
        f"espnet {name}": functools.partial(models.espnet, SIZES, name)
        for name in ("dot", "add", "location", "coverage", "coverage_location")
    },
    "torchaudio": lambda: models.torchaudio_tacotron(SIZES),
    "speechbrain tacotron": lambda: models.speechbrain_tacotron(SIZES),
    "doctr": lambda: models.doctr(SIZES),
    "yoyodyne": lambda: models.yoyodyne(SIZES),
    "nvidia tacotron": lambda: tacotron_model.create_nvidia_tacotron(SIZES),
    "ocr": lambda: ocr_model.ocr(SIZES),
    "ocr embedding": lambda: ocr_model.ocr(SIZES, ocr_model.EmbeddingAttention),
    "ocr training mode": lambda: ocr_model.ocr(SIZES, ocr_model.TrainingModeAttention),
    "ocr gru": lambda: ocr_model.ocr(SIZES, ocr_model.AttentionHead),
    "ocr table": lambda: ocr_model.create_table_head(SIZES),
}


# These share all but a few lines of their code with another entry.
VARIANTS = "chatbot dot", "speechbrain content", "espnet add", "espnet coverage", "joeynmt luong"


@functools.cache
def build_cached_pair(name):
    torch.manual_seed(0)
    original = MODELS[name]().model.eval()
    fused = copy.deepcopy(original)
    assert fuse(fused).swapped
    return original, fused


def build_pair(name):
    return tuple(map(copy.deepcopy, build_cached_pair(name)))


def get_swapped_modules(name):
    modules = [module for module in build_pair(name)[1].modules() if isinstance(module, Replacement)]
    for module in modules:
        for path in module._unprobed:
            setattr(module, path, nn.Identity())
    return modules


class DeviceProbe(Probe):
    def __init__(self, lengths, step_count=2, scale=1.0, dtype=torch.float32):
        super().__init__(lengths, step_count, scale, dtype)

    def record(self, tensor):
        return super().record(tensor.to(DEVICE))


def get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def run_probe(layer, probe, overwritten_index=None):
    """Return the inputs followed by the differentiable results, and the gradients after one of those is overwritten."""
    torch.manual_seed(0)
    with FixedDropout():  # fairseq's probe applies dropout in eval mode too
        results = [result for result in get_tensors(layer._run_probe(probe)) if result.requires_grad]
    loss = sum((x * torch.arange(x.numel(), device=DEVICE).cos().view(x.shape)).sum() for x in results)
    tensors = [*probe.arguments, *results]
    if overwritten_index is not None:
        tensors[overwritten_index].detach().fill_(1)
    return tensors, torch.autograd.grad(loss, [*probe.leaves, *layer.parameters()], materialize_grads=True)


@pytest.mark.parametrize(("lengths", "scope"), [((5, 3), reuse_memory), ((4,), torch.enable_grad)])
@pytest.mark.parametrize("name", [name for name in MODELS if name not in VARIANTS])
def test_tensors_that_the_original_does_not_save_may_be_overwritten_before_backward(name, lengths, scope):
    for layer in get_swapped_modules(name):
        with use_backend("reference"):  # which runs the original code
            tensors, expected = run_probe(layer, DeviceProbe(lengths))
        for index in range(len(tensors)):
            try:
                with scope():
                    actual = run_probe(layer, DeviceProbe(lengths), index)[1]
            except RuntimeError:
                with use_backend("reference"), pytest.raises(RuntimeError, match="modified"):
                    run_probe(layer, DeviceProbe(lengths), index)
            else:
                assert_close(actual, expected)


# The other layers take no mask.
MASKED = [name for name in MODELS if name.split()[0] not in ("chatbot", "translation", "torchnlp", "doctr", "ocr")]


@pytest.mark.parametrize("name", MASKED)
def test_an_empty_source_gives_finite_results_and_gradients(name, fallback_log):
    for layer in get_swapped_modules(name):
        assert all(tensor.isfinite().all() for tensor in get_tensors(run_probe(layer, DeviceProbe((5, 0)))))
    assert not [line for line in fallback_log() if "original code" in line]


@pytest.mark.parametrize("decoders", [True, False])
@pytest.mark.parametrize("attention_type", ["content", "location", "keyvalue"])
def test_an_empty_utterance_gets_zero_weights_from_the_first_step(attention_type, decoders):
    decoder = models.speechbrain(SIZES, attention_type).model.dec
    fuse(decoder, decoders=decoders)
    weights = decoder(SIZES.normal(3, 128), SIZES.memory(), torch.tensor([1.0, 0.02], device=DEVICE))[1]
    assert not weights[1].any() and weights[0].all()


@pytest.mark.parametrize("make", [models.speechbrain, models.espnet, models.torchaudio_tacotron])
def test_more_location_channels_than_the_kernels_take(triton_backend, make, fallback_log):
    original, train, _ = make(SIZES._replace(workload=SIZES.workload._replace(filters=(257, 1, 3))))
    fused = copy.deepcopy(original.eval())
    assert len(fuse(fused).swapped) == 2
    assert_close(*(torch.manual_seed(1) and train(model) for model in (fused, original)))
    assert "more channels than the kernels take" in fallback_log()[0]


def reject_memory(name, memory):
    raise ValueError(f"{name} is rejected")


def draw_numbers(module, args):
    torch.rand(())
    random.random()


@pytest.mark.parametrize("name", MODELS)
def test_a_fallback_draws_the_random_numbers_of_the_original(name, monkeypatch):
    """Every submodule that may have a hook gets one that draws, and then the last check of the fused code fails."""
    layers = get_swapped_modules(name)
    monkeypatch.setattr("luong_fused.compat.machinery.base.check_memory", reject_memory)
    for layer in layers:
        for module in list(layer.modules())[1:]:
            hook = module.register_forward_pre_hook(draw_numbers)
            if layer._get_fallback_reason() is not None:
                hook.remove()
        draws = []
        for backend_name in ("reference", None):
            torch.manual_seed(1)
            random.seed(1)
            with use_backend(backend_name):
                layer._run_probe(DeviceProbe((5, 3)))
            draws.append((torch.rand(()).item(), random.random()))
        assert draws[0] == draws[1]


def record_last_arguments(layer, lengths):
    calls = []
    with layer.register_forward_pre_hook(lambda _, args: calls.append(args)):
        layer._run_probe(DeviceProbe(lengths))
    return tuple(tensor.detach() for tensor in calls[-1])


@pytest.mark.parametrize("name", ["chatbot concat", "translation", "seq2seq", "fairseq", "onmt mlp", "yoyodyne"])
def test_an_exported_layer_keeps_its_batch_size_and_source_length_dynamic(name):
    layer = get_swapped_modules(name)[-1]
    examples, arguments = (record_last_arguments(layer, lengths) for lengths in ((7, 3), (9,) * 9))
    shapes = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(example.shape) if size != argument.shape[axis]}
        for example, argument in zip(examples, arguments, strict=True)
    ]
    exported = torch.export.export(layer, examples, dynamic_shapes=shapes).module()
    with use_backend("reference"):
        expected = layer(*arguments)
    assert_close(exported(*arguments), expected)


@pytest.mark.parametrize("name", ["speechbrain location", "speechbrain keyvalue"])
def test_an_exported_decoder_keeps_its_sizes_dynamic(name):
    original, fused = (model.dec for model in build_pair(name))

    def create_arguments(batch_size, step_count, source_length):
        shapes = (batch_size, step_count, 128), (batch_size, source_length, 8)
        return *(torch.randn(shape, device=DEVICE) for shape in shapes), torch.linspace(1, 0.5, batch_size).to(DEVICE)

    dynamic = torch.export.Dim.DYNAMIC
    shapes = {0: dynamic, 1: dynamic}, {0: dynamic, 1: dynamic}, {0: dynamic}
    exported = torch.export.export(fused, create_arguments(2, 3, 7), dynamic_shapes=shapes).module()
    arguments = create_arguments(4, 4, 4)
    assert_close(exported(*arguments), original(*arguments))
