"""A checkpoint's tokenizer, chat templates and end tokens, as GGUF metadata."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.text_files import read_text
from qcandle.loaders.json_file import read_json
from qcandle.loaders.model_file import Metadata
from qcandle.text.alphabet import SPACE
from qcandle.text.conventions import END_NAMES
from qcandle.text.keys import GGML, OURS
from qcandle.text.rwkv import escape
from qcandle.text.rwkv_vocab import read_rwkv_list, read_rwkv_vocab
from qcandle.text.source import Source, Token, token_text
from qcandle.text.template_files import KEY, built_in, checkpoint_templates
from qcandle.text.tokenizer_json import read_spec, spec_of_parts, spec_of_word_list, with_bert_options
from qcandle.text.tokenizer_model import read_model
from qcandle.text.vocabulary import Algorithm, TokenType
from qcandle.text.wordpiece import gguf_spelling

# The first one present is read.
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "rwkv_vocab_v20230424.txt", "vocab.txt", "spiece.model")
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}  # GGUF's names to transformers'
# llama.cpp reads Gemma 4's reasoning and tool calls from the text, so it needs these to be ordinary text.
_GEMMA_4_TEXT = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}
MAX_TOKENS = 1 << 22


def export_tokenizer(path: str | os.PathLike[str], rows: int | None = None) -> Metadata:
    """`path` is a checkpoint's folder, or a tokenizer file in one. The vocabulary is padded to `rows`."""
    file = _tokenizer_file(Path(path))
    folder = file.parent
    config = _optional(folder / "special_tokens_map.json")
    config |= {key: value for key, value in _optional(folder / "tokenizer_config.json").items() if value is not None}
    source = _read(file, config)
    algorithm = Algorithm(source.metadata[GGML + "model"])
    with _reading(folder / "tokenizer_config.json"):
        if algorithm == Algorithm.RWKV:
            roles = _rwkv_keys(source, folder, config)
            tokens = _rows(source, rows, file)
        else:
            _add_configured_tokens(source, folder, config, replace=file.suffix not in (".json", ".txt"))
            tokens = _rows(source, rows, file)
            roles = _role_keys(source, tokens, file, config)
        if algorithm == Algorithm.WORDPIECE:
            roles |= _bert_keys(roles, tokens, folder, config)

    metadata = source.metadata | roles | checkpoint_templates(folder)
    sentencepiece = algorithm == Algorithm.SENTENCEPIECE
    spelled = [_gguf_spelling(token, source, algorithm) for token in tokens]
    metadata[GGML + "tokens"] = _distinct(spelled)
    metadata[GGML + "token_type"] = np.array(list(map(_gguf_type, tokens)), np.int32)
    if sentencepiece or algorithm == Algorithm.UNIGRAM:
        metadata[GGML + "scores"] = np.array([token.score for token in tokens], np.float32)
    marked = {
        "lstrip": [token.lstrip for token in tokens],
        "rstrip": [token.rstrip for token in tokens],
        "unescaped": [sentencepiece and token.text != text for token, text in zip(tokens, spelled, strict=True)],
    }
    for name, flags in marked.items():
        if any(flags):
            metadata[f"{OURS}{name}_token_ids"] = np.flatnonzero(flags).astype(np.int32)
    metadata[OURS + "version"] = np.uint32(1)
    return metadata


