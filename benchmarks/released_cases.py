"""The cases that time a released package's whole model before and after `fuse`."""

import copy
import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import luong_fused

from . import measure
from . import released_models as models
from .case import BenchmarkCase, Reference, Results, discard_results
from .checking import EQUIVALENCE_TOLERANCE
from .ocr_model import OCR, TABLE, AttentionHead, EmbeddingAttention, create_table_head, ocr
from .tacotron_model import create_nvidia_tacotron
from .translation_models import MAX_LENGTH, create_fairseq_decoder, create_seq2seq, create_tutorial_decoder
from .workloads import LOCATION, WORKLOADS, CaseConfig, Workload

# A gradient whose terms cancel, such as that of a bias before a softmax, is judged against this share of the whole.
MIN_GRADIENT_SHARE = 0.01
TRANSLATE, BEAM, (TACOTRON, SPEECH, _) = WORKLOADS[0], WORKLOADS[-1], LOCATION
# Fewer steps where a run would take minutes. Each step costs the same.
TACOTRON, SPEECH_SEARCH = (
    workload._replace(name=f"{workload.name}, {steps} steps", steps=steps)
    for workload, steps in ((TACOTRON, 80), (SPEECH, 20))
)
SYNTHESIS = TACOTRON._replace(name="one utterance, 200 steps", batch=1, steps=200)
type ModelFactory = Callable[[models.Sizes], models.Released]
TRANSLATORS: dict[str, ModelFactory] = {
    "OpenNMT-py general": functools.partial(models.opennmt, score="general"),
    "OpenNMT-py mlp": functools.partial(models.opennmt, score="mlp"),
    "eole general": models.eole,
    "eole mlp": functools.partial(models.eole, score="mlp"),
    "JoeyNMT luong": functools.partial(models.joeynmt, score="luong"),
    "JoeyNMT bahdanau": models.joeynmt,
    "fairseq LSTM": create_fairseq_decoder,
}
TUTORIAL = Workload("tutorial", 32, MAX_LENGTH, MAX_LENGTH, 128, 128, 128)
# Each is trained, and decodes greedily.
GREEDY_DECODERS: dict[str, tuple[ModelFactory, Workload]] = {
    "OCR": (ocr, OCR),
    "OCR with an embedding": (functools.partial(ocr, model_class=EmbeddingAttention), OCR),
    "OCR with a GRU": (functools.partial(ocr, model_class=AttentionHead), OCR),
    "translation tutorial": (create_tutorial_decoder, TUTORIAL),
    "pytorch-seq2seq 3": (create_seq2seq, TRANSLATE),
    "pytorch-seq2seq 4": (functools.partial(create_seq2seq, is_masked=True), TRANSLATE),
}
SYNTHESISERS: dict[str, ModelFactory] = {
    "torchaudio Tacotron 2": models.torchaudio_tacotron,
    "SpeechBrain Tacotron 2": models.speechbrain_tacotron,
    "NVIDIA Tacotron 2": create_nvidia_tacotron,
}
RECOGNISERS: dict[str, ModelFactory] = {"SpeechBrain location": models.speechbrain, "ESPnet location": models.espnet}


class ReleasedModel(NamedTuple):
    name: str
    create: ModelFactory
    workload: Workload
    training: bool


RELEASED_MODELS = [
    *(ReleasedModel(name, create, TRANSLATE, True) for name, create in TRANSLATORS.items()),
    *(ReleasedModel(name, create, BEAM, False) for name, create in TRANSLATORS.items()),
    *(ReleasedModel(name, create, TACOTRON, True) for name, create in SYNTHESISERS.items()),
    *(ReleasedModel(name, create, SYNTHESIS, False) for name, create in SYNTHESISERS.items()),
    *(ReleasedModel(name, *case, True) for name, case in GREEDY_DECODERS.items()),
    *(ReleasedModel(f"{name} greedy", *case, False) for name, case in GREEDY_DECODERS.items()),
    ReleasedModel("table head greedy", create_table_head, TABLE, False),
    *(ReleasedModel(name, create, SPEECH, True) for name, create in RECOGNISERS.items()),
    *(ReleasedModel(name, create, SPEECH_SEARCH, False) for name, create in RECOGNISERS.items()),
    ReleasedModel("ESPnet location, sampled", functools.partial(models.espnet, sampling_probability=0.2), SPEECH, True),
]


def _copy_model(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).to(measure.DEVICE)  # `to` makes a copied RNN's weights contiguous again, for cuDNN


def _disable_dropout(model: nn.Module) -> nn.Module:
    """Select eval mode, except that RNNs keep their mode: cuDNN has no backward pass in eval mode."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
        else:
            module.training = False
    return model


def _concatenate_floats(outputs: object) -> Tensor:
    """Tokens are omitted: rounding can break a near tie either way, which hardly changes the scores."""
    tensors = [torch.as_tensor(leaf) for leaf in tree_leaves(outputs) if isinstance(leaf, (Tensor, float))]
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors if tensor.is_floating_point()])


def create_released_case(config: CaseConfig, create_model: ModelFactory) -> BenchmarkCase:
    """The timed models keep their dropout. The check runs copies of them with dropout off.

    Several packages run only in float32, so the reference is the original model in float32.
    """
    torch.manual_seed(0)
    released = create_model(models.Sizes(config.workload, measure.DEVICE, torch.float32))
    original = released.model.train(config.training)
    timed_models = {"eager": original, "fuse": _copy_model(original)}
    report = luong_fused.fuse(timed_models["fuse"])
    assert report.swapped, str(report)
    checked_models = {provider: _disable_dropout(_copy_model(model)) for provider, model in timed_models.items()}

    def run_model(model: nn.Module) -> object:
        if not config.training:
            assert released.infer is not None
            return released.infer(model)
        model.zero_grad()
        models.backward(outputs := released.train(model))
        return outputs

    def compute_checked_results(provider: str) -> Results:
        torch.manual_seed(1)  # Tacotron 2's prenet applies dropout in eval mode too
        random.seed(1)  # for scheduled sampling
        model = checked_models[provider]
        results = {"outputs": _concatenate_floats(run_model(model))}
        return results | {f"d_{name}": x.grad for name, x in model.named_parameters() if x.grad is not None}

    def compute_reference() -> Reference:
        results = compute_checked_results("eager")
        gradients = {name: tensor for name, tensor in results.items() if name != "outputs"}
        min_size = MIN_GRADIENT_SHARE * nn.utils.get_total_norm(gradients.values()).item()
        return Reference(results, results, dict.fromkeys(gradients, min_size), EQUIVALENCE_TOLERANCE)

    return BenchmarkCase(
        list(timed_models),
        lambda provider: discard_results(functools.partial(run_model, timed_models[provider])),
        compute_reference,
        compute_checked_results,
        is_capturable=False,
    )
