"""The scope within which a layer may reuse its binding of a memory.

Nothing can detect a `.data` update, so reuse ends with the scope, as autocast's cache of weights does. A scope is a
`reuse_memory()` block, one search of a toolkit, or one call of a module that encloses the layer or of its methods.

Calls are found on the stack, because PyTorch's CUDA graphs refuse a module with hooks. A call's scope is an extra key
in its frame's `f_locals`, which PEP 667 allows, and is freed with the frame. tests/test_scopes.py checks that.
"""

import contextlib
import inspect
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor, nn

from ..core import runtime
from .machinery.scopes import Scope, Search

_MARK, _SEARCH = "_reuses_memory", "_fused_search"  # attributes: of an enclosing module, and of a layer
_SCOPE, _CALL_TOKEN = "luong_fused scope", "luong_fused call"  # keys of `f_locals`
_MODULE_CALL = nn.Module.__call__.__code__
_GRAPHED_CALL = torch.cuda.make_graphed_callables.__code__
_LIBRARIES = "torch.", "luong_fused."
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _ThreadState(threading.local):
    block_scope: Scope | None = None  # of the open `reuse_memory()` block
    block_is_captured = False
    frame_hint = 0, 0  # the depth and the `id` of the frame in which `_find_call_scope` last found a scope


_state = _ThreadState()


def _walk_stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _get_marked_module(frame: FrameType) -> object:
    """Return the module that `fuse` has marked and whose call or method runs in `frame`, or None."""
    if (code := frame.f_code) is not _MODULE_CALL:
        if code.co_varnames[:1] != ("self",) or code.co_flags & _SUSPENDS:
            return None
        # Python 3.12 keeps a snapshot of the variables of each frame that is asked for them, so ask few.
        owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
        if isinstance(owner, type) and (not issubclass(owner, nn.Module) or owner.__module__.startswith(_LIBRARIES)):
            return None
    module = frame.f_locals.get("self")
    return module if isinstance(module, nn.Module) and _MARK in module.__dict__ else None


def _get_frame_scope(frame: FrameType, key: str = _SCOPE) -> Scope:
    return frame.f_locals.get(key) or frame.f_locals.setdefault(key, Scope())


def _get_capturing_graph() -> object:
    """Return the graph that is being captured, or None if PyTorch cannot say, as 2.11 cannot."""
    try:
        return torch.cuda.CUDAGraph.get_currently_capturing_graph()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):
        return None


def _find_call_scope() -> Scope | None:
    """Return the scope of the outermost running call of a marked module, or of a marked module's method."""
    (depth, frame_identity), is_capturing = _state.frame_hint, runtime.is_capturing()
    try:
        scope = frame.f_locals.get(_SCOPE) if id(frame := sys._getframe(depth)) == frame_identity else None
    except ValueError:  # the stack is shallower now
        scope = None
    if scope is not None and scope.graph is None and not is_capturing:
        scope.is_used_by_loop = True
        return scope
    call = method = graph = None
    called_modules = []
    for depth, frame in enumerate(_walk_stack()):
        if is_graphed := frame.f_code is _GRAPHED_CALL:
            break
        if (module := _get_marked_module(frame)) is None:
            continue
        if frame.f_code is _MODULE_CALL:
            call, method, _state.frame_hint = frame, None, (depth, id(frame))
            called_modules.append(module)
        elif module not in called_modules:  # a method such as `fit`, which calls its own module, is no scope
            method, _state.frame_hint = frame, _state.frame_hint if call else (depth, id(frame))
    if is_capturing and not is_graphed:  # the call may be making one capture after another
        graph = _get_capturing_graph()
    if (holder := call or method) is None or (is_capturing and not is_graphed and graph is None):
        return None
    is_repeat = _SCOPE in holder.f_locals
    scope = holder.f_locals[_SCOPE] = _get_frame_scope(holder if is_repeat else method or holder)
    # A method's scope spans the calls that take one step each. A call that holds a loop passes nothing on.
    if scope.graph is not graph or (scope.is_used_by_loop and not is_repeat):
        scope.evict()
    scope.graph, scope.is_used_by_loop = graph, is_repeat
    return scope


