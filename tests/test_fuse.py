"""`fuse` changes a model's speed and nothing else."""

import copy
import functools
import inspect
import pickle
import random
import re
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from luong_fused import compat, fuse, reuse_memory, unfuse, use_backend
from luong_fused.attention import binding
from luong_fused.compat import reuse
from luong_fused.core import runtime

from . import peers
from .cases import DEVICE, assert_same, normal


def pair(method):
    original = peers.Decoder(peers.Attn(method, 4)).to(DEVICE, torch.float64)
    fused = copy.deepcopy(original)
    assert list(fuse(fused).swapped) == ["attention"]
    return original, fused


def batch():
    return normal(2, 4, dtype=torch.float64).requires_grad_(), normal(5, 2, 4, dtype=torch.float64).requires_grad_()


def outcome(model, loss, *leaves):
    return loss, grad(loss, [*leaves, *model.parameters()])


@pytest.fixture
def bindings(monkeypatch):
    """The steps bound so far."""
    made, prepare = [], binding.Step._prepare
    monkeypatch.setattr(binding.Step, "_prepare", lambda step: made.append(1) or prepare(step))
    return made


every_method = pytest.mark.parametrize("method", ["dot", "general", "concat"])


@every_method
def test_each_batch_is_bound_once_and_gives_the_same_numbers(backend, method, bindings):
    original, fused = pair(method)
    for number in (1, 2):
        inputs = batch()
        assert_same(outcome(fused, fused(*inputs), *inputs), outcome(original, original(*inputs), *inputs))
        assert len(bindings) == number


def test_the_layer_keeps_its_identity():
    model = nn.ModuleDict({"first": peers.BahdanauAttention(4), "out": peers.AttentionLayer(3, 4, 5)}).eval()
    layer, calls = model.first, []
    model["tied"], layer.note, layer.Wa.weight = layer, "kept", layer.Ua.weight
    layer.Va.weight.grad = torch.ones(1, 4)
    for module in (layer, layer.Wa):
        module.register_forward_hook(lambda module, *_: calls.append(type(module).__name__))
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state().tolist(), random.getstate()

    report = fuse(model)
    assert str(report) == (
        "swapped first: luong_fused.compat.translation.BahdanauAttention\n"
        "swapped out: luong_fused.compat.fairseq.AttentionLayer"
    )
    assert calls == [] and generators == (torch.get_rng_state().tolist(), random.getstate())
    assert model.first is model.tied is layer and isinstance(layer, peers.BahdanauAttention)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [p.grad is not None for p in parameters].count(True) == 1 and layer.Va.weight.grad.sum() == 4
    assert layer.note == "kept" and not layer.training
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    layer(torch.ones(2, 1, 4), torch.ones(2, 3, 4))
    assert calls == ["Linear", "BahdanauAttention"]


def test_twice_is_harmless():
    _, fused = pair("concat")
    assert str(fuse(fused)) == "left attention: it is already fused"


def test_copies_and_pickles_stay_fused(bindings):
    original, fused = pair("concat")
    inputs = batch()
    for number, twin in enumerate((copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))), 1):
        assert_same(twin(*inputs), original(*inputs))
        assert len(bindings) == number


PICKLED_LAYER = """
class BahdanauAttention(peers.BahdanauAttention):
    def forward(self, query, keys):
        weights = self.Va(torch.tanh(self.Wa(query) + self.Ua(keys))).mT.softmax(2)
        return weights @ keys, weights
"""


@pytest.mark.parametrize(("edit", "stays_fused"), [(".mT", True), (".transpose(1, 2)", True), (".mT.tanh()", False)])
def test_an_unpickled_layer_follows_its_edited_class(edit, stays_fused, monkeypatch):
    module = types.ModuleType("pickled_model")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    vars(module).update(torch=torch, peers=peers)
    exec(PICKLED_LAYER, vars(module))
    layer = module.BahdanauAttention(4)
    plain_bytes = pickle.dumps(layer)
    assert fuse(layer).swapped
    fused_bytes = pickle.dumps(layer)
    exec(PICKLED_LAYER.replace(".mT", edit), vars(module))
    loaded, arguments = pickle.loads(fused_bytes), (3 * torch.randn(2, 1, 4), 3 * torch.randn(2, 7, 4))
    torch.testing.assert_close(loaded(*arguments), pickle.loads(plain_bytes)(*arguments))
    assert bool(unfuse(loaded)) is stays_fused


