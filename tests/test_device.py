"""What only a GPU can show: streams, graph capture, races, large tensors and TF32. Elsewhere, what can runs small."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import grad

import luong_fused
from luong_fused import LocationAttention, LuongAttention, use_backend

from . import peers
from .cases import DEVICE, make_decoder, needs_cuda, normal, tensor

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("triton_backend")]
GPU, WIDTH = DEVICE == "cuda", 64  # one width, so that the tests share their kernels
KINDS = ["general", "concat", "location", "sequence", "decoder"]
every_kind = pytest.mark.parametrize("kind", KINDS)


class Model(torch.nn.Module):
    """Dependent steps through one of the library's interfaces."""

    def __init__(self, kind, batch=4, source_length=20, step_count=4):
        super().__init__()
        self.kind, self.sizes = kind, (batch, source_length, step_count) if GPU else (1, min(source_length, 140), 2)
        if kind == "decoder":
            self.layer = make_decoder("concat", "LG", dtype=torch.float32, width=WIDTH)
        elif kind == "location":
            self.layer = LocationAttention(WIDTH, channels=4, kernel_size=5, device=DEVICE)
        else:
            self.layer = LuongAttention("concat" if kind == "sequence" else kind, WIDTH, device=DEVICE)

    def batch(self):
        batch, source_length, step_count = self.sizes
        shape = batch, 17 if self.kind == "sequence" else step_count, 3 if self.kind == "decoder" else WIDTH
        queries, memory = (
            (0.4 * normal(*shape)).requires_grad_(),
            (0.4 * normal(batch, source_length, WIDTH)).requires_grad_(),
        )
        return queries, memory, torch.randint(1, source_length + 1, (batch,)).to(DEVICE)

    def forward(self, queries, memory, lengths, around_step=contextlib.nullcontext):
        if self.kind in ("decoder", "sequence"):
            return self.layer(queries, memory, lengths=lengths)[0]
        step, contexts = self.layer.bind(memory, lengths=lengths), [0]
        for query in queries.unbind(1):
            with around_step():
                contexts.append(step(query + contexts[-1])[0])
        return torch.stack(contexts[1:], 1)

    def gradients(self, result, queries, memory):
        return [result.detach(), *grad(result.square().sum(), [queries, memory, *self.parameters()])]

    def trained(self, queries, memory, lengths, **options):
        return self.gradients(self(queries, memory, lengths, **options), queries, memory)

    def expected(self, queries, memory, lengths):
        with use_backend("reference"):
            return (
                copy.deepcopy(self)
                .double()
                .trained(*(x.detach().double().requires_grad_() for x in (queries, memory)), lengths)
            )


def error(actual, expected):
    return max(((a - b).norm() / b.norm()).nan_to_num(torch.inf).item() for a, b in zip(actual, expected, strict=True))


def delay_stream():
    """Delay the current stream, so that a missing wait shows."""
    torch.cuda._sleep(30_000_000)


@contextlib.contextmanager
def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        delay_stream()
        yield
    torch.cuda.current_stream().wait_stream(stream)


@every_kind
@pytest.mark.parametrize("source_length", [50, 700] if GPU else [9])
def test_200_repeats_give_the_same_bits(kind, source_length):
    model = Model(kind, 32, source_length, 3)
    batch = model.batch()
    first = model.trained(*batch)
    assert error(first, model.expected(*batch)) < 1e-4
    assert all(all(map(torch.equal, first, model.trained(*batch))) for _ in range(200 if GPU else 1))


