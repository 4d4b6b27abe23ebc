"""Run the recomputation of each active activation checkpoint inside a context manager.

PyTorch's only hook for this, `context_fn`, belongs to the caller of `checkpoint`. So this module depends on internals:

- Every non-reentrant API pushes a saved-tensor hook whose closure variable `frame` has the attribute `recompute_fn`.
- A reentrant checkpoint runs inside `CheckpointFunction.forward`, whose `ctx` has the attribute `run_function`.
- A recomputation runs inside a function of `torch.utils.checkpoint` named `recompute_fn` or `backward`.

tests/test_checkpoints.py fails if any of these changes.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType

from . import runtime

type ContextFactory = Callable[[], AbstractContextManager[None]]


class _RecomputeInContext:
    def __init__(self, recompute: Callable[..., object], create_context: ContextFactory) -> None:
        self._recompute, self._create_context = recompute, create_context

    def __call__(self, *args: object) -> object:
        with self._create_context():
            return self._recompute(*args)


def _iterate_checkpoint_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            yield frame
        frame = frame.f_back


def _iterate_recompute_attributes() -> Iterator[tuple[object, str]]:
    """Yield the owner and the attribute name of each active checkpoint's recompute function."""
    for hook in runtime.get_pack_hooks():
        if inspect.isfunction(hook) and hook.__module__ == "torch.utils.checkpoint":
            cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
            if "frame" in cells:
                yield cells["frame"].cell_contents, "recompute_fn"
    for frame in _iterate_checkpoint_frames():
        if frame.f_code.co_name == "forward":
            yield frame.f_locals.get("ctx"), "run_function"


def set_recompute_context(create_context: ContextFactory) -> None:
    """Make each checkpoint whose forward pass is running recompute inside `create_context()`. The first call wins."""
    if runtime.may_be_checkpointed():
        for owner, name in _iterate_recompute_attributes():
            recompute = getattr(owner, name, None)
            if recompute is not None and not isinstance(recompute, _RecomputeInContext):
                setattr(owner, name, _RecomputeInContext(recompute, create_context))


def is_recomputing() -> bool:
    return any(frame.f_code.co_name in ("backward", "recompute_fn") for frame in _iterate_checkpoint_frames())
