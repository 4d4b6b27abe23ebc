"""The Python in the README and docs/ runs, and so does that of the earlier manuals."""

import copy
import re
from pathlib import Path

import pytest
import torch

import luong_fused

from .cases import DEVICE, DTYPES, normal, tensor

ROOT = Path(__file__).parent.parent
PAGES = [
    str(path.relative_to(ROOT))
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tests/saved/*.md")])
    if "```python" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES)
def test_snippets(page):
    text, names = (ROOT / page).read_text(encoding="utf-8"), {}
    snippets = re.findall(r"```python\n(.*?)```", text, re.DOTALL) + re.findall(r"`(from luong_fused[^`]*)`", text)
    assert snippets
    for snippet in snippets:
        exec(compile(snippet, page, "exec"), names)


def compute_ported_scores(h, m, coverage, scale, weight, scales, v, wc, Wd, We, g):
    """The formula of each row of the table in migrating.md, with that table's names."""
    joined = Wd(h)[:, None] + We(m)
    return {
        "Keras `Attention`": scale * (m @ h[:, :, None])[..., 0],
        'Keras `Attention(score_mode="concat")`': weight * (scale * (h[:, None] + m)).tanh().sum(2),
        "Keras `AdditiveAttention`": (scales * (h[:, None] + m).tanh()).sum(2),
        "a scoring layer with a bias": g(joined.tanh())[..., 0],
        "a fixed temperature": 2 * joined.tanh() @ v,
        "pointer-generator": (joined + wc * coverage[..., None]).tanh() @ v,
    }


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_recipe_for_another_layer_gives_its_score(dtype):
    width, lengths = 4, tensor([5, 2])
    shapes = {"h": (2, width), "m": (2, 5, width), "coverage": (2, 5), "scale": (), "weight": ()}
    shapes |= dict.fromkeys(["scales", "v", "wc"], (width,))
    operands = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    for name, size in {"Wd": width, "We": width, "g": 1}.items():
        operands[name] = torch.nn.Linear(width, size, device=DEVICE, dtype=dtype)
    exact_operands = {name: operand.double() for name, operand in copy.deepcopy(operands).items()}
    scores = compute_ported_scores(**exact_operands)
    section = (ROOT / "docs/migrating.md").read_text(encoding="utf-8").partition("## Any other layer")[2]
    calls = dict(re.findall(r"^\| (.*?) \| .* \| `(.*)\)` \|$", section, re.MULTILINE))
    assert calls.keys() == scores.keys()
    namespace = {**vars(luong_fused), **operands, "torch": torch, "width": width, "lengths": lengths}
    is_padding, tolerance = torch.arange(5, device=DEVICE) >= lengths[:, None], 8 * torch.finfo(dtype).eps
    for layer, call in calls.items():
        context, weights = eval(f"{call}, values=m, lengths=lengths)", namespace)
        expected = scores[layer].masked_fill(is_padding, -torch.inf).softmax(1)
        expected_results = (expected[:, None] @ exact_operands["m"])[:, 0].to(dtype), expected.to(dtype)
        torch.testing.assert_close((context, weights), expected_results, rtol=tolerance, atol=tolerance)
        if "g.bias" in call:
            assert torch.autograd.grad(context.sum(), operands["g"].bias)[0] == 0


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_each_relative_link_has_a_target(page):
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
