"""Remove work that affects no result from Triton's interpreter, which takes most of the suite's time."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def _skip_overflow_checks():
    """Each int32 operation is repeated in int64 for an assertion that only debug mode evaluates."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _cache_numpy_dtypes():
    """The lookup builds its whole table at every call."""
    get_dtype, get_cached_dtype = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda dtype: (get_dtype if dtype.scalar.is_ptr() else get_cached_dtype)(dtype.scalar)


def _cache_type_metadata():
    """Every intermediate value validates and wraps its shape again, although that depends only on its type."""
    initialize_type, initialize_tensor = tl.block_type.__init__, tl.tensor.__init__
    type_attributes, tensor_attributes = {}, {}

    def initialize_cached_type(self, element_ty, shape):
        key = element_ty.name, *map(int, shape)
        if key not in type_attributes:
            initialize_type(self, element_ty, shape)
            type_attributes[key] = vars(self).copy()
        self.__dict__ = type_attributes[key].copy()

    def initialize_cached_tensor(self, handle, type):
        if type.name not in tensor_attributes:
            initialize_tensor(self, None, type)
            tensor_attributes[type.name] = vars(self).copy()
        self.__dict__ = tensor_attributes[type.name] | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = initialize_cached_type, initialize_cached_tensor


def remove_overhead():
    _skip_overflow_checks()
    _cache_numpy_dtypes()
    _cache_type_metadata()
