"""The `tokenizer.*` keys of a GGUF file, checked and with their defaults filled in."""

import re
from enum import IntEnum, StrEnum
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders.model_file import Metadata
from qcandle.text import pretokenizers
from qcandle.text.alphabet import SPACE

GGML = "tokenizer.ggml."
OURS = "tokenizer.qcandle."  # what GGUF has no key for
EMBEDDED = "tokenizer.huggingface.json"
REMEDY = "Convert the model again, or pass --tokenizer with its tokenizer.json or tokenizer.model."
SUPPORTED = "qcandle supports byte-level BPE, SentencePiece BPE and WordPiece: use a model with one of those."

# These end a turn wherever they occur, and many files do not say so. llama.cpp knows them by name too.
END_NAMES = frozenset(
    ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>",
     "<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>")
)  # fmt: skip
_TURN_MARKERS = END_NAMES | {"<start_of_turn>", "<|im_start|>"}
_BARRED = re.compile(r"<[|｜].+[|｜]>")


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # matched whole, like a control token, but ordinary text
    UNUSED = 5
    BYTE = 6


class Algorithm(StrEnum):
    """The values of `tokenizer.ggml.model`."""

    BYTE_LEVEL = "gpt2"
    SENTENCEPIECE = "llama"  # BPE over characters, with SPACE for a space
    WORDPIECE = "bert"


class SpacePrefix(StrEnum):
    """Where a SentencePiece vocabulary puts a space before the text."""

    NEVER = "never"
    ALWAYS = "always"  # at the start and after every added token: llama.cpp, and tokenizer.json's Prepend
    CONTROL = "control"  # at the start and after control tokens: tokenizer.model
    MISSING = "missing"  # like ALWAYS, unless there is a space already: Metaspace "always"
    FIRST = "first"  # at the start, unless there is a space already: Metaspace "first"


# Where these tokens usually are, which files without the keys rely on.
_USUAL_IDS = {
    Algorithm.SENTENCEPIECE: {"unknown": 0, "bos": 1, "eos": 2},
    Algorithm.WORDPIECE: {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102},
}


def is_control(token: str) -> bool:
    """Whether an added token is a control token whatever its file says: some mark their turn markers as text."""
    return token in _TURN_MARKERS or _BARRED.fullmatch(token) is not None


