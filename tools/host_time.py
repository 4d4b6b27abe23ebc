"""`make host-time`: what a decoder step costs the host, on the fake driver. Needs no GPU.

The yardstick is eager PyTorch on CPU tensors so small that they too cost only host time. On a GPU each of its
operations would add its own launch.
"""

import functools
import os
import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import luong_fused
from benchmarks.baselines import BaselineDecoder, Decoder, bind_location, create_decoder
from benchmarks.decoder_cases import STYLES
from luong_fused.accuracy import baseline

from . import fake_driver

STEPS, BATCH, SOURCE, WIDTH, ROUNDS = 50, 2, 50, 4, 40


class Case(NamedTuple):
    name: str
    yardstick: str
    loop: Callable[[], Tensor]  # all the steps, binding included


def _leaf(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


def _attention_cases(memory: Tensor, lengths: Tensor, padding: Tensor) -> list[Case]:
    v, first, keep, transposed = _leaf(WIDTH), _leaf(BATCH, 1, WIDTH), ~padding[:, 0], memory.mT
    layer = luong_fused.LuongAttention("general", WIDTH)
    located = luong_fused.LocationAttention(WIDTH, channels=2, kernel_size=3)

    def eager(query: Tensor) -> tuple[Tensor, Tensor]:
        weights = torch.bmm(query, transposed).masked_fill(padding, -torch.inf).softmax(-1)
        return torch.bmm(weights, memory), weights

    def eager_additive(query: Tensor) -> tuple[Tensor, Tensor]:
        weights = (torch.tanh(query + memory) @ v).unsqueeze(1).masked_fill(padding, -torch.inf).softmax(-1)
        return torch.bmm(weights, memory), weights

    def chained(bind: Callable[[], baseline.AttentionStep]) -> Tensor:
        step, query = bind(), first
        for _ in range(STEPS):
            query = step(query)[0]
        return query

    binders: list[tuple[str, str, Callable[[], baseline.AttentionStep]]] = [
        ("eager, dot", "eager, dot", lambda: eager),
        ("eager, additive", "eager, dot", lambda: eager_additive),
        ("bind, dot", "eager, dot", lambda: luong_fused.bind(memory, lengths=lengths)),
        ("bind, additive", "eager, dot", lambda: luong_fused.bind(memory, v, lengths=lengths)),
        ("layer.bind, general", "eager, dot", lambda: layer.bind(memory, lengths=lengths)),
        ("dot_attention", "eager, dot", lambda: functools.partial(luong_fused.dot_attention, memory=memory, mask=keep)),
        ("eager, location", "eager, location", lambda: bind_location(located, memory, padding)),
        ("layer.bind, location", "eager, location", lambda: located.bind(memory, lengths=lengths)),
    ]
    return [Case(name, yardstick, functools.partial(chained, bind)) for name, yardstick, bind in binders]


def _decoder_cases(memory: Tensor, lengths: Tensor, score: str) -> list[Case]:
    decoder, inputs = baseline.create_decoder(luong_fused.LuongAttention(score, WIDTH)), _leaf(BATCH, STEPS, WIDTH)
    eager, name, ready = BaselineDecoder(decoder), f"eager decoder, {score}", _leaf(BATCH, WIDTH)

    def stepped() -> Tensor:
        step, state = decoder.bind(memory, lengths=lengths), None
        for row in inputs.unbind(1):
            output, _, state = step(row, state)
        return output

    def unrolled(model: Decoder) -> Tensor:
        return model.unroll(ready, memory, lambda t, output: ready, STEPS, lengths=lengths)[0]

    return [
        Case(name, name, lambda: eager(inputs, memory, lengths)[0]),
        Case(f"decoder, {score}", name, lambda: decoder(inputs, memory, lengths=lengths)[0]),
        Case(f"decoder.bind, {score}", name, stepped),
        Case(f"eager unroll, {score}", f"eager unroll, {score}", functools.partial(unrolled, eager)),
        Case(f"unroll, {score}", f"eager unroll, {score}", functools.partial(unrolled, decoder)),
    ]


def _style_cases(memory: Tensor, lengths: Tensor, mode: str) -> list[Case]:
    attention, inputs = luong_fused.LuongAttention("general", WIDTH), _leaf(BATCH, STEPS, WIDTH)
    decoder = create_decoder(attention, STYLES[mode], has_output_projection=mode != "headless")
    input_lengths = torch.tensor([STEPS // 2, STEPS]) if mode == "input lengths" else None

    def whole(model: Decoder) -> Tensor:
        return model(inputs, memory, lengths=lengths, input_lengths=input_lengths)[0]

    return [
        Case(f"eager, {mode}", f"eager, {mode}", functools.partial(whole, BaselineDecoder(decoder))),
        Case(mode, f"eager, {mode}", functools.partial(whole, decoder)),
    ]


def _run(case: Case, training: bool) -> None:
    with torch.set_grad_enabled(training):
        result = case.loop()
        if training:
            result.backward(result.detach())


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    fake_driver.install()
    memory, lengths = _leaf(BATCH, SOURCE, WIDTH), torch.tensor([SOURCE, SOURCE // 2])
    cases = _attention_cases(memory, lengths, baseline.create_padding_mask(memory, lengths))
    cases += [case for score in ("general", "concat") for case in _decoder_cases(memory, lengths, score)]
    cases += [case for mode in STYLES if mode != "decoder" for case in _style_cases(memory, lengths, mode)]

    trials = [(case, training) for case in cases for training in (True, False)]
    times, launches = {(case.name, training): float("inf") for case, training in trials}, {}
    with luong_fused.use_backend("triton"):
        for _ in range(ROUNDS):  # interleaved, so that a busy moment hurts every case alike
            for case, training in trials:
                before, key = fake_driver.launch_count(), (case.name, training)
                times[key] = min(
                    times[key], *timeit.repeat(functools.partial(_run, case, training), number=1, repeat=3)
                )
                launches[key] = (fake_driver.launch_count() - before) / 3 / STEPS
    print(
        f"microseconds a step, binding and the deferred gradients included ({STEPS} steps; best of {3 * ROUNDS} runs)"
    )
    print(f"{'':24}{'training':>10}{'/ eager':>9}{'launches':>10}{'inference':>11}{'/ eager':>9}{'launches':>10}")
    for name, yardstick, _ in cases:
        cells = (
            f"{times[name, training] / STEPS * 1e6:{width}.1f}{times[name, training] / times[yardstick, training]:9.2f}"
            f"{launches[name, training]:10.2f}"
            for training, width in ((True, 10), (False, 11))
        )
        print(f"{name:24}{''.join(cells)}")


if __name__ == "__main__":
    main()
