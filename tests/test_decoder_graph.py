"""For any config and any used results, the programs give what the graph's step-by-step form gives under autograd."""

import itertools
import random

import pytest
import torch
from torch.autograd import grad

from luong_fused.core.options import AttentionOptions
from luong_fused.decoding import ops
from luong_fused.decoding.config import DecoderConfig, Dropouts
from luong_fused.decoding.inputs import DecoderInputs
from luong_fused.decoding.run import run_decoder

from .cases import assert_same, normal, tensor

BATCH, SOURCE, INPUT, HIDDEN, CONTEXT = 3, 4, 2, 5, 3


def create_random_call(choose):
    feedback, attends_first = choose([("nothing", False), ("output", False), ("context", False), ("context", True)])
    activation = choose(["identity", "tanh", "none"][: 2 if feedback == "output" else 3])
    dropouts = Dropouts(*(choose([0.0, 0.3]) for _ in Dropouts._fields))
    config = DecoderConfig(
        feedback,
        attends_first,
        activation,
        projection_input=choose(["context, hidden", "hidden, context", "context"]),
        feedback_first=choose([False, True]),
        query_cell=choose([0, -1]),
        detaches_history=choose([False, True]),
        time_axis=choose([0, 1]),
        dropouts=dropouts._replace(projection_input=0.0) if activation == "none" else dropouts,
    )
    output = HIDDEN + CONTEXT if activation == "none" else choose([2, HIDDEN])
    feedback_size = {"nothing": 0, "output": output, "context": CONTEXT}[feedback]
    step_count = choose([1, 2, 4])
    shapes = {
        "inputs": (BATCH, step_count, INPUT) if config.time_axis else (step_count, BATCH, INPUT),
        "keys": (BATCH, SOURCE, HIDDEN),
        "values": (BATCH, SOURCE, CONTEXT),
    }
    for index in range(choose([1, 2, 3])):
        gates = choose([3, 4]) * HIDDEN
        shapes[f"input_weight{index}"] = gates, HIDDEN if index else INPUT + feedback_size
        shapes[f"recurrent_weight{index}"] = gates, HIDDEN
        shapes[f"input_bias{index}"] = shapes[f"recurrent_bias{index}"] = (gates,)
        for kind in ("hidden", "cell")[: gates // HIDDEN - 2]:
            shapes[f"{kind}{index}"] = BATCH, HIDDEN
    if activation != "none":
        is_added = config.projection_input == "context"
        shapes |= {"output_weight": (output, CONTEXT + HIDDEN * (not is_added)), "output_bias": (output,)}
        shapes |= {"output_hidden_weight": (output, HIDDEN)} if is_added and output != HIDDEN else {}
    score = choose(["dot", "projected", "additive", "location"])
    shapes |= {} if score == "dot" else {"query_weight": (HIDDEN, HIDDEN)}
    shapes |= {"query_bias": (HIDDEN,)} if score == "projected" else {}
    shapes |= {"v": (HIDDEN,)} if score in ("additive", "location") else {}
    if score == "location":
        shapes |= {"filters": (2, 1, 3), "location_weight": (HIDDEN, 2), "history": (BATCH, 1, SOURCE)}
    shapes |= {feedback: (BATCH, feedback_size)} if feedback_size and not attends_first else {}
    tensors = {name: (0.5 * normal(*shape, dtype=torch.float64)).requires_grad_() for name, shape in shapes.items()}
    if choose([False, False, True]):
        tensors["input_lengths"] = tensor([step_count - 1, step_count, 0])
    options = AttentionOptions(tensor([4, 2, 3]), carry="last" if score == "location" else "")
    return DecoderInputs(config, tensors, tensors["keys"], options)


@pytest.mark.parametrize(
    ("backend", "seed"),
    [*itertools.product(["torch"], range(150)), *itertools.product(["triton", "triton-separate"], range(8))],
    indirect=["backend"],
)
def test_results_gradients_and_which_of_them_are_none(backend, seed):
    call, outcomes = create_random_call(random.Random(seed).choice), []
    leaves = [each for each in call.tensors.values() if each.requires_grad]
    for name in (backend, "reference"):
        torch.manual_seed(seed)
        outputs, weights, state = run_decoder(call._replace(config=call.config._replace(backend=name)))
        results = [each for each in (outputs, weights, *map(state.get, sorted(state))) if each.requires_grad]
        losses = [result.cos().sum() for result in results]
        # Without input lengths, each result alone too: autograd then says exactly which tensors it depends on.
        single_losses = losses if "input_lengths" not in call.tensors and backend == "torch" else ()
        gradients = [grad(loss, leaves, None, True, allow_unused=True) for loss in (sum(losses), *single_losses)]
        outcomes.append((results, gradients))
    assert_same(*outcomes)


def test_the_op_changes_only_with_its_version():
    """An exported program holds the op's name and its arguments."""
    assert str(ops.decode_op.default._schema) == (
        "luong_fused::decode_v3(str names, Tensor[] tensors, bool keep, str feedback, bool attends_first, "
        "str activation, str projection_input, bool feedback_first, SymInt query_cell, bool detaches_history, "
        "int? time_axis, bool need_weights, str backend, SymInt radius, float sigma, float scale, bool masks_history, "
        "str carry) -> Tensor[]"
    )
