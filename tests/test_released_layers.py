"""`fuse` on the released packages. `make test-peers` installs them, without their dependencies; else these skip."""

import copy
import gc
import importlib
import pickle
import unittest
import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import grad
from torch.utils._pytree import tree_leaves

import luong_fused
from benchmarks import released_models as models
from benchmarks.released import released
from benchmarks.workloads import Workload
from luong_fused import compat, fuse, reuse_memory
from luong_fused.attention import binding
from luong_fused.compat.machinery.base import Replacement
from luong_fused.compat.machinery.probing import FixedDropout
from luong_fused.compat.swapped import analyze_code

from . import peers
from .cases import DEVICE, SAVED, assert_same, normal, tensor

pytestmark = pytest.mark.filterwarnings("ignore")
projected = peers.projected  # a fixture
LENGTHS = tensor([5, 3])
KEEP = (torch.arange(5, device=DEVICE) < LENGTHS[:, None])[:, None]


def assert_unchanged(original, call):
    original = original.to(DEVICE, torch.float64)
    fused = copy.deepcopy(original)
    report = fuse(fused)
    assert report.swapped and not report.left, str(report)
    inputs = [normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 1, 4), (2, 5, 4))]
    outcomes = []
    for layer in (original, fused):
        query, memory, loss = inputs[0], inputs[1] * 1, 0
        if hasattr(layer, "compute_proj_keys"):
            layer.compute_proj_keys(memory)
        with reuse_memory():
            for _ in range(3):
                query, weights = call(layer, query, memory)
                loss = loss + query.square().sum() + weights.square().sum()
        outcomes.append((query, weights, memory, grad(loss, [*inputs, *layer.parameters()])))
    assert_same(*outcomes)


@pytest.mark.parametrize("coverage", [False, True])
@pytest.mark.parametrize("attn_type", ["dot", "general", "mlp"])
@pytest.mark.parametrize(("package", "padding"), [("onmt", LENGTHS), ("eole", ~KEEP)], ids=["onmt", "eole"])
def test_opennmt_and_eole(backend, package, padding, attn_type, coverage):
    layer = released(f"{package}.modules.global_attention").GlobalAttention(4, coverage, attn_type)
    covered = normal(2, 5, dtype=torch.float64) if coverage else None
    assert_unchanged(layer, lambda layer, query, memory: layer(query, memory, padding, covered))


def test_sparsemax_is_left():
    layer = released("onmt.modules.global_attention").GlobalAttention(4, attn_func="sparsemax")
    assert fuse(layer).left == {"": "only attn_func='softmax' is fused, got 'sparsemax'"}


@pytest.mark.parametrize(("name", "sizes"), [("LuongAttention", (4, 4)), ("BahdanauAttention", (3, 4, 4))])
def test_joeynmt(backend, name, sizes):
    layer = getattr(released("joeynmt.attention"), name)(*sizes)
    assert_unchanged(layer, lambda layer, query, memory: layer(query=query, values=memory, mask=KEEP))


@pytest.mark.parametrize("attention_type", ["dot", "general"])
def test_pytorch_nlp(backend, attention_type):
    assert_unchanged(
        released("torchnlp.nn.attention", bare=2).Attention(4, attention_type), lambda layer, *x: layer(*x)
    )


