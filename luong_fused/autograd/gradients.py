"""The backward formula, over either backend's primitives."""

from torch import Tensor

from ..backends.interface import BackwardWorkspace, Gradients, GradOutputs, NeedsInputGrad, Operands, Plan
from ..core.named_tuples import get_constructor
from ..core.options import AttentionOptions

_make_gradients = get_constructor(Gradients)


def compute_memory_gradients(
    plan: Plan, workspace: BackwardWorkspace, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad
) -> Gradients:
    """Return the gradients of the tensors that the queries share, from the workspace of a call or a loop.

    If `needs` asks for the query's gradient, the additive score gives that too.
    """
    keys, values = operands.keys, operands.values
    context_terms = [] if workspace.d_context is None else [(workspace.weights, workspace.d_context)]
    d_values = None
    if needs.values and context_terms and values is not None:
        d_values = plan.sum_transposed_products(context_terms, options, values.dtype)
    value_terms = context_terms if values is None else []  # the term of d_keys if the keys are also the values
    if operands.v is None:
        pairs = [(workspace.d_scores, workspace.query), *value_terms]
        return Gradients(
            None, plan.sum_transposed_products(pairs, options, keys.dtype) if needs.keys else None, d_values
        )
    if not (needs.query or needs.keys or needs.v or needs.filters or needs.location_weight):
        return Gradients(values=d_values)
    gradients = plan.compute_additive_gradients(workspace, operands, options, needs)
    if needs.keys and value_terms and gradients.keys is not None:
        gradients.keys.add_(plan.sum_transposed_products(value_terms, options, keys.dtype))
    d_query, d_keys, _, d_v, _, _, d_filters, d_location_weight = gradients
    unmasked = d_query, d_keys, d_values, d_v, None, None, d_filters, d_location_weight
    return _make_gradients([gradient if need else None for gradient, need in zip(unmasked, needs, strict=True)])


def merge_gradients(per_query: Gradients, cache: Gradients) -> Gradients:
    """Merge the results of the two halves of a backward pass. At most one of them has each gradient."""
    return _make_gradients([second if first is None else first for first, second in zip(per_query, cache, strict=True)])


def compute_gradients(
    plan: Plan,
    operands: Operands,
    options: AttentionOptions,
    probabilities: Tensor,
    grad_outputs: GradOutputs,
    needs: NeedsInputGrad,
) -> Gradients:
    per_query, workspace = plan.compute_query_gradients(operands, options, probabilities, grad_outputs, needs)
    if per_query.query is not None:
        needs = needs._replace(query=False)
    return merge_gradients(per_query, compute_memory_gradients(plan, workspace, operands, options, needs))
