"""Generated text, small tokenizers trained on it, and the outside tokenizers to compare with.

Nothing here needs a trainer from `tokenizers`, so it works with both 0.23 and 1.0.
"""

import contextlib
import functools
import io
import json
import random
from collections import Counter

import pytest
import tokenizers

from qcandle.converter.writer import write_gguf
from qcandle.text.alphabet import spell
from qcandle.text.export import export_tokenizer
from qcandle.text.tokenizer import Tokenizer
from tests.support.oracles import llama_cpp_module

TOKENIZERS_1 = hasattr(tokenizers.Tokenizer, "compile")
WORDS = (
    *("the", "The", "THE", "quick", "camelCase", "don't", "I'M", "we'll", "x", "a_b", "über", "café", "naïve"),
    *("0", "12", "345", "6789", "3.14", "1,000", "привет", "Ωμέγα", "你好", "世界", "こんにちは", "한국어", "مرحبا"),
    *("हिन्दी", "😀", "👩\u200d💻", ".", ",", "!?", "...", "(", ")", "$", "+=", "/", "`", "<", "|", "。", "—", "'"),
)
GAPS = (" ", " ", " ", " ", "", "", "  ", "   ", " " * 21, "\n", "\n\n", "\r\n", "\t", " \n ", "\xa0", "\u3000")
DECOMPOSED = ("cafe\u0301", "u\u0308ber", "\u1112\u1161\u11ab", "\u212b")
BLOCKS = ((0, 0x80), (0xA0, 0x530), (0x900, 0x980), (0x2000, 0x2200), (0x3000, 0xA000), (0x1F300, 0x1F650))


def texts(count, extra=(), wild=True, seed=0):
    """Words in many scripts, `extra` ones and, if `wild`, decomposed letters and any character of several blocks."""
    rng = random.Random(seed)

    def word():
        if wild and rng.random() < 0.2:
            return rng.choice(DECOMPOSED) if rng.random() < 0.2 else chr(rng.randrange(*rng.choice(BLOCKS)))
        return rng.choice(extra if extra and rng.random() < 0.2 else WORDS)

    def text():
        return "".join(rng.choice(GAPS) + word() for _ in range(rng.randrange(1, 12))) + rng.choice(("", *GAPS[4:]))

    return ["", " ", "  ", "\n", *extra, *(text()[rng.randrange(2) :] for _ in range(count))]


@functools.cache
def _byte_level_model():
    """The most frequent runs of bytes. They cross every boundary, so a wrong split gives other ids."""
    corpus = spell("".join(texts(500, wild=False, seed=1)).encode())
    counts = Counter(corpus[start : start + size] for size in range(2, 6) for start in range(len(corpus) - 5))
    merges = [[token[: len(token) // 2], token[len(token) // 2 :]] for token, _ in counts.most_common(3000)]
    return [*spell(bytes(range(256))), *map("".join, merges)], merges


def added_token(id, content, **options):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": id, "content": content} | plain | options


def with_added(spec, *contents, **options):
    first = max([*spec["model"]["vocab"].values(), *(token["id"] for token in spec["added_tokens"])]) + 1
    added = [added_token(id, content, **options) for id, content in enumerate(contents, first)]
    return spec | {"added_tokens": spec["added_tokens"] + added}


def byte_level(use_regex=True, add_prefix_space=False):
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def byte_level_spec(steps=None, normalizer=None, ignore_merges=False, control=("<|im_start|>", "<|im_end|>")):
    tokens, merges = _byte_level_model()
    vocab = {token: id for id, token in enumerate(tokens)}
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps or [byte_level()]},
        "decoder": byte_level(),
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": ignore_merges},
    }
    return with_added(spec, *control)


@functools.cache
def sentencepiece_model(**options):
    """The bytes of a tokenizer.model, by default with Llama 2's settings."""
    import sentencepiece

    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
    llama |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "vocab_size": 700}
    model = io.BytesIO()
    corpus = iter(texts(500, wild=False, seed=1))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=corpus, model_writer=model, minloglevel=2, num_threads=1, **llama | options
    )
    return model.getvalue()


def sentencepiece_spec(normalizers=(), pre_tokenizer=None):
    """That model as a tokenizer.json which adds BOS."""
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    vocab = {processor.id_to_piece(id): id for id in range(len(processor))}
    cuts = [[token[:cut], token[cut:]] for token in vocab for cut in range(len(token) - 1, 0, -1)]
    merges = [pair for pair in cuts if all(half in vocab for half in pair)]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [added_token(id, token) for id, token in enumerate(("<unk>", "<s>", "</s>"))],
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)} if normalizers else None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": vocab, "merges": merges}
        | {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    }


def save(folder, spec=None, **files):
    """Writes `spec` as tokenizer.json, and each other dict as NAME.json."""
    folder.mkdir(exist_ok=True)
    for name, content in (files | ({"tokenizer": spec} if spec else {})).items():
        (folder / f"{name}.json").write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return folder


def exported(folder, spec=None, **files):
    metadata = export_tokenizer(save(folder, spec, **files))
    return Tokenizer(metadata), metadata


def library_encoder(path):
    built = tokenizers.Tokenizer.from_file(str(path))
    built = built.compile() if hasattr(built, "compile") else built
    return lambda text: built.encode(text).ids


def transformers_tokenizer(folder):
    if TOKENIZERS_1:
        pytest.skip("transformers does not run on tokenizers 1.0")
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)


@contextlib.contextmanager
def llama_cpp_vocabulary(metadata, folder):
    """Yields llama.cpp's `encode(text)` and `is_end(id)` for a file with this tokenizer."""
    llama_cpp = llama_cpp_module()
    write_gguf(folder / "vocab.gguf", {"general.architecture": "llama"} | metadata, {})
    settings = llama_cpp.llama_model_default_params()
    settings.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(folder / "vocab.gguf"), params=settings, verbose=False)

    def encode(text):
        data, ids = text.encode(), (llama_cpp.llama_token * (4 * len(text.encode()) + 8))()
        return ids[: llama_cpp.llama_tokenize(model.vocab, data, len(data), ids, len(ids), True, True)]

    with contextlib.closing(model):
        yield encode, lambda id: llama_cpp.llama_vocab_is_eog(model.vocab, id)
