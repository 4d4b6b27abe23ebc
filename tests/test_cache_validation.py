"""A bound step gives what the unbound call would give now, whatever has happened to its layer since it was bound."""

import copy
import functools
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import luong_fused
from luong_fused import LocalAttention, LocationAttention, LuongAttention, Window
from luong_fused.attention import binding
from luong_fused.attention.memory_batch import MemoryBatch
from luong_fused.core import runtime
from luong_fused.core.arguments import CallOptions

from .cases import DEVICE, Allocations, assert_same, normal, tensor

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")
FLOAT64 = {"device": DEVICE, "dtype": torch.float64}
# Each makes a layer, and has a source length. Beyond 128 positions, general projects the query on the CPU.
LAYERS = {
    "general": (lambda: LuongAttention("general", 3, **FLOAT64), 4),
    "long general": (lambda: LuongAttention("general", 3, **FLOAT64), 129),
    "concat": (lambda: LuongAttention("concat", 3, bias=True, **FLOAT64), 4),
    "time-first": (lambda: LuongAttention("concat", 3, batch_first=False, **FLOAT64), 4),
    "location": (lambda: LocationAttention(3, channels=2, kernel_size=3, **FLOAT64), 4),
    "local": (lambda: LocalAttention(LuongAttention("general", 3, **FLOAT64), radius=1), 4),
}


class LayerCase:
    def __init__(self, kind):
        make, n_keys = LAYERS[kind]
        self.layer, self.query = make(), normal(2, 3, dtype=torch.float64)
        self.scorer = self.layer.attention if kind == "local" else self.layer
        rows = (2, n_keys) if self.scorer.batch_first else (n_keys, 2)
        self.memory = normal(*rows, 3, dtype=torch.float64).requires_grad_()
        self.keywords = {"history": normal(2, 2, n_keys, dtype=torch.float64)} if kind == "location" else {}

    def bind(self):
        return self.layer.bind(self.memory, lengths=[4, 2])

    def compute_results(self, call):
        torch.manual_seed(1)
        results = call(self.query, **self.keywords)
        leaves = [leaf for leaf in (self.memory, *self.layer.parameters()) if leaf.requires_grad]
        return results, grad(results[0].square().sum(), leaves) if torch.is_grad_enabled() else None

    def assert_fresh(self, step):
        for enabled in (False, True):
            with torch.set_grad_enabled(enabled):
                unbound = functools.partial(self.layer, memory=self.memory, lengths=[4, 2])
                assert_same(self.compute_results(step), self.compute_results(unbound))


def step_optimizer(parameters, **options):
    parameters = list(parameters)
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(parameters, 0.3, **options).step()


def scale_in_place(case):
    with torch.no_grad():
        for parameter in case.layer.parameters():
            parameter.mul_(1.5)


def replace_data(case):
    for parameter in case.layer.parameters():
        parameter.data = parameter.data * 1.5


def assign_parameters(case):
    case.layer.load_state_dict({name: 2 * value for name, value in case.layer.state_dict().items()}, assign=True)


def prune_and_update(case):
    prune.l1_unstructured(case.scorer, "weight", 0.4)
    step_optimizer(case.layer.parameters())


def offload_weight(case):
    """As `accelerate` does: `forward` is replaced on the instance, and the weight is there only while it runs."""
    scorer, forward = case.scorer, case.scorer.forward
    scorer.stored = nn.Parameter(2 * scorer._parameters.pop("weight").detach())
    scorer.weight = away = torch.empty_like(scorer.stored, device="meta")

    def with_weight(*positional, **keywords):
        scorer.weight = scorer.stored * 1
        try:
            return forward(*positional, **keywords)
        finally:
            scorer.weight = away

    scorer.forward = with_weight


def replace_with_subclass(case):
    base_class = type(case.layer)
    forward = lambda self, query, memory, **rest: base_class.forward(self, 2 * query, memory, **rest)  # noqa: E731
    case.layer.__class__ = type("Doubling", (base_class,), {"forward": forward})


CHANGES = {
    "fused optimiser": lambda case: step_optimizer(case.layer.parameters(), fused=True),
    "optimiser of the memory": lambda case: step_optimizer([case.memory]),
    "fused optimiser of the memory": lambda case: step_optimizer([case.memory], fused=True),
    "in place": scale_in_place,
    "new data": replace_data,
    "new parameters": assign_parameters,
    "frozen": lambda case: case.layer.requires_grad_(False),
    "pruning": prune_and_update,
    "weight norm": lambda case: (nn.utils.weight_norm(case.scorer), scale_in_place(case)),
    "parametrisation": lambda case: (parametrizations.weight_norm(case.scorer), scale_in_place(case)),
    "offloading": offload_weight,
    "forward hook": lambda case: case.layer.register_forward_hook(lambda _, x, y: (2 * y[0], y[1])),
    "pre-hook": lambda case: case.layer.register_forward_pre_hook(lambda _, x: (-x[0], *x[1:])),
    "subclass": replace_with_subclass,
    "dropout": lambda case: setattr(case.scorer, "dropout_p", 0.5),
}
every_kind = pytest.mark.parametrize("kind", LAYERS)


