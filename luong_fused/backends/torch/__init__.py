"""The `torch` backend: the kernels' primitives in PyTorch operations, for any device."""

from torch import Tensor

from ...core.options import AttentionOptions
from ...core.padding import ensure_finite_padding
from ..interface import Operands, Plan
from . import additive
from .loop import OperationExecutor
from .plan import OperationPlan, widen
from .positions import add_positions


def prepare(
    keys: Tensor, values: Tensor | None, v: Tensor | None, options: AttentionOptions, repeated: bool = True
) -> tuple[Tensor, Tensor | None, AttentionOptions]:
    if options.padding_cache is not None or not repeated:
        return keys, values, options
    options = add_positions(options, keys, has_finite_padding=True)
    keys = ensure_finite_padding(widen(keys), options).contiguous()
    values = None if values is None else ensure_finite_padding(widen(values), options).contiguous()
    return (
        keys,
        values,
        options if v is None else options._replace(key_cache=additive.compute_key_exponentials(keys.detach())),
    )


def plan(operands: Operands, options: AttentionOptions) -> Plan:
    return OperationPlan(operands)


create_executor = OperationExecutor
