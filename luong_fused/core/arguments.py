"""Every argument check, and the conversion of a caller's options to `AttentionOptions`."""

import math
import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from . import runtime
from .named_tuples import allow_graph_breaks
from .options import AttentionOptions, Location, Window, get_accumulator_dtype

Integers = Tensor | Sequence[int]
Indices = Integers | slice
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MAX_STAGED_BYTES = 1 << 16  # up to this size, a copy from pageable host memory is asynchronous in CUDA


@allow_graph_breaks
class CallOptions(NamedTuple):
    """The keywords that functions, layers and bindings share, as the caller gave them."""

    values: Tensor | None = None
    lengths: Integers | None = None
    mask: Tensor | None = None
    key_padding_mask: Tensor | None = None
    scale: float = 1.0
    need_weights: bool = True
    window: Window | None = None
    dropout_p: float | None = 0.0  # None: the layer's own


def cast(tensor: Tensor, autocast: torch.dtype | None) -> Tensor:
    """Cast `tensor` as autocast would for a GEMM. Return anything else unchanged, for the checks to report."""
    if autocast is None or not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS[:3]:
        return tensor
    return tensor.to(autocast)


def get_compute_dtype(memory: Tensor) -> torch.dtype:
    return memory.dtype if memory.dtype is torch.float64 else runtime.get_autocast_dtype(memory) or memory.dtype