TINY = Workload("tiny", 2, 3, 6, 8, 8, 5, filters=(3, 1, 5))
WIDE, NARROW = (models.Sizes(TINY, DEVICE, dtype, 9) for dtype in (torch.float64, torch.float32))
# Each model, and how many layers and decoders must be swapped. SpeechBrain and ESPnet run in float32 alone.
MODELS = {
    "onmt dot GRU": (lambda: models.opennmt(WIDE, "dot", "GRU"), 2),
    "onmt general with coverage": (lambda: models.opennmt(WIDE, coverage_attn=True), 2),
    "onmt mlp reused for copying": (lambda: models.opennmt(WIDE, "mlp", copy_attn=True, reuse_copy_attn=True), 2),
    "onmt pointer-generator": (
        lambda: models.opennmt(WIDE, coverage_attn=True, copy_attn=True, reuse_copy_attn=True),
        2,
    ),
    "onmt context gate": (lambda: models.opennmt(WIDE, context_gate="both"), 1),
    "onmt copy attention": (lambda: models.opennmt(WIDE, copy_attn=True), 2),
    "eole general": (lambda: models.eole(WIDE), 2),
    "eole mlp GRU with coverage": (lambda: models.eole(WIDE, "mlp", "GRU", coverage_attn=True), 2),
    "joeynmt bahdanau": (lambda: models.joeynmt(WIDE), 2),
    "joeynmt luong GRU": (lambda: models.joeynmt(WIDE, "luong", "gru"), 2),
    "joeynmt without input feeding": (lambda: models.joeynmt(WIDE, "luong", input_feeding=False), 2),
    **{
        f"speechbrain {kind}": (lambda kind=kind: models.speechbrain(NARROW, kind), 2)
        for kind in ("content", "location", "keyvalue")
    },
    "torchaudio tacotron": (lambda: models.torchaudio_tacotron(WIDE), 2),
    "speechbrain tacotron": (lambda: models.speechbrain_tacotron(WIDE), 2),
    **{
        f"espnet {name}": (lambda name=name: models.espnet(NARROW, name), 1 + (name != "dot"))
        for name in ("dot", "add", "location", "coverage", "coverage_location")
    },
    "doctr": (lambda: models.doctr(WIDE), 1),
    "yoyodyne": (lambda: models.yoyodyne(WIDE), 1),
}


def trained(model, train):
    torch.manual_seed(1)  # an encoder's nn.LSTM draws its dropout where `FixedDropout` cannot reach
    results = [result for result in tree_leaves(train(model)) if isinstance(result, torch.Tensor)]
    loss = sum(
        (result * torch.arange(result.numel(), device=DEVICE).cos().view(result.shape)).sum() for result in results
    )
    return results, grad(loss, list(model.parameters()), allow_unused=True)


def assert_no_spare_branches(layer):
    """A `_branch_count` above that of the released code would let an edit through."""
    for analysis in analyze_code(type(layer).__bases__[0], layer._original, tuple(layer._wrappers.items())):
        assert len(analysis.branches) == analysis.allowed.branch_count


@pytest.mark.parametrize(("make", "n_swapped"), MODELS.values(), ids=MODELS)
def test_whole_models_train_and_decode_as_before(backend, make, n_swapped, fallback_log):
    original, train, infer = make()
    fused = copy.deepcopy(original)
    report = fuse(fused)
    assert len(report.swapped) == n_swapped, str(report)
    assert list(fused.state_dict()) == list(original.state_dict())
    for layer in fused.modules():
        if isinstance(layer, Replacement):
            assert_no_spare_branches(layer)
    tolerance = 1e-9 if next(original.parameters()).dtype is torch.float64 else 1e-4
    with FixedDropout():
        torch.testing.assert_close(trained(fused, train), trained(original, train), rtol=tolerance, atol=tolerance)
        if infer is not None:
            expected = infer(original.eval())
            torch.testing.assert_close(infer(fused.eval()), expected, rtol=tolerance, atol=tolerance)
            if backend == "torch":
                with reuse_memory():
                    torch.testing.assert_close(infer(fused), expected, rtol=tolerance, atol=tolerance)
    assert not [line for line in fallback_log() if "original code" in line]


LONG = models.Sizes(TINY._replace(steps=6), DEVICE, torch.float32, 40)


def never_ending(made):
    """No hypothesis ends early, so the search keeps one memory throughout."""
    model = made.model.eval()
    if hasattr(model, "generator"):
        model.generator.bias.data[models.END] = -1e4
    return model, made.infer


def joeynmt_greedy():
    model, memory, last = models.joeynmt(LONG).model.eval(), LONG.memory(), LONG.normal(8)
    search, keep = released("joeynmt.search").recurrent_greedy, ~LONG.padding()[:, None]
    return model, lambda model: search(keep, 6, model, memory.clone(), last)[0]


