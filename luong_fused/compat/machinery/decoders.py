"""What the replacement decoders share: they hand another project's cells and attention to `run_decoder`."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from ... import backends
from ...attention.projections import Projections
from ...core import runtime
from ...core.module_snapshot import ModuleSnapshot
from ...decoding.config import DecoderConfig
from ...decoding.inputs import (
    DecoderInputs,
    DecoderOutput,
    Tensors,
    check_inputs,
    get_attention_tensors,
    get_cached_attention_tensors,
    project_if_opaque,
)
from ...decoding.preparation import cast_for_autocast
from ...decoding.run import run_decoder
from ...decoding.token_loop import decode_argmax
from ...decoding.unroll import NextInput, unroll_decoder
from ...modules import cells as recurrent
from ..reuse import get_search
from .base import Described, Replacement, TooSmallError, Unfusable, require

type State = Tensor | tuple[Tensor, ...]  # the hidden states, or those and the cell states
# From the steps' indices, their outputs and their inputs to their logits: of one step, or of all.
type ComputeLogits = Callable[[int | slice, Tensor, Tensor], Tensor]

# On a CPU, a greedy step gains by not projecting the memory again. That must save this many multiplications.
MIN_CPU_PROJECTION_SIZE = 6 << 20


def get_probability(dropout: nn.Dropout | None) -> float:
    return dropout.p if dropout is not None and dropout.training else 0.0


def get_common_probability(dropouts: Sequence[nn.Dropout]) -> float:
    """Return the probability of the dropouts between the cells."""
    first, *others = [get_probability(dropout) for dropout in dropouts] or [0.0]
    require(all(other == first for other in others), "the dropouts between its cells differ")
    return first


def get_stack_fallback_reason(
    cells: recurrent.Cells, cell_count: int, dropouts: Sequence[nn.Dropout], dropout_count: int
) -> str | None:
    """Check a toolkit's lists of cells and of their dropouts against the counts that its loop uses."""
    if recurrent.count_cells(cells) != cell_count:
        return f"it does not have {cell_count} cells"
    if [runtime.is_unmodified_module(dropout, nn.Dropout) for dropout in dropouts] != [True] * dropout_count:
        return "a dropout of its cells is missing, has hooks or is not a plain one"
    return recurrent.get_fallback_reason(cells)


def get_rnn_fallback_reason(rnn: nn.RNNBase, batch_first: bool) -> str | None:
    is_known = rnn.num_layers == 1 and not rnn.bidirectional and rnn.batch_first == batch_first
    return None if is_known else f"its RNN must have one layer, one direction and batch_first={batch_first}"