def check_tensor(name: str, tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got the layout {tensor.layout}")
    return tensor


def check_device(name: str, tensor: Tensor, memory: Tensor) -> None:
    if tensor.device != memory.device:
        raise ValueError(f"{name} must be on the memory's device, {memory.device}, got {tensor.device}")


def _create_shape_error(name: str, tensor: Tensor, expected: str) -> ValueError:
    return ValueError(f"{name} must have shape {expected}, got {list(tensor.shape)}")


def has_shape(tensor: Tensor, shape: Sequence[int | str]) -> bool:
    """Compare the rank first: `==` on shapes of different ranks compares unrelated sizes, and an export guards on that.

    A string in `shape` matches any size.
    """
    if tensor.ndim != len(shape):
        return False
    for expected, actual in zip(shape, tensor.shape, strict=True):
        if type(expected) is not str and expected != actual:
            return False
    return True


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")


def check_memory(name: str, memory: Tensor) -> None:
    check_tensor(name, memory)
    if memory.dim() != 3:
        raise _create_shape_error(name, memory, "[batch, source, width]")
    if memory.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {memory.dtype}")


def check_operand(
    name: str, tensor: Tensor | None, memory: Tensor, shape: Sequence[int | str], is_sum: bool = False
) -> None:
    """Check that `tensor` can be multiplied with `memory`. A string in `shape` matches any size.

    With `is_sum`, for a history that a loop accumulates, it may also have the accumulator dtype.
    """
    tensor = check_tensor(name, tensor)
    if not has_shape(tensor, shape):
        raise _create_shape_error(name, tensor, f"[{', '.join(map(str, shape))}]")
    if tensor.dtype != memory.dtype and not (
        (is_sum and tensor.dtype is get_accumulator_dtype(memory.dtype))
        or (
            runtime.get_autocast_dtype(memory) is not None
            and tensor.dtype in _FLOATS[:3]
            and memory.dtype in _FLOATS[:3]
        )
    ):
        raise TypeError(f"{name} must have the memory's dtype, {memory.dtype}, got {tensor.dtype}")
    check_device(name, tensor, memory)


def check_query_shape(query: Tensor, batch_size: int, width: int | str) -> None:
    if not isinstance(query, Tensor):
        check_tensor("query", query)
    shape = query.shape
    if query.ndim not in (2, 3) or shape[0] != batch_size or (type(width) is not str and shape[-1] != width):
        raise _create_shape_error("query", query, f"[{batch_size}, {width}] or [{batch_size}, queries, {width}]")


def check_query(query: Tensor, memory: Tensor, width: int | str = "width") -> None:
    check_query_shape(query, memory.shape[0], width)
    if query.dtype != memory.dtype or query.device != memory.device:
        check_operand("query", query, memory, query.shape)


def check_location(location: Location, memory: Tensor, width: int) -> None:
    """`width` is that of the keys."""
    if not isinstance(location, Location):
        raise TypeError(f"location must be a luong_fused.Location, got {type(location).__name__}")
    filters, weight = location
    check_operand("location.filters", filters, memory, ("channels", "history channels", "odd size"))
    if filters.shape[2] % 2 == 0 or 0 in filters.shape:
        raise _create_shape_error(
            "location.filters", filters, "[channels, history channels, odd size], with none of them 0"
        )
    check_operand("location.weight", weight, memory, (width, filters.shape[0]))


def check_history(history: Tensor | None, location: Location | None, query: Tensor, memory: Tensor) -> None:
    if location is None:
        raise ValueError("history needs location=, a Location with the filters to convolve it with, got None")
    shape = (*query.shape[:-1], location.filters.shape[1], memory.shape[1])
    if history is None:
        raise ValueError(f"history must be given with a location, as a tensor of shape {list(shape)}, got None")
    check_operand("history", history, memory, shape, is_sum=True)


def check_probability(name: str, probability: float) -> None:
    if not isinstance(probability, Real) or not 0 <= probability <= 1:
        raise ValueError(f"{name} must be a number between 0 and 1, got {probability!r}")


def check_window_size(radius: int, sigma: float | None) -> None:
    if not isinstance(radius, (int, Integral, torch.SymInt)) or radius < 0:
        raise ValueError(f"the window's radius must be an integer, 0 or more, got {radius!r}")
    if sigma is not None and not (isinstance(sigma, (float, Real)) and 0 < sigma < math.inf):
        raise ValueError(f"the window's sigma must be a positive number or None, got {sigma!r}")


def check_length_range(lengths: Sequence[int], limit: int, name: str = "lengths") -> None:
    if lengths and (min(lengths) < 0 or max(lengths) > limit):
        index = next(index for index, length in enumerate(lengths) if not 0 <= length <= limit)
        description = "the source length" if name == "lengths" else "the number of steps"
        raise ValueError(f"{name} must lie in [0, {limit}], {description}, got {name}[{index}] = {lengths[index]}")


def _copy_from_host(name: str, tensor: Tensor, memory: Tensor) -> Tensor:
    """Copy a host `tensor` to the device of `memory` asynchronously. The caller may change it afterwards."""
    if not memory.is_cuda:
        return tensor.to(memory.device, copy=True)
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{name} must be on the GPU during CUDA graph capture, got them on the host")
    # The copy must read a private buffer, because it is asynchronous if `tensor` is pinned. CUDA stages a small
    # pageable buffer before it returns, which is cheaper than a pinned allocation and its event.
    staged = (
        torch.empty_like(tensor, pin_memory=True).copy_(tensor) if tensor.nbytes > _MAX_STAGED_BYTES else tensor.clone()
    )
    return staged.to(memory.device, non_blocking=True)


def _create_index_tensor(name: str, numbers: list[int], memory: Tensor) -> Tensor:
    if memory.is_cuda and runtime.is_eager(memory):
        return _copy_from_host(name, torch.tensor(numbers, dtype=torch.int64, device="cpu"), memory)
    return torch.tensor(numbers, dtype=torch.int64, device=memory.device)


def _check_lengths(name: str, lengths: Integers, batch_size: int) -> None:
    if isinstance(lengths, Tensor):
        if lengths.dtype not in _INTEGERS:
            raise TypeError(f"{name} must hold integers, got {lengths.dtype}")
        if not has_shape(lengths, (batch_size,)):
            raise _create_shape_error(name, lengths, f"[{batch_size}]")


def _convert_lengths(name: str, lengths: Integers, memory: Tensor, copy: bool, is_eager: bool = False) -> Tensor:
    """Check the values of host lengths, and return contiguous lengths on the memory's device."""
    batch_size, source_length, _ = memory.shape
    if isinstance(lengths, Tensor):
        if lengths.is_cpu and (is_eager or runtime.is_eager(lengths)):
            check_length_range(lengths.tolist(), source_length, name)
            if not memory.is_cpu and (is_eager or runtime.is_eager(memory)):
                return _copy_from_host(name, lengths.to(torch.int64).contiguous(), memory)
        if lengths.device != memory.device:
            return lengths.to(memory.device).contiguous()
        return _make_contiguous(lengths, copy)
    try:
        numbers = [length if isinstance(length, int) else operator.index(length) for length in lengths]
    except TypeError:
        raise TypeError(f"{name} must be an integer tensor or a list of integers, got {lengths!r}") from None
    if len(numbers) != batch_size:
        raise ValueError(f"{name} must have one entry per sentence, {batch_size}, got {len(numbers)}")
    check_length_range(numbers, source_length, name)
    return _create_index_tensor(name, numbers, memory)


def _make_contiguous(tensor: Tensor, copy: bool) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format) if copy else tensor.contiguous()


