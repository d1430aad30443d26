"""`/v1/embeddings` and `/v1/rerank`."""

import contextlib

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.server.models import ServedModel
from qcandle.server.protocols import encoding
from tests.support.scripted import random_model
from tests.support.serving import serving

TEXTS = ["Berlin has museums.", "Berlin has 3.5 million inhabitants.", "tea " * 200, "milk " * 200]
QUERY = "How many people live in Berlin?"


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--device", "cpu", "-t", 1, "--parallel", 1, "--queue", 0) as server:
        yield server


def post(server, route, **body):
    return server.post(f"/v1/{route}", **body)


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_client_gets_the_bits_of_the_method(server, model, form):
    reply = server.client().embeddings.create(model="any", input=TEXTS, **form)
    assert np.array_equal([each.embedding for each in reply.data], model.embed(TEXTS))
    assert [each.index for each in reply.data] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == sum(len(model.tokenizer.encode(text)) for text in TEXTS)


def test_one_text_or_its_ids_in_fewer_dimensions(server, model):
    start = model.embed(TEXTS[:1])[0, :16]
    for given in (TEXTS[0], ids := model.tokenizer.encode(TEXTS[0]), [ids]):
        (entry,) = post(server, "embeddings", input=given, dimensions=16)[1]["data"]
        assert entry["embedding"] == pytest.approx(start / np.linalg.norm(start), abs=1e-6)


def test_a_long_text_is_refused_unless_it_may_be_cut(server, model):
    status, reply = post(server, "embeddings", input=["a", "word " * 700_000])
    assert status == 400 and reply["error"]["code"] == "context_length_exceeded"
    assert "input[1]" in reply["error"]["message"] and "256" in reply["error"]["message"]
    assert post(server, "embeddings", input="word " * 254)[0] == 200
    (entry,) = post(server, "embeddings", input="word " * 700_000, truncate=True)[1]["data"]
    assert np.array_equal(entry["embedding"], model.embed(["word " * 254])[0])
    assert server.client().models.list().data[0].max_model_len == 256


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        *(("embeddings", {"input": bad}, "input") for bad in (None, [], [[]], ["a", 1], [True], {"a": 1})),
        ("embeddings", {"input": ["a"] * 2049}, "2048 is the most"),
        ("embeddings", {"input": [10**30]}, "out of range"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "no named prompts"),
        ("rerank", {"query": "a", "documents": ["b"]}, "/v1/embeddings"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "/v1/embeddings"),
    ],
)
def test_bad_requests_are_named(server, route, body, message):
    status, reply = post(server, route, **body)
    assert status == 400 and message in reply["error"]["message"]


def test_a_request_holds_a_place_in_the_queue_until_its_client_leaves(server):
    before = server.metrics()["prompt_tokens_total"]
    with contextlib.closing(server.send("/v1/embeddings", {"input": TEXTS[2:3] * 2000})):
        server.wait_for(waiting_sequences=1)
        assert post(server, "embeddings", input="a")[0] == 429
    server.wait_for(waiting_sequences=0)
    assert server.metrics()["prompt_tokens_total"] - before < 200 * 2000
    assert post(server, "embeddings", input="a")[0] == 200


def test_reranking(reranker_path, reranker):
    scores = reranker.rerank(QUERY, TEXTS).tolist()
    with serving(reranker_path, "--device", "cpu", "-t", 1) as server:
        reply = post(server, "rerank", query=QUERY, documents=[*TEXTS[:3], {"text": TEXTS[3]}], top_n=2)[1]
        assert reply["results"] == [{"index": index, "relevance_score": scores[index]} for index in (1, 0)]
        reply = post(server, "rerank", query=QUERY, documents=TEXTS[:2], return_documents=True)[1]
        assert reply["results"][0]["document"] == {"text": TEXTS[1]}
        reply = post(server, "rerank", query=QUERY, texts=TEXTS, top_n=1, return_text=True)[1]
        assert reply == [{"index": 1, "score": scores[1], "text": TEXTS[1]}]
        long = {"query": QUERY, "documents": ["word " * 600]}
        assert [post(server, "rerank", **long, truncate=truncate)[0] for truncate in (False, True)] == [400, 200]
        for bad in ({"documents": TEXTS}, {"query": QUERY, "documents": "a"}, {"query": QUERY, "documents": [[1]]}):
            assert post(server, "rerank", **bad)[0] == 400
        assert "/v1/rerank" in post(server, "embeddings", input="a")[1]["error"]["message"]


@pytest.mark.parametrize(("metadata", "status"), [({}, 400), ({"qwen3.pooling_type": 3}, 200)])
def test_a_decoder_always_generates_and_embeds_if_it_is_meant_to(tmp_path, metadata, status):
    with serving(random_model(tmp_path / "model.gguf", "qwen3", metadata), "-t", 1) as server:
        assert post(server, "embeddings", input="a")[0] == status
        assert post(server, "completions", prompt="a", max_tokens=3)[1]["usage"]["completion_tokens"] == 3


def test_a_query_counts_again_with_each_document(reranker, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_TOKENS", 1000)
    body = encoding.RerankBody(query="why " * 200, documents=["a"] * 5)
    with pytest.raises(QcandleError, match="more than 1000 tokens"):
        body.prepare(ServedModel("name", reranker._loaded, {}))


def test_ollamas_routes(server, model):
    with server.ollama() as client:
        np.testing.assert_array_equal(client.embed("any", TEXTS).embeddings, model.embed(TEXTS))
        assert np.linalg.norm(client.embed("any", QUERY, dimensions=8).embeddings) == pytest.approx(1)
        assert client.embed("any", "tea " * 999).prompt_eval_count == 256 and not client.embed("any", "").embeddings
        np.testing.assert_array_equal(client.embeddings("any", QUERY).embedding, model.embed([QUERY], None, False)[0])
        assert client.show("any").capabilities == ["embedding"]
    assert server.post("/api/embed", input="tea " * 999, truncate=False)[0] == 400