def embed_tokens(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
    """Embed the tokens of any number of steps in one call, where the original makes one call per step."""
    require(
        embedding.max_norm is None and not embedding.scale_grad_by_freq,
        "its embedding has max_norm or scale_grad_by_freq",
    )
    return embedding(tokens)


def add_query_layer(
    score: Projections, keys: Tensor, layer: nn.Module, other_bias: Tensor | None = None
) -> Projections:
    """Return the additive `score` with `layer` on each query. The biases are added to the keys, once for all steps."""
    weight, bias = runtime.get_weight_and_bias(layer)
    biases = [each for each in (bias, other_bias, score.key_bias) if each is not None]
    total = sum(biases[1:], biases[0]) if biases else None
    if total is None or score.key_weight is not None:
        return score._replace(query_weight=weight, key_bias=total)
    return score._replace(query_weight=weight, make_keys=lambda: keys + total.to(keys.dtype))


def name_state(cells: recurrent.Cells, state: Sequence[Sequence[Tensor] | Tensor]) -> Tensors:
    """`state` has the hidden states and, for LSTMs, the cell states. Each of those has a [B, H] for each cell."""
    sizes = recurrent.get_cell_sizes(cells)
    parts = [part.unbind() if isinstance(part, Tensor) else part for part in state]
    require(all(len(parts) == 1 + size.is_lstm for size in sizes) and all(len(part) == len(sizes) for part in parts))
    pairs = zip(("hidden", "cell"), parts, strict=False)
    return {f"{kind}{index}": tensor for kind, part in pairs for index, tensor in enumerate(part)}


def list_state(state: Tensors, kind: str) -> list[Tensor]:
    """Return each cell's "hidden" or "cell" state."""
    return [tensor for name, tensor in state.items() if name.startswith(kind)]


def stack_state(state: Tensors, like: Sequence[Tensor], axis: int = 0) -> tuple[Tensor, ...]:
    """Stack the hidden states and, if `like` has a second entry, the cell states, each in the dtype of its entry."""
    pairs = zip(("hidden", "cell"), like, strict=False)
    return tuple([torch.stack(list_state(state, kind), axis).to(given.dtype) for kind, given in pairs])


def _create_unfusable(error: Exception) -> Unfusable:
    return Unfusable(*(() if torch.compiler.is_compiling() else (str(error),)))


def run_or_fall_back(call: DecoderInputs, inputs: Tensor) -> DecoderOutput:
    """Run the decoder. Tensors that do not fit together are left to the original code, before any random draw."""
    try:
        return run_decoder(call.add_tensors({"inputs": inputs}))
    except (ValueError, TypeError) as error:
        raise _create_unfusable(error)  # noqa: B904 (torch.compile cannot trace "from" in PyTorch 2.11)


def unroll_or_fall_back(
    call: DecoderInputs, first_input: Tensor, next_input: NextInput, count: int, need_outputs: bool
) -> DecoderOutput:
    """Likewise for at most `count` steps. An error of `next_input` is raised as it is."""
    try:
        check_inputs(call.add_tensors({"inputs": first_input.unsqueeze(call.config.time_axis or 0)}))
    except (ValueError, TypeError) as error:
        raise _create_unfusable(error)  # noqa: B904
    return unroll_decoder(call, first_input, next_input, count, need_outputs=need_outputs)


@torch.compiler.disable  # the draws select the dispatch path, so a graph ends here
def draw_events(probability: float, count: int) -> list[bool]:
    """Draw from Python's `random`, as scheduled sampling does at each step."""
    return [random.random() < probability for _ in range(count)]


def select_known_steps(steps: Tensor, is_sampled: Sequence[bool], axis: int) -> Tensor:
    """Return the entries of `steps` that `decode_greedily` reads. An index tensor would need a copy to the device."""
    is_known = [True, *(not each for each in is_sampled)]
    return torch.stack([*itertools.compress(steps.unbind(axis), is_known)], axis)


def require_large_projection(memory: Tensor, key_layer: nn.Linear) -> None:
    """Leave greedy inference on a CPU to the original code if `key_layer` takes it little time on `memory`."""
    is_cpu_inference = runtime.is_inferring() and runtime.is_eager(memory) and memory.is_cpu
    is_small = is_cpu_inference and memory.numel() * key_layer.out_features < MIN_CPU_PROJECTION_SIZE
    if is_small and backends.backend_name(memory) == "torch":
        raise TooSmallError("its greedy steps are too small to gain on a CPU")


def decode_greedily(
    call: DecoderInputs,
    known_inputs: Tensor,
    is_sampled: Sequence[bool],
    embed: Callable[[Tensor], Tensor],
    compute_logits: ComputeLogits,
    *,
    need_outputs: bool = False,
    token_layers: tuple[nn.Module | None, nn.Module] | None = None,
) -> tuple[Tensor, DecoderOutput | None]:
    """Return the logits of all the steps, and the decoder's result. The first step reads `known_inputs`' first entry.

    Step `t + 1` reads `embed` of the argmax of step `t`'s logits if `is_sampled[t]`, and otherwise the next entry.
    `token_layers` are the `embed` and `project` of `decode_argmax`. With them the result may be None.
    """
    axis, step_count = call.config.time_axis or 0, len(is_sampled) + 1
    if not any(is_sampled):
        result = run_or_fall_back(call, known_inputs)
        return compute_logits(slice(None), result.outputs, known_inputs), result
    rows = iter(known_inputs.unbind(axis))
    inputs, step_logits = [next(rows)], []
    # Otherwise all the logits are computed after the loop, in one differentiable GEMM.
    is_streamed = not torch.is_grad_enabled() and all(is_sampled)
    if (
        token_layers
        and all(is_sampled)
        and (logits := decode_argmax(call, inputs[0], *token_layers, step_count)) is not None
    ):
        return logits, None

    def select_next_input(step: int, output: Tensor) -> Tensor | None:
        if is_streamed:
            step_logits.append(compute_logits(step, output, inputs.pop()))
        if step + 1 == step_count:
            return None
        if is_sampled[step]:
            logits = step_logits[-1] if is_streamed else compute_logits(step, output, inputs[-1].detach())
            inputs.append(embed(logits.argmax(-1)))
        else:
            inputs.append(next(rows))
        return inputs[-1]

    limit = step_count + is_streamed  # the callback does not get the output of the limit's last step
    result = unroll_or_fall_back(call, inputs[0], select_next_input, limit, need_outputs or not is_streamed)
    if is_streamed:
        return torch.stack(step_logits, axis), result
    return compute_logits(slice(None), result.outputs, torch.stack(inputs, axis)), result


class DecoderReplacement(Replacement):
    """A decoder around an attention layer that has been swapped. Its `_describe` gives that layer's memory."""

    _attention_class: ClassVar[type[Replacement] | tuple[type[Replacement], ...]]
    # The paths of its submodules.
    _attention_name: ClassVar[str]
    _cells_name: ClassVar[str]
    _query_name: ClassVar[str | None] = None  # the linear layer that the attention layer applies to each query
    _output_name: ClassVar[str | None] = None  # the linear layer of the output projection
    _carry: ClassVar[str] = ""  # the history of a location term, as in `AttentionOptions`

    def _get_cells(self) -> recurrent.Cells:
        cells = runtime.get_submodule(self, self._cells_name)
        return (cells,) if isinstance(cells, nn.RNNCellBase) else cast(recurrent.Cells, cells)

    def _get_fallback_reason(self) -> str | None:
        attention = runtime.get_submodule(self, self._attention_name)
        if not isinstance(attention, Replacement):
            return f"its attention layer, {self._attention_name}, is not fused"
        if (search := get_search(self._get_search_owner())) is not None:
            if search.checked_modules is not None and search.checked_modules.is_valid():
                return attention._find_replaced_code() or self._find_replaced_code()
            search.checked_modules = None
        if not isinstance(attention, self._attention_class):
            return f"its attention layer, {self._attention_name}, is not one that the known decoder has"
        if not runtime.is_unmodified_module(attention, type(attention)):
            return f"{self._attention_name} has hooks"
        reason = attention._get_fallback_reason() or super()._get_fallback_reason()
        if reason is None and search is not None and search.has_memory():
            children, called = runtime.get_children(self), (*self._called, *self._unprobed)
            read = [child for name, child in children.items() if child is not None and name not in called]
            modules = itertools.chain([self], *map(nn.Module.modules, read))
            search.checked_modules = ModuleSnapshot(modules, self._get_bypassed_parameters())
        return reason

    def _describe_attention(self, *memory_args: object) -> Described:
        """Return the attention layer's description, with the layer `_query_name` on each query."""
        described = cast(Replacement, runtime.get_submodule(self, self._attention_name))._describe(*memory_args)
        if self._query_name is None:
            return described
        memory, call_options, project = described
        layer = runtime.get_submodule(self, self._query_name)
        return Described(memory, call_options, lambda query: add_query_layer(project(query), memory, layer))

    _describe: Callable[..., Described] = _describe_attention

    def _read_parameters(self) -> Tensors:
        """Return the weights that `_describe` does not give."""
        tensors = recurrent.read_parameters(self._get_cells())
        if self._output_name is not None:
            tensors["output_weight"], bias = runtime.get_weight_and_bias(runtime.get_submodule(self, self._output_name))
            tensors |= {} if bias is None else {"output_bias": bias}
        return tensors

    def _get_bypassed_parameters(self) -> list[Tensor | None]:
        attention = cast(Replacement, runtime.get_submodule(self, self._attention_name))
        cells = recurrent.read_parameters(self._get_cells())
        return [*super()._get_bypassed_parameters(), *attention._get_bypassed_parameters(), *cells.values()]

    def _create_call(
        self, config: DecoderConfig, state: Tensors, *memory_args: object, may_bind: bool = True
    ) -> DecoderInputs:
        """Return the call from `state`, without its inputs, on the attention of `_describe(*memory_args)`.

        A call without a time axis is one step of a search, and needs a binding that the search's other steps share.
        """
        query, history = list_state(state, "hidden")[config.query_cell], state.get("history")
        require(query.dim() == 2)
        if may_bind and (step := self._get_bound_step(memory_args, query, history, at_once=config.time_axis is None)):
            search = get_search(self._get_search_owner())
            cache, memory = step.get_cache(None if search is None else search.checked_modules), step.memory_batch.like
            tensors, options = None if torch.is_grad_enabled() else cache.decoder_tensors, cache.options
            if tensors is None:
                tensors = self._read_parameters() | get_cached_attention_tensors(cache)
                if not torch.is_grad_enabled():
                    tensors = tensors if cache.autocast is None else cast_for_autocast(tensors, options, cache.autocast)
                    cache.decoder_tensors = tensors
        else:
            require(config.time_axis is not None, "a single step is traced, or belongs to no search")
            (memory, call_options, _), projections, options = self._check_arguments(memory_args, query, history)
            attention = get_attention_tensors(*project_if_opaque(projections, memory, call_options.values, options))
            tensors = self._read_parameters() | attention
        require(options.mask is None)
        options = options if history is None else options._replace(carry=self._carry)
        config = config._replace(backend=backends.backend_name(query))
        return DecoderInputs(config, tensors | state, memory, options)


class SteppedDecoder(DecoderReplacement):
    """A speech recogniser's: its attention layer keeps the projected memory, and its `reset` begins a search."""

    _probe_dtype = torch.float32  # the originals make their first weights in it

    def _get_search_owner(self) -> nn.Module:
        return runtime.get_submodule(self, self._attention_name)

    def _require_search(self) -> None:
        require(not torch.is_grad_enabled(), "a single step records gradients, which its attention layer defers")