def convert_input_lengths(input_lengths: Integers, inputs: Tensor) -> Tensor:
    """Check the lengths of `inputs`, [B, T, E], as a memory's are, and return them clamped, as int64."""
    _check_lengths("input_lengths", input_lengths, inputs.shape[0])
    return _convert_lengths("input_lengths", input_lengths, inputs, False).to(torch.int64).clamp(0, inputs.shape[1])


def _slice_batch(indices: slice, memory: Tensor) -> Tensor:
    """Slice a tensor of all indices: slicing a `range` would specialize a dynamic batch size."""
    all_indices = torch.arange(memory.shape[0], device=memory.device)
    try:
        if indices.step is not None and indices.step < 0:
            start, stop = (None if index is None else -1 - index for index in (indices.start, indices.stop))
            return all_indices.flip(0)[start : stop : -indices.step].contiguous()
        return all_indices[indices].contiguous()
    except (TypeError, ValueError) as error:
        raise type(error)(f"indices must be a slice of integers whose step is not 0, got {indices}") from None


def get_batch_indices(indices: Indices, memory: Tensor) -> Tensor:
    """Return `indices` as an int64 vector on the memory's device. Their range is checked if they are on the host."""
    if isinstance(indices, slice):
        return _slice_batch(indices, memory)
    tensor = indices if isinstance(indices, Tensor) else torch.as_tensor(indices, device="cpu")
    if tensor.dtype not in _INTEGERS and tensor.numel():
        raise TypeError(f"indices must hold integers, got {tensor.dtype}; for a mask, pass mask.nonzero()[:, 0]")
    if tensor.dim() != 1:
        raise _create_shape_error("indices", tensor, "[sentences]")
    if not (tensor.is_cpu and runtime.is_eager(tensor)):
        return tensor.to(memory.device, torch.int64)
    numbers, batch_size = tensor.tolist(), memory.shape[0]
    if not all(0 <= index < batch_size for index in numbers):
        raise ValueError(f"indices must lie in [0, {batch_size - 1}], got {numbers}")
    return tensor.to(torch.int64) if memory.is_cpu else _create_index_tensor("indices", numbers, memory)


def _check_mask_type(name: str, mask: Tensor, memory: Tensor) -> None:
    check_tensor(name, mask)
    if mask.dtype != torch.bool and mask.dtype not in _INTEGERS:
        raise TypeError(
            f"{name} must be bool or integer, got {mask.dtype}, which could mean 0/1 or additive: compare it first"
        )
    check_device(name, mask, memory)


