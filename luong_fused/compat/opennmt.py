"""The layer and the input-feeding decoder of OpenNMT-py 3.5.1."""

from typing import ClassVar, Protocol, TypedDict, cast

import torch
from torch import Tensor, nn

from ..attention import projections
from ..attention.projections import Projections
from ..core import runtime
from ..core.arguments import CallOptions
from ..decoding.config import DecoderConfig, Dropouts
from .machinery.base import AFFINE, DROPOUT, LINEAR, WRAPPER, Described, Replacement, fused, require
from .machinery.decoders import (
    DecoderReplacement,
    add_query_layer,
    get_probability,
    name_state,
    run_or_fall_back,
    stack_state,
)
from .machinery.probe import Probe
from .machinery.scores import copy_for_backward, get_score_vector, masked_softmax


class _OptionError(ValueError, AssertionError):
    """OpenNMT-py asserts its options, and eole raises ValueError."""


class GlobalAttention(Replacement):
    _attributes = "dim attn_type attn_func linear_out"
    _operations, _branch_count = "sparsemax sequence_mask", 5
    _bypassed = {"linear_in": LINEAR, "linear_context": AFFINE, "v": AFFINE}
    _called = ("linear_query", "linear_cover")
    _step_keyword = "step"  # for a decoder that keeps its own loop

    def __init__(self, dim: int, coverage: bool = False, attn_type: str = "dot", attn_func: str = "softmax") -> None:
        super().__init__()
        self.dim, self.attn_type, self.attn_func = dim, attn_type, attn_func
        if reason := self._find_unsupported_option():
            raise _OptionError(reason)
        if attn_type == "general":
            self.linear_in = nn.Linear(dim, dim, bias=False)
        elif attn_type == "mlp":
            self.linear_context = nn.Linear(dim, dim, bias=False)
            self.linear_query = nn.Linear(dim, dim)
            self.v = nn.Linear(dim, 1, bias=False)
        self.linear_out = nn.Linear(2 * dim, dim, bias=attn_type == "mlp")
        self.linear_cover = nn.Linear(1, dim, bias=False) if coverage else None

    @fused
    def forward(
        self, src: Tensor, enc_out: Tensor, src_len: Tensor | None = None, coverage: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Output and weights for the query `src`, [B, H] or [B, T, H], and `enc_out` [B, S, H]."""
        if coverage is not None:
            self._check_arguments((enc_out, src_len), src)  # before the memory is changed
        return self._run_fused(src, self._add_coverage(enc_out, coverage), src_len)

    def _plain(
        self, src: Tensor, enc_out: Tensor, src_len: Tensor | None = None, coverage: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        positions = torch.arange(enc_out.shape[1], device=enc_out.device)
        padding = None if src_len is None else positions >= src_len.to(enc_out.device)[:, None, None]
        return self._run_plain(src, self._add_coverage(enc_out, coverage), padding)

    def _add_coverage(self, memory: Tensor, coverage: Tensor | None) -> Tensor:
        # In place, as in the original: the caller's memory accumulates the coverage from call to call.
        return memory if coverage is None else torch.tanh(memory.add_(self._project_coverage(memory, coverage)))

    def _project_coverage(self, memory: Tensor, coverage: Tensor) -> Tensor:
        if getattr(self, "linear_cover", None) is None:
            raise _NoCoverageError("coverage needs a layer built with coverage=True")
        return self.linear_cover(coverage.reshape(-1, 1)).view_as(memory)  # type: ignore[misc]

    def _compute_output(self, context: Tensor, src: Tensor) -> Tensor:
        output = self._call_linear("linear_out", torch.cat([context, src], -1).flatten(0, -2)).view(src.shape)
        return output if self.attn_type == "mlp" else torch.tanh(output)

    def _run_fused(self, src: Tensor, memory: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        additive = self.attn_type == "mlp"
        query = self._call_linear("linear_query", src) if additive else src
        context, weights = self._attend(query, memory, padding, self.attn_type, at_once=additive)
        return self._compute_output(context, src), weights

    def _run_plain(self, src: Tensor, memory: Tensor, padding: Tensor | None) -> tuple[Tensor, Tensor]:
        if reason := self._find_unsupported_option():
            raise ValueError(reason)
        queries = src.unsqueeze(1) if src.dim() == 2 else src
        if self.attn_type == "mlp":
            sums = self.linear_query(queries).unsqueeze(2) + self.linear_context(memory).unsqueeze(1)
            scores = self.v(sums.tanh()).squeeze(3)
        else:
            scores = (self.linear_in(queries) if self.attn_type == "general" else queries).bmm(memory.transpose(1, 2))
        weights = masked_softmax(scores, padding)
        context = weights.bmm(memory).view(*src.shape[:-1], memory.shape[2])
        return self._compute_output(context, src), weights.squeeze(1) if src.dim() == 2 else weights

    def _create_call_options(self, lengths: Tensor | None) -> CallOptions:
        return CallOptions(lengths=lengths)

    def _create_score(self, memory: Tensor, query: Tensor | None) -> Projections:
        if self.attn_type == "dot":
            return Projections()
        if self.attn_type == "general":  # (W h) · m, so the memory's side is W transposed
            return projections.general(self.linear_in.weight.T, memory, query)
        return Projections(None, self.linear_context.weight, self.linear_context.bias, get_score_vector(self.v))

    def _describe(self, memory: Tensor, padding: Tensor | None, attn_type: str = "") -> Described:
        """`attn_type` only keeps a binding from outliving that option."""
        return Described(memory, self._create_call_options(padding), lambda query: self._create_score(memory, query))

    def _find_unsupported_option(self) -> str | None:
        if self.attn_type not in ("dot", "general", "mlp"):
            return f"attn_type must be 'dot', 'general' or 'mlp', got {self.attn_type!r}"
        return None if self.attn_func == "softmax" else f"only attn_func='softmax' is fused, got {self.attn_func!r}"

    def _create_probe_padding(self, probe: Probe) -> Tensor:
        return probe.create_lengths()

    def _run_probe(self, probe: Probe) -> object:
        query, memory = probe.create_normal(self.dim), probe.create_memory(self.dim)
        padding = self._create_probe_padding(probe)
        results = [self(query, memory), self(probe.create_normal(probe.step_count, self.dim), memory, padding)]
        if getattr(self, "linear_cover", None) is not None:
            coverage = probe.create_normal(probe.source_length)
            results.append(self(query, probe.create_memory(self.dim), padding, coverage))
        return results


class _NoCoverageError(ValueError, AttributeError):
    """The original fails on its missing attribute."""


class _StackedCells(Protocol):
    layers: nn.ModuleList
    dropout: nn.Dropout
    num_layers: int


class _State(TypedDict):
    hidden: tuple[Tensor, ...]
    input_feed: Tensor
    coverage: Tensor | None


class InputFeedRNNDecoder(DecoderReplacement):
    """Only for `fuse`. The original's `forward` goes on keeping the state."""

    _entry = "_run_forward_pass"
    _attention_name, _cells_name, _output_name = "attn", "rnn.layers", "attn.linear_out"
    _attention_class = GlobalAttention
    _search_method, _padding_argument = "init_state", "src_len"
    _attributes = "state attentional copy_attn _reuse_copy_attn _coverage context_gate layers num_layers"
    _branch_count, _wrapper_branch_count = 13, 2
    _bypassed = {
        "rnn": WRAPPER,
        "rnn.dropout": DROPOUT,
        "dropout": DROPOUT,
        "attn.linear_out": AFFINE,
        "attn.linear_query": AFFINE,
    }
    _called = ("embeddings",)
    _unprobed: ClassVar[tuple[str, ...]] = ("embeddings",)
    attn: GlobalAttention
    dropout: nn.Dropout
    embeddings: nn.Module
    rnn: _StackedCells
    state: _State

    @fused
    def _run_forward_pass(self, tgt: Tensor, enc_out: Tensor, src_len: Tensor | None = None) -> tuple[object, ...]:
        state, outputs, alignments = self._run(self.embeddings(tgt), enc_out, src_len)
        if self._reuse_copy_attn:
            alignments = {"std": alignments["std"], "copy": alignments["std"].clone()} | alignments
        return state, outputs, alignments

    def _run(
        self, embedded: Tensor, memory: Tensor, padding: Tensor | None
    ) -> tuple[object, Tensor, dict[str, Tensor]]:
        """The hidden state, the outputs, [B, T, H], and the alignments, [T, B, S]."""
        hidden = self.state["hidden"]
        require(embedded.dim() == 3 and embedded.shape[1] > 0 and isinstance(hidden, tuple) and hidden[0].dim() == 3)
        first = name_state(self._get_cells(), hidden)
        first["output"] = copy_for_backward(self.state["input_feed"].squeeze(0))
        dropouts = Dropouts(between_cells=get_probability(self.rnn.dropout), outputs=get_probability(self.dropout))
        config = DecoderConfig(
            "output", activation="identity" if self.attn.attn_type == "mlp" else "tanh", dropouts=dropouts
        )
        call = self._create_call(config, first, memory, padding, embedded.shape[1] == 1)
        outputs, weights, last = run_or_fall_back(call, copy_for_backward(embedded))
        assert weights is not None
        alignments = {"std": weights.transpose(0, 1).contiguous()}
        if self._coverage:
            total, before = alignments["std"].cumsum(0), self.state["coverage"]
            alignments["coverage"] = total if before is None else total + before
        return stack_state(last, hidden), outputs, alignments

    def _describe(self, memory: Tensor, padding: Tensor | None, single_step: bool) -> Described:
        attention = self.attn

        def project(_: Tensor | None) -> Projections:
            score = attention._create_score(memory, self.state["hidden"][0][-1] if single_step else None)
            return add_query_layer(score, memory, attention.linear_query) if attention.attn_type == "mlp" else score

        return Described(memory, attention._create_call_options(padding), project)

    def _always_projects_memory(self) -> bool:
        return self.attn.attn_type == "mlp"

    def _find_unsupported_option(self) -> str | None:
        if not self.attentional:
            return "it does not use its attention"
        for name in ("context_gate", "copy_attn"):
            if runtime.get_submodule(self, name) is not None:
                return f"it has a {name}, which the fused loop does not compute"
        cells = list(self.rnn.layers)
        known = nn.LSTMCell if isinstance(cells[0], nn.LSTMCell) else nn.GRUCell
        if len(cells) != self.rnn.num_layers or not all(runtime.is_unmodified_module(cell, known) for cell in cells):
            return f"one of its cells has hooks, or is not a plain {known.__name__}"
        return None

    def _run_probe(self, probe: Probe) -> object:
        cell, layer_count = cast(nn.RNNCellBase, self.rnn.layers[0]), self.rnn.num_layers
        width, state_count = cell.hidden_size, 1 + isinstance(cell, nn.LSTMCell)
        hidden = tuple(probe.create_normal(layer_count, width, batch_axis=1) for _ in range(state_count))
        self.state = {"hidden": hidden, "input_feed": probe.create_normal(1, width, batch_axis=1), "coverage": None}
        memory, padding = probe.create_memory(width), {self._padding_argument: self.attn._create_probe_padding(probe)}
        inputs = [probe.create_normal(count, cell.input_size - width) for count in (probe.step_count, 1)]
        return [self(embedded, memory, **padding) for embedded in inputs], self.state
