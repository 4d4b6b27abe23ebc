"""`fuse` on the whole decoders of SpeechBrain's and ESPnet's recognisers. `make test-peers` installs them."""

import copy
import functools
import pickle
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import released_models as models
from benchmarks.released import released
from benchmarks.workloads import Workload
from luong_fused import fuse, unfuse
from luong_fused.compat.machinery.probing import FixedDropout
from luong_fused.core import call_guard
from luong_fused.decoding import plan

from .cases import DEVICE
from .test_module_snapshot import LINEAR_CHANGES
from .test_released_layers import trained

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = models.Sizes(Workload("tiny", 3, 4, 6, 8, 7, 5, filters=(3, 1, 5)), DEVICE, torch.float32, 12)
CASES = {
    "speechbrain location GRU": models.speechbrain,
    "speechbrain location 3 LSTMs": functools.partial(models.speechbrain, rnn_type="lstm", layers=3),
    "speechbrain content 2 GRUs": functools.partial(models.speechbrain, attn_type="content", layers=2),
    "speechbrain keyvalue LSTM": functools.partial(models.speechbrain, attn_type="keyvalue", rnn_type="lstm"),
    "espnet location": models.espnet,
    "espnet add 3 GRUs": functools.partial(models.espnet, atype="add", rnn_type="gru", num_layers=3),
    "espnet coverage residual": functools.partial(models.espnet, atype="coverage", context_residual=True),
    "espnet coverage_location 2 LSTMs": functools.partial(models.espnet, atype="coverage_location", num_layers=2),
    "espnet sampled": functools.partial(models.espnet, sampling_probability=0.6, num_layers=2, context_residual=True),
}
every_case = pytest.mark.parametrize("make", CASES.values(), ids=CASES)
both_toolkits = pytest.mark.parametrize("make", [models.speechbrain, models.espnet])
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def decoder_of(model):
    return getattr(model, "dec", model)


def attention_of(model):
    return model.dec.attn if hasattr(model, "dec") else model.att_list[0]


def fused_copy(original):
    fused = copy.deepcopy(original)
    report = fuse(fused)
    assert len(report.swapped) == 2 and not report.left, str(report)
    return fused


def kept(model):
    """What the attention holds for the toolkit."""
    return {name: value for name, value in vars(attention_of(model)).items() if isinstance(value, (torch.Tensor, int))}


def observed(model, train):
    random.seed(3)
    return trained(model, train), random.random(), kept(model)


@every_case
def test_training_and_searching_are_fused_and_as_before(backend, make, fallback_log):
    original, train, search = make(SIZES)
    fused = pickle.loads(pickle.dumps(fused_copy(original)))
    with FixedDropout():
        assert_close(observed(fused, train), observed(original, train))
    assert_close((search(fused.eval()), kept(fused)), (search(original.eval()), kept(original)))
    assert fallback_log() == []


@pytest.mark.parametrize("name", [name for name in CASES if "sampled" not in name])  # ESPnet cannot sample in bfloat16
def test_autocast_is_as_accurate_as_before(backend, name):
    original, train, _ = CASES[name](SIZES)
    fused = fused_copy(original.eval())

    def lowered(model):
        with torch.autocast(DEVICE, torch.bfloat16):
            return train(model)

    def flat(model, run):
        results, gradients = observed(model, run)[0]
        return [torch.cat([x.flatten() for x in part if x is not None]) for part in (results[:1], gradients)]

    for exact, before, after in zip(flat(original, train), flat(original, lowered), flat(fused, lowered), strict=True):
        assert after.dtype is before.dtype
        assert (after - exact).norm() <= 2 * (before - exact).norm() + 2**-7 * exact.norm()


@both_toolkits
def test_a_step_under_autocast(backend, make):
    original = make(SIZES).model.eval()
    memory, lengths, row = SIZES.memory(), SIZES.lengths(), SIZES.normal(128)

    @torch.no_grad()
    @torch.autocast(DEVICE, torch.bfloat16)
    def steps(model):
        if make is models.espnet:
            state = model.init_state(memory[0])
            for _ in range(3):
                output, state = model.score(lengths[:1], state, memory[0])
            return output, state["z_prev"], state["c_prev"], state["a_prev"]
        state, context = model.reset_mem(len(row), DEVICE)
        for _ in range(3):
            output, state, context, weights = model.dec.forward_step(row, state, context, memory, lengths)
        return output, state, context, weights

    assert_close(steps(fused_copy(original)), steps(original), rtol=0.03, atol=0.03, check_dtype=False)