def _check_mask(mask: Tensor, memory: Tensor) -> None:
    _check_mask_type("mask", mask, memory)
    batch_size, source_length, _ = memory.shape
    shapes = (batch_size, source_length), (1, "queries", source_length), (batch_size, "queries", source_length)
    if not any(has_shape(mask, shape) for shape in shapes):
        expected = f"[{batch_size}, {source_length}] or [{batch_size} or 1, queries or 1, {source_length}]"
        raise _create_shape_error("mask", mask, expected)


def _convert_mask(mask: Tensor) -> Tensor:
    """Return `mask` as bool. An integer mask must have no negative entry."""
    if mask.dtype is torch.bool:
        return mask
    message = "mask must be true where to attend, got negative entries, as in an additive mask: pass mask == 0"
    if mask.is_cpu and runtime.is_eager(mask):
        if (mask < 0).any():
            raise ValueError(message)
    elif not runtime.needs_plain_operations():
        runtime.assert_on_device((mask >= 0).all(), message)
    return mask != 0


def convert_step_mask(mask: Tensor, memory: Tensor) -> Tensor:
    """Check the mask of one step, and return it as bool with three axes."""
    _check_mask(mask, memory)
    mask = _convert_mask(mask)
    return mask.unsqueeze(1) if mask.dim() == 2 else mask


def mark_step_mask(mask: Tensor) -> Tensor:
    """Return a copy of a step's `mask` that an unbound call does not treat as padding, even if it has a single row.

    The mark is an attribute, so the mask passes through hooks and any `forward` as the plain tensor that they expect.
    """
    marked = mask.clone()
    marked.is_step_mask = True  # type: ignore[attr-defined]
    return marked


def check_call_options(memory: Tensor, call_options: CallOptions) -> None:
    """Check the type, shape, dtype and device of each tensor option that does not depend on the query."""
    batch_size, source_length, _ = memory.shape
    if call_options.values is not None:
        check_operand("values", call_options.values, memory, (batch_size, source_length, "value width"))
    if call_options.mask is not None:
        _check_mask(call_options.mask, memory)
    if (padding := call_options.key_padding_mask) is not None:
        _check_mask_type("key_padding_mask", padding, memory)
        if not has_shape(padding, (batch_size, source_length)):
            raise _create_shape_error("key_padding_mask", padding, f"[{batch_size}, {source_length}]")
    if call_options.lengths is not None:
        _check_lengths("lengths", call_options.lengths, batch_size)


def convert_call_options(
    memory: Tensor, call_options: CallOptions, copy: bool, is_eager: bool = False
) -> AttentionOptions:
    """Check the values of the options that `check_call_options` has accepted, and convert them.

    copy: whether the result must not alias the caller's lengths and masks, because it outlives the call.
    is_eager: whether `runtime.is_eager` is already known to be true for all tensors.
    """
    lengths, mask, scale, present = call_options.lengths, call_options.mask, call_options.scale, None
    if type(scale) is not float and not isinstance(scale, torch.SymFloat):
        if not (isinstance(scale, Real) or runtime.is_jit_tracing()):  # the tracer makes tensors of default arguments
            raise TypeError(f"scale must be a number, got {type(scale).__name__}; to learn one, multiply the query")
        scale = float(scale)
    if mask is not None:
        is_alias, mask = mask.dtype is torch.bool, _convert_mask(mask)
        if mask.ndim == 2:
            present, mask = mask, None
        elif mask.shape[1] == 1 and not hasattr(mask, "is_step_mask"):
            present, mask = mask[:, 0].expand(memory.shape[0], -1), None
        else:
            mask = _make_contiguous(mask.expand(memory.shape[0], -1, -1), copy and is_alias)
    if call_options.key_padding_mask is not None:
        is_real = call_options.key_padding_mask.logical_not()
        present = (is_real if present is None else present & is_real).contiguous()
    elif present is not None:
        present = _make_contiguous(present, copy and is_alias)
    lengths = None if lengths is None else _convert_lengths("lengths", lengths, memory, copy, is_eager)
    return AttentionOptions(lengths, present, mask, scale=scale)


