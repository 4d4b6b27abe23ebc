"""The cases that time the attention alone: their inputs, and each provider's way to compute the context."""

import copy
import functools
from collections.abc import Callable
from typing import Self, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, scaled_dot_product_attention

import luong_fused
from luong_fused.accuracy import baseline

from . import measure
from .baselines import compile_function
from .case import BenchmarkCase, Reference, Results, Runner, create_training_runner
from .providers import BASELINES
from .workloads import CaseConfig

MAX_CHUNK_ELEMENTS = 1 << 25  # of the reference's largest tensor, unless one batch element needs more


class _CallOptions(TypedDict):
    lengths: Tensor | None
    need_weights: bool


def list_providers(config: CaseConfig) -> list[str]:
    names = ["eager", "compile", "function", "bind"]
    names += [] if config.score == "additive" else ["module"]
    names += ["sdpa", "no weights"] if config.score in ("dot", "general") else []
    return names + (["tutorial"] if config.mode != "sequence" and config.workload.beam == 1 else [])


def _run_tutorial_step(
    score: str, memory: Tensor, padding_mask: Tensor | None, parameters: list[Tensor], query: Tensor
) -> tuple[Tensor, Tensor]:
    """Attend as PyTorch's tutorials do: no projection is hoisted, and products are broadcast."""
    if score == "concat":
        weight, v = parameters
        pairs = torch.cat([query.expand(-1, memory.shape[1], -1), memory], 2)
        scores = (v * linear(pairs, weight).tanh()).sum(2)[:, None]
    else:
        scores = (query * (memory if score == "dot" else linear(memory, parameters[0]))).sum(2)[:, None]
    weights = (scores if padding_mask is None else scores.masked_fill(padding_mask, -torch.inf)).softmax(-1)
    return torch.bmm(weights, memory), weights


def _create_sdpa_function(padding_mask: Tensor | None, dtype: torch.dtype) -> baseline.AttentionFunction:
    """Prepare the mask once. SDPA would convert a boolean mask, and pad unaligned rows, at every call."""
    bias = None
    if padding_mask is not None:
        source_length = padding_mask.shape[2]
        aligned = pad(padding_mask, (0, -source_length % 16))[:, None]
        bias = torch.zeros_like(aligned, dtype=dtype).masked_fill_(aligned, -torch.inf)[..., :source_length]

    def run_sdpa(query: Tensor, memory: baseline.ProjectedMemory) -> tuple[Tensor, None]:
        keys, values = memory.keys[:, None], memory.values[:, None]
        return scaled_dot_product_attention(query[:, None], keys, values, bias, scale=1.0).squeeze(1), None

    return run_sdpa


