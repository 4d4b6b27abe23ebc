"""The plan in which each program handles one query: kernels/step.py."""

from ...core.options import AttentionOptions
from ...kernels import config, step_config
from ..interface import AttentionOutput, Operands
from .layout import Layout, round_up_to_pitch
from .plan import KernelPlan, compute_gaussian_coefficient
from .replay import Launch

MAX_DOT_QUERIES, MAX_ADDITIVE_QUERIES = 8, 16  # beyond these, a tile of queries is cheaper


def is_step_layout(layout: Layout) -> bool:
    _, source_length, key_width = layout.key_shape
    few_queries = layout.query_count <= (MAX_ADDITIVE_QUERIES if layout.additive else MAX_DOT_QUERIES)
    narrow_window = layout.visited_length <= config.MAX_SHORT_SOURCE < source_length
    return (few_queries or narrow_window) and step_config.can_hold_rows(layout.dtype, key_width, layout.value_width)


class StepPlan(KernelPlan):
    needs_stored_scores = True

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._forward = step_config.configure_step_forward(
            self.dtype, self.key_width, self.value_width, self.occupancy_hint
        )
        self._reduce_splits = step_config.configure_reduce_splits(self.value_width, self.occupancy_hint)
        self._part_width = round_up_to_pitch(self.value_width + 2)
        self._program_count, self._sizes = (
            self.row_count * self.splits,
            (self.query_count, self.source_length, self.splits),
        )
        self._numbers = *self.strides, *self._sizes

    def write_results(
        self, launch: Launch, operands: Operands, options: AttentionOptions, out: AttentionOutput
    ) -> None:
        (query, keys, values, v, center, _, _, _), (context, weights, probabilities, _) = operands, out
        lengths, present, mask, dropout = options.lengths, options.present, options.mask, options.dropout
        radius, sigma, scale = options.radius, options.sigma, options.scale
        weights, gaussian = None if weights is probabilities else weights, compute_gaussian_coefficient(sigma)
        parts = (
            keys.new_empty(self._program_count, self._part_width, dtype=self.accumulator_dtype)
            if self.splits > 1
            else None
        )
        launch(
            self._forward,
            self._program_count,
            (query, keys, values, v, lengths, present, mask, center, dropout, context, weights, probabilities, parts),
            self._numbers + (radius, gaussian, scale),
        )
        if parts is not None:
            tensors = parts, lengths, center, dropout, context, weights, probabilities
            launch(
                self._reduce_splits,
                self.row_count * self.occupancy_hint.programs,
                tensors,
                (*self._sizes, radius, gaussian),
            )
