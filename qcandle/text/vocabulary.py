"""The tokenizer that a GGUF file describes, with the defaults of its keys filled in."""

import re
from enum import IntEnum, StrEnum

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.loaders.model_file import Metadata
from qcandle.text import conventions, pretokenizers
from qcandle.text.alphabet import SPACE, spell
from qcandle.text.keys import EMBEDDED, GGML, OURS, KeyReader, damaged

SUPPORTED = "qcandle supports byte-level BPE, SentencePiece BPE, Unigram, WordPiece and RWKV World: use one of those."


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
    UNIGRAM = "t5"
    WORDPIECE = "bert"
    RWKV = "rwkv"


class SpacePrefix(StrEnum):
    """Where a SentencePiece vocabulary puts a space before the text."""

    NEVER = "never"
    ALWAYS = "always"  # at the start and after every added token: llama.cpp, and tokenizer.json's Prepend
    CONTROL = "control"  # at the start and after control tokens: tokenizer.model
    MISSING = "missing"  # like ALWAYS, unless there is a space already: Metaspace "always"
    FIRST = "first"  # at the start, unless there is a space already: Metaspace "first"


PREPEND_SCHEMES = {"always": SpacePrefix.MISSING, "first": SpacePrefix.FIRST, "never": SpacePrefix.NEVER}