def _find_numbered_search(layer: nn.Module, keyword: str) -> Search | None:
    """Return the search whose steps an enclosing module is being called with, as in `decoder(..., step=3)`."""
    for frame in _walk_stack():
        if frame.f_code is _MODULE_CALL and type(step := frame.f_locals["kwargs"].get(keyword)) is int:
            if _get_marked_module(frame) is None:
                continue
            search, token = vars(layer).get(_SEARCH), _get_frame_scope(frame, _CALL_TOKEN)
            if search is None or not (search.ends_with(token) or search.step_count == step > 0):
                search = vars(layer)[_SEARCH] = Search()
            search.last_step, search.step_count = weakref.ref(token), step + 1
            return search
    return None


def find_scope(layer: nn.Module, tensors: list[Tensor], step_keyword: str | None = None) -> Scope | None:
    """Return the scope in which `layer` may cache what it computes from `tensors`, if there is one."""
    # A replay repeats only what the capture ran, so a capture may not reuse earlier work.
    if (scope := _state.block_scope) is not None and runtime.is_capturing() == _state.block_is_captured:
        return scope
    if not torch.is_grad_enabled():
        scope = layer.__dict__.get(_SEARCH) if step_keyword is None else _find_numbered_search(layer, step_keyword)
        if scope is not None and not runtime.is_capturing() and runtime.are_readable(*tensors):
            return scope
    return None if any(map(Tensor.is_inference, tensors)) else _find_call_scope()  # those have no version counter


@contextlib.contextmanager
def reuse_memory() -> Iterator[None]:
    """Let the `compat` layers called in this block project each memory once and defer its gradient.

    Wrap one batch's decoder loop in it. After `fuse`, a call of any enclosing module and a toolkit's own search need
    none. Under `inference_mode` PyTorch records no change in place, so leave the memory as it is within the block.
    """
    if torch.compiler.is_compiling() or (_state.block_scope and runtime.is_capturing() == _state.block_is_captured):
        yield
        return
    is_in_call = any(frame.f_code is _MODULE_CALL and _get_marked_module(frame) is not None for frame in _walk_stack())
    outer, scope = (_state.block_scope, _state.block_is_captured), (is_in_call and _find_call_scope()) or Scope()
    _state.block_scope, _state.block_is_captured, scope.is_used_by_loop = scope, runtime.is_capturing(), True
    try:
        yield
    finally:
        _state.block_scope, _state.block_is_captured = outer
        scope.evict(Tensor.is_inference)


def get_search(layer: nn.Module) -> Search | None:
    """Return the layer's search, unless gradients are recorded or torch.compile traces."""
    return None if torch.is_grad_enabled() or torch.compiler.is_compiling() else layer.__dict__.get(_SEARCH)


def begin_search(layer: nn.Module) -> None:
    """Make the layer's next calls without gradients one scope, until the outermost running module call returns."""
    if torch.compiler.is_compiling():
        setattr(layer, _SEARCH, None)
        return
    search = vars(layer)[_SEARCH] = Search()
    if calls := [frame for frame in _walk_stack() if frame.f_code is _MODULE_CALL]:
        weakref.finalize(_get_frame_scope(calls[-1], _CALL_TOKEN), search.evict)


def follow_search(layer: nn.Module, state: object) -> None:
    """Before a step: end the layer's search, unless `state` is what its last step returned."""
    if (search := vars(layer).get(_SEARCH)) is not None and not search.ends_with(state):
        end_search(layer)


def extend_search(layer: nn.Module, state: object) -> None:
    """After a step: let one that is given `state` be the next of the same search."""
    search = vars(layer)[_SEARCH] = vars(layer).get(_SEARCH) or Search()
    search.last_step = weakref.ref(state)


def end_search(layer: nn.Module) -> None:
    vars(layer).pop(_SEARCH, None)


def mark_scope(module: nn.Module) -> None:
    """Make each call of `module` a scope."""
    runtime.remove_hooks(module, _enter_forward, _leave_forward)
    vars(module)[_MARK] = True


def unmark_scope(module: nn.Module) -> None:
    runtime.remove_hooks(module, _enter_forward, _leave_forward)
    vars(module).pop(_MARK, None)
    end_search(module)


def _enter_forward(module: nn.Module, arguments: object) -> None:
    """Models that 0.1 and 0.2 pickled have this hook and the next in place of the mark."""
    if not torch.compiler.is_compiling():
        vars(module)[_MARK] = True


def _leave_forward(module: nn.Module, arguments: object, results: object) -> None:
    """The scope ends with the call."""