def test_a_layer_on_its_own_in_any_mode():
    with torch.device("meta"):
        layer = peers.Attn("concat", 4).half()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert str(fuse(layer)) == "swapped the model: luong_fused.compat.chatbot.Attn"


def edited(**methods):
    return type("Attn", (peers.Attn,), methods)("general", 4)


def with_scores(change):
    class Attn(peers.Attn):
        changed = change

        def scores(self, hidden, memory):
            return self.changed(super().scores(hidden, memory))

    return Attn("general", 4)


class Aligner(nn.Module):
    def forward(self, query, memory):
        return torch.softmax(query @ memory.mT, -1) @ memory


def hooked():
    layer = peers.Attn("general", 4)
    layer.attn.register_forward_hook(lambda *_: None)
    return layer


def with_part(name, part):
    layer = peers.Attn("general", 4)
    setattr(layer, name, part)
    return layer


def keeping_scores(self, scores):
    self.last = scores
    return scores


def overwriting_the_memory(self, hidden, encoder_outputs):
    weights = self.scores(hidden, encoder_outputs).T.softmax(1)[:, None]
    encoder_outputs[0] = encoder_outputs[1]
    return weights


TEMPERATURE = 1.0
EDITS = {
    # Their code gives these away, even if no probe would.
    "mask set later": (
        lambda: with_scores(lambda self, s: s if self.mask is None else s + self.mask),
        "attribute mask",
    ),
    "global temperature": (lambda: with_scores(lambda _, s: s / TEMPERATURE), "the variable TEMPERATURE"),
    "wide clamp": (
        lambda: with_scores(lambda _, s: s.clamp(-1e6, 1e6)),
        r"uses clamp, .* at .*test_fuse.py:\d+: .*s\.clamp",
    ),
    "first 1000 positions": (lambda: with_scores(lambda _, s: s[:1000]), "the constant 1000"),
    "branch on a size": (lambda: with_scores(lambda _, s: -s if len(s) == 2 else s), "more branches"),
    "not": (lambda: with_scores(lambda _, s: s * (1 + (not len(s)))), "more branches"),
    "is": (lambda: with_scores(lambda _, s: s * (1 + (s is None))), "more branches"),
    "idle dropout": (lambda: with_scores(lambda self, s: self.drop(s)), "attribute drop"),
    "noise in training": (lambda: with_scores(lambda self, s: s + self.training * s), "attribute training"),
    "gradient scaled": (lambda: with_scores(lambda _, s: 2 * s - s.detach()), "uses detach"),
    "scores kept": (lambda: with_scores(keeping_scores), "attribute last"),
    # These use nothing unknown, and the probe finds them.
    "temperature": (lambda: with_scores(lambda _, s: s / 2), r"result differs .*, see .*peers.py:\d+: def forward"),
    "squashed": (lambda: with_scores(lambda _, s: s.tanh()), "result differs"),
    "argument changed": (lambda: edited(forward=overwriting_the_memory), "differs|could not be compared"),
    "fails": (lambda: with_scores(lambda _, s: s.view(2, -1, 2)), r"not be compared.*RuntimeError.* at .*s\.view"),
    # These differ in something other than their code's names and results.
    "extra argument": (
        lambda: edited(forward=lambda self, hidden, encoder_outputs, mask=None: 0),
        r"takes \(hidden, encoder_outputs, mask\), and .* takes \(hidden, encoder_outputs\)",
    ),
    "hook": (hooked, "attn has hooks"),
    "weight norm": (
        lambda: with_part("attn", nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))),
        "attn has a parametrisation",
    ),
    "patched": (lambda: with_part("forward", print), "replaced on the instance"),
    "unknown method": (lambda: peers.Attn("location", 4), "got 'location'"),
    "unknown layer": (lambda: nn.MultiheadAttention(4, 1), "MultiheadAttention is not a layer that fuse knows"),
    "unknown name": (Aligner, "Aligner is not a layer that fuse knows"),
}