def graph_size(result):
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return len(seen)


@both_toolkits
def test_a_training_graph_does_not_grow(make):
    sizes = []
    for steps in (4, 70):
        original, train, _ = make(SIZES._replace(workload=SIZES.workload._replace(steps=steps)))
        sizes.append(graph_size(tree_leaves(train(fused_copy(original)))[0]))
    assert sizes[0] == sizes[1]


def test_sampling_goes_on_past_the_first_piece_of_an_unrolling():
    long = SIZES._replace(workload=SIZES.workload._replace(steps=70))
    original, train, _ = models.espnet(long, "coverage_location", sampling_probability=0.5)
    fused = fused_copy(original)
    with FixedDropout():
        assert_close(observed(fused, train), observed(original, train), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_sampled_token_is_the_best_of_the_logits_that_were_returned(autocast):
    """So both come from one draw of the dropout."""
    original, train, _ = models.espnet(SIZES, dropout=0.5, sampling_probability=1.0)
    fused, tokens = fused_copy(original), []
    fused.embed.register_forward_pre_hook(lambda _, given: tokens.append(given[0]))
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        logits = train(fused)
    logits.sum().backward()
    assert torch.equal(torch.stack(tokens[1:], 1)[0], logits[0, :-1].argmax(1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@both_toolkits
def test_a_search_plans_its_step_at_most_twice(make, mode, monkeypatch):
    original, _, search = make(SIZES._replace(workload=SIZES.workload._replace(steps=6), vocabulary=40))
    fused, calls, check = fused_copy(original.eval()), [], plan.check_inputs
    monkeypatch.setattr(plan, "check_inputs", lambda call: calls.append(None) or check(call))
    call_guard.clear_caches()
    with mode():
        assert_close(search(fused), search(original))
    assert 1 <= len(calls) <= 2


@torch.no_grad()
def assert_search_follows_changes(name, change_module, step_count):
    """Call `change_module(submodule, step)` on the decoder's submodule `name` after each step, fused and original."""
    original = models.speechbrain(SIZES).model.eval()
    memory_args, row = (SIZES.memory(), SIZES.lengths()), SIZES.normal(128)

    def run_steps(model):
        state, context = model.reset_mem(len(row), DEVICE)
        for step in range(step_count):
            output, state, context, weights = model.dec.forward_step(row, state, context, *memory_args)
            change_module(model.dec.get_submodule(name), step)
        return output, state, context, weights

    assert_close(run_steps(fused_copy(original)), run_steps(original))


@pytest.mark.parametrize("name", ["proj", "attn.mlp_out", "attn.mlp_dec", "attn.mlp_loc", "rnn.rnn_cells.0"])
def test_a_search_follows_a_change_between_its_steps(name):
    def change_parameters(module, step):
        for parameter in module.parameters():
            if step == 2:
                parameter.mul_(-3)
            if step == 4:
                parameter.data = parameter / 2

    assert_search_follows_changes(name, change_parameters, step_count=6)


@pytest.mark.parametrize("change", ["parameter", "hook", "pre-hook", "hook table", "class", "parametrisation"])
@pytest.mark.parametrize("name", ["proj", "attn.mlp_dec", "attn.mlp_loc"])
def test_a_search_follows_a_module_that_is_changed_between_its_steps(name, change):
    def change_module(module, step):
        if step == 3:
            LINEAR_CHANGES[change](module)

    assert_search_follows_changes(name, change_module, step_count=7)


def test_speechbrains_greedy_search():
    beam = models.speechbrain(SIZES).model.eval()
    limits = {"bos_index": models.START, "eos_index": models.END, "min_decode_ratio": 0, "max_decode_ratio": 1}
    original = released("speechbrain.decoders.seq2seq").S2SRNNGreedySearcher(beam.emb, beam.dec, beam.fc, **limits)
    given = SIZES.memory(), SIZES.lengths() / SIZES.workload.source
    assert_close(fused_copy(original)(*given), original(*given))


@both_toolkits
def test_a_hook_on_the_attention_sees_every_step(make, fallback_log):
    original, train, search = make(SIZES)
    seen = []
    for model in (fused_copy(original.eval()), original):
        seen.append(steps := [])
        attention_of(model).register_forward_hook(lambda _, given, found, steps=steps: steps.append(found))
        train(model)
        search(model)
    assert len(seen[0]) > SIZES.workload.steps
    assert_close(*seen)
    assert any("has hooks" in line for line in fallback_log())


def test_a_hook_on_espnets_output_layer_sees_the_steps_past_a_length():
    original, train, _ = models.espnet(SIZES)
    seen = []
    for model in (fused_copy(original.eval()), original):
        model.output.register_forward_pre_hook(lambda _, given: seen.append(given))
        train(model)
    assert_close(*seen)


def doubled(module):
    module.register_forward_hook(lambda _, given, found: tree_map_only(torch.Tensor, lambda x: 2 * x, found))


CHANGES = {
    "speechbrain cell": (models.speechbrain, lambda decoder: doubled(decoder.rnn.rnn_cells[0])),
    "speechbrain mlp_out": (models.speechbrain, lambda decoder: doubled(decoder.attn.mlp_out)),
    "speechbrain mlp_enc": (models.speechbrain, lambda decoder: doubled(decoder.attn.mlp_enc)),
    "speechbrain one dropout": (
        CASES["speechbrain location 3 LSTMs"],
        lambda decoder: setattr(decoder.rnn.dropout_layers[1], "p", 0.7),
    ),
    "speechbrain step": (
        models.speechbrain,
        lambda decoder: setattr(
            decoder, "forward_step", lambda row, *rest, step=decoder.forward_step: step(2 * row, *rest)
        ),
    ),
    "espnet dropout": (models.espnet, lambda decoder: doubled(decoder.dropout_dec[0])),
    "espnet mlp_dec": (models.espnet, lambda decoder: doubled(decoder.att_list[0].mlp_dec)),
}


@pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)
def test_later_changes_are_followed(make, change):
    original, train, search = make(SIZES)
    fused = fused_copy(original)
    for model in (original, fused):
        change(decoder_of(model))
    with FixedDropout():
        assert_close(observed(fused, train), observed(original, train))
    assert_close(search(fused.eval()), search(original.eval()))
    assert len(unfuse(fused)) == 2


LEFT = {
    "tanh of its query": lambda: models.espnet(SIZES, "dot"),
    "is not fused": lambda: models.espnet(SIZES, "location2d"),
    "is not a plain GRUCell": lambda: models.speechbrain(SIZES, rnn_type="rnn"),
}


@pytest.mark.parametrize(("reason", "make"), LEFT.items(), ids=LEFT)
def test_what_the_loop_does_not_compute_is_left(reason, make):
    assert reason in fuse(decoder_of(make().model)).left[""]


def test_an_edit_to_the_search_alone_is_seen():
    decoder = models.espnet(SIZES).model

    class Edited(type(decoder)):
        def score(self, yseq, state, x):
            log_probabilities, state = super().score(yseq, state, x)
            return 2 * log_probabilities, state

    decoder.__class__ = Edited
    assert "differs from the replacement's" in fuse(decoder).left[""]


def test_another_projects_class_of_the_same_name_is_not_reported():
    assert not fuse(models.yoyodyne(SIZES).model).left


def test_speechbrains_decoder_compiles_as_one_graph():
    original, train, _ = models.speechbrain(SIZES)
    fused = fused_copy(original.eval())
    assert_close(trained(fused, torch.compile(train, fullgraph=True, backend="eager")), trained(original, train))


def test_espnets_decoder_compiles():
    original, train, _ = models.espnet(SIZES)
    fused = fused_copy(original.eval())
    assert_close(trained(fused, torch.compile(train, backend="eager")), trained(original, train))
