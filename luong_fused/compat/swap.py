"""`fuse` and `unfuse`: give the attention layers and decoders of an existing model the fused code, and take it away."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import warnings
from pathlib import Path

from torch import nn

from ..core import runtime
from .machinery.base import Replacement
from .machinery.bytecode import CodeAnalysis
from .machinery.decoders import DecoderReplacement
from .machinery.signatures import get_signature
from .reuse import mark_scope, unmark_scope
from .swapped import blank_layer, get_original_class, swap_layer

_ALREADY_FUSED = "it is already fused"
_LAYER_ADVICE = 'To port a layer by hand, see "Any other layer" in docs/migrating.md.'
_LOOP_ADVICE = "A whole fused loop is faster: build it on your own modules with luong_fused.create_decoder."
_blank_layer = blank_layer  # the name in pickles of 0.1


@dataclasses.dataclass
class Report:
    """What `fuse` did, by each module's name in the model. Print it."""

    swapped: dict[str, str] = dataclasses.field(default_factory=dict)  # name: replacement
    left: dict[str, str] = dataclasses.field(default_factory=dict)  # name: reason
    unfused_loops: dict[str, str] = dataclasses.field(default_factory=dict)  # a decoder's name: its fused layer's

    def __str__(self) -> str:
        lines = [f"swapped {name or 'the model'}: {replacement}" for name, replacement in self.swapped.items()]
        lines += [f"left {name or 'the model'}: {reason}" for name, reason in self.left.items()]
        for name, layer_name in self.unfused_loops.items():
            lines.append(f"the loop over the steps of {name or 'the model'} stays unfused: only {layer_name} is fused")
        if not lines or any(self.left[name] != _ALREADY_FUSED for name in self.left.keys() - self.unfused_loops.keys()):
            lines = [*(lines or ["found no attention layer"]), _LAYER_ADVICE]
        return "\n".join([*lines, _LOOP_ADVICE] if self.unfused_loops else lines)


