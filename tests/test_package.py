"""The package as a whole: its layers of imports, its signatures, and what it does when PyTorch changes."""

import ast
import graphlib
import importlib.util
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import luong_fused
from luong_fused.core import arguments, runtime

PACKAGE = Path(luong_fused.__file__).parent
# Each may import only from those on later lines.
LAYERS = [
    "__main__",
    "compat accuracy",
    "modules",
    "decoding",
    "attention",
    "autograd",
    "backends reference",
    "kernels core",
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def list_imports(source, package):
    """Return the absolute name of everything that `source`, a module of `package`, imports."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{module}.{alias.name}" for alias in node.names}
    return names


def list_file_imports(path):
    return list_imports(path.read_text(encoding="utf-8"), ".".join(path.relative_to(PACKAGE.parent).parts[:-1]))


def list_imported_layers(path):
    """An import of the package itself, or of a name that it exports, depends on every layer."""
    names = [f"{name}.".split(".") for name in list_file_imports(path)]
    return {layer if layer in DEPTHS else "__main__" for package, layer, *_ in names if package == "luong_fused"}


def test_every_form_of_import_is_found():
    source = "import luong_fused.compat\nfrom luong_fused import modules\nif True: from ..decoding import search"
    expected = {"luong_fused.compat", "luong_fused.modules", "luong_fused.decoding.search"}
    assert list_imports(source, "luong_fused.core") == expected


def test_imports_run_downward():
    paths = [
        path
        for path in {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").glob("*.py")}
        if path.parent != PACKAGE or path.stem not in ("__init__", "__main__")
    ]
    assert len(paths) > 50
    for path in paths:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert [name for name in list_imported_layers(path) if name != own and DEPTHS[name] <= DEPTHS[own]] == [], path
    assert list_imported_layers(PACKAGE / "reference.py") == {"core"}, "the oracle shares no arithmetic"


def test_no_module_is_in_an_import_cycle():
    paths = {*PACKAGE.rglob("*.py"), *(PACKAGE / "kernels").glob("*.py")}
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for name in list_file_imports(path)} - {module}
        for module, path in modules.items()
    }
    assert "luong_fused.decoding.run" in graphlib.TopologicalSorter(graph).static_order()  # which raises on a cycle


@pytest.mark.parametrize(
    ("directory", "forbidden"),
    [
        ("luong_fused", {"benchmarks", "examples", "tools", "tests"}),
        ("kernels", {"benchmarks", "examples", "tools", "tests"}),
        ("examples", {"benchmarks", "tools", "tests"}),
        ("benchmarks", {"tools", "tests"}),
        ("tools", {"tests"}),
    ],
)
def test_the_repositorys_directories_import_in_one_direction(directory, forbidden):
    paths = list((PACKAGE / directory if directory == "kernels" else PACKAGE.parent / directory).rglob("*.py"))
    assert paths
    for path in paths:
        assert not {name.partition(".")[0] for name in list_file_imports(path)} & forbidden, path


LAYER_CLASSES = (
    luong_fused.LuongAttention,
    luong_fused.LocalAttention,
    luong_fused.LocationAttention,
    luong_fused.AttentionDecoder,
)


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(luong_fused, f"{score}_attention") for score in ("dot", "general", "concat", "additive")),
        luong_fused.bind,
        *(getattr(layer, method) for layer in LAYER_CLASSES for method in ("forward", "bind")),
    ],
    ids=lambda function: function.__qualname__,
)
def test_help_shows_every_keyword(function):
    for name in arguments.CallOptions._fields:
        assert name in inspect.signature(function).parameters and f"\n    {name}: " in function.__doc__


def test_this_pytorch_has_every_private_name():
    assert runtime.missing == []


def test_a_pytorch_that_lacks_a_private_name_takes_the_registered_op():
    program = """
import torch, torch._dynamo
private = torch._C._len_torch_dispatch_stack
del torch._C._len_torch_dispatch_stack
import luong_fused
torch._C._len_torch_dispatch_stack = private
assert luong_fused.core.runtime.missing == ["_C._len_torch_dispatch_stack"]
query, memory = torch.randn(2, 3), torch.randn(2, 4, 3, requires_grad=True)
with torch.autograd.profiler.profile() as profile:
    found = torch.autograd.grad(luong_fused.bind(memory)(query)[0].sum(), memory)
assert "luong_fused::attend_backward" in {event.name for event in profile.function_events}
expected = luong_fused.reference.dot_attention(query, memory)[0].sum()
torch.testing.assert_close(found, torch.autograd.grad(expected, memory))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_plain_import_gives_the_accuracy_rule_and_loads_no_compiler():
    program = """
import sys, luong_fused
assert callable(luong_fused.accuracy.judge)
assert "luong_fused.accuracy.baseline" not in sys.modules and "torch._inductor.compile_fx" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
