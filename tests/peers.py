"""Plain PyTorch layers with the names and calls of some that `fuse` knows."""

import weakref

import pytest
import torch
from torch import nn

from benchmarks.translation_models import AttentionLayer, BahdanauAttention  # noqa: F401 (pickles name them here)
from luong_fused.attention.projections import Projections, project_rows


@pytest.fixture
def projected(monkeypatch):
    """A weak reference to the keys of each projection of a memory that the fused code has made."""
    made, apply = [], Projections.apply

    def counted(score, *arguments):
        results = apply(score, *arguments)
        if score.key_weight is not None:
            made.append(weakref.ref(results[1]))
        return results

    def project_for_decoder(memory, *parameters):
        keys = project_rows(memory, *parameters)
        if len(parameters) == 2:  # a weight and a bias: not the output projection that a decoder folds into the values
            made.append(weakref.ref(keys))
        return keys

    monkeypatch.setattr(Projections, "apply", counted)
    monkeypatch.setattr("luong_fused.decoding.preparation.project_rows", project_for_decoder)
    return made


class Attn(nn.Module):
    def __init__(self, method, hidden_size):
        super().__init__()
        self.method, self.hidden_size = method, hidden_size
        if method != "dot":
            self.attn = nn.Linear(hidden_size * (2 if method == "concat" else 1), hidden_size)
        if method == "concat":
            self.v = nn.Parameter(torch.randn(hidden_size))

    def scores(self, hidden, memory):
        if self.method == "concat":
            return torch.tanh(self.attn(torch.cat([hidden.expand_as(memory), memory], 2))) @ self.v
        return (hidden * (self.attn(memory) if self.method == "general" else memory)).sum(2)

    def forward(self, hidden, encoder_outputs):
        return self.scores(hidden, encoder_outputs).T.softmax(1)[:, None]


def _pairs(hidden, encoder_outputs):
    return torch.cat([hidden.expand(len(encoder_outputs), -1, -1), encoder_outputs], 2).transpose(0, 1)


def seq2seq_attention(edition, memory_size, hidden_size):
    """The layer of pytorch-seq2seq, as one of its editions names its parts. Tutorial 4's takes a mask."""

    class Attention(nn.Module):
        if edition == "present":

            def forward(self, hidden, encoder_outputs):
                return self.v_fc(self.attn_fc(_pairs(hidden, encoder_outputs)).tanh())[..., 0].softmax(1)

        elif edition == "first":

            def forward(self, hidden, encoder_outputs):
                return (self.attn(_pairs(hidden, encoder_outputs)).tanh() @ self.v).softmax(1)

        else:

            def forward(self, hidden, encoder_outputs, mask):
                scores = self.v(self.attn(_pairs(hidden, encoder_outputs)).tanh())[..., 0]
                return scores.masked_fill(mask == 0, -1e10).softmax(1)

    layer, suffix = Attention(), "_fc" * (edition == "present")
    v = nn.Parameter(torch.rand(hidden_size)) if edition == "first" else nn.Linear(hidden_size, 1, bias=False)
    setattr(layer, f"attn{suffix}", nn.Linear(hidden_size + memory_size, hidden_size))
    setattr(layer, f"v{suffix}", v)
    return layer


class Decoder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def attend(self, query, memory):
        return (self.attention(query[None], memory) @ memory.transpose(0, 1))[:, 0].tanh()

    def forward(self, query, memory, between=lambda model, memory: None):
        for _ in range(3):
            query = self.attend(self.attend(query, memory), memory)
            between(self, memory)
        return query.square().sum()