@every_kind
@pytest.mark.parametrize("when", ["before binding", "before a step", "after a backward pass"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_step_follows_its_layer(kind, change, when):
    case = LayerCase(kind)
    if when == "before binding":
        change(case)
    step = case.bind()
    if when == "after a backward pass":
        case.compute_results(step)
        with torch.no_grad():
            case.compute_results(step)
    if when != "before binding":
        change(case)
    case.assert_fresh(step)
    case.assert_fresh(step.select([0, 1]))


@every_kind
def test_the_kernels_see_a_fused_optimisers_update(triton_backend, kind):
    case = LayerCase(kind)
    step = case.bind()
    step_optimizer([case.memory, *case.layer.parameters()], fused=True)
    case.assert_fresh(step)


@every_kind
def test_what_was_off_at_binding_may_be_switched_on(kind):
    case = LayerCase(kind)
    case.scorer.dropout_p = 0.5
    with torch.no_grad():
        unrecorded = case.bind()
    case.layer.requires_grad_(False).eval()
    case.memory.requires_grad_(False)
    frozen = case.bind()
    case.layer.requires_grad_(True).train()
    case.memory.requires_grad_(True)
    case.assert_fresh(unrecorded)
    case.assert_fresh(frozen)


@every_kind
def test_an_unchanged_layer_is_projected_once_with_gradients_and_once_without(monkeypatch, kind):
    projections, prepare = [], binding.Step._prepare
    monkeypatch.setattr(binding.Step, "_prepare", lambda step: projections.append(1) or prepare(step))
    case = LayerCase(kind)
    step = case.bind()
    for enabled, expected in ((True, 1), (True, 1), (False, 2), (True, 2), (False, 2)):
        with torch.set_grad_enabled(enabled):
            step(case.query)
            step.select([1, 0])(case.query)
        assert len(projections) == expected


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("frozen", None),
        ("pruning", "has hooks"),
        ("parametrisation", "has a parametrisation"),
        ("offloading", "has its own forward"),
        ("subclass", "has its own forward"),
    ],
)
def test_why_a_layer_is_not_plain(change, words):
    CHANGES[change](case := LayerCase("concat"))
    assert runtime.get_module_fallback_reason(case.layer, LuongAttention) == words
    assert runtime.get_module_fallback_reason(case.layer, nn.Linear) == "is not a plain Linear"


def test_a_global_hook_sees_each_step():
    case, calls = LayerCase("general"), []
    step = case.bind()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        step(case.query)
    assert calls == [case.layer]


def test_a_subclass_may_bind_itself_in_its_forward():
    class Twice(LuongAttention):
        def forward(self, query, memory):
            step = self.bind(memory)
            return step(step(query)[0])

    layer, case = Twice("general", 3, **FLOAT64), LayerCase("general")
    once = functools.partial(luong_fused.general_attention, memory=case.memory, weight=layer.weight)
    assert_same(layer(case.query, case.memory), once(once(case.query)[0]))


def test_bound_functions_follow_an_optimiser(backend):
    query, keys, v, *location = (
        normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 3), (2, 4, 3), (3,), (2, 1, 3), (3, 2))
    )
    history, location = normal(2, 1, 4, dtype=torch.float64), luong_fused.Location(*location)
    plain, located = luong_fused.bind(keys, v), luong_fused.bind(keys, v, location=location)
    step_optimizer([keys, v, *location], fused=True)
    assert_same(plain(query), luong_fused.additive_attention(query, keys, v))
    expected = luong_fused.additive_attention(query, keys, v, location=location, history=history)
    assert_same(located(query, history=history), expected)


@pytest.mark.parametrize("enabled", [False, True])
def test_the_keys_on_show_may_be_changed_and_follow_the_layer(enabled):
    case = LayerCase("concat")
    step = case.bind()
    with torch.set_grad_enabled(enabled):
        before = step.keys.detach().clone()
        step.keys.add_(1)
        assert_same(step.keys, before)
    case.assert_fresh(step)
    prune_and_update(case)
    assert_same(step.keys, case.bind().keys)
    assert not torch.allclose(step.keys, before)


