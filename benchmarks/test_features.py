"""Training loops through `bind` with the other parts of Luong's model, each against eager PyTorch."""

import functools
from collections.abc import Callable

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn

import luong_fused
from luong_fused import reference
from luong_fused.accuracy import baseline

from .attention_cases import AttentionInputs
from .case import BenchmarkCase, Runner, compute_float64_reference, create_training_runner
from .harness import Harness
from .workloads import WORKLOADS, CaseConfig, Workload, shrink_config

FEATURE_SCORES = {"local": "general", "dropout": "general", "state": "general", "coverage": "concat"}
DROPOUT_P = 0.1


def create_feature_case(config: CaseConfig, feature: str) -> BenchmarkCase:
    inputs = AttentionInputs(config._replace(mode="loop"))
    memory, lengths, padding_mask, layer = inputs.memory, inputs.lengths, inputs.padding_mask, inputs.layer
    assert lengths is not None and padding_mask is not None
    width, positions = memory.shape[2], torch.arange(memory.shape[1], device=memory.device)
    local = luong_fused.LocalAttention(layer).to(memory)
    state = luong_fused.AttentionalState(width, width, width).to(memory)
    coverage_weight = 0.1 * torch.randn_like(memory[0, 0])
    feature_parameters: dict[str, dict[str, Tensor]] = {
        "local": {"position_weight": local.position_weight, "position_v": local.position_v},
        "state": dict(state.named_parameters()),
        "coverage": {"coverage_weight": coverage_weight},
    }
    leaves = {"query": inputs.query, "memory": memory, **inputs.parameters, **feature_parameters.get(feature, {})}
    for leaf in leaves.values():
        leaf.requires_grad_()

    def run_eager_step(
        projected: baseline.ProjectedMemory, query: Tensor, keys: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if keys is not None:
            projected = projected._replace(keys=keys)
        if feature == "local":
            logit = torch.tanh(query @ local.position_weight.T) @ local.position_v
            center = (lengths[:, None] * logit.sigmoid())[..., None]
            is_outside_window = (positions - center.floor()).abs() > local.radius
            projected = projected._replace(padding_mask=is_outside_window | padding_mask)
        weights = baseline.compute_weights(query, projected)
        if feature == "local":
            weights = weights * torch.exp((positions - center) ** 2 * (-2 / local.radius**2))
        elif feature == "dropout":  # a float32 mask, so that the float64 reference draws the same one
            weights = weights * nn.functional.dropout(torch.ones_like(weights, dtype=torch.float32), DROPOUT_P)
        return torch.bmm(weights, memory), weights

    def run_loop(is_fused: bool) -> Tensor:
        step: Callable[..., tuple[Tensor, Tensor | None]]
        if is_fused:
            dropout_p = DROPOUT_P * (feature == "dropout")
            bound_step = (local if feature == "local" else layer).bind(memory, lengths=lengths, dropout_p=dropout_p)
            step, keys = bound_step, bound_step.keys if feature == "coverage" else memory
        else:
            parameters = list(inputs.parameters.values())
            projected = baseline.project_memory(config.score, memory, padding_mask, parameters)
            step, keys = functools.partial(run_eager_step, projected), projected.keys
        coverage = torch.zeros_like(memory[..., :1])

        def run_step(query: Tensor) -> tuple[Tensor, Tensor | None]:
            nonlocal coverage
            if feature == "coverage":
                context, weights = step(query, keys=torch.addcmul(keys, coverage, coverage_weight))
                assert weights is not None
                coverage = coverage + weights.mT
                return context, weights
            context, weights = step(query)
            if feature == "state" and is_fused:
                return state(query, context), weights
            if feature == "state":
                return reference.attentional_state(query, context, state.output.weight), weights
            return context, weights

        return baseline.run_dependent_steps(run_step, inputs.query)

    def create_runner(provider: str) -> Runner:
        torch.manual_seed(1)  # each provider's first run, which is checked, draws the same dropout masks
        return create_training_runner(functools.partial(run_loop, provider == "bind"), leaves, inputs.grad_context)

    tensors = [*leaves.values(), inputs.grad_context]
    return BenchmarkCase(
        ["eager", "bind"], create_runner, lambda: compute_float64_reference(lambda: create_runner("eager")(), tensors)
    )


@pytest.mark.parametrize("workload", WORKLOADS[:2], ids=lambda workload: workload.name)
@pytest.mark.parametrize("feature", FEATURE_SCORES)
def test_feature(
    benchmark: BenchmarkFixture, harness: Harness, pytestconfig: pytest.Config, feature: str, workload: Workload
) -> None:
    # In 16 bits rounding can move a predicted window by one position, and the providers could not be compared.
    config = CaseConfig(FEATURE_SCORES[feature], f"with {feature}", workload, True, "float32")
    config = shrink_config(config) if pytestconfig.getoption("--small") else config
    harness.run_case(benchmark, config, lambda: create_feature_case(config, feature))
