"""Whole models of the released packages, with random weights and one batch, for the tests and benchmarks of `fuse`."""

import logging
import operator
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .released import released
from .workloads import Workload

UNKNOWN, PAD, START, END = range(4)
BEAM, MEL_COUNT = 5, 80


class Released(NamedTuple):
    """Each function takes the model, or a copy of it."""

    model: nn.Module
    train: Callable[[nn.Module], object]  # the differentiable results of a forward pass
    infer: Callable[[nn.Module], object] | None = None  # the package's own search or synthesis


def get_method(model: nn.Module, path: str) -> Callable[..., Sequence[object]]:
    """Return a method of a released package's model, which has no type information."""
    return operator.attrgetter(path)(model)


def backward(results: object) -> None:
    """From what `train` returned."""
    tree_leaves(results)[0].square().mean().backward()


class Sizes(NamedTuple):
    workload: Workload
    device: str
    dtype: torch.dtype
    vocabulary: int = 1000

    def lengths(self) -> Tensor:
        """From the whole source down to half of it, as packed sequences want them."""
        return (
            torch.linspace(self.workload.source, (self.workload.source + 1) // 2, self.workload.batch)
            .long()
            .to(self.device)
        )

    def padding(self) -> Tensor:
        return torch.arange(self.workload.source, device=self.device) >= self.lengths()[:, None]

    def tokens(self) -> tuple[Tensor, Tensor]:
        source, target = (
            torch.randint(END + 1, self.vocabulary, (self.workload.batch, size), device=self.device)
            for size in (self.workload.source, self.workload.steps + 1)
        )
        return source.masked_fill(self.padding(), PAD), target

    def normal(self, *shape: int) -> Tensor:
        return 0.3 * torch.randn(self.workload.batch, *shape, device=self.device, dtype=self.dtype)

    def memory(self) -> Tensor:
        return self.normal(self.workload.source, self.workload.memory_width)

    def move_model(self, model: nn.Module) -> nn.Module:
        return model.to(self.device, self.dtype)


class _Vocabulary(list):
    def __init__(self, size: int) -> None:
        super().__init__(["<unk>", "<blank>", "<s>", "</s>", *map(str, range(size - 4))])

    def lookup_token(self, token: str) -> int:
        return self.index(token) if token in self else UNKNOWN

    def __getitem__(self, token: str) -> int:  # type: ignore[override]
        return self.lookup_token(token)


def _vocabularies(size: int) -> dict[str, object]:
    specials = {"unk_token": "<unk>", "pad_token": "<blank>", "bos_token": "<s>", "eos_token": "</s>"}
    return {"src": _Vocabulary(size), "tgt": _Vocabulary(size), "decoder_start_token": "<s>", "specials": specials}


def _finish(model: nn.Module, width: int, vocabulary: int) -> None:
    """Add the output layer, and initialise: OpenNMT-py and eole leave both to their model builders."""
    model.generator = nn.Linear(width, vocabulary)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, -(width**-0.5), width**-0.5)


def opennmt(
    sizes: Sizes, score: str = "general", rnn_type: str = "LSTM", dropout: float = 0.3, **options: object
) -> Released:
    onmt, translation = released("onmt"), released("onmt.translate.translator")
    width, (source, target), lengths = sizes.workload.query_width, sizes.tokens(), sizes.lengths()
    embeddings = [onmt.modules.Embeddings(width, sizes.vocabulary, PAD) for _ in range(2)]
    encoder = onmt.encoders.RNNEncoder(rnn_type, False, 2, width, 0.0, embeddings[0])
    decoder = onmt.decoders.InputFeedRNNDecoder(
        rnn_type, False, 2, width, score, dropout=dropout, embeddings=embeddings[1], **options
    )
    model = onmt.models.NMTModel(encoder, decoder)
    _finish(model, width, sizes.vocabulary)

    def train(model: nn.Module) -> object:
        outputs, alignments = model(source[..., None], target[..., None], lengths)
        return model.get_submodule("generator")(outputs), alignments

    def infer(model: nn.Module) -> object:
        scorer = released("onmt.translate").GNMTGlobalScorer(1.0, 0.0, "avg", "none")
        limits = {"max_length": sizes.workload.steps, "max_length_ratio": 0, "beam_size": BEAM, "global_scorer": scorer}
        translator = translation.Translator(
            model, _vocabularies(sizes.vocabulary), gpu=0 if sizes.device == "cuda" else -1, **limits
        )
        found = translator.translate_batch({"src": source[..., None], "srclen": lengths}, False)
        return found["predictions"], found["scores"]

    return Released(sizes.move_model(model), train, infer)


