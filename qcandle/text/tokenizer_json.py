"""Reads a tokenizer.json, and recognizes by its structure which of GGUF's tokenizers it is."""

import base64
import json
import re
from pathlib import Path

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.text import pretokenizers, wordpiece
from qcandle.text.alphabet import SPACE
from qcandle.text.conventions import is_control
from qcandle.text.keys import EMBEDDED, GGML, OURS
from qcandle.text.library import Spec, compile_spec
from qcandle.text.merges import derive_merges
from qcandle.text.pretokenizers import NAMED, Step, flatten
from qcandle.text.source import Source, Token, token_text
from qcandle.text.vocabulary import PREPEND_SCHEMES, SUPPORTED, SpacePrefix, TokenType

_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND = {"type": "Prepend", "prepend": SPACE}


def read_spec(spec: Spec, path: Path) -> Source:
    model = spec["model"]
    model["type"] = _model_type(model)
    normalizers, steps = flatten(spec.get("normalizer")), flatten(spec.get("pre_tokenizer"))
    types = {step["type"] for step in normalizers + steps}
    bpe = model["type"] == "BPE" and not model.get("end_of_word_suffix")
    if model["type"] == "WordPiece":
        describe = _wordpiece
    elif model["type"] == "Unigram" and _is_sentencepiece_unigram(normalizers, steps):
        describe, model = _unigram, model | {"pieces": model["vocab"]}
        model["vocab"] = {text: id for id, (text, _) in enumerate(model["pieces"])}
    elif bpe and "ByteLevel" in types:
        describe = _byte_level
    elif bpe and ("Metaspace" in types or _ESCAPE in normalizers):
        describe = _sentencepiece
    else:
        raise QcandleError(f"{path} is a {model['type']} tokenizer with the steps {sorted(types)}. {SUPPORTED}")

    if not all(type(id) is int for id in model["vocab"].values()):
        raise TypeError("its token ids are not all integers")
    source = Source({id: Token(text) for text, id in model["vocab"].items()}, {})
    if model.get("unk_token") in model["vocab"]:
        source.roles["unknown"] = model["vocab"][model["unk_token"]]
    added = spec.get("added_tokens") or []
    for entry in added:
        source.add(entry["id"], entry)
    _read_post_processor(source, flatten(spec.get("post_processor")))

    all_merges = not bpe or _read_merges(source, model)
    named = describe(source, model, normalizers, steps)
    user_defined = [entry for entry in added if not entry.get("special") and not is_control(entry["content"])]
    options = describe is not _unigram and any(_has_options(entry, normalizers, bpe) for entry in user_defined)
    if not named or not all_merges or options:
        compile_spec(spec)  # a file that the library refuses should fail now, not at the first prompt
        source.metadata[EMBEDDED] = json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
        log.warning(
            "llama.cpp has no name for the pre-tokenizer of %s, so the file embeds that tokenizer.json. "
            "qcandle stays exact, but other tools may split text differently.",
            path,
        )
    return source


def _model_type(model: Spec) -> str:
    """Early files leave it out."""
    if "merges" in model:
        return model.get("type") or "BPE"
    if isinstance(model.get("vocab"), list):
        return "Unigram"
    return model.get("type") or ("WordPiece" if "max_input_chars_per_word" in model else "not BPE")


def _read_merges(source: Source, model: Spec) -> bool:
    """Adds the merges, and says whether GGUF's "left right" can spell them all."""
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    for left, right in pairs:
        if not all(token in model["vocab"] for token in (left, right, left + right)):
            raise ValueError(f"the merge '{left} {right}' needs tokens that it does not have")
    source.metadata[GGML + "merges"] = merges = [f"{left} {right}" for left, right in pairs if " " not in left + right]
    return len(merges) == len(pairs)


def _has_options(entry: Spec, normalizers: list[Step], bpe: bool) -> bool:
    """Whether an added token is matched in a way that GGUF's keys cannot say."""
    if bpe:
        return bool(entry.get("single_word") or (entry.get("normalized") and _changes(normalizers, entry["content"])))
    return bool(entry.get("single_word") or not entry.get("normalized"))


def _changes(normalizers: list[Step], token: str) -> bool:
    """Whether an added token that is matched after normalization is found in other places for that."""
    return _PREPEND in normalizers or (_ESCAPE in normalizers and (SPACE in token or " " in token))