# Each search, the options of `fuse`, and how often it may project its memory.
SEARCHES = {
    "onmt": (lambda: never_ending(models.opennmt(LONG, "mlp")), True, 1),
    "onmt, layers alone": (lambda: never_ending(models.opennmt(LONG, "mlp")), False, 1),
    "eole": (lambda: never_ending(models.eole(LONG, "mlp")), True, 1),
    "eole, layers alone": (lambda: never_ending(models.eole(LONG, "mlp")), False, 1),
    "joeynmt greedy": (joeynmt_greedy, True, 2),  # only the second step shows that a search is going on
}
every_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


@every_mode
@pytest.mark.parametrize(("make", "decoders", "count"), SEARCHES.values(), ids=SEARCHES)
def test_a_search_projects_once_and_keeps_nothing(make, decoders, count, mode, projected):
    original, search = make()
    fused = copy.deepcopy(original)
    fuse(fused, decoders=decoders)
    for _ in range(2):
        projected.clear()
        with mode():
            torch.testing.assert_close(search(fused), search(original), rtol=1e-4, atol=1e-4)
        gc.collect(1)  # the toolkits' own cycles
        assert [keys() for keys in projected] == [None] * count
        for parameter in (*original.parameters(), *fused.parameters()):
            parameter.data.mul_(1.5)


@every_mode
@pytest.mark.parametrize("make", [models.speechbrain, models.espnet])
def test_a_search_after_a_reset_binds_once_and_keeps_nothing(make, mode, monkeypatch):
    original, _, search = make(LONG)
    fused, steps, bind = copy.deepcopy(original.eval()), [], binding.Step.__init__
    fuse(fused)
    monkeypatch.setattr(binding.Step, "__init__", lambda *x, **y: steps.append(weakref.ref(x[0])) or bind(*x, **y))
    with mode():
        torch.testing.assert_close(search(fused), search(original), rtol=1e-4, atol=1e-4)
    assert [step() for step in steps] == [None]


@pytest.mark.parametrize("decoders", [True, False])
def test_a_search_by_hand_follows_changes_and_is_not_pickled(decoders, projected):
    original = models.opennmt(LONG, "mlp").model.decoder.eval()
    fused, tokens, first = copy.deepcopy(original), LONG.tokens()[1][:, :1, None], torch.zeros(2, 2, 8, device=DEVICE)
    fuse(fused, decoders=decoders)
    projected.clear()
    start, lengths = LONG.memory(), LONG.lengths()

    @torch.no_grad()
    def searches(decoder):
        memory, found = start.clone(), []
        for _ in range(2):
            decoder.init_state(None, memory, (first, first))
            for step in range(6):
                found.append(decoder(tokens, memory, lengths, **({} if decoders else {"step": step})))
                if step == 1:
                    memory.mul_(2)
                if step == 3:
                    memory.data = memory / 3
            decoder.attn.linear_context.weight.data.neg_()
        assert b"scopes" not in pickle.dumps(decoder)
        return found

    torch.testing.assert_close(searches(fused), searches(original), rtol=1e-4, atol=1e-4)
    assert len(projected) == 6


@torch.no_grad()
def test_a_search_compiles():
    original = models.opennmt(LONG, "mlp").model.decoder.eval()
    fused, given = copy.deepcopy(original), (LONG.tokens()[1][:, :1, None], LONG.memory(), LONG.lengths())
    first = torch.zeros(2, 2, 8, device=DEVICE)
    fuse(fused)

    def step(decoder):
        decoder.init_state(None, None, (first, first))
        return decoder(*given, step=0)

    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="eager")(fused), step(original))


