"""A bound loop gives the gradients of the unbound reference loop, however autograd is driven."""

import copy
import functools
import gc
import itertools
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import luong_fused
from luong_fused import LocalAttention, LocationAttention, LuongAttention, Window, reference
from luong_fused.autograd import deferred

from .cases import DEVICE, Allocations, assert_same, every_core, normal, oracle, tensor, torchrun

WIDTH, LENGTHS = 3, [4, 2]
every_layer = pytest.mark.parametrize("score", ["dot", "general", "concat"])


class Decoder:
    """A leaf memory, a layer and a first query. `bind` is ours or the reference's stand-in for it."""

    def __init__(self, score, bound, dtype=torch.float64):
        torch.manual_seed(0)
        self.layer = LuongAttention(score, WIDTH, bias=score == "concat", device=DEVICE, dtype=dtype)
        self.memory = normal(2, 4, WIDTH, dtype=dtype).requires_grad_()
        self.query = normal(2, WIDTH, dtype=dtype).requires_grad_()
        self.leaves, self.bound = [self.query, self.memory, *self.layer.parameters()], bound

    def bind(self, memory=None, **common):
        memory, common = self.memory if memory is None else memory, {"lengths": LENGTHS} | common
        if self.bound:
            return self.layer.bind(memory, **common)
        return functools.partial(
            oracle(self.layer.score), memory=memory, **dict(self.layer.named_parameters()), **common
        )

    def loss(self, step, steps=3, query=None):
        query, loss = self.query if query is None else query, 0
        for _ in range(steps):
            context, weights = step(query)
            query, loss = torch.tanh(query + context), loss + context.square().sum() + weights.square().sum()
        return loss

    def get_accumulated_gradients(self):
        return [leaf.grad for leaf in self.leaves]


def run_plain_loop(d):
    return grad(d.loss(d.bind()), d.leaves)


def run_with_unused_steps(d):
    step = d.bind()
    step(d.query)
    loss = d.loss(step, 2)
    step(d.query)
    return grad(loss, d.leaves)


def mix_steps_without_gradients(d):
    step, loss = d.bind(), 0
    for _ in range(2):
        with torch.no_grad():
            guess = step(d.query)[0]
        loss = loss + d.loss(step, 1, d.query + guess)
    return grad(loss, d.leaves)


def bind_without_gradients(d):
    with torch.no_grad():
        step = d.bind()
    return grad(d.loss(step, 2), d.leaves)


def vary_beam_size(d):
    step = d.bind()
    beams = [d.query[:, None] * normal(1, size, 1, dtype=d.query.dtype) for size in (2, 1, 17, 2)]
    return grad(d.loss(step, 1) + sum(d.loss(step, 1, beam) for beam in beams), d.leaves)


def use_only_weights(d):
    step = d.bind()
    return grad(step(d.query)[1].square().sum() + step(2 * d.query)[1][:, 0].sum(), d.leaves)


def use_values_without_weights(d):
    step = d.bind(values=d.memory.flip(2)[..., :2], need_weights=False)
    return grad(step(d.query)[0].square().sum() + step(-d.query)[0].sum(), d.leaves)


def retain_the_graph(d):
    step = d.bind()
    first, second = d.loss(step, 1), d.loss(step, 1, -d.query)
    return [grad(loss, d.leaves, retain_graph=True) for loss in (first, second, first + second)]


def differentiate_some_inputs(d):
    loss = d.loss(d.bind(), 2)
    return [grad(loss, leaf, retain_graph=True) for leaf in (d.leaves[0], d.leaves[-1], d.leaves[1])]


def truncate_backpropagation(d):
    step = d.bind()
    for shift in range(3):
        d.loss(step, 1, d.query + shift).backward()
    return d.get_accumulated_gradients()


def truncate_with_updates(d):
    step = d.bind()
    for _ in range(2):
        d.loss(step, 2).backward()
        with torch.no_grad():
            for parameter in d.layer.parameters():
                parameter -= 0.1 * parameter.grad
    return d.get_accumulated_gradients()


def checkpoint_steps(d, reentrant=False):
    step = d.bind()
    for _ in range(2):  # the second round renews the projection inside a checkpoint
        d.loss(functools.partial(checkpoint, step, use_reentrant=reentrant), 2).backward()
    return d.get_accumulated_gradients()


def checkpoint_steps_reentrant(d):
    return checkpoint_steps(d, True)


