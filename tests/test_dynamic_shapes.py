"""No argument check specializes a dynamic size of an exported program, or relates two of them."""

import pytest
import torch
from torch.export import Dim

from luong_fused import LocalAttention, LocationAttention, LuongAttention, Window
from luong_fused.core.arguments import get_batch_indices

from .cases import DEVICE, assert_same, normal

FLOAT64 = {"device": DEVICE, "dtype": torch.float64}


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.general = run, LuongAttention("general", 3, **FLOAT64)
        self.monotonic, self.predictive = (
            LocalAttention(self.general, kind, 1) for kind in ("monotonic", "predictive")
        )
        self.location = LocationAttention(3, channels=2, kernel_size=3, **FLOAT64)

    def forward(self, query, memory, mask, positions):
        return self.run(self, query, memory, mask, positions)


def attend_with_every_mask(model, query, memory, mask, positions):
    padding, lengths = mask[:, 0].logical_not(), mask[:, 0].sum(1)
    return model.general(query, memory, mask=mask, key_padding_mask=padding, lengths=lengths)


def attend_in_windows(model, query, memory, mask, positions):
    return [model.general(query, memory, window=Window(center, 1, 0.5)) for center in (positions, positions[:, 0])]


def attend_locally(model, query, memory, mask, positions):
    results = [model.monotonic(query, memory, position) for position in (None, positions, positions[:, 0])]
    return results, model.predictive(query, memory, mask=mask[:, 0])


def step_and_select(model, query, memory, mask, positions):
    step, local_step = model.location.bind(memory, mask=mask[:, :1]), model.monotonic.bind(memory)
    step(query, mask=mask)
    step.reorder(positions * 0)
    indices = positions[:, 0] * 0
    return step.select(indices)(query), step.select(slice(None, None, -1))(query), local_step.select(indices)(query, 1)


def create_inputs(batch_size, query_count, source_length):
    query, memory = (normal(batch_size, size, 3, dtype=torch.float64) for size in (query_count, source_length))
    positions = torch.randint(source_length, (batch_size, query_count), device=DEVICE)
    return query, memory, normal(batch_size, query_count, source_length) > -1, positions


@pytest.mark.parametrize("run", [attend_with_every_mask, attend_in_windows, attend_locally, step_and_select])
def test_an_exported_program_accepts_equal_and_different_sizes(run):
    batch, queries, source = (Dim(name) for name in ("batch", "queries", "source"))  # export fails if it guards on one
    shapes = {0: batch, 1: queries}, {0: batch, 1: source}, {0: batch, 1: queries, 2: source}, {0: batch, 1: queries}
    model = Model(run)
    exported = torch.export.export(model, create_inputs(4, 5, 6), dynamic_shapes=shapes).module()
    for sizes in ((7, 7, 7), (3, 3, 3), (2, 9, 4)):
        inputs = create_inputs(*sizes)
        assert_same(exported(*inputs), model(*inputs))


@pytest.mark.parametrize("step", [None, 2, -1, -2])
def test_a_slice_of_the_batch_selects_what_python_would(step):
    bounds = None, -9, -5, -2, -1, 0, 1, 4, 5, 9
    for indices in (slice(start, stop, step) for start in bounds for stop in bounds):
        assert get_batch_indices(indices, normal(5, 1, 1)).tolist() == list(range(5))[indices], indices