# Where these tokens usually are, which files without the keys rely on.
_USUAL_IDS = {
    Algorithm.SENTENCEPIECE: {"unknown": 0, "bos": 1, "eos": 2},
    Algorithm.UNIGRAM: {"padding": 0, "eos": 1, "unknown": 2},
    Algorithm.WORDPIECE: {"padding": 0, "unknown": 100, "bos": 101, "seperator": 102},
}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._keys = keys = KeyReader(metadata)
        self._own_file = OURS + "version" in keys  # our converter leaves nothing to convention
        self._model: str = keys.get(GGML + "model", str, "none")
        self._pre_name: str = keys.get(GGML + "pre", str, "") if self._model in ("gpt2", "llama") else ""
        self.tokens = keys.strings(GGML + "tokens")
        self.merges = keys.strings(GGML + "merges")  # "left right", best first
        self.embedded: str = keys.get(EMBEDDED, str, "")
        self.algorithm = self._algorithm()
        self.byte_level = self.algorithm == Algorithm.BYTE_LEVEL
        self.sentencepiece = self.algorithm == Algorithm.SENTENCEPIECE
        for id in self._ids(OURS + "unescaped_token_ids"):  # user-defined tokens with " " for SPACE, for llama.cpp
            self.tokens[id] = self.tokens[id].replace(" ", SPACE)
        self.scores = self._per_token("scores", 0).astype(np.float32)

        self.pre = self._pre_tokenizer()
        self.ignore_merges = keys.flag(OURS + "ignore_merges", self.pre.ignore_merges)
        self.nfc = keys.flag(GGML + "normalizer.nfc", self.pre.nfc)
        self.lowercase = keys.flag(GGML + "normalizer.lowercase", True)  # this and the next are for WordPiece
        self.strip_accents = keys.flag(GGML + "normalizer.strip_accents", self.lowercase)
        self.charsmap = keys.numbers(GGML + "precompiled_charsmap").astype(np.uint8).tobytes()
        self.remove_extra_whitespaces = keys.flag(GGML + "remove_extra_whitespaces", False)

        wordpiece = self.algorithm == Algorithm.WORDPIECE
        self.unknown_id = self._id("unknown")
        self.bos_id = self._id("bos", "cls") if wordpiece else self._id("bos")
        self.eos_id = self._id("seperator", "eos") if wordpiece else self._id("eos")  # sic
        self.pad_id = self._id("padding")
        self.add_bos, self.add_eos = self._added_to_texts()

        self.types = self._types()
        self.control = self.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        self.user_defined = self.of_type(TokenType.USER_DEFINED)
        self.prefix = self._prefix()
        self.lstrip_ids, self.rstrip_ids = self._ids(OURS + "lstrip_token_ids"), self._ids(OURS + "rstrip_token_ids")
        if self.sentencepiece and not self._own_file:
            added = self.control | self.user_defined
            self.rstrip_ids |= {added[name] for name in conventions.phi_3_markers(added)}
        ends = {self.eos_id, self._id("eot"), self._id("eom")}
        ends |= self._ids(OURS + "end_token_ids") | self._ids(GGML + "eos_token_ids")  # the second is Ollama's
        ends |= {self.control[name] for name in conventions.end_names(self.control)}
        self.end_ids = frozenset(id for id in ends if id is not None)
        self.suppressed_ids = frozenset(self._ids(GGML + "suppress_tokens"))  # never to be generated

    def of_type(self, *types: TokenType) -> dict[str, int]:
        ids = np.flatnonzero(np.logical_or.reduce([self.types == one for one in types])).tolist()
        return {self.tokens[id]: id for id in ids if self.tokens[id]}

    def _algorithm(self) -> Algorithm:
        if self._model in ("none", "no_vocab") or not self.tokens:
            raise QcandleError(
                "The file has no tokenizer. Pass --tokenizer with the model's tokenizer.json or tokenizer.model."
            )
        if self._model == "gemma4":  # with a list of merges in place of scores
            return Algorithm.SENTENCEPIECE
        if self._model not in list(Algorithm):
            raise QcandleError(f"The tokenizer kind '{self._model}' is not supported. {SUPPORTED}")
        if self._model == Algorithm.BYTE_LEVEL and not self.embedded:
            if GGML + "merges" not in self._keys:
                raise damaged(f"{GGML}merges is missing")
            if self._pre_name in pretokenizers.OVER_CHARACTERS or self._has_byte_fallback():
                return Algorithm.SENTENCEPIECE
        return Algorithm(self._model)

    def _has_byte_fallback(self) -> bool:
        """Converters call any tokenizer.json `gpt2`, also one that was made from a tokenizer.model."""
        return "<0x0A>" in self.tokens[:1024] and SPACE in self.tokens and spell(b" t") not in self.tokens

    def _pre_tokenizer(self) -> pretokenizers.PreTokenizer:
        if not self.byte_level or self.embedded:
            return pretokenizers.NONE
        unnamed = self._pre_name in ("", "default") and not self._own_file
        return pretokenizers.by_name((unnamed and conventions.usual_pre_tokenizer(self.tokens)) or self._pre_name)

    def _added_to_texts(self) -> tuple[bool, bool]:
        """Whether BOS and EOS are. Whatever the keys say, llama.cpp adds [CLS] and [SEP], and Gemma's BOS."""
        bert = self.algorithm == Algorithm.WORDPIECE and not self._own_file
        gemma = (self._model == "gemma4" or self._pre_name in pretokenizers.GEMMA) and not self._own_file
        bos = bert or gemma or self._keys.flag(GGML + "add_bos_token", self.pre.add_bos or self.sentencepiece)
        eos = bert or self._keys.flag(GGML + "add_eos_token", self.algorithm == Algorithm.UNIGRAM)
        return bos and self.bos_id is not None, eos and self.eos_id is not None

    def _types(self) -> np.ndarray:
        types = self._per_token("token_type", TokenType.NORMAL).astype(np.int32)
        types[(types < TokenType.NORMAL) | (types > TokenType.BYTE)] = TokenType.NORMAL
        named = (self.bos_id, self.eos_id, self.unknown_id)
        for id in [id for id, token in enumerate(self.tokens) if "<" in token and len(token) > 2]:
            token = self.tokens[id]
            added = types[id] == TokenType.USER_DEFINED
            if id in named or token in conventions.TURN_MARKERS or (added and conventions.is_control(token)):
                types[id] = TokenType.CONTROL
            elif self.sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", token):
                types[id] = TokenType.BYTE
        for id in np.flatnonzero(types == TokenType.USER_DEFINED).tolist():
            if re.fullmatch(r"\[PAD\d+\]", self.tokens[id]) and not self._own_file:  # Ollama's, and early files'
                types[id] = TokenType.UNUSED
        return types

    def _prefix(self) -> SpacePrefix:
        keys, scheme_key = self._keys, GGML + "metaspace.prepend_scheme"
        usual = scheme_key in keys or (self._model == "llama" and self._pre_name not in pretokenizers.GEMMA)
        if self.algorithm == Algorithm.UNIGRAM and keys.flag(GGML + "add_space_prefix", False):
            return SpacePrefix.MISSING if self.remove_extra_whitespaces else SpacePrefix.ALWAYS
        if not self.sentencepiece or not keys.flag(GGML + "add_space_prefix", usual):
            return SpacePrefix.NEVER
        for key, choices in ((OURS + "space_prefix", {p.value: p for p in SpacePrefix}), (scheme_key, PREPEND_SCHEMES)):
            if (name := keys.get(key, str, None)) in choices:
                return choices[name]
            if name is not None:
                raise damaged(f"{key} is '{name}', not one of {', '.join(choices)}")
        # Mistral's tokenizers have had the scheme "first" since [INST] became a token.
        return SpacePrefix.FIRST if "[INST]" in self.control else SpacePrefix.ALWAYS

    def _per_token(self, name: str, default: int) -> np.ndarray:
        values = self._keys.numbers(GGML + name)
        if 0 < len(values) < len(self.tokens):
            raise damaged(f"{GGML}{name} has {len(values)} entries for {len(self.tokens)} tokens")
        return values[: len(self.tokens)] if len(values) else np.full(len(self.tokens), default)

    def _id(self, name: str, *other_names: str) -> int | None:
        """The first of these roles that the file has a key for."""
        keys = [f"{GGML}{role}_token_id" for role in (name, *other_names)]
        key = next((key for key in keys if key in self._keys), keys[0])
        id = self._keys.get(key, (int, np.integer), None)
        if id is None:
            usual = _USUAL_IDS.get(self.algorithm, {}).get(name)
            marked = usual is not None and usual < len(self.tokens) and self.tokens[usual].startswith(("<", "["))
            return usual if marked and self._model == self.algorithm and not self._own_file else None
        if 0 <= id < len(self.tokens):
            return int(id)
        if int(id) not in (-1, 2**32 - 1):  # both mean "none"
            log.warning("Ignoring %s = %d: the vocabulary has %d tokens.", key, id, len(self.tokens))
        return None

    def _ids(self, key: str) -> set[int]:
        return {int(id) for id in self._keys.numbers(key).tolist() if 0 <= id < len(self.tokens)}