def eole(
    sizes: Sizes, score: str = "general", rnn_type: str = "LSTM", dropout: float = 0.3, **options: object
) -> Released:
    models, configs = released("eole.models.model"), released("eole.config.models")
    width, (source, target), lengths = sizes.workload.query_width, sizes.tokens(), sizes.lengths()
    config = configs.RnnModelConfig(
        hidden_size=width,
        layers=2,
        embeddings={"word_vec_size": width, "position_encoding_type": None},
        encoder={"encoder_type": "rnn", "rnn_type": rnn_type},
        decoder={"decoder_type": "rnn", "rnn_type": rnn_type, "global_attention": score, **options},
    )
    vocabularies = _vocabularies(sizes.vocabulary)
    model = models.EncoderDecoderModel.build_blocks(config, vocabularies, types.SimpleNamespace(dropout=[dropout]))
    _finish(model, width, sizes.vocabulary)

    def train(model: nn.Module) -> object:
        outputs, alignments, _ = model(source, target, lengths)
        return model.get_submodule("generator")(outputs), alignments

    def infer(model: nn.Module) -> object:
        settings = released("eole.config.run").PredictConfig.model_construct(
            beam_size=BEAM, max_length=sizes.workload.steps, max_length_ratio=0, self_attn_backend="pytorch"
        )
        scorer = released("eole.predict.beam_search").GNMTGlobalScorer(1.0, 0.0, "avg", "none")
        translator = released("eole.predict.translator").Translator(
            model, vocabularies, settings, config, 0 if sizes.device == "cuda" else -1, scorer
        )
        translator.logger = logging.getLogger(__name__)  # without one, it prints its set-up at every search
        found = translator.predict_batch({"src": source, "srclen": lengths}, False)
        return found["predictions"], found["scores"]

    return Released(sizes.move_model(model), train, infer)