@pytest.mark.parametrize(("make", "reason"), EDITS.values(), ids=EDITS)
def test_a_layer_that_means_something_else_is_left(make, reason):
    model = nn.Sequential(make(), nn.Linear(4, 4))
    before = type(model[0]), torch.get_rng_state().tolist()
    with pytest.warns(UserWarning, match="fuse swapped nothing"):
        report = fuse(model)
    assert report.swapped == {} and list(report.left) == ["0"] and re.search(reason, report.left["0"])
    assert (type(model[0]), torch.get_rng_state().tolist()) == before and not model._forward_hooks
    assert str(report).endswith('see "Any other layer" in docs/migrating.md.')


def test_an_edit_that_changes_nothing_is_swapped():
    assert fuse(with_scores(lambda _, s: s.t().contiguous().t())).swapped
    assert fuse(with_part("unused", nn.Dropout(0.5))).swapped


TUTORIAL_LAYER = """
class BahdanauAttention(peers.BahdanauAttention):
    def forward(self, query: Tensor, keys: Tensor) -> never_imported.Pair:
        def scores(energy: Tensor):
            return self.Va(energy).mT

        weights = F.softmax(scores(torch.tanh(self.Wa(query) + self.Ua(keys))), -1)
        return weights @ keys, weights
"""


@pytest.mark.parametrize(
    ("version", "imports"),
    [
        ((3, 14), "import torch.nn.functional as F"),
        ((3, 15), "lazy import torch.nn.functional as F"),
        ((3, 15), "lazy from torch.nn import functional as F\nlazy from no_such_package import Tensor"),
    ],
)
def test_annotations_and_imports_that_are_evaluated_late(version, imports):
    if sys.version_info < version:
        pytest.skip("this Python evaluates them at once")
    exec(imports + TUTORIAL_LAYER, names := {"__name__": __name__, "torch": torch, "peers": peers})
    assert (report := fuse(names["BahdanauAttention"](4))).swapped, str(report)


def test_a_swapped_method_keeps_the_names_and_defaults_of_its_parameters():
    default_memory = torch.randn(2, 7, 4)

    class BahdanauAttention(peers.BahdanauAttention):
        def forward(self, keys, query=default_memory):
            return super().forward(keys, query)

    layer, hidden, memory = BahdanauAttention(4), torch.randn(2, 1, 4), torch.randn(2, 5, 4)
    signature, expected = str(inspect.signature(layer.forward)), (layer(hidden), layer(query=memory, keys=hidden))
    assert fuse(layer).swapped and str(inspect.signature(layer.forward)) == signature
    torch.testing.assert_close((layer(hidden), layer(query=memory, keys=hidden)), expected)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'keys'"):
        layer(query=memory)
    with pytest.raises(TypeError, match="multiple values"):
        layer(hidden, keys=memory)


def test_a_layer_that_squeezes_the_batch_axis_is_left():
    class BahdanauAttention(peers.BahdanauAttention):
        def forward(self, query, keys):
            context, weights = super().forward(query, keys)
            return context.squeeze().unsqueeze(-2), weights

    with pytest.warns(UserWarning, match=r"result\[0\] differs"):
        fuse(BahdanauAttention(4))