def test_a_compiled_step_follows_its_layer():
    torch.compiler.reset()
    case = LayerCase("concat")
    step = torch.compile(case.layer.bind(case.memory, lengths=tensor([4, 2])), backend="aot_eager", fullgraph=True)
    for change in ("frozen", "new parameters", "in place"):
        case.compute_results(step)
        CHANGES[change](case)
        case.assert_fresh(step)


def test_a_compiled_optimiser_is_traced_once_and_is_seen():
    torch.compiler.reset()
    case = LayerCase("concat")
    optimiser, unchanged = torch.optim.SGD(case.layer.parameters(), 0.3), copy.deepcopy(case.layer.state_dict())
    step, update = case.bind(), torch.compile(lambda: optimiser.step(), backend="eager")
    for parameter in case.layer.parameters():
        parameter.grad = torch.randn_like(parameter)
    for attempt in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            update()
        case.assert_fresh(step)
    assert not torch.allclose(case.layer.weight, unchanged["weight"])


EVERY_LAYER = {
    **LAYERS,
    "dot": (lambda: LuongAttention("dot", 3, **FLOAT64), 4),
    "local dot": (lambda: LocalAttention(LuongAttention("dot", 3, **FLOAT64), radius=1), 4),
}


class Batch:
    """Two sentences and all that is needed to attend to them. The kind "additive" has no layer."""

    def __init__(self, kind, separate_values=False, lengths=(4, 2)):
        make, n_keys = EVERY_LAYER.get(kind, (None, 4))
        self.layer, self.v, self.query = (
            make and make(),
            normal(3, dtype=torch.float64),
            normal(2, 3, dtype=torch.float64),
        )
        self.axis = int(kind == "time-first")
        self.memory, values = (
            normal(2, n_keys, 3, dtype=torch.float64).transpose(0, self.axis).contiguous() for _ in range(2)
        )
        self.values, self.lengths = values if separate_values else None, lengths and tensor(lengths)
        self.keywords = {"history": normal(2, 2, n_keys, dtype=torch.float64)} if kind == "location" else {}
        self.tensors = [self.memory, *[values] * separate_values, *(self.layer.parameters() if make else [self.v])]

    def bind(self):
        bind = self.layer.bind if self.layer else functools.partial(luong_fused.bind, v=self.v)
        return bind(self.memory, values=self.values, lengths=self.lengths)

    def unbound(self, order=(0, 1)):
        order = tensor(order)
        memory, values = (None if x is None else x.index_select(self.axis, order) for x in (self.memory, self.values))
        call = self.layer or functools.partial(luong_fused.additive_attention, v=self.v)
        lengths = None if self.lengths is None else self.lengths[order]
        return call(self.query, memory, values=values, lengths=lengths, **self.keywords)

    def change_unseen(self):
        for changed in self.tensors:
            changed.data.normal_()
        if self.lengths is not None:
            self.memory.data.transpose(0, self.axis)[1, 2:] = torch.nan


def assert_one_of(actual, *allowed):
    assert any(all(map(functools.partial(torch.allclose, rtol=1e-9), actual, results)) for results in allowed)


every_binding = pytest.mark.parametrize("kind", [*EVERY_LAYER, "additive"])
MODES = {  # at binding, and for the steps
    "no_grad": (torch.no_grad, torch.no_grad),
    "inference": (torch.inference_mode, torch.inference_mode),
    "bound for training": (torch.enable_grad, torch.no_grad),
}


def assert_no_mixture(kind, modes, separate_values, lengths):
    with modes[0]():
        batch = Batch(kind, separate_values, lengths)
        untouched, used = batch.bind(), batch.bind()
        selection = batch.bind().select([1, 0]).select([1, 0])
    with modes[1]():
        old = batch.unbound()
        used(batch.query, keys=used.keys, **batch.keywords)
        batch.change_unseen()
        new = batch.unbound()
        for step in (untouched, selection, untouched.select([0, 1])):
            assert_one_of(step(batch.query, **batch.keywords), old, new)
        assert_one_of(used(batch.query, keys=used.keys, **batch.keywords), old, new)


@every_binding
@pytest.mark.parametrize("modes", MODES.values(), ids=MODES)
@pytest.mark.parametrize("name", ["torch", "reference"])
def test_an_unrecorded_change_gives_the_old_result_or_the_new(kind, modes, name):
    with luong_fused.use_backend(name):
        for separate_values, lengths in itertools.product((False, True), (None, (4, 2))):
            assert_no_mixture(kind, modes, separate_values, lengths)


@pytest.mark.parametrize("kind", ["dot", "local dot", "general", "additive", "location"])
def test_an_unrecorded_change_gives_the_kernels_no_mixture(triton_backend, kind):
    assert_no_mixture(kind, MODES["no_grad" if kind == "location" else "bound for training"], True, (4, 2))


