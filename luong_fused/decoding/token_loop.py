"""A decoder's loop that chooses its own inputs on the device: each step also computes logits and embeds a token.

Beside a decoder's tensors, a call has "input", the next step's, and "embedding", "logit_weight" and "logit_bias". For a
search it also has "length_constants" and the fields of `Beams`.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends.buffer_layout import create_steps_view
from ..backends.program import (
    ALL_STEPS,
    Buffer,
    BufferSpec,
    ColumnSlice,
    Copy,
    CopyKind,
    FeedArgmax,
    GatherParents,
    Gemm,
    GemmOperand,
    Program,
    RankBeams,
    StepInstruction,
    TokenInstruction,
)
from ..backends.search import Beams, SearchOptions
from ..core import arguments, runtime
from ..core.call_guard import cache_results
from ..core.fallback_log import log_fallback
from .config import DecoderConfig, DecoderSizes
from .execution import prepare_memory
from .forward import InputMode, ValueBuffers, translate_operation
from .inputs import DecoderInputs, Tensors, infer_sizes
from .plan import compute_signature, get_plan
from .preparation import prepare_inputs


class TokenOptions(NamedTuple):
    vocabulary: int
    search: SearchOptions | None = None  # None: feed back the argmax, and keep each step's logits
    reads_context: bool = True  # whether the logits are of [top hidden state; c], if those are the output


class _TokenBuffers(ValueBuffers):
    """Only the weights are kept for every step. A state that `is_reordered` is read from buffers of its own."""

    def __init__(self, config: DecoderConfig, sizes: DecoderSizes, names: Collection[str], is_reordered: bool) -> None:
        super().__init__(config, sizes, names, InputMode.UNROLLED, False)
        self._is_reordered = is_reordered
        for value in self.graph.values.keys() - {"input", "weights"}:
            spec = self.specs[f"{value}_steps"]
            self.specs[f"{value}_steps"] = spec._replace(period=1 + (value in self.graph.state and not is_reordered))
            if is_reordered and value in self.graph.state:
                self.specs[f"{value}_reordered"] = spec._replace(period=1)
        self.time_axes.pop("mask", None)  # one for all the steps

    def locate(self, value: str, lag: int = 0) -> Buffer:
        return Buffer(f"{value}_reordered") if lag and self._is_reordered else super().locate(value, lag)


@cache_results
def _build_program(config: DecoderConfig, sizes: DecoderSizes, names: frozenset[str], options: TokenOptions) -> Program:
    search = options.search
    buffers = _TokenBuffers(config, sizes, names, is_reordered=search is not None and search.beam > 1)
    graph, logits, inputs = buffers.graph, Buffer("logits"), buffers.locate("input")
    loop: list[StepInstruction | TokenInstruction] = [translate_operation(part, buffers) for part in graph.operations]

    operands, start = [], 0
    for value in graph.outputs if options.reads_context else graph.outputs[:1]:
        name, stop = f"logit_weight[{value}]", start + (graph.values[value].shape[0] or 0)
        buffers.slices[name], start = ColumnSlice("logit_weight", start, stop), stop
        operands.append(GemmOperand(buffers.locate(value), Buffer(name)))
    buffers.specs["logits"] = BufferSpec("scratch", (options.vocabulary,), ALL_STEPS if search is None else 1)
    loop.append(Gemm(logits, operands, buffers.find("logit_bias")))

    if search is None:
        loop.append(FeedArgmax(logits, buffers.find("embedding"), inputs))
    else:
        buffers.time_axes |= {"choices": 0, "length_constants": 0}
        state = [(buffers.locate(value), buffers.locate(value, 1)) for value in graph.state if search.beam > 1]
        loop += [
            RankBeams(logits, Buffer("length_constants"), {name: buffers.find(name) for name in Beams._fields}, search),
            GatherParents(Buffer("choices"), state, Buffer("embedding"), inputs, logits),
        ]
    prologue = [Copy(CopyKind.TO_FIRST, buffers.locate(value, 1), buffers.find(value)) for value in graph.state]
    return Program(buffers.specs, buffers.slices, buffers.time_axes, prologue, (), loop, (), ())


def read_token_layers(call: DecoderInputs, embed: object, project: object, reads_context: bool) -> Tensors | str:
    """Return the weights of `embed` and `project`, or why `TokenLoop` cannot run them. No `embed` means one-hot."""
    for name, module, known in (("the embedding", embed, nn.Embedding), ("the output layer", project, nn.Linear)):
        if module is not None and not runtime.is_unmodified_module(module, known):
            return f"{name} {runtime.get_module_fallback_reason(module, known)}"
    assert isinstance(project, nn.Module)
    weight, bias = runtime.get_weight_and_bias(project)
    tensors = {"logit_weight": weight} | ({} if bias is None else {"logit_bias": bias})
    if isinstance(embed, nn.Module):
        if getattr(embed, "max_norm", None) is not None:
            return "the embedding has a max_norm"
        tensors["embedding"] = arguments.check_tensor("embed.weight", *runtime.get_parameters(embed, ["weight"]))
    options = call.options
    if not runtime.is_eager(*call.tensors.values(), *tensors.values(), options.lengths, options.present, options.mask):
        return "its operations are traced or intercepted, or one of its tensors is not a plain one"
    if any(call.config.dropouts):
        return "the decoder applies dropout"
    if 0 in [tensor.numel() for tensor in (call.memory, *tensors.values())]:
        return "the memory or a weight is empty"
    sizes, vocabulary = infer_sizes(call), len(weight)
    width = sizes.output if reads_context or call.config.activation != "none" else sizes.cells[-1].hidden_size
    shapes = {"logit_weight": (vocabulary, width), "logit_bias": (vocabulary,), "embedding": ("tokens", sizes.input)}
    try:
        for name, tensor in tensors.items():
            arguments.check_operand(name, tensor, call.memory, shapes[name])  # type: ignore[arg-type]
    except (ValueError, TypeError) as error:
        return str(error)
    if vocabulary > (len(tensors["embedding"]) if "embedding" in tensors else sizes.input):
        return "the output layer scores a token that has no embedding"
    if (autocast := runtime.get_autocast_dtype(call.memory)) is not None:  # the kernels cast an embedding's rows
        tensors |= {name: arguments.cast(tensors[name], autocast) for name in tensors.keys() - {"embedding"}}
    return tensors


class TokenLoop:
    """The buffers of one such loop. It runs at most `capacity` steps at a time, and records no gradients."""

    def __init__(self, call: DecoderInputs, options: TokenOptions, capacity: int) -> None:
        """`call` has no time axis, and the loop overwrites its "inputs". Add the other tensors to `tensors`."""
        self._plan, self._options = get_plan(call, capacity), options
        self._call = prepare_memory(prepare_inputs(call, self._plan, may_fold=False)[0])
        self.tensors = self._call.tensors
        self.tensors["input"] = self.tensors["inputs"]
        self._scratch: Tensors = {}

    def run_steps(self, step_count: int) -> None:
        """Continue from the previous run, whose `step_count` must have been even."""
        from ..backends.triton.token_loop import TokenLoopExecutor

        call, options, is_first = self._call, self._options, not self._scratch
        layout = self._plan.prepare_pass(
            (options, *compute_signature(call.tensors)),
            call,
            lambda: _build_program(call.config, infer_sizes(call), frozenset(call.tensors), options),
        )
        if is_first:
            self._scratch = layout.allocate(call.tensors["inputs"])
        self._layout, executor = layout, TokenLoopExecutor(layout, call.tensors | self._scratch, call.options)
        if is_first:
            executor.run_copies(layout.program.prologue)
        with runtime.without_autocast():
            executor.run_steps(range(step_count))

    def get_entries(self, name: str, first_index: int, count: int) -> Tensor:
        """Return a view of `count` entries of the buffer `name`, which the next run overwrites."""
        return create_steps_view(self._scratch, self._layout.views[name], first_index, count)

    def get_state(self) -> Tensors:
        """Return views of the state that the next run starts from."""
        copies = self._layout.program.prologue
        return {copy.out.name.rpartition("_")[0]: self.get_entries(copy.out.name, 0, 1)[0] for copy in copies}


def decode_argmax(
    call: DecoderInputs, first_input: Tensor, embed: nn.Module | None, project: nn.Module, step_count: int
) -> Tensor | None:
    """Return the logits, [B, step_count, vocabulary], of a decoder whose next input is `embed` of their argmax.

    `project` reads the output or, without an output projection, the top hidden state. No `embed` means one-hot inputs.
    Return None if the loop cannot run on the device, or if `call` is invalid: `unroll_decoder` takes those cases.
    """
    if call.config.backend != "triton" or torch.compiler.is_compiling() or step_count < 1:
        return None
    parameters = [parameter for layer in (embed, project) if layer is not None for parameter in layer.parameters()]
    needs_gradient = runtime.needs_gradient([*call.tensors.values(), first_input, *parameters])
    if needs_gradient or call.options.mask is not None or "centers" in call.tensors:
        return None
    call = call._replace(config=call.config._replace(time_axis=None, need_weights=False))
    call = call.add_tensors({"inputs": first_input.clone(memory_format=torch.contiguous_format)})
    try:
        if isinstance(layers := read_token_layers(call, embed, project, reads_context=False), str):
            log_fallback("greedy decoding returns to the host at every step", layers)
            return None
        get_plan(call, step_count)
    except (ValueError, TypeError):
        return None
    loop = TokenLoop(call, TokenOptions(len(layers["logit_weight"]), reads_context=False), step_count)
    loop.tensors |= layers
    loop.run_steps(step_count)
    return loop.get_entries("logits", 0, step_count).transpose(0, 1).clone(memory_format=torch.contiguous_format)