def joeynmt(
    sizes: Sizes, score: str = "bahdanau", rnn_type: str = "lstm", dropout: float = 0.3, **options: object
) -> Released:
    package, search = released("joeynmt.model"), released("joeynmt.search")
    width, (source, target), lengths = sizes.workload.query_width, sizes.tokens(), sizes.lengths()
    vocabulary = types.SimpleNamespace(
        unk_index=UNKNOWN, pad_index=PAD, bos_index=START, eos_index=END, sep_index=None, specials=[], lang_tags=[]
    )
    encoder = package.RecurrentEncoder(rnn_type, width // 2, width)
    decoder = package.RecurrentDecoder(
        rnn_type,
        width,
        width,
        encoder,
        score,
        2,
        sizes.vocabulary,
        emb_dropout=dropout,
        hidden_dropout=dropout / 2,
        **options,
    )
    embeddings = [package.Embeddings(width, vocab_size=sizes.vocabulary) for _ in range(2)]
    given = {"src": source, "src_mask": (source != PAD)[:, None], "src_length": lengths}

    def infer(model: nn.Module) -> object:
        with torch.no_grad():
            memory, last, _, _ = model("encode", **given)
        found = search.beam_search(
            model, BEAM, memory, last, given["src_mask"], sizes.workload.steps, 1.0, return_prob="hyp"
        )
        return torch.as_tensor(found[0]), torch.as_tensor(found[1])

    model = package.Model(encoder, decoder, *embeddings, vocabulary, vocabulary)
    return Released(
        sizes.move_model(model),
        lambda model: get_method(model, "_encode_decode")(trg_input=target[:, :-1], **given),
        infer,
    )


def speechbrain(
    sizes: Sizes, attn_type: str = "location", rnn_type: str = "gru", layers: int = 1, dropout: float = 0.15
) -> Released:
    recurrent, searches = released("speechbrain.nnet.RNN"), released("speechbrain.decoders.seq2seq")
    workload, memory, shares = sizes.workload, sizes.memory(), sizes.lengths() / sizes.workload.source
    channels, _, size = workload.filters
    inputs = sizes.normal(workload.steps, 128)
    widths = workload.query_width, workload.attention_width, layers, workload.memory_width, 128
    decoder = recurrent.AttentionalRNNDecoder(
        rnn_type, attn_type, *widths, scaling=0.7, channels=channels, kernel_size=size // 2, dropout=dropout
    )
    searcher = searches.S2SRNNBeamSearcher(
        nn.Embedding(sizes.vocabulary, 128),
        decoder,
        released("speechbrain.nnet.linear").Linear(sizes.vocabulary, input_size=workload.query_width),
        bos_index=START,
        eos_index=END,
        min_decode_ratio=0,
        max_decode_ratio=workload.steps / workload.source,
        beam_size=BEAM,
    )
    return Released(
        sizes.move_model(searcher),
        lambda model: model.get_submodule("dec")(inputs, memory, shares),
        lambda model: model(memory, shares),
    )


def _tacotron(sizes: Sizes, decoder: nn.Module) -> Released:
    memory, frames, lengths = sizes.memory(), sizes.normal(MEL_COUNT, sizes.workload.steps), sizes.lengths()
    return Released(
        sizes.move_model(decoder),
        lambda model: model(memory, frames, lengths),
        torch.no_grad()(lambda model: get_method(model, "infer")(memory, lengths)),
    )


def torchaudio_tacotron(sizes: Sizes) -> Released:
    _, _, steps, _, query, memory, attention, _, (channels, _, size) = sizes.workload
    make = released("torchaudio.models.tacotron2", bare=2)._Decoder
    return _tacotron(
        sizes, make(MEL_COUNT, 1, memory, query, steps, 0.1, False, query, attention, channels, size, 0.1, 256, 0.5)
    )


def speechbrain_tacotron(sizes: Sizes) -> Released:
    _, _, steps, _, query, memory, attention, _, (channels, _, size) = sizes.workload
    make = released("speechbrain.lobes.models.Tacotron2").Decoder
    return _tacotron(
        sizes, make(MEL_COUNT, 1, memory, attention, channels, size, query, query, 256, steps, early_stopping=False)
    )


def espnet(sizes: Sizes, atype: str = "location", dropout: float = 0.1, **options: object) -> Released:
    workload, memory, (_, target), lengths = sizes.workload, sizes.memory(), sizes.tokens(), sizes.lengths()
    channels, _, size = workload.filters
    attention = {"atype": atype, "adim": workload.attention_width, "aconv_chans": channels, "aconv_filts": size // 2}
    model = released("espnet2.asr.decoder.rnn_decoder").RNNDecoder(
        sizes.vocabulary,
        workload.memory_width,
        hidden_size=workload.query_width,
        dropout=dropout,
        att_conf=attention,
        **options,
    )
    target_lengths = (lengths * target.shape[1] / workload.source).ceil().long()

    @torch.no_grad()
    def infer(model: nn.Module) -> object:
        search = released("espnet2.legacy.nets.beam_search").BeamSearch(
            {"decoder": model}, {"decoder": 1.0}, BEAM, sizes.vocabulary, START, END
        )
        found = search(memory[0], maxlenratio=-workload.steps)  # a negative ratio is a number of steps
        return [(hypothesis.yseq, hypothesis.score) for hypothesis in found]

    return Released(sizes.move_model(model), lambda model: model(memory, lengths, target, target_lengths)[0], infer)


def doctr(sizes: Sizes) -> Released:
    width, steps = sizes.workload.query_width, sizes.workload.steps
    features, summary = sizes.normal(width, 2, sizes.workload.source // 2), sizes.normal(width)
    target = torch.randint(width, (len(features), steps), device=sizes.device)
    model = released("doctr.models.recognition.sar.pytorch").SARDecoder(
        width, steps, width - 1, width, sizes.workload.attention_width, width
    )
    return Released(
        sizes.move_model(model), lambda model: model(features, summary, target), lambda model: model(features, summary)
    )


class _Stepped(nn.Module):
    """yoyodyne's decoder module takes one step, and its model runs the loop."""

    def __init__(self, decoder: nn.Module, embeddings: nn.Module) -> None:
        super().__init__()
        self.decoder, self.embeddings = decoder, embeddings

    def forward(self, target: Tensor, memory: Tensor, padding: Tensor) -> list[Tensor]:
        state, outputs = get_method(self.decoder, "initial_state")(len(target)), []
        for symbol in target.split(1, 1):
            output, state = self.decoder(symbol, self.embeddings, memory, padding, state)
            outputs.append(output)
        return outputs


def yoyodyne(sizes: Sizes) -> Released:
    width, given = sizes.workload.memory_width, (sizes.tokens()[1], sizes.memory(), sizes.padding())
    make = released("yoyodyne.models.modules.rnn", bare=2).SoftAttentionGRUDecoder
    decoder = make(width, width, hidden_size=sizes.workload.query_width, embedding_size=32, dropout=0.0)
    return Released(
        sizes.move_model(_Stepped(decoder, nn.Embedding(sizes.vocabulary, 32))), lambda model: model(*given)
    )
