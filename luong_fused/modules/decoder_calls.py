"""The calls that `AttentionDecoder` and the result of `create_decoder` share: the whole loop, `unroll` and `bind`."""

import copy
from collections.abc import Callable
from numbers import Integral
from typing import Self, cast

from torch import Tensor

from ..attention.functional import document_keywords
from ..attention.memory_batch import MemoryBatch
from ..core import arguments
from ..core.arguments import CallOptions, Indices, Integers
from ..core.fallback_log import log_fallback
from ..core.options import Window
from ..decoding.inputs import DecoderInputs, DecoderOutput, check_inputs, infer_sizes
from ..decoding.preparation import select_last_output
from ..decoding.run import run_decoder
from ..decoding.search_device import LoopCall
from ..decoding.state import DecoderState, GivenState
from ..decoding.unroll import NextInput, unroll_decoder
from .cells import count_cells
from .decoder_binding import DecoderBinding, DecoderParts
from .decoder_state import check_position, convert_state, flatten_state, unflatten_state

type DecoderResults = tuple[Tensor, Tensor | None, DecoderState]


def _add_state(binding: DecoderBinding, state: GivenState, time_axis: int | None) -> tuple[DecoderInputs, int | Tensor]:
    """Return the call without its inputs, and the position of its first step."""
    if state is None:
        return binding.create_inputs(time_axis, 0).add_tensors({}), 0
    cells = binding.decoder._get_cells()
    state = convert_state(state, cells)
    call = binding.create_inputs(time_axis, state.position)
    feedback = "nothing" if call.config.attends_first else call.config.feedback
    tensors = flatten_state(state, count_cells(cells), feedback, bool(call.options.carry))
    return call.add_tensors(tensors), state.position


def _create_results(
    decoder: DecoderParts,
    call: DecoderInputs,
    result: DecoderOutput,
    position: int | Tensor,
    copies_output: bool = True,
) -> DecoderResults:
    outputs, axis = result.outputs, call.config.time_axis
    step_count = 1 if axis is None else outputs.shape[axis]
    if (local := decoder._get_local_attention()) is not None and local.alignment == "monotonic":
        position = position + call.tensors.get("input_lengths", step_count)
    if call.config.feedback == "output" and not copies_output:
        output: Tensor | None = outputs
    else:
        output = (
            select_last_output(call, outputs) if copies_output and (step_count or "output" in call.tensors) else None
        )
    return outputs, result.weights, unflatten_state(result.state, output, position)


def _run_call(
    binding: DecoderBinding,
    inputs: Tensor,
    state: GivenState,
    time_axis: int | None,
    mask: Tensor | None = None,
    input_lengths: Integers | None = None,
    copies_output: bool = True,
) -> DecoderResults:
    call, position = _add_state(binding, state, time_axis)
    call.tensors["inputs"] = inputs
    if mask is not None or input_lengths is not None or type(position) is not int or binding.has_step_options():
        if not isinstance(inputs, Tensor) or (time_axis is not None and inputs.dim() != 3) or inputs.dim() < 2:
            check_inputs(call)  # which raises
        check_position(position, inputs.shape[:-1] if time_axis is None else (inputs.shape[1 - time_axis],))
        if input_lengths is not None:
            steps = inputs if time_axis else inputs.transpose(0, 1)
            call.tensors["input_lengths"] = arguments.convert_input_lengths(input_lengths, steps)
        if mask is not None or binding.has_step_options():
            query_count = (
                inputs.shape[time_axis] if time_axis is not None else inputs.shape[1] if inputs.dim() > 2 else 1
            )
            call = binding.add_step_options(call, query_count, position, mask)
    return _create_results(binding.decoder, call, run_decoder(call), position, copies_output)


