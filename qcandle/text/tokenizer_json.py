"""Reads a tokenizer.json, and recognizes by its structure which of GGUF's tokenizers it is."""

import json
import re
from pathlib import Path

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.text import pretokenizers
from qcandle.text.alphabet import SPACE
from qcandle.text.bpe import Spec, compile_spec
from qcandle.text.merges import derive_merges
from qcandle.text.pretokenizers import NAMED, Step, flatten
from qcandle.text.source import Source, Token
from qcandle.text.vocabulary import EMBEDDED, GGML, OURS, Kind, Prefix, is_control

_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_SCHEMES = {"always": Prefix.MISSING, "first": Prefix.FIRST, "never": Prefix.NEVER}


def read_spec(spec: Spec, path: Path) -> Source:
    model = spec["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else "not BPE")
    normalizers, steps = flatten(spec.get("normalizer")), flatten(spec.get("pre_tokenizer"))
    types = {step["type"] for step in normalizers + steps}
    byte_level = "ByteLevel" in types
    if (
        kind != "BPE"
        or model.get("end_of_word_suffix")
        or not (byte_level or "Metaspace" in types or _ESCAPE in normalizers)
    ):
        raise QcandleError(
            f"{path} is a {kind} tokenizer with the steps {sorted(types)}. "
            "qcandle supports byte-level BPE and SentencePiece BPE: use a model with one of those."
        )
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    for left, right in pairs:
        if not all(token in model["vocab"] for token in (left, right, left + right)):
            raise ValueError(f"the merge '{left} {right}' needs tokens that it does not have")
    if not all(type(id) is int for id in model["vocab"].values()):
        raise TypeError("its token ids are not all integers")
    merges = [f"{left} {right}" for left, right in pairs if " " not in left + right]
    source = Source({id: Token(text) for text, id in model["vocab"].items()}, {GGML + "merges": merges})
    if model.get("unk_token") in model["vocab"]:
        source.roles["unknown"] = model["vocab"][model["unk_token"]]
    added = spec.get("added_tokens") or []
    for entry in added:
        source.add(entry["id"], entry)
    _read_post_processor(source, flatten(spec.get("post_processor")))

    named = (_byte_level if byte_level else _sentencepiece)(source, model, normalizers, steps)
    options = any(
        entry.get("single_word") or (entry.get("normalized") and _changes(normalizers, entry["content"]))
        for entry in added
        if not entry.get("special") and not is_control(entry["content"])
    )
    if not named or options or len(merges) < len(pairs):
        compile_spec(spec)  # a file that the library refuses should fail now, not at the first prompt
        source.metadata[EMBEDDED] = json.dumps(spec, ensure_ascii=False, separators=(",", ":"))
        log.warning(
            "llama.cpp has no name for the pre-tokenizer of %s, so the file embeds that tokenizer.json. "
            "qcandle stays exact, but other tools may split text differently.",
            path,
        )
    return source


def _changes(normalizers: list[Step], token: str) -> bool:
    """Whether an added token that is matched after normalization is found in other places for that."""
    return _PREPEND in normalizers or (_ESCAPE in normalizers and (SPACE in token or " " in token))


def _byte_level(source: Source, model: Spec, normalizers: list[Step], steps: list[Step]) -> bool:
    """Adds the keys of a byte-level vocabulary, and says whether they describe it exactly."""
    near = pretokenizers.names_of(steps)
    exact = [name for name in near if NAMED[name].ignore_merges == bool(model.get("ignore_merges"))]
    nfc = {"type": "NFC"} in normalizers
    source.metadata |= {
        GGML + "model": "gpt2",
        GGML + "pre": (exact or near or ["default"])[0],
        GGML + "normalizer.nfc": nfc,
    }
    return bool(exact) and len(normalizers) == nfc


def _sentencepiece(source: Source, model: Spec, normalizers: list[Step], steps: list[Step]) -> bool:
    """The same for SentencePiece, whose scores llama.cpp needs: the earlier a token's merge, the higher."""
    merges = source.metadata[GGML + "merges"]
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    for token in source.tokens.values():
        token.score = -float(ranks.get(token.text, len(merges)))
        if token.kind == Kind.NORMAL and re.fullmatch("<0x[0-9A-F]{2}>", token.text):
            token.kind = Kind.BYTE

    prefix = Prefix.ALWAYS if _PREPEND in normalizers else Prefix.NEVER
    # Gemma splits at spaces after it has replaced them all.
    exact = normalizers in ([_PREPEND, _ESCAPE], [_ESCAPE]) and all(s.get("pattern") == {"String": " "} for s in steps)
    for step in steps:
        if step["type"] == "Metaspace":
            prefix = _SCHEMES[step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")]
            exact = not normalizers and len(steps) == 1 and step["replacement"] == SPACE and not step.get("split", True)
    source.metadata |= {
        GGML + "model": "llama",
        GGML + "pre": "default",
        GGML + "add_space_prefix": prefix != Prefix.NEVER,
        OURS + "space_prefix": prefix.value,
    }
    # Scores allow every way of making a token, where a list of merges may allow only one.
    scores = {token.text: token.score for token in source.tokens.values() if token.kind == Kind.NORMAL}
    fallback = bool(model.get("byte_fallback")) == ("<0x80>" in model["vocab"])
    unknown = fallback and (model.get("byte_fallback") or model.get("fuse_unk"))
    return exact and bool(unknown) and not model.get("ignore_merges") and set(merges) >= set(derive_merges(scores))


def _read_post_processor(source: Source, steps: list[Step]) -> None:
    for step in steps:
        if step["type"] == "TemplateProcessing":
            for role, item in (("bos", step["single"][0]), ("eos", step["single"][-1])):
                if "SpecialToken" in item:
                    source.roles[role] = step["special_tokens"][item["SpecialToken"]["id"]]["ids"][0]
                    source.adds[role] = True
        elif step["type"] in ("RobertaProcessing", "BertProcessing"):
            source.roles |= {"bos": step["cls"][1], "eos": step["sep"][1]}
            source.adds |= {"bos": True, "eos": True}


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
