"""The recurrent attention layers of ESPnet 202611, for `fuse`."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..core.arguments import CallOptions
from ..core.options import Location
from .machinery.base import AFFINE, LINEAR, Described, Part, Replacement, fused, require
from .machinery.probe import Probe
from .machinery.scores import check_convolution, create_location, get_score_vector, is_mask

type Lengths = Tensor | Sequence[int]
type Steps = list[Tensor]  # the weights of each earlier step

_CONVOLVED = {"gvec": AFFINE, "loc_conv": Part(nn.Conv2d), "mlp_att": LINEAR}


class AttAdd(Replacement):
    _attributes = "pre_compute_enc_h enc_h h_length mask han_mode dunits att_dim"
    _operations, _branch_count = "make_pad_mask to_device", 4
    _bypassed: ClassVar[dict[str, Part]] = {"gvec": AFFINE}
    _called, _search_method = ("mlp_enc", "mlp_dec"), "reset"
    _probe_dtype = torch.float32  # the coverage layers make their first weights in it
    pre_compute_enc_h: Tensor  # these three are None after a `reset`
    enc_h: Tensor
    mask: Tensor
    dunits: int
    reset: Callable[[], None]
    mlp_enc: nn.Linear
    mlp_dec: nn.Linear
    gvec: nn.Linear
    loc_conv: nn.Conv2d
    mlp_att: nn.Linear

    @fused
    def forward(
        self,
        enc_hs_pad: Tensor,
        enc_hs_len: Lengths,
        dec_z: Tensor | None,
        att_prev: Tensor | None,
        scaling: float = 2.0,
    ) -> tuple[Tensor, Tensor]:
        self._initialize_state(enc_hs_pad, enc_hs_len)
        return self._attend_to_state(self._project_query(enc_hs_pad, dec_z), scaling)

    def _initialize_state(self, memory: Tensor, lengths: Lengths) -> None:
        """After a `reset`, set the attributes that the original's first step sets."""
        if self.mask is None:
            lengths = torch.as_tensor(lengths).long()
            require(memory.dim() == 3 and lengths.shape == memory.shape[:1] and lengths.numel() > 0)
            require(lengths.max() == memory.shape[1], "its longest sentence is not as long as the memory")
            self.mask = torch.arange(memory.shape[1], device=memory.device) >= lengths.to(memory.device)[:, None]
        if self.pre_compute_enc_h is None:
            self.enc_h, self.h_length, self.pre_compute_enc_h = memory, memory.shape[1], self._project_keys(memory)

    def _project_keys(self, memory: Tensor) -> Tensor:
        return self.mlp_enc(memory)

    def _create_uniform_weights(self, dtype: torch.dtype) -> Tensor:
        """Return the weights before the first step: 1 / length, and zeros for an empty source."""
        inside = (~self.mask).to(dtype)
        return inside / inside.sum(1, keepdim=True).clamp(min=1)

    def _project_query(self, memory: Tensor, query: Tensor | None) -> Tensor:
        shape = memory.shape[0], self.dunits
        return self._call_linear("mlp_dec", memory.new_zeros(shape) if query is None else query.view(shape))

    def _attend_to_state(self, query: Tensor, scaling: float, history: Tensor | None = None) -> tuple[Tensor, Tensor]:
        require(isinstance(scaling, (int, float)) and is_mask(self.mask, 2))
        history = None if history is None else history.unsqueeze(1)
        keys = self.pre_compute_enc_h
        return self._attend(query, keys, self.enc_h, self.mask, scaling, history=history, at_once=True)

    def _create_score(self) -> Projections:
        location = create_location(self.loc_conv, self.mlp_att) if "loc_conv" in self._bypassed else None
        return Projections(v=get_score_vector(self.gvec), location=location)

    def _describe(self, keys: Tensor, memory: Tensor, padding: Tensor, scaling: float) -> Described:
        return Described(
            keys, CallOptions(memory, key_padding_mask=padding, scale=scaling), lambda _: self._create_score()
        )

    def _find_unsupported_option(self) -> str | None:
        if self.han_mode:
            return "in han_mode the memory changes at every call"
        return check_convolution(self.loc_conv) if "loc_conv" in self._bypassed else None

    def _run_probe(self, probe: Probe) -> object:
        memory, lengths = probe.create_memory(self.mlp_enc.in_features), list(probe.lengths)
        self.reset()
        context, history = self(memory, lengths, None, None)
        contexts = [context]
        for _ in range(probe.step_count):
            context, history = self(memory, lengths, probe.create_normal(self.dunits), history)
            contexts.append(context)
        self.reset()
        return contexts, history, self(memory, lengths, probe.create_normal(self.dunits), None, 1.3)


class AttDot(AttAdd):
    _bypassed = {}

    def _project_keys(self, memory: Tensor) -> Tensor:
        return self.mlp_enc(memory).tanh()

    def _project_query(self, memory: Tensor, query: Tensor | None) -> Tensor:
        return super()._project_query(memory, query).tanh()

    def _create_score(self) -> Projections:
        return Projections()


class AttLoc(AttAdd):
    _operations, _branch_count = f"{AttAdd._operations} _apply_attention_constraint", 6
    _bypassed = _CONVOLVED

    @fused
    def forward(
        self,
        enc_hs_pad: Tensor,
        enc_hs_len: Lengths,
        dec_z: Tensor | None,
        att_prev: Tensor | None,
        scaling: float = 2.0,
        last_attended_idx: int | None = None,
        backward_window: int = 1,
        forward_window: int = 3,
    ) -> tuple[Tensor, Tensor]:
        require(last_attended_idx is None, "it was given last_attended_idx")
        self._initialize_state(enc_hs_pad, enc_hs_len)
        if att_prev is None:
            att_prev = self._create_uniform_weights((enc_hs_pad if dec_z is None else dec_z).dtype)
        return self._attend_to_state(self._project_query(enc_hs_pad, dec_z), scaling, att_prev)


class AttCovLoc(AttAdd):
    _bypassed, _branch_count = _CONVOLVED, 5

    @fused
    def forward(  # type: ignore[override]
        self,
        enc_hs_pad: Tensor,
        enc_hs_len: Lengths,
        dec_z: Tensor | None,
        att_prev_list: Steps | None,
        scaling: float = 2.0,
    ) -> tuple[Tensor, Steps]:
        self._initialize_state(enc_hs_pad, enc_hs_len)
        if att_prev_list is None:
            att_prev_list = [self._create_uniform_weights(torch.float32)]
        require(isinstance(att_prev_list, list) and att_prev_list)
        require(all(weights.shape == att_prev_list[0].shape for weights in att_prev_list))
        query = self._project_query(enc_hs_pad, dec_z)
        context, weights = self._attend_to_state(query, scaling, torch.stack(att_prev_list).sum(0))
        att_prev_list.append(weights)
        return context, att_prev_list


class AttCov(AttCovLoc):
    _bypassed = {"gvec": AFFINE, "wvec": AFFINE}
    wvec: nn.Linear

    def _project_query(self, memory: Tensor, query: Tensor | None) -> Tensor:
        projected = super()._project_query(memory, query)
        return projected if self.wvec.bias is None else projected + self.wvec.bias

    def _create_score(self) -> Projections:
        return super()._create_score()._replace(location=Location(self.wvec.weight.new_ones(1, 1, 1), self.wvec.weight))
