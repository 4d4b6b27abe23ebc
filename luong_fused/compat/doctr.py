"""The attention of docTR 1.1.0's SAR, for `fuse`. Within a scope its 3 x 3 convolution runs once, not at every step."""

from torch import Tensor, nn

from ..attention.projections import Projections
from .machinery.base import Described, Part, Replacement, fused, require
from .machinery.probe import Probe
from .machinery.scores import check_convolution, get_score_vector


def _positions(image: Tensor) -> Tensor:
    return image.flatten(2).transpose(1, 2)


class AttentionModule(Replacement):
    _bypassed = {"feat_conv": Part(nn.Conv2d, True), "attention_projector": Part(nn.Conv2d, True)}
    _called = ("state_conv",)
    feat_conv: nn.Conv2d
    state_conv: nn.Conv2d
    attention_projector: nn.Conv2d

    @fused
    def forward(self, features: Tensor, hidden_state: Tensor) -> Tensor:
        require(features.dim() == 4 and hidden_state.shape[:-1] == features.shape[:1])
        return self._attend(self.state_conv(hidden_state[:, :, None, None]).flatten(1), features, at_once=True)[0]

    def _describe(self, features: Tensor) -> Described:
        def make_keys() -> Tensor:
            return _positions(self.feat_conv(features))

        require(features.shape[1] == self.feat_conv.in_channels and features.numel())
        return Described(
            _positions(features),
            projections=lambda _: Projections(v=get_score_vector(self.attention_projector), make_keys=make_keys),
        )

    def _find_unsupported_option(self) -> str | None:
        keys, scores = self.feat_conv, self.attention_projector
        spans = () if isinstance(keys.padding, str) else tuple(2 * side + 1 for side in keys.padding)
        keeps_size = keys.stride == keys.dilation == (1, 1) and (keys.kernel_size == spans or keys.padding == "same")
        if not keeps_size or keys.out_channels != scores.in_channels or scores.weight.numel() != scores.in_channels:
            return "its convolutions do not give one score for each position"
        return check_convolution(scores)

    def _run_probe(self, probe: Probe) -> object:
        features = probe.create_normal(self.feat_conv.in_channels, 2, probe.source_length // 2)
        return self(features, probe.create_normal(self.state_conv.in_channels))
