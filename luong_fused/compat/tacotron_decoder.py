"""The decoder of Tacotron 2 as NVIDIA, torchaudio 2.11 and SpeechBrain 1.1.2 have it, for `fuse`.

The first cell and the attention are one run. The second cell feeds nothing back in training, so it is another.
In synthesis it is part of making the next input.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from ..core import runtime
from ..decoding.config import DecoderConfig, Dropouts
from ..decoding.inputs import DecoderInputs, Tensors
from ..modules.cells import read_parameters
from . import tacotron
from .machinery.base import AFFINE, LINEAR, WRAPPER, Part, fused, require
from .machinery.decoders import DecoderReplacement, run_or_fall_back, unroll_or_fall_back
from .machinery.probe import Probe

_LINEARS = {"attention_layer.query_layer": LINEAR, "linear_projection": AFFINE, "gate_layer": AFFINE}
_STATE_ATTRIBUTES = (
    *("attention_hidden", "attention_cell", "decoder_hidden", "decoder_cell"),
    *("attention_weights", "attention_weights_cum", "attention_context", "processed_memory", "memory", "mask"),
)
_LIMIT_MESSAGE = "Warning! Reached max decoder steps"
_CELLS = dict.fromkeys(("attention_rnn", "decoder_rnn"), Part(nn.LSTMCell))


class _Names(NamedTuple):
    """What a toolkit calls its settings, and the methods that both codes call alike."""

    attention_dropout: str
    decoder_dropout: str
    max_steps: str
    stops_early: str
    mels: str
    first_training_frame: str
    first_frame: str
    first_states: str
    parse_inputs: str
    parse_outputs: str


class _Synthesis(NamedTuple):
    frames: Tensor  # [T, B, width]
    gates: Tensor  # [T, B]
    weights: Tensor  # [T, B, S]
    steps_before_end: Tensor  # [B]


class _Tacotron(DecoderReplacement):
    _attention_name, _cells_name, _carry = "attention_layer", "attention_rnn", "both"
    _query_name = "attention_layer.query_layer"
    _attention_class, _further_entries, _called = tacotron._Attention, ("infer",), ("prenet",)
    _names: ClassVar[_Names]
    _inner: ClassVar[str] = ""  # the path from a wrapper to its linear layer
    attention_layer: tacotron._Attention
    decoder_rnn: nn.LSTMCell
    gate_layer: nn.Module
    gate_threshold: float
    linear_projection: nn.Module
    n_frames_per_step: int
    prenet: nn.Module
    infer: Callable[..., object]

    def _get_linear(self, name: str) -> nn.Linear:
        return cast(nn.Linear, runtime.get_submodule(self, name + self._inner))

    def _get_dropouts(self, name: str) -> Dropouts:
        return Dropouts(recurrent=getattr(self, name) if self.training else 0.0)

    def _initialize_state(self, memory: Tensor, padding: Tensor | None) -> Sequence[Tensor | None]:
        """Return both cells' states, the last and the summed weights, the context, and the arguments of `_describe`."""
        return *getattr(self, self._names.first_states)(memory), memory, padding

    def _store_state(self, first: Tensors, second: Tensors) -> None:
        """Take the last states of the two runs, for a decoder that keeps them in its attributes."""

    def _parse_outputs(self, frames: Tensor, gates: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return getattr(self, self._names.parse_outputs)(frames, gates, weights)

    def _create_padding(self, memory: Tensor, lengths: Tensor) -> Tensor:
        require(memory.dim() == 3 and lengths.shape == memory.shape[:1] and lengths.device == memory.device)
        if lengths.is_cpu and not torch.compiler.is_compiling():
            require(lengths.max() == memory.shape[1], "the longest length is not the memory's")
        return torch.arange(memory.shape[1], device=memory.device) >= lengths[:, None]

    def _create_first_call(self, memory: Tensor, padding: Tensor | None) -> tuple[DecoderInputs, Tensors]:
        """Return the run of the first cell and the attention, and the second cell's first state."""
        state = cast(Sequence[Tensor], self._initialize_state(memory, padding))
        hidden, cell, second_hidden, second_cell, last, total, context, *memory_args = state
        first = {"hidden0": hidden, "cell0": cell, "context": context, "history": torch.stack([last, total], 1)}
        config = DecoderConfig("context", time_axis=0, dropouts=self._get_dropouts(self._names.attention_dropout))
        return self._create_call(config, first, *memory_args), {"hidden0": second_hidden, "cell0": second_cell}

    @fused
    def forward(self, memory: Tensor, decoder_inputs: Tensor, memory_lengths: Tensor) -> tuple[Tensor, ...]:
        names = self._names
        frames = getattr(self, names.parse_inputs)(decoder_inputs)
        require(frames.shape[0] > 0)
        inputs = self.prenet(torch.cat([getattr(self, names.first_training_frame)(memory)[None], frames]))[:-1]
        call, second = self._create_first_call(memory, self._create_padding(memory, memory_lengths))
        attended, weights, first = run_or_fall_back(call, inputs)
        # Cut off before the second run, so that its zero-padded gradient is made after that run's backward pass.
        contexts = attended[..., call.tensors["hidden0"].shape[1] :]
        config = DecoderConfig(
            time_axis=0, backend=call.config.backend, dropouts=self._get_dropouts(names.decoder_dropout)
        )
        tensors = read_parameters((self.decoder_rnn,)) | second
        hiddens, _, second = run_or_fall_back(DecoderInputs(config, tensors, attended), attended)
        self._store_state(first, second)

        def project(name: str) -> Tensor:
            weight, bias = runtime.get_weight_and_bias(self._get_linear(name))
            require(weight.shape[1] == hiddens.shape[2] + contexts.shape[2])
            hidden_weight, context_weight = weight.split([hiddens.shape[2], contexts.shape[2]], 1)
            return linear(hiddens, hidden_weight, bias) + linear(contexts, context_weight)

        assert weights is not None
        gates = project("gate_layer").squeeze(2)
        return self._parse_outputs(project("linear_projection"), gates, weights.transpose(0, 1))

    def _synthesise(
        self, memory: Tensor, padding: Tensor | None, stops_early: bool, is_end: Callable[[Tensor], Tensor]
    ) -> _Synthesis:
        """`is_end` returns which of the gates' probabilities end an utterance."""
        names = self._names
        require(
            not runtime.needs_gradient([memory, *self.parameters()]),
            "it synthesises with gradients, which flow through the frames that are fed back: use torch.no_grad()",
        )
        max_steps = getattr(self, names.max_steps)
        require(isinstance(max_steps, int) and max_steps > 0)
        row = self.prenet(getattr(self, names.first_frame)(memory))
        call, state = self._create_first_call(memory, padding)
        probability, width = self._get_dropouts(names.decoder_dropout).recurrent, call.tensors["hidden0"].shape[1]
        frames, gates, has_ended = [], [], memory.new_zeros(memory.shape[0], dtype=torch.bool)

        def create_next_input(step: int, attended: Tensor) -> Tensor | None:
            hidden, state["cell0"] = self.decoder_rnn(attended, (state["hidden0"], state["cell0"]))
            state["hidden0"] = dropout(hidden, probability) if probability else hidden
            joined = torch.cat([state["hidden0"], attended[:, width:]], 1)
            frames.append(self.linear_projection(joined))
            gates.append(self.gate_layer(joined).squeeze(1))
            if stops_early and has_ended.logical_or_(is_end(gates[-1].sigmoid())).all():
                return None
            if step + 1 < max_steps:
                return self.prenet(frames[-1])
            if any(_LIMIT_MESSAGE in code.co_consts for _, code in self._code_guards):
                print(_LIMIT_MESSAGE)
            return None

        # The limit is one too high, since the callback must get the last step's output too.
        _, weights, first = unroll_or_fall_back(call, row, create_next_input, max_steps + 1, need_outputs=False)
        assert weights is not None
        self._store_state(first, state)
        all_gates = torch.stack(gates)
        steps_before_end = (is_end(all_gates.sigmoid()).cumsum(0) == 0).sum(0, dtype=torch.int32)
        return _Synthesis(torch.stack(frames), all_gates, weights.transpose(0, 1), steps_before_end)

    def _probe_synthesis(self, memory: Tensor, lengths: Tensor, stops_early: bool) -> object:
        setattr(self, self._names.stops_early, stops_early)
        return self.infer(memory, lengths)

    def _run_probe(self, probe: Probe) -> object:
        names, settings = self._names, vars(self)
        memory = probe.create_memory(self._get_linear("gate_layer").in_features - self.decoder_rnn.hidden_size)
        frames = probe.create_normal(probe.step_count * self.n_frames_per_step, settings[names.mels]).mT
        settings |= {names.attention_dropout: 0.3, names.decoder_dropout: 0.2, names.max_steps: probe.step_count}
        results = [self(memory, frames, lengths := probe.create_lengths())]
        with torch.no_grad():
            for stops_early, self.gate_threshold in ((True, 0.0), (True, 0.5), (False, 0.4)):
                results.append(self._probe_synthesis(memory, lengths, stops_early))
        return results


class _Decoder(_Tacotron):
    """torchaudio's decoder."""

    _names = _Names(
        "attention_dropout",
        "decoder_dropout",
        "decoder_max_step",
        "decoder_early_stopping",
        "n_mels",
        "_get_initial_frame",
        "_get_go_frame",
        "_initialize_decoder_states",
        "_parse_decoder_inputs",
        "_parse_decoder_outputs",
    )
    _attributes = " ".join(["gate_threshold training", *_names])
    _operations, _branch_count = "dropout le item all bool byte warnings warn", 7
    _bypassed = {**_CELLS, **_LINEARS}
    decoder_max_step: int
    decoder_early_stopping: bool

    @fused
    def infer(self, memory: Tensor, memory_lengths: Tensor) -> tuple[Tensor, ...]:
        padding = self._create_padding(memory, memory_lengths)
        result = self._synthesise(
            memory, padding, self.decoder_early_stopping, lambda gates: gates > self.gate_threshold
        )
        if len(result.frames) == self.decoder_max_step:
            warnings.warn(
                "Reached max decoder steps. The generated spectrogram might not cover the whole transcript.",
                stacklevel=3,
            )
        frames, gates, weights = self._parse_outputs(result.frames, result.gates, result.weights.flatten(0, 1))
        return frames, (result.steps_before_end + 1).clamp(max=len(result.frames)), gates, weights


class _WrappedTacotron(_Tacotron):
    """NVIDIA's and SpeechBrain's, which wrap each linear layer in a module of its own."""

    _names = _Names(
        "p_attention_dropout",
        "p_decoder_dropout",
        "max_decoder_steps",
        "early_stopping",
        "n_mel_channels",
        "get_go_frame",
        "get_go_frame",
        "initialize_decoder_states",
        "parse_decoder_inputs",
        "parse_decoder_outputs",
    )
    _inner, _query_name = ".linear_layer", "attention_layer.query_layer.linear_layer"
    _attributes = " ".join(["gate_threshold training", *_names])
    _bypassed = {
        **_CELLS,
        **dict.fromkeys(_LINEARS, WRAPPER),
        **{f"{name}.linear_layer": part for name, part in _LINEARS.items()},
    }


class Decoder(_WrappedTacotron):
    """SpeechBrain's."""

    _operations, _branch_count = "dropout le item", 7
    early_stopping: bool

    @fused
    def infer(self, memory: Tensor, memory_lengths: Tensor) -> tuple[Tensor, ...]:
        padding = self._create_padding(memory, memory_lengths)
        frames, gates, weights, lengths = self._synthesise(
            memory, padding, self.early_stopping, lambda gates: ~(gates <= self.gate_threshold)
        )
        return *self._parse_outputs(frames, gates.view(-1, 1), weights.flatten(0, 1)), lengths


class ExamplesDecoder(Decoder):
    """NVIDIA/DeepLearningExamples'."""

    _known_as, _operations, _branch_count = "Decoder", "dropout le item byte", 6


class StatefulDecoder(_WrappedTacotron):
    """NVIDIA/tacotron2's, which keeps its state in attributes and synthesises one utterance."""

    _known_as, _further_entries = "Decoder", ("inference",)
    _attributes = " ".join([_WrappedTacotron._attributes, *_STATE_ATTRIBUTES])
    _operations, _branch_count = "dropout item bool data", 5

    @fused
    def inference(self, memory: Tensor) -> tuple[Tensor, ...]:
        require(memory.dim() == 3 and len(memory) == 1)
        frames, gates, weights, _ = self._synthesise(memory, None, True, lambda gates: gates > self.gate_threshold)
        return self._parse_outputs(frames, gates.unsqueeze(2), weights)

    def _initialize_state(self, memory: Tensor, padding: Tensor | None) -> Sequence[Tensor | None]:
        getattr(self, self._names.first_states)(memory, padding)
        return [getattr(self, name) for name in _STATE_ATTRIBUTES]

    def _store_state(self, first: Tensors, second: Tensors) -> None:
        cells = [state[name] for state in (first, second) for name in ("hidden0", "cell0")]
        weights = first["history"][:, 0], first["history"][:, 1]  # `decode` could not add to a result of `unbind`
        vars(self).update(zip(_STATE_ATTRIBUTES, (*cells, *weights, first["context"]), strict=False))

    def _parse_outputs(self, frames: Tensor, gates: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        return getattr(self, self._names.parse_outputs)(frames.unbind(), gates.unbind(), weights.unbind())

    def _probe_synthesis(self, memory: Tensor, lengths: Tensor, stops_early: bool) -> object:
        state = [getattr(self, name) for name in _STATE_ATTRIBUTES[:-1]]  # of the previous call
        return state, self.inference(memory[:1])
