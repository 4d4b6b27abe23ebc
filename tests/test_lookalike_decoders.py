"""`fuse` on look-alikes of the decoders that no installable package ships."""

import copy
import functools
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks import ocr_model, tacotron_model, translation_models
from benchmarks.released_models import Sizes
from benchmarks.tacotron_model import create_nvidia_tacotron
from benchmarks.translation_models import create_fairseq_decoder, create_seq2seq, create_tutorial_decoder
from benchmarks.workloads import Workload
from luong_fused import fuse, use_backend
from luong_fused.compat.machinery.probing import FixedDropout

from .cases import DEVICE
from .test_decoder import graph_size
from .test_released_layers import assert_no_spare_branches, trained

SIZES = Sizes(Workload("tiny", 2, 4, 6, 8, 6, 5, filters=(3, 2, 3)), DEVICE, torch.float32, 9)
FACTORIES = {
    "nvidia tacotron": create_nvidia_tacotron,
    "fairseq": functools.partial(create_fairseq_decoder, output_width=5),
    "tutorial": create_tutorial_decoder,
    "seq2seq 3": create_seq2seq,
    "seq2seq 4": functools.partial(create_seq2seq, is_masked=True),
    "ocr embedding": functools.partial(ocr_model.ocr, model_class=ocr_model.EmbeddingAttention),
    "ocr training mode": functools.partial(ocr_model.ocr, model_class=ocr_model.TrainingModeAttention),
    "ocr gru": functools.partial(ocr_model.ocr, model_class=ocr_model.AttentionHead),
    "table": ocr_model.create_table_head,
    "table without features": functools.partial(ocr_model.create_table_head, loc_type=1),
}
every_decoder = pytest.mark.parametrize("name", FACTORIES)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@functools.cache
def create_cached_case(name):
    torch.manual_seed(0)
    original, train, infer = FACTORIES[name](SIZES)
    for parameter in original.parameters():
        parameter.data.mul_(2 if parameter.dim() > 1 else 0.5)  # or the argmax would never change
    report = fuse(fused := copy.deepcopy(original))
    assert len(report.swapped) == 2 and not report.left and not report.unfused_loops, str(report)
    return original, fused, train, infer


def create_case(name):
    """Return the original, the fused model, and the functions that train them and that decode."""
    original, fused, train, infer = create_cached_case(name)
    return copy.deepcopy(original), pickle.loads(pickle.dumps(fused)), train, infer


def observe_model(model, run, has_gradients=True):
    """Return the results, the gradients and the next number of Python's generator."""
    random.seed(1)
    torch.manual_seed(1)
    with FixedDropout():
        return trained(model, run) if has_gradients else run(model), random.random()


def assert_same_behaviour(original, fused, train, infer):
    assert_close(observe_model(fused, train), observe_model(original, train))
    assert_close(observe_model(fused, infer, False), observe_model(original, infer, False))


@every_decoder
def test_results_and_gradients_equal_the_original(name, fallback_log):
    original, fused, train, infer = create_case(name)
    if name != "fairseq":
        assert_no_spare_branches(fused)
    for training in (True, False):
        with use_backend("torch"):
            assert_same_behaviour(original.train(training), fused.train(training), train, infer)
    assert fallback_log() == []


@pytest.mark.parametrize("name", ["nvidia tacotron", "fairseq", "tutorial", "seq2seq 4", "ocr embedding", "ocr gru"])
def test_the_kernels_give_the_results_of_the_original(name, triton_backend, monkeypatch, fallback_log):
    monkeypatch.setattr(translation_models, "MAX_LENGTH", 3)
    assert_same_behaviour(*create_case(name))
    assert fallback_log() == []


@pytest.mark.parametrize(
    "name", ["nvidia tacotron", "fairseq", "tutorial", "seq2seq 4", "ocr embedding", "table without features"]
)
def test_the_graph_has_no_node_per_step(name, monkeypatch):
    fused, graph_sizes = create_case(name)[1], set()
    options = {"teacher_forcing_ratio": 1.0} if name == "seq2seq 4" else {}
    for step_count in (3, 9):
        monkeypatch.setattr(translation_models, "MAX_LENGTH", step_count)
        fused.max_elem_length = step_count - 1
        train = FACTORIES[name](SIZES._replace(workload=SIZES.workload._replace(steps=step_count)), **options).train
        with use_backend("torch"):
            graph_sizes.add(graph_size(tree_leaves(train(fused))[0]))
    assert len(graph_sizes) == 1


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("tutorial", "out"),
        ("tutorial", "gru"),
        ("seq2seq 3", "decoder"),
        ("seq2seq 3", "decoder.embedding"),
        ("fairseq", "layers.1"),
        ("fairseq", "dropout_out_module"),
        ("ocr embedding", "char_embeddings"),
    ],
)
def test_a_hooked_submodule_is_called_at_every_step(name, path):
    original, fused, train, _ = create_case(name)
    calls = []
    for model in (original, fused):
        model.get_submodule(path).register_forward_pre_hook(lambda module, _: calls.append(module))
    assert_close(observe_model(fused, train), observe_model(original, train))
    assert calls.count(fused.get_submodule(path)) == calls.count(original.get_submodule(path)) > 1


