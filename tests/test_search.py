"""Beam search, against brute force and against the same search written with lists."""

import functools
import itertools
import math

import pytest
import torch
from torch import inf, nn

import luong_fused
from benchmarks.decoder_accuracy import literal_decoder, random_state
from luong_fused import DecoderState, beam_search
from luong_fused.backends.torch import search as operations
from luong_fused.decoding import search, search_beams

from .cases import DEVICE, Allocations, assert_same, make_decoder, normal, tensor
from .compiler_process import compiling

START, END = 0, 2
IS_INTERPRETED = DEVICE == "cpu"


@pytest.fixture(params=["torch", "torch without reading", "triton"])
def dispatch_path(request, monkeypatch):
    """The second is how the `torch` backend runs on a GPU. Every path drops a sentence as soon as it can."""
    for name in ("MIN_DROPPED_FRACTION", "MIN_DROPPED_ON_CPU", "MIN_DROPPED_ON_GPU"):
        monkeypatch.setattr(search, name, 1e-9)
    monkeypatch.setattr(search_beams, "STEPS_BETWEEN_CHECKS", 2)
    if request.param == "torch without reading":
        monkeypatch.setattr(operations, "is_free_to_read", lambda tensor: False)
    with luong_fused.use_backend(request.param.split()[0]):
        yield request.param


class Model:
    """A real decoder. Only the tests that say so run its step on the kernels, which the interpreter makes slow."""

    def __init__(self, score="general", style="input-feeding", vocabulary=3, lengths=(5, 3), cells="L"):
        self.decoder, self.lengths = make_decoder(score, cells, style), list(lengths)
        self.embed = nn.Embedding(vocabulary, 3, device=DEVICE, dtype=torch.float64)
        self.project = nn.Linear(5, vocabulary, device=DEVICE, dtype=torch.float64).requires_grad_(False)
        self.project.weight.mul_(6)
        self.memory = normal(len(lengths), 5, 6, dtype=torch.float64)
        self.state = random_state(self.decoder, self.memory)
        self.batch_first, self.row_counts = True, []

    def bind(self, *arguments, **keywords):
        with luong_fused.use_backend("torch"):
            return CountedStep(self.decoder.bind(*arguments, **keywords), self.row_counts)

    def search(self, **keywords):
        arguments = {"decoder": self, "memory": self.memory, "embed": self.embed, "project": self.project}
        arguments |= {"start": START, "end": END, "state": self.state, "lengths": self.lengths}
        return beam_search(**arguments | keywords)

    @torch.no_grad()
    def force_path(self, path):
        """The log-probabilities, [B, len(path), vocabulary], and the weights along `path`."""
        inputs = self.embed(tensor([[START, *path[:-1]]] * len(self.memory)))
        outputs, weights, _ = literal_decoder(self.decoder, inputs, self.memory, self.state, lengths=self.lengths)
        return self.project(outputs).log_softmax(2), weights


class CountedStep:
    def __init__(self, step, row_counts):
        self.step, self.row_counts = step, row_counts

    def __call__(self, input, state):
        self.row_counts.append(len(input))
        return self.step(input, state)

    def select(self, indices):
        return CountedStep(self.step.select(indices), self.row_counts)


class Table:
    """A decoder whose logits are `table[sentence, hash of the earlier tokens, last token]`, which a test chooses.

    Its state is that hash. `project` finds its sentence by the row, as a function with data for each sentence does.
    """

    batch_first = True

    def __init__(self, table):
        self.table, self.n_steps = table.to(DEVICE), 0

    def bind(self, memory, **_):
        return self

    def select(self, indices):
        return self

    def __call__(self, input, state):
        self.n_steps += 1
        earlier = torch.zeros_like(input) if state is None else state.output
        return torch.cat([earlier, input], 2), None, DecoderState(output=self.compute_hash(earlier, input))

    def compute_hash(self, earlier, token):
        return (5 * earlier + token + 1) % self.table.shape[1]

    def project(self, outputs):
        earlier, last = outputs.long().unbind(2)
        return self.table[torch.arange(len(self.table), device=DEVICE)[:, None], earlier, last % self.table.shape[2]]

    def search(self, **keywords):
        memory = self.table.new_zeros(len(self.table), 1, 1)
        arguments = {"start": START, "end": END} | keywords
        return beam_search(self, memory, lambda tokens: tokens.unsqueeze(2).double(), self.project, **arguments)

    def create_scorer(self, sentence, start, rescore=None):
        """From a path to the scores of its next tokens."""
        table = self.table[sentence].double().cpu()

        @functools.cache
        def compute_scores(path):
            *earlier, last = start, *path
            logits = table[functools.reduce(self.compute_hash, earlier, 0), last % table.shape[1]]
            results = logits.log_softmax(0).nan_to_num(-inf, neginf=-inf)
            return (results if rescore is None else rescore(results, torch.tensor(path, dtype=torch.int64))).tolist()

        return compute_scores