def checkpoint_whole_loop(d):
    return grad(checkpoint(lambda: d.loss(d.bind(), 2), use_reentrant=False), d.leaves)


def add_gradient_penalty(d):
    loss = d.loss(d.bind(), 2)
    return grad(loss + sum(g.square().sum() for g in grad(loss, d.leaves, create_graph=True)), d.leaves)


def update_during_backward(d):
    """The learned first query is updated as soon as its gradient is known, before the deferred pass runs."""
    step, outputs = d.bind(), []
    d.query.register_post_accumulate_grad_hook(lambda query: outputs.append(query.detach().add_(1)))
    step(d.query)[0].square().sum().backward()
    assert outputs
    return d.get_accumulated_gradients()


def compute_batched_gradients(d):
    context = d.bind()(d.query)[0]
    return grad(context, d.leaves, torch.stack([context.detach(), context.detach().cos()]), is_grads_batched=True)


def freeze_memory(d):
    return grad(d.loss(d.bind(d.memory.detach()), 2), [d.query, *d.leaves[2:]])


def freeze_all_but_memory(d):
    d.layer.requires_grad_(False)
    return grad(d.loss(d.bind(), 2, d.query.detach()), d.memory)


def use_two_bindings(d):
    encoded = d.memory.tanh()
    return grad(d.loss(d.bind(encoded), 2) * d.loss(d.bind(encoded, lengths=[1, 3], scale=0.5), 1), d.leaves)


def fill_padding_with_nan(d):
    nan_padding = torch.zeros_like(d.memory)
    nan_padding[1, 2:] = torch.nan
    return grad(d.loss(d.bind(d.memory + nan_padding), 2), d.leaves)


def move_window_with_dropout(d):
    step, centers = d.bind(dropout_p=0.2), tensor([[0.5, 1.2], [2.7, 0.1]], torch.float64).requires_grad_()
    loss = sum(d.loss(functools.partial(step, window=Window(center, 1, 0.8)), 1) for center in centers)
    return grad(loss, [*d.leaves, centers])


def mask_each_step(d):
    """As in a pointer network, which changes one mask in place."""
    step, free, loss = d.bind(), torch.ones(2, 4, dtype=torch.bool, device=DEVICE), 0
    for taken in (0, 3, 1):
        loss = loss + d.loss(functools.partial(step, mask=free if d.bound else free.clone()), 1)
        free[:, taken] = False
    return grad(loss + d.loss(step, 1), d.leaves)


def save_tensors_on_cpu(d):
    with torch.autograd.graph.save_on_cpu():
        loss = d.loss(d.bind(d.memory.transpose(0, 1).contiguous().transpose(0, 1)), 2)
    return grad(loss, d.leaves)


def pass_zero_tensor_gradients(d):
    """The gradient of `sgn` is a zero tensor at address 0, and so is the second derivative of an L1 loss."""
    step = d.bind()
    context, weights = step(d.query)
    gradients = grad(step(context)[0].abs().sum(), d.leaves, create_graph=True)
    return grad(context.sgn().sum() + weights.sgn().sum() + sum(g.square().sum() for g in gradients), d.leaves)


SCENARIOS = [
    mask_each_step,
    save_tensors_on_cpu,
    pass_zero_tensor_gradients,
    run_plain_loop,
    run_with_unused_steps,
    mix_steps_without_gradients,
    bind_without_gradients,
    vary_beam_size,
    use_only_weights,
    use_values_without_weights,
    retain_the_graph,
    differentiate_some_inputs,
    truncate_backpropagation,
    truncate_with_updates,
    checkpoint_steps,
    checkpoint_steps_reentrant,
    checkpoint_whole_loop,
    add_gradient_penalty,
    update_during_backward,
    compute_batched_gradients,
    freeze_memory,
    freeze_all_but_memory,
    use_two_bindings,
    fill_padding_with_nan,
    move_window_with_dropout,
]


@every_layer
@pytest.mark.parametrize("run_scenario", SCENARIOS, ids=lambda run_scenario: run_scenario.__name__)
def test_same_gradients_as_the_unbound_loop(backend, score, run_scenario):
    assert_same(run_scenario(Decoder(score, True)), run_scenario(Decoder(score, False)))