@pytest.mark.parametrize("kind", ["concat", "local"])
def test_the_keys_of_a_hooked_layer_are_as_new_as_its_calls(kind):
    batch = Batch(kind)
    with torch.no_grad():
        step = batch.bind()
        batch.layer.register_forward_hook(lambda *_: None)
        batch.change_unseen()
        assert_same(step(batch.query, keys=step.keys), batch.unbound())


def test_a_backward_pass_renews_the_steps_without_gradients_too():
    batch = Batch("concat")
    step = batch.bind()
    with torch.no_grad():
        selection = step.select([0, 1])
    step(batch.query)[0].sum().backward()
    batch.change_unseen()
    with torch.no_grad():
        assert_same([step(batch.query), selection(batch.query)], [batch.unbound()] * 2)


def copies_made(run):
    with Allocations() as made:
        run()
    return made.operations.count("clone.default")


def test_only_a_lasting_binding_without_gradients_copies(triton_backend):
    concat, dot = Batch("concat", True, None), Batch("dot", True, None)

    def bind_for_single_call():
        return concat.layer._bind(MemoryBatch(concat.memory, CallOptions(concat.values), is_single_call=True))

    training = copies_made(concat.bind)
    in_checkpoint = lambda: checkpoint(lambda x: concat.bind() and x, concat.layer.v, use_reentrant=True)  # noqa: E731
    assert (
        copies_made(in_checkpoint) - copies_made(lambda: checkpoint(lambda x: x, concat.layer.v, use_reentrant=True))
        == training
    )
    with torch.no_grad():
        assert copies_made(concat.bind) == training + 2  # the values and v
        assert copies_made(bind_for_single_call) == training
        assert copies_made(dot.bind) == 0


@every_binding
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_selection_follows_a_learned_memory(kind, mode):
    batch = Batch(kind, separate_values=mode is not torch.no_grad)
    leaves, step = [leaf.requires_grad_() for leaf in batch.tensors], batch.bind()
    with mode():
        selection = step.select([1, 0, 1]).select(slice(1, None)).select([1, 0])
    for fused in (False, True):
        step_optimizer(leaves, fused=fused)
        actual, expected = selection(batch.query, **batch.keywords), batch.unbound([1, 0])
        assert_same(*((results, grad(results[0].square().sum(), leaves)) for results in (actual, expected)))


def test_a_selection_follows_a_learned_window_and_refuses_a_reused_memory(backend):
    batch, window = Batch("dot"), Window(tensor([0.5, 2.2], torch.float64).requires_grad_(), 1, 0.8)
    selection = luong_fused.bind(batch.memory, window=window).select([1, 0]).select([1, 0])
    step_optimizer([window.center])
    assert_same(selection(batch.query), luong_fused.dot_attention(batch.query, batch.memory, window=window))
    batch.memory.add_(1)
    with pytest.raises(RuntimeError, match="changed in place after it was bound"):
        selection(batch.query)


def graph_size(node):
    return 0 if node is None else 1 + sum(graph_size(earlier) for earlier, _ in node.next_functions)


@pytest.mark.parametrize("kind", ["dot", "concat"])
@pytest.mark.parametrize("enabled", [False, True])
def test_selecting_again_and_again_keeps_nothing_more(kind, enabled):
    batch, sizes = Batch(kind), set()
    batch.memory.requires_grad_()
    with torch.set_grad_enabled(enabled):
        step = batch.bind().select([1, 0])
        for _ in range(3):
            dropped = weakref.ref(step.memory_batch), weakref.ref(step.get_cache().keys.untyped_storage())
            step = step.select([1, 0])
            assert [reference() for reference in dropped] == [None, None]
            sizes.add(graph_size(step.get_cache().keys.grad_fn))
    assert len(sizes) == 1


@pytest.mark.parametrize("kind", ["general", "local", "location"])
@pytest.mark.parametrize("indices", [slice(None), slice(1, 9), slice(None, None, -1), slice(-1, None), slice(1, 0)])
def test_select_takes_a_slice(kind, indices):
    batch = Batch(kind)
    step, listed = batch.bind(), [0, 1][indices]
    step(batch.query)
    assert_same(step.select(indices)(batch.query[listed]), step.select(listed)(batch.query[listed]))
    with Allocations() as made:
        step.select(indices)
    assert "lift_fresh.default" not in made.operations  # which is how numbers come from the host


def test_a_selection_of_a_local_layer_is_one_graph():
    torch.compiler.reset()
    batch = Batch("local")
    selection = torch.compile(batch.bind().select([1, 0]), backend="eager", fullgraph=True)
    assert_same(selection(batch.query), batch.unbound([1, 0]))