class AttentionInputs:
    def __init__(self, config: CaseConfig) -> None:
        workload, device, dtype = config.workload, measure.DEVICE, getattr(torch, config.dtype)
        batch, source_length, query_width = workload.batch, workload.source, workload.query_width
        memory_width = query_width if config.score in ("dot", "additive") else workload.memory_width
        self.config, self.batch_axis = config, 1 if config.mode == "loop" else 0
        query_shape = {
            "step": (batch, workload.beam),
            "loop": (workload.steps, batch, workload.beam),
            "sequence": (batch, workload.steps),
        }[config.mode]
        torch.manual_seed(0)
        draw_normal = functools.partial(torch.randn, device=device, dtype=dtype)
        # The magnitude of an RNN's states: scores are near 1, and no provider is slowed by denormal weights.
        self.query = 0.2 * draw_normal((*query_shape, query_width))
        self.memory = 0.2 * draw_normal((batch, source_length, memory_width))
        self.grad_context = draw_normal((*query_shape, memory_width))
        self.parameters: dict[str, Tensor] = {"v": draw_normal((query_width,)) * query_width**-0.5}
        if config.score != "additive":
            widths = query_width, memory_width, workload.attention_width if config.score == "concat" else None
            self.layer = luong_fused.LuongAttention(config.score, *widths, device=device, dtype=dtype)
            self.parameters = dict(self.layer.named_parameters())
        self.lengths = self.padding_mask = None
        if config.padded:
            self.lengths = torch.randint((source_length + 1) // 2, source_length + 1, (batch,), device=device)
            self.padding_mask = baseline.create_padding_mask(self.memory, self.lengths)

    def _select_chunk(self, batch_slice: slice, dtype: torch.dtype) -> Self:
        chunk, index = copy.copy(self), (slice(None),) * self.batch_axis + (batch_slice,)
        chunk.query, chunk.grad_context = (x.detach()[index].to(dtype) for x in (self.query, self.grad_context))
        chunk.memory = self.memory.detach()[batch_slice].to(dtype)
        chunk.parameters = {name: parameter.detach().to(dtype) for name, parameter in self.parameters.items()}
        chunk.padding_mask = None if self.padding_mask is None else self.padding_mask[batch_slice]
        return chunk

    def _run_eager_in_chunks(self, dtype: torch.dtype) -> Results:
        """Split the batch, because eager PyTorch's [B, T, S, A] tensor may not fit in memory even in 16 bits."""
        batch = len(self.memory)
        query_count = 1 if self.config.score in ("dot", "general") else self.query.shape[:-1].numel() // batch
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // (query_count * self.memory[0].numel()))
        chunks = [
            self._select_chunk(slice(start, start + chunk_size), dtype).create_runner("eager")()
            for start in range(0, batch, chunk_size)
        ]
        batch_axes = {"output": self.batch_axis, "d_query": self.batch_axis, "d_memory": 0}
        parts = {name: [chunk[name] for chunk in chunks] for name in chunks[0]}
        return {
            name: torch.cat(tensors, batch_axes[name]) if name in batch_axes else torch.stack(tensors).sum(0)
            for name, tensors in parts.items()
        }

    def compute_reference(self) -> Reference:
        return Reference(self._run_eager_in_chunks(torch.float64), self._run_eager_in_chunks(self.memory.dtype))

    def _create_binder(self, provider: str) -> Callable[[], baseline.AttentionStep]:
        """Return the function that runs once for each batch, and returns the function that runs for each query."""
        score, is_loop = self.config.score, self.config.mode == "loop"
        memory, padding_mask, parameters = self.memory, self.padding_mask, list(self.parameters.values())
        if provider == "tutorial":
            return lambda: functools.partial(_run_tutorial_step, score, memory, padding_mask, parameters)
        if provider in BASELINES:
            attention: baseline.AttentionFunction = baseline.compute_attention
            if provider == "sdpa":
                attention = _create_sdpa_function(padding_mask, memory.dtype)
            if is_loop:
                attention = compile_function(attention) if provider == "compile" else attention
                project = functools.partial(baseline.project_memory, score, memory, padding_mask, parameters)
                return lambda: baseline.bind_memory(project(), attention)
            call = compile_function(baseline.run_single_call) if provider == "compile" else baseline.run_single_call
            return lambda: lambda query: call(score, query, memory, padding_mask, parameters, attention)

        options = _CallOptions(lengths=self.lengths, need_weights=provider != "no weights")
        if provider == "bind" or (provider == "no weights" and is_loop):
            if score == "additive":
                return lambda: luong_fused.bind(memory, self.parameters["v"], **options)
            return lambda: self.layer.bind(memory, **options)
        if provider == "module":
            return lambda: lambda query: self.layer(query, memory, **options)
        function = getattr(luong_fused, f"{score}_attention")
        return lambda: lambda query: function(query, memory, *parameters, **options)

    def create_runner(self, provider: str) -> Runner:
        bind_step, is_loop = self._create_binder(provider), self.config.mode == "loop"
        leaves = {"query": self.query, "memory": self.memory, **self.parameters}
        for leaf in leaves.values():
            leaf.requires_grad_(self.config.training)

        def run_forward() -> Tensor:
            return baseline.run_dependent_steps(bind_step(), self.query) if is_loop else bind_step()(self.query)[0]

        def run_inference() -> Results:
            with torch.no_grad():
                return {"output": run_forward()}

        return create_training_runner(run_forward, leaves, self.grad_context) if self.config.training else run_inference

    def compute_minimum_work(self) -> dict[str, float]:
        """Return the least that any implementation must do, in the units of the ceilings."""
        (batch, source_length, memory_width), query_width = self.memory.shape, self.query.shape[-1]
        score, is_training = self.config.score, self.config.training
        query_count = self.query.numel() / query_width
        unpadded_share = 1.0 if self.lengths is None else self.lengths.sum().item() / (batch * source_length)
        pair_count = query_count * source_length * unpadded_share
        input_elements = self.query.numel() + unpadded_share * self.memory.numel()
        elements = input_elements + self.grad_context.numel() + sum(x.numel() for x in self.parameters.values())
        multiply_adds, tanh_count = pair_count * memory_width, 0.0
        if score in ("dot", "general"):
            multiply_adds += pair_count * query_width
            multiply_adds += (score == "general") * min(query_count, batch * source_length) * memory_width * query_width
        else:
            tanh_count = pair_count * len(self.parameters["v"])
            multiply_adds += (score == "concat") * len(self.parameters["v"]) * input_elements
        return {
            "bytes": elements * self.memory.element_size() * (2 if is_training else 1),
            "flops": 2 * multiply_adds * (3 if is_training else 1),
            "special": tanh_count * (1.5 if is_training else 0.5),  # forward, two tanh terms can share a reciprocal
        }


def create_attention_case(config: CaseConfig) -> BenchmarkCase:
    inputs = AttentionInputs(config)
    return BenchmarkCase(
        list_providers(config),
        inputs.create_runner,
        inputs.compute_reference,
        minimum_work=inputs.compute_minimum_work(),
    )
