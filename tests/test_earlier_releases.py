"""The layers that earlier releases saved still load. tests/test_docs.py runs the programs of their manuals."""

import copy
import gzip
import io

import pytest
import torch

import luong_fused
from luong_fused.compat.machinery.base import Replacement

from .cases import SAVED


def saved_layers():
    """By release and name: a whole pickled layer, its arguments, its results and its `state_dict`.

    A decoder's arguments and results each hold a `DecoderState`.
    """
    return {
        f"{release} {name}": saved
        for stem, release in (("layers", "0.1.1"), ("layers", "0.2.0"), ("layers", "0.3.0"), ("compat", "0.3.0"))
        for name, saved in torch.load(SAVED / f"{stem}-{release}.pt", weights_only=False).items()
    }


@pytest.mark.parametrize("chosen", [None, "reference"])
@pytest.mark.parametrize("name", list(saved_layers()))
def test_a_pickled_layer_gives_its_results_and_takes_its_state_dict(name, chosen):
    saved = saved_layers()[name]
    layer, state = saved["layer"], copy.deepcopy(saved["state_dict"])
    with luong_fused.use_backend(chosen):
        torch.testing.assert_close(layer(*saved["arguments"]), saved["results"])
        for parameter in layer.parameters():
            parameter.detach().zero_()
        layer.float().load_state_dict(state)
        torch.testing.assert_close(layer(*saved["arguments"]), saved["results"])


@pytest.mark.parametrize("name", ["dot", "general", "concat", "predictive"])
def test_a_pickled_layer_binds(name):
    saved = saved_layers()[f"0.1.1 {name}"]
    query, memory = saved["arguments"]
    torch.testing.assert_close(saved["layer"].bind(memory)(query), saved["results"])


@pytest.mark.parametrize("release", ["0.1.1", "0.2.0", "0.3.0"])
def test_a_pickled_model_is_still_fused_and_can_be_unfused(release):
    saved = saved_layers()[f"{release} fused"]
    assert isinstance(saved["layer"].attention, Replacement) and luong_fused.unfuse(saved["layer"]) == ["attention"]
    assert not saved["layer"]._forward_hooks
    torch.testing.assert_close(saved["layer"](*saved["arguments"]), saved["results"])


def load_exported_decoders():
    """By name: a program that 0.3.0 exported, its arguments, and its results and memory gradient after the seed 1."""
    return torch.load(io.BytesIO(gzip.decompress((SAVED / "exported-decoders-0.3.0.pt.gz").read_bytes())))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("name", list(load_exported_decoders()))
def test_an_exported_decoder_gives_its_results_and_gradients(name):
    saved = load_exported_decoders()[name]
    program, (inputs, memory, lengths) = torch.export.load(io.BytesIO(saved["program"])).module(), saved["arguments"]
    torch.manual_seed(1)
    results = program(inputs, memory.requires_grad_(), lengths)
    torch.testing.assert_close(list(results), saved["results"])
    torch.testing.assert_close(torch.autograd.grad(results[0].sin().sum(), memory)[0], saved["gradient"])
