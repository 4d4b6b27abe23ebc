"""On a CPU, PyTorch has a fused loop for float32 LSTMs. Cells that run alone use it, one layer at a time."""

import torch
from torch import Tensor

from ..backends.batched import apply_dropout_mask
from ..core import runtime
from .inputs import CELL_PARAMETERS, DecoderInputs, Tensors, infer_sizes
from .preparation import arrange_steps


def can_run_pytorch_lstm(call: DecoderInputs) -> bool:
    inputs = call.tensors["inputs"]
    return (
        call.config.backend == "torch"
        and inputs.is_cpu
        and inputs.dtype is torch.float32
        and inputs.numel() > 0
        and call.config.time_axis is not None
        and runtime.get_autocast_dtype(inputs) is None
        and not runtime.has_saved_tensor_hooks()  # oneDNN's backward pass ignores the strides of what a hook returns
        and not ("recurrent_dropout0" in call.tensors or "input_lengths" in call.tensors)
        and all(cell.is_lstm for cell in infer_sizes(call).cells)
    )


def run_pytorch_lstm(call: DecoderInputs) -> Tensors:
    tensors, axis, results = call.tensors, call.config.time_axis, dict[str, Tensor]()
    steps = arrange_steps(tensors["inputs"], axis)  # time-first
    for index, cell in enumerate(infer_sizes(call).cells):
        weights = [tensors[f"{name}{index}"] for name in CELL_PARAMETERS if f"{name}{index}" in tensors]
        zeros = steps.new_zeros(steps.shape[1], cell.hidden_size)
        state = [tensors.get(f"{name}{index}", zeros).unsqueeze(0) for name in ("hidden", "cell")]
        steps = apply_dropout_mask(steps, tensors.get(f"input_dropout{index}"))
        steps, hidden, cell_state = torch.lstm(
            steps, state, weights, len(weights) > 2, 1, 0.0, torch.is_grad_enabled(), False, False
        )
        results |= {f"last_hidden{index}": hidden[0].clone(), f"last_cell{index}": cell_state[0].clone()}
    return {"outputs": arrange_steps(steps, axis), **results}
