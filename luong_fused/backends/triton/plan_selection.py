"""Choose the kernels of the attention for a shape."""

from torch import Tensor

from ...core.options import AttentionOptions
from ...kernels import config, location_config
from ..interface import Operands
from .layout import Layout
from .location import LocationPlan
from .plan import KernelPlan
from .sequence import SequencePlan
from .step import StepPlan, is_step_layout


@config.cache_results
def _create_plan(*fields: object) -> KernelPlan:
    layout = Layout(*fields)  # type: ignore[arg-type]
    if layout.location is not None:
        return LocationPlan(layout)
    return StepPlan(layout) if is_step_layout(layout) else SequencePlan(layout)


def select_plan(operands: Operands, options: AttentionOptions, row_bucket: int = 0) -> KernelPlan:
    """A decoder's loop gives a `row_bucket`, as in `Layout`, and only contiguous parameters."""
    query, keys, values, v, center, history, filters, location_weight = operands
    values = keys if values is None else values
    location = None
    if filters is not None:
        channels, history_channels, size = filters.shape
        location = location_config.LocationShape(history_channels, size, channels, options.masks_history)
    return _create_plan(
        query.dtype,
        query.get_device(),
        query.shape,
        query.stride(),
        keys.shape,
        keys.stride(),
        values.shape[2],
        values.stride(),
        v is not None,
        None if center is None else options.radius,
        location,
        options.carry,
        not row_bucket
        and False in map(Tensor.is_contiguous, [x for x in (v, history, filters, location_weight) if x is not None]),
        row_bucket,
    )
