"""Look-alikes of the decoder of clovaai/deep-text-recognition-benchmark and of its forks, which no package ships.

They have the originals' names and arguments, by which `fuse` knows them, and likewise keep float32 states.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from .released_models import Released, Sizes
from .workloads import Workload

OCR = Workload("ocr", 192, 26, 26, 256, 256, 256)
TABLE = Workload("table", 1, 501, 256, 256, 960, 256)
CLASSES = 38
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

type State = tuple[Tensor, Tensor]


def _zeros(*shape: int) -> Tensor:
    return torch.FloatTensor(*shape).zero_().to(device)


class AttentionCell(nn.Module):
    def __init__(self, memory_width: int, width: int, n_classes: int) -> None:
        super().__init__()
        self.i2h, self.h2h = nn.Linear(memory_width, width, bias=False), nn.Linear(width, width)
        self.score, self.rnn = nn.Linear(width, 1, bias=False), nn.LSTMCell(memory_width + n_classes, width)

    def forward(self, prev_hidden: State, batch_H: Tensor, char_onehots: Tensor) -> tuple[State, Tensor]:
        weights = self.score((self.i2h(batch_H) + self.h2h(prev_hidden[0])[:, None]).tanh()).softmax(1)
        return self.rnn(torch.cat([(weights.mT @ batch_H).squeeze(1), char_onehots], 1), prev_hidden), weights


class Attention(nn.Module):
    def __init__(self, memory_width: int, width: int, n_classes: int) -> None:
        super().__init__()
        self.attention_cell, self.generator = AttentionCell(memory_width, width, n_classes), nn.Linear(width, n_classes)
        self.hidden_size, self.num_classes = width, n_classes

    def step(self, state: State, memory: Tensor, characters: Tensor) -> State:
        one_hot = _zeros(len(memory), self.num_classes).scatter_(1, characters[:, None], 1)
        return self.attention_cell(state, memory, one_hot)[0]

    def forward(self, batch_H: Tensor, text: Tensor, is_train: bool = True, batch_max_length: int = 25) -> Tensor:
        batch, n_steps = len(batch_H), batch_max_length + 1
        state = _zeros(batch, self.hidden_size), _zeros(batch, self.hidden_size)
        if is_train:
            hiddens = _zeros(batch, n_steps, self.hidden_size)
            for t in range(n_steps):
                state = self.step(state, batch_H, text[:, t])
                hiddens[:, t] = state[0]
            return self.generator(hiddens)
        scores, characters = _zeros(batch, n_steps, self.num_classes), torch.LongTensor(batch).zero_().to(device)
        for t in range(n_steps):
            state = self.step(state, batch_H, characters)
            scores[:, t] = self.generator(state[0])
            characters = scores[:, t].max(1)[1]
        return scores


class EmbeddingAttention(Attention):
    def __init__(self, memory_width: int, width: int, class_count: int) -> None:
        super().__init__(memory_width, width, class_count)
        self.attention_cell, self.num_class = AttentionCell(memory_width, width, width), class_count
        self.char_embeddings = nn.Embedding(class_count, width)

    def decode(self, memory: Tensor, text: Tensor, is_forced: bool, step_count: int) -> Tensor:
        state, steps = (_zeros(len(memory), self.hidden_size),) * 2, []
        if is_forced:
            for step in range(step_count):
                state = self.attention_cell(state, memory, self.char_embeddings(text[:, step]))[0]
                steps.append(state[0])
            return self.generator(torch.stack(steps, 1))
        characters = text[0].expand(len(memory))
        for _ in range(step_count):
            state = self.attention_cell(state, memory, self.char_embeddings(characters))[0]
            steps.append(self.generator(state[0]))
            characters = steps[-1].argmax(1)
        return torch.stack(steps, 1)

    def forward(self, batch_H: Tensor, text: Tensor, is_train: bool = True, batch_max_length: int = 25) -> Tensor:
        return self.decode(batch_H, text, is_train, batch_max_length + 1)


class TrainingModeAttention(EmbeddingAttention):
    def forward(self, batch_H: Tensor, text: Tensor, max_label_length: int = 25) -> Tensor:  # type: ignore[override]
        return self.decode(batch_H, text, self.training, max_label_length + 1)


class AttentionGRUCell(nn.Module):
    def __init__(self, memory_width: int, width: int, class_count: int) -> None:
        super().__init__()
        self.i2h, self.h2h = nn.Linear(memory_width, width, bias=False), nn.Linear(width, width)
        self.score, self.rnn = nn.Linear(width, 1, bias=False), nn.GRUCell(memory_width + class_count, width)

    def forward(self, prev_hidden: Tensor, batch_H: Tensor, char_onehots: Tensor) -> tuple[State, Tensor]:
        weights = self.score((self.i2h(batch_H) + self.h2h(prev_hidden)[:, None]).tanh()).mT.softmax(2)
        hidden = self.rnn(torch.cat([(weights @ batch_H)[:, 0], char_onehots.float()], 1), prev_hidden)
        return (hidden, hidden), weights


class AttentionHead(nn.Module):
    def __init__(self, memory_width: int, width: int, class_count: int) -> None:
        super().__init__()
        self.attention_cell = AttentionGRUCell(memory_width, width, class_count)
        self.generator, self.hidden_size, self.num_classes = nn.Linear(width, class_count), width, class_count

    def run_step(self, hidden: Tensor, memory: Tensor, characters: Tensor) -> Tensor:
        return self.attention_cell(hidden, memory, one_hot(characters.long(), self.num_classes))[0][0]

    def forward(self, inputs: Tensor, targets: Tensor | None = None, batch_max_length: int = 25) -> Tensor:
        hidden, steps = _zeros(len(inputs), self.hidden_size), []
        if targets is not None:
            for step in range(batch_max_length):
                hidden = self.run_step(hidden, inputs, targets[:, step])
                steps.append(hidden)
            return self.generator(torch.stack(steps, 1))
        for _ in range(batch_max_length):
            hidden = self.run_step(hidden, inputs, steps[-1].argmax(1) if steps else _zeros(len(inputs)))
            steps.append(self.generator(hidden))
        return torch.stack(steps, 1)


class TableAttentionHead(nn.Module):
    def __init__(self, workload: Workload, loc_type: int) -> None:
        super().__init__()
        width, memory_width = workload.query_width, workload.memory_width
        self.hidden_size, self.elem_num, self.max_elem_length, self.loc_type = (
            width,
            CLASSES,
            workload.steps - 1,
            loc_type,
        )
        self.structure_attention_cell = AttentionGRUCell(memory_width, width, CLASSES)
        self.structure_generator = nn.Linear(width, CLASSES)
        self.loc_generator = nn.Linear(width if loc_type == 1 else width + memory_width, 4)
        self.loc_fea_trans = nn.Linear(workload.source, workload.steps)

    def forward(self, inputs: Sequence[Tensor], targets: Tensor | None = None) -> dict[str, Tensor]:
        if self.training and targets is not None:
            raise NotImplementedError
        memory = inputs[-1] if inputs[-1].dim() == 3 else inputs[-1].flatten(2).mT
        elements, hiddens = _zeros(len(memory)).long(), [_zeros(len(memory), self.hidden_size)]
        for _ in range(self.max_elem_length + 1):
            hiddens.append(self.structure_attention_cell(hiddens[-1], memory, one_hot(elements, self.elem_num))[0][0])
            elements = self.structure_generator(hiddens[-1]).argmax(1)
        outputs = torch.stack(hiddens[1:], 1)
        features = outputs if self.loc_type == 1 else torch.cat([outputs, self.loc_fea_trans(memory.mT).mT], 2)
        probabilities = self.structure_generator(outputs).softmax(2)
        return {"structure_probs": probabilities, "loc_preds": self.loc_generator(features).sigmoid()}


def ocr(sizes: Sizes, model_class: type[Attention | AttentionHead] = Attention) -> Released:
    workload, memory = sizes.workload, sizes.memory().requires_grad_()  # an encoder is trained with it
    text, last_step = torch.randint(CLASSES, (workload.batch, workload.steps), device=sizes.device), workload.steps - 1

    def run_model(model: nn.Module, is_forced: bool) -> Tensor:
        if model_class is AttentionHead:
            return model(memory, text if is_forced else None, workload.steps)
        if model_class is TrainingModeAttention:
            return model(memory, text if model.training else text[:, 0], last_step)
        return model(memory, text if is_forced else text[:, 0], is_forced, last_step)

    return Released(
        sizes.move_model(model_class(workload.memory_width, workload.query_width, CLASSES)),
        lambda model: run_model(model, True),
        torch.no_grad()(lambda model: run_model(model, False)),
    )


def create_table_head(sizes: Sizes, loc_type: int = 2) -> Released:
    features = [sizes.normal(sizes.workload.memory_width, 2, sizes.workload.source // 2)]
    model = sizes.move_model(TableAttentionHead(sizes.workload, loc_type))
    return Released(model, lambda model: model(features), torch.no_grad()(lambda model: model(features)))
