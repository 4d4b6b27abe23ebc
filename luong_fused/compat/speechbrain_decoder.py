"""SpeechBrain 1.1.2's recurrent decoder, for `fuse`. Its attention layers are in speechbrain.py."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..core import runtime
from ..core.arguments import CallOptions
from ..core.options import AttentionOptions
from ..decoding.config import DecoderConfig, Dropouts
from ..decoding.inputs import DecoderOutput
from .machinery.base import AFFINE, DROPOUT, WRAPPER, Described, fused, require
from .machinery.decoders import (
    State,
    SteppedDecoder,
    add_query_layer,
    get_common_probability,
    get_probability,
    get_stack_fallback_reason,
    name_state,
    run_or_fall_back,
    stack_state,
)
from .machinery.probe import Probe
from .machinery.scores import copy_for_backward
from .speechbrain import ContentBasedAttention, KeyValueAttention, LocationAwareAttention


class _StackedCells(Protocol):
    rnn_cells: Sequence[nn.RNNCellBase]
    dropout_layers: Sequence[nn.Dropout]
    num_layers: int
    hidden_size: int


class AttentionalRNNDecoder(SteppedDecoder):
    _further_entries = ("forward_step",)
    _attention_name, _cells_name, _output_name, _carry = "attn", "rnn.rnn_cells", "proj", "last"
    _attention_class = ContentBasedAttention, KeyValueAttention
    _attributes = "attn_dim rnn_cells dropout_layers num_layers hidden_size reset"
    _operations, _branch_count, _wrapper_branch_count = "round", 1, 2
    _bypassed = {
        "rnn": WRAPPER,
        "drop": DROPOUT,
        "proj": AFFINE,
        "attn.mlp_dec": AFFINE,
        "attn.mlp_out": AFFINE,
        "attn.query_linear": AFFINE,
    }
    _called = ("attn.mlp_enc", "attn.key_linear", "attn.value_linear")
    attn: ContentBasedAttention | KeyValueAttention
    attn_dim: int
    drop: nn.Dropout
    proj: nn.Linear
    rnn: _StackedCells

    @fused
    def forward(self, inp_tensor: Tensor, enc_states: Tensor, wav_len: Tensor) -> tuple[Tensor, Tensor]:
        require(inp_tensor.dim() == 3 and inp_tensor.shape[1] > 0)
        self.attn.reset()
        memory_args = self._get_memory_args(enc_states, torch.round(enc_states.shape[1] * wav_len).long())
        context = inp_tensor.new_zeros(inp_tensor.shape[0], self.attn_dim)
        outputs, weights, _ = self._run(
            copy_for_backward(inp_tensor), 1, self._create_zero_state(inp_tensor), context, memory_args
        )
        return outputs, self._shape_weights(weights)

    @fused
    def forward_step(
        self, inp: Tensor, hs: State | None, c: Tensor, enc_states: Tensor, enc_len: Tensor
    ) -> tuple[Tensor, State, Tensor, Tensor]:
        self._require_search()
        state = self._create_zero_state(inp) if hs is None else (hs,) if isinstance(hs, Tensor) else hs
        require(all(part.dim() == 3 for part in state) and inp.dim() == 2)
        output, weights, last = self._run(inp, None, state, c, self._get_memory_args(enc_states, enc_len))
        state = stack_state(last, state)
        return output, state if len(state) > 1 else state[0], last["context"], self._shape_weights(weights)

    def _shape_weights(self, weights: Tensor | None) -> Tensor:
        assert weights is not None
        return weights.unsqueeze(-2) if isinstance(self.attn, KeyValueAttention) else weights

    def _create_zero_state(self, row: Tensor) -> tuple[Tensor, ...]:
        zeros = row.new_zeros(self.rnn.num_layers, row.shape[0], self.rnn.hidden_size)
        return (zeros, zeros) if isinstance(self.rnn.rnn_cells[0], nn.LSTMCell) else (zeros,)

    def _run(
        self,
        inputs: Tensor,
        time_axis: int | None,
        state: Sequence[Tensor],
        context: Tensor,
        memory_args: Sequence[object],
    ) -> DecoderOutput:
        attention, first = self.attn, name_state(self._get_cells(), state) | {"context": context}
        if isinstance(attention, LocationAwareAttention):
            first["history"] = attention.prev_attn.unsqueeze(1)
        dropouts = Dropouts(get_probability(self.drop), between_cells=get_common_probability(self.rnn.dropout_layers))
        config = DecoderConfig(
            "context", activation="identity", detaches_history=True, time_axis=time_axis, dropouts=dropouts
        )
        call = self._create_call(config, first, *memory_args)
        if isinstance(attention, KeyValueAttention) and (bias := attention.query_linear.bias) is not None:
            call.tensors["query_bias"] = bias / attention.scaling
        result = run_or_fall_back(call, inputs)
        if "history" in first:
            attention.prev_attn = result.state["history"].squeeze(1)
        return result

    def _get_memory_args(self, memory: Tensor, lengths: Tensor) -> tuple[object, ...]:
        """The arguments of `_describe`. After a reset, this sets up the attention as its own first step would."""
        attention = self.attn
        attention._initialize_state(memory, lengths)
        if isinstance(attention, KeyValueAttention):
            return attention.keys, attention.values, attention.mask, attention.scaling
        require(isinstance(attention.scaling, (int, float)))
        output_layer = runtime.get_weight_and_bias(attention.mlp_out)
        return attention.precomputed_enc_h, memory, attention.mask, attention.scaling, *output_layer

    def _describe(self, keys: Tensor, memory: Tensor, mask: Tensor, scaling: float, *mlp_out: Tensor) -> Described:
        attention, padding = self.attn, mask == 0
        if isinstance(attention, KeyValueAttention):
            call_options = CallOptions(memory, key_padding_mask=padding.squeeze(-1))
            return Described(keys, call_options, lambda _: Projections(attention.query_linear.weight / scaling))
        # The weights sum to 1, so mlp_out can be applied once to the memory, and not to each context.
        output_layer = Projections(key_weight=mlp_out[0], key_bias=mlp_out[1])
        output_layer.check(memory)
        require(padding.shape == memory.shape[:2])
        values = output_layer.apply(memory, None, AttentionOptions(present=~padding), None)[1]

        def project(_: Tensor | None) -> Projections:
            other_bias = attention.mlp_loc.bias if isinstance(attention, LocationAwareAttention) else None
            return add_query_layer(attention._create_score(), keys, attention.mlp_dec, other_bias)

        return Described(keys, CallOptions(values, key_padding_mask=padding, scale=scaling), project)

    def _find_unsupported_option(self) -> str | None:
        count = self.rnn.num_layers
        return get_stack_fallback_reason(self._get_cells(), count, self.rnn.dropout_layers, count - 1)

    def _run_probe(self, probe: Probe) -> object:
        for dropout in self.rnn.dropout_layers:
            dropout.p = self.rnn.dropout_layers[0].p
        inputs = probe.create_normal(probe.step_count, self.rnn.rnn_cells[0].input_size - self.attn_dim)
        memory, lengths = probe.create_memory(self.attn._get_probe_widths()[0]), probe.create_lengths()
        results = [self(inputs, memory, (lengths - 0.4) / probe.source_length), getattr(self.attn, "prev_attn", None)]
        self.attn.reset()
        state, context = None, inputs.new_zeros(len(inputs), self.attn_dim)
        with torch.no_grad():
            for row in inputs.unbind(1):
                results.append(step := self.forward_step(row, state, context, memory, lengths))
                _, state, context, _ = step
        return results, self.attn.mask