@pytest.mark.parametrize(
    ("name", "path", "option", "value", "reason"),
    [
        ("fairseq", "", "residuals", True, "it has residuals"),
        ("tutorial", "embedding", "scale_grad_by_freq", True, "scale_grad_by_freq"),
        ("seq2seq 3", "decoder.embedding", "scale_grad_by_freq", True, "scale_grad_by_freq"),
    ],
)
def test_an_unsupported_option_runs_the_original_code(name, path, option, value, reason, fallback_log):
    original, fused, *runs = create_case(name)
    for model in (original, fused):
        setattr(model.get_submodule(path), option, value)
    assert_same_behaviour(original, fused, *runs)
    assert reason in fallback_log()[0]


def test_the_tutorial_decoder_reads_its_global_variables_at_each_call(monkeypatch, fallback_log):
    original, fused, train, infer = create_case("tutorial")
    monkeypatch.setattr(translation_models, "MAX_LENGTH", 4)
    monkeypatch.setattr(translation_models, "SOS_token", 7)
    assert_same_behaviour(original, fused, train, infer)
    assert infer(fused)[0].shape[1] == 4 and not fallback_log()
    monkeypatch.setattr(translation_models, "MAX_LENGTH", 11)  # longer than the target
    with pytest.raises(IndexError):
        train(fused)


def test_sampled_steps_do_not_read_the_target():
    original, fused, _, _ = create_case("seq2seq 3")
    source, target = (tokens.T for tokens in SIZES.tokens())
    target[1:] = -100
    assert_close(fused.eval()(source, target, 0.0), original.eval()(source, target, 0.0))


@pytest.mark.parametrize("threshold", [0.0, 1.0])
def test_synthesis_stops_prints_and_keeps_its_state_as_the_original(threshold, capsys):
    """The prenet draws the original's numbers. 70 steps are two segments of `unroll`."""
    models, memory, outcomes, messages = create_case("nvidia tacotron")[:2], SIZES.memory()[:1], [], []
    for model in models:
        model.eval().gate_threshold, model.max_decoder_steps = threshold, 70
        torch.manual_seed(1)
        with use_backend("torch"), torch.no_grad():
            results = model.inference(memory)
        outcomes.append((results, model.attention_weights_cum, model.decoder_cell, model.attention_context))
        messages.append(capsys.readouterr().out)
    assert_close(*outcomes)
    assert messages[0] == messages[1] and bool(messages[0]) == (threshold == 1.0)


def test_a_class_that_creates_cuda_tensors_is_probed_on_the_cpu():
    class Attention(ocr_model.Attention):
        def step(self, state, memory, characters):
            one_hot = torch.cuda.FloatTensor(len(memory), self.num_classes).zero_().scatter_(1, characters[:, None], 1)
            return self.attention_cell(state, memory, one_hot)[0]

    assert "" in fuse(Attention(6, 8, 5)).swapped
    assert torch.cuda.FloatTensor is not torch.FloatTensor


@pytest.mark.parametrize("name", ["fairseq", "tutorial", "seq2seq 4", "ocr gru"])
def test_autocast(name, fallback_log):
    original, fused, train, infer = create_case(name)
    if name == "seq2seq 4":  # in bfloat16 a near tie of sampled logits can go either way
        train = FACTORIES[name](SIZES, teacher_forcing_ratio=1.0).train
    with torch.autocast(DEVICE, torch.bfloat16), use_backend("torch"), FixedDropout():
        actual, expected = (tree_leaves(train(model))[0] for model in (fused, original))
        assert tree_leaves(infer(fused))[0].dtype is tree_leaves(infer(original))[0].dtype
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)
    actual.sum().backward()
    assert all(parameter.grad is not None for parameter in fused.parameters())
    assert fallback_log() == []


@pytest.mark.parametrize("name", ["tutorial", "ocr gru", "table"])
def test_small_greedy_inference_on_a_cpu_runs_the_original_code(name, small_cpu_paths, fallback_log):
    original, fused, train, infer = create_case(name)
    assert_close(observe_model(fused, train), observe_model(original, train))
    assert fallback_log() == []
    torch.testing.assert_close(infer(fused.eval()), infer(original.eval()), rtol=0, atol=0)
    assert "too small to gain on a CPU" in fallback_log()[0]


def test_a_greedy_decoder_compiles_with_graph_breaks():
    original, fused, _, infer = create_case("ocr gru")
    torch.compiler.reset()
    fused.compile(backend="eager")
    assert_close(infer(fused.eval()), infer(original.eval()))


def test_a_replaced_rnn_with_another_layout_runs_the_original_code():
    fused = create_case("tutorial")[1]
    fused.gru = nn.GRU(16, 8)
    assert "batch_first=True" in fused._get_fallback_reason()


def test_an_embedding_that_the_encoder_shares_is_probed():
    model = create_seq2seq(SIZES._replace(workload=SIZES.workload._replace(memory_width=4))).model
    model.decoder.embedding = model.encoder.embedding
    assert "" in fuse(model).swapped


def test_an_edited_variant_is_reported_against_that_variant():
    """SpeechBrain's layer has the same name and parts, and one branch fewer."""

    class Attention(tacotron_model.Attention):
        def forward(self, query, memory, keys, history, padding):
            return super().forward(2 * query, memory, keys, history, padding)

    with pytest.warns(match="differs from the replacement's"):
        fuse(Attention(SIZES.workload))
