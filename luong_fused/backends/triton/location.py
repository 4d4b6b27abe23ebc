"""The plan for the location-sensitive score: kernels/location.py and kernels/location_memory.py."""

from collections.abc import Sequence

from torch import Tensor

from ...core.options import AttentionOptions
from ...kernels import location_config
from ...kernels.launch import Launcher, get_sm_count
from ...kernels.location import HISTORY_BLOCK
from ...kernels.persistent_config import get_typical_source_length
from ..interface import AttentionOutput, BackwardWorkspace, Gradients, GradOutputs, NeedsInputGrad, Operands
from .layout import Layout, Strides, ceil_div, copy_dense, get_workspace_strides, round_up_to_pitch
from .plan import KernelPlan, compute_gaussian_coefficient
from .replay import Launch

MAX_QUERIES_AT_ONCE = 8  # for each batch element in one backward launch, which bounds the scratch by the keys' size


def _count_blocks(launcher: Launcher, size: int, block: str = "BLOCK_S") -> int:
    """Count the blocks of the launcher's constant `block` that cover `size`."""
    return ceil_div(size, launcher.get_size(block))


class LocationPlan(KernelPlan):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        assert layout.location is not None
        self._shape = shape = layout.location
        if shape.feature_channels > (limit := location_config.MAX_FEATURE_CHANNELS):
            raise ValueError(
                f"location.filters may have at most {limit} channels on backend 'triton', "
                f"got {shape.feature_channels}; backend 'torch' takes any number"
            )
        last, summed = layout.carry in ("last", "both"), layout.carry in ("sum", "both")
        dtype, width, value_width = self.dtype, self.key_width, self.value_width
        row_count, source_length = self.row_count, self.source_length
        if layout.row_bucket:
            row_count, source_length = -(-3 * layout.row_bucket // 4), get_typical_source_length(source_length)
        positions, columns = (
            location_config.compute_work_per_sm(row_count * size, get_sm_count(layout.device))
            for size in (source_length, value_width)
        )
        self._scores = location_config.configure_location_scores(dtype, width, shape, positions)
        self._context = location_config.configure_location_context(dtype, value_width, last, summed, columns)
        self._values = location_config.configure_location_values(width, value_width, shape.history_channels)
        self._backward = location_config.configure_location_backward(dtype, width, value_width, shape, positions)
        self._history = location_config.configure_history_gradient(dtype, width, shape, summed)
        self._score_blocks, self._value_blocks = (
            _count_blocks(self._scores, self.source_length),
            _count_blocks(self._values, self.source_length),
        )
        self._context_chunks = max(1, _count_blocks(self._context, value_width, "BLOCK_D"))
        self._backward_blocks = max(1, _count_blocks(self._backward, round_up_to_pitch(self.source_length)))
        self._query_chunks = _count_blocks(self._history, width, "BLOCK_D")
        self._history_blocks = shape.history_channels * ceil_div(self.source_length, HISTORY_BLOCK.value)
        self._rows_per_launch = max(1, self.batch_size * min(self.query_count, MAX_QUERIES_AT_ONCE))

    def write_results(
        self, launch: Launch, operands: Operands, options: AttentionOptions, out: AttentionOutput
    ) -> None:
        query, keys, values, v, center, history, filters, weight = operands
        context, weights, probabilities, carried = out
        scores, sizes = (
            keys.new_empty(self.row_count, self.source_length, dtype=self.accumulator_dtype),
            (self.query_count, self.source_length),
        )
        launch(
            self._scores,
            self.row_count * self._score_blocks,
            (query, keys, v, history, filters, weight, options.lengths, options.present, options.mask, center, scores),
            (*self.query_strides, *self.key_strides, *sizes, self._score_blocks, options.radius, options.scale),
        )
        results = context, None if weights is probabilities else weights, probabilities, carried
        values = keys if values is None else values
        launch(
            self._context,
            self.row_count * self._context_chunks,
            (scores, values, history, options.lengths, options.present, center, options.dropout, *results),
            (*self.value_strides, *sizes, self._context_chunks, compute_gaussian_coefficient(options.sigma)),
        )

    def write_step_gradients(
        self,
        launch: Launch,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        d_strides: Strides,
        out: Gradients,
        workspace: Tensor,
        stages: Sequence[tuple[Launcher, int]] | None = None,
        scratch: Tensor | None = None,
    ) -> None:
        query, keys, values, v, center, history, filters, weight = operands
        values = keys if values is None else values
        padding, sizes = (options.lengths, options.present), (self.query_count, self.source_length)
        d_weights_from_context, d_features, tasks = None, None, self._query_chunks
        if grad_outputs.context is not None:
            d_weights_from_context = keys.new_empty(self.row_count, self.source_length, dtype=self.accumulator_dtype)
        launch(
            self._values,
            self.row_count * (self._value_blocks + 1),
            (query, values, history, *padding, center, grad_outputs.context, workspace, d_weights_from_context),
            (*self.query_strides, *self.value_strides, *d_strides, *sizes, self._value_blocks, options.radius),
        )

        chunk_size, blocks = self._rows_per_launch, self._backward_blocks
        d_query_parts = keys.new_empty(
            chunk_size, blocks, round_up_to_pitch(self.key_width), dtype=self.accumulator_dtype
        )
        if out.history is not None:
            d_features = keys.new_empty(chunk_size, self.source_length, self._shape.block_channels)
            tasks += self._history_blocks
        gaussian = compute_gaussian_coefficient(options.sigma)
        for first in range(0, self.row_count, chunk_size):
            row_count, range_sizes = min(chunk_size, self.row_count - first), (first, *sizes, blocks)
            inputs = query, keys, v, history, filters, weight, *padding, center, options.dropout, probabilities
            grads = d_weights_from_context, grad_outputs.weights, grad_outputs.carried
            launch(
                self._backward,
                row_count * blocks,
                (*inputs, *grads, workspace, d_query_parts, d_features, out.center),
                (*self.query_strides, *self.key_strides, *range_sizes, options.radius, gaussian, options.scale),
            )
            launch(
                self._history,
                row_count * tasks,
                (d_query_parts, d_features, filters, grad_outputs.carried, *padding, out.query, out.history),
                (*range_sizes, tasks),
            )

    def compute_query_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, BackwardWorkspace]:
        gradients, packed = self.compute_step_gradients(operands, options, probabilities, grad_outputs, needs)
        workspace = self.unpack(packed)
        return gradients, workspace._replace(d_context=None) if grad_outputs.context is None else workspace

    def compute_additive_gradients(
        self, workspace: BackwardWorkspace, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad
    ) -> Gradients:
        """Process a few queries at a time, which bounds the scratch, and reduce the partial sums in a fixed order."""
        assert operands.v is not None and operands.filters is not None and operands.location_weight is not None
        assert workspace.history is not None
        keys = copy_dense(operands.keys) if "keys" in self._copied_names else operands.keys
        v, filters, weight = (
            operands.v.contiguous(),
            operands.filters.contiguous(),
            operands.location_weight.contiguous(),
        )
        batch_size, source_length, shape, padding = (
            self.batch_size,
            self.source_length,
            self._shape,
            (options.lengths, options.present),
        )
        convolve = location_config.configure_location_features(self.dtype, shape)
        main = location_config.configure_location_memory_gradients(self.dtype, self.key_width, shape)
        chunk_count = _count_blocks(main, self.key_width, "BLOCK_D")
        to_filters = location_config.configure_filter_gradient(self.dtype, shape, chunk_count)
        parts, filter_parts = (
            batch_size * _count_blocks(main, source_length),
            batch_size * _count_blocks(to_filters, source_length),
        )
        shapes = keys.shape, (parts, self.key_width), (parts, *weight.shape), (filter_parts, *filters.shape)
        d_keys, d_v, d_weight, d_filters = (workspace.d_scores.new_zeros(shape) for shape in shapes)

        total, strides = workspace.d_scores.shape[1], get_workspace_strides(workspace.d_scores)
        scratch_per_query = batch_size * source_length * (shape.block_channels + chunk_count * shape.feature_channels)
        chunk_size = location_config.compute_queries_per_pass(self.dtype, total, keys.numel(), scratch_per_query)
        features = keys.new_empty(batch_size, chunk_size, source_length, shape.block_channels)
        d_features = keys.new_empty(batch_size, chunk_size, chunk_count, source_length, shape.feature_channels)
        for first in range(0, total, chunk_size):
            query_count = min(chunk_size, total - first)
            d_scores, query, history = (
                x.narrow(1, first, query_count) for x in (workspace.d_scores, workspace.query, workspace.history)
            )
            numbers = *strides, query_count, source_length
            convolve(
                batch_size * query_count * _count_blocks(convolve, source_length),
                (history, filters, *padding, features),
                numbers,
            )
            main(
                parts * chunk_count,
                (keys, v, weight, *padding, d_scores, query, features, d_keys, d_v, d_weight, d_features),
                (*self.key_strides, *numbers),
            )
            programs = filter_parts * _count_blocks(to_filters, shape.taps, "BLOCK_TAPS")
            to_filters(programs, (history, d_features, *padding, d_filters), numbers)
        d_v, d_weight, d_filters = (part.sum(0).to(self.dtype) for part in (d_v, d_weight, d_filters))
        return Gradients(keys=d_keys.to(self.dtype), v=d_v, filters=d_filters, location_weight=d_weight)