@every_kind
def test_anomaly_mode_finds_nothing_unwritten(kind):
    """The fixture fills new tensors with NaN. No size here is a multiple of the record's alignment."""
    model = Model(kind)
    if kind in ("general", "concat"):
        model.layer = LuongAttention(kind, WIDTH, WIDTH, 20 if kind == "concat" else None, device=DEVICE)
    with pytest.warns(UserWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        assert all(actual.isfinite().all() for actual in model.trained(*model.batch()))


@needs_cuda
@every_kind
def test_side_streams(kind):
    model = Model(kind, step_count=30)  # more steps than a page of slots
    queries, memory, lengths = batch = model.batch()
    expected = model.expected(*batch)
    with side_stream():
        result = model(queries * 1, memory * 1, lengths)
    assert error(model.gradients(result, queries, memory), expected) < 1e-4
    assert error(model.trained(*batch, around_step=side_stream), expected) < 1e-4


@needs_cuda
def test_threads_on_their_own_streams():
    cases = [(model, batch, model.expected(*batch)) for model in map(Model, KINDS) for batch in [model.batch()]]
    torch.cuda.synchronize()

    def work(model, batch, expected):
        with side_stream():
            return max(error(model.trained(*batch), expected) for _ in range(10))

    with ThreadPoolExecutor(len(cases)) as pool:
        assert max(pool.map(work, *zip(*cases, strict=True))) < 1e-4


def create_full_grid_case():
    """Return a decoder whose loop wants a program on every SM, its batch, and its results when it runs alone."""
    model = Model("decoder", 256, 50, 100)
    batch = model.batch()
    alone = model.trained(*batch)
    assert error(alone, model.expected(*batch)) < 1e-4
    torch.cuda.synchronize()
    return model, batch, alone


@needs_cuda
@pytest.mark.decoder
def test_two_streams_each_run_a_loop_at_once():
    cases, streams, results = [create_full_grid_case() for _ in range(2)], [torch.cuda.Stream() for _ in range(2)], []
    for stream in streams:  # so that the launches of both are queued before either starts
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
    for _ in range(5):
        for (model, batch, alone), stream in zip(cases, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append((model.trained(*batch), alone))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, actual, alone)) for actual, alone in results)


@needs_cuda
@pytest.mark.decoder
@pytest.mark.parametrize("occupied", ["one SM", "every SM"])
def test_a_loop_runs_beside_a_long_kernel(occupied):
    (model, batch, alone), matrix = create_full_grid_case(), normal(8192, 8192)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            delay_stream() if occupied == "one SM" else matrix @ matrix
    results = [model.trained(*batch) for _ in range(5)]
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, actual, alone)) for actual in results)


@needs_cuda
@pytest.mark.parametrize("pinned", [False, True])
def test_host_lengths_and_indices_may_be_reused_at_once(pinned):
    model = Model("general")
    queries, memory, lengths = model.batch()
    expected = model.layer(queries[:, 0], memory, lengths=lengths)[0].flip(0)
    host = [x.pin_memory() if pinned else x for x in (lengths.cpu(), torch.tensor([3, 2, 1, 0]))]
    delay_stream()
    step = model.layer.bind(memory, lengths=host[0]).select(host[1])
    for buffer in host:
        buffer.fill_(1)
    torch.testing.assert_close(step(queries[:, 0].flip(0))[0], expected, rtol=1e-4, atol=1e-5)


@needs_cuda
@every_kind
def test_no_call_synchronises(kind):
    model = Model(kind, source_length=140)
    queries, memory, lengths = model.batch()
    expected, listed = model.trained(queries, memory, lengths), lengths.tolist()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = model.trained(queries, memory, listed)
        model.layer.bind(memory, lengths=listed).select([0, 1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, expected))


@needs_cuda
@every_kind
def test_a_cuda_graph_follows_its_inputs_and_parameters(kind):
    model, graph = Model(kind, source_length=140), torch.cuda.CUDAGraph()
    batch = model.batch()
    with side_stream():
        model.trained(*batch)
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="lengths must be on the GPU"):
            model(*batch[:2], [1] * 4)
        with pytest.raises(ValueError, match="indices must be on the GPU"):
            luong_fused.bind(batch[1].detach()).select([0])
        actual = model.trained(*batch)
    with torch.no_grad():
        for old, new in zip(batch, model.batch(), strict=True):
            old.copy_(new)
        for parameter in model.parameters():
            parameter.mul_(1.5)
    graph.replay()
    assert error(actual, model.expected(*batch)) < 1e-4


@needs_cuda
def test_a_fused_model_is_captured_whole_inside_a_scope():
    original, graph = peers.Decoder(peers.Attn("concat", WIDTH)).to(DEVICE), torch.cuda.CUDAGraph()
    fused, query, memory = copy.deepcopy(original), normal(4, WIDTH), normal(20, 4, WIDTH)
    assert luong_fused.fuse(fused).swapped
    with torch.no_grad(), luong_fused.reuse_memory():
        with side_stream():
            fused(query, memory)
        with torch.cuda.graph(graph):
            actual = fused(query, memory)
        memory.mul_(0.5)
        graph.replay()
        torch.testing.assert_close(actual, original(query, memory), rtol=1e-3, atol=1e-3)


