"""How well each document answers a query, by a model that reads the two together: a cross-encoder."""

from collections.abc import Generator, Iterable, Iterator

from qcandle.base.errors import QcandleError
from qcandle.tasks.encoding import Encoder, Input, checked_texts


class Reranker(Encoder):
    def rerank(self, query: str, documents: Iterable[str]) -> Iterator[float]:
        if not isinstance(query, str):
            raise QcandleError(f"The query is {type(query).__name__}, and rerank takes only str.")
        return self.scores(self._warning_once(self.inputs(query, checked_texts(documents, "rerank"))))

    def inputs(self, query: str, documents: Iterable[str]) -> Iterator[Input]:
        """Control tokens in either text stay text, so that a document cannot pose as part of the query."""
        return (self._in_template if self._settings.rerank_template else self._paired)(query, documents)

    def scores(self, inputs: Iterable[Input]) -> Generator[float, None, None]:
        """Logits. A causal model has one for "yes" and one for "no", and their difference is the log-odds."""
        causal = self._engine.causal
        for logits in self._pooled(inputs, "last" if causal else "cls"):
            yield float(logits[0] - logits[1] if causal and len(logits) == 2 else logits[0])

    def _paired(self, query: str, documents: Iterable[str]) -> Iterator[Input]:
        """The longer text is cut first, as by transformers' `longest_first`."""
        middle, whole_query = self._closing * (1 + self._settings.two_separators), self._encode(query, False)
        room = self._room(self._opening + middle + self._closing)
        for document in documents:
            second = self._encode(document, False)
            half = (room + (len(whole_query) > len(second))) // 2
            first = whole_query[: max(half, room - len(second))]
            start, cut = self._opening + first + middle, len(whole_query) + len(second) > room
            yield Input(start + second[: room - len(first)] + self._closing, cut, len(start))

    def _in_template(self, query: str, documents: Iterable[str]) -> Iterator[Input]:
        """What follows the document asks for the verdict, so it is never cut."""
        before, _, rest = self._settings.rerank_template.partition("{query}")
        between, found, after = rest.partition("{document}")
        if not found:
            raise QcandleError("The model's rerank template lacks {query} and then {document}. Convert it again.")
        start, end = (self._tokenizer.encode(part, add_special=False) for part in (before, after))
        fixed = max((index + 1 for index, id in enumerate(start) if id in self._tokenizer.control_ids), default=0)
        lead, room = self._tokenizer.decode(start[fixed:]), self._room(start[:fixed] + end)
        for document in documents:
            ids = self._encode(lead + query + between + document, False)
            yield Input(start[:fixed] + ids[:room] + end, len(ids) > room)

    def _room(self, fixed: list[int]) -> int:
        if len(fixed) >= self.max_length:
            raise QcandleError(f"A context of {self.max_length} tokens leaves no room for the texts. Raise --context.")
        return self.max_length - len(fixed)