def _byte_level(source: Source, model: Spec, normalizers: list[Step], steps: list[Step]) -> bool:
    """Adds the keys of a byte-level vocabulary, and says whether they describe it exactly."""
    names, ignore_merges = pretokenizers.names_of(steps), bool(model.get("ignore_merges"))
    exact = [name for name in names if NAMED[name].ignore_merges == ignore_merges]
    nfc = {"type": "NFC"} in normalizers
    source.metadata |= {
        GGML + "model": "gpt2",
        GGML + "pre": (exact or names or ["default"])[0],
        GGML + "normalizer.nfc": nfc,
    }
    if names and not exact:  # gpt-oss, for one
        source.metadata[OURS + "ignore_merges"] = ignore_merges
    return bool(names) and len(normalizers) == nfc


def _sentencepiece(source: Source, model: Spec, normalizers: list[Step], steps: list[Step]) -> bool:
    """The same for SentencePiece, whose scores llama.cpp needs: the earlier a token's merge, the higher."""
    merges = source.metadata[GGML + "merges"]
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    for token in source.tokens.values():
        token.score = -float(ranks.get(token.text, len(merges)))
        if token.type == TokenType.NORMAL and re.fullmatch("<0x[0-9A-F]{2}>", token.text):
            token.type = TokenType.BYTE

    prefix = SpacePrefix.ALWAYS if _PREPEND in normalizers else SpacePrefix.NEVER
    # Gemma splits at spaces after it has replaced them all.
    exact = normalizers in ([_PREPEND, _ESCAPE], [_ESCAPE]) and all(s.get("pattern") == {"String": " "} for s in steps)
    for step in steps:
        if step["type"] == "Metaspace":
            scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
            prefix, source.metadata[GGML + "metaspace.prepend_scheme"] = PREPEND_SCHEMES[scheme], scheme
            exact = not normalizers and len(steps) == 1 and step["replacement"] == SPACE and not step.get("split", True)
    source.metadata |= {
        GGML + "model": "llama",
        GGML + "pre": "default",
        GGML + "add_space_prefix": prefix != SpacePrefix.NEVER,
        OURS + "space_prefix": prefix.value,
    }
    # Scores allow every way of making a token, where a list of merges may allow only one.
    scores = {token.text: token.score for token in source.tokens.values() if token.type == TokenType.NORMAL}
    fallback = bool(model.get("byte_fallback")) == ("<0x80>" in model["vocab"])
    unknown = fallback and (model.get("byte_fallback") or model.get("fuse_unk"))
    return exact and bool(unknown) and not model.get("ignore_merges") and set(merges) >= set(derive_merges(scores))


def _is_sentencepiece_unigram(normalizers: list[Step], steps: list[Step]) -> bool:
    """Whether its steps are among those that converters use to imitate SentencePiece's handling of spaces."""
    spaces = [step for step in normalizers if step["type"] != "Precompiled"]
    return (
        [step["type"] for step in steps] in (["Metaspace"], ["WhitespaceSplit", "Metaspace"])
        and steps[-1]["replacement"] == SPACE
        and all(step["type"] == "Strip" or step.get("pattern") == {"Regex": " {2,}"} for step in spaces)
    )


def _unigram(source: Source, model: Spec, normalizers: list[Step], steps: list[Step]) -> bool:
    """The keys of the SentencePiece model that it was made from."""
    for id, token in source.tokens.items():
        token.score = float(model["pieces"][id][1]) if id < len(model["pieces"]) else 0.0
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token.text):
            token.type = TokenType.BYTE
    source.roles["unknown"] = model["unk_id"]
    source.tokens[model["unk_id"]].type = TokenType.UNKNOWN
    rules = [step["precompiled_charsmap"] for step in normalizers if step["type"] == "Precompiled"]
    source.metadata |= {
        GGML + "model": "t5",
        GGML + "pre": "default",
        GGML + "add_space_prefix": steps[-1].get("add_prefix_space", steps[-1].get("prepend_scheme") != "never"),
        GGML + "remove_extra_whitespaces": len(steps) > 1 or len(normalizers) > len(rules),
    }
    if any(rules):
        source.metadata[GGML + "precompiled_charsmap"] = np.frombuffer(base64.b64decode(rules[0]), np.uint8)
    return True