def test_code_replaced_in_place_after_fuse():
    """IPython's autoreload updates a function in this way."""

    class BahdanauAttention(peers.BahdanauAttention):
        def forward(self, query, keys):
            return peers_forward(self, query, keys)

    def edited_forward(self, query, keys):
        return peers_forward(self, 2 * query, keys)

    peers_forward = peers.BahdanauAttention.forward
    layer, query, keys = BahdanauAttention(4), torch.randn(2, 1, 4), torch.randn(2, 5, 4)
    assert fuse(layer).swapped
    BahdanauAttention.forward.__code__ = edited_forward.__code__
    torch.testing.assert_close(layer(query, keys), edited_forward(layer, query, keys))


def test_the_report_names_a_loop_that_stays_unfused():
    decoder = nn.ModuleDict({"cell": nn.GRUCell(4, 4), "attention": peers.BahdanauAttention(4)})
    model = nn.ModuleDict({"encoder": nn.GRU(4, 4), "decoder": decoder})
    assert not fuse(copy.deepcopy(model), decoders=False).unfused_loops
    report = fuse(model)
    assert report.unfused_loops == {"decoder": "decoder.attention"} and not report.left
    _, loop, advice = str(report).splitlines()
    assert loop == "the loop over the steps of decoder stays unfused: only decoder.attention is fused"
    assert "create_decoder" in advice


def test_a_decoder_is_not_reported_for_the_layer_that_it_encloses():
    class AttnDecoder(peers.Decoder):
        pass

    report = fuse(nn.Sequential(AttnDecoder(peers.Attn("dot", 4)), AttnDecoder(nn.Identity())))
    assert list(report.swapped) == ["0.attention"] and list(report.left) == ["1"]


@pytest.mark.parametrize("edition", ["present", "first", "masked"])
def test_the_layer_of_pytorch_seq2seq(backend, edition, bindings):
    original = peers.seq2seq_attention(edition, 6, 4).to(DEVICE, torch.float64)
    fused, found = copy.deepcopy(original), []
    assert fuse(fused).swapped
    queries, memory = (normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((3, 2, 4), (5, 2, 6)))
    mask = [torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0]], device=DEVICE)] * (edition == "masked")
    for layer in (original, fused):
        with reuse_memory():
            weights = torch.stack([layer(query, memory, *mask) for query in queries])
        found.append((weights, outcome(layer, weights.square().sum(), queries, memory)))
    assert_same(*found)
    assert len(bindings) == 1


def test_the_log_says_why_a_layer_left_the_fused_code(fallback_log):
    (_, fused), (query, memory) = pair("concat"), batch()
    fused(query, memory)
    assert fallback_log() == []
    fused.attention(query[None], memory)
    with pytest.raises(RuntimeError):
        fused.attend(query[:, :3], memory)
    fused.attention.attn.register_forward_hook(lambda *_: None)
    fused(query, memory)
    no_scope, width, hook = fallback_log()
    assert "no scope is open" in no_scope and re.match("Attn ran its original code, because query .*3", width)
    assert hook == "Attn ran its original code, because attn has hooks"


def test_a_model_without_attention_gets_a_warning():
    with pytest.warns(UserWarning, match="fuse swapped nothing:\nfound no attention layer"):
        fuse(nn.Sequential(nn.Linear(2, 2), nn.Softmax(1)))


def test_unfuse_leaves_no_trace():
    original, fused = pair("concat")
    assert unfuse(fused) == ["attention"] and unfuse(fused) == []
    assert type(fused.attention) is peers.Attn and b"luong_fused" not in pickle.dumps(fused)
    assert vars(fused).keys() == vars(original).keys()
    inputs = batch()
    assert torch.equal(fused(*inputs), original(*inputs))
    assert list(fuse(fused).swapped) == ["attention"]


def test_the_reference_backend_runs_the_original_code():
    """There the returned weights are the tensor that the context was made from, so they have its gradient."""
    layer, query, keys = peers.BahdanauAttention(4).to(DEVICE), normal(2, 1, 4), normal(2, 5, 4)
    fuse(layer)
    with use_backend("reference"):
        context, weights = layer(query, keys)
    torch.testing.assert_close(grad(context.sum(), weights)[0], keys.sum(2)[:, None])


