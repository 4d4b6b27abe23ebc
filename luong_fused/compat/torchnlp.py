"""The layer of pytorch-nlp 0.5.0."""

import torch
from torch import Tensor, nn

from .machinery.base import SOFTMAX, Described, Replacement, fused, require
from .machinery.probe import Probe


class Attention(Replacement):
    _attributes = "attention_type linear_out tanh"
    _bypassed = {"softmax": SOFTMAX}
    _called = ("linear_in",)

    def __init__(self, dimensions: int, attention_type: str = "general") -> None:
        super().__init__()
        self.attention_type = attention_type
        if reason := self._find_unsupported_option():
            raise ValueError(reason)
        if attention_type == "general":
            self.linear_in = nn.Linear(dimensions, dimensions, bias=False)
        self.linear_out = nn.Linear(2 * dimensions, dimensions, bias=False)
        self.tanh = nn.Tanh()

    def _project_query(self, query: Tensor) -> Tensor:
        """Unlike OpenNMT's, the output layer sees this too."""
        return (
            self._call_linear("linear_in", query.flatten(0, 1)).view(query.shape)
            if self.attention_type == "general"
            else query
        )

    def _compute_output(self, mixed: Tensor, query: Tensor) -> Tensor:
        return self.tanh(self._call_linear("linear_out", torch.cat([mixed, query], 2).flatten(0, 1)).view(query.shape))

    @fused
    def forward(self, query: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Output and weights for `query` [B, T, H] and the memory `context` [B, S, H]."""
        require(query.dim() == 3)
        query = self._project_query(query)
        mixed, weights = self._attend(query, context)
        return self._compute_output(mixed, query), weights

    def _plain(self, query: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        if query.dim() != 3:
            raise ValueError(f"query must have shape [batch, queries, width], got {list(query.shape)}")
        query = self._project_query(query)
        weights = query.bmm(context.transpose(1, 2)).softmax(2)
        return self._compute_output(weights.bmm(context), query), weights

    def _describe(self, context: Tensor) -> Described:
        return Described(context)

    def _find_unsupported_option(self) -> str | None:
        known = self.attention_type in ("dot", "general")
        return None if known else f"attention_type must be 'dot' or 'general', got {self.attention_type!r}"

    def _run_probe(self, probe: Probe) -> object:
        width = self.linear_out.out_features
        return self(probe.create_normal(probe.step_count, width), probe.create_memory(width))
