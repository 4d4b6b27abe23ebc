"""The rest of PyTorch gives right answers through the library."""

import copy
import io
import pickle

import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import luong_fused
from luong_fused import LuongAttention, Window, accuracy

from .cases import (
    DEVICE,
    assert_same,
    every_score,
    make_gradients,
    make_inputs,
    normal,
    oracle,
    ours,
    run,
    tensor,
)


def wide_inputs(score, n_keys=5, n_queries=2):
    return make_inputs(score, 2, n_queries, n_keys, 3, torch.float64)


class Masked(torch.nn.Module):
    def __init__(self, score, dtype=torch.float64):
        super().__init__()
        self.attention = LuongAttention(score, 3, device=DEVICE, dtype=dtype)

    def forward(self, query, memory, lengths):
        return self.attention(query, memory, lengths=lengths)

    def expected(self, query, memory, lengths):
        return oracle(self.attention.score)(query, memory, *self.parameters(), lengths=lengths)

    def example(self, n_queries, n_keys, dtype=torch.float64):
        memory = normal(2, n_keys, 3, dtype=dtype)
        memory[1, 2:] = torch.nan
        return normal(2, n_queries, 3, dtype=dtype), memory, tensor([n_keys, 2])


@every_score
def test_compile_with_dynamic_lengths(backend, score):
    torch.compiler.reset()
    compiled = torch.compile(ours(score), fullgraph=True, dynamic=True, backend="aot_eager")
    for attempt, (n_keys, n_queries) in enumerate([(11, 6), (9, 4), (6, 8)]):
        inputs, options = wide_inputs(score, n_keys, n_queries), {"lengths": tensor([n_keys, 2]), "scale": 0.5}
        gradients = make_gradients(score, inputs)
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            found = accuracy.evaluate(compiled, inputs, options, gradients)
        assert_same(found, accuracy.evaluate(oracle(score), inputs, options, gradients))


def test_compile_with_inductor_and_every_option():
    torch.compiler.reset()
    inputs = wide_inputs("concat") | {"center": tensor([1.5, 0.2], torch.float64)}
    options = {"lengths": [5, 2], "mask": normal(1, 2, 5) > -1, "window": Window(None, 2, 1.0), "need_weights": False}
    gradients = [make_gradients("concat", inputs)[0], None]
    found = accuracy.evaluate(torch.compile(ours("concat"), fullgraph=True), inputs, options, gradients)
    assert_same(found, accuracy.evaluate(oracle("concat"), inputs, options, gradients))


def test_compiled_code_follows_use_backend_and_checks_lengths():
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(ours("dot"), fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for name in ("reference", "torch"):
        with luong_fused.use_backend(name):
            compiled(torch.ones(1, 2), torch.ones(1, 3, 2), lengths=torch.tensor([2]))
    assert ["luong_fused.attend" in code for code in graphs] == [False, True]
    with pytest.raises(ValueError, match="lengths must lie in"), luong_fused.use_backend("torch"):
        compiled(torch.ones(1, 2), torch.ones(1, 3, 2), lengths=torch.tensor([4]))


@pytest.mark.parametrize("score", ["dot", "general", "concat"])
def test_export(backend, score):
    model = Masked(score)
    shapes = {1: torch.export.Dim("queries")}, {1: torch.export.Dim("source")}, None
    program = torch.export.export(model, model.example(4, 5), dynamic_shapes=shapes)
    assert "luong_fused.attend" in program.graph_module.code
    example = model.example(7, 6)
    assert_same(program.module()(*example), model.expected(*example))


@pytest.mark.parametrize("score", ["general", "concat"])
def test_onnx(score):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    model = Masked(score, torch.float32).eval()
    shapes = None, {1: torch.export.Dim("source")}, None
    exported = torch.onnx.export(model, model.example(4, 5, torch.float32), dynamic_shapes=shapes, verbose=False)
    evaluator, example = ReferenceEvaluator(exported.model_proto), model.example(4, 7, torch.float32)
    found = evaluator.run(None, {name: x.cpu().numpy() for name, x in zip(evaluator.input_names, example, strict=True)})
    torch.testing.assert_close([tensor(y) for y in found], list(model.expected(*example)))


@pytest.mark.filterwarnings("ignore")
def test_the_tracing_onnx_exporter():
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    model, stream = Masked("general", torch.float32), io.BytesIO()
    torch.onnx.export(model, model.example(4, 5, torch.float32), stream, dynamo=False)
    evaluator, example = (
        ReferenceEvaluator(onnx.load_from_string(stream.getvalue())),
        model.example(4, 5, torch.float32),
    )
    found = evaluator.run(None, {name: x.cpu().numpy() for name, x in zip(evaluator.input_names, example, strict=True)})
    torch.testing.assert_close([tensor(y) for y in found], list(model.expected(*example)))


@pytest.mark.parametrize("bound", [False, True])
def test_flops_are_those_of_plain_pytorch(backend, bound):
    query, memory, values = (x.requires_grad_() for x in make_inputs("dot", value_width=4).values())

    def flops(attention):
        with FlopCounterMode(display=False) as counter:
            attention()[0].sum().backward()
        return counter.get_total_flops()

    found = flops(
        lambda: luong_fused.bind(memory, values=values)(query) if bound else ours("dot")(query, memory, values=values)
    )
    assert found == flops(lambda: [(query @ memory.mT).softmax(2) @ values]) == 3 * 2 * (2 * 3 * 5) * (6 + 4)


def test_counting_flops_does_not_make_a_step_call_its_layer():
    layer, query, memory = LuongAttention("general", 3, device=DEVICE), normal(2, 3), normal(2, 5, 3)
    with FlopCounterMode(display=False) as counter:
        step = layer.bind(memory)
        for _ in range(4):
            step(query)
    assert counter.get_total_flops() == 2 * (2 * 5) * (3 * 3 + 4 * (3 + 3))  # one projection and four steps


@every_score
def test_function_transforms(backend, score):
    query, *others = wide_inputs(score).values()
    tangent = torch.randn_like(query)

    def transformed(attention):
        def context(query):
            return attention(query, *others, lengths=tensor([5, 2]))[0]

        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(context(forward_ad.make_dual(query, tangent))).tangent
        return (
            dual,
            torch.func.jvp(context, (query,), (tangent,)),
            torch.func.vmap(torch.func.grad(lambda query: context(query).square().sum()))(
                torch.stack([query, tangent])
            ),
            torch.func.jacrev(context)(query),
            torch.autograd.functional.jacobian(context, query, vectorize=True),
        )

    assert_same(transformed(ours(score)), transformed(oracle(score)))


def test_function_transforms_through_a_binding(backend):
    query, keys, v = wide_inputs("additive").values()
    found = torch.func.grad(lambda keys: luong_fused.bind(keys, v)(query)[0].square().sum())(keys)
    assert_same(found, torch.func.grad(lambda keys: oracle("additive")(query, keys, v)[0].square().sum())(keys))


@every_score
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, score, reentrant):
    leaves = [value.requires_grad_() for value in wide_inputs(score).values()]
    torch.manual_seed(1)
    checkpoint(lambda *x: ours(score)(*x, dropout_p=0.3)[0], *leaves, use_reentrant=reentrant).square().sum().backward()
    torch.manual_seed(1)
    assert_same([x.grad for x in leaves], list(grad(oracle(score)(*leaves, dropout_p=0.3)[0].square().sum(), leaves)))