def create_random_table(batch, vocabulary, hashes=997, forbidden=0.15):
    table = 2 * torch.randn(batch, hashes, min(vocabulary, 4), vocabulary, dtype=torch.float64)
    return table.masked_fill(torch.rand(table.shape) < forbidden, -inf)


def create_bigram_table(probabilities):
    return Table(torch.tensor(probabilities, dtype=torch.float64).log().expand(1, 1, -1, -1))


def is_allowed(path, min_length=0, no_repeat_ngram_size=0):
    size = no_repeat_ngram_size
    ngrams = [path[start : start + size] for start in range(len(path) - size + 1)] if size else []
    return len(set(ngrams)) == len(ngrams) and (path[-1] != END or len(path) > min_length)


def list_paths(vocabulary, max_length):
    words = [token for token in range(vocabulary) if token != END]
    ended = [(*path, END) for size in range(max_length) for path in itertools.product(words, repeat=size)]
    return ended + list(itertools.product(words, repeat=max_length))


def search_exhaustively(scorer, max_length, beam, length_penalty=0, **rules):
    results = [
        (sum(scorer(path[:index])[token] for index, token in enumerate(path)) / len(path) ** length_penalty, path)
        for path in list_paths(len(scorer(())), max_length)
        if is_allowed(path, **rules)
    ]
    return sorted((entry for entry in results if entry[0] > -inf), key=lambda entry: -entry[0])[:beam]


def search_with_lists(scorer, max_length, beam, length_penalty=0, **rules):
    """The search as docs/search.md defines it. Python's sorts are stable, which settles the ties."""
    live, pool = [(0.0, ())], []
    for length in range(1, max_length + 1):
        ranked = [(total + score, (*path, token)) for total, path in live for token, score in enumerate(scorer(path))]
        ranked = sorted((entry for entry in ranked if entry[0] > -inf), key=lambda entry: -entry[0])
        ranked = list(itertools.islice((entry for entry in ranked if is_allowed(entry[1], **rules)), 2 * beam))
        ended = [entry for entry in ranked[:beam] if entry[1][-1] == END or length == max_length]
        pool += [(total / length**length_penalty, path) for total, path in ended]
        pool = sorted(pool, key=lambda entry: -entry[0])[:beam]
        live = [entry for entry in ranked if entry[1][-1] != END][:beam]
        bounds = [total / last**length_penalty for total, _ in live for last in (length + 1, max_length)]
        if not live or (len(pool) == beam and (beam == 1 or max(bounds) <= pool[-1][0])):
            break
    return pool


def assert_hypotheses(results, expected, beam, tolerance=1e-9):
    """`expected` has a list of (score, path) for each sentence."""
    max_length = max([1, *(len(path) for pool in expected for _, path in pool)])
    expected = [pool + [(-inf, ())] * (beam - len(pool)) for pool in expected]
    assert results[0].tolist() == [
        [[*path, *[END] * (max_length - len(path))] for _, path in pool] for pool in expected
    ]
    scores = tensor([[score for score, _ in pool] for pool in expected], results[1].dtype)
    torch.testing.assert_close(results[1], scores, rtol=tolerance, atol=tolerance)


def add_language_model(log_probabilities, paths):
    """It reads the whole path, and its scores can be positive."""
    tokens = torch.arange(log_probabilities.shape[-1], device=paths.device)
    weighted = (paths * torch.arange(1, paths.shape[-1] + 1, device=paths.device)).sum(-1, keepdim=True)
    return log_probabilities + (1.7 * weighted.double() + tokens).sin()


def compare_with_oracle(table, oracle, beam, max_length, start=START, rescore=None, tolerance=1e-9, **options):
    results = table.search(beam=beam, max_length=max_length, start=start, rescore=rescore, **options)
    starts, max_lengths = (
        torch.as_tensor(arguments).expand(len(table.table)).tolist() for arguments in (start, max_length)
    )
    expected = [
        oracle(table.create_scorer(sentence, starts[sentence], rescore), max_lengths[sentence], beam, **options)
        for sentence in range(len(starts))
    ]
    assert_hypotheses(results, expected, beam, tolerance)


