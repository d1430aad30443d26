"""Reads SentencePiece's tokenizer.model."""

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


def read_model(data: bytes, path: Path) -> Source:
    model = _parse(data)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE:
        algorithm = trainer.ModelType.Name(trainer.model_type).title()
        raise QcandleError(f"{path} is a SentencePiece {algorithm} model. {SUPPORTED}")
    if trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise QcandleError(f"{path} is a SentencePiece BPE model with unusual spaces. {SUPPORTED}")
    tokens = {id: Token(piece.piece, TokenType(piece.type), piece.score) for id, piece in enumerate(model.pieces)}
    metadata: dict[str, Any] = {
        GGML + "model": "llama",
        GGML + "pre": "default",
        GGML + "add_space_prefix": normalizer.add_dummy_prefix,
        OURS + "space_prefix": (SpacePrefix.CONTROL if normalizer.add_dummy_prefix else SpacePrefix.NEVER).value,
    }
    rules: dict[str, Any] = {}
    if normalizer.precompiled_charsmap:
        rules[GGML + "precompiled_charsmap"] = np.frombuffer(normalizer.precompiled_charsmap, np.uint8)
    if normalizer.remove_extra_whitespaces:
        rules[GGML + "remove_extra_whitespaces"] = True
    if rules:
        log.warning("%s normalizes text. qcandle does so too, but other tools may split text differently.", path)
    roles = {"unknown": trainer.unk_id, "bos": trainer.bos_id, "eos": trainer.eos_id, "padding": trainer.pad_id}
    return Source(tokens, metadata | rules, {role: id for role, id in roles.items() if id in tokens})