def _tokenizer_file(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise QcandleError(f"{path} does not exist. Check the path.")
    for name in _FILES:
        if (path / name).is_file():
            return path / name
    raise QcandleError(
        f"{path} has no tokenizer. Copy the model's tokenizer.json or tokenizer.model there, or pass --tokenizer."
    )


def _optional(path: Path) -> dict:
    return read_json(path) if path.is_file() else {}


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """These files have no schema, so anything may be missing or of the wrong type."""
    try:
        yield
    except OSError as error:
        raise QcandleError(f"Cannot read {path}: {error.strerror}. Check the file and its permissions.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"missing or unknown entry {error}" if isinstance(error, KeyError) else error
        raise QcandleError(f"{path} is not a valid tokenizer file ({cause}). Download it again.") from None


def _read(file: Path, config: dict) -> Source:
    with _reading(file):
        if file.name == "vocab.json":
            return read_spec(spec_of_parts(read_json(file), read_text(file.with_name("merges.txt")), config), file)
        if file.suffix == ".json":
            return read_spec(with_bert_options(read_json(file), config), file)
        if file.name.startswith("rwkv_vocab"):
            return read_rwkv_vocab(read_text(file))
        if file.name == "vocab.txt":
            text = read_text(file)
            return read_rwkv_list(text) or read_spec(spec_of_word_list(text, config, file), file)
        data = file.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise QcandleError(f"{file} is a Git LFS pointer, not the tokenizer. Run `git lfs pull` in its repository.")
        if data.startswith(b"IQ== 0"):
            raise QcandleError(f"{file} is a tiktoken file, which lacks the control tokens. Use the tokenizer.json.")
        return read_model(data, file, config)


def _configured_tokens(folder: Path, config: dict) -> dict[int, dict]:
    entries = {id: {"content": text} for text, id in _optional(folder / "added_tokens.json").items()}
    return entries | {int(id): entry for id, entry in config.get("added_tokens_decoder", {}).items()}


def _add_configured_tokens(source: Source, folder: Path, config: dict, replace: bool) -> None:
    """tokenizer.json decides for its own ids, whereas fine-tunes rename the spare ones of tokenizer.model."""
    for id, entry in _configured_tokens(folder, config).items():
        if replace or id not in source.tokens:
            source.add(id, entry)
    listed = [config.get(f"{name}_token") for name in _ROLES.values()] + [*config.get("additional_special_tokens", [])]
    special = {text for text in map(token_text, listed) if text and len(text) > 2}
    for token in source.tokens.values():
        if token.text in special and token.type != TokenType.UNKNOWN:
            token.type = TokenType.CONTROL


def _rows(source: Source, rows: int | None, file: Path) -> list[Token]:
    count = max(source.tokens) + 1
    if count - 1 == rows and source.tokens[rows].text == "<image_soft_token>":
        count = rows  # Gemma 3's text-only models share the tokenizer of those that see
    if rows is not None and count > rows:
        raise QcandleError(
            f"{file} has {count} tokens but the model's embedding has only {rows} rows. "
            "Use the tokenizer that the model was trained with, or resize the embedding."
        )
    if max(count, rows or 0) > MAX_TOKENS or min(source.tokens) < 0:
        raise QcandleError(f"{file} needs token ids outside 0 to {MAX_TOKENS}. Download the model again.")
    return [source.tokens.get(id) or Token(f"[PAD{id}]", TokenType.UNUSED, -1e9) for id in range(rows or count)]


def _gguf_spelling(token: Token, source: Source, algorithm: Algorithm) -> str:
    if algorithm == Algorithm.WORDPIECE and token.type in (TokenType.NORMAL, TokenType.USER_DEFINED):
        return gguf_spelling(token.text, source.continues_word)
    if algorithm == Algorithm.SENTENCEPIECE and token.type == TokenType.USER_DEFINED:
        return token.text.replace(SPACE, " ")  # llama.cpp looks for these before it replaces the spaces of a text
    return token.text


def _gguf_type(token: Token) -> TokenType:
    return TokenType.USER_DEFINED if token.type == TokenType.CONTROL and token.text in _GEMMA_4_TEXT else token.type


def _distinct(texts: list[str]) -> list[str]:
    """llama.cpp aborts on a repeated token, so all but the last get a number."""
    last = {text: id for id, text in enumerate(texts)}
    return [text if last[text] == id else f"{text}[{id}]" for id, text in enumerate(texts)]


def _role_keys(source: Source, tokens: list[Token], file: Path, config: dict) -> Metadata:
    """BOS, the end tokens and their like. A checkpoint names them in up to five files."""
    model = _optional(file.with_name("config.json"))
    configs = [_optional(file.with_name("generation_config.json")), model, model.get("text_config") or {}]
    by_text = {token.text: id for id, token in enumerate(tokens)}
    found: dict[str, list[int]] = {}
    for role, name in _ROLES.items():
        own = [source.roles.get(role)]
        candidates = [
            *(own if source.adds.get(role) else []),
            by_text.get(token_text(config.get(f"{name}_token")) or ""),
        ]
        numbered = [id for other in configs for id in _ids(other, f"{name}_token_id")]
        numbered = [id for id in numbered if 0 <= id < len(tokens)]
        # Model configs often keep a default of 1 or 2 that is an ordinary token in their vocabulary.
        trusted = _ids(configs[0], "eos_token_id") if role == "eos" else []
        candidates += [id for id in numbered if tokens[id].type != TokenType.NORMAL or id in trusted] + own
        found[role] = [id for id in dict.fromkeys(candidates) if id is not None and 0 <= id < len(tokens)]

    keys: Metadata = {f"{GGML}{role}_token_id": np.uint32(ids[0]) for role, ids in found.items() if ids}
    usual = file.suffix not in (".json", ".txt") and not source.adds.get("eos")  # Llama's convention, or else T5's
    configured = {"bos": config.get("add_bos_token", usual)}
    if file.suffix != ".json" or file.name == "vocab.json":  # beside a tokenizer.json it is left over from training
        configured["eos"] = config.get("add_eos_token")
    for role in ("bos", "eos"):
        added = source.adds.get(role) or str(configured.get(role)).lower() in ("true", "1")
        keys[f"{GGML}add_{role}_token"] = bool(found[role] and added)
    if keys[GGML + "add_bos_token"] and keys[GGML + "add_eos_token"] and "sep" in source.adds:  # for a pair of texts
        keys |= {GGML + "add_sep_token": source.adds["sep"], GGML + "seperator_token_id": np.uint32(found["eos"][0])}
    if suppressed := [id for id in _ids(configs[0], "suppress_tokens") if 0 <= id < len(tokens)]:
        keys[GGML + "suppress_tokens"] = np.array(suppressed, np.int32)
    if found["eos"]:
        keys[OURS + "end_token_ids"] = np.array(found["eos"], np.int32)
    # llama.cpp stops on the names that it knows, and has two keys for more.
    more = sorted(found["eos"][1:], key=lambda id: tokens[id].text in END_NAMES)
    keys |= {f"{GGML}{name}_token_id": np.uint32(id) for name, id in zip(("eot", "eom"), more, strict=False)}
    if missed := [tokens[id].text for id in more[2:] if tokens[id].text not in END_NAMES]:
        log.warning(
            "GGUF has keys for three end tokens: qcandle also stops on %s, other tools may not.", ", ".join(missed)
        )
    return keys


def _bert_keys(roles: Metadata, tokens: list[Token], folder: Path, config: dict) -> Metadata:
    """llama.cpp ends a WordPiece text with the separator, and checks the token type embedding against this count."""
    keys: Metadata = {GGML + "token_type_count": np.uint32(_optional(folder / "config.json").get("type_vocab_size", 2))}
    if GGML + "eos_token_id" in roles:
        keys[GGML + "seperator_token_id"] = roles[GGML + "eos_token_id"]  # sic
    ids = {token.text: id for id, token in enumerate(tokens)}
    for role, name, usual in (("mask", "mask", "[MASK]"), ("padding", "pad", "[PAD]")):
        if (id := ids.get(token_text(config.get(f"{name}_token")) or usual)) is not None:
            keys[f"{GGML}{role}_token_id"] = np.uint32(id)
    return keys


def _rwkv_keys(source: Source, folder: Path, config: dict) -> Metadata:
    """Id 0 starts and ends a document, and a blank line ends a turn. The model knows no other added token."""
    if entry := _configured_tokens(folder, config).get(0):
        source.add(0, entry | {"special": True})
    keys: Metadata = {f"{GGML}{role}_token_id": np.uint32(0) for role in ("bos", "eos")}
    if (id := {token.text: id for id, token in source.tokens.items()}.get(escape(b"\n\n"))) is not None:
        keys[GGML + "eot_token_id"] = np.uint32(id)
    return keys | {GGML + "add_bos_token": False, KEY: built_in("rwkv-world")}


def _ids(config: dict, key: str) -> list[int]:
    """One id or a list of them, also written as "2" or 2.0."""
    ids = []
    for value in config[key] if isinstance(config.get(key), list) else [config.get(key)]:
        if match := re.fullmatch(r"(-?[0-9]+)(\.0)?", str(value)):
            ids.append(int(match[1]))
        elif value is not None:
            raise QcandleError(f"{key} is {value!r} in config.json or generation_config.json. Make it a token id.")
    return ids
