"""The requests of `/v1/embeddings` and `/v1/rerank`, and the bodies of their replies."""

import base64
import json
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any

from qcandle.base.checks import checked_number
from qcandle.base.errors import ContextError, QcandleError, SettingError
from qcandle.server.requests import Body, optional_field, parse_body
from qcandle.tasks.embedding import Embedder
from qcandle.tasks.encoding import Encoder, Input
from qcandle.tasks.reranking import Reranker

MOST_INPUTS = 2048  # as at OpenAI
MOST_TOKENS = 1 << 20  # a query counts again with each document, so the body's size does not bound them

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class _TooLongError(ContextError):
    def __init__(self, name: str, limit: int) -> None:
        QcandleError.__init__(self, f"{name} needs more than the model's {limit} tokens. Split it, or set truncate.")


@dataclass
class Work:
    batches: list[list[Input]]  # each is one step of the model
    results: Generator[Any, None, None]  # one for each input, computed as it is read
    reply: Callable[[list[Any]], str]


def parse_embeddings(content: bytes, embedder: Embedder, model: str) -> Work:
    body = parse_body(content)
    texts: Any = body.get("input")
    form = optional_field(body, "encoding_format", str, "float")
    texts = [texts] if isinstance(texts, str) or _is_ids(texts) else texts
    _check_list("input", texts, "a string, a list of token ids, or a list of either", _is_ids)
    if form not in ("float", "base64"):
        raise SettingError("encoding_format", f"must be float or base64, not {form!r:.40}.")
    dimensions = checked_number("dimensions", body.get("dimensions"), int, 1, embedder.width, optional=True)
    inputs = _fitting(body, "input", embedder, embedder.inputs(texts, optional_field(body, "prompt_name", str)))

    def entries() -> Generator[str, None, None]:
        for index, vector in enumerate(embedder.vectors(inputs, dimensions=dimensions)):
            values = vector.tolist() if form == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()
            yield _encode({"object": "embedding", "index": index, "embedding": values})

    def reply(results: list[str]) -> str:  # encoding them all at once would hold the GIL for seconds
        return f'{_encode(_envelope(model, inputs))[:-1]},"data":[{",".join(results)}]}}'

    return Work(list(embedder.batches(inputs)), entries(), reply)


def parse_rerank(content: bytes, reranker: Reranker, model: str) -> Work:
    """Jina's form, or with `texts` in place of `documents`, that of Text Embeddings Inference."""
    body = parse_body(content)
    name = "texts" if "texts" in body else "documents"
    if (query := optional_field(body, "query", str)) is None:
        raise SettingError("query", "must be a string.")
    documents: Any = body.get(name)
    if isinstance(documents, list):
        documents = [each["text"] if isinstance(each, dict) and each.keys() == {"text"} else each for each in documents]
    _check_list(name, documents, 'a list of strings, or of {"text": ...}')
    top = checked_number("top_n", body.get("top_n"), int, 1, optional=True)
    echo = optional_field(body, "return_text" if name == "texts" else "return_documents", bool, False)
    inputs = _fitting(body, name, reranker, reranker.inputs(query, documents))

    def reply(scores: list[float]) -> str:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[:top]
        texts = {index: {"text": documents[index]} if echo else {} for index in best}
        if name == "texts":
            return _encode([{"index": index, "score": scores[index]} | texts[index] for index in best])
        results = [{"index": i, "relevance_score": scores[i]} | ({"document": texts[i]} if echo else {}) for i in best]
        return _encode(_envelope(model, inputs) | {"results": results})

    return Work(list(reranker.batches(inputs)), reranker.scores(inputs), reply)


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(id) is int for id in value)


def _check_list(name: str, items: Any, wanted: str, also: Callable[[object], bool] = lambda item: False) -> None:
    if not (isinstance(items, list) and items and all(isinstance(item, str) or also(item) for item in items)):
        raise SettingError(name, f"must be {wanted}, and not an empty list.")
    if len(items) > MOST_INPUTS:
        raise SettingError(name, f"has {len(items)} items, and {MOST_INPUTS} is the most. Send several requests.")


def _fitting(body: Body, name: str, encoder: Encoder, inputs: Iterable[Input]) -> list[Input]:
    truncate, fitting = optional_field(body, "truncate", bool, False), list[Input]()
    tokens = 0
    for each in inputs:
        if each.cut and not truncate:
            raise _TooLongError(f"{name}[{len(fitting)}]", encoder.max_length)
        if (tokens := tokens + len(each.ids)) > MOST_TOKENS:
            raise SettingError(name, f"has more than {MOST_TOKENS} tokens in all. Send several requests.")
        fitting.append(each)
    return fitting


def _envelope(model: str, inputs: list[Input]) -> Body:
    tokens = sum(len(each.ids) for each in inputs)
    return {"object": "list", "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