class Adapted(nn.Linear):
    """As a LoRA adapter: it has the weight and the bias of the layer that it replaces, and adds to their product."""

    def __init__(self, plain):
        super().__init__(plain.in_features, plain.out_features, device=DEVICE, dtype=torch.float64)
        self.adapter = nn.Parameter(torch.randn_like(self.weight))

    def forward(self, rows):
        return super().forward(rows) + rows @ self.adapter.T


LATER = {
    "adapter": lambda layer, name: setattr(layer, name, Adapted(getattr(layer, name))),
    "wrapper": lambda layer, name: setattr(layer, name, nn.Sequential(getattr(layer, name), nn.Tanh())),
    "pruning": lambda layer, name: prune.l1_unstructured(getattr(layer, name), "weight", 0.4),
    "spectral norm": lambda layer, name: nn.utils.spectral_norm(getattr(layer, name)),
    "parametrisation": lambda layer, name: nn.utils.parametrizations.orthogonal(getattr(layer, name)),
    "hook": lambda layer, name: getattr(layer, name).register_forward_hook(lambda _, x, y: 2 * y),
    "backward hook": lambda layer, name: getattr(layer, name).register_full_backward_pre_hook(lambda _, d: (2 * d[0],)),
    "new layer": lambda layer, name: setattr(
        layer, name, nn.Linear(*getattr(layer, name).weight.T.shape, device=DEVICE, dtype=torch.float64)
    ),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize("name", ["Wa", "Ua", "Va"])
@pytest.mark.parametrize("change", LATER.values(), ids=LATER)
def test_a_submodule_changed_at_any_time(change, name, imported):
    original = peers.BahdanauAttention(4).to(DEVICE, torch.float64)
    fused = compat.translation.BahdanauAttention(4).to(DEVICE, torch.float64) if imported else copy.deepcopy(original)
    fused.load_state_dict(original.state_dict())
    assert imported or fuse(fused).swapped
    query, keys, found = normal(2, 1, 4, dtype=torch.float64), normal(2, 5, 4, dtype=torch.float64), []
    for layer in (original, fused):
        torch.manual_seed(1)
        with reuse_memory():
            layer(layer(query, keys)[0], keys)
            change(layer, name)
            found.append(outcome(layer, layer(layer(query, keys)[0], keys)[0].square().sum()))
    assert_same(*found)


@pytest.mark.filterwarnings("ignore")
def test_quantising_a_fused_model():
    original, query, keys = peers.BahdanauAttention(4), torch.randn(2, 1, 4), torch.randn(2, 5, 4)
    fused = copy.deepcopy(original)
    fuse(fused)
    torch.testing.assert_close(
        *(torch.ao.quantization.quantize_dynamic(layer, {nn.Linear})(query, keys) for layer in (fused, original))
    )


@pytest.mark.parametrize("on_class", [False, True])
def test_a_method_replaced_after_fuse(on_class):
    layer, (query, memory) = edited().to(DEVICE, torch.float64), batch()
    owner = type(layer) if on_class else layer
    assert fuse(layer).swapped
    owner.scores = lambda *arguments: 0 * arguments[-1].sum(2)
    assert_same(layer(query[None], memory), torch.full_like(memory[:, :, :1].permute(1, 2, 0), 1 / 5))


@pytest.mark.parametrize("method", ["dot", "general"])
def test_inputs_that_only_the_original_accepts_and_its_errors(method):
    original, fused = (model.attention for model in pair(method))
    beam, sentence = normal(1, 3, 4, dtype=torch.float64), normal(5, 1, 4, dtype=torch.float64)
    assert_same(fused(beam, sentence), original(beam, sentence))
    for layer in (original, fused):
        with pytest.raises(RuntimeError, match="must match the size"):
            layer(beam, sentence.expand(5, 2, 4))


@every_method
def test_two_backward_passes_and_a_fused_optimiser_in_one_scope(method):
    def train(model, query, memory):
        optimiser = torch.optim.SGD([memory, *model.parameters()], 0.3, fused=True)
        with reuse_memory():
            for update in (False, True, False):
                model(query, memory).backward()
                with torch.no_grad():
                    model(query, memory)
                    if update:
                        optimiser.step()
                    seen = model(query, memory)
        return seen, [leaf.grad for leaf in (memory, *model.parameters())]

    inputs = normal(2, 4, dtype=torch.float64), normal(129, 2, 4, dtype=torch.float64)
    assert_same(*(train(model, inputs[0], inputs[1].clone().requires_grad_()) for model in pair(method)))


def _scale_parameters(model, memory):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5)