OPTIONS = {
    "plain": {},
    "length_penalty": {"length_penalty": 0.8},
    "negative length_penalty": {"length_penalty": -0.5},
    "min_length": {"min_length": 2},
    "no token twice": {"no_repeat_ngram_size": 1},
    "no pair twice": {"no_repeat_ngram_size": 2},
    "rescore": {"rescore": add_language_model},
    "each sentence's own": {"start": torch.tensor([1, 0]), "max_length": torch.tensor([1, 3])},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_wide_beam_is_exhaustive(dispatch_path, options):
    max_length = 3 if dispatch_path == "triton" and IS_INTERPRETED else 5
    table = Table(create_random_table(2, 3, forbidden=0.05))
    compare_with_oracle(
        table, search_exhaustively, **{"beam": 2 ** (max_length + 1), "max_length": max_length} | options
    )


@pytest.mark.parametrize("beam", [1, 3])
def test_a_narrow_beam_with_every_combination_of_options(dispatch_path, beam):
    combinations = list(itertools.product([0, 1.0], [0, 3], [0, 2, 3], [None, add_language_model]))
    for length_penalty, min_length, size, rescore in combinations[
        :: 7 if dispatch_path == "triton" and IS_INTERPRETED else 1
    ]:
        options = {"length_penalty": length_penalty, "min_length": min_length, "no_repeat_ngram_size": size}
        compare_with_oracle(
            Table(create_random_table(3, 4)), search_with_lists, beam, [7, 2, 5], [0, 3, 1], rescore, **options
        )


@pytest.mark.accuracy
@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("dtype", "vocabulary", "beam"),
    [(torch.float32, 70, 5), (torch.bfloat16, 1100, 3), (torch.float16, 1100, 1), (torch.float64, 33001, 2)],
    ids=str,
)
def test_large_vocabularies_in_every_dtype(backend, dtype, vocabulary, beam):
    table = create_random_table(1 if vocabulary > 2000 else 2, vocabulary, hashes=7)
    table[..., END] += 5
    table[:, :, 1, -1], table[:, :, 0, 512:1024] = 8, -inf  # the last token, and a whole slice of the kernel's
    tolerance = 1e-9 if dtype is torch.float64 else 1e-5
    compare_with_oracle(
        Table(table.to(dtype)), search_with_lists, beam, 3, tolerance=tolerance, no_repeat_ngram_size=1, min_length=1
    )


