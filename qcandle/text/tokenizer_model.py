"""Reads SentencePiece's tokenizer.model, and T5's spiece.model."""

from pathlib import Path
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.text.keys import GGML, OURS
from qcandle.text.source import Source, Token
from qcandle.text.vocabulary import SUPPORTED, SpacePrefix, TokenType


def _parse(data: bytes) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    except DecodeError:
        model = None
    if model is None or not model.HasField("normalizer_spec"):  # it comes after the pieces
        raise ValueError("it is cut off, or is no SentencePiece model")
    if not all(isinstance(piece.piece, str) for piece in model.pieces):
        raise ValueError("it has tokens that are not UTF-8")
    return model


def read_model(data: bytes, path: Path, config: dict) -> Source:
    """Only T5's is taken as Unigram, since other families number their tokens unlike the file."""
    model = _parse(data)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    t5 = trainer.model_type == trainer.UNIGRAM and path.name == "spiece.model"
    if trainer.model_type != trainer.BPE and not t5:
        algorithm = trainer.ModelType.Name(trainer.model_type).title()
        raise QcandleError(f"{path} is a SentencePiece {algorithm} model. {SUPPORTED}")
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise QcandleError(f"{path} is a SentencePiece BPE model with unusual spaces. {SUPPORTED}")
    tokens = {id: Token(piece.piece, TokenType(piece.type), piece.score) for id, piece in enumerate(model.pieces)}
    metadata: dict[str, Any] = {
        GGML + "model": "t5" if t5 else "llama",
        GGML + "pre": "default",
        GGML + "add_space_prefix": normalizer.add_dummy_prefix,
        OURS + "space_prefix": (SpacePrefix.CONTROL if normalizer.add_dummy_prefix else SpacePrefix.NEVER).value,
    }
    rules: dict[str, Any] = {}
    if normalizer.precompiled_charsmap:
        rules[GGML + "precompiled_charsmap"] = np.frombuffer(normalizer.precompiled_charsmap, np.uint8)
    if normalizer.remove_extra_whitespaces:
        rules[GGML + "remove_extra_whitespaces"] = True
    if rules and not t5:
        log.warning("%s normalizes text. qcandle does so too, but other tools may split text differently.", path)
    roles = {"unknown": trainer.unk_id, "bos": trainer.bos_id, "eos": trainer.eos_id, "padding": trainer.pad_id}
    source = Source(tokens, metadata | rules, {role: id for role, id in roles.items() if id in tokens})
    source.adds["eos"] = t5
    if t5 and "<extra_id_" not in model.pieces[-1].piece:  # its sentinel tokens follow the pieces, and count down
        for number in reversed(range(min(config.get("extra_ids", 100), len(tokens)))):
            tokens[len(tokens)] = Token(f"<extra_id_{number}>", TokenType.CONTROL)
    return source
