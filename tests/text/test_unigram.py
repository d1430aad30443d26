"""Unigram, against SentencePiece and the `tokenizers` library, on a vocabulary that is trained here."""

import base64
import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from qcandle import QcandleError
from qcandle.text.export import export_tokenizer
from qcandle.text.tokenizer import Tokenizer

PROSE = (Path(__file__).parents[1] / "models" / "prose.txt").read_text()
TEXTS = ["", " ", "a", "  The  end\t of\nit ", "ﬁne ① Ａ", "東京😀 and 😀", PROSE]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}


@pytest.fixture(scope="module")
def trained():
    """The SentencePiece model, and its tokenizer.json in the form that XLM-R has."""
    model, proto = io.BytesIO(), sentencepiece_model_pb2.ModelProto()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()), model_writer=model, vocab_size=200, minloglevel=2, num_threads=1
    )
    proto.ParseFromString(model.getvalue())
    rules = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": proto.pieces[id].piece} | flags for id in range(3)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": rules},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]},
        "post_processor": {"type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]}
        | {"trim_offsets": True, "add_prefix_space": False},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": [[piece.piece, piece.score] for piece in proto.pieces]},
    }


def exported(spec, folder):
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return export_tokenizer(folder)


def test_ids_are_those_of_sentencepiece(trained, tmp_path):
    oracle, keys = trained[0], exported(trained[1], tmp_path)
    tokenizer = Tokenizer(keys)
    assert keys["tokenizer.ggml.model"] == "t5" and keys["tokenizer.ggml.add_sep_token"]
    for text in [*TEXTS, "a</s>b <unk>"]:
        assert tokenizer.encode(text, parse_special=False) == [1, *oracle.encode(text), 2]
    assert tokenizer.decode(tokenizer.encode("the  end")) == "the end"


@pytest.mark.skipif(not tokenizers.__version__.startswith("0."), reason="it uses the interface of tokenizers 0.x")
def test_control_tokens_are_found_as_in_transformers(trained, tmp_path):
    ours, oracle = Tokenizer(exported(trained[1], tmp_path)), tokenizers.Tokenizer.from_str(json.dumps(trained[1]))
    for text in ("a</s>b", " <s> the </s> "):
        assert ours.encode(text) == oracle.encode(text).ids


def test_a_normalizer_that_gguf_cannot_state_is_refused(trained, tmp_path):
    with pytest.raises(QcandleError, match="Lowercase"):
        exported(trained[1] | {"normalizer": {"type": "Lowercase"}}, tmp_path)
