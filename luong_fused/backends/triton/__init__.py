"""The `triton` backend: choose the kernels for a shape, allocate their results and launch them."""

from torch import Tensor

from ...core import call_guard
from ...core.options import AttentionOptions
from ...kernels import config
from .layout import make_readable
from .loop import KernelExecutor
from .plan_selection import select_plan

config.register_cache_clearer(call_guard.clear_caches)
plan, create_executor = select_plan, KernelExecutor


def prepare(
    keys: Tensor, values: Tensor | None, v: Tensor | None, options: AttentionOptions, repeated: bool = True
) -> tuple[Tensor, Tensor | None, AttentionOptions]:
    return make_readable(keys), None if values is None else make_readable(values), options
