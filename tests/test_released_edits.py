"""Seeded edits of every known class: an equivalent edit is swapped, and no edit changes a result after `fuse`.

The edited methods are compiled from syntax trees, so they have no source, as in an interactive session.
"""

import ast
import copy
import inspect
import random
import textwrap

import pytest
import torch
from torch import nn

from benchmarks import translation_models
from luong_fused import fuse, use_backend
from luong_fused.compat import fairseq
from luong_fused.compat.swapped import analyze_code, swap_layer

from .test_released_contract import MODELS, SIZES, DeviceProbe, get_swapped_modules, run_probe

pytestmark = pytest.mark.filterwarnings("ignore")
every_model = pytest.mark.parametrize(
    "name", [name for name in MODELS if name not in ("chatbot dot", "chatbot general", "onmt general")]
)

# Each is an identity on small or early inputs, or changes only the gradients. `x` is a variable of the method.
HIDDEN_EDITS = (
    "if len(x) > 40: x = 2 * x",
    "if x.shape[-1] > x.shape[0] * x.shape[0]: x = 2 * x",
    "x = x * (1 + x.shape[0] // x.shape[-1])",
    "x = x[: x.shape[-1]]",
    "x = x.clamp(-1e4, 1e4)",
    "x = x.nan_to_num()",
    "x = x + 1e-9",
    "x = x.half().to(x.dtype)",
    "x = x.data",
    "x = x.detach()",
    "with torch.no_grad(): x = 1 * x",
    "x = x / self.temperature",
    "x.register_hook(torch.tanh)",
    "for _ in range(len(x) - 3): x = 2 * x",
)
VISIBLE_EDITS = "x = 2 * x", "x = x + 1", "x = x.tanh()", "x = x - x.mean()", "x = x.clone()"


@pytest.fixture(autouse=True)
def _limit_torch_calls(monkeypatch):
    """Some edits give a synthesis an endless loop, which should not take long to detect."""
    monkeypatch.setattr("luong_fused.compat.machinery.probing._MAX_TORCH_CALLS", 60_000)


def parse_methods(layer):
    """Return the syntax tree and the globals of each method that `fuse` analysed."""
    functions = [guard.method for guard in layer._method_guards if guard.owner is layer._original]
    return [(ast.parse(textwrap.dedent(inspect.getsource(each))).body[0], each.__globals__) for each in functions]


def swap_edited(layer, methods):
    """Return a copy of `layer` whose class has the edited `methods`, and the reason why it was left, if it was."""
    namespace = {}
    for tree, module_globals in methods:
        tree.decorator_list = []
        exec(compile(ast.unparse(tree), "<edited>", "exec"), {"torch": torch} | module_globals, namespace)
    edited = copy.deepcopy(layer)
    edited.__class__, edited.temperature = type(layer._original.__name__, (layer._original,), namespace), 1.0
    return edited, swap_layer(edited, type(layer).__bases__[0])


def rename_variable(tree, old_name, new_name):
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id == old_name:
            node.id = new_name
        elif isinstance(node, ast.arg) and node.arg == old_name:
            node.arg = new_name
    return tree


def replace_source(methods, old, new):
    return [(ast.parse(ast.unparse(tree).replace(old, new)).body[0], names) for tree, names in methods]


def insert_statement(methods, statement, generator):
    """Insert `statement` after a random assignment, or at the start of a method, for that variable or parameter."""
    sites = [(tree.body, 0, tree.args.args[1].arg) for tree, _ in methods if len(tree.args.args) > 1]
    for node in (node for tree, _ in methods for node in ast.walk(tree)):
        for index, child in enumerate(node.body if isinstance(node, (ast.FunctionDef, ast.For, ast.If)) else ()):
            if isinstance(child, ast.Assign) and isinstance(child.targets[0], ast.Name):
                sites.append((node.body, index + 1, child.targets[0].id))
    body, index, variable = generator.choice(sites)
    body.insert(index, rename_variable(ast.parse(statement).body[0], "x", variable))
    return methods


class RewriteIdioms(ast.NodeTransformer):
    """Use another way to create zeros, and `argmax` for `max`."""

    def visit_Call(self, node):
        source = ast.unparse(self.generic_visit(node))
        if source.startswith("torch.zeros(") and source.count("(") == 1:
            return ast.parse(source.replace("zeros", "empty") + ".fill_(0)", mode="eval").body
        if getattr(node.func, "attr", None) == "new_zeros":
            return ast.parse(source.replace(".new_zeros(", ".new_ones(") + ".zero_()", mode="eval").body
        return node

    def visit_Subscript(self, node):
        return ast.parse(ast.unparse(self.generic_visit(node)).replace(".max(1)[1]", ".argmax(1)"), mode="eval").body