class WideSoftmax(torch.overrides.TorchFunctionMode):
    """What autocast does to a softmax on CUDA, on any device."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.softmax:
            arguments = arguments[0].float(), *arguments[1:]
        return function(*arguments, **(keywords or {}))


@every_score
def test_the_weights_have_autocasts_dtype_on_every_route(score):
    inputs = make_inputs(score)
    with torch.autocast(DEVICE, torch.bfloat16), WideSoftmax():
        found = [*ours(score)(**inputs), *oracle(score)(**inputs)]
        found += torch.func.vjp(lambda *tensors: ours(score)(*tensors), *inputs.values())[0]
        with luong_fused.use_backend("reference"):
            found += ours(score)(**inputs)
    assert [result.dtype for result in found] == [torch.bfloat16] * 8


@every_score
def test_autocast_equals_casting_by_hand(backend, score):
    inputs = make_inputs(score)
    inputs["query"] = inputs["query"].bfloat16()  # as an RNN cell under autocast would give it
    half = {name: value.bfloat16() for name, value in inputs.items()}
    gradients = make_gradients(score, half)
    with torch.autocast(DEVICE, torch.bfloat16):
        found = run(score, inputs, gradients, lengths=[5, 2])
    assert found["context"].dtype == torch.bfloat16
    assert all(found[f"d_{name}"].dtype == value.dtype for name, value in inputs.items())
    torch.testing.assert_close(
        {name: y.bfloat16() for name, y in found.items()}, run(score, half, gradients, lengths=[5, 2])
    )


def test_backward_keeps_the_backend_of_its_forward(monkeypatch):
    from luong_fused.backends.torch.plan import OperationPlan

    query, memory = (value.requires_grad_() for value in wide_inputs("dot").values())
    with luong_fused.use_backend("triton"):
        context = ours("dot")(query, memory)[0]
    monkeypatch.delattr(OperationPlan, "compute_query_gradients")
    with luong_fused.use_backend("torch"):
        assert_same(grad(context.sum(), query), grad(oracle("dot")(query, memory)[0].sum(), query))


def test_copies_and_pickles():
    model = Masked("concat")
    example, stream = model.example(2, 5), io.BytesIO()
    torch.save(model.state_dict(), stream)
    loaded = Masked("concat")
    loaded.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert_same(twin(*example), model.expected(*example))


@every_score
def test_no_value_is_read_on_other_devices(score):
    """A meta tensor has no values, so any step that would wait for a GPU's fails on it."""
    inputs = {name: value.to("meta") for name, value in make_inputs(score, 2, 3, 40).items()}
    gradients = [value.to("meta") for value in make_gradients(score, make_inputs(score, 2, 3, 40))]
    for window in (None, Window(torch.empty(2, device="meta"), 1, 1.0)):
        assert run(score, inputs, gradients, lengths=[5, 2], window=window)["d_query"].shape == inputs["query"].shape


def test_the_op_keeps_the_schema_that_exported_programs_hold():
    assert str(torch.ops.luong_fused.attend.default._schema) == (
        "luong_fused::attend(Tensor query, Tensor keys, Tensor? values, Tensor? v, Tensor? center, Tensor? lengths, "
        "Tensor? present, Tensor? mask, Tensor? dropout, SymInt radius, float sigma, float scale, bool need_weights, "
        "str backend, Tensor? history=None, Tensor? filters=None, Tensor? location_weight=None, "
        "bool masks_history=True) -> (Tensor, Tensor, Tensor)"
    )
