"""The plan in which each program handles a block of queries: kernels/sequence.py."""

from torch import Tensor

from ...core.options import AttentionOptions
from ...kernels import sequence_config
from ...kernels.launch import Launcher, get_sm_count
from ...kernels.tiles import get_stride_unit
from ..interface import AttentionOutput, GradOutputs, NeedsInputGrad, Operands
from .layout import ALIGNMENT, Layout, Strides, ceil_div
from .plan import KernelPlan, compute_gaussian_coefficient
from .replay import Launch, Tensors


def _convert_to_stride_units(strides: Strides, width: int) -> Strides:
    return strides[0] // get_stride_unit(width), strides[1] // get_stride_unit(width)


class SequencePlan(KernelPlan):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, aligned_query=True)
        self._query_units = _convert_to_stride_units(self.query_strides, self.key_width)
        # The dot score's workspace only enters GEMMs, which round it to the inputs' dtype in any case. The shortest
        # sources keep a step's dtype, and so share its compiled `memory_gradient`.
        is_rounded = not layout.additive and self.extent.n_keys > sequence_config.MIN_BLOCK_S
        self._scores_dtype = self.dtype if is_rounded else self.accumulator_dtype

    def _configure(self, is_backward: bool, is_plain: bool) -> tuple[Launcher, int]:
        """Return the launcher that computes the scores or their gradient, and its number of splits."""
        extent, widths = self.extent._replace(is_plain=is_plain), (self.key_width, self.value_width)
        if is_backward:
            launcher = sequence_config.configure_sequence_backward(self.dtype, *widths, extent)
        else:
            launcher = sequence_config.configure_sequence_forward(self.dtype, *widths, self.layout.additive, extent)
        return launcher, self._count_splits(launcher, self.key_width if is_backward else self.value_width)

    def _count_programs(self, launcher: Launcher, size: int, block: str) -> int:
        """Count one program for each block of queries and each `block` of `size`."""
        query_blocks = ceil_div(self.query_count, launcher.get_size("BLOCK_T"))
        return self.batch_size * query_blocks * ceil_div(size, launcher.get_size(block))

    def _count_splits(self, launcher: Launcher, width: int) -> int:
        """Return the splits of the second GEMM along `width`. On a short source, idle SMs repeat the first GEMM."""
        if self.layout.additive or not self.extent.is_short:
            return 1
        idle = get_sm_count(self.layout.device) // max(1, self._count_programs(launcher, self.source_length, "BLOCK_S"))
        return max(1, min(idle, ceil_div(width, launcher.get_size("BLOCK_D"))))

    def _launch_exponentials(
        self,
        launch: Launch,
        rows: Tensor,
        strides: Strides,
        row_count: int,
        block: int,
        options: AttentionOptions,
        like: Tensor,
        padded_width: int,
    ) -> Tensor:
        tile_count = self.batch_size * ceil_div(row_count, block)
        factors = like.new_empty(tile_count, padded_width, block, dtype=self.accumulator_dtype)
        launcher = sequence_config.configure_exponentials(self.key_width, padded_width, block)
        programs = tile_count * ceil_div(padded_width, launcher.get_size("BLOCK_D"))
        launch(launcher, programs, (rows, factors, options.lengths, options.present), (*strides, row_count))
        return factors

    def _launch_weighted_sum(
        self, launch: Launch, weights: Tensor, memory: Tensor, strides: Strides, options: AttentionOptions, out: Tensor
    ) -> None:
        launcher = sequence_config.configure_weighted_sum(self.dtype, memory.shape[2], self.extent)
        launch(
            launcher,
            self._count_programs(launcher, memory.shape[2], "BLOCK_D"),
            (weights, memory, options.lengths, options.present, out),
            (weights.stride(1) // ALIGNMENT, *strides, self.query_count, self.source_length),
        )

    def write_results(
        self, launch: Launch, operands: Operands, options: AttentionOptions, out: AttentionOutput
    ) -> None:
        (query, keys, values, v, center, _, _, _), (context, weights, probabilities, _) = operands, out
        values, weights = keys if values is None else values, None if weights is probabilities else weights
        forward, split_count = self._configure(False, options.mask is options.dropout is center is None)
        gaussian = compute_gaussian_coefficient(options.sigma)
        factors: tuple[Tensor | None, Tensor | None] = None, None
        if v is not None:
            query_block, key_block = forward.get_size("BLOCK_T"), forward.get_size("BLOCK_S")
            width = forward.get_size("PADDED_WIDTH")
            factors = (
                self._launch_exponentials(
                    launch, query, self._query_units, self.query_count, query_block, AttentionOptions(), keys, width
                ),
                self._launch_exponentials(
                    launch, keys, self.key_strides, self.source_length, key_block, options, keys, width
                ),
            )
        scratch = (
            None
            if self.extent.is_short
            else keys.new_empty(self.batch_size, self.query_count, self.pitch, dtype=self.accumulator_dtype)
        )
        results = (context, weights, probabilities, None) if self.extent.is_short else (None, None, None, scratch)
        strides = *self._query_units, *self.key_strides, *self.value_strides
        masks = options.lengths, options.present, options.mask, center, options.dropout
        launch(
            forward,
            self._count_programs(forward, self.source_length, "BLOCK_S") * split_count,
            (query, keys, values, v, *factors, *masks, *results),
            (*strides, self.query_count, self.source_length, split_count, options.radius, gaussian, options.scale),
        )
        if scratch is not None:
            padded_weights = keys.new_empty(*scratch.shape)
            tensors = scratch, center, options.dropout, weights, probabilities, padded_weights
            launch(sequence_config.configure_row_softmax(), self.row_count, tensors, (self.source_length, gaussian))
            self._launch_weighted_sum(launch, padded_weights, values, self.value_strides, options, context)

    def _launch_query_gradients(
        self,
        launch: Launch,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
        d_strides: Strides,
    ) -> Tensors:
        """The additive d_query is left to the pass that computes the same tanh for d_keys."""
        out = self._allocate_gradients(operands, needs._replace(query=False) if self.layout.additive else needs)
        scores = self._allocate_scores(probabilities, self._scores_dtype)
        keys, values = operands.keys, operands.keys if operands.values is None else operands.values
        backward, split_count = self._configure(
            True, grad_outputs.weights is options.dropout is operands.center is None
        )
        programs, sizes = (
            self._count_programs(backward, self.source_length, "BLOCK_S"),
            (self.query_count, self.source_length),
        )
        if self.extent.is_short:
            tensors = keys, values, options.lengths, options.present, operands.center, options.dropout, probabilities
            numbers = split_count, compute_gaussian_coefficient(options.sigma), options.scale
            launch(
                backward,
                programs * split_count,
                (*tensors, grad_outputs.context, grad_outputs.weights, scores, out.query, out.center),
                (*self.key_strides, *self.value_strides, *d_strides, *sizes, *numbers),
            )
            return scores, *out
        scratch = None if scores.dtype is self.accumulator_dtype else self._allocate_scores(probabilities)
        launch(
            backward,
            0 if grad_outputs.context is None else programs,
            (grad_outputs.context, values, options.lengths, options.present, scores if scratch is None else scratch),
            (*d_strides, *self.value_strides, *sizes),
        )
        softmax = [(self._configure_step_backward(False, "softmax"), 1)]  # which does not read the context's gradient
        self.write_step_gradients(
            launch, operands, options, probabilities, grad_outputs, (0, 0), out, scores, softmax, scratch
        )
        if out.query is not None:
            d_scores = scores.narrow(2, self._field_widths[0], self._field_widths[1])
            self._launch_weighted_sum(launch, d_scores, keys, self.key_strides, options, out.query)
        return scores, *out
