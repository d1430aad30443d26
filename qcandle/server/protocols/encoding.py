"""`/v1/embeddings` and `/v1/rerank`."""

import base64
import contextlib
from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from qcandle.base.checks import checked_number
from qcandle.base.errors import ContextError, QcandleError, SettingError
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import Body, List, Part
from qcandle.server.protocols.work import Json, Output, Steps, Work, encode
from qcandle.tasks.embedding import Embedder
from qcandle.tasks.encoding import Encoder, Input

MOST_INPUTS = 2048  # as at OpenAI
MOST_TOKENS = 1 << 20  # a query counts again with each document, so the body's size does not bound them

_Ids = Annotated[List[int], Field(min_length=1)]


class _TooLongError(ContextError):
    def __init__(self, name: str, limit: int) -> None:
        QcandleError.__init__(self, f"{name} needs more than the model's {limit} tokens. Split it, or set truncate.")


class EncodingBody(Body):
    truncate: bool = False

    def _fitting(self, name: str, encoder: Encoder, inputs: Iterable[Input]) -> list[Input]:
        fitting, tokens = list[Input](), 0
        for each in inputs:
            if each.cut and not self.truncate:
                raise _TooLongError(f"{name}[{len(fitting)}]", encoder.max_length)
            if (tokens := tokens + len(each.ids)) > MOST_TOKENS:
                raise SettingError(name, f"has more than {MOST_TOKENS} tokens in all. Send several requests.")
            fitting.append(each)
        return fitting


def embedder_of(model: ServedModel, chat_route: str) -> Embedder:
    if model.loaded.generates:  # no client may make the server hold its weights twice
        raise QcandleError(
            f"{model.name} is a language model, so use {chat_route}. Serve an embedding model for this "
            "route, or get its vectors from `qcandle embed`."
        )
    return model.loaded.embedder


class EmbeddingsBody(EncodingBody):
    input: str | _Ids | List[str | _Ids]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None

    def prepare(self, model: ServedModel) -> Work:
        embedder, given = embedder_of(model, "/v1/chat/completions"), self.input
        texts: Any = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        check_count("input", texts)
        dimensions = checked_number("dimensions", self.dimensions, int, 1, embedder.width, optional=True)
        inputs = self._fitting("input", embedder, embedder.inputs(texts, self.prompt_name))
        as_floats = self.encoding_format == "float"

        def entries() -> Generator[str, None, None]:
            for index, vector in enumerate(embedder.vectors(inputs, dimensions=dimensions)):
                values = vector.tolist() if as_floats else base64.b64encode(vector.astype("<f4").tobytes()).decode()
                yield encode({"object": "embedding", "index": index, "embedding": values})

        def answer(results: list[str]) -> Output:  # encoding them all at once would hold the GIL for seconds
            return Output(f'{encode(_envelope(model, inputs))[:-1]},"data":[{",".join(results)}]}}'.encode())

        return steps(embedder.batches(inputs), entries(), answer)


class Document(Part):
    model_config = ConfigDict(extra="forbid")

    text: str


class RerankBody(EncodingBody):
    """Jina's form, or with `texts` in place of `documents`, that of Text Embeddings Inference."""

    query: str
    documents: List[str | Document] = []
    texts: List[str | Document] | None = None
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False
    return_text: bool = False

    def prepare(self, model: ServedModel) -> Work:
        reranker, plain = model.loaded.reranker, self.texts is not None
        name, echo, top = (
            "texts" if plain else "documents",
            self.return_text if plain else self.return_documents,
            self.top_n,
        )
        documents = [each if isinstance(each, str) else each.text for each in getattr(self, name)]
        check_count(name, documents)
        inputs = self._fitting(name, reranker, reranker.inputs(self.query, documents))

        def answer(scores: list[float]) -> Output:
            best = sorted(range(len(scores)), key=lambda index: -scores[index])[:top]
            texts = {index: {"text": documents[index]} if echo else {} for index in best}
            if plain:
                return Output.of([{"index": index, "score": scores[index]} | texts[index] for index in best])
            results = [
                {"index": i, "relevance_score": scores[i]} | ({"document": texts[i]} if echo else {}) for i in best
            ]
            return Output.of(_envelope(model, inputs) | {"results": results})

        return steps(reranker.batches(inputs), reranker.scores(inputs), answer)


def steps(
    batches: Iterable[list[Input]], results: Generator[Any, None, None], answer: Callable[[list[Any]], Output]
) -> Steps:
    """`results` has one for each input, computed a batch at a time as it is read."""
    done = list[Any]()
    with contextlib.closing(results):
        for batch in batches:
            done += islice(results, len(batch))
            yield sum(len(each.ids) for each in batch)
    yield answer(done)


def check_count(name: str, items: list[Any]) -> None:
    if not items:
        raise SettingError(name, "must be a list with something in it.")
    if len(items) > MOST_INPUTS:
        raise SettingError(name, f"has {len(items)} items, and {MOST_INPUTS} is the most. Send several requests.")


def _envelope(model: ServedModel, inputs: list[Input]) -> Json:
    tokens = sum(len(each.ids) for each in inputs)
    return {"object": "list", "model": model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
