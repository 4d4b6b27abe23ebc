"""The recurrent decoder of ESPnet 202611's recognisers, for `fuse`. Its attention layers are in espnet.py."""

import random
from collections.abc import Callable, Sequence
from typing import TypedDict, cast

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..backends.batched import apply_dropout_mask
from ..backends.live_rows import create_live_mask
from ..core import runtime
from ..core.arguments import CallOptions, draw_dropout_mask
from ..decoding.config import DecoderConfig, Dropouts
from ..decoding.inputs import Tensors
from .espnet import AttAdd, AttCov, AttCovLoc, AttDot, AttLoc, Lengths, Steps
from .machinery.base import AFFINE, Described, fused, require
from .machinery.decoders import (
    SteppedDecoder,
    add_query_layer,
    decode_greedily,
    draw_events,
    get_common_probability,
    get_probability,
    get_stack_fallback_reason,
    list_state,
    name_state,
    run_or_fall_back,
    select_known_steps,
)
from .machinery.probe import Probe

_SCALING = 2.0  # the layers' default, which the decoder never overrides
_OTHER_LAYER = "it was asked for another attention layer than its first"


class _State(TypedDict):
    """Of one hypothesis in a search."""

    z_prev: list[Tensor]
    c_prev: list[Tensor]
    a_prev: Tensor | Steps | None
    workspace: tuple[int, list[Tensor], list[Tensor]]


