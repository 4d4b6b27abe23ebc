"""The layer of PyTorch's chatbot tutorial."""

import torch
from torch import Tensor, nn

from ..attention import projections
from ..attention.projections import Projections
from .machinery.base import AFFINE, Described, Replacement, fused, require
from .machinery.probe import Probe
from .machinery.scores import add_zero_gradient, copy_for_backward, skip_context


class Attn(Replacement):
    _attributes = "method v"
    _bypassed = {"attn": AFFINE}

    def __init__(self, method: str, hidden_size: int) -> None:
        super().__init__()
        self.method, self.hidden_size = method, hidden_size
        if reason := self._find_unsupported_option():
            raise ValueError(reason)
        if method != "dot":
            self.attn = nn.Linear(hidden_size * (2 if method == "concat" else 1), hidden_size)
        if method == "concat":
            self.v = nn.Parameter(torch.empty(hidden_size))
            self._reset_v()

    def _reset_v(self) -> None:
        nn.init.uniform_(self.v, -(len(self.v) ** -0.5), len(self.v) ** -0.5)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.method == "concat":
            self._reset_v()

    @fused
    def forward(self, hidden: Tensor, encoder_outputs: Tensor) -> Tensor:
        """The weights, [B, 1, S], for `hidden` [1, B, H] and `encoder_outputs` [S, B, H]."""
        require(encoder_outputs.dim() == 3 and (hidden.dim() == 2 or (hidden.dim() == 3 and hidden.shape[0] == 1)))
        query = hidden.transpose(0, 1) if hidden.dim() == 3 else hidden.unsqueeze(1)
        if self.method == "concat":
            return self._attend(copy_for_backward(query), encoder_outputs, self.method, at_once=True)[1]
        return self._attend(query, encoder_outputs, self.method)[1]

    def _plain(self, hidden: Tensor, encoder_outputs: Tensor) -> Tensor:
        if self.method == "concat":
            pairs = torch.cat([hidden.expand(encoder_outputs.shape[0], -1, -1), encoder_outputs], 2)
            terms = self.attn(pairs).tanh() * self.v
        else:
            terms = hidden * (self.attn(encoder_outputs) if self.method == "general" else encoder_outputs)
        return terms.sum(2).t().softmax(1).unsqueeze(1)

    def _describe(self, encoder_outputs: Tensor, method: str) -> Described:
        memory = (copy_for_backward(encoder_outputs) if method == "concat" else encoder_outputs).transpose(0, 1)

        def project(query: Tensor | None) -> Projections:
            if method == "dot":
                return Projections()
            if method == "general":
                return projections.general(add_zero_gradient(self.attn.weight, self.attn.bias), memory, query)
            return projections.concat(
                self.attn.weight, self.v, self.attn.bias, self.attn.weight.shape[1] - memory.shape[2]
            )

        return Described(memory, skip_context(memory), project)

    def _get_bypassed_parameters(self) -> list[Tensor | None]:
        return [*super()._get_bypassed_parameters(), self.v if self.method == "concat" else None]

    def _find_unsupported_option(self) -> str | None:
        known = self.method in ("dot", "general", "concat")
        return None if known else f"method must be 'dot', 'general' or 'concat', got {self.method!r}"

    def _run_probe(self, probe: Probe) -> object:
        return self(probe.create_normal(1, self.hidden_size, batch_axis=1), probe.create_memory(self.hidden_size, 1))
