"""The accuracy rule, stated once for the tests, the benchmarks and `python -m luong_fused`.

Against the float64 reference on the same inputs, the relative L2 error of every result and gradient is at most

    2 · (plain PyTorch's own error in that dtype) + FLOOR[dtype] + 4 · eps32 · max|score|.

Plain PyTorch's error is that of the literal formula or of the same projections hoisted, whichever is larger.
An error is relative to the tensor or, if that is larger, to the root-sum-square of the terms that it sums.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict, cast

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import reference
from ..core.options import Location, Window, get_accumulator_dtype

FLOOR = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: torch.finfo(torch.float16).eps,
    torch.bfloat16: torch.finfo(torch.bfloat16).eps,
}
Tensors = dict[str, Tensor]
type Attention = Callable[..., Sequence[Tensor | None]]  # gives the context and the weights


class Keywords(TypedDict, total=False):
    """The keywords that every attention function takes."""

    values: Tensor | None
    lengths: Tensor | Sequence[int] | None
    mask: Tensor | None
    key_padding_mask: Tensor | None
    scale: float
    need_weights: bool
    window: Window | None
    dropout_p: float


class Verdict(NamedTuple):
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # False for NaN


def evaluate(function: Attention, inputs: Tensors, options: Keywords, d_results: Sequence[Tensor | None]) -> Tensors:
    """Both results and the gradient of every input.

    Among `inputs`, "center" stands for the window's centre, and "filters" and "location_weight" for the location.
    """
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    keywords: dict[str, object] = {**leaves, **options}
    if "center" in leaves:
        keywords["window"] = cast(Window, options["window"])._replace(center=leaves["center"])
    if "filters" in leaves:
        keywords["location"] = Location(leaves["filters"], leaves["location_weight"])
    keywords = {name: value for name, value in keywords.items() if name not in ("center", "filters", "location_weight")}
    return add_gradients(dict(zip(("context", "weights"), function(**keywords), strict=True)), leaves, d_results)


def add_gradients(named: Mapping[str, Tensor | None], leaves: Tensors, d_results: Sequence[Tensor | None]) -> Tensors:
    found = {name: y.detach() for name, y in named.items() if y is not None}
    pairs = [(named[name], d.to(found[name].dtype)) for name, d in zip(named, d_results, strict=True) if d is not None]
    if pairs:
        outputs, d_outputs = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs, list(leaves.values()), d_outputs, materialize_grads=True)
        found |= {f"d_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return found


def _core_operands(score: str, inputs: Tensors) -> tuple[Tensor, Tensor, Tensor]:
    query = inputs["query"] if inputs["query"].dim() == 3 else inputs["query"][:, None]
    keys = memory = inputs["keys" if score == "additive" else "memory"]
    if score == "general":
        keys = linear(memory, inputs["weight"])
    elif score == "concat":
        query_weight, memory_weight = inputs["weight"].split([query.shape[2], memory.shape[2]], 1)
        query, keys = linear(query, query_weight), linear(memory, memory_weight, inputs.get("bias"))
    return query, keys, inputs.get("values", memory)


def hoisted(
    score: str,
    query: Tensor,
    memory: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    **rest: object,
) -> tuple[Tensor, Tensor | None]:
    """general and concat as projections and a core, which round other intermediates than the literal formula."""
    if score == "general":
        return reference.dot_attention(query @ weight, memory, **cast(Keywords, rest))
    query_weight, memory_weight = weight.split([query.shape[-1], memory.shape[2]], 1)
    keys = linear(memory.nan_to_num(0, 0, 0), memory_weight, bias)
    rest.setdefault("values", memory)
    return reference.additive_attention(linear(query, query_weight), keys, **rest)  # type: ignore[arg-type]


def _location_term(inputs: Tensors, options: Keywords) -> Tensor:
    seen: list[Tensor] = []  # the history as the reference reads it

    def watch(query: Tensor, keys: Tensor, history: Tensor) -> Tensor:
        seen.append(history)
        return query @ keys.mT

    padding = cast(Keywords, {name: options.get(name) for name in ("lengths", "mask", "key_padding_mask")})
    reference.attend(watch, inputs["query"], inputs["keys"], history=inputs["history"], **padding)
    return reference.location_term(seen[0], Location(inputs["filters"], inputs["location_weight"]))


def _term_sizes(
    score: str, inputs: Tensors, options: Keywords, d_results: Sequence[Tensor | None], weights: Tensor
) -> tuple[dict[str, float], float]:
    """The root-sum-square of the terms behind each tensor, and the largest score.

    Every gradient is a sum of products, so the same sum over the squared operands gives its terms' squares.
    """
    inputs = {name: tensor.nan_to_num(0, 0, 0) for name, tensor in inputs.items()}
    scale, window = options.get("scale", 1.0), options.get("window")
    query, keys, values = _core_operands(score, inputs)
    rows = query.shape[:2]
    weights = weights.reshape(*rows, keys.shape[1])
    term = _location_term(inputs, options) if "history" in inputs else 0.0
    tanh = (query[:, :, None] + keys[:, None] + term).tanh_() if "v" in inputs else None
    scores = query @ keys.mT if tanh is None else tanh @ inputs["v"]
    largest = (scale * scores)[weights != 0].abs().max().item() if weights.any() else 0.0
    d_context, d_weights = (
        torch.zeros_like(like) if d is None else d.double().reshape(like.shape)
        for d, like in zip(d_results, (weights @ values, weights), strict=True)
    )
    terms = weights**2 * (d_context**2 @ (values**2).mT + d_weights**2)

    squares = {name: (tensor**2).requires_grad_() for name, tensor in inputs.items()}
    query, keys, values = _core_operands(score, squares)
    context = weights**2 @ values
    if tanh is None:
        sums = query @ keys.mT
    else:
        v = squares["v"]
        sums = (query @ v.detach())[:, :, None] + (keys @ v.detach())[:, None] + tanh.square_() @ v
        if "history" in inputs:
            sums = sums + _location_term(squares, options) @ v.detach()
    total = (scale**2 * terms * sums).sum() + (context * d_context**2).sum()
    found = torch.autograd.grad(total, list(squares.values()), materialize_grads=True)
    sizes = {f"d_{name}": gradient for name, gradient in zip(squares, found, strict=True)}
    sizes["context"] = context.detach()
    if "center" in inputs and isinstance(window, Window) and window.sigma:
        center = inputs["center"][:, None, None] if inputs["center"].dim() == 1 else inputs["center"][:, :, None]
        sizes["d_center"] = terms * ((torch.arange(keys.shape[1], device=keys.device) - center) / window.sigma**2) ** 2
    return {name: size.sum().sqrt().item() for name, size in sizes.items()}, largest


def judge(
    function: Attention,
    score: str,
    inputs: Tensors,
    options: Keywords,
    d_results: Sequence[Tensor | None],
    seed: int = 0,
) -> dict[str, Verdict]:
    """Hold `function`, called as `<score>_attention(**inputs, **options)`, to the rule. `seed` fixes the dropout."""
    oracle = getattr(reference, f"{score}_attention")
    wide_inputs = {name: tensor.double() for name, tensor in inputs.items()}
    with_weights: Keywords = {**options, "need_weights": True}
    calls = [(function, inputs, options), (oracle, wide_inputs, with_weights), (oracle, inputs, with_weights)]
    if score in ("general", "concat"):
        calls.append((functools.partial(hoisted, score), inputs, with_weights))
    runs = []
    for called, given, keywords in calls:
        with torch.random.fork_rng([inputs["query"].device] if inputs["query"].is_cuda else []):
            torch.manual_seed(seed)
            runs.append(evaluate(called, given, keywords, d_results))
    ours, exact, *plain = runs
    sizes, largest_score = _term_sizes(score, wide_inputs, options, d_results, exact["weights"])
    return compute_verdicts(ours, exact, plain, inputs["query"].dtype, sizes, largest_score)


def compute_verdicts(
    ours: Tensors,
    exact: Tensors,
    plain: Sequence[Tensors],
    dtype: torch.dtype,
    sizes: Mapping[str, float],
    largest_score: float,
) -> dict[str, Verdict]:
    score_rounding = torch.finfo(get_accumulator_dtype(dtype)).eps
    verdicts = {}
    for name, found in ours.items():
        if (found.shape, found.dtype) != ((like := plain[0][name]).shape, like.dtype):
            raise AssertionError(f"{name} is {found.dtype} {list(found.shape)}, not {like.dtype} {list(like.shape)}")
        # Below its smallest normal number, a dtype has no relative precision.
        smallest = torch.finfo(dtype).tiny * found.numel() ** 0.5
        size = max(exact[name].norm().item(), sizes.get(name, 0.0), smallest, 1e-300)
        own_error = max((run[name] - exact[name]).norm().nan_to_num(0, 0).item() for run in plain) / size
        limit = 2 * own_error + FLOOR[dtype] + 4 * score_rounding * largest_score
        verdicts[name] = Verdict((found - exact[name]).norm().item() / size, limit)
    return verdicts