class RNNDecoder(SteppedDecoder):
    _further_entries = ("score",)
    _attention_name, _cells_name = "att_list.0", "decoder"
    _attention_class, _generator_name = AttAdd, "output"
    _attributes = "num_encs dlayers dunits dtype dropout_dec decoder output context_residual sampling_probability reset"
    _operations, _branch_count = "min map int random detach cpu to_device make_pad_mask", 18
    _bypassed = {"att_list.0.mlp_dec": AFFINE}
    _called = ("embed", "dropout_emb", "att_list.0.mlp_enc")
    att_list: Sequence[AttAdd]
    context_residual: bool
    dlayers: int
    dropout_dec: Sequence[nn.Dropout]
    dropout_emb: nn.Module
    dtype: str
    dunits: int
    odim: int
    init_state: Callable[[Tensor], _State]
    embed: nn.Module
    output: nn.Module
    sampling_probability: float

    @fused
    def forward(
        self, hs_pad: Tensor, hlens: Lengths, ys_in_pad: Tensor, ys_in_lens: Tensor, strm_idx: int = 0
    ) -> tuple[Tensor, Tensor]:
        require(min(strm_idx, len(self.att_list) - 1) == 0, _OTHER_LAYER)
        require(ys_in_pad.dim() == 2 and ys_in_pad.shape[1] > 0)
        require(isinstance(ys_in_lens, Tensor) and ys_in_lens.shape == ys_in_pad.shape[:1])
        step_count = ys_in_pad.shape[1]
        sampled = draw_events(self.sampling_probability, step_count - 1)
        self._get_search_owner().reset()  # type: ignore[operator]
        memory_args = self._get_memory_args(hs_pad, hlens)
        zeros = [hs_pad.new_zeros(hs_pad.shape[0], self.dunits)] * self.dlayers
        first = self._name_first_state(zeros, zeros, self._create_first_weights())
        embedded = self._embed_tokens(ys_in_pad)
        call = self._create_call(self._create_config(1), first, *memory_args)
        dropout_mask = self._draw_output_mask((hs_pad.shape[0], step_count, self.dunits), hs_pad)
        live = create_live_mask(ys_in_lens.to(hs_pad.device).long(), step_count).T
        if any(sampled):
            embedded = select_known_steps(embedded, sampled, 1)
        elif hs_pad.is_cpu and runtime.is_unmodified_module(self.output, nn.Linear):
            # Only a CPU skips the steps past a row's length, and only a plain output layer shows them to nobody.
            call.tensors["input_lengths"] = live.sum(1)

        def compute_logits(steps: int | slice, outputs: Tensor, _: Tensor) -> Tensor:
            return self._compute_logits(outputs, None if dropout_mask is None else dropout_mask[:, steps])

        logits = decode_greedily(call, embedded, sampled, self._embed_tokens, compute_logits)[0]
        return logits.masked_fill_(~live.unsqueeze(2), 0), ys_in_lens

    @fused
    def score(self, yseq: Tensor, state: _State, x: Tensor) -> tuple[Tensor, _State]:
        self._require_search()
        (index, hiddens, cell_states), previous = state["workspace"], state["a_prev"]
        require(index == 0, _OTHER_LAYER)
        memory_args = self._get_memory_args(x.unsqueeze(0), [x.shape[0]])
        sums = isinstance(self._get_search_owner(), AttCovLoc)
        if previous is None:
            previous = [self._create_first_weights()] if sums else self._create_first_weights()
        require(isinstance(previous, list) == sums)
        if isinstance(previous, list):
            require(previous and all(weights.shape == previous[0].shape for weights in previous))
        history = torch.stack(previous).sum(0) if isinstance(previous, list) else previous
        first = self._name_first_state(state["z_prev"], state["c_prev"], history)
        call = self._create_call(self._create_config(None), first, *memory_args)
        output, weights, last = run_or_fall_back(call, self._embed_tokens(yseq[-1:]))

        # The original changes these lists in place, although all the hypotheses share them.
        hiddens[:] = list_state(last, "hidden")
        if self.dtype == "lstm":
            cell_states[:] = [cell.to(state["c_prev"][0].dtype) for cell in list_state(last, "cell")]
        assert weights is not None
        if isinstance(previous, list):
            previous.append(weights)
        logits = self._compute_logits(output, self._draw_output_mask((1, self.dunits), output))
        return logits.log_softmax(1).squeeze(0), {
            "c_prev": cell_states[:],
            "z_prev": hiddens[:],
            "a_prev": previous if sums else weights,
            "workspace": (index, hiddens, cell_states),
        }

    def _may_draw(self, entry: str) -> bool:
        return entry == "forward" or super()._may_draw(entry)  # `forward` draws from Python's `random`

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.dropout_emb(self.embed(tokens))

    def _draw_output_mask(self, shape: Sequence[int], like: Tensor) -> Tensor | None:
        """Drawn ahead, since a sampled token and the logits come from the same dropped state."""
        probability = get_probability(self.dropout_dec[-1])
        return draw_dropout_mask(shape, probability, like) if probability else None

    def _compute_logits(self, outputs: Tensor, dropout_mask: Tensor | None) -> Tensor:
        """From [top hidden state; context]."""
        if self.context_residual and dropout_mask is None:
            return self.output(outputs)
        hidden = apply_dropout_mask(outputs[..., : self.dunits], dropout_mask)
        return self.output(torch.cat([hidden, outputs[..., self.dunits :]], -1) if self.context_residual else hidden)

    def _name_first_state(self, hiddens: Sequence[Tensor], cell_states: Sequence[Tensor], history: Tensor) -> Tensors:
        has_history = isinstance(self._get_search_owner(), (AttLoc, AttCovLoc))
        state = (hiddens, cell_states) if self.dtype == "lstm" else (hiddens,)
        return name_state(self._get_cells(), state) | ({"history": history.unsqueeze(1)} if has_history else {})

    def _create_first_weights(self) -> Tensor:
        attention = cast(AttAdd, self._get_search_owner())
        return attention._create_uniform_weights(torch.promote_types(attention.enc_h.dtype, torch.float32))

    def _get_memory_args(self, memory: Tensor, lengths: Lengths) -> tuple[Tensor, ...]:
        """The arguments of `_describe`. After a reset, this sets up the attention as its own first step would."""
        attention = cast(AttAdd, self._get_search_owner())
        attention._initialize_state(memory, lengths)
        return attention.pre_compute_enc_h, attention.enc_h, attention.mask

    def _describe(self, keys: Tensor, memory: Tensor, padding: Tensor) -> Described:
        attention = cast(AttAdd, self._get_search_owner())

        def project(_: Tensor | None) -> Projections:
            other_bias = attention.wvec.bias if isinstance(attention, AttCov) else None
            return add_query_layer(attention._create_score(), keys, attention.mlp_dec, other_bias)

        return Described(keys, CallOptions(memory, key_padding_mask=padding, scale=_SCALING), project)

    @property
    def _carry(self) -> str:  # type: ignore[override]
        return "sum" if isinstance(self._get_search_owner(), AttCovLoc) else "last"

    def _create_config(self, time_axis: int | None) -> DecoderConfig:
        layers = list(self.dropout_dec)
        dropouts = Dropouts(query=get_probability(layers[0]), between_cells=get_common_probability(layers[:-1]))
        return DecoderConfig(
            "context", True, query_cell=0, time_axis=time_axis, need_weights=time_axis is None, dropouts=dropouts
        )

    def _find_unsupported_option(self) -> str | None:
        if self.num_encs != 1:
            return "it has several encoders"
        if isinstance(self._get_search_owner(), AttDot):
            return "AttDot takes the tanh of its query, which the fused loop does not compute"
        return get_stack_fallback_reason(self._get_cells(), self.dlayers, self.dropout_dec, self.dlayers)

    def _run_probe(self, probe: Probe) -> object:
        for dropout in self.dropout_dec[:-1]:
            dropout.p = self.dropout_dec[0].p
        memory, lengths = probe.create_memory(self.att_list[0].mlp_enc.in_features), probe.create_lengths()
        results, tokens = [], probe.create_tokens(self.odim)
        token_counts = (probe.step_count - torch.arange(len(tokens))).clamp(min=1)
        for self.sampling_probability in (0.0, 0.47):
            random.seed(1)  # then the second and the fifth step are sampled
            results.append(self(memory, lengths, tokens, token_counts)[0])
        with torch.no_grad():
            state = self.init_state(memory[0])
            for length in range(1, probe.step_count + 1):
                log_probabilities, state = self.score(tokens[0, :length], state, memory[0])
                results.append(log_probabilities)
        return results, state, random.random()
