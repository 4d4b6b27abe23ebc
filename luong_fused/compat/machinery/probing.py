"""Compare a layer with its replacement, on copies: people edit a layer's code and keep its name."""

import contextlib
import copy
import io
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...backends import use_backend
from ...core import runtime
from ..reuse import end_search
from .base import Replacement
from .bytecode import PROBED_NUMBERS
from .probe import Probe
from .random_state import save_state


class ProbeCase(NamedTuple):
    lengths: tuple[int, ...]
    step_count: int = 2
    scale: float = 1.0
    training: bool = True
    compares_parameter_gradients: bool = False  # they take most of a large decoder's time
    float32_tolerance: float = 1e-4


PROBE_CASES = (
    ProbeCase((5, 3, 1), step_count=5, compares_parameter_gradients=True),
    ProbeCase((150, 77), scale=0.3, training=False),  # shows a window or a top-k
    ProbeCase((7, 6), scale=12.0, float32_tolerance=1e-3),  # shows a saturation
    ProbeCase((4,), step_count=1),  # shows a `squeeze` of the batch axis
)
# With this many rows, each token that a constant index can name is the argmax of some: see `_create_parameters`.
_ARGMAX_CASE = ProbeCase((2,) * 48, scale=4.0, training=False, float32_tolerance=1e-3)
_FLOAT64_TOLERANCE = 1e-4  # some layers take their softmax in float32 whatever their inputs are
_MAX_FLOAT64_PARAMETERS = 1 << 20
_MAX_TORCH_CALLS = 500_000  # ten times what a decoder of six cells makes
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class FixedDropout(TorchFunctionMode):
    """Make dropout a fixed factor for each column, so that two codes that draw in different orders can be compared."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[Tensor] = (), kwargs: dict | None = None
    ) -> object:
        if function is not nn.functional.dropout or kwargs is None:
            return function(*args, **(kwargs or {}))
        columns = torch.arange(args[0].shape[-1], device=args[0].device, dtype=args[0].dtype)
        return args[0] * (1 + kwargs["p"] * kwargs["training"] * columns.cos())


class _ProbeMode(FixedDropout):
    """Keep on the CPU what the original code moves to a global `device`, and stop a loop that does not terminate."""

    call_count = 0
    has_dropped_constant = False  # whether a dropout has had a nonzero input that depends on no leaf

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[Tensor] = (), kwargs: dict | None = None
    ) -> object:
        self.call_count += 1
        if self.call_count > _MAX_TORCH_CALLS:
            raise TimeoutError(f"its loop had not ended after {_MAX_TORCH_CALLS} PyTorch calls")
        if function is nn.functional.dropout and torch.is_grad_enabled() and not args[0].requires_grad:
            self.has_dropped_constant |= bool(args[0].any())
        if function is Tensor.cuda:
            return args[0]
        if function is Tensor.to and len(args) > 1 and isinstance(args[1], (torch.device, str)):
            args = args[0], "cpu", *args[2:]
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": "cpu"}
        return super().__torch_function__(function, types, args, kwargs)


@contextlib.contextmanager
def _isolate() -> Iterator[_ProbeMode]:
    """Run with ordinary autograd on the CPU, without output, and restore the random state afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        stack.callback(save_state())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # its LSTM repacks the weights at each step
        for name in ("FloatTensor", "LongTensor"):  # no mode intercepts these constructors
            stack.callback(setattr, torch.cuda, name, getattr(torch.cuda, name))
            setattr(torch.cuda, name, getattr(torch, name))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        with torch.enable_grad(), torch.device("cpu"), use_backend("torch"), _ProbeMode() as mode:
            yield mode


def _flatten(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, (tuple, list, dict)):
        for key, element in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(f"{name}[{key!r}]", element)
    else:
        yield name, value


def _flatten_attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
        if name not in _MODULE_ATTRIBUTES:
            yield from _flatten(f"the attribute {name}", value)


def _create_parameters(layer: nn.Module, swapped: type[Replacement]) -> tuple[dict[int, object], torch.dtype]:
    """Return a `deepcopy` memo and its dtype. Its parameters are random, because zeros would hide an edit."""
    named_parameters = layer.named_parameters(remove_duplicate=False)  # an unprobed module may share a weight
    originals = [each for name, each in named_parameters if name.partition(".")[0] not in swapped._unprobed]
    is_large = sum(parameter.numel() for parameter in originals) > _MAX_FLOAT64_PARAMETERS
    dtype, generator = torch.float32 if is_large else swapped._probe_dtype, torch.Generator().manual_seed(1)
    memo: dict[int, object] = {id(getattr(layer, name)): nn.Identity() for name in swapped._unprobed}
    generator_layer = runtime.get_submodule(layer, swapped._generator_name)
    generator_parameters = () if generator_layer is None else [*map(id, generator_layer.parameters())]
    for parameter in originals:
        fan_in = max(1, parameter.shape[parameter.dim() > 1 :].numel())
        values = torch.empty(parameter.shape, dtype=dtype).normal_(0, fan_in**-0.5, generator=generator)
        if id(parameter) in generator_parameters:  # the argmax is then one of the first or the last tokens
            values[PROBED_NUMBERS.stop : PROBED_NUMBERS.start] /= 16
        memo[id(parameter)] = nn.Parameter(values)
    return memo, dtype