def damaged(problem: str) -> QcandleError:
    return QcandleError(f"The tokenizer is damaged: {problem}. {REMEDY}")


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._complete = OURS + "version" in metadata  # our converter leaves nothing to convention
        model = self._get(GGML + "model", str, "none")
        if model in ("none", "no_vocab") or not len(self._get(GGML + "tokens", (list, np.ndarray), [])):
            raise QcandleError(
                "The file has no tokenizer. Pass --tokenizer with the model's tokenizer.json or tokenizer.model."
            )
        model = Algorithm.SENTENCEPIECE if model == "gemma4" else model  # with a list of merges in place of scores
        if model not in list(Algorithm):
            raise QcandleError(f"The tokenizer kind '{model}' is not supported. {SUPPORTED}")
        self.algorithm = Algorithm(model)
        self.byte_level = self.algorithm == Algorithm.BYTE_LEVEL
        self.sentencepiece = self.algorithm == Algorithm.SENTENCEPIECE
        self.tokens = self._strings("tokens")
        self.merges = self._strings("merges")  # "left right", best first
        for id in self._ids("unescaped"):  # user-defined tokens whose SPACE was written as " " for llama.cpp
            self.tokens[id] = self.tokens[id].replace(" ", SPACE)
        self.embedded: str = self._get(EMBEDDED, str, "")
        if self.byte_level and not self.embedded and GGML + "merges" not in metadata:
            raise damaged(f"{GGML}merges is missing")
        self.scores = self._per_token("scores", 0).astype(np.float32)

        named = self.byte_level and not self.embedded
        self.pre = pretokenizers.by_name(self._get(GGML + "pre", str, "")) if named else pretokenizers.NONE
        self.nfc = self._flag("normalizer.nfc", self.pre.nfc)
        self.lowercase = self._flag("normalizer.lowercase", True)  # this and the next are for WordPiece
        self.strip_accents = self._flag("normalizer.strip_accents", self.lowercase)
        self.charsmap = self._numbers(GGML + "precompiled_charsmap").astype(np.uint8).tobytes()
        self.remove_extra_whitespaces = self._flag("remove_extra_whitespaces", False)
        self.prefix = self._prefix()

        self.unknown_id = self._id("unknown")
        self.bos_id = self._id("bos", "cls") if self.algorithm == Algorithm.WORDPIECE else self._id("bos")
        self.eos_id = self._id("seperator", "eos") if self.algorithm == Algorithm.WORDPIECE else self._id("eos")  # sic
        self.pad_id = self._id("padding")
        # llama.cpp frames every WordPiece text with [CLS] and [SEP], whatever the keys say.
        framed = self.algorithm == Algorithm.WORDPIECE and not self._complete
        add_bos = framed or self._flag("add_bos_token", self.pre.add_bos or self.sentencepiece)
        self.add_bos = self.bos_id is not None and add_bos
        self.add_eos = self.eos_id is not None and (framed or self._flag("add_eos_token", False))

        self.types = self._types()
        self.control = self.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        self.user_defined = self.of_type(TokenType.USER_DEFINED)
        self.lstrip_ids, self.rstrip_ids = self._ids("lstrip"), self._ids("rstrip")
        if not self._complete and re.search("(?i)phi-?3", str(metadata.get("general.name"))):
            # llama.cpp's files leave out that Phi-3's added tokens swallow the whitespace after them.
            added = self.control | self.user_defined
            self.rstrip_ids = {id for token, id in added.items() if token not in ("<unk>", "<s>", "<|endoftext|>")}
        ends = {self.eos_id, self._id("eot"), self._id("eom"), *self._ids("end")}
        ends |= {self.control.get(name) for name in (*END_NAMES, "</s>", "<eos>")}  # the last two may be plain text
        self.end_ids = frozenset(id for id in ends if id is not None)

    def of_type(self, *types: TokenType) -> dict[str, int]:
        ids = np.flatnonzero(np.logical_or.reduce([self.types == one for one in types])).tolist()
        return {self.tokens[id]: id for id in ids if self.tokens[id]}

    def _types(self) -> np.ndarray:
        types = self._per_token("token_type", TokenType.NORMAL).astype(np.int32)
        types[(types < TokenType.NORMAL) | (types > TokenType.BYTE)] = TokenType.NORMAL
        named = (self.bos_id, self.eos_id, self.unknown_id)
        for id in [id for id, token in enumerate(self.tokens) if "<" in token and len(token) > 2]:
            token = self.tokens[id]
            if id in named or token in _TURN_MARKERS or (types[id] == TokenType.USER_DEFINED and is_control(token)):
                types[id] = TokenType.CONTROL
            elif self.sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", token):
                types[id] = TokenType.BYTE
        return types

    def _prefix(self) -> SpacePrefix:
        if not self.sentencepiece or not self._flag("add_space_prefix", True):
            return SpacePrefix.NEVER
        name = self._get(OURS + "space_prefix", str, SpacePrefix.ALWAYS)
        if name not in list(SpacePrefix):
            raise damaged(f"{OURS}space_prefix is '{name}', not one of {', '.join(SpacePrefix)}")
        return SpacePrefix(name)

    def _get(self, key: str, expected: type | tuple[type, ...], default: Any) -> Any:
        if key in self._metadata and not isinstance(self._metadata[key], expected):
            raise damaged(f"{key} has the wrong type ({type(self._metadata[key]).__name__})")
        return self._metadata.get(key, default)

    def _flag(self, name: str, default: bool) -> bool:
        return bool(self._get(GGML + name, (int, np.bool_, np.integer), default))

    def _strings(self, name: str) -> list[str]:
        values = list(self._get(GGML + name, (list, np.ndarray), []))
        try:
            "".join(values)
        except TypeError:
            raise damaged(f"{GGML}{name} is not a list of strings") from None
        return values

    def _numbers(self, key: str) -> np.ndarray:
        values = self._get(key, (list, np.ndarray), [])
        if isinstance(values, list) and all(isinstance(value, int | float | np.number) for value in values):
            values = np.array(values)
        if isinstance(values, list) or values.ndim != 1 or values.dtype.kind not in "iuf" or np.isnan(values).any():
            raise damaged(f"{key} is not a list of numbers")
        return values

    def _per_token(self, name: str, default: int) -> np.ndarray:
        values = self._numbers(GGML + name)
        if 0 < len(values) < len(self.tokens):
            raise damaged(f"{GGML}{name} has {len(values)} entries for {len(self.tokens)} tokens")
        return values[: len(self.tokens)] if len(values) else np.full(len(self.tokens), default)

    def _id(self, name: str, *other_names: str) -> int | None:
        """The first of these roles that the file has a key for."""
        keys = [f"{GGML}{role}_token_id" for role in (name, *other_names)]
        key = next((key for key in keys if key in self._metadata), keys[0])
        id = self._get(key, (int, np.integer), None)
        if id is None:
            usual = _USUAL_IDS.get(self.algorithm, {}).get(name)
            marked = usual is not None and usual < len(self.tokens) and self.tokens[usual].startswith(("<", "["))
            return usual if marked and not self._complete else None
        if 0 <= id < len(self.tokens):
            return int(id)
        if int(id) not in (-1, 2**32 - 1):  # both mean "none"
            log.warning("Ignoring %s = %d: the vocabulary has %d tokens.", key, id, len(self.tokens))
        return None

    def _ids(self, name: str) -> set[int]:
        return {int(id) for id in self._numbers(f"{OURS}{name}_token_ids").tolist() if 0 <= id < len(self.tokens)}