def _replace_data(model, memory):
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.5


@every_method
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("between", [lambda model, memory: memory.mul_(1.5), _scale_parameters, _replace_data])
def test_edits_in_the_middle_of_a_loop(method, mode, between):
    query, memory = batch()
    original, fused = pair(method)
    with mode():
        assert_same(fused(query, memory.clone(), between), original(query, memory.clone(), between))


@every_method
@pytest.mark.parametrize("interruption", [None, ValueError, KeyboardInterrupt])
def test_a_data_update_between_calls(method, interruption):
    def fail(model, memory):
        raise interruption

    inputs, models = batch(), pair(method)
    if interruption is None:
        models[1](*inputs)
    else:
        with pytest.raises(interruption):
            models[1](*inputs, fail)
    for value in (inputs[1], *models[0].parameters(), *models[1].parameters()):
        value.data.mul_(1.5)
    assert_same(*(model.attend(*inputs) for model in models))
    assert_same(*(outcome(model, model(*inputs), *inputs) for model in models))


@every_method
def test_a_loop_outside_any_module_with_changing_modes(method, bindings):
    def loop(model, query, memory):
        with reuse_memory():
            for enabled in (False, False, True, True, True, False, True):
                with torch.set_grad_enabled(enabled):
                    context = model.attend(query, memory)
                query = query + context
        return query.square().sum()

    inputs = batch()
    assert_same(*(outcome(model, loop(model, *inputs), *inputs) for model in pair(method)))
    assert 0 < len(bindings) <= 4


@every_method
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_steps(method, reentrant):
    found = []
    for model in pair(method):
        torch.manual_seed(1)
        inputs = batch()
        model.attend = functools.partial(checkpoint, model.attend, use_reentrant=reentrant)
        model(*inputs).backward()
        found.append([leaf.grad for leaf in (*inputs, *model.parameters())])
    assert_same(*found)


def test_a_graph_capture_reuses_nothing_from_outside_it(monkeypatch, bindings):
    (_, fused), inputs, capturing = pair("concat"), batch(), False
    monkeypatch.setattr(runtime, "is_capturing", lambda: capturing)
    monkeypatch.setattr(reuse, "_get_capturing_graph", lambda: "a graph")
    with reuse_memory():
        fused(*inputs)
        capturing = True
        for number in (2, 3):  # a replay of the second graph would not run the first one's projection
            fused(*inputs)
            assert len(bindings) == number


def test_two_threads_keep_their_own_bindings(bindings):
    (original, fused), batches, barrier = pair("concat"), [batch(), batch()], threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: outcome(fused, fused(*x, lambda *_: barrier.wait(60)), *x), batches))
    assert_same(found, [outcome(original, original(*x), *x) for x in batches])
    assert len(bindings) == 2


def test_a_fused_model_compiles():
    torch.compiler.reset()
    (original, fused), inputs = pair("general"), batch()
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_same(outcome(fused, compiled(*inputs), *inputs), outcome(original, original(*inputs), *inputs))


def test_arguments_that_are_left_to_the_original_code_compile_too():
    torch.compiler.reset()
    original, fused = (model.attention for model in pair("general"))
    beam, sentence = normal(1, 3, 4, dtype=torch.float64), normal(5, 1, 4, dtype=torch.float64)
    assert_same(torch.compile(fused, fullgraph=True, backend="eager")(beam, sentence), original(beam, sentence))