@functools.cache
def _load_replacements() -> list[type[Replacement]]:
    """Return every subclass of `Replacement` that a module of this package defines."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return [
        member
        for module in (importlib.import_module(f".{name}", __package__) for name in names)
        for member in vars(module).values()
        if inspect.isclass(member) and issubclass(member, Replacement) and member.__module__ == module.__name__
    ]


def _find_candidates(layer: nn.Module) -> list[type[Replacement]]:
    """Return the decoders that have the class name and the parts of `layer` or, without any, the layers."""
    class_names = {base.__name__ for base in type(layer).__mro__}
    named = [known for known in _load_replacements() if (known._known_as or known.__name__) in class_names]
    decoders: list[type[Replacement]] = [
        known
        for known in named
        if issubclass(known, DecoderReplacement)
        and runtime.get_submodule(layer, known._attention_name) is not None
        and all(hasattr(layer, entry) for entry in known._get_entries())
    ]
    return decoders or [known for known in named if not issubclass(known, DecoderReplacement)]


def _compute_distance(layer: nn.Module, known: type[Replacement]) -> tuple[int, ...]:
    """Return a sort key that is lowest for the replacement with the most similar submodules, parameters and code."""
    entry = getattr(type(layer), known._entry, None)
    if not inspect.isfunction(entry):
        return ()
    actual, expected = get_signature(entry), get_signature(getattr(known, known._entry))
    allowed, renamed = known._get_allowed_symbols(), {*actual.names} ^ {*expected.names}
    unknown_children = runtime.get_children(layer).keys() - {*allowed.attributes}
    unknown_symbols = [*CodeAnalysis(type(layer), known._get_entries(), allowed).describe_unknown_symbols()]
    return len(unknown_children), not actual.is_compatible(expected), len(renamed), len(unknown_symbols)


def _swap(layer: nn.Module, candidates: list[type[Replacement]]) -> str | None:
    """Swap `layer` for the first candidate that it matches, or return why it does not match the closest."""
    reasons = []
    for known in sorted(candidates, key=functools.partial(_compute_distance, layer)):
        reasons.append(swap_layer(layer, known))
        if reasons[-1] is None:
            return None
    return reasons[0]


def _looks_like_attention(layer: nn.Module) -> bool:
    """Return whether the class name suggests attention, or the code takes a softmax and a weighted sum."""
    if re.search(r"(?i:attention|attn|attend)|^_?Att[A-Z]", type(layer).__name__):
        return True
    if type(layer).__module__.partition(".")[0] == "torch":
        return False
    analysis = CodeAnalysis(type(layer), ["forward"])
    names = {name.lower() for name in analysis.operations | analysis.attributes}
    has_softmax = "softmax" in names or any(isinstance(child, nn.Softmax) for child in layer.children())
    has_product = not names.isdisjoint(("bmm", "matmul", "mm", "einsum", "sum"))
    return "scaled_dot_product_attention" in names or (has_softmax and has_product)


def _find_unfused_loops(model: nn.Module) -> dict[str, str]:
    """Map each innermost module with a fused attention layer, a recurrent cell and no fused decoder to that layer."""
    loops = {}
    decoders = [module for module in model.modules() if isinstance(module, DecoderReplacement)]
    fused_modules = {module for decoder in decoders for module in decoder.modules()}
    for name, module in reversed(list(model.named_modules())):
        inner = dict(module.named_modules(prefix=name))
        layers = [path for path, each in inner.items() if isinstance(each, Replacement) and each is not module]
        is_recurrent = any(isinstance(each, (nn.RNNBase, nn.RNNCellBase)) for each in inner.values())
        is_handled = any(path in loops or each in fused_modules for path, each in inner.items())
        if layers and is_recurrent and not is_handled:
            loops[name] = layers[0]
    return loops


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def fuse(model: nn.Module, *, decoders: bool = True) -> Report:
    """Swap the attention layers of `model` that match a known one, in place, and report on each.

    A layer stays the same object, with its parameters, hooks and attributes. It is swapped only if the replacement
    gives its results and gradients on probe inputs, and its code has nothing that those inputs could miss.

    decoders: whether to swap the whole loop of a known decoder too. Its dropout then draws other random numbers.
    """
    _check_model(model)
    report = Report()
    candidates = {name: _find_candidates(layer) for name, layer in model.named_modules()}
    is_decoder = {name: any(issubclass(each, DecoderReplacement) for each in candidates[name]) for name in candidates}
    for name, layer in sorted(model.named_modules(), key=lambda pair: is_decoder[pair[0]]):  # the layers first
        if is_decoder[name] and not decoders:
            continue
        if isinstance(layer, Replacement):
            report.left[name] = _ALREADY_FUSED
        elif not candidates[name]:
            if not type(layer).__module__.startswith("luong_fused.") and _looks_like_attention(layer):
                report.left[name] = f"{type(layer).__name__} is not a layer that fuse knows"
        elif reason := _swap(layer, candidates[name]):
            report.left[name] = reason
        else:
            replacement = type(layer).__bases__[0]
            report.swapped[name] = f"{replacement.__module__}.{replacement.__name__}"
    for name, module in model.named_modules():
        if any(isinstance(inner, Replacement) and inner is not module for inner in module.modules()):
            mark_scope(module)
            if not candidates[name]:  # it only looks like attention, because it encloses that layer
                report.left.pop(name, None)
    report.unfused_loops = _find_unfused_loops(model) if decoders else {}
    if not report.swapped and _ALREADY_FUSED not in report.left.values():
        warnings.warn(f"fuse swapped nothing:\n{report}", stacklevel=2)
    return report


def unfuse(model: nn.Module) -> list[str]:
    """Undo `fuse` in place, and return the names of the layers that have their original class again."""
    _check_model(model)
    restored = []
    for name, layer in model.named_modules():
        unmark_scope(layer)
        if (original := get_original_class(type(layer))) is not type(layer):
            layer.__class__ = original
            restored.append(name)
    return restored
