"""The accuracy rule for a whole decoder, against the reference's literal loop."""

import copy
from collections.abc import Callable, Sequence
from typing import Unpack

import torch
from torch import Tensor, nn

from luong_fused import reference
from luong_fused.accuracy.rule import Keywords, Tensors, Verdict, add_gradients, compute_verdicts, hoisted
from luong_fused.core.options import HISTORIES, Location, Results, Window, get_accumulator_dtype
from luong_fused.decoding.state import DecoderState, split_by_cell
from luong_fused.modules import AttentionDecoder, LocalAttention, LocationAttention, cells

type Returned = tuple[Tensor, Tensor, DecoderState]


def _cell_parameters(decoder: AttentionDecoder) -> list[tuple[Tensor, Tensor, Tensor | None, Tensor | None]]:
    if isinstance(decoder.cells, nn.ModuleList):
        listed = [list(cell.parameters()) for cell in decoder.cells]
    else:
        listed = [list(layer) for layer in decoder.cells.all_weights]
    return [(own[0], own[1], own[2] if own[2:] else None, own[3] if own[3:] else None) for own in listed]


def _attentional_state(decoder: AttentionDecoder) -> Callable[[Tensor, Tensor], Tensor] | None:
    if (head := decoder.attentional_state) is None:
        return None
    output, query_weight = head.output, None if head.query is None else head.query.weight
    if head.combine == "concat":
        return lambda query, context: reference.attentional_state(query, context, output.weight, output.bias)
    return lambda query, context: reference.added_state(query, context, output.weight, output.bias, query_weight)


def _literal_steps(
    decoder: AttentionDecoder,
    inputs: Tensor,
    memory: Tensor,
    state: DecoderState,
    factors: Sequence[Tensor] | None,
    common: Keywords,
) -> Returned:
    outer, history, context = decoder.attention, state.history, state.context
    layer = outer.attention if isinstance(outer, LocalAttention) else outer
    mask, window = common.pop("mask", None), common.pop("window", None)

    def attention(t: int, query: Tensor) -> Results:
        nonlocal history, context
        options: dict[str, object] = {**common, "window": window}
        if window is not None and window.center.dim() == 2:
            options["window"] = window._replace(center=window.center[:, t])
        if mask is not None and mask.dim() == 3 and mask.shape[1] == inputs.shape[1]:
            options["step_mask"] = mask[:, t : t + 1]
        else:
            options["mask"] = mask
        if isinstance(outer, LocalAttention):
            lengths = torch.as_tensor(common.get("lengths", memory.shape[1]), device=query.device).expand(len(query))
            options["window"] = Window((lengths - 1).minimum(torch.as_tensor(state.position + t)), outer.radius)
        if history is None or not isinstance(layer, LocationAttention):
            score = getattr(reference, f"{layer.score}_attention")
            context, weights = score(query, memory, *layer.parameters(), **options)
            return context, weights
        options |= {"location": Location(layer.filters, layer.location_weight), "history": history}
        context, weights = hoisted("concat", query, memory, layer.weight, v=layer.v, bias=layer.bias, **options)
        assert weights is not None
        channels = {"last": [weights], "sum": [history[:, -1] + weights], "both": [weights, history[:, -1] + weights]}
        history = torch.stack(channels[layer.history], 1).to(history.dtype)
        return context, weights

    first_cells = split_by_cell(state.cell or ())
    outputs, weights, hidden, last_cells = reference.decoder_loop(
        inputs,
        _cell_parameters(decoder),
        attention,
        _attentional_state(decoder),
        decoder.style,
        [hidden for hidden in split_by_cell(state.hidden or ()) if hidden is not None],
        [None if cell is None else cell.to(inputs.dtype) for cell in first_cells],
        state.output,
        factors,
        context,
    )
    cell = tuple(None if last is None else last.to(get_accumulator_dtype(last.dtype)) for last in last_cells)
    position = state.position + inputs.shape[1] * isinstance(outer, LocalAttention)
    context = None if state.context is None else context
    return outputs, weights, DecoderState(tuple(hidden), cell, outputs[:, -1], history, position, context)


