"""The base class of the replacements: dispatch to the fused or the original code, and bind a memory in a scope."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from types import CodeType, FunctionType
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn

from ... import backends
from ...attention.binding import Score, Step
from ...attention.memory_batch import MemoryBatch
from ...attention.projections import Projections
from ...attention.single_call import attend_with_options
from ...core import arguments, runtime
from ...core.arguments import CallOptions, check_memory, check_query
from ...core.cache_validation import VersionSnapshot
from ...core.fallback_log import log_fallback
from ...core.named_tuples import allow_graph_breaks
from ...core.options import AttentionOptions
from ..reuse import find_scope
from .bytecode import AllowedSymbols
from .probe import Probe
from .random_state import may_draw, save_state
from .scopes import Binding, Search


class MethodGuard(NamedTuple):
    """A method as `fuse` analysed it."""

    owner: type
    name: str
    method: object


class Part(NamedTuple):
    """A submodule that the fused code does not call. It must be a plain one, without hooks."""

    known: type[nn.Module] | None  # None: a class of the other project's own, whose code `fuse` reads too
    may_have_bias: bool = False


LINEAR, AFFINE = Part(nn.Linear), Part(nn.Linear, may_have_bias=True)
SOFTMAX, DROPOUT, EMBEDDING, WRAPPER = Part(nn.Softmax), Part(nn.Dropout), Part(nn.Embedding), Part(None)


@allow_graph_breaks
class Described(NamedTuple):
    """A call's memory, in this library's terms."""

    memory: Tensor  # batch-first
    call_options: CallOptions = CallOptions()
    projections: Callable[[Tensor | None], Projections] = lambda query: Projections()  # None: the memory is being bound


_WEIGHTED_MODULES = nn.Linear, nn.Conv1d, nn.Conv2d
_OTHER_ARGUMENTS = "the fused code does not take these arguments"
_NO_SCOPE = "no scope is open: put its loop inside reuse_memory()"


class Unfusable(Exception):
    """The fused code rejects this call, optionally with a reason. The original code then runs it."""


class TooSmallError(Unfusable):
    """The original code is faster for this call, and so is that of each swapped layer that it calls."""


def require(condition: object, reason: str = _OTHER_ARGUMENTS) -> None:
    if not condition:
        raise Unfusable(reason)


@torch.compiler.assume_constant_result
def _get_max_location_channels() -> int:
    from ...kernels.location_config import MAX_FEATURE_CHANNELS  # imports Triton, which only its backend needs

    return MAX_FEATURE_CHANNELS


def fused[Method: Callable[..., object]](method: Method) -> Method:
    """Run `method` whenever it does what the original's would do now, and otherwise the original's."""
    name = method.__name__

    @functools.wraps(method)
    def dispatch(layer: "Replacement", /, *args: object, **kwargs: object) -> object:
        reason = "the reference backend is chosen" if backends.is_reference() else layer._get_fallback_reason()
        is_too_small = False
        if reason is None:
            restore = save_state(layer._get_search_owner()) if layer._may_draw(name) and runtime.is_eager() else None
            try:
                return method(layer, *args, **kwargs)
            except Unfusable as error:
                if restore is not None:
                    restore()
                reason, is_too_small = error.args[0] if error.args else _OTHER_ARGUMENTS, type(error) is TooSmallError
        log_fallback(f"{type(layer).__name__} ran its original code", reason)
        if is_too_small:
            with backends.use_backend("reference"):
                return layer._call_original(name, *args, **kwargs)
        return layer._call_original(name, *args, **kwargs)

    return cast(Method, dispatch)


class Replacement(nn.Module):
    """The fused code of one known layer, and the declarations with which `fuse` verifies a user's layer against it.

    A subclass defines a `@fused` method named `_entry`, `_describe` and `_run_probe`. One that can be imported also has
    a constructor and `_plain`, the same computation with a call of every submodule.
    """

    _entry: ClassVar[str] = "forward"
    _further_entries: ClassVar[tuple[str, ...]] = ()  # other `@fused` methods, of a layer that can only be swapped
    _known_as: ClassVar[str | None] = None  # the original's name, if it is not this class's
    # How the toolkit marks a search: by a method that begins one, or an enclosing module's keyword for the step.
    _search_method: ClassVar[str] = ""
    _step_keyword: ClassVar[str | None] = None
    # The submodules, by path.
    _bypassed: ClassVar[Mapping[str, Part]] = {}
    _called: ClassVar[tuple[str, ...]] = ()  # the fused code calls them before its last check
    _unprobed: ClassVar[tuple[str, ...]] = ()  # large, and called alike by both codes
    _generator_name: ClassVar[str] = ""  # the linear layer whose argmax a decoder may feed back
    # What the original's code may use beyond those submodules and the probed operations. Spaces separate the names.
    _attributes: ClassVar[str] = ""
    _operations: ClassVar[str] = ""
    _numbers: ClassVar[tuple[float, ...]] = ()
    _branch_count: ClassVar[int] = 0  # in all the entries together
    _wrapper_branch_count: ClassVar[int] = 0
    _probe_dtype: ClassVar[torch.dtype] = torch.float64
    # Set on a swapped class: the original class, its wrappers' classes, and their code as `fuse` analysed it.
    _original: ClassVar[type[nn.Module] | None] = None
    _wrappers: ClassVar[Mapping[str, type[nn.Module]]] = {}
    _method_guards: ClassVar[Sequence[MethodGuard]] = ()
    _code_guards: ClassVar[Sequence[tuple[FunctionType, CodeType]]] = ()
    _plain: Callable[..., object]
    _describe: Callable[..., Described]  # takes the arguments of `_attend` after the query, the memory first

    def reset_parameters(self) -> None:
        for module in self.modules():
            if not list(module.children()) and module is not self and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    @classmethod
    def _get_entries(cls) -> tuple[str, ...]:
        return cls._entry, *cls._further_entries

    @classmethod
    def _get_allowed_symbols(cls) -> AllowedSymbols:
        attributes = " ".join((cls._attributes, *cls._bypassed, *cls._called, *cls._unprobed)).replace(".", " ")
        return AllowedSymbols(attributes.split(), cls._operations.split(), cls._numbers, cls._branch_count)

    def _call_original(self, name: str, /, *args: object, **kwargs: object) -> object:
        if self._original is None:
            return self._plain(*args, **kwargs)
        return getattr(self._original, name)(self, *args, **kwargs)

    def _run_probe(self, probe: Probe) -> object:
        """Call the layer in each way that its callers do, with every argument that matters, and return the results."""
        raise NotImplementedError

    def _find_unsupported_option(self) -> str | None:
        """Return why this layer's options cannot be fused, or None."""
        return None

    def _may_draw(self, entry: str) -> bool:
        """Return whether the fused method `entry` may draw a random number before it falls back."""
        return any(map(may_draw, map(runtime.get_submodule, repeat(self), self._called)))

    def _call_linear(self, name: str, inputs: Tensor) -> Tensor:
        """Call the child `name`. A plain `nn.Linear` without hooks is applied directly, which takes less host time."""
        module = runtime.get_submodule(self, name)
        if runtime.is_unmodified_module(module, nn.Linear):
            return nn.functional.linear(inputs, *runtime.get_weight_and_bias(module))
        return module(inputs)

    def _find_replaced_code(self, is_compiling: bool = False) -> str | None:
        attributes = self.__dict__
        for owner, name, method in self._method_guards:
            if getattr(owner, name) != method or (
                name in attributes and owner is self._original and name != self._entry
            ):
                return f"its method {name} has been replaced"
        for function, code in () if is_compiling else self._code_guards:
            if function.__code__ is not code:
                return f"the code of {function.__name__} has been replaced"
        return None

    def _get_fallback_reason(self) -> str | None:
        """Return why the fused code would not do what the original code does now, or None."""
        if reason := self._find_replaced_code(is_compiling := torch.compiler.is_compiling()):
            return reason
        for name, (known, may_have_bias) in self._bypassed.items():
            if (module := runtime.get_submodule(self, name)) is None:
                continue
            if not runtime.is_unmodified_module(module, known or self._wrappers[name]):
                return f"{name} {runtime.get_module_fallback_reason(module, known or self._wrappers[name])}"
            if isinstance(module, _WEIGHTED_MODULES):
                weight, bias = runtime.get_weight_and_bias(module)
                if bias is not None and not may_have_bias:
                    return f"{name} has a bias, which the known layer's lacks"
                if not (is_compiling or runtime.are_readable(weight, bias)):
                    return f"the weight of {name} is a {type(weight).__name__}, not a plain tensor"
        return self._find_unsupported_option()

    def _get_bypassed_parameters(self) -> list[Tensor | None]:
        """Return what a binding must watch: all that the projections may read."""
        parameters: list[Tensor | None] = []
        for name in self._bypassed:
            if isinstance(module := runtime.get_submodule(self, name), _WEIGHTED_MODULES):
                parameters += runtime.get_weight_and_bias(module)
        return parameters

    def _check_arguments(
        self, memory_args: Sequence[object], query: Tensor, history: Tensor | None = None
    ) -> tuple[Described, Projections, AttentionOptions]:
        """Check `_describe(*memory_args)` against `query` and `history`, and raise `Unfusable` if they do not fit."""
        try:
            described = self._describe(*memory_args)
            check_memory("memory", described.memory)
            check_query(query, described.memory)
            score = described.projections(query)
            options = arguments.create_attention_options(described.memory, described.call_options)
            check_query(query, described.memory, score.check(described.memory))
            if options.mask is not None:
                arguments.check_mask_rows(options.mask, query.shape[1] if query.dim() == 3 else 1)
            if score.location is not None:
                arguments.check_history(history, score.location, query, described.memory)
                options = options._replace(masks_history=False)  # other projects convolve the padding too
                if backends.backend_name(query) == "triton":
                    fits = score.location.filters.shape[0] <= _get_max_location_channels()
                    require(fits, "its location term has more channels than the kernels take")
        except (ValueError, TypeError) as error:
            # Without "from", which torch.compile cannot trace in PyTorch 2.11.
            raise Unfusable(_OTHER_ARGUMENTS if torch.compiler.is_compiling() else str(error))  # noqa: B904
        return described, score, options

    def _get_bound_step(
        self, memory_args: Sequence[object], query: Tensor, history: Tensor | None = None, at_once: bool = False
    ) -> Step | None:
        """Return the open scope's step for `memory_args`. One call is cheaper unbound, so only a repeat creates it."""
        # A checkpointed call is run again outside the scope, and must then save the same tensors.
        if runtime.get_execution_mode() != "eager" or runtime.has_saved_tensor_hooks():
            return None
        tensors, values = [], []
        for value in memory_args:
            if isinstance(value, Tensor):
                tensors.append(value)
                value = Tensor
            values.append(value)
        scope = find_scope(self._get_search_owner(), tensors, self._step_keyword)
        if scope is None:
            if at_once:
                log_fallback("a layer prepared its memory for one step alone", _NO_SCOPE)
            return None
        if type(scope) is Search:
            tensors = [*map(scope.get_alias, tensors)]
        history_key = history is None or (history.shape, history.dtype, history.device)
        key = values, backends.backend_name(query), query.shape, query.dtype, query.device, history_key
        binding, step = scope.bindings.get(self), None
        is_repeat = binding is not None and binding.key == key and binding.snapshot.is_valid(tensors)
        if is_repeat and binding is not None and binding.step is not None:
            return binding.step
        if is_repeat or at_once or (not torch.is_grad_enabled() and self._always_projects_memory()):
            remaining = iter(tensors)
            memory_args = [next(remaining) if value is Tensor else value for value in values]
            memory, call_options, project = self._check_arguments(memory_args, query, history)[0]
            keys, get_parameters = scope.get_key_cache(self, tensors[0]), self._get_bypassed_parameters
            score = Score(get_parameters, lambda _: keys.substitute(project(None), memory, get_parameters()))
            step = Step(MemoryBatch(memory, call_options, is_single_call=True), score, masks_history=False)
        scope.bindings[self] = Binding(tensors, VersionSnapshot(tensors), key, step)
        return step

    def _get_search_owner(self) -> nn.Module:
        """Return the layer on which the toolkit marks this one's searches."""
        return self

    def _always_projects_memory(self) -> bool:
        """Return whether an unbound step projects the memory too, so that a search may bind at its first step."""
        return False

    def _attend(
        self, query: Tensor, *memory_args: object, history: Tensor | None = None, at_once: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the context and weights for `_describe(*memory_args)`. With `at_once`, the first call binds."""
        if (step := self._get_bound_step(memory_args, query, history, at_once)) is not None:
            output = step.attend(query, None, None, None, history, 0.0)
        else:
            described, score, options = self._check_arguments(memory_args, query, history)
            output = attend_with_options(query, described.memory, score, described.call_options, options, None, history)
        return output.context, output.weights  # type: ignore[return-value]  # `need_weights` is true