class DecoderCalls(DecoderParts):
    def _bind_for_single_call(self, memory: Tensor, call_options: CallOptions, is_one_step: bool) -> DecoderBinding:
        mask, is_local = call_options.mask, is_one_step and self._get_local_attention() is not None
        if not (is_one_step and isinstance(mask, Tensor) and mask.dim() == 3 and (is_local or self._get_history())):
            return DecoderBinding(self, MemoryBatch(memory, call_options, self.batch_first, is_single_call=True))
        # A mask of [B, 1, S] could be padding or that step's row, and these layers treat the two differently.
        has_padding = call_options.lengths is not None or call_options.key_padding_mask is not None
        if is_local and mask.shape[1] == 1 and not (has_padding or hasattr(mask, "is_step_mask")):
            raise ValueError(
                f"mask of shape {list(mask.shape)} is ambiguous in a call of one step, and a local layer's window "
                "depends on its meaning: pass padding as a mask of [B, S], or pass lengths or key_padding_mask as well "
                "to make this mask the step's own row"
            )
        # It is then that step's row, which hides no history and moves no window.
        call_options = call_options._replace(mask=arguments.mark_step_mask(mask))
        checked = MemoryBatch(memory, call_options, self.batch_first)
        assert checked.options.mask is not None
        # But it may have been meant as padding, where NaN must reach nothing.
        visible, values = checked.convert_layout(checked.options.mask.any(1).unsqueeze(2)), checked.values
        call_options = call_options._replace(values=None if values is None else values.where(visible, 0))
        batch = MemoryBatch(memory.where(visible, 0), call_options, self.batch_first, is_single_call=True)
        return DecoderBinding(self, batch)

    def _create_bypass(self) -> Callable[[], bool] | None:
        """Return a function that says whether a bound step may skip the decoder's own call; None if it always may."""
        return None

    @document_keywords
    def forward(
        self,
        inputs: Tensor,
        memory: Tensor,
        state: GivenState = None,
        values: Tensor | None = None,
        lengths: Integers | None = None,
        mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        scale: float = 1.0,
        need_weights: bool = True,
        window: Window | None = None,
        dropout_p: float | None = None,
        input_lengths: Integers | None = None,
    ) -> DecoderResults:
        """Outputs, [B, T, O], weights, [B, T, S], and the last state, for `inputs`, [B, T, E], and `memory`, [B, S, M].

        `state` is the state before the first step; None stands for zeros. One step of a beam is [B, 1, beam, E].
        Past its entry in `input_lengths`, [B], a row gives zeros and keeps its state.
        """
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        arguments.check_tensor("inputs", inputs)
        axis = int(self.batch_first)
        is_one_step = mask is not None and inputs.dim() > 2 and inputs.shape[axis] == 1
        binding = self._bind_for_single_call(memory, call_options, is_one_step)
        if inputs.dim() != 4:
            return _run_call(binding, inputs, state, axis, None, input_lengths)
        if input_lengths is not None:
            raise ValueError(f"input_lengths needs inputs with three axes, got a beam's {list(inputs.shape)}")
        if inputs.shape[axis] != 1:
            raise ValueError(f"inputs of a beam must have one step on axis {axis}, got the shape {list(inputs.shape)}")
        output, weights, state = _run_call(binding, inputs.squeeze(axis), state, None)
        return output.unsqueeze(axis), None if weights is None else weights.unsqueeze(1), state

    @document_keywords
    def unroll(
        self,
        first_input: Tensor,
        memory: Tensor,
        next_input: NextInput,
        steps: int,
        state: GivenState = None,
        *,
        values: Tensor | None = None,
        lengths: Integers | None = None,
        mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        scale: float = 1.0,
        need_weights: bool = True,
        window: Window | None = None,
        dropout_p: float | None = None,
    ) -> DecoderResults:
        """As the ordinary call, for at most `steps` steps whose inputs follow from the outputs before them.

        `first_input` is [B, E]. `next_input(t, output)` gets step t's output, [B, O], detached, and returns the input
        of the next step, or None to stop. It is not called after the last step. What it returns gets its gradient.
        """
        if not callable(next_input):
            raise TypeError(f"next_input must be a function of (t, output), got {type(next_input).__name__}")
        if not isinstance(steps, Integral) or isinstance(steps, bool) or steps < 0:
            raise ValueError(f"steps must be an integer, 0 or more, got {steps!r}")
        if isinstance(window, Window) and isinstance(window.center, Tensor):  # `next_input` may write to the centres
            window = Window(window.center.clone(), window.radius, window.sigma)
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        binding, axis = self._bind_for_single_call(memory, call_options, steps == 1), int(self.batch_first)
        call, position = _add_state(binding, state, axis)
        rows = (call.memory.shape[0],)
        arguments.check_operand("first_input", first_input, call.memory, (*rows, infer_sizes(call).input))
        if not steps:
            return _run_call(binding, first_input.unsqueeze(axis).narrow(axis, 0, 0), state, axis)
        check_position(position, rows)

        def add_segment_options(segment: DecoderInputs, indices: range) -> DecoderInputs:
            start, segment_window = position + indices.start, window
            if segment.modules is not None:
                segment = segment._replace(modules=binding.create_modules(start))
            if not binding.has_step_options():
                return segment
            if (all_masks := segment.options.mask) is not None:
                arguments.check_mask_rows(all_masks, steps)
                segment_mask = all_masks.expand(-1, steps, -1)[:, indices.start : indices.stop].contiguous()
                segment = segment._replace(options=segment.options._replace(mask=segment_mask))
            if isinstance(window, Window) and isinstance(window.center, Tensor) and window.center.dim() == 2:
                arguments.check_operand("window.center", window.center, window.center, (*rows, steps))
                segment_window = window._replace(center=window.center[:, indices.start : indices.stop])
            return binding.add_step_options(segment, len(indices), start, None, segment_window)

        result = unroll_decoder(call, first_input, next_input, int(steps), add_segment_options)
        return _create_results(self, call, result, position)

    @document_keywords
    def bind(
        self,
        memory: Tensor,
        *,
        values: Tensor | None = None,
        lengths: Integers | None = None,
        mask: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        scale: float = 1.0,
        need_weights: bool = True,
        window: Window | None = None,
        dropout_p: float | None = None,
    ) -> "DecoderStep":
        """Project `memory` once, and return the step to call with each input, for a search of your own."""
        call_options = CallOptions(values, lengths, mask, key_padding_mask, scale, need_weights, window, dropout_p)
        return DecoderStep(self, MemoryBatch(memory, call_options, self.batch_first))