def literal_decoder(
    decoder: AttentionDecoder,
    inputs: Tensor,
    memory: Tensor,
    state: DecoderState,
    factors: Sequence[Tensor] | None = None,
    input_lengths: Sequence[int] | Tensor | None = None,
    **common: Unpack[Keywords],
) -> Returned:
    """What a batch-first `AttentionDecoder` should give, from `reference.decoder_loop` on its parameters.

    `state` has everything that the decoder carries, with a tuple for the cells. `factors` replays a dropout.
    Local attention must be monotonic, with its padding given by `lengths`.
    """
    if input_lengths is None:
        return _literal_steps(decoder, inputs, memory, state, factors, common)

    # Each row's state is that of the whole batch, stopped after the row's own last step.
    lengths, n_steps = torch.as_tensor(input_lengths, device=inputs.device), inputs.shape[1]
    live = (torch.arange(n_steps, device=inputs.device) < lengths[:, None])[..., None]
    outputs, weights, last = _literal_steps(decoder, inputs.where(live, 0), memory, state, factors, common.copy())
    states = [state._replace(output=torch.zeros_like(outputs[:, 0]) if state.output is None else state.output)]
    for count in range(1, n_steps):
        options = common.copy()
        if (mask := common.get("mask")) is not None and mask.dim() == 3 and mask.shape[1] == n_steps:
            options["mask"] = mask[:, :count]
        states.append(_literal_steps(decoder, inputs.where(live, 0)[:, :count], memory, state, factors, options)[2])
    named = [_named_state("", found) for found in (*states, last)]
    rows = torch.arange(len(lengths), device=lengths.device)
    chosen = iter([torch.stack([found[name] for found in named])[lengths, rows] for name in named[-1]])
    last = last._replace(position=0).map(lambda _: next(chosen))
    position = state.position + lengths if isinstance(decoder.attention, LocalAttention) else state.position
    return outputs.where(live, 0), weights.where(live, 0), last._replace(position=position)


def random_state(decoder: AttentionDecoder, memory: Tensor) -> DecoderState:
    """A state with everything that a batch-first decoder carries, for values as wide as the memory."""

    def draw(*shape: int, dtype: torch.dtype = memory.dtype) -> Tensor:
        return 0.5 * torch.randn(len(memory), *shape, device=memory.device, dtype=dtype)

    wide, shapes, head = (
        get_accumulator_dtype(memory.dtype),
        cells.get_cell_sizes(decoder.cells),
        decoder.attentional_state,
    )
    channels = HISTORIES[decoder.attention.history] if isinstance(decoder.attention, LocationAttention) else 0
    return DecoderState(
        tuple(draw(cell.hidden_size) for cell in shapes),
        tuple(draw(cell.hidden_size, dtype=wide) if cell.is_lstm else None for cell in shapes),
        draw(head.output.out_features) if head is not None and decoder.style == "input-feeding" else None,
        draw(channels, memory.shape[1], dtype=wide).abs() if channels else None,
        context=draw(memory.shape[2]) if decoder.style == "context-feeding" else None,
    )


def _named_state(prefix: str, state: DecoderState) -> Tensors:
    """In the order of `DecoderState.map`."""
    named = {f"hidden {index}": hidden for index, hidden in enumerate(split_by_cell(state.hidden or ()))}
    named |= {f"cell {index}": cell for index, cell in enumerate(split_by_cell(state.cell or ()))}
    named |= {"output": state.output, "history": state.history, "context": state.context}
    return {f"{prefix} {name}": tensor for name, tensor in named.items() if tensor is not None}


def evaluate_decoder(
    function: Callable[..., Returned],
    decoder: AttentionDecoder,
    inputs: Tensor,
    memory: Tensor,
    state: DecoderState,
    **common: Unpack[Keywords],
) -> Tensors:
    """The results of `function(decoder, inputs, memory, state, **common)`, and the gradients of a fixed sum of them."""
    state = state.map(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()))
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in (("inputs", inputs), ("memory", memory))}
    if (values := common.get("values")) is not None:
        leaves["values"] = common["values"] = values.detach().to(memory.dtype).requires_grad_()
    if (window := common.get("window")) is not None and window.sigma:
        leaves["centers"] = window.center.detach().requires_grad_()
        common["window"] = window._replace(center=leaves["centers"])
    outputs, weights, last = function(decoder, leaves["inputs"], leaves["memory"], state, **common)
    results = {"outputs": outputs, "weights": weights} | _named_state("last", last)
    generator = torch.Generator().manual_seed(0)
    # Rounded, so that every dtype is given the same numbers.
    d_results = [
        torch.randn(y.shape, generator=generator).mul_(8).round_().div_(8).to(y.device) for y in results.values()
    ]
    return add_gradients(results, leaves | _named_state("first", state) | dict(decoder.named_parameters()), d_results)


def judge_decoder(
    decoder: AttentionDecoder, inputs: Tensor, memory: Tensor, state: DecoderState, **common: Unpack[Keywords]
) -> dict[str, Verdict]:
    """Hold a batch-first `AttentionDecoder` without dropout to the rule. No allowance is made for large scores."""
    ours = evaluate_decoder(
        lambda module, *given, **options: module(*given, **options), decoder, inputs, memory, state, **common
    )
    plain = evaluate_decoder(literal_decoder, decoder, inputs, memory, state, **common)
    wide = copy.deepcopy(decoder).double(), inputs.double(), memory.double(), state.map(Tensor.double)
    return compute_verdicts(ours, evaluate_decoder(literal_decoder, *wide, **common), [plain], inputs.dtype, {}, 0.0)
