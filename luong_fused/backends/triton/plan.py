"""The base class of the Triton plans: shapes, allocation, replays, and the gradients of the memory."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from ...core.named_tuples import get_constructor
from ...core.options import AttentionOptions, get_accumulator_dtype
from ...kernels import config, sequence_config, step_config
from ...kernels.launch import Launcher, get_sm_count
from ...kernels.workspace import compute_field_offsets
from ..interface import AttentionOutput, BackwardWorkspace, Gradients, GradOutputs, NeedsInputGrad, Operands
from .layout import (
    Layout,
    Strides,
    ceil_div,
    compute_copy_strides,
    compute_kernel_strides,
    copy_dense,
    get_strides,
    get_workspace_strides,
    make_readable,
    round_up_to_pitch,
)
from .replay import Launch, Replay, ReplayCache, Tensors

MAX_ADDITIVE_SPLITS = 8  # each split holds a whole d_query

_get_field_offsets = config.cache_results(compute_field_offsets)  # Triton's constexpr arithmetic is slow
_make_output, _make_gradients = get_constructor(AttentionOutput), get_constructor(Gradients)
_make_workspace = get_constructor(BackwardWorkspace)


def compute_gaussian_coefficient(sigma: float) -> float:
    """Return 1 / (2 sigma²), or 0 for a window without a Gaussian."""
    return 0.5 / sigma**2 if sigma else 0.0


class KernelPlan:
    """A subclass supplies `write_results`. kernels/workspace.py defines the layout of a backward workspace."""

    needs_stored_scores = False  # whether the kernels compute the weights in the buffer of the probabilities
    # A specialized plan keeps the replays of its calls, so that a repeat does not look them up.
    _is_specialized = False
    _forward_replay: Replay | None = None
    _backward_replay: Replay | None = None

    def __init__(self, layout: Layout, aligned_query: bool = False) -> None:
        self.layout, self.dtype, self.accumulator_dtype = layout, layout.dtype, get_accumulator_dtype(layout.dtype)
        (self.batch_size, self.source_length, self.key_width), self.value_width = layout.key_shape, layout.value_width
        self.query_count, self.row_count = layout.query_count, self.batch_size * layout.query_count
        self.query_shape = tuple(layout.query_shape)
        self.context_shape = (*self.query_shape[:-1], self.value_width)
        self.weights_shape = (*self.query_shape[:-1], self.source_length)
        self.pitch = round_up_to_pitch(self.source_length)
        channels = 0 if layout.location is None else layout.location.history_channels
        offsets = _get_field_offsets(self.source_length, self.key_width, self.value_width, channels)
        query_end, d_context_end = offsets.query + self.key_width, offsets.d_context + self.value_width
        edges = (
            offsets.weights,
            offsets.d_scores,
            offsets.query,
            query_end,
            offsets.d_context,
            d_context_end,
            offsets.history,
            offsets.end,
        )
        self._field_widths = tuple(end - start for start, end in itertools.pairwise(edges))
        self.workspace_shape = self.batch_size, self.query_count, offsets.end
        self._short_workspace_shape = self.batch_size, self.query_count, _get_field_offsets(self.source_length).end

        # Where the kernels cannot read an operand in place, these are the strides of its copy.
        in_place = {
            "query": compute_kernel_strides(layout.query_strides, self.key_width, aligned_query),
            "keys": compute_kernel_strides(layout.key_strides, self.key_width, True),
            "values": compute_kernel_strides(layout.value_strides, self.value_width, True),
        }
        self._copied_names = [name for name, strides in in_place.items() if strides is None]
        if layout.has_strided_parameters:
            self._copied_names += "v", "history", "filters", "location_weight"
        query_strides = in_place["query"] and compute_kernel_strides(layout.query_strides, self.key_width, False)
        self.query_strides = query_strides or compute_copy_strides(self.query_shape, False)
        self.key_strides = in_place["keys"] or compute_copy_strides(layout.key_shape, True)
        self.value_strides = in_place["values"] or compute_copy_strides(
            (self.batch_size, self.source_length, self.value_width), True
        )
        self.strides = (*self.query_strides, *self.key_strides, *self.value_strides)

        sm_count = get_sm_count(layout.device)
        sizes = self.row_count, layout.visited_length, sm_count
        self.splits, self.occupancy_hint = (
            step_config.compute_bucket_splits(*sizes, layout.row_bucket)
            if layout.row_bucket
            else step_config.compute_num_splits(*sizes)
        )
        self.extent = (
            sequence_config.get_bucket_extent(self.source_length)
            if layout.row_bucket
            else sequence_config.compute_extent(
                self.dtype, layout.additive, self.batch_size, self.query_count, self.source_length, sm_count
            )
        )
        self._needs_aligned_rows, self._replays = aligned_query, ReplayCache()
        # The keys' gradient reads the query with vector loads, and a replay cannot copy it for that.
        is_query_aligned = (
            "query" in self._copied_names
            or compute_kernel_strides(layout.query_strides, self.key_width, True) is not None
        )
        self._is_backward_replayable = is_query_aligned and not layout.additive and self.value_width > 0
        self._additive_configs: dict[bool, tuple[Launcher, int]] = {}

    def specialize(self) -> Self:
        plan = object.__new__(type(self))
        plan.__dict__.update(self.__dict__, _is_specialized=True, _forward_replay=None, _backward_replay=None)
        return plan

    def _configure_step_backward(self, is_packed: bool, stage: step_config.Stage) -> Launcher:
        return step_config.configure_step_backward(
            self.dtype, self.key_width, self.value_width, self.layout.additive, is_packed, stage, self.occupancy_hint
        )

    def _configure_backward_stages(self, is_packed: bool) -> list[tuple[Launcher, int]]:
        """Return the launchers of the kernel step_backward, each with its number of programs for one row."""
        if self.splits == 1:
            return [(self._configure_step_backward(is_packed, "all"), 1)]
        rest = self._configure_step_backward(is_packed, "after values")
        chunks = max(1, ceil_div(self.key_width, rest.get_size("BLOCK_D")))
        return [(self._configure_step_backward(False, "values"), self.splits), (rest, chunks)]

    def _copy_unreadable_operands(self, operands: Operands) -> Operands:
        """Copy the operands that the kernels cannot read in place."""
        copies = {
            name: copy_dense(tensor) for name in self._copied_names if (tensor := getattr(operands, name)) is not None
        }
        return operands._replace(**copies)

    def write_results(
        self, launch: Launch, operands: Operands, options: AttentionOptions, out: AttentionOutput
    ) -> None:
        raise NotImplementedError

    def attend(
        self, operands: Operands, options: AttentionOptions, need_weights: bool, need_probabilities: bool
    ) -> AttentionOutput:
        operands = self._copy_unreadable_operands(operands) if self._copied_names else operands
        inputs = *operands, options.lengths, options.present, options.mask, options.dropout
        outputs = None if self._forward_replay is None else self._forward_replay(inputs)
        if outputs is None:
            key = "forward", need_weights, need_probabilities, options.radius, options.sigma, options.scale
            args = operands, options, need_weights, need_probabilities
            outputs, replay = self._replays.run(self._compute_results, args, inputs, *key)
            if self._is_specialized:
                self._forward_replay = replay
        return _make_output(outputs)

    def _compute_results(
        self,
        launch: Launch,
        operands: Operands,
        options: AttentionOptions,
        need_weights: bool,
        need_probabilities: bool,
    ) -> AttentionOutput:
        query, probabilities, carried = operands.query, None, None
        weights = query.new_empty(*self.weights_shape) if need_weights else None
        if (
            need_weights
            and self.dtype is self.accumulator_dtype
            and operands.center is None
            and options.dropout is None
        ):
            probabilities = weights
        elif need_probabilities or (need_weights and self.needs_stored_scores):
            probabilities = query.new_empty(*self.weights_shape, dtype=self.accumulator_dtype)
        if options.carry and operands.history is not None:
            carried = query.new_empty(*operands.history.shape, dtype=self.accumulator_dtype)
        out = _make_output((query.new_empty(*self.context_shape), weights, probabilities, carried))
        self.write_results(launch, operands, options, out)
        return out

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
        """Launch `stages` of the kernel step_backward: by default all, which fill a packed `workspace`.

        d_strides: the strides of d_context.
        scratch: a short workspace that holds d_context · values, for stages that do not compute it.
        """
        query, keys, values, v, center, _, _, _ = operands
        stages = stages or self._configure_backward_stages(True)
        tensors = (
            query, keys, keys if values is None else values, v, options.lengths, options.present, center,
            options.dropout, probabilities, grad_outputs.context, grad_outputs.weights, workspace, out.query,
            out.center, self._allocate_scores(keys) if len(stages) > 1 else scratch,
        )  # fmt: skip
        radius, gaussian, scale = options.radius, compute_gaussian_coefficient(options.sigma), options.scale
        for launcher, splits in stages:
            numbers = *self.strides, *d_strides, self.query_count, self.source_length, splits, radius, gaussian, scale
            launch(launcher, self.row_count * splits, tensors, numbers)

    def _allocate_gradients(self, operands: Operands, needs: NeedsInputGrad) -> Gradients:
        """Allocate the per-query gradients that `needs` asks for."""
        query, _, _, _, center, history, _, _ = operands
        d_query = query.new_empty(*self.query_shape) if needs.query else None
        d_center = center.new_empty(center.shape) if center is not None and needs.center else None
        d_history = history.new_empty(history.shape) if history is not None and needs.history else None
        return _make_gradients((d_query, None, None, None, d_center, d_history, None, None))

    def _run_backward(
        self,
        function: Callable[..., Tensors],
        aligned: bool,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> Tensors:
        """Run or replay `function` on readable arguments and the strides of d_context, in stride units if `aligned`.

        A specialized plan must always be given the same `function`.
        """
        operands = self._copy_unreadable_operands(operands) if self._copied_names else operands
        inputs = *operands, options.lengths, options.present, options.dropout, probabilities
        if self._backward_replay is not None and (outputs := self._backward_replay(inputs + grad_outputs)) is not None:
            return outputs
        d_context, d_weights, d_carried = grad_outputs
        d_context = None if d_context is None or not self.value_width else make_readable(d_context, aligned)
        d_weights = None if d_weights is None else d_weights.contiguous()
        d_carried = None if d_carried is None else d_carried.contiguous()
        readable_grads = GradOutputs(d_context, d_weights, d_carried)
        d_strides = (0, 0) if d_context is None else get_strides(d_context, aligned)
        key = function.__name__, needs, d_strides, options.radius, options.sigma, options.scale
        args = operands, options, probabilities, readable_grads, needs, d_strides
        outputs, replay = self._replays.run(function, args, inputs + readable_grads, *key)
        if self._is_specialized and all(map(operator.is_, readable_grads, grad_outputs)):
            self._backward_replay = replay
        return outputs

    def run_gradients(
        self,
        compute: Callable[..., Gradients],
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> Gradients:
        """Only the dot score's backward pass is one replay: the others also reduce partial sums in PyTorch."""
        if not self._is_backward_replayable:
            return compute(self, operands, options, probabilities, grad_outputs, needs)

        def compute_dot_gradients(launch: Launch, *args: object) -> Gradients:
            plan = self.specialize()
            plan._replays, plan._copied_names, (*compute_args, _d_strides) = ReplayCache(launch), [], args
            return compute(plan, *compute_args)

        args = operands, options, probabilities, grad_outputs, needs
        return _make_gradients(self._run_backward(compute_dot_gradients, True, *args))

    def compute_step_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, Tensor]:
        packed, *gradients = self._run_backward(
            self._launch_step_gradients, False, operands, options, probabilities, grad_outputs, needs
        )
        assert packed is not None
        return _make_gradients(gradients), packed

    def _launch_step_gradients(
        self,
        launch: Launch,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
        d_strides: Strides,
    ) -> Tensors:
        out, packed = self._allocate_gradients(operands, needs), probabilities.new_empty(*self.workspace_shape)
        self.write_step_gradients(launch, operands, options, probabilities, grad_outputs, d_strides, out, packed)
        return packed, *out

    def compute_query_gradients(
        self,
        operands: Operands,
        options: AttentionOptions,
        probabilities: Tensor,
        grad_outputs: GradOutputs,
        needs: NeedsInputGrad,
    ) -> tuple[Gradients, BackwardWorkspace]:
        args = self._needs_aligned_rows, operands, options, probabilities, grad_outputs, needs
        scores, *gradients = self._run_backward(self._launch_query_gradients, *args)
        assert scores is not None
        weights, d_scores = scores.unsafe_split_with_sizes(self._field_widths[:2], 2)
        return _make_gradients(gradients), _make_workspace(
            (weights, d_scores, operands.query, grad_outputs.context, None)
        )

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
        """Return the short workspace, and then the `Gradients`."""
        out, scores, stages = (
            self._allocate_gradients(operands, needs),
            self._allocate_scores(probabilities),
            self._configure_backward_stages(False),
        )
        self.write_step_gradients(
            launch, operands, options, probabilities, grad_outputs, d_strides, out, scores, stages
        )
        return scores, *out

    def _allocate_scores(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a short workspace, which has only the weights and d_scores."""
        return like.new_empty(*self._short_workspace_shape, dtype=dtype or self.accumulator_dtype)

    def unpack(self, packed: Tensor) -> BackwardWorkspace:
        weights, d_scores, query, _, d_context, _, history = packed.split_with_sizes(self._field_widths, 2)
        return BackwardWorkspace(weights, d_scores, query, d_context, history)

    def sum_transposed_products(
        self, pairs: Sequence[tuple[Tensor, Tensor]], options: AttentionOptions, dtype: torch.dtype
    ) -> Tensor:
        inputs: list[Tensor | None] = []
        for left, right in pairs:
            inputs += left, make_readable(right)
        key = dtype, pairs[0][0].shape, pairs[0][1].shape, *map(Tensor.stride, inputs)  # type: ignore[arg-type]
        args = options.lengths, dtype, *inputs
        (out,), _ = self._replays.run(self._launch_transposed_products, args, (options.lengths, *inputs), *key)
        assert out is not None
        return out

    def _launch_transposed_products(
        self,
        launch: Launch,
        lengths: Tensor | None,
        dtype: torch.dtype,
        left: Tensor,
        right: Tensor,
        second_left: Tensor | None = None,
        second_right: Tensor | None = None,
    ) -> Tensors:
        width, second_strides = right.shape[-1], (0, 0) if second_right is None else get_strides(second_right)
        out = right.new_empty(self.batch_size, self.source_length, width, dtype=dtype)
        launcher = sequence_config.configure_memory_gradient(dtype, left.dtype, width, self.extent)
        blocks = ceil_div(self.source_length, launcher.get_size("BLOCK_S")) * ceil_div(
            width, launcher.get_size("BLOCK_D")
        )
        numbers = *get_workspace_strides(left), *get_strides(right), *second_strides, left.shape[1], self.source_length
        launch(launcher, self.batch_size * blocks, (left, right, second_left, second_right, lengths, out), numbers)
        return (out,)

    def compute_additive_gradients(
        self, workspace: BackwardWorkspace, operands: Operands, options: AttentionOptions, needs: NeedsInputGrad
    ) -> Gradients:
        """Compute them in one launch, and reduce the partial sums in a fixed order."""
        assert operands.v is not None
        d_scores, keys, query = (
            workspace.d_scores,
            make_readable(operands.keys, False),
            make_readable(workspace.query, False),
        )
        launcher, split_count = self._configure_additive_backward(needs.query)
        d_query = None
        if needs.query:
            d_query = d_scores.new_zeros(self.batch_size, split_count, d_scores.shape[1], self.key_width)
        inputs = keys, query, operands.v.contiguous(), d_scores, options.lengths, options.present, d_query
        key = "additive", needs.keys, d_scores.shape, *map(Tensor.stride, (keys, query, d_scores))
        args = launcher, split_count, needs.keys, inputs
        (d_keys, d_v), _ = self._replays.run(self._launch_additive_gradients, args, inputs, *key)
        assert d_v is not None
        d_v = d_v.sum(0)
        if d_query is not None:
            d_query = (d_query if split_count == 1 else d_query.sum(1)).view(self.query_shape)
        if self.dtype is not self.accumulator_dtype:
            d_query, d_v = None if d_query is None else d_query.to(self.dtype), d_v.to(self.dtype)
        return Gradients(d_query, d_keys, None, d_v)

    def _configure_additive_backward(self, needs_query: bool) -> tuple[Launcher, int]:
        """Return the launcher, and the number of splits along S."""
        if needs_query not in self._additive_configs:
            launcher = sequence_config.configure_additive_backward(self.dtype, self.key_width, needs_query)
            programs = self.batch_size * ceil_div(self.key_width, launcher.get_size("BLOCK_D"))
            # Sixteen warps on each SM hide the latency of the loads.
            splits = ceil_div(16 * get_sm_count(self.layout.device), max(1, programs * launcher.warps))
            max_splits = min(ceil_div(self.source_length, launcher.get_size("BLOCK_S")), MAX_ADDITIVE_SPLITS)
            self._additive_configs[needs_query] = launcher, max(1, min(splits, max_splits))
        return self._additive_configs[needs_query]

    def _launch_additive_gradients(
        self, launch: Launch, launcher: Launcher, split_count: int, needs_keys: bool, inputs: tuple[Tensor, ...]
    ) -> Tensors:
        keys, query, _, d_scores, _, _, _ = inputs
        d_keys = keys.new_empty(*keys.shape) if needs_keys else None
        d_v = d_scores.new_empty(self.batch_size * split_count, self.key_width)
        programs = self.batch_size * ceil_div(self.key_width, launcher.get_size("BLOCK_D")) * split_count
        strides = *get_strides(keys, False), *get_strides(query, False), *get_workspace_strides(d_scores)
        launch(
            launcher, programs, (*inputs, d_keys, d_v), (*strides, d_scores.shape[1], self.source_length, split_count)
        )
        return d_keys, d_v