@pytest.mark.parametrize(("vocabulary", "beam"), [(5, 1), (5, 4), (600, 3), (9000, 2)])
def test_ties_go_to_the_better_parent_and_then_the_lower_token(dispatch_path, vocabulary, beam):
    """The scores are small integers, so their sums are exact."""

    def compute_integer_scores(log_probabilities, paths):
        tokens = torch.arange(vocabulary, device=paths.device)
        return -((tokens // 2 + paths.sum(-1, keepdim=True)) % (vocabulary // 2)).double()

    table = Table(torch.zeros(1, 1, 1, vocabulary, dtype=torch.float64))
    compare_with_oracle(table, search_with_lists, beam, 3, rescore=compute_integer_scores)
    compare_with_oracle(table, search_with_lists, beam, 2)


def test_an_ngram_far_back_in_a_long_hypothesis_is_not_repeated(dispatch_path):
    """The likeliest path counts from 3 to 39, and goes back to 36."""
    table = torch.randn(40, 40, dtype=torch.float64)
    table[:, END], table[[START, *range(3, 40)], [*range(3, 40), 36]] = -inf, 9
    tokens = Table(table.expand(1, 1, -1, -1)).search(beam=1, max_length=40, no_repeat_ngram_size=3)[0].flatten()
    assert tokens[:-1].tolist() == [*range(3, 40), 36, 37] and tokens[-1] != 38


@pytest.mark.parametrize(
    ("score", "style", "cells"),
    [("general", "input-feeding", "LLL"), ("concat", "luong", "G"), ("both", "bahdanau", "L")],
)
def test_each_hypothesis_has_its_own_score_and_weights(dispatch_path, score, style, cells):
    model, paths = Model(score, style, cells=cells), list_paths(3, 3)
    tokens, scores, weights = model.search(beam=16, max_length=3, length_penalty=0.7, need_weights=True)
    assert weights.shape == (2, 16, 3, 5) and scores[:, -1].isneginf().all() and not weights[:, -1].any()
    assert (scores.diff() <= 0).all()
    for path in paths:
        log_probabilities, expected = model.force_path(path)
        is_path = (tokens[:, :-1] == tensor([*path, *[END] * (3 - len(path))])).all(2)
        assert_same(scores[:, :-1][is_path], log_probabilities[:, range(len(path)), path].sum(1) / len(path) ** 0.7)
        assert_same(weights[:, :-1][is_path], nn.functional.pad(expected, (0, 0, 0, 3 - len(path))))


@pytest.mark.decoder
def test_a_beam_of_one_is_greedy(backend):
    """The decoder's step runs on the backend too."""
    model = Model(vocabulary=7)
    tokens, scores = model.search(decoder=model.decoder, beam=1, max_length=4, length_penalty=1)
    for sentence in range(2):
        path, total = [], 0
        while len(path) < 4 and END not in path:
            score, token = model.force_path([*path, END])[0][sentence, -1].max(0)
            path, total = [*path, int(token)], total + score
        assert tokens[sentence, 0].tolist() == path + [END] * (tokens.shape[2] - len(path))
        assert_same(scores[sentence, 0], total / len(path))


@pytest.mark.accuracy
@pytest.mark.sanitized
@pytest.mark.decoder
def test_the_device_loop_finishes_within_its_first_launch(triton_backend):
    """`max_length` is unbounded, so nothing may be allocated for it."""
    model = Model("dot", vocabulary=4, lengths=[5], cells="G")
    model.project.bias[END] += 1

    def compute_scores(path):
        return model.force_path([*path, END])[0][0, -1].tolist()

    expected = search_with_lists(compute_scores, 2**31 - 1, 2, min_length=2)
    assert_hypotheses(model.search(decoder=model.decoder, beam=2, max_length=2**70, min_length=2), [expected], 2)


@pytest.mark.parametrize("beam", [1, 2])
def test_a_result_does_not_depend_on_its_batch(dispatch_path, beam):
    model, max_lengths = Model("both", vocabulary=6, lengths=(5, 3, 4)), [2, 6, 4]
    options = {"beam": beam, "min_length": 4, "rescore": add_language_model, "need_weights": True}
    together = model.search(max_length=max_lengths, **options)
    assert sorted(set(model.row_counts)) == [1, 2, 3], "finished sentences cost no more steps"
    for row, max_length in enumerate(max_lengths):
        own = {"memory": model.memory[[row]], "state": model.state.select([row]), "lengths": [model.lengths[row]]}
        tokens, scores, weights = model.search(max_length=max_length, **own, **options)
        padding = together[0].shape[2] - tokens.shape[2]
        assert together[0][row].equal(nn.functional.pad(tokens[0], (0, padding), value=END))
        assert_same(
            (together[1][row], together[2][row]), (scores[0], nn.functional.pad(weights[0], (0, 0, 0, padding)))
        )


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@pytest.mark.parametrize("beam", [1, 8])
def test_finished_rows_are_dropped_only_for_row_independent_modules(backend, beam, fallback_log, monkeypatch):
    monkeypatch.setattr(search, "MIN_DROPPED_ON_GPU", 8)
    model, seen = Model(vocabulary=20, lengths=[5] * 16), []
    run = functools.partial(model.search, decoder=model.decoder, beam=beam, min_length=9, max_length=[1, 9] * 8)
    with Allocations() as allocations:
        expected = run()
    assert 8 * beam * 20 in allocations.sizes and not [line for line in fallback_log() if "beam_search" in line]

    for module, line in ((model.embed, "gives embed"), (model.project, "gives project"), (model.decoder, "runs")):
        with module.register_forward_pre_hook(lambda _, arguments: seen.append(len(arguments[0]))):
            assert_same(run(), expected)
        assert any(f"beam_search {line} the finished sentences" in logged for logged in fallback_log())
    assert seen == [16] * 27


@pytest.mark.parametrize("beam", [1, 2])
def test_functions_see_end_in_finished_rows_and_may_change_their_arguments(dispatch_path, beam):
    model, seen, start = Model(vocabulary=6), [], tensor([0, 1])
    options = {"beam": beam, "start": start, "max_length": [1, 4], "min_length": 4}

    def embed(tokens):
        seen.append(tokens.clone())
        inputs = model.embed(tokens)
        tokens.fill_(5)
        return inputs

    assert_same(model.search(embed=embed, **options), model.search(**options))
    assert start.tolist() == [0, 1] and len(seen) == 4 and all((tokens[0] == END).all() for tokens in seen[1:])


def test_a_hypothesis_without_an_allowed_token_is_discarded(dispatch_path):
    table = create_bigram_table([[0, 0.6, 0, 0.4], [0, 0, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0]])
    for rescore in (None, lambda scores, _: scores):
        assert_hypotheses(table.search(beam=2, max_length=4, rescore=rescore), [[(math.log(0.4), (3, END))]], 2)
        assert_hypotheses(table.search(beam=1, max_length=4, rescore=rescore), [[]], 1)


def test_an_ended_hypothesis_stays_in_the_pool_despite_higher_live_sums(dispatch_path):
    table = create_bigram_table(
        [[0, 0.4, 0.38, 0.22, 0, 0], [0, 0, 0, 0, 0.5, 0.5], *[[0, 0, 0.25, 0.25, 0.25, 0.25]] * 4]
    )
    tokens, scores = table.search(beam=2, max_length=4, length_penalty=1.0)
    assert tokens[0, 0, 0] == END and scores[0, 0].item() == pytest.approx(math.log(0.38))


def test_it_stops_once_no_hypothesis_can_enter_the_pool(dispatch_path):
    table = create_bigram_table([[0.05, 0.15, 0.8]] * 3)
    assert table.search(beam=2, max_length=2**70)[0].tolist() == [[[END, END], [1, END]]] and table.n_steps == 2


@pytest.mark.parametrize("beam", [1, 2])
@pytest.mark.parametrize("invalid_score", [math.nan, inf])
@pytest.mark.parametrize("source", ["project", "rescore"])
def test_an_invalid_score_makes_its_sentences_scores_nan(dispatch_path, beam, invalid_score, source):
    table, options = create_random_table(2, 4, forbidden=0), {"beam": beam, "max_length": 3, "no_repeat_ngram_size": 3}
    table[:, :, START, 1:3] = torch.tensor([20.0, 19.0])  # with a beam, one has ended by the second step
    table[:, :, END] = math.nan  # which only empty slots reach
    expected = Table(table).search(**options)

    def rescore(scores, paths):
        scores[0, 0, 3] = invalid_score if paths.shape[2] == 1 else scores[0, 0, 3]
        return scores

    if source == "project":
        table[0, :, 1, 3] = invalid_score
    tokens, scores = Table(table).search(**options, rescore=rescore if source == "rescore" else None)
    assert expected[1].isfinite().all() and scores[0].isnan().all() and (tokens[0] == END).all()
    assert_same((tokens[1], scores[1]), (expected[0][1, :, : tokens.shape[2]], expected[1][1]))


@pytest.mark.parametrize("beam", [1, 3])
def test_an_empty_batch(dispatch_path, beam):
    results = Model(lengths=()).search(beam=beam, max_length=4, need_weights=True)
    assert [result.shape for result in results] == [(0, beam, 1), (0, beam), (0, beam, 1, 5)]


def test_a_beam_too_wide_for_the_kernels_is_logged(triton_backend, fallback_log):
    compare_with_oracle(Table(create_random_table(1, 3)), search_exhaustively, 200, 3)
    assert "a beam of 200 on 3 tokens is too wide" in fallback_log()[-1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"beam": 0}, ValueError, "beam must be a positive integer, got 0"),
        ({"end": 3}, ValueError, "end must be one of the 3 tokens .* got 3"),
        ({"end": -1}, ValueError, "end must be an integer, 0 or more, got -1"),
        ({"start": 3}, ValueError, "start must be one of the 3 tokens that embed knows, got 3"),
        ({"start": torch.zeros(2)}, ValueError, r"start\[0\] must be an integer, 0 or more, got 0.0"),
        ({"start": [0]}, ValueError, "start must be one number or have one entry per sentence, 2, got 1"),
        ({"max_length": [3, 0]}, ValueError, r"max_length\[1\] must be a positive integer, got 0"),
        ({"max_length": None}, ValueError, "max_length must be a positive integer, got None"),
        ({"min_length": 1.5}, ValueError, "min_length must be an integer"),
        ({"no_repeat_ngram_size": -1}, ValueError, "no_repeat_ngram_size must be an integer, 0 or more"),
        ({"length_penalty": math.nan}, ValueError, "length_penalty must lie in"),
        ({"length_penalty": "avg"}, TypeError, "length_penalty must be a number, got str"),
        ({"decoder": nn.GRU(1, 1)}, TypeError, "decoder must be an AttentionDecoder, got GRU"),
        ({"memory": [1.0]}, TypeError, "memory must be a tensor, got list"),
        ({"state": "zeros"}, TypeError, "state must be .* got str"),
        ({"rescore": 0.3}, TypeError, "rescore must be a function or a module, got float"),
        ({"rescore": lambda scores, _: None}, TypeError, "rescore must return a tensor, got NoneType"),
        ({"rescore": lambda scores, _: scores[..., :2]}, ValueError, "rescore must score the 3 tokens .* got 2"),
        ({"embed": lambda tokens: tokens}, ValueError, r"embed must return the shape \[2, 1, width\] .* got \[2, 1\]"),
        ({"project": lambda outputs: outputs[:1]}, ValueError, r"project must return the shape \[2, 1, width\]"),
        ({"project": lambda outputs: outputs.to("meta")}, ValueError, "project must return a tensor on the memory's"),
        ({"project": lambda x: x[..., : 2 + x.shape[1]]}, ValueError, "project must score the same .* 3 and then 5"),
    ],
    ids=lambda arguments: arguments.split()[0] if isinstance(arguments, str) else "",
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        Model().search(**{"max_length": 3} | change)


