"""Make Triton's interpreter compute what a GPU does. Loaded only under TRITON_INTERPRET=1."""

from collections.abc import Callable

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def _upcast_bfloat16(handle: TensorHandle) -> TensorHandle:
    """Return a bfloat16 `handle` as float32, and any other unchanged."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def install() -> None:
    """Patch the interpreter for the rest of the process."""
    original_patch_tensor, original_patch_language = interpreter._patch_lang_tensor, interpreter._patch_lang
    original_cast, original_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    original_launch = GridExecutor.__call__
    scopes_by_module: dict[str, object] = {}

    def patch_tensor_index(tensor_class: type, scope: interpreter._LangPatchScope) -> None:
        # NumPy 2.4 rejects the conversion by which Triton 3.6 turns a scalar into a loop bound.
        original_patch_tensor(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda self: int(self.handle.data.item()))

    def cast_with_rounding(builder: InterpreterBuilder, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        # The interpreter stores bfloat16 as raw bits: it truncates casts and multiplies the bits as integers.
        source = _upcast_bfloat16(source)
        if dtype.scalar != tl.bfloat16:
            return original_cast(builder, source, dtype)
        rounded = torch.tensor(np.array(source.data, dtype=np.float32), dtype=torch.bfloat16, device="cpu")
        return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)

    def create_upcast_dot(
        builder: InterpreterBuilder, left: TensorHandle, right: TensorHandle, *args: object
    ) -> TensorHandle:
        return original_dot(builder, _upcast_bfloat16(left), _upcast_bfloat16(right), *args)

    def launch_without_warnings(executor: GridExecutor, *args: object, **constants: object) -> object:
        scopes_by_module.clear()
        # Both branches of a tl.where are computed, and NumPy would warn about the discarded one.
        with np.errstate(all="ignore"):
            return original_launch(executor, *args, **constants)

    def patch_language_once(function: Callable[..., object]) -> object:
        # The interpreter would patch all of `tl` again at every call of a helper, which is most of a launch's time.
        if function.__module__ not in scopes_by_module:
            scopes_by_module[function.__module__] = original_patch_language(function)
        return scopes_by_module[function.__module__]

    interpreter._patch_lang = patch_language_once
    interpreter._patch_lang_tensor = patch_tensor_index
    GridExecutor.__call__ = launch_without_warnings
    InterpreterBuilder.cast_impl = cast_with_rounding
    InterpreterBuilder.create_dot = create_upcast_dot