@every_layer
@pytest.mark.parametrize("run_scenario", SCENARIOS, ids=lambda run_scenario: run_scenario.__name__)
def test_same_gradients_on_the_large_cpu_paths(large_cpu_paths, score, run_scenario):
    """They exist in float32 alone."""
    torch.testing.assert_close(
        *(run_scenario(Decoder(score, bound, torch.float32)) for bound in (True, False)), rtol=1e-4, atol=1e-5
    )


def test_the_large_cpu_paths_are_taken(large_cpu_paths):
    with torch.autograd.profiler.profile() as profile:
        run_plain_loop(Decoder("concat", True, torch.float32))
    expected = {"aten::sparse_sampled_addmm", "aten::_embedding_bag_forward_only"}
    assert expected <= {event.name for event in profile.function_events}


def test_the_large_cpu_paths_print_no_warning():
    program = "import torch, luong_fused; luong_fused.bind(torch.ones(8, 512, 512))(torch.ones(8, 512))"
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)


@every_layer
def test_a_loop_far_longer_than_its_source_defers_to_one_pass(backend, monkeypatch, score):
    passes, finish = [], deferred.compute_memory_gradients
    monkeypatch.setattr(deferred, "compute_memory_gradients", lambda *arguments: passes.append(1) or finish(*arguments))
    actual, expected = (grad(d.loss(d.bind(), 27), d.leaves) for d in (Decoder(score, True), Decoder(score, False)))
    assert_same(actual, expected)
    assert len(passes) == 1


@every_layer
def test_the_reference_backend_binds_too(score):
    with luong_fused.use_backend("reference"):
        assert_same(truncate_backpropagation(Decoder(score, True)), truncate_backpropagation(Decoder(score, False)))


@every_layer
@pytest.mark.parametrize("bound_inside", [True, False])
def test_autocast(backend, score, bound_inside):
    d, exact = Decoder(score, True), Decoder(score, False)
    d.layer.float()
    query, memory = d.query.float(), d.memory.float()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=bound_inside):
        step = d.bind(memory)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert step(query)[0].dtype == step.keys.dtype == torch.bfloat16
        loss = d.loss(step, 2, query)
    for actual, expected in zip(grad(loss, d.leaves), grad(exact.loss(exact.bind(), 2), exact.leaves), strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()  # a few roundings of 2^-8


@every_layer
@pytest.mark.parametrize("bound_inside", [True, False])
def test_compiled(backend, score, bound_inside):
    torch.compiler.reset()
    d = Decoder(score, True)
    compile_ = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    loss = compile_(lambda: d.loss(d.bind(), 2))() if bound_inside else compile_(d.loss)(d.bind(), 2)
    expected = Decoder(score, False)
    assert_same(grad(loss, d.leaves), grad(expected.loss(expected.bind(), 2), expected.leaves))


@every_layer
def test_select(backend, score):
    def run_scenario(d):
        mask = tensor([[1, 0, 1, 1], [1, 1, 1, 1]])
        step, order = d.bind(mask=mask), [1, 0, 1]
        chosen = step.select(order) if d.bound else d.bind(d.memory[order], lengths=[2, 4, 2], mask=mask[order])
        return grad(d.loss(step, 1) + d.loss(chosen, 2, d.query[order]), d.leaves)

    assert_same(run_scenario(Decoder(score, True)), run_scenario(Decoder(score, False)))
    assert Decoder(score, True).bind().select([])(normal(0, WIDTH, dtype=torch.float64))[0].shape == (0, WIDTH)


every_copy = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


@every_layer
@every_copy
def test_a_copied_step_follows_the_copied_layer(large_cpu_paths, score, duplicate):
    d, expected = Decoder(score, True, torch.float32), Decoder(score, False, torch.float32)
    d.layer.step = d.bind()
    d.loss(d.layer.step)
    duplicated = duplicate(d)
    with torch.no_grad():
        for parameter in (*duplicated.layer.parameters(), *expected.layer.parameters()):
            parameter.mul_(2)
    actual = grad(duplicated.loss(duplicated.layer.step), duplicated.leaves)
    torch.testing.assert_close(actual, grad(expected.loss(expected.bind()), expected.leaves), rtol=1e-4, atol=1e-5)
    duplicated.memory.detach().add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        duplicated.layer.step(duplicated.query)


@every_core
@every_copy
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_search_may_copy_its_step(backend, score, duplicate, mode):
    query, keys, *scoring = normal(2, 3), normal(2, 4, 3), *([normal(3)] if score == "additive" else [])
    with mode():
        step = luong_fused.bind(keys, *scoring, lengths=LENGTHS)
        expected = step(query)
        torch.testing.assert_close(duplicate(step)(query), expected, rtol=0, atol=0)


@every_core
@pytest.mark.parametrize("separate_values", [False, True])
def test_keys_that_change_at_each_step(backend, score, separate_values):
    leaves = [
        normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 3), (2, 4, 3), (3,), (3,), (2, 4, 3))
    ]
    query, keys, feature, v, values = leaves
    scoring, values = [v] if score == "additive" else [], values if separate_values else keys

    def loss(step):
        context, coverage = step(query)
        for _ in range(2):
            context, weights = step(query + context, keys=keys + coverage[..., None] * feature)
            coverage = coverage + weights
        return context.square().sum() + coverage.square().sum()

    actual = loss(luong_fused.bind(keys, *scoring, values=values, lengths=LENGTHS))
    expected = loss(lambda query, keys=keys: oracle(score)(query, keys, *scoring, values=values, lengths=LENGTHS))
    assert_same(grad(actual, leaves, materialize_grads=True), grad(expected, leaves, materialize_grads=True))