def create_attention_options(memory: Tensor, call_options: CallOptions, copy: bool = False) -> AttentionOptions:
    """Check and convert the options that do not depend on the query.

    The lengths and masks are copied if `copy` is true or a backward pass may read them.
    """
    check_call_options(memory, call_options)
    return convert_call_options(memory, call_options, copy or torch.is_grad_enabled())


def check_mask_rows(mask: Tensor, query_count: int) -> None:
    if mask.shape[1] != query_count and mask.shape[1] != 1:
        raise _create_shape_error("mask", mask, f"[{mask.shape[0]} or 1, {query_count} or 1, {mask.shape[2]}]")


def draw_dropout_mask(shape: Sequence[int], probability: float, like: Tensor) -> Tensor:
    """Return 0 or 1 / (1 - probability), drawn from PyTorch's generator."""
    return torch.nn.functional.dropout(
        like.new_ones(shape, dtype=get_accumulator_dtype(like.dtype)), float(probability)
    )


def add_query_options(
    options: AttentionOptions,
    query: Tensor,
    memory: Tensor,
    mask: Tensor | None,
    window: Window | None,
    dropout_p: float | None,
) -> tuple[AttentionOptions, Tensor | None]:
    """Add the options that depend on `query`, and return them with the window's center. `mask` is a step's own."""
    batch_size, source_length, _ = memory.shape
    query_count, center = query.shape[1] if query.dim() == 3 else 1, None
    if options.mask is not None:
        check_mask_rows(options.mask, query_count)
        if options.mask.shape[1] != query_count:  # a step's mask, for all of its beam
            options = options._replace(mask=options.mask.expand(batch_size, query_count, source_length).contiguous())
    if mask is not None:
        mask = convert_step_mask(mask, memory)
        mask = mask.expand(batch_size, query_count if mask.shape[1] == 1 else -1, source_length)
        check_mask_rows(mask, query_count)
        # A copy: a pointer network goes on to change its mask in place.
        mask = mask.clone(memory_format=torch.contiguous_format) if options.mask is None else options.mask & mask
        options = options._replace(mask=mask.contiguous())
    if window is not None:
        if not isinstance(window, Window):
            raise TypeError(f"window must be a luong_fused.Window, got {type(window).__name__}")
        center, radius, sigma = window
        check_window_size(radius, sigma)
        check_tensor("window.center", center)
        check_device("window.center", center, memory)
        if center.dtype not in _FLOATS + _INTEGERS:
            raise TypeError(f"window.center must hold real numbers, got {center.dtype}")
        if not (has_shape(center, (batch_size,)) or has_shape(center, (batch_size, query_count))):
            raise _create_shape_error("window.center", center, f"[{batch_size}] or [{batch_size}, {query_count}]")
        if center.ndim != query.ndim - 1:
            center = center[:, 0] if query.ndim == 2 else center[:, None].expand(batch_size, query_count)
        if sigma is None and center.requires_grad:
            center = center.detach()
        # Without sigma the center is only a mask, which the caller may change before the backward pass.
        dtype = center.dtype if center.dtype is torch.float64 else get_accumulator_dtype(query.dtype)
        center = center.to(dtype, copy=sigma is None and torch.is_grad_enabled()).contiguous()
        # The kernels add the radius to a position in 32 bits.
        radius = torch.sym_min(radius, 2**29) if isinstance(radius, torch.SymInt) else min(int(radius), 2**29)
        options = options._replace(radius=radius, sigma=float(sigma or 0))
    if dropout_p is not None and dropout_p != 0:
        check_probability("dropout_p", dropout_p)
        like = query.new_empty(0, dtype=torch.float32)  # whatever the dtype, so that a seed gives one draw
        options = options._replace(dropout=draw_dropout_mask((batch_size, query_count, source_length), dropout_p, like))
    return options, center
