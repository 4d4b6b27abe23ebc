"""Score x mode x workload x inference or training x dtype, each with all its providers."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from . import decoder_cases, measure, workloads
from .attention_cases import create_attention_case
from .case import BenchmarkCase
from .harness import Harness
from .providers import FORCED_LAUNCH_PROVIDERS, get_primary_provider
from .workloads import DTYPES, CaseConfig


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    get_option = metafunc.config.getoption
    try:
        shape = workloads.parse_shape(get_option("--shape")) if get_option("--shape") else None
    except ValueError as error:
        pytest.exit(str(error), 4)
    configs = (
        workloads.list_headline_configs(DTYPES)
        if get_option("--headline")
        else workloads.list_configs(DTYPES, measure.DEVICE == "cuda", get_option("--full"), shape)
    )
    selected = [workloads.shrink_config(config) if get_option("--small") else config for config in configs]
    metafunc.parametrize("config", selected, ids=CaseConfig.get_id)


def _is_timed_by_default(config: CaseConfig, provider: str, is_headline: bool) -> bool:
    primary = get_primary_provider(config.mode)
    if config.workload in (workloads.TINY, *workloads.SCALING):
        return provider in ("eager", primary)
    if is_headline:
        return provider in ("eager", "compile", "sdpa", "no weights", "lstm alone", *FORCED_LAUNCH_PROVIDERS, primary)
    is_main_case = config.training and config.mode in ("decoder", "loop", "sequence")
    if provider == "compile" and measure.DEVICE == "cpu" and not is_main_case:
        return False  # a CPU's other targets are against eager PyTorch, and compilation takes most of the time
    # In a loop these project the memory again at every step.
    repeats_projection = provider == "tutorial" or (provider in ("function", "module") and config.score == "concat")
    is_slow = repeats_projection if config.mode == "loop" else config.mode == "decoder" and provider == "bind"
    return not is_slow or config.workload.name == "chatbot"


def create_case(config: CaseConfig) -> BenchmarkCase:
    if config.score == "location":
        return decoder_cases.create_location_case(config)
    return decoder_cases.CASE_FACTORIES.get(config.mode, create_attention_case)(config)


def test_case(benchmark: BenchmarkFixture, harness: Harness, pytestconfig: pytest.Config, config: CaseConfig) -> None:
    def create_filtered_case() -> BenchmarkCase:
        case, get_option = create_case(config), pytestconfig.getoption
        if get_option("--profile"):
            return case._replace(providers=[get_primary_provider(config.mode)])
        if get_option("--full") or get_option("--shape"):
            return case
        providers = [name for name in case.providers if _is_timed_by_default(config, name, get_option("--headline"))]
        return case._replace(providers=providers)

    harness.run_case(benchmark, config, create_filtered_case)