def run_ranking_step(vocabulary, beam, length=2, dtype=torch.float32, batch=1, rescored=False):
    """Call it inside `offline.record_launches`. It returns PyTorch's operations."""
    from luong_fused.backends.search import Beams, SearchOptions
    from luong_fused.backends.triton.search import advance_beams

    sums = torch.empty(batch, beam, device="meta", dtype=torch.promote_types(dtype, torch.float32))
    tokens, hidden = sums.long(), sums.new_empty(batch, beam, 500, dtype=dtype)
    beams = Beams(
        tokens, tokens, sums, tokens.new_empty(batch, beam, length - 1), sums, tokens, tokens, sums, tokens, False
    )
    state, logits = (
        DecoderState((hidden,) * 2, (hidden.to(sums.dtype),) * 2, hidden),
        hidden.new_empty(batch, beam, vocabulary),
    )
    with Allocations() as allocations:
        advance_beams(beams, logits, state, SearchOptions(beam, END, 3, 2, 0.6, 9, not rescored), length)
    return allocations.operations


@compiling
def test_a_step_is_three_launches_in_a_few_variants():
    from tools import offline

    with offline.record_launches("sm_90") as launches:
        run_ranking_step(32000, 5)  # which creates the length constants
        launches.clear()
        names = run_ranking_step(32000, 5) + run_ranking_step(32000, 1)
        assert all("empty" in name for name in names), names
        results = [(launch.name, launch.programs) for launch in launches]
        beam, greedy = (
            [("select_top_tokens", 315), ("advance_beams", 1), ("gather_parent_rows", 25)],
            [("select_top_tokens", 63)],
        )
        assert results == [*beam, *greedy, ("advance_beams", 1)], results
        launches.clear()
        for size in range(1, 41):
            run_ranking_step(3 + size**3 * 4, 5, length=size, batch=size)
    assert len({launch.variant for launch in launches}) <= 9, {launch.variant for launch in launches}


@pytest.mark.parametrize(
    ("architecture", "dtype", "vocabulary", "beam"),
    [
        ("sm_80", "bfloat16", 32000, 5),
        ("sm_86", "float32", 70, 128),
        ("sm_89", "float16", 250000, 1),
        ("sm_90", "float64", 250000, 32),
        ("sm_100", "bfloat16", 8000, 128),
        ("sm_120", "float32", 32000, 12),
        ("gfx942", "float32", 32000, 5),
    ],
)
@compiling
def test_the_kernels_compile_without_spills(architecture, dtype, vocabulary, beam):
    from tools import offline

    with offline.record_launches(architecture) as launches:
        run_ranking_step(vocabulary, beam, dtype=getattr(torch, dtype), rescored=beam == 12)
        assert launches, "nothing was launched"
        for launch in launches:
            compiled = launch.compile()
            assert compiled.metadata.shared <= offline.SHARED_BYTES[architecture], launch.name
            assert architecture == "gfx942" or not offline.MachineCode(compiled).spilled, launch.name
