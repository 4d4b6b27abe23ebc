"""`fuse` reads the same source alike on every Python. These tests need no PyTorch: see `make test-reading`."""

import importlib.util
import sys
import textwrap
from pathlib import Path

import pytest

_specification = importlib.util.spec_from_file_location(
    "bytecode", Path(__file__).parents[1] / "luong_fused/compat/machinery/bytecode.py"
)
_specification.loader.exec_module(bytecode := importlib.util.module_from_spec(_specification))
needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports came with Python 3.15")


def analyze(body, imports="", allowed=bytecode.AllowedSymbols()):  # noqa: B008 (immutable)
    source = f"{imports}\nclass Layer:\n    def forward(self, a, b, c):\n{textwrap.indent(body, ' ' * 8)}"
    exec(source, names := {"__name__": __name__})
    return bytecode.CodeAnalysis(names["Layer"], ["forward"], allowed)


BRANCH_COUNTS = {
    "return a + b": 0,
    "return a < b": 1,
    "return a is b": 1,
    "return a is None": 1,
    "return not a": 1,
    "return not a in b": 1,
    "return a * (not b) * (c is not a)": 2,
    "return a < b < c": 2,
    "return a and b and c": 2,
    "return a if b else c": 1,
    "return a if not b else c": 1,
    "return a if b is None else c": 1,
    "return a if b is True else c": 1,
    "return a if b > 0 and c else b": 2,
    "return a if (b < c) is None else c": 2,
    "return not (a if b else c)": 2,
    "return (a if b else c) > 0": 2,
    "assert a": 1,
    "while a < b and c: a = a + 1": 2,
    "with a:\n    return b": 0,
    "try:\n    a()\nfinally:\n    if b: c()": 1,
    # An option's name decides nothing that the probe would not see.
    "return a if c == 'dot' else b": 0,
    "return a if c == '' else b": 0,
    "return a if c not in ('dot', '') else b": 0,
    "for x in a: b = b + x": 1,
    "return any(x for x in a)": 1,
    "return tuple(x for x in a)": 1,
    "return list(x for x in (a if b else c))": 2,
    "return all(x > 0 for x in tuple(y for y in a if y))": 4,
    "return [x for x in a if x]": 2,
    # These hide a threshold without a comparison.
    "return a % b + a // c": 2,
    "return a[:b] + a[:, c:]": 2,
    "a[::b] = c": 1,
    "return a[:1] + a[:, -1:, b] + a[::2]": 0,
    "print(a > b, '%d' % c)": 0,
    "print(a := a > b)": 1,
    "return print(a), a > b": 1,
    "def inner(x: a):\n    return x\nreturn inner(b)": 0,
}


@pytest.mark.parametrize(("body", "count"), BRANCH_COUNTS.items(), ids=BRANCH_COUNTS)
def test_branch_count(body, count):
    assert len(analyze(body).branches) == count


def test_names_and_numbers():
    analysis = analyze("assert self.x\nreturn tuple(y @ -1 for y in a[:7]).view(self.size(-40, 0.5, 1000))")
    assert analysis.attributes.keys() == {"x", "size"} and analysis.operations.keys() == {"tuple", "matmul", "view"}
    assert analysis.numbers.keys() == {-1, 7, -40, 0.5, 1000}


UNKNOWN_SYMBOLS = {
    "print(f'{a.min().item():.3f}', 100 * a.detach().norm())": None,
    "return a.data.new(2).zero_().to(device)": None,
    "return a.max(1)": None,
    "return max(a, b)": "builtins.max",
    "return a.data": "data",
    "return a.to('cpu')": "cpu",
    "print(a.clamp_(1))": "clamp_",
    "print(a.fill_(100))": "the constant 100",
    "return print(a), 100": "the constant 100",
    "return print(a).detach()": "detach",
}


@pytest.mark.parametrize(("body", "symbol"), UNKNOWN_SYMBOLS.items(), ids=UNKNOWN_SYMBOLS)
def test_unknown_symbols(body, symbol):
    expected = symbol and f"its code uses {symbol}, which the known layer's does not, at <string>:4"
    assert analyze(body).find_unknown_symbol() == expected


def test_a_variable_that_is_not_set_yet():
    class Layer:
        def forward(self):
            return later

    assert bytecode.CodeAnalysis(Layer, ["forward"]).operations.keys() == {"the variable later"}
    later = None


@needs_lazy_imports
@pytest.mark.parametrize(
    ("imports", "body"),
    [("import math as m", "return m.tanh(a)"), ("from math import exp as f", "return f(a)")]
    + [("from colorsys import rgb_to_yiq", "return rgb_to_yiq(a, b, c)")],
)
def test_a_lazy_import_is_read_as_any_other(imports, body):
    lazy, eager = analyze(body, f"lazy {imports}"), analyze(body, imports)
    assert (lazy.operations, lazy.numbers) == (eager.operations, eager.numbers) != ({}, {})


@needs_lazy_imports
def test_a_lazy_import_that_fails_is_an_unknown_symbol():
    assert "uses absent" in analyze("return absent(a)", "lazy from no_such_package import absent").find_unknown_symbol()


@needs_lazy_imports
def test_a_look_at_an_unknown_module_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "costly.py").write_text("def softmax(x): ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert analyze("return softmax(a)", "lazy from costly import softmax", None).operations.keys() == {"softmax"}
    assert "costly" not in sys.modules
