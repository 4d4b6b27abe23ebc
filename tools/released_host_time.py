"""`make host-time-peers`: the launches and host time of one step of each released decoder, before and after `fuse`.

Needs no GPU. Kernels go to the fake driver, and PyTorch's operations run on tensors so small that they cost only host
time. On a GPU each of those would add its own launch. A step's share is the difference between a long and a short run.
"""

import argparse
import copy
import functools
import logging
import os
import random
import re
import timeit
import warnings
from collections.abc import Callable

import torch
from torch import nn

import luong_fused
from benchmarks import released_models as models
from benchmarks.released_cases import RELEASED_MODELS, TUTORIAL, ModelFactory
from benchmarks.released_models import get_method
from benchmarks.workloads import Workload

from . import fake_driver
from .launches import pytorch_launches

SHORT, LONG = 10, 50
TINY = Workload("tiny", 2, SHORT, 50, 8, 8, 8, filters=(2, 1, 5))
WAYS = "original", "layers alone", "whole"

type Run = Callable[[], object]


# A search would end at random on the fake driver's results, so these call a decoder as its search does.
def _opennmt_steps(model: nn.Module, sizes: models.Sizes) -> None:
    memory, lengths, first = sizes.memory(), sizes.lengths(), torch.zeros(2, TINY.batch, TINY.query_width)
    tokens = sizes.tokens()[1][:, :1, None]
    get_method(model, "decoder.init_state")(None, memory, (first, first))
    for step in range(sizes.workload.steps):
        get_method(model, "decoder")(tokens, memory, lengths, step=step)


def _eole_steps(model: nn.Module, sizes: models.Sizes) -> None:
    memory, padding, first = sizes.memory(), sizes.padding()[:, None], torch.zeros(2, TINY.batch, TINY.query_width)
    embedded = sizes.normal(1, TINY.query_width)
    get_method(model, "decoder.init_state")(enc_out=memory, enc_final_hs=(first, first))
    for step in range(sizes.workload.steps):
        get_method(model, "decoder")(embedded, enc_out=memory, src_pad_mask=padding, step=step)


def _joeynmt_steps(model: nn.Module, sizes: models.Sizes) -> None:
    given = (
        sizes.normal(1, TINY.query_width),
        sizes.memory(),
        sizes.normal(TINY.memory_width),
        ~sizes.padding()[:, None],
    )
    hidden = vector = None
    for _ in range(sizes.workload.steps):
        _, hidden, _, vector = get_method(model, "decoder")(*given, 1, hidden=hidden, prev_att_vector=vector)


def _speechbrain_steps(model: nn.Module, sizes: models.Sizes) -> None:
    row, memory, lengths = sizes.normal(model.get_parameter("emb.weight").shape[1]), sizes.memory(), sizes.lengths()
    state, context = get_method(model, "reset_mem")(len(row), "cpu")
    for _ in range(sizes.workload.steps):
        _, state, context, _ = get_method(model, "dec.forward_step")(row, state, context, memory, lengths)


def _espnet_steps(model: nn.Module, sizes: models.Sizes) -> None:
    tokens, memory = sizes.tokens()[1][0], sizes.memory()[0]
    state: object = get_method(model, "init_state")(memory)
    for _ in range(sizes.workload.steps):
        _, state = get_method(model, "score")(tokens, state, memory)


_STEPS = {
    models.opennmt: _opennmt_steps,
    models.eole: _eole_steps,
    models.joeynmt: _joeynmt_steps,
    models.speechbrain: _speechbrain_steps,
    models.espnet: _espnet_steps,
}


def _runs(make: ModelFactory, training: bool, n_steps: int) -> dict[str, Run]:
    sizes = models.Sizes(TINY._replace(steps=n_steps), "cpu", torch.float32, 16)
    original, train, infer = make(sizes)
    each = {way: copy.deepcopy(original.train(training)) for way in WAYS}
    luong_fused.fuse(each["layers alone"], decoders=False)
    luong_fused.fuse(each["whole"])
    steps = _STEPS.get(getattr(make, "func", make))  # type: ignore[arg-type]

    def run(model: nn.Module) -> None:
        random.seed(0)
        if training:
            model.zero_grad()
            models.backward(train(model))
        elif steps is not None:
            torch.no_grad()(steps)(model, sizes)
        else:
            assert infer is not None
            infer(model)

    return {way: functools.partial(run, model) for way, model in each.items()}


def _launches(run: Run) -> int:
    run()
    before = fake_driver.launch_count()
    return pytorch_launches(run) + fake_driver.launch_count() - before


def _row(make: ModelFactory, training: bool, rounds: int) -> str:
    runs = {(way, n): run for n in (SHORT, LONG) for way, run in _runs(make, training, n).items()}
    launches, times = {key: _launches(run) for key, run in runs.items()}, dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):  # interleaved, so that a busy moment hurts every case alike
        for key, run in runs.items():
            times[key] = min(times[key], 1e6 * timeit.timeit(run, number=1))
    return "".join(
        f"{(found[way, LONG] - found[way, SHORT]) / (LONG - SHORT):14.1f}"
        for found in (launches, times)
        for way in WAYS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that the labels of the rows to run contain")
    parser.add_argument("--rounds", type=int, default=15, help="the best of this many runs is shown")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    fake_driver.install()
    logging.disable(logging.WARNING)  # ESPnet warns at every batch
    warnings.simplefilter("ignore")
    print(f"{'':36}{'launches a step':>42}{'microseconds a step':>42}")
    print(f"{'':36}{''.join(f'{way:>14}' for way in WAYS * 2)}")
    with luong_fused.use_backend("triton"):
        for name, make, workload, training in RELEASED_MODELS:
            label = f"{name}, {'training' if training else 'inference'}"
            if re.search(options.only, label) and workload is not TUTORIAL:  # whose step count is fixed
                print(f"{label:36}{_row(make, training, options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