class DecoderStep:
    """What a decoder's `bind` returns. It keeps no state of its own."""

    def __init__(self, decoder: DecoderCalls, memory_batch: MemoryBatch) -> None:
        decoder._create_config(memory_batch, None)  # which checks the memory's width
        self._binding, self._can_bypass = DecoderBinding(decoder, memory_batch, True), decoder._create_bypass()
        self._copies_output = True  # into the state

    def __call__(self, input: Tensor, state: GivenState = None, *, mask: Tensor | None = None) -> DecoderResults:
        """Output, weights and the next state for `input`, [B, E] or [B, beam, E]. These are always batch-first.

        mask: [B, S] or [B, beam, S]; true where this step may attend, among the positions that were bound.
        """
        if self._can_bypass is None or self._can_bypass():
            return _run_call(self._binding, input, state, None, mask, None, self._copies_output)
        log_fallback("a bound step calls its decoder", "the decoder has hooks or its own forward")
        arguments.check_tensor("input", input)
        batch = self._binding.memory_batch
        axis = int(batch.batch_first)
        decoder = cast(Callable[..., DecoderResults], self._binding.decoder)
        outputs, weights, last = batch.call_layer(decoder, input.unsqueeze(axis), mask, state=state)
        return outputs.squeeze(axis), None if weights is None else weights.squeeze(1), last

    def start_single_call(self, keeps_outputs: bool) -> None:
        """Before the first step: the library will take them all within one call, so no weight need be copied.

        Nor need an output, if that call `keeps_outputs` from any code that could change them.
        """
        self._binding.memory_batch.is_single_call, self._copies_output = True, not keeps_outputs

    def check_state(self, state: GivenState) -> DecoderState:
        """Return the first state of the batch, to which a search adds its beam's axis."""
        call, position = _add_state(self._binding, state, None)
        rows = (call.memory.shape[0],)
        check_inputs(call.add_tensors({"inputs": call.memory.new_empty(*rows, infer_sizes(call).input)}))
        check_position(position, rows)
        return convert_state(state, self._binding.decoder._get_cells())

    def create_loop_call(self, state: DecoderState | None) -> LoopCall | str:
        """Return the first step's call for a loop that takes every step on the device, or why there can be none."""
        binding = self._binding
        if self._can_bypass is not None and not self._can_bypass():
            return "the decoder has hooks or its own forward"
        if (reason := binding.decoder._get_fallback_reason()) is not None:
            return reason
        call, position = _add_state(binding, state, None)

        def compute_centers(steps: range) -> Tensor:
            sequence = call._replace(config=call.config._replace(time_axis=1))
            return binding.add_step_options(sequence, len(steps), position + steps.start).tensors["centers"]

        return LoopCall(
            binding.add_step_options(call, 1, position) if binding.has_step_options() else call,
            None if binding.decoder._get_local_attention() is None else compute_centers,
        )

    def select(self, indices: Indices) -> Self:
        """A binding for the sentences at `indices`. `state.select(indices)` gives their state."""
        selected = copy.copy(self)
        selected._binding = self._binding.select(arguments.get_batch_indices(indices, self._binding.memory_batch.like))
        return selected
