"""`/api/embed`, and the older `/api/embeddings`."""

from qcandle.base.checks import checked_number
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import List
from qcandle.server.protocols.encoding import EncodingBody, check_count, embedder_of, steps
from qcandle.server.protocols.ollama.base import OllamaBody, Timer
from qcandle.server.protocols.work import Output, Work, encode


class EmbedBody(OllamaBody, EncodingBody):
    """Its vectors are always normalized."""

    input: str | List[str] = []
    truncate: bool = True
    dimensions: int = 0

    def work(self, model: ServedModel) -> Work:
        embedder, timer = embedder_of(model, "/api/chat"), Timer(model)
        if texts := [self.input] if self.input and isinstance(self.input, str) else list(self.input):
            check_count("input", texts)
        dimensions = checked_number("dimensions", self.dimensions or None, int, 1, embedder.width, optional=True)
        inputs = self._fitting("input", embedder, embedder.inputs(texts))
        vectors = (encode(each.tolist()) for each in embedder.vectors(inputs, normalize=True, dimensions=dimensions))

        def answer(results: list[str]) -> Output:
            envelope = {"model": model.name, "prompt_eval_count": sum(len(each.ids) for each in inputs)}
            return Output(f'{encode(envelope | timer.durations())[:-1]},"embeddings":[{",".join(results)}]}}'.encode())

        return steps(embedder.batches(inputs), vectors, answer)


class EmbeddingsBody(OllamaBody, EncodingBody):
    """Its vector is never normalized."""

    prompt: str = ""
    truncate: bool = True

    def work(self, model: ServedModel) -> Work:
        embedder = embedder_of(model, "/api/chat")
        inputs = self._fitting("prompt", embedder, embedder.inputs([self.prompt] if self.prompt else []))
        vectors = embedder.vectors(inputs, normalize=False)
        return steps(
            embedder.batches(inputs), vectors, lambda done: Output.of({"embedding": done and done[0].tolist()})
        )
