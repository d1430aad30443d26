"""A converted tokenizer.json gives that file's ids, in qcandle and in llama.cpp."""

import unicodedata
from pathlib import Path

import pytest

from qcandle import QcandleError
from qcandle.text.export import export_tokenizer
from qcandle.text.keys import EMBEDDED
from qcandle.text.pretokenizers import NAMED
from qcandle.text.tokenizer import Tokenizer
from tests.support.oracles import SMOL
from tests.support.vocabularies import (
    TOKENIZERS_1,
    added_token,
    byte_level,
    byte_level_spec,
    exported,
    library_encoder,
    llama_cpp_vocabulary,
    save,
    sentencepiece_spec,
    texts,
    with_added,
)

# As the families' own files spell them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
NFC = {"type": "NFC"}
PREPEND = {"type": "Prepend", "prepend": "▁"}
ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
GEMMA = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}


def regex(pattern, behavior="Isolated", invert=False):
    return [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}, byte_level(False)]


def metaspace(scheme, split=False):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return sentencepiece_spec(pre_tokenizer=step)


def tagged(spec, **options):
    return with_added(spec, "<tag>", "<tag><b>", special=False, **options)


def gemma_with_spaces():
    spec = sentencepiece_spec([ESCAPE], GEMMA)
    spec["added_tokens"].append(added_token(spec["model"]["vocab"]["▁▁"], "▁▁", special=False))
    return spec


# style: (the name it must get, its tokenizer.json)
EXACT_IN_LLAMA_CPP = {
    "gpt2": ("gpt-2", byte_level_spec),
    "smollm2": ("smollm", lambda: byte_level_spec([{"type": "Digits", "individual_digits": True}, byte_level()])),
    "llama3": ("llama-bpe", lambda: byte_level_spec(regex(LLAMA3), ignore_merges=True)),
    "qwen": ("qwen2", lambda: tagged(byte_level_spec(regex(QWEN), NFC))),
    "qwen3.5": ("qwen35", lambda: tagged(byte_level_spec(regex(QWEN35), NFC))),
    "phi4": ("dbrx", lambda: byte_level_spec(regex(LLAMA3, "Removed", invert=True))),
    "lfm2": ("dbrx", lambda: byte_level_spec(regex(LLAMA3))),
    "tekken, nemotron-h": ("tekken", lambda: byte_level_spec(regex(TEKKEN), ignore_merges=True)),
    "gpt-neox": ("gpt-2", lambda: tagged(byte_level_spec(normalizer=NFC), normalized=True)),
    "llama2": ("default", lambda: tagged(sentencepiece_spec([PREPEND, ESCAPE]))),
    "gemma": ("default", lambda: tagged(sentencepiece_spec([ESCAPE], GEMMA))),
}
NAMED_STYLES = EXACT_IN_LLAMA_CPP | {
    "gemma's spaces": ("default", gemma_with_spaces),
    "mistral": ("default", lambda: tagged(metaspace("first"))),
    "metaspace": ("default", lambda: tagged(metaspace("always"))),
    "phi3": ("default", lambda: with_added(sentencepiece_spec([PREPEND, ESCAPE]), "<|end|>", rstrip=True)),
    "qwen, whole words": ("qwen2", lambda: byte_level_spec(regex(QWEN), ignore_merges=True)),
    "deepseek v3": (
        "deepseek-v3",
        lambda: byte_level_spec([*(regex(pattern)[0] for pattern in DEEPSEEK_V3), byte_level(False)]),
    ),
    "gpt-oss": ("gpt-4o", lambda: byte_level_spec(regex(GPT_4O), ignore_merges=True)),
    "stripping": ("gpt-2", lambda: tagged(with_added(byte_level_spec(), "<m>", lstrip=True), rstrip=True)),
}
UNNAMED_STYLES = {
    "own pattern": lambda: tagged(byte_level_spec(regex(r"\p{L}{1,3}|\p{N}{2}"))),
    "lower case": lambda: tagged(byte_level_spec(normalizer={"type": "Lowercase"}), normalized=True),
    "prefix space": lambda: byte_level_spec([byte_level(add_prefix_space=True)]),
    "single word": lambda: with_added(byte_level_spec(), "quick!", special=False, single_word=True),
    "split metaspace": lambda: tagged(metaspace("first", split=True)),
    "normalized token": lambda: tagged(sentencepiece_spec([PREPEND, ESCAPE]), normalized=True),
}


