"""Whole models of the released packages, before and after `fuse`. `make bench-peers` installs them."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from .harness import Harness
from .released_cases import RELEASED_MODELS, ReleasedModel, create_released_case
from .workloads import CaseConfig, shrink_config


@pytest.mark.parametrize("model", RELEASED_MODELS, ids=lambda model: f"{model.name}-{model.workload.name}")
def test_released(
    benchmark: BenchmarkFixture, harness: Harness, pytestconfig: pytest.Config, model: ReleasedModel
) -> None:
    config = CaseConfig(model.name, "model", model.workload, model.training, "float32")
    config = shrink_config(config) if pytestconfig.getoption("--small") else config
    harness.run_case(benchmark, config, lambda: create_released_case(config, model.create))
