"""`Model.rerank` on ms-marco-MiniLM-L6-v2, against transformers."""

import numpy as np
import pytest
import torch
import transformers

import qcandle
from qcandle import QcandleError, models
from qcandle.loaders.gguf import read_gguf
from tests.support import tiny

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "New York City has about eight million people.",
    "Millions of people visit Berlin each year, and some of them stay.",
]


@pytest.fixture(scope="module")
def tokenizer(reranker_folder):
    return transformers.AutoTokenizer.from_pretrained(reranker_folder)


@pytest.mark.parametrize("device", tiny.BACKENDS)
def test_scores_and_their_order_are_those_of_transformers(reranker_folder, reranker_path, tokenizer, device):
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(reranker_folder)
    with torch.no_grad():
        expected = oracle(**tokenizer([QUERY] * 4, DOCUMENTS, padding=True, return_tensors="pt")).logits[:, 0].numpy()
    with qcandle.load(reranker_path, device) as model:
        scores = model.rerank(QUERY, DOCUMENTS)
    assert scores.dtype == np.float32 and scores == pytest.approx(expected, abs=0.15)
    assert scores.argsort().tolist() == expected.argsort().tolist()


def test_a_score_has_the_same_bits_alone(reranker):
    assert reranker.rerank(QUERY, iter(DOCUMENTS)).tolist() == [reranker.rerank(QUERY, [d])[0] for d in DOCUMENTS]
    assert reranker.rerank(QUERY, []).shape == (0,)


@pytest.mark.parametrize("lengths", [(3, 4), (9, 500), (10, 500), (600, 20), (300, 400), (400, 300), (300, 300)])
def test_pairs_are_joined_and_cut_as_transformers_does(reranker, tokenizer, lengths):
    query, document = "why " * lengths[0], "so " * lengths[1]
    expected, (ours,) = tokenizer(query, document, truncation=True), reranker._loaded.reranker.inputs(query, [document])
    assert (ours.ids, ours.second) == (expected.input_ids, expected.token_type_ids.index(1))
    assert ours.cut == (sum(lengths) + 3 > 512)


def test_a_separator_in_a_document_stays_text(reranker, tokenizer):
    (pair,) = reranker._loaded.reranker.inputs("a [SEP]", ["b [SEP] c"])
    assert pair.ids.count(tokenizer.sep_token_id) == 2


def test_misuse_is_named(model, reranker):
    for call, message in [
        (lambda: reranker.rerank(QUERY, "one text"), "list of texts"),
        (lambda: reranker.rerank([QUERY], DOCUMENTS), "query is list"),
        (lambda: reranker.embed(["a"]), "Model.rerank"),
        (lambda: model.rerank(QUERY, DOCUMENTS), "qcandle embed"),
    ]:
        with pytest.raises(QcandleError, match=message):
            call()


def test_a_file_with_no_pooler_gets_a_warning(reranker_path, caplog):
    file = read_gguf(reranker_path)
    del file.tensors["cls.weight"], file.tensors["cls.bias"]
    assert len(models.head(file)) == 1 and "lacks BERT's pooler" in caplog.text
