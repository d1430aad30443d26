"""The errors that bad input causes."""

import contextlib
from collections.abc import Iterator


class QcandleError(Exception):
    """Base of every error that bad input causes. Its message gives the cause and the remedy."""

    def __reduce__(self) -> tuple:
        """So that it can cross to another process, whatever arguments its class takes."""
        return _restored, (type(self), self.args), self.__dict__


def _restored(kind: type[QcandleError], arguments: tuple) -> QcandleError:
    return kind.__new__(kind, *arguments)


class SettingError(QcandleError):
    """An error that one named setting or request field causes."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} {problem}")
        self.name = name


class ContextError(QcandleError):
    """More tokens than the context holds."""

    def __init__(self, tokens: int, context: int) -> None:
        super().__init__(
            f"The text has {tokens} tokens but the context holds {context}. Shorten it, or raise --context."
        )
        self.tokens, self.context = tokens, context


class NonFiniteError(QcandleError):
    """The model produced NaN or infinity."""

    def __init__(self) -> None:
        super().__init__(
            "The model produced non-finite logits: its weights are damaged, or its keys and values exceed the "
            "float16 range of the cache. Download or convert it again."
        )


class OutOfMemoryError(QcandleError):
    """The state of one request, such as its KV cache, does not fit in memory. Other requests are not affected."""


class UnavailableError(QcandleError):
    """A worker that the model needs has stopped, or cannot start. The request is not at fault."""


class StateLostError(UnavailableError):
    """A stage has stopped, and the state of every sequence went with it."""


@contextlib.contextmanager
def naming(item: str | None) -> Iterator[None]:
    """An error within says which item of a batch caused it. It stays the same kind of error."""
    try:
        yield
    except QcandleError as error:
        if item is None:
            raise
        named = type(error).__new__(type(error), f"{item}: {error.args[0]}")  # the items may share one error
        named.__dict__ |= error.__dict__
        raise named from None