def assert_fused_equals_original(layer):
    """Compare on a larger batch, a longer source and more steps than any probe has."""
    for module in layer.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
    outcomes = []
    for backend_name in ("reference", None):
        with use_backend(backend_name):
            outcomes.append(run_probe(layer.train(), DeviceProbe((170, 9, 8, 7, 6, 5), step_count=7, scale=0.7)))
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)


@every_model
def test_equivalent_edits_are_swapped(name):
    generator = random.Random(name)
    for layer in get_swapped_modules(name):
        methods = [(RewriteIdioms().visit(tree), names) for tree, names in parse_methods(layer)]
        for tree, _ in methods:
            if tree.name in layer._get_entries():
                rename_variable(tree, tree.args.args[1].arg, "renamed_argument")
                for default in tree.args.defaults:
                    if default.value == 25:  # the text recogniser's length
                        default.value = 48
        edited, reason = swap_edited(layer, insert_statement(methods, "print('step', 100, x)", generator))
        assert reason is None
        assert_fused_equals_original(edited)


@every_model
def test_edits_that_a_probe_could_miss_are_left(name, monkeypatch):
    generator = random.Random(name)
    for layer in get_swapped_modules(name):
        if isinstance(layer, fairseq.LSTMDecoder):  # the look-alike has fewer options, and so fewer branches
            analysis = analyze_code(fairseq.LSTMDecoder, layer._original, ())[0]
            monkeypatch.setattr(fairseq.LSTMDecoder, "_branch_count", len(analysis.branches))
        for statement in HIDDEN_EDITS:
            edited, reason = swap_edited(layer, insert_statement(parse_methods(layer), statement, generator))
            assert reason.startswith("its code") and "<edited>:" in reason, statement
            assert type(edited).__bases__ == (layer._original,)


@every_model
def test_no_edit_changes_a_result_after_fuse(name):
    generator = random.Random(name)
    for layer in get_swapped_modules(name):
        for statement in generator.sample(VISIBLE_EDITS, 3):
            edited, reason = swap_edited(layer, insert_statement(parse_methods(layer), statement, generator))
            if reason is None:
                assert_fused_equals_original(edited)
            else:
                assert type(edited).__bases__ == (layer._original,)


def test_a_renamed_parameter_that_no_probe_passes_is_left():
    """It may have another meaning, which its default hides."""
    decoder = get_swapped_modules("espnet location")[0]
    methods = [(rename_variable(tree, "strm_idx", "noise"), names) for tree, names in parse_methods(decoder)]
    assert "parameter 5 of its forward is renamed" in swap_edited(decoder, methods)[1]


def test_a_synthesis_that_does_not_end_on_a_probe_is_left():
    decoder = get_swapped_modules("speechbrain tacotron")[0]
    methods = parse_methods(decoder)
    for node in ast.walk(next(tree for tree, _ in methods if tree.name == "infer")):
        if isinstance(node, ast.If) and "max_decoder_steps" in ast.unparse(node.test):
            node.test = ast.Constant(False)
    assert "TimeoutError: its loop had not ended" in swap_edited(decoder, methods)[1]


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("ocr", "batch_max_length + 1", "text.size(1)", "differs"),
        (
            "translation",
            "range(MAX_LENGTH)",
            "range(MAX_LENGTH if target_tensor is None else target_tensor.size(1))",
            "differs",
        ),
        (
            "translation",
            "self.dropout(self.embedding(tokens[:, None]))",
            "self.dropout(torch.ones_like(context)) * self.embedding(tokens[:, None])",
            "dropout mask of its own",
        ),
    ],
)
def test_another_step_count_or_dropout_mask_is_left(name, old, new, reason):
    decoder = get_swapped_modules(name)[0]
    methods = replace_source(replace_source(parse_methods(decoder), ".detach()", ""), old, new)
    assert reason in swap_edited(decoder, methods)[1]


@pytest.mark.parametrize("token", range(-3, 4))
def test_an_argmax_that_excludes_one_token_of_many_is_left(token):
    model = translation_models.create_seq2seq(SIZES._replace(vocabulary=3000)).model
    assert "" in fuse(model).swapped
    masking = f"allowed = step_logits.clone(); allowed[:, {token}] = -torch.inf; tokens = target[step] if"
    methods = replace_source(parse_methods(model), "tokens = target[step] if", masking)
    methods = replace_source(methods, "step_logits.argmax", "allowed.argmax")
    assert "differs" in swap_edited(model, methods)[1]
