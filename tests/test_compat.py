"""The replacement layers give the numbers that the layers they replace computed."""

import json
from pathlib import Path

import pytest
import torch

import luong_fused
from luong_fused import compat

from .cases import DEVICE, normal, tensor

MODULES = {
    "chatbot tutorial": compat.chatbot,
    "translation tutorial": compat.translation,
    "OpenNMT-py 3.5.1": compat.opennmt,
    "eole 0.6.4": compat.eole,
    "pytorch-nlp 0.5.0": compat.torchnlp,
    "fairseq": compat.fairseq,
    "JoeyNMT 2.3.0": compat.joeynmt,
}
CASES = [json.loads(line) for line in Path(__file__).with_name("peer_cases.jsonl").read_text().splitlines()]


every_case = pytest.mark.parametrize(
    "case", CASES, ids=[f"{case['peer']} {' '.join(map(str, case['init'].values()))}" for case in CASES]
)


def built(case):
    return getattr(MODULES[case["peer"]], case["layer"])(**case["init"])


def as_tensor(data):
    guessed = torch.tensor(data, device=DEVICE)
    return (
        torch.tensor(data, device=DEVICE, dtype=torch.float64).requires_grad_()
        if guessed.is_floating_point()
        else guessed
    )


@pytest.mark.parametrize("calls", [1, 2], ids=["unbound", "bound"])
@every_case
def test_recorded_results_and_gradients(backend, case, calls):
    layer = built(case).to(DEVICE, torch.float64)
    layer.load_state_dict({name: as_tensor(value) for name, value in case["state_dict"].items()})
    arguments = {name: as_tensor(value) for name, value in case["arguments"].items()}
    if "first_call" in case:
        layer.compute_proj_keys(arguments["values"])
    if calls == 1:
        results = layer(**arguments)
    else:
        with luong_fused.reuse_memory():
            results = [layer(**arguments) for _ in range(calls)][-1]
    results = list(results) if isinstance(results, tuple) else [results]
    torch.autograd.backward(results, [as_tensor(value) for value in case["output_gradients"]])

    leaves = arguments | dict(layer.named_parameters())
    found = results, {name: leaves[name].grad for name in case["gradients"]}
    expected = [as_tensor(y) for y in case["outputs"]], {name: as_tensor(g) for name, g in case["gradients"].items()}
    # fairseq rounds its scores to float32 on the way to the mask.
    tolerance = 1e-6 if case["peer"] == "fairseq" else 1e-9
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_biases_that_cancel_get_a_zero_gradient():
    chatbot = compat.chatbot.Attn("general", 4).to(DEVICE)
    translation = compat.translation.BahdanauAttention(4).to(DEVICE)
    chatbot(normal(1, 2, 4), normal(5, 2, 4)).square().sum().backward()
    translation(normal(2, 1, 4), normal(2, 5, 4))[0].sum().backward()
    assert chatbot.attn.bias.grad.tolist() == [0] * 4 and translation.Va.bias.grad.tolist() == [0]


def test_sparsemax_is_refused():
    with pytest.raises(ValueError, match="only attn_func='softmax' is fused, got 'sparsemax'"):
        compat.opennmt.GlobalAttention(4, attn_func="sparsemax")


@every_case
def test_the_plain_code_gives_the_recorded_results_too(case):
    """An imported layer runs it once a submodule has a hook, or under the reference backend."""
    with luong_fused.use_backend("reference"):
        test_recorded_results_and_gradients("reference", case, 1)


@every_case
def test_reset_parameters_after_to_empty(case):
    with torch.device("meta"):
        layer = built(case)
    for parameter in layer.to_empty(device=DEVICE).requires_grad_(False).parameters():
        parameter.fill_(torch.nan)
    layer.reset_parameters()
    assert all(parameter.abs().max() <= 1 for parameter in layer.parameters())


def test_lengths_may_be_floats_as_in_opennmt():
    layer, query, memory = compat.opennmt.GlobalAttention(4).to(DEVICE), normal(2, 1, 4), normal(2, 5, 4)
    torch.testing.assert_close(layer(query, memory, tensor([5.0, 2.0])), layer(query, memory, tensor([5, 2])))


def test_joeynmts_layers_raise_its_errors():
    layer, query, values = compat.joeynmt.LuongAttention(4, 4), torch.ones(2, 1, 4), torch.ones(2, 5, 4)
    with pytest.raises(AssertionError):
        layer(query=query, values=values, mask=torch.ones(2, 1, 5, dtype=torch.bool))  # before compute_proj_keys
