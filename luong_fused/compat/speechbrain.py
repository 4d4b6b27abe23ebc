"""The layers of SpeechBrain 1.1.2's recurrent decoder, for `fuse`. Its Tacotron 2 is in tacotron.py."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..core.arguments import CallOptions
from .machinery.base import AFFINE, SOFTMAX, Described, Part, Replacement, fused, require
from .machinery.probe import Probe
from .machinery.scores import check_convolution, create_location, get_score_vector


def _create_mask(memory: Tensor, lengths: Tensor) -> Tensor:
    """Return [B, S] in the dtype of `lengths`, zero at the padding."""
    require(memory.dim() == 3 and isinstance(lengths, Tensor) and lengths.shape == memory.shape[:1])
    inside = torch.arange(memory.shape[1], device=lengths.device) < lengths.unsqueeze(1)
    return inside.to(memory.device, lengths.dtype)


class _Stateful(Replacement):
    _search_method, _operations, _branch_count = "reset", "length_to_mask", 2
    _probe_dtype = torch.float32  # the location layer makes its first weights in it
    reset: Callable[[], None]
    mask: Tensor  # None after a `reset`, as are the projections of the memory
    mlp_enc: nn.Linear
    mlp_dec: nn.Linear

    def _get_probe_widths(self) -> tuple[int, int]:
        """Return the widths of the memory and of the query."""
        return self.mlp_enc.in_features, self.mlp_dec.in_features

    def _run_probe(self, probe: Probe) -> object:
        memory_width, query_width = self._get_probe_widths()
        memory, lengths = probe.create_memory(memory_width), probe.create_lengths()
        self.reset()
        return [self(memory, lengths, probe.create_normal(query_width)) for _ in range(probe.step_count)]


class ContentBasedAttention(_Stateful):
    _attributes = "precomputed_enc_h mask scaling mlp_out"
    _bypassed = {"mlp_attn": AFFINE, "softmax": SOFTMAX}
    _called = ("mlp_enc", "mlp_dec")
    precomputed_enc_h: Tensor
    scaling: float
    mlp_attn: nn.Linear
    mlp_out: nn.Linear

    @fused
    def forward(self, enc_states: Tensor, enc_len: Tensor, dec_states: Tensor) -> tuple[Tensor, Tensor]:
        self._initialize_state(enc_states, enc_len)
        context, weights = self._attend_to_state(self._project_query(enc_states, dec_states), enc_states)
        return self._call_linear("mlp_out", context), weights

    def _initialize_state(self, memory: Tensor, lengths: Tensor) -> None:
        """After a `reset`, set the attributes that the original's first step sets."""
        if self.precomputed_enc_h is None:
            self.mask, self.precomputed_enc_h = _create_mask(memory, lengths), self.mlp_enc(memory)

    def _project_query(self, memory: Tensor, query: Tensor) -> Tensor:
        require(query.shape[:-1] == memory.shape[:1] and isinstance(self.scaling, (int, float)))
        return self._call_linear("mlp_dec", query)

    def _attend_to_state(self, query: Tensor, memory: Tensor, history: Tensor | None = None) -> tuple[Tensor, Tensor]:
        keys = self.precomputed_enc_h
        return self._attend(query, keys, memory, self.mask, self.scaling, history=history, at_once=True)

    def _create_score(self) -> Projections:
        return Projections(v=get_score_vector(self.mlp_attn))

    def _describe(self, keys: Tensor, memory: Tensor, mask: Tensor, scaling: float) -> Described:
        return Described(
            keys, CallOptions(memory, key_padding_mask=mask == 0, scale=scaling), lambda _: self._create_score()
        )


class LocationAwareAttention(ContentBasedAttention):
    _attributes, _operations = f"{ContentBasedAttention._attributes} prev_attn", "length_to_mask detach"
    _branch_count = 3
    _bypassed = {**ContentBasedAttention._bypassed, "conv_loc": Part(nn.Conv1d), "mlp_loc": AFFINE}
    conv_loc: nn.Conv1d
    mlp_loc: nn.Linear
    prev_attn: Tensor

    @fused
    def forward(self, enc_states: Tensor, enc_len: Tensor, dec_states: Tensor) -> tuple[Tensor, Tensor]:
        self._initialize_state(enc_states, enc_len)
        query, bias = self._project_query(enc_states, dec_states), self.mlp_loc.bias
        query = query if bias is None else query + bias
        context, weights = self._attend_to_state(query, enc_states, self.prev_attn.unsqueeze(1))
        self.prev_attn = weights.detach()
        return self._call_linear("mlp_out", context), weights

    def _initialize_state(self, memory: Tensor, lengths: Tensor) -> None:
        if self.precomputed_enc_h is None:
            super()._initialize_state(memory, lengths)
            self.prev_attn = torch.where(self.mask == 0, 0, (1 / lengths.float()).unsqueeze(1) * self.mask)

    def _create_score(self) -> Projections:
        return super()._create_score()._replace(location=create_location(self.conv_loc, self.mlp_loc))

    def _find_unsupported_option(self) -> str | None:
        return check_convolution(self.conv_loc)


class KeyValueAttention(_Stateful):
    _attributes = "keys values mask scaling"
    _called = ("key_linear", "value_linear", "query_linear")
    keys: Tensor
    values: Tensor
    scaling: Tensor
    key_linear: nn.Linear
    value_linear: nn.Linear
    query_linear: nn.Linear

    @fused
    def forward(self, enc_states: Tensor, enc_len: Tensor, dec_states: Tensor) -> tuple[Tensor, Tensor]:
        self._initialize_state(enc_states, enc_len)
        require(dec_states.shape[:-1] == self.keys.shape[:1])
        # The scaling is a tensor, which could be on a GPU or learned.
        query = self._call_linear("query_linear", dec_states) / self.scaling
        context, weights = self._attend(query, self.keys, self.values, self.mask, at_once=True)
        return context, weights.unsqueeze(1)

    def _initialize_state(self, memory: Tensor, lengths: Tensor) -> None:
        if self.keys is None:
            self.mask = _create_mask(memory, lengths).unsqueeze(2)
            self.keys, self.values = self.key_linear(memory), self.value_linear(memory)

    def _describe(self, keys: Tensor, values: Tensor, mask: Tensor) -> Described:
        return Described(keys, CallOptions(values, key_padding_mask=mask.squeeze(-1) == 0))

    def _find_unsupported_option(self) -> str | None:
        return None if torch.as_tensor(self.scaling).numel() == 1 else "its scaling is not a single number"

    def _get_probe_widths(self) -> tuple[int, int]:
        return self.key_linear.in_features, self.query_linear.in_features