def _wordpiece(source: Source, model: Spec, normalizers: list[Step], steps: list[Step]) -> bool:
    """The same for WordPiece."""
    options = next((step for step in normalizers if step["type"] == "BertNormalizer"), None)
    types = {step["type"] for step in normalizers}
    lowercase = bool(options["lowercase"]) if options else "Lowercase" in types
    strip_accents = options.get("strip_accents") if options else "StripAccents" in types
    strip_accents = lowercase if strip_accents is None else bool(strip_accents)
    source.metadata |= {
        GGML + "model": "bert",
        GGML + "pre": "bert-bge",
        GGML + "normalizer.lowercase": lowercase,
        GGML + "normalizer.strip_accents": strip_accents,
    }
    source.continues_word = model["continuing_subword_prefix"]
    usual = wordpiece.bert_spec(model["vocab"], model["unk_token"], lowercase, strip_accents)
    normalizers = [step | {"strip_accents": strip_accents} for step in normalizers]
    return (normalizers, steps, model) == ([usual["normalizer"]], [usual["pre_tokenizer"]], usual["model"])


def _read_post_processor(source: Source, steps: list[Step]) -> None:
    for step in steps:
        if step["type"] == "TemplateProcessing":
            for role, item in (("bos", step["single"][0]), ("eos", step["single"][-1])):
                if "SpecialToken" in item:
                    source.roles[role] = step["special_tokens"][item["SpecialToken"]["id"]]["ids"][0]
                    source.adds[role] = True
            source.adds["sep"] = ["SpecialToken" in item for item in step.get("pair", [])][1:5] == [
                False,
                True,
                True,
                False,
            ]
        elif step["type"] in ("RobertaProcessing", "BertProcessing"):
            source.roles |= {"bos": step["cls"][1], "eos": step["sep"][1]}
            source.adds |= {"bos": True, "eos": True, "sep": step["type"] == "RobertaProcessing"}


def with_bert_options(spec: Spec, config: dict) -> Spec:
    """As in transformers, the normalizer's options in tokenizer_config.json win over those in tokenizer.json."""
    normalizer = spec.get("normalizer") or {}
    if normalizer.get("type") != "BertNormalizer":
        return spec
    names = {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    }
    return spec | {"normalizer": normalizer | {name: bool(config[key]) for key, name in names.items() if key in config}}


def spec_of_word_list(text: str, config: dict, path: Path) -> Spec:
    """The tokenizer.json that BERT's vocab.txt and tokenizer_config.json stand for."""
    if "Japanese" in str(config.get("tokenizer_class")) or not config.get("do_basic_tokenize", True):
        raise QcandleError(
            f"{path} belongs to a tokenizer that does not find words as BERT does. Use a tokenizer.json."
        )
    vocab = {token: id for id, token in enumerate(text.removesuffix("\n").split("\n"))}
    roles = ("unk", "cls", "sep", "pad", "mask")
    named = {role: token_text(config.get(f"{role}_token")) or f"[{role.upper()}]" for role in roles}
    spec = wordpiece.bert_spec(vocab, named["unk"], lowercase=True, strip_accents=config.get("do_lower_case", True))
    spec["added_tokens"] = [wordpiece.added_token(t, vocab[t], special=True) for t in named.values() if t in vocab]
    spec["post_processor"] = {"type": "BertProcessing"} | {r: [named[r], vocab[named[r]]] for r in ("cls", "sep")}
    return with_bert_options(spec, config)


def spec_of_parts(vocab: dict[str, int], merges: str, config: dict) -> Spec:
    """The tokenizer.json that vocab.json, merges.txt and tokenizer_config.json stand for."""
    pre = NAMED["qwen2" if "Qwen2" in str(config.get("tokenizer_class")) else "gpt-2"]
    steps = [*pre.steps[:-1], pre.steps[-1] | {"add_prefix_space": bool(config.get("add_prefix_space"))}]
    lines = [line for line in merges.split("\n") if line.strip() and not line.startswith("#version")]
    return {
        "normalizer": {"type": "NFC"} if pre.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": vocab, "merges": [line.split() for line in lines]},
    }