@pytest.mark.parametrize("score", ["dot", "general"])
def test_the_keys_on_show_are_zero_at_the_padding_and_differentiable(backend, score):
    d, keep = Decoder(score, True), (torch.arange(4, device=DEVICE) < tensor(LENGTHS)[:, None])[..., None]
    step = d.bind(d.memory + torch.where(keep, 0, torch.nan))
    with torch.no_grad():
        assert not step.keys[1, 2:].any()
    for _ in range(2):  # the first backward pass frees their graph
        expected = keep * (d.memory if score == "dot" else d.memory @ d.layer.weight.T)
        assert_same(*((keys, grad(keys.exp().sum(), d.leaves[1:])) for keys in (step.keys, expected)))


def test_general_on_a_long_source_whichever_side_is_projected(backend):
    d, expected = Decoder("general", True), Decoder("general", False)
    memory = normal(2, 130, WIDTH, dtype=torch.float64).requires_grad_()
    step = d.bind(memory)
    losses = [
        d.loss(step),
        d.loss(step.select([0, 1])),
        d.loss(lambda query: step(query, keys=step.keys)),
        d.loss(step),
    ]
    assert_same(step.keys[0, :4], memory[0, :4] @ d.layer.weight.T)
    assert_same(
        grad(sum(losses), [memory, d.query, d.layer.weight]),
        grad(4 * expected.loss(expected.bind(memory)), [memory, expected.query, expected.layer.weight]),
    )


@every_core
def test_a_step_on_a_long_source(backend, score):
    leaves = [normal(*shape, dtype=torch.float64).requires_grad_() for shape in ((1, 70), (1, 140, 70), (70,))]
    query, keys, *scoring = leaves = leaves[: 3 if score == "additive" else 2]
    actual = luong_fused.bind(keys, *scoring, lengths=[135], scale=0.1)(query)[0]
    expected = oracle(score)(*leaves, lengths=[135], scale=0.1)[0]
    assert_same(grad(actual.square().sum(), leaves), grad(expected.square().sum(), leaves))


@every_layer
def test_no_step_makes_a_tensor_of_the_memorys_size(backend, monkeypatch, score):
    monkeypatch.setattr("luong_fused.backends.torch.tiles.CPU_TILE_BYTES", 1 << 12)  # scaled down with the inputs
    layer, memory = LuongAttention(score, 32, device=DEVICE), normal(2, 100, 32).requires_grad_()

    def count(steps):
        with Allocations() as made:
            step, query = layer.bind(memory, lengths=[70, 70]), normal(2, 32)
            for _ in range(steps):
                query = step(query)[0]
            grad(query.sum(), memory)
        return sum(size >= memory.numel() for size in made.sizes)

    count(1)  # the tile that a CPU thread keeps
    assert count(2) == count(5) > 0


def assert_freed_without_the_cycle_collector(score, backward):
    d = Decoder(score, True, torch.float32)
    d.loss(d.bind()).backward()  # compiling a kernel leaves cycles of Triton's own
    gc.disable()
    try:
        memory = d.memory * 2
        step = d.bind(memory)
        loss = d.loss(step)
        storages = [weakref.ref(value.untyped_storage()) for value in (memory, step.get_cache().keys)]
        del memory, step
        assert all(storage() is not None for storage in storages)
        if backward:
            loss.backward()  # and the loss is kept, as for logging
        else:
            del loss
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()


