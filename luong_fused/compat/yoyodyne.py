"""The attention of yoyodyne 0.5.27, for `fuse`."""

from torch import Tensor, nn

from ..attention.projections import Projections
from ..core.arguments import CallOptions
from .machinery.base import AFFINE, Described, Replacement, fused, require
from .machinery.probe import Probe
from .machinery.scores import copy_for_backward, get_score_vector, is_mask


class Attention(Replacement):
    _operations = "defaults NEG_INF"
    _bypassed = {"M": AFFINE, "V": AFFINE}
    M: nn.Linear
    V: nn.Linear

    @fused
    def forward(self, encoded: Tensor, hidden: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        require(hidden.dim() == 3 and mask is not None and is_mask(mask, 2))
        return self._attend(copy_for_backward(hidden[:, -1:]), encoded, mask, at_once=True)

    def _describe(self, memory: Tensor, padding: Tensor) -> Described:
        def project(_: Tensor | None) -> Projections:
            weight, width = self.M.weight, memory.shape[2]  # it sees [memory; query], the memory first
            return Projections(weight[:, width:], weight[:, :width], self.M.bias, get_score_vector(self.V))

        return Described(memory, CallOptions(key_padding_mask=padding), project)

    def _run_probe(self, probe: Probe) -> object:
        memory = probe.create_memory(self.M.in_features - self.M.out_features)
        return self(memory, probe.create_normal(2, self.M.out_features), probe.create_mask(at_padding=True))