def samples(spec, **options):
    return texts(300, tuple(token["content"] for token in spec["added_tokens"]), **options)


def assert_same_ids(tokenizer, expected, samples):
    for text in samples:
        assert tokenizer.encode(text) == expected(text), repr(text)


@pytest.mark.parametrize("style", NAMED_STYLES)
def test_known_structures_get_a_name_and_the_same_ids(style, tmp_path, caplog):
    name, make = NAMED_STYLES[style]
    tokenizer, metadata = exported(tmp_path, make())
    assert (metadata["tokenizer.ggml.pre"], EMBEDDED in metadata, caplog.text) == (name, False, "")
    assert_same_ids(tokenizer, library_encoder(tmp_path / "tokenizer.json"), samples(make()))


@pytest.mark.parametrize("style", UNNAMED_STYLES)
def test_other_structures_are_embedded_with_a_warning(style, tmp_path, caplog):
    spec = UNNAMED_STYLES[style]()
    tokenizer, metadata = exported(tmp_path, spec)
    assert EMBEDDED in metadata and "other tools may split text differently" in caplog.text
    assert_same_ids(tokenizer, library_encoder(tmp_path / "tokenizer.json"), samples(spec))
    control = spec["added_tokens"][1]
    assert control["id"] not in tokenizer.encode(control["content"], add_special=False, parse_special=False)


@pytest.mark.parametrize("style", NAMED_STYLES)
def test_the_first_text_gets_the_ids_of_later_ones(style, tmp_path):
    """It is encoded by a model cut down to that text."""
    spec = NAMED_STYLES[style][1]()
    _, metadata = exported(tmp_path, spec)
    expected = library_encoder(tmp_path / "tokenizer.json")
    for text in samples(spec)[:40]:
        assert Tokenizer(metadata).encode(text) == expected(text), repr(text)


@pytest.mark.parametrize("style", EXACT_IN_LLAMA_CPP)
def test_llama_cpp_gives_the_same_ids_from_our_file(style, tmp_path):
    spec = EXACT_IN_LLAMA_CPP[style][1]()
    _, metadata = exported(tmp_path, spec)
    expected = library_encoder(tmp_path / "tokenizer.json")
    with llama_cpp_vocabulary(metadata, tmp_path) as (encode, _):
        for text in samples(spec, wild=False):
            assert encode(unicodedata.normalize("NFC", text)) == expected(text), repr(text)


@pytest.mark.parametrize("name", NAMED)
def test_every_name_splits_as_in_llama_cpp(name, tmp_path):
    metadata = export_tokenizer(save(tmp_path, byte_level_spec())) | {"tokenizer.ggml.pre": name}
    with llama_cpp_vocabulary(metadata, tmp_path) as (encode, _):
        # In DeepSeek's range of CJK characters, llama.cpp overlooks the ideographic space.
        plain = [text.replace("\u3000", " ") if "deepseek" in name else text for text in texts(60, wild=False)]
        assert_same_ids(Tokenizer(metadata), encode, plain)


@pytest.mark.parametrize(("name", "unit"), [("deepseek-llm", " "), ("tekken-num3", "1")])
def test_patterns_that_are_rewritten_for_speed_cut_alike(name, unit, tmp_path):
    tokenizer, metadata = exported(tmp_path, byte_level_spec(list(NAMED[name].steps), ignore_merges=True))
    assert metadata["tokenizer.ggml.pre"] == name and EMBEDDED not in metadata
    runs = tuple("34567891234"[:count] + " " * count for count in range(1, 12))
    assert_same_ids(tokenizer, library_encoder(tmp_path / "tokenizer.json"), texts(300, runs))
    text = unit * 300_000 + "1"  # minutes with the original pattern
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_falcon_is_recognized(tmp_path):
    steps = [{"type": "Punctuation", "behavior": "Contiguous"}, byte_level()]
    steps += [{"type": "Digits", "individual_digits": False}, regex("[0-9][0-9][0-9]")[0]]
    tokenizer, metadata = exported(tmp_path, byte_level_spec(steps))
    assert metadata["tokenizer.ggml.pre"] == "falcon" and EMBEDDED not in metadata
    assert [tokenizer.decode([id]) for id in tokenizer.encode("6789")][-1] == "9"


