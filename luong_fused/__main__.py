"""`python -m luong_fused`: check and time the three scores, forward and backward, on the best device present."""

import argparse
import copy
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from . import AttentionDecoder, LuongAttention, accuracy, beam_search, use_backend
from .accuracy import baseline
from .accuracy.rule import add_gradients, compute_verdicts
from .attention import functional
from .backends import backend_name
from .modules import SCORES

BATCH, STEPS, SOURCE, WIDTH = 64, 50, 50, 512
BEAM, VOCABULARY = 5, 1000


def _select_worst_verdict(verdicts: Iterable[accuracy.Verdict]) -> accuracy.Verdict:
    """Return the verdict with the largest ratio of error to limit."""
    return max(verdicts, key=lambda verdict: (not verdict.passed, verdict.error / verdict.limit))


def _judge_decoder(
    decoder: AttentionDecoder, inputs: Tensor, memory: Tensor, lengths: Tensor
) -> dict[str, accuracy.Verdict]:
    """Apply the accuracy rule to `decoder`, with the eager baseline in float64 as the reference."""
    grad_outputs = [torch.randn_like(inputs), inputs.new_empty(*inputs.shape[:2], memory.shape[1]).normal_()]

    def evaluate(dtype: torch.dtype, is_fused: bool) -> dict[str, Tensor]:
        module = copy.deepcopy(decoder).to(dtype)
        leaves = {"inputs": inputs, "memory": memory}
        leaves = {name: tensor.detach().to(dtype).requires_grad_() for name, tensor in leaves.items()}
        outputs, weights, *_ = (module if is_fused else baseline.EagerDecoder(module))(**leaves, lengths=lengths)
        results = {"outputs": outputs, "weights": weights}
        return add_gradients(results, leaves | dict(module.named_parameters()), grad_outputs)

    actual, eager = (evaluate(inputs.dtype, is_fused) for is_fused in (True, False))
    return compute_verdicts(actual, evaluate(torch.float64, False), [eager], inputs.dtype, {}, 0.0)


def _check_accuracy(
    layer: LuongAttention, query: Tensor, memory: Tensor, lengths: Tensor, mode: str
) -> accuracy.Verdict:
    if mode == "decoder":
        return _select_worst_verdict(
            _judge_decoder(baseline.create_decoder(layer).to(memory.device), query, memory, lengths).values()
        )

    def run_loop(query: Tensor, memory: Tensor, lengths: Tensor, **parameters: Tensor) -> list[Tensor]:
        functional_layer = LuongAttention(layer.score, layer.query_size, device="meta")
        for name, parameter in parameters.items():
            delattr(functional_layer, name)  # setattr would otherwise accept only an nn.Parameter
            setattr(functional_layer, name, parameter)
        step = functional_layer.bind(memory, lengths=lengths)
        return [torch.stack(results, 1) for results in zip(*map(step, query.unbind(1)), strict=True)]

    function = run_loop if mode == "loop" else getattr(functional, f"{layer.score}_attention")
    inputs = {name: x.detach() for name, x in (("query", query), ("memory", memory), *layer.named_parameters())}
    grad_outputs = [torch.randn_like(query), query.new_empty(*query.shape[:2], memory.shape[1]).normal_()]
    return _select_worst_verdict(
        accuracy.judge(function, layer.score, inputs, {"lengths": lengths}, grad_outputs).values()
    )


def _measure_milliseconds(run: Callable[[], object], on_gpu: bool) -> float:
    times = []
    for _ in range(21 if on_gpu else 4):
        start = time.perf_counter()
        run()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def _time_eager_and_fused(
    layer: LuongAttention, query: Tensor, memory: Tensor, lengths: Tensor, mode: str
) -> list[float]:
    model = baseline.create_decoder(layer).to(memory.device) if mode == "decoder" else layer
    parameters: list[Tensor] = list(model.parameters())
    padding_mask = baseline.create_padding_mask(memory, lengths)
    if mode == "loop":
        query = query.transpose(0, 1)[:, :, None].contiguous()
    leaves = [query.requires_grad_(), memory.requires_grad_(), *parameters]

    def run_eager() -> Tensor:
        if not isinstance(model, LuongAttention):
            return baseline.EagerDecoder(model)(query, memory, lengths)[0]
        if mode == "loop":
            projected = baseline.project_memory(layer.score, memory, padding_mask, parameters)
            return baseline.run_dependent_steps(baseline.bind_memory(projected), query)
        return baseline.run_single_call(layer.score, query, memory, padding_mask, parameters)[0]

    def run_fused() -> Tensor:
        if mode == "loop":
            return baseline.run_dependent_steps(layer.bind(memory, lengths=lengths), query)
        return model(query, memory, lengths=lengths)[0]

    def run_training_step(forward: Callable[[], Tensor]) -> None:
        result = forward()
        torch.autograd.grad(result, leaves, result)

    return [
        _measure_milliseconds(functools.partial(run_training_step, forward), memory.is_cuda)
        for forward in (run_eager, run_fused)
    ]