@every_layer
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("large", [False, True])
def test_everything_is_freed_without_the_cycle_collector(request, score, backward, large):
    """The interpreter makes cycles, so tests/test_launch.py takes the kernels through this on the fake driver."""
    if large:
        request.getfixturevalue("large_cpu_paths")
    assert_freed_without_the_cycle_collector(score, backward)


@every_layer
def test_changing_the_memory_in_place_raises(backend, score):
    d = Decoder(score, True)
    memory = d.memory * 2
    step = d.bind(memory, lengths=None)
    loss = d.loss(step, 1)
    memory.add_(1)
    with pytest.raises(RuntimeError, match="changed in place after it was bound"):
        step(d.query)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_masks_are_read_at_binding(backend):
    query, memory, mask = normal(2, 3, dtype=torch.float64), normal(2, 4, 3, dtype=torch.float64), normal(2, 4) > -0.5
    step, expected = luong_fused.bind(memory, mask=mask), reference.dot_attention(query, memory, mask=mask)
    mask.fill_(False)
    assert_same(step(query), expected)


@every_layer
def test_inference_mode(backend, score):
    actual, expected = Decoder(score, True), Decoder(score, False)
    with torch.inference_mode():
        assert_same(actual.loss(actual.bind(actual.memory * 1), 2), expected.loss(expected.bind(), 2))


@every_layer
def test_threads_share_a_binding(backend, score):
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("the interpreter runs one kernel at a time; tests/test_launch.py has threads on the fake driver")
    d, expected = Decoder(score, True), Decoder(score, False)
    step = d.bind()
    with ThreadPoolExecutor(4) as pool:
        loss = sum(pool.map(lambda _: d.loss(step, 10), range(8)))
    assert_same(grad(loss, d.leaves), grad(8 * expected.loss(expected.bind(), 10), expected.leaves))


def test_data_parallel_and_sharded():
    assert torchrun("tests.distributed_worker").count("gradients match") == 2


class MaskedSteps:
    """Three steps whose masks move, so that taking one for padding would hide a history or move a window."""

    def __init__(self, kind, rows, beam):
        torch.manual_seed(0)
        float64 = {"device": DEVICE, "dtype": torch.float64}
        if kind == "location":
            self.layer = LocationAttention(WIDTH, channels=2, kernel_size=3, **float64)
        else:
            self.layer = LocalAttention(LuongAttention("general", WIDTH, **float64), radius=1)
        self.memory, self.query = normal(2, 5, WIDTH, dtype=torch.float64), normal(2, *beam, WIDTH, dtype=torch.float64)
        self.masks = tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 0], [0, 0, 1, 1, 1]]).bool()[:, None].expand(3, 2, 5)
        self.masks, self.padding = self.masks.unsqueeze(2) if rows else self.masks, tensor([[1] * 5, [1, 1, 1, 1, 0]])

    def loss(self, query):
        step = self.layer.bind(self.memory, mask=self.padding)
        return sum(step(query, mask=mask)[0].square().sum() for mask in self.masks)

    def compute_loss_and_gradient(self, loss=None, **keywords):
        actual = (loss or self.loss)(query := self.query.clone().requires_grad_())
        return actual, grad(actual, query, **keywords)[0]


def run_with_hook(steps):
    steps.layer.register_forward_pre_hook(lambda *_: None)
    return steps.compute_loss_and_gradient()


def run_compiled_with_hook(steps):
    torch.compiler.reset()
    steps.layer.register_forward_pre_hook(lambda *_: None)
    return steps.compute_loss_and_gradient(torch.compile(steps.loss, backend="eager", fullgraph=True))


def run_on_reference_backend(steps):
    with luong_fused.use_backend("reference"):
        return steps.compute_loss_and_gradient()


def run_with_create_graph(steps):
    return steps.compute_loss_and_gradient(create_graph=True)


def run_under_transform(steps):
    return torch.func.grad_and_value(steps.loss)(steps.query)[::-1]


@pytest.mark.parametrize("kind", ["location", "local"])
@pytest.mark.parametrize(
    "run_path", [run_with_hook, run_on_reference_backend, run_with_create_graph, run_under_transform]
)
def test_a_steps_own_mask_is_never_padding(kind, run_path):
    for rows, beam in itertools.product((False, True), ((), (1,), (2,))):
        assert_same(run_path(MaskedSteps(kind, rows, beam)), MaskedSteps(kind, rows, beam).compute_loss_and_gradient())


