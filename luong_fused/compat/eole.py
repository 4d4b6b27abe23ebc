"""The layer and the input-feeding decoder of eole 0.6.4: OpenNMT-py's, with a padding mask in place of lengths."""

import torch
from torch import Tensor

from ..core.arguments import CallOptions
from . import opennmt
from .machinery.base import fused, require
from .machinery.probe import Probe
from .machinery.scores import is_mask


class GlobalAttention(opennmt.GlobalAttention):
    _branch_count = 6

    @fused
    def forward(
        self, src: Tensor, enc_out: Tensor, src_pad_mask: Tensor | None = None, coverage: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Output and weights. `src_pad_mask` is [B, 1, S], True at padding."""
        return self._run_fused(src, self._add_coverage(enc_out, coverage), src_pad_mask)

    def _plain(
        self, src: Tensor, enc_out: Tensor, src_pad_mask: Tensor | None = None, coverage: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._run_plain(src, self._add_coverage(enc_out, coverage), src_pad_mask)

    def _add_coverage(self, memory: Tensor, coverage: Tensor | None) -> Tensor:
        if coverage is None or self.linear_cover is None:
            return memory
        return torch.tanh(memory + self._project_coverage(memory, coverage))

    def _create_call_options(self, padding: Tensor | None) -> CallOptions:
        require(is_mask(padding, 3))
        return CallOptions(mask=None if padding is None else padding.logical_not())

    def _create_probe_padding(self, probe: Probe) -> Tensor:
        return probe.create_mask(at_padding=True)[:, None]


class InputFeedRNNDecoder(opennmt.InputFeedRNNDecoder):
    """Only for `fuse`."""

    _branch_count, _wrapper_branch_count = 9, 3
    _padding_argument, _unprobed = "src_pad_mask", ()

    @fused
    def _run_forward_pass(self, emb: Tensor, enc_out: Tensor, src_pad_mask: Tensor | None = None) -> tuple[object, ...]:
        require(src_pad_mask is None or src_pad_mask.shape[1:2] == (1,))
        state, outputs, alignments = self._run(emb, enc_out, src_pad_mask)
        return state, outputs, {name: steps.transpose(0, 1).contiguous() for name, steps in alignments.items()}