def _format_times(eager: float, fused: float) -> str:
    return f"{eager:10.2f}{fused:10.2f}{eager / fused:9.1f}x"


def _print_row(score: str, mode: str, backend: str, verdict: accuracy.Verdict, rest: str = "") -> bool:
    rest += "" if verdict.passed else "  WRONG"
    print(f"{score:9}{mode:10}{backend:21}{verdict.error:9.1e}{verdict.limit:9.1e}{rest}", flush=True)
    return verdict.passed


def _check_and_time(device: torch.device) -> bool:
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"the CPU, {torch.get_num_threads()} threads"
    )
    print(
        f"Forward and backward on {hardware}: float32, batch {BATCH}, {STEPS} queries, source {SOURCE}, width {WIDTH}."
    )
    print("The error is the worst result or gradient of 4 sentences, against the float64 reference.")
    print(f"The search has {STEPS // 5} tokens and a beam of {BEAM}. Its error is the scores', against eager's.\n")
    print(
        f"{'score':9}{'mode':10}{'backend':21}{'error':>9}{'limit':>9}{'eager ms':>10}{'fused ms':>10}{'speed-up':>10}"
    )
    passed = True
    for score in SCORES:
        layer = LuongAttention(score, WIDTH, device=device)
        for mode in ("decoder", "loop", "sequence"):
            query, memory = (0.2 * torch.randn(BATCH, rows, WIDTH, device=device) for rows in (STEPS, SOURCE))
            lengths = torch.randint(SOURCE // 2, SOURCE + 1, (BATCH,), device=device)
            verdict = _check_accuracy(layer, query[:4], memory[:4], lengths[:4], mode)
            eager, fused = _time_eager_and_fused(layer, query, memory, lengths, mode)
            passed &= _print_row(score, mode, backend_name(memory), verdict, _format_times(eager, fused))
    return passed & _check_and_time_search(layer, memory.detach(), lengths)


def _check_and_time_search(layer: LuongAttention, memory: Tensor, lengths: Tensor) -> bool:
    decoder = baseline.create_decoder(layer).to(memory.device)
    project = torch.nn.Linear(WIDTH, VOCABULARY, device=memory.device)
    embed, scores, times = torch.nn.Embedding(VOCABULARY, WIDTH, device=memory.device), [], []
    for model in (baseline.EagerDecoder(decoder), decoder):
        search = functools.partial(
            beam_search,
            model,
            memory,
            embed,
            project,
            start=0,
            end=1,
            beam=BEAM,
            max_length=STEPS // 5,
            lengths=lengths,
        )
        scores.append(search()[1])
        times.append(_measure_milliseconds(search, memory.is_cuda))
    verdict = accuracy.Verdict(((scores[1] - scores[0]).norm() / scores[0].norm()).item(), 1e-3)
    return _print_row(layer.score, "search", backend_name(memory), verdict, _format_times(*times))


def _check_interpreted() -> bool:
    passed = True
    with use_backend("triton"):
        for score in SCORES:
            for mode, n_queries in (("decoder", 3), ("loop", 3), ("sequence", 20)):
                inputs = torch.randn(2, n_queries, 24), torch.randn(2, 13, 24), torch.tensor([13, 7])
                verdict = _check_accuracy(LuongAttention(score, 24), *inputs, mode)
                passed &= _print_row(score, mode, "triton, interpreted", verdict)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m luong_fused", description=__doc__)
    parser.add_argument("--interpreted", action="store_true", help=argparse.SUPPRESS)
    torch.manual_seed(0)
    if parser.parse_args().interpreted:
        return 0 if _check_interpreted() else 1
    passed = _check_and_time(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if not torch.cuda.is_available():
        if missing := [name for name in ("triton", "numpy") if importlib.util.find_spec(name) is None]:
            print(
                f"\nNo GPU, and the Triton kernels were not checked: interpreting them needs {' and '.join(missing)}."
            )
        else:
            print(
                "\nNo GPU, so the Triton kernels run in Triton's interpreter, on small inputs and untimed:\n",
                flush=True,
            )
            command = [sys.executable, "-m", "luong_fused", "--interpreted"]
            passed &= subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}).returncode == 0
    print("\nAll results are right." if passed else "\nSome results are WRONG.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
