"""Both score kernels, forward and backward, in PyTorch operations. Inside, queries are widened and [B, T, width]."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...core import runtime
from ...core.options import AttentionOptions, compute_next_history
from ...core.padding import is_known_finite
from ..interface import AttentionOutput, BackwardWorkspace, Gradients, GradOutputs, NeedsInputGrad, Operands
from . import additive
from .positions import Positions, add_positions, get_finite_memory, get_positions
from .windows import Windows


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def _prepare_rows(tensor: Tensor) -> Tensor:
    """[B, T, width], widened and dense: PyTorch multiplies an expanded operand one sentence at a time."""
    tensor = widen(tensor).contiguous()
    return tensor if tensor.dim() == 3 else tensor.unsqueeze(1)


def _convert_like_query(rows: Tensor, query: Tensor) -> Tensor:
    # Squeezed in place: autograd forbids changing a Function's result if that is a view.
    rows = rows if rows.dtype is query.dtype else rows.to(query.dtype)
    return rows if query.dim() == 3 else rows.squeeze_(1)


def _widen_operands(operands: Operands) -> Operands:
    query, *others = operands
    if query.dtype.itemsize < 4:
        others = [None if tensor is None else widen(tensor) for tensor in others]
    wide = Operands(_prepare_rows(query), *others)  # type: ignore[arg-type]
    return wide._replace(history=wide.history.unsqueeze(1)) if wide.history is not None and query.dim() == 2 else wide


def _compute_row_products(rows: Tensor, memory: Tensor, options: AttentionOptions) -> Tensor:
    """rows @ memory.mT; anything at the padding."""
    if (positions := get_positions(options)) is not None and Positions.is_profitable(rows, memory):
        return positions.compute_row_products(rows, memory)
    return torch.bmm(rows, memory.mT)


def _compute_weighted_sum(weights: Tensor, memory: Tensor, options: AttentionOptions) -> Tensor:
    """weights @ memory. Cleaning the padding costs more than the product, so first see whether it matters."""
    positions = get_positions(options)
    if positions is not None and Positions.is_profitable(weights, memory):
        return positions.compute_weighted_sum(weights, memory)
    if (positions is not None and positions.has_finite_padding) or (
        options.lengths is None and options.present is None
    ):
        return torch.bmm(weights, memory)
    if memory.is_cpu and is_known_finite(product := torch.bmm(weights, memory)):
        return product
    return torch.bmm(weights, get_finite_memory(memory, options))


@functools.lru_cache(256)
def _get_cpu_positions(source_length: int) -> Tensor:
    return torch.arange(source_length, device="cpu")


def _get_source_positions(scores: Tensor) -> Tensor:
    return _get_cpu_positions(scores.shape[2]) if scores.is_cpu else torch.arange(scores.shape[2], device=scores.device)


def _compute_distances(center: Tensor | None, scores: Tensor) -> Tensor:
    """From each position to the centre. A NaN centre has made the scores NaN already, so here it is at no distance."""
    assert center is not None
    return (_get_source_positions(scores) - center.view(*scores.shape[:2], 1)).nan_to_num_(0, torch.inf, -torch.inf)


def _compute_multiplier(center: Tensor | None, options: AttentionOptions, scores: Tensor) -> Tensor | None:
    """What multiplies the softmax: the Gaussian, dropout, or both."""
    if not options.sigma:
        return options.dropout
    gaussian = _compute_distances(center, scores).square_().mul_(-0.5 / options.sigma**2).exp_().to(scores.dtype)
    return gaussian if options.dropout is None else gaussian.mul_(options.dropout)


def _compute_exclusion_mask(center: Tensor | None, options: AttentionOptions, scores: Tensor) -> Tensor | None:
    """True where a weight must be zero; broadcasts against `scores`."""
    parts = []
    if options.lengths is not None:
        parts.append(_get_source_positions(scores) >= options.lengths.view(-1, 1, 1))
    if options.present is not None:
        padding = None if (positions := get_positions(options)) is None else positions.padding
        parts.append(options.present.logical_not().unsqueeze_(1) if padding is None else padding)
    if options.mask is not None:
        parts.append(options.mask.logical_not())
    if center is not None:
        parts.append(_compute_distances(center.floor(), scores).abs_() > options.radius)
    return functools.reduce(torch.logical_or, parts) if parts else None


def _forward(operands: Operands, options: AttentionOptions) -> tuple[Tensor, Tensor, Tensor]:
    """Context, weights and probabilities."""
    query, keys, values, v, center, _, _, _ = operands
    if options.padding_cache is None and Positions.is_profitable(query, keys, single_call=True):
        options = add_positions(options, keys)
    scores = _compute_row_products(query, keys, options) if v is None else additive.compute_scores(operands, options)
    if options.scale != 1:
        scores.mul_(options.scale)
    if center is not None:
        scores.masked_fill_(center.view(*scores.shape[:2], 1).isnan(), torch.nan)
    excluded = _compute_exclusion_mask(center, options, scores)
    if excluded is None:
        probabilities = scores.softmax(2)
    else:
        # The second fill clears the NaN of a row with nothing to attend to.
        probabilities = scores.masked_fill_(excluded, -torch.inf).softmax(2).masked_fill_(excluded, 0)
    multiplier = _compute_multiplier(center, options, scores)
    weights = probabilities if multiplier is None else probabilities * multiplier
    return _compute_weighted_sum(weights, keys if values is None else values, options), weights, probabilities


def _backward(
    operands: Operands,
    options: AttentionOptions,
    probabilities: Tensor,
    grad_outputs: GradOutputs,
    needs: NeedsInputGrad,
) -> tuple[Tensor, Tensor, Gradients]:
    """The weights, d_scores and the gradients that belong to each query."""
    query, keys, values, v, center, _, _, _ = operands
    if options.padding_cache is None and Positions.is_profitable(query, keys, single_call=True):
        options = add_positions(options, keys)
    if grad_outputs.context is None:
        assert grad_outputs.weights is not None
        d_total = grad_outputs.weights.clone()
    else:
        d_total = _compute_row_products(grad_outputs.context, keys if values is None else values, options)
        if grad_outputs.weights is not None:
            d_total += grad_outputs.weights
    d_total.masked_fill_(probabilities.logical_not(), 0)
    weights, d_center, multiplier = probabilities, None, _compute_multiplier(center, options, probabilities)
    if multiplier is not None:
        weights = probabilities * multiplier
        if needs.center:
            d_center = (weights * d_total * _compute_distances(center, weights)).sum(2).div_(options.sigma**2)
        d_total *= multiplier
    d_scores = runtime.softmax_backward(d_total, probabilities, 2, probabilities.dtype)
    if options.scale != 1:
        d_scores.mul_(options.scale)
    d_query = d_history = None
    if v is None:
        d_query = _compute_weighted_sum(d_scores, keys, options) if needs.query else None
    elif needs.query or needs.history:
        d_query, d_history = additive.compute_query_gradients(d_scores, operands, options, needs)
    return weights, d_scores, Gradients(d_query, None, None, None, d_center, d_history)


class OperationPlan:
    """A packed workspace is [weights | d_scores | query | d_context | history]."""

    def __init__(self, operands: Operands) -> None:
        query, keys, values, _, _, history, _, _ = operands
        batch, source_length, key_width = keys.shape
        history_width = 0 if history is None else history.shape[-2] * source_length
        self._field_widths = (
            source_length,
            source_length,
            key_width,
            key_width if values is None else values.shape[2],
            history_width,
        )
        self.workspace_shape = batch, query.shape[1] if query.dim() == 3 else 1, sum(self._field_widths)

    def specialize(self) -> "OperationPlan":
        return self

    def run_gradients(self, compute: Callable[..., Gradients], *args: object) -> Gradients:
        return compute(self, *args)

    def attend(
        self, operands: Operands, options: AttentionOptions, need_weights: bool, need_probabilities: bool
    ) -> AttentionOutput:
        query, carried = operands.query, None
        with runtime.without_autocast():
            if Windows.is_profitable(operands, options):
                windows = Windows(operands, options)
                context, weights, probabilities = _forward(_widen_operands(windows.operands), windows.options)
                context, weights, probabilities = (
                    windows.restore_queries(context),
                    windows.scatter_scores(weights),
                    windows.scatter_scores(probabilities),
                )
            else:
                context, weights, probabilities = _forward(_widen_operands(operands), options)
            if query.dim() == 2:
                probabilities.squeeze_(1)
                if weights is not probabilities:
                    weights.squeeze_(1)
            if options.carry and operands.history is not None:
                carried = compute_next_history(operands.history, weights, options.carry)
        return AttentionOutput(
            _convert_like_query(context, query),
            weights.to(query.dtype) if need_weights else None,
            probabilities,
            carried,
        )

    def _compute_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, BackwardWorkspace]:
        query, history, (d_context, d_weights, d_carried) = operands.query, operands.history, grad_outputs
        with runtime.without_autocast():
            if d_carried is not None:
                d_weights = d_carried.sum(-2) if d_weights is None else d_carried.sum(-2).add_(d_weights)
            d_context = None if d_context is None else _prepare_rows(d_context)
            d_weights, probabilities = (
                None if d_weights is None else _prepare_rows(d_weights),
                _prepare_rows(probabilities),
            )
            if Windows.is_profitable(operands, options):
                windows = Windows(operands, options)
                window_grad_outputs = GradOutputs(
                    None if d_context is None else windows.select_queries(d_context),
                    None if d_weights is None else windows.select_scores(d_weights),
                )
                wide = _widen_operands(windows.operands)
                weights, d_scores, result = _backward(
                    wide, windows.options, windows.select_scores(probabilities), window_grad_outputs, needs
                )
                rows, weights, d_scores = (
                    _prepare_rows(query),
                    windows.scatter_scores(weights),
                    windows.scatter_scores(d_scores),
                )
                d_query, wide_history = None if result.query is None else windows.restore_queries(result.query), None
            else:
                wide = _widen_operands(operands)
                weights, d_scores, result = _backward(
                    wide, options, probabilities, GradOutputs(d_context, d_weights), needs
                )
                rows, d_query, wide_history = wide.query, result.query, wide.history
        d_center, d_history = None if result.center is None else result.center.view(query.shape[:-1]), None
        if result.history is not None and history is not None:
            d_history = result.history.view(history.shape)
            if d_carried is not None and options.carry != "last":
                d_history[..., -1, :] += d_carried[..., -1, :]
            d_history = d_history.to(history.dtype)
        gradients = Gradients(
            None if d_query is None else _convert_like_query(d_query, query), None, None, None, d_center, d_history
        )
        return gradients, BackwardWorkspace(
            weights, d_scores, rows, d_context, None if wide_history is None else wide_history.flatten(2)
        )

    def compute_query_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, BackwardWorkspace]:
        """The additive d_query is left to the pass that computes the same tanh for d_keys."""
        left = operands.v is not None and not needs.history
        return self._compute_gradients(
            operands, options, probabilities, grad_outputs, needs._replace(query=False) if left else needs
        )

    def compute_step_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, Tensor]:
        gradients, (weights, d_scores, query, d_context, history) = self._compute_gradients(
            operands, options, probabilities, grad_outputs, needs
        )
        if d_context is None:
            d_context = query.new_zeros(*query.shape[:2], self._field_widths[3])
        fields = [weights, d_scores, query, d_context]
        return gradients, torch.cat(fields if history is None else [*fields, history], 2)

    def unpack(self, packed: Tensor) -> BackwardWorkspace:
        return BackwardWorkspace(*packed.split_with_sizes(self._field_widths, 2))

    def sum_transposed_products(
        self, pairs: Sequence[tuple[Tensor, Tensor]], options: AttentionOptions, dtype: torch.dtype
    ) -> Tensor:
        total = None
        with runtime.without_autocast():
            for left, right in pairs:
                # A matrix product of depth 1 is several times slower than the same outer product by broadcasting.
                if left.shape[1] == 1:
                    total = (left.mT * right).contiguous() if total is None else total.addcmul_(left.mT, right)
                else:
                    total = torch.bmm(left.mT, right) if total is None else total.baddbmm_(left.mT, right)
        assert total is not None
        return total.to(dtype)

    def compute_additive_gradients(
        self, workspace: BackwardWorkspace, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad
    ) -> Gradients:
        wide = _widen_operands(operands)._replace(query=workspace.query)
        if operands.history is not None and workspace.history is not None:
            wide = wide._replace(history=workspace.history.unflatten(2, operands.history.shape[-2:]))
        with runtime.without_autocast():
            result = additive.compute_gradients(workspace.d_scores, wide, options, needs._replace(history=False))
        narrowed = (
            None if gradient is None or like is None else gradient.to(like.dtype)
            for gradient, like in zip(result, operands, strict=True)
        )
        result = Gradients(*narrowed)
        return result if result.query is None else result._replace(query=result.query.view(operands.query.shape))
