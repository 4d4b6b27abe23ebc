"""The attention of Tacotron 2 as NVIDIA, torchaudio 2.11 and SpeechBrain 1.1.2 have it, for `fuse`."""

from typing import ClassVar, cast

import torch
from torch import Tensor, nn

from ..attention.projections import Projections
from ..core import runtime
from ..core.arguments import CallOptions
from .machinery.base import AFFINE, LINEAR, WRAPPER, Described, Part, Replacement, fused, require
from .machinery.probe import Probe
from .machinery.scores import check_convolution, copy_for_backward, create_location, get_score_vector, is_mask

_CONVOLUTION, _DENSE = "location_layer.location_conv", "location_layer.location_dense"


class _Attention(Replacement):
    """torchaudio's layer."""

    _attributes = "score_mask_value"
    _bypassed = {"location_layer": WRAPPER, _CONVOLUTION: Part(nn.Conv1d), _DENSE: LINEAR, "v": AFFINE}
    _called = ("query_layer",)
    _weight_paths: ClassVar[tuple[str, ...]] = _CONVOLUTION, _DENSE, "v"
    query_layer: nn.Module

    @fused
    def forward(
        self,
        attention_hidden_state: Tensor,
        memory: Tensor,
        processed_memory: Tensor,
        attention_weights_cat: Tensor,
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        require(attention_hidden_state.shape[:-1] == memory.shape[:1] and is_mask(mask, 2))
        query = self._call_linear("query_layer", attention_hidden_state)
        return self._attend(query, processed_memory, memory, mask, history=attention_weights_cat, at_once=True)

    def _get_weight_layers(self) -> tuple[nn.Conv1d, nn.Linear, nn.Linear]:
        return tuple(runtime.get_submodule(self, name) for name in self._weight_paths)  # type: ignore[return-value]

    def _describe(self, keys: Tensor, memory: Tensor, padding: Tensor | None) -> Described:
        def project(_: Tensor | None) -> Projections:
            convolution, dense, v = self._get_weight_layers()
            return Projections(v=get_score_vector(v), location=create_location(convolution, dense))

        return Described(copy_for_backward(keys), CallOptions(memory, key_padding_mask=padding), project)

    def _find_unsupported_option(self) -> str | None:
        if self.score_mask_value != -torch.inf:
            return f"score_mask_value is {self.score_mask_value}, not -inf"
        return check_convolution(cast(nn.Conv1d, runtime.get_submodule(self, self._weight_paths[0])))

    def _create_probe_arguments(self, probe: Probe) -> tuple[Tensor, ...]:
        convolution, dense, _ = self._get_weight_layers()
        query = probe.create_normal(next(self.query_layer.parameters()).shape[1])
        memory, keys = probe.create_memory(8), probe.create_memory(dense.out_features)
        return query, memory, keys, probe.create_normal(convolution.in_channels, probe.source_length)

    def _run_probe(self, probe: Probe) -> object:
        return self(*self._create_probe_arguments(probe), probe.create_mask(at_padding=True))


class Attention(_Attention):
    """SpeechBrain's and NVIDIA/DeepLearningExamples', which wrap each of the weights in a module of its own."""

    _weight_paths = f"{_CONVOLUTION}.conv", f"{_DENSE}.linear_layer", "v.linear_layer"
    _bypassed = {
        **dict.fromkeys(("location_layer", _CONVOLUTION, _DENSE, "v"), WRAPPER),
        **dict(zip(_weight_paths, (Part(nn.Conv1d), LINEAR, AFFINE), strict=True)),
    }


class OptionalMaskAttention(Attention):
    """NVIDIA/tacotron2's, whose mask may be None."""

    _known_as, _branch_count = "Attention", 1

    def _run_probe(self, probe: Probe) -> object:
        return super()._run_probe(probe), self(*self._create_probe_arguments(probe), None)
