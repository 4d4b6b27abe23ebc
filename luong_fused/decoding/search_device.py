"""The steps of a search on the device, many to a launch: the embedding and the output layer are part of the loop."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, inf
from torch.nn.functional import embedding, pad

from ..backends.search import SearchOptions
from ..core.options import get_accumulator_dtype
from .inputs import DecoderInputs, Tensors
from .search_batch import ActiveBatch
from .search_beams import BeamHypotheses
from .token_loop import TokenLoop, TokenOptions, read_token_layers

MIN_PATH_CAPACITY = 128  # tokens; it doubles when a hypothesis outgrows it
_STATE_PREFIXES = "hidden", "cell", "context", "history"


class LoopCall(NamedTuple):
    call: DecoderInputs  # of the first step, for B rows and without "inputs"
    compute_centers: Callable[[range], Tensor] | None  # [B, steps], if the windows move


def read_search_layers(call: DecoderInputs, embed: object, project: object, options: SearchOptions) -> Tensors | str:
    """Return the weights of `embed` and `project`, or why the search cannot run on the device."""
    from ..backends.triton.search import get_ranking_fallback_reason

    if isinstance(layers := read_token_layers(call, embed, project, reads_context=True), str):
        return layers
    dtype = get_accumulator_dtype(call.memory.dtype)
    return get_ranking_fallback_reason(len(layers["logit_weight"]), options, dtype) or layers


def _expand_beam(tensor: Tensor, beam: int) -> Tensor:
    """Repeat [B, 1, ...] as [B, beam, ...]."""
    return tensor if beam == 1 else tensor.expand(-1, beam, *tensor.shape[2:]).contiguous()


class DeviceSteps:
    """It has the attributes and methods of `HostSteps`, and gives the same results."""

    def __init__(
        self,
        loop_call: LoopCall,
        layers: Tensors,
        batch: ActiveBatch,
        hypotheses: BeamHypotheses,
        options: SearchOptions,
    ) -> None:
        self.vocabulary, self.weights = len(layers["logit_weight"]), list[Tensor]()
        self._layers, self._batch, self._hypotheses, self._options = layers, batch, hypotheses, options
        (call, self._compute_centers), beam, beams = loop_call, options.beam, hypotheses.beams
        # Every step has `beam` rows. At the first they are equal, and all but one have a sum of -inf.
        tokens = _expand_beam(beams.tokens, beam)
        sums = beams.sums if beam == 1 else pad(beams.sums, (0, beam - 1), value=-inf)
        paths = None if beams.paths is None else tokens.new_zeros(*tokens.shape, MIN_PATH_CAPACITY)
        hypotheses.beams = beams._replace(tokens=tokens, sums=sums, paths=paths, are_all_live=False)
        tensors = {"inputs": embedding(tokens, layers["embedding"])}
        for name, tensor in call.tensors.items():
            if name.startswith(_STATE_PREFIXES) or name == "output":
                tensors[name] = _expand_beam(tensor.unsqueeze(1), beam)
        if "centers" in call.tensors:
            tensors["centers"] = _expand_beam(call.tensors["centers"], beam)
        if call.options.mask is not None:
            call = call._replace(options=call.options._replace(mask=_expand_beam(call.options.mask, beam)))
        self._start_loop(call.add_tensors(tensors))

    def _start_loop(self, call: DecoderInputs) -> None:
        from ..kernels.search_config import STEPS_PER_LAUNCH

        # The other two options are part of "length_constants" and "max_lengths", so they select no program.
        options = TokenOptions(self.vocabulary, self._options._replace(length_penalty=0.0, first_cutoff=1))
        self._call, self._loop, self._capacity = call, TokenLoop(call, options, STEPS_PER_LAUNCH), STEPS_PER_LAUNCH
        tensors = self._loop.tensors
        tensors |= self._layers
        if "centers" in tensors:
            tensors["centers"] = tensors["centers"].expand(STEPS_PER_LAUNCH, -1, -1).contiguous()

    def advance(self, length: int, max_length: int) -> int:
        """Extend the hypotheses of `length` tokens, and return their new length."""
        from ..backends.triton.search import create_length_constants

        loop, hypotheses, beams = self._loop, self._hypotheses, self._hypotheses.beams
        step_count, tensors = min(self._capacity, max_length - length), self._loop.tensors
        if beams.paths is not None and beams.paths.shape[2] < length + step_count:
            hypotheses.beams = beams = beams._replace(paths=pad(beams.paths, (0, beams.paths.shape[2])))
        if self._compute_centers is not None:
            centers, rows = self._compute_centers(range(length, length + self._capacity)), self._batch.rows
            tensors["centers"].permute(1, 0, 2).copy_((centers if rows is None else centers[rows]).unsqueeze(2))
        tensors |= {name: part for name, part in beams._asdict().items() if isinstance(part, Tensor)}
        tensors["choices"] = choices = beams.tokens.new_empty(self._capacity, *beams.tokens.shape)
        lengths = range(length + 1, length + 1 + self._capacity)
        tensors["length_constants"] = create_length_constants(
            lengths, self._options.length_penalty, choices.device
        ).table
        loop.run_steps(step_count)
        hypotheses.choices += choices.unbind()[:step_count]
        if self._call.config.need_weights:
            self.weights += loop.get_entries("weights_steps", 1, step_count).clone().unbind()
        return length + step_count

    def can_select(self) -> bool:
        return True

    def select(self, indices: Tensor) -> None:
        """Keep the batch elements at `indices`."""
        call, options = self._call, self._call.options
        rows: Tensors = {name: call.tensors[name] for name in ("keys", "values", "centers") if name in call.tensors}
        rows |= self._loop.get_state() | {"inputs": self._loop.tensors["input"]}
        lengths, present, mask = (
            None if tensor is None else tensor.index_select(0, indices)
            for tensor in (options.lengths, options.present, options.mask)
        )
        call = call.add_tensors({name: tensor.index_select(0, indices) for name, tensor in rows.items()})
        options = options._replace(lengths=lengths, present=present, mask=mask)
        self._start_loop(call._replace(memory=call.memory[: len(indices)], options=options))