@needs_cuda
@pytest.mark.parametrize("kind", ["concat", "decoder"])
@pytest.mark.parametrize("how", ["make_graphed_callables", "reduce-overhead"])
def test_pytorchs_own_graph_tools(kind, how):
    model = Model(kind, step_count=2)
    twin = copy.deepcopy(model)
    graphed = (
        torch.cuda.make_graphed_callables(model, model.batch())
        if how != "reduce-overhead"
        else torch.compile(model, fullgraph=True, mode=how)
    )
    for _ in range(4):  # warming up, recording and two replays
        batch = model.batch()
        torch.compiler.cudagraph_mark_step_begin()
        assert error(model.gradients(graphed(*batch), *batch[:2]), twin.expected(*batch)) < 1e-4


@needs_cuda
@every_kind
def test_a_batch_larger_than_65535(kind):
    model = Model(kind, 70_000, 3, 2)
    batch = model.batch()
    assert error(model.trained(*batch), model.expected(*batch)) < 1e-3


@needs_cuda
def test_more_than_2_31_elements():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GB of GPU memory")
    model, shape = Model("dot", 3, 4096, 2), (8400, 4096, WIDTH)
    stored, queries = torch.empty(shape, device=DEVICE).normal_(0, 0.4), normal(shape[0], 2, WIDTH).requires_grad_()
    lengths, rows = torch.full(shape[:1], 4093, device=DEVICE), tensor([0, 8398, 8399])
    for memory in (stored, stored.view(shape[1], shape[0], WIDTH).transpose(0, 1)):
        actual = [part[rows] for part in model.trained(queries, memory.detach().requires_grad_(), lengths)]
        assert error(actual, model.expected(queries[rows], memory[rows], lengths[rows])) < 1e-4
    del stored, memory
    torch.cuda.empty_cache()


@pytest.mark.parametrize("kind", ["concat", "location", "decoder"])
def test_float16_autocast_with_a_gradient_scaler(kind):
    model = Model(kind)
    queries, memory, _ = batch = model.batch()
    leaves, expected = [queries, memory, *model.parameters()], model.expected(*batch)[1:]
    optimiser, scaler = torch.optim.SGD(leaves, 0.0), torch.amp.GradScaler(DEVICE, 2.0**24, backoff_factor=2**-6)
    scales = [float("inf"), scaler.get_scale()]
    while 0 < scales[-1] < scales[-2]:
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            result = model(*batch)
        scaler.scale(result.float().square().sum()).backward()
        scaler.step(optimiser)
        scaler.update()
        scales.append(scaler.get_scale())
    assert len(scales) > 3, "the first scale should overflow"
    assert error([leaf.grad for leaf in leaves], expected) < 2e-2


@needs_cuda
@pytest.mark.parametrize("switch", ["fp32_precision", "allow_tf32", "set_float32_matmul_precision"])
def test_tf32_is_used_only_while_pytorch_is_told_to(switch):
    """The dot score has no projection, so any TF32 is the kernels' own."""
    model, matmul = Model("sequence"), torch.backends.cuda.matmul
    model.layer = LuongAttention("dot", WIDTH)
    batch, errors = model.batch(), []
    expected = model.expected(*batch)

    def allow(tf32):
        if switch == "set_float32_matmul_precision":
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        else:
            setattr(matmul, switch, tf32 if switch == "allow_tf32" else "tf32" if tf32 else "ieee")

    try:
        for tf32 in (False, True, False):
            allow(tf32)
            errors.append(error(model.trained(*batch), expected))
    finally:
        allow(False)
    assert errors[0] == errors[2] < 1e-5 < errors[1] < 1e-2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_kind
def test_the_tensors_device_is_used(kind):
    model = Model(kind).to("cuda:1")
    queries, memory, lengths = (x.detach().to("cuda:1") for x in model.batch())
    batch = queries.requires_grad_(), memory.requires_grad_(), lengths
    for _ in range(2):  # the second launch is a cached one
        assert error(model.trained(*batch), model.expected(*batch)) < 1e-4