def test_a_steps_own_mask_passes_a_hook_in_a_graph():
    assert_same(
        run_compiled_with_hook(MaskedSteps("location", False, ())),
        MaskedSteps("location", False, ()).compute_loss_and_gradient(),
    )


def test_a_steps_own_mask_passes_a_hook_to_the_kernels(triton_backend):
    assert_same(
        run_with_hook(MaskedSteps("local", False, (2,))), MaskedSteps("local", False, (2,)).compute_loss_and_gradient()
    )


@pytest.mark.parametrize("history", ["last", "sum", "both"])
@pytest.mark.parametrize("name", ["torch", "triton", "reference"])
def test_results_share_no_storage(name, history):
    layer = LocationAttention(1, channels=1, kernel_size=1, history=history, device=DEVICE)
    query, memory = normal(1, 1), normal(1, 1, 1)
    for hooked, enabled in ((False, False), (False, True), (True, False)):
        if hooked:
            layer.register_forward_hook(lambda *_: None)
        with luong_fused.use_backend(name), torch.set_grad_enabled(enabled):
            step = layer.bind(memory)
            actual = [query, memory, step.keys, *step(query), step.history, *step(query), step.history]
        assert len({result.untyped_storage().data_ptr() for result in actual}) == len(actual)


@every_layer
@pytest.mark.parametrize("how", ["unbound", "bound", "selected", "with keys", "differentiable"])
def test_what_no_used_result_depends_on_gets_no_gradient(backend, score, how):
    d, values = Decoder(score, how != "unbound"), normal(2, 4, 2, dtype=torch.float64)
    values[1, 2:] = torch.nan  # so that the padding is cleaned
    leaves = [values.requires_grad_(), *d.leaves]
    step = (
        d.bind(values=values)
        if d.bound
        else functools.partial(d.layer, memory=d.memory, values=values, lengths=LENGTHS)
    )
    step = step.select([0, 1]) if how == "selected" else step
    keywords = {"keys": torch.ones_like(d.memory)} if how == "with keys" else {}
    loss = sum(step(d.query * size, **keywords)[1].square().sum() for size in (1, 2))
    actual = grad(loss, leaves, allow_unused=True, create_graph=how == "differentiable")
    used = [d.query, *([d.layer.weight, d.layer.v] if score == "concat" else [])] if keywords else d.leaves
    assert [gradient is not None for gradient in actual] == [any(leaf is x for x in used) for leaf in leaves]


@pytest.mark.parametrize("used_at", [0, 13])
def test_one_used_context_at_any_step_gives_the_values_their_gradient(used_at):
    def run_scenario(d):
        step = d.bind(values=(values := d.memory.detach().cos().requires_grad_()))
        return grad(sum(step(d.query)[index != used_at].square().sum() for index in range(14)), values)

    assert_same(run_scenario(Decoder("dot", True)), run_scenario(Decoder("dot", False)))


def test_a_step_says_once_why_it_left_its_fastest_dispatch_path(fallback_log):
    class Subclass(torch.Tensor):
        pass

    d = Decoder("general", True)
    step, local = d.bind(), LocalAttention(d.layer, radius=1)
    d.loss(step).backward()
    assert fallback_log() == []
    for _ in range(2):
        step(d.query.as_subclass(Subclass))
        with luong_fused.use_backend("reference"):
            d.bind()(d.query)
        with FlopCounterMode(display=False):
            step(d.query)
        with d.layer.register_forward_hook(lambda *_: None):
            step(d.query)
        with local.register_forward_hook(lambda *_: None):
            local.bind(d.memory)(d.query)
    torch.compiler.reset()
    torch.compile(lambda: d.bind()(d.query), backend="eager", fullgraph=True)()
    unbound = "a bound step attends as an unbound call does, because "
    assert fallback_log() == [
        unbound + "one of its tensors is not a plain dense tensor",
        unbound + "its backend is the reference",
        "a bound step repeats the work of binding, because it was bound outside the graph or mode that runs it",
        unbound + "a transform or a dispatch mode intercepts its operations",
        "a bound step calls its layer, because the LuongAttention has hooks",
        "a bound step calls its layer, because the LocalAttention has hooks",
        unbound + "torch.compile or torch.export is tracing it",
    ]
