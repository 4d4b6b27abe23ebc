"""The structure of a decoder, without its tensors. With q a hidden state and c the context, a step is either

    cells([input; feedback]); c = attention(q); output = projection(top hidden state, c)

or, if it attends first,

    c = attention(last q); cells([input; c]); output = projection(top hidden state, c)
"""

from typing import Literal, NamedTuple

from ..core.named_tuples import allow_graph_breaks

type Feedback = Literal["nothing", "output", "context"]


@allow_graph_breaks
class Dropouts(NamedTuple):
    """The dropout probability at each point of a step."""

    cell_input: float = 0.0  # the first cell's whole input, in one draw
    between_cells: float = 0.0
    query: float = 0.0
    recurrent: float = 0.0  # each new hidden state, so that the masked state recurs
    weights: float = 0.0  # the attention weights
    projection_input: float = 0.0  # [top hidden state; c], in one draw
    outputs: float = 0.0  # the masked output is fed back


@allow_graph_breaks
class DecoderConfig(NamedTuple):
    feedback: Feedback = "nothing"  # what the first cell reads beside its input
    attends_first: bool = False
    # The activation of the output projection. With "none" there is no projection: an output is [top hidden state; c].
    activation: Literal["none", "identity", "tanh"] = "none"
    # What "output_weight" multiplies. With "context", the hidden state is added through "output_hidden_weight".
    projection_input: Literal["context, hidden", "hidden, context", "context"] = "context, hidden"
    feedback_first: bool = False  # the first cell reads [feedback; input]
    query_cell: int = -1
    detaches_history: bool = False  # no gradient flows through the history of a location term
    time_axis: int | None = 1  # of the inputs and outputs; None: one step, [B, width] or [B, beam, width]
    need_weights: bool = True
    backend: str = "torch"
    dropouts: Dropouts = Dropouts()


class Style(NamedTuple):
    feedback: Feedback
    attends_first: bool = False


STYLES = {
    "input-feeding": Style("output"),
    "context-feeding": Style("context"),
    "luong": Style("nothing"),
    "bahdanau": Style("context", attends_first=True),
}


def get_style(name: str) -> Style:
    if not isinstance(name, str) or name not in STYLES:
        raise ValueError(f"style must be one of {tuple(STYLES)}, got {name!r}")
    return STYLES[name]


class CellSize(NamedTuple):
    hidden_size: int
    is_lstm: bool


@allow_graph_breaks
class DecoderSizes(NamedTuple):
    """The widths of a decoder's values."""

    input: int
    cells: tuple[CellSize, ...]
    output: int
    context: int = 0
    key: int = 0
    history_channels: int = 0

    def get_feedback_size(self, feedback: Feedback) -> int:
        return {"nothing": 0, "output": self.output, "context": self.context}[feedback]

    def add_input_size(self, cell_input_size: int, feedback: Feedback) -> "DecoderSizes":
        """Return these sizes with the width that the feedback leaves for the inputs in the first cell."""
        if cell_input_size < (size := self.get_feedback_size(feedback)):
            raise ValueError(
                f"cells[0].input_size must be the inputs' width plus the {feedback}'s, {size}, got {cell_input_size}"
            )
        return self._replace(input=cell_input_size - size)