@torch.no_grad()
def test_joeynmts_calls_are_one_search_only_while_each_continues_the_last():
    original = models.joeynmt(LONG).model.decoder.eval()
    fused, found = copy.deepcopy(original), []
    fuse(fused)
    given = LONG.normal(1, 8), LONG.memory(), LONG.normal(8), ~LONG.padding()[:, None], 1
    for decoder in (original, fused):
        hidden = decoder(*given)[1]
        decoder(*given, hidden=hidden)
        decoder.attention.key_layer.weight.data.neg_()
        found.append(decoder(*given, hidden=hidden))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_without_decoders_dropout_draws_as_before():
    original, train, _ = models.opennmt(WIDE)
    fused = copy.deepcopy(original)
    assert list(fuse(fused, decoders=False).swapped) == ["decoder.attn"]
    assert_same(trained(fused, train), trained(original, train))


DECODER_CHANGES = {
    "hook on a cell": lambda decoder: decoder.rnn.layers[0].register_forward_hook(lambda _, x, y: (2 * y[0], y[1])),
    "hook on the attention": lambda decoder: decoder.attn.register_forward_hook(lambda _, x, y: (2 * y[0], y[1])),
    "weight norm": lambda decoder: torch.nn.utils.parametrizations.weight_norm(decoder.attn.linear_out),
    "sparsemax": lambda decoder: setattr(decoder.attn, "attn_func", "sparsemax"),
    "dropout": lambda decoder: decoder.update_dropout(0.6),
}


@pytest.mark.parametrize("change", DECODER_CHANGES.values(), ids=DECODER_CHANGES)
def test_a_swapped_decoder_follows_later_changes(change):
    original, train, _ = models.opennmt(NARROW)
    fused = copy.deepcopy(original)
    fuse(fused)
    fused = copy.deepcopy(fused)
    for model in (original, fused):
        change(model.decoder)
    with FixedDropout():
        torch.testing.assert_close(trained(fused, train), trained(original, train), rtol=1e-4, atol=1e-4)
    assert luong_fused.unfuse(fused) == ["decoder", "decoder.attn"]


@pytest.mark.parametrize(
    ("module", "release", "attention"),
    [("onmt", "0.2.0", "attn"), ("joeynmt.decoders", "0.2.0", "attention"), ("speechbrain.nnet.RNN", "0.3.0", "attn")],
)
def test_a_fused_decoder_that_an_earlier_release_pickled(module, release, attention):
    released(module)
    saved = torch.load(SAVED / f"{module.partition('.')[0]}-decoder-{release}.pt", weights_only=False)
    decoder = saved["layer"]
    assert isinstance(decoder, Replacement) and decoder._get_fallback_reason() is None
    torch.testing.assert_close(copy.deepcopy(decoder)(*saved["arguments"]), saved["results"])
    assert luong_fused.unfuse(decoder) == ["", attention] and not decoder._forward_hooks
    torch.testing.assert_close(decoder(*saved["arguments"]), saved["results"])


def test_a_history_at_the_padding_counts_as_in_the_original(backend):
    layers = released("espnet2.legacy.nets.pytorch_backend.rnn.attentions")
    original = layers.AttLoc(4, 4, 3, 2, 2).to(DEVICE)
    fused, given = copy.deepcopy(original), (normal(2, 5, 4), [5, 3], normal(2, 4), normal(2, 5))
    fuse(fused)
    torch.testing.assert_close(*([layer(*given) for _ in range(2)] for layer in (fused, original)))


@pytest.mark.parametrize("how", ["imported", "swapped"])
def test_joeynmts_own_tests_pass(how):
    originals = released("joeynmt.attention")

    def maker(name):
        def swapped(*positional, **keywords):
            layer = getattr(originals, name)(*positional, **keywords)
            assert fuse(layer).swapped
            return layer

        return swapped if how == "swapped" else getattr(compat.joeynmt, name)

    specification = importlib.util.spec_from_file_location(
        "their_tests", originals.__file__.replace("joeynmt/attention.py", "test/unit/test_attention.py")
    )
    specification.loader.exec_module(theirs := importlib.util.module_from_spec(specification))
    with mock.patch.multiple(theirs, **{name: maker(name) for name in ("BahdanauAttention", "LuongAttention")}):
        outcome = unittest.defaultTestLoader.loadTestsFromModule(theirs).run(unittest.TestResult())
    assert outcome.testsRun >= 6 and outcome.errors == outcome.failures == []
