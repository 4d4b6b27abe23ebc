"""`luong_fused::decode_v2`, the op in the programs that 0.3.0 exported, as a translation to the present op."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.options import AttentionOptions
from .config import DecoderConfig
from .inputs import CELL_PARAMETERS, DecoderInputs
from .ops import run_op

_library = torch.library.Library("luong_fused", "FRAGMENT")
_library.define(
    "decode_v2(Tensor[] network, Tensor? lengths, Tensor? present, Tensor? mask, Tensor? dropout, SymInt radius, "
    "float sigma, float scale, bool masks_history, str carry, str feedback, bool attends_first, str head, "
    "SymInt query_cell, bool fed_first, bool detaches_history, str backend, bool need_weights, int n_cells, "
    "bool keep) -> Tensor[]"
)


def _decode_v2(  # fmt: skip
    network: list[Tensor], lengths: Tensor | None, present: Tensor | None, mask: Tensor | None, dropout: Tensor | None,
    radius: int, sigma: float, scale: float, masks_history: bool, carry: str, feedback: str, attends_first: bool,
    head: str, query_cell: int, fed_first: bool, detaches_history: bool, backend: str, need_weights: bool,
    n_cells: int, keep: bool,
) -> list[Tensor]:  # fmt: skip
    """Its tensors are time-first, and one without axes stands for None. Its buffers come back as such placeholders."""

    def number(*names: str) -> list[str]:
        return [f"{name}{index}" for name in names for index in range(n_cells)]

    state_names = [*number("hidden", "cell"), feedback, "history"]
    names = [
        *("inputs", *state_names, *(f"{name}{index}" for index in range(n_cells) for name in CELL_PARAMETERS)),
        *(*number("input_dropout", "recurrent_dropout"), "query_dropout", "output_context_dropout"),
        *("output_hidden_dropout", "feedback_weight", "output_weight", "output_hidden_weight", "output_bias", "keys"),
        *("values", "query_weight", "v", "filters", "location_weight", "query_bias", "centers", "input_lengths"),
    ]
    named = zip([*names, "mask", "weights_dropout"], [*network, mask, dropout], strict=True)
    tensors = {name: tensor for name, tensor in named if tensor is not None and tensor.dim()}
    if "feedback_weight" in tensors:
        tensors["input_weight0"] = torch.cat([tensors["input_weight0"], tensors.pop("feedback_weight")], 1)
    for name in tensors.keys() & {"input_dropout0", "query_dropout"}:
        tensors[name] = pad(tensors[name], (*[0, 0] * (tensors[name].dim() - 1), 0, 1))
    inputs = tensors["inputs"]
    if is_beam := inputs.dim() == 4:
        tensors["inputs"] = inputs[0]
    config = DecoderConfig(
        feedback,  # type: ignore[arg-type]
        attends_first,
        "identity" if head == "affine" else head,  # type: ignore[arg-type]
        "context",
        query_cell=query_cell,
        detaches_history=detaches_history,
        time_axis=None if is_beam else 0,
        need_weights=need_weights,
        backend=backend,
    )
    options = AttentionOptions(
        lengths, present, radius=radius, sigma=sigma, scale=scale, masks_history=masks_history, carry=carry
    )
    results = run_op(DecoderInputs(config, tensors, tensors.get("keys", inputs), options))
    for name in results.keys() & {"outputs", "weights"}:  # 0.3.0 returned them with the batch outermost in memory
        steps = results[name].unsqueeze(1) if is_beam else results[name]
        results[name] = (steps if is_beam or name == "weights" else steps.transpose(0, 1).contiguous()).transpose(0, 1)
    result_names = ["outputs", "weights", *(f"last_{name}" for name in state_names), *[""] * (3 * n_cells + 6) * keep]
    return [results[name] if name in results else inputs.new_empty(()) for name in result_names]


_library.impl("decode_v2", _decode_v2, "CompositeImplicitAutograd")