@pytest.mark.parametrize(
    "last",
    [
        [{"type": "Digits", "individual_digits": True}],
        [{"type": "Digits", "individual_digits": False}],
        [{"type": "Digits", "individual_digits": False}, regex("[0-9]{2}")[0]],
    ],
)
def test_digit_rules_after_byte_level_work_on_every_version(last, tmp_path):
    """Falcon 3 has the first. `tokenizers` 1.0 refuses them, so only 0.23 can say what the ids are."""
    tokenizer, _ = exported(tmp_path, byte_level_spec([{"type": "Punctuation"}, byte_level(), *last]))
    pieces = [tokenizer.decode([id]) for id in tokenizer.encode("the 12 345 6789")]
    assert "".join(pieces) == "the 12 345 6789" and all(piece.isdigit() for piece in pieces if piece[-1].isdigit())
    if not TOKENIZERS_1:
        assert_same_ids(tokenizer, library_encoder(tmp_path / "tokenizer.json"), texts(500, ("²", "½ 1²")))


@pytest.mark.parametrize(
    ("style", "switch_off"),
    [("llama3", {"tokenizer.ggml.pre": "dbrx"}), ("qwen", {"tokenizer.ggml.normalizer.nfc": False})],
)
def test_ignore_merges_and_nfc_change_the_ids(style, switch_off, tmp_path):
    tokenizer, metadata = exported(tmp_path, NAMED_STYLES[style][1]())
    text = "".join(texts(50))
    assert tokenizer.encode(text) != Tokenizer(metadata | switch_off).encode(text)


def test_qwen_files_without_the_key_are_normalized(tmp_path):
    _, metadata = exported(tmp_path, NAMED_STYLES["qwen"][1]())
    del metadata["tokenizer.ggml.normalizer.nfc"]
    assert Tokenizer(metadata).encode("cafe\u0301") == Tokenizer(metadata).encode("caf\xe9")


@pytest.mark.parametrize(
    ("repository", "name", "ids"),
    [(SMOL, "smollm", [19556, 216, 33, 34, 35]), ("openai-community/gpt2", "gpt-2", [15496, 17031])],
)
def test_real_tokenizers(repository, name, ids):
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(repository, "tokenizer.json"))
    metadata = export_tokenizer(path)
    tokenizer = Tokenizer(metadata)
    assert (metadata["tokenizer.ggml.pre"], tokenizer.encode("Hello 123")) == (name, ids)
    assert_same_ids(tokenizer, library_encoder(path), texts(1000, ("<|endoftext|>", "<|im_end|>")))


def test_merges_as_strings_and_as_vocab_json_give_the_same_ids(tmp_path):
    spec = byte_level_spec(control=())
    expected = library_encoder(save(tmp_path / "pairs", spec) / "tokenizer.json")
    lines = [" ".join(pair) for pair in spec["model"]["merges"]]
    strings, _ = exported(tmp_path / "strings", spec | {"model": spec["model"] | {"merges": lines}})
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + "\n".join(lines), encoding="utf-8", newline="\r\n")
    parts, _ = exported(tmp_path, vocab=spec["model"]["vocab"])
    for tokenizer in (strings, parts):
        assert_same_ids(tokenizer, expected, texts(50))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "is a Unigram tokenizer"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "BPE tokenizer with the steps .*Whitespace"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["a b"]}}, "not a valid tokenizer file"),
        ({"model": None}, "not a valid tokenizer file"),
        ({"added_tokens": [{"id": "x"}]}, "not a valid tokenizer file"),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": regex("(")}}, "not a valid tokenizer file"),
    ],
)
def test_unsupported_and_damaged_files_are_named(change, message, tmp_path):
    with pytest.raises(QcandleError, match=f"tokenizer.json .*{message}"):
        exported(tmp_path, byte_level_spec() | change)