def clone_for_probe(layer: nn.Module, parameters: Mapping[int, object], dtype: torch.dtype) -> nn.Module:
    """Return a copy of `layer` on the CPU, with `parameters` and without hooks."""
    memo = dict(parameters)
    for module in layer.modules():
        for _, value in _flatten_attributes(module):
            if isinstance(value, Tensor) and id(value) not in memo:
                memo[id(value)] = value.detach().to("cpu", dtype if value.is_floating_point() else None, copy=True)
        memo |= {
            id(table): type(table)()
            for name, table in vars(module).items()
            if name in _MODULE_ATTRIBUTES and "hooks" in name
        }
    clone = copy.deepcopy(layer, memo)
    for index, module in enumerate(clone.modules()):
        if isinstance(module, nn.Dropout):
            module.p = 1 / (2 + index)  # nonzero and distinct, so that each one shows
        elif isinstance(module, nn.RNNBase):
            module.dropout = 0.0  # it draws where `FixedDropout` cannot intercept it
    return clone


def run_probe(layer: Replacement, case: ProbeCase, dtype: torch.dtype) -> dict[str, object]:
    """Return all that a caller could observe: results, gradients, the arguments afterwards and the attributes."""
    probe, generator = Probe(case.lengths, case.step_count, case.scale, dtype), torch.Generator().manual_seed(0)
    layer.train(case.training).requires_grad_(case.compares_parameter_gradients)
    observed = dict(_flatten("result", layer._run_probe(probe)))
    end_search(layer)
    # Sorted, so that a result gets the same random weights in whatever order a dict was filled.
    results = [result for name in sorted(observed) if isinstance(result := observed[name], Tensor)]
    loss = torch.stack([(result * torch.randn(result.shape, generator=generator)).sum() for result in results]).sum()
    leaves: dict[str, Tensor] = {f"input {index}": leaf for index, leaf in enumerate(probe.leaves)}
    leaves |= {name: parameter for name, parameter in layer.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    observed |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return (
        observed | dict(_flatten("the value afterwards of input", probe.arguments)) | dict(_flatten_attributes(layer))
    )


def _is_close(expected: object, actual: object, tolerance: float) -> bool:
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
            return False
        if not expected.is_floating_point():
            return torch.equal(expected, actual)
        return bool(torch.dist(expected.detach(), actual.detach()) <= tolerance * (expected.detach().norm() + 1))
    return type(expected) is type(actual) and (not isinstance(expected, (int, float, str)) or expected == actual)


def derive_class(like: type, bases: tuple[type, ...], namespace: dict[str, object]) -> type:
    """Return a new class with the name and the metaclass of `like`."""
    metaclass: Callable[..., type] = type(like)
    return metaclass(like.__name__, bases, namespace)


def _create_recording_class(swapped: type[Replacement], calls: Counter[str], argument_counts: Counter[str]) -> type:
    """Return a subclass that counts each entry's fused `calls`, and records the most arguments that it was given."""

    def create_entry(name: str) -> Callable[..., object]:
        def call_entry(layer: Replacement, /, *args: object, **kwargs: object) -> object:
            calls[name] += 1
            argument_counts[name] = max(argument_counts[name], len(args) + len(kwargs))
            return getattr(swapped, name)(layer, *args, **kwargs)

        return call_entry

    def call_original(layer: Replacement, name: str, /, *args: object, **kwargs: object) -> object:
        calls[name] -= 1
        return swapped._call_original(layer, name, *args, **kwargs)

    entries = {name: create_entry(name) for name in swapped._get_entries()}
    return derive_class(swapped, (swapped,), {**entries, "_call_original": call_original})


def find_difference(layer: nn.Module, swapped: type[Replacement], renamed: Mapping[str, int]) -> str | None:
    """Describe what `layer` would compute differently as a `swapped`, or return None. `layer` is not modified.

    `renamed` has, for each entry, the position of its last renamed parameter, from 1. A probe must pass that one.
    """
    calls, argument_counts = Counter[str](), Counter[str]()
    with _isolate() as mode:
        parameters, dtype = _create_parameters(layer, swapped)
        original, fused = (clone_for_probe(layer, parameters, dtype) for _ in range(2))
        original.__class__ = derive_class(
            swapped, (swapped,), {"_get_fallback_reason": lambda _: "it is the reference"}
        )
        fused.__class__ = _create_recording_class(swapped, calls, argument_counts)
        assert isinstance(original, Replacement) and isinstance(fused, Replacement)
        for case in (*PROBE_CASES, _ARGMAX_CASE) if swapped._generator_name else PROBE_CASES:
            calls.clear()
            try:
                expected = run_probe(original, case, dtype)
            except (RuntimeError, IndexError):
                if len(case.lengths) > 1:
                    raise
                continue  # the original does not accept a batch of one
            if case is PROBE_CASES[0] and mode.has_dropped_constant:  # `FixedDropout` would hide how often it is drawn
                return "it draws a dropout mask of its own, which it may use at more than one step"
            actual = run_probe(fused, case, dtype)
            if not all(calls[name] for name in swapped._get_entries()):
                return "its sizes do not fit together as the known layer's do"
            tolerance = case.float32_tolerance if dtype is torch.float32 else _FLOAT64_TOLERANCE
            for name in expected | actual:
                if not _is_close(expected.get(name, ...), actual.get(name, ...), tolerance):
                    return f"{name} differs from the replacement's in {'training' if case.training else 'eval'} mode"
            del expected, actual
    for name, position in renamed.items():
        if position > argument_counts[name]:
            return f"parameter {position} of its {name} is renamed, and no probe passes it"
    return None
