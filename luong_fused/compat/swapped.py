"""Verify a layer, and give it its swapped class: a subclass of its replacement and of its original class."""

import functools
import hashlib
import inspect
import traceback
import types

from torch import nn

from ..core import runtime
from ..core.fallback_log import log_fallback
from .machinery.base import MethodGuard, Replacement
from .machinery.bytecode import CodeAnalysis, SourceLine
from .machinery.probing import derive_class, find_difference
from .machinery.signatures import adapt_signature, get_signature
from .reuse import begin_search

type Wrappers = tuple[tuple[str, type[nn.Module]], ...]  # the toolkit's own submodules that the fused code bypasses


def analyze_code(replacement: type[Replacement], original: type[nn.Module], wrappers: Wrappers) -> list[CodeAnalysis]:
    """Return the analysis of `original`, and then that of each wrapper."""
    allowed = replacement._get_allowed_symbols()
    in_wrapper = allowed._replace(branch_count=replacement._wrapper_branch_count)
    analysis = CodeAnalysis(original, replacement._get_entries(), allowed)
    return [analysis, *(CodeAnalysis(wrapper, ["forward"], in_wrapper) for _, wrapper in wrappers)]


def _compute_digest(analyses: list[CodeAnalysis]) -> str:
    return hashlib.sha256(repr([analysis.list_instructions() for analysis in analyses]).encode()).hexdigest()


def _find_shared_names(replacement: type[Replacement], original: type[nn.Module]) -> list[str]:
    """Return what both classes define, besides the entries."""
    shared = {*dir(replacement)} & {*dir(original)} - {*dir(nn.Module), *replacement._get_entries()}
    return sorted(name for name in shared if not name.startswith("__"))


def swap_layer(layer: nn.Module, replacement: type[Replacement]) -> str | None:
    """Swap `layer` if it computes what `replacement` does, and otherwise return the reason for leaving it."""
    analyses: list[CodeAnalysis] = []
    try:
        parts = replacement._bypassed.items()
        wrappers = tuple((name, type(runtime.get_submodule(layer, name))) for name, part in parts if part.known is None)
        analyses += analyze_code(replacement, type(layer), wrappers)
        return _find_code_difference(layer, replacement, analyses) or _probe_and_swap(
            layer, replacement, wrappers, analyses
        )
    except Exception as error:  # the layer is the user's code, and may fail in any way on a probe
        codes = {code for analysis in analyses for code in analysis.functions.values()}
        frames = [(frame.f_code, number) for frame, number in traceback.walk_tb(error.__traceback__)]
        lines = ["", *(f", at {SourceLine(code.co_filename, number)}" for code, number in frames if code in codes)]
        return f"it could not be compared with the replacement: {type(error).__name__}: {error}{lines[-1]}"


def _find_code_difference(layer: nn.Module, replacement: type[Replacement], analyses: list[CodeAnalysis]) -> str | None:
    for name in replacement._get_entries():
        if name in vars(layer):
            return f"its {name} is replaced on the instance"
        actual, expected = get_signature(getattr(type(layer), name)), get_signature(getattr(replacement, name))
        if not actual.is_compatible(expected):
            return f"its {name} takes {actual}, and the known layer's takes {expected}"
    for name in _find_shared_names(replacement, type(layer)):
        if name.startswith("_") and name not in analyses[0].allowed.attributes:
            return f"it has an attribute {name}, and so has the replacement"
    return next(filter(None, (analysis.find_unknown_symbol() for analysis in analyses)), None)


def _probe_and_swap(
    layer: nn.Module, replacement: type[Replacement], wrappers: Wrappers, analyses: list[CodeAnalysis]
) -> str | None:
    swapped = _get_swapped_class(replacement, wrappers, analyses)
    trial = object.__new__(swapped)
    vars(trial).update(vars(layer))
    if reason := trial._get_fallback_reason():
        return reason
    renamed = {
        name: get_signature(getattr(type(layer), name)).find_last_renamed(get_signature(getattr(replacement, name)))
        for name in replacement._get_entries()
    }
    if reason := find_difference(layer, swapped, renamed):
        code = next(iter(analyses[0].functions.values()))
        return f"{reason}, see {SourceLine(code.co_filename, code.co_firstlineno)}"
    layer.__class__ = swapped
    return None


def _get_swapped_class(
    replacement: type[Replacement], wrappers: Wrappers, analyses: list[CodeAnalysis]
) -> type[Replacement]:
    methods = {(each.layer_class, name): None for each in analyses for name in each.methods}
    guards = tuple(MethodGuard(owner, name, getattr(owner, name)) for owner, name in methods)
    codes = tuple(pair for analysis in analyses for pair in analysis.functions.items())
    original, digest = analyses[0].layer_class, _compute_digest(analyses)
    return _create_class(replacement, original, wrappers, guards, codes, digest)  # type: ignore[arg-type]


@functools.cache
def _create_class(
    replacement: type[Replacement],
    original: type[nn.Module],
    wrappers: Wrappers,
    method_guards: tuple[MethodGuard, ...],
    code_guards: tuple[tuple[types.FunctionType, types.CodeType], ...],
    digest: str,
) -> type[Replacement]:
    def reduce(layer: nn.Module, protocol: int) -> tuple[object, ...]:
        return blank_layer, (replacement, original, wrappers, digest), layer.__getstate__()

    def start_search(layer: nn.Module, /, *args: object, **kwargs: object) -> object:
        begin_search(layer)
        return getattr(original, replacement._search_method)(layer, *args, **kwargs)

    kept_names = "__init__", *_find_shared_names(replacement, original)
    namespace = {name: inspect.getattr_static(original, name) for name in kept_names}
    for name in replacement._get_entries():
        namespace[name] = adapt_signature(getattr(replacement, name), getattr(original, name))
    if hasattr(original, replacement._search_method):
        namespace[replacement._search_method] = start_search
    namespace |= {"__reduce_ex__": reduce, "__module__": __name__, "_original": original, "_wrappers": dict(wrappers)}
    namespace |= {"_method_guards": method_guards, "_code_guards": code_guards}
    return derive_class(original, (replacement, original), namespace)


def blank_layer(
    replacement: type[Replacement], original: type[nn.Module], wrappers: Wrappers = (), digest: str | None = None
) -> nn.Module:
    """Create the object that a pickle fills. Pickles refer to this function by name.

    Unless the code still has the `digest` with which it was swapped, the layer is verified again once it has its state.
    """

    def set_state(layer: nn.Module, state: dict[str, object]) -> None:
        layer.__class__ = original
        layer.__setstate__(state)
        if reason := swap_layer(layer, replacement):
            log_fallback(f"an unpickled {original.__name__} is no longer fused", reason)

    if digest == _compute_digest(analyses := analyze_code(replacement, original, wrappers)):
        return object.__new__(_get_swapped_class(replacement, wrappers, analyses))
    return object.__new__(derive_class(original, (original,), {"__setstate__": set_state}))


def get_original_class(layer_class: type) -> type:
    """Return `layer_class` without the replacement, even under a subclass made by sharding or a parametrisation."""
    if not issubclass(layer_class, Replacement) or layer_class._original is None:
        return layer_class
    if "_original" in vars(layer_class):
        return layer_class._original
    return derive_class(layer_class, tuple(map(get_original_class, layer_class.__bases__)), dict(vars(layer_class)))
