"""Refuses a prompt that is far too long, at a cost that follows the context and not the request.

Ever longer beginnings of it are tokenized until one has over twice the context's tokens. The margin covers any
difference between a beginning alone and within the whole, so no prompt that fits is refused.
"""

import contextlib
from typing import Any

from qcandle.base.errors import ContextError, QcandleError
from qcandle.tasks.generation.generator import Generator

_FIRST_CHARACTERS, _FIRST_MESSAGES = 1 << 16, 256


class _FarTooLongError(ContextError):
    def __str__(self) -> str:
        return super().__str__().replace("has ", "has at least ", 1)


def check_prompt(prompt: object, generator: Generator) -> None:
    """For text or token ids. One that passes may still be too long."""
    context = generator.engine.context
    if isinstance(prompt, list) and len(prompt) > context:
        raise ContextError(len(prompt), context)
    size = max(_FIRST_CHARACTERS, 2 * context + 1)
    while isinstance(prompt, str) and size < len(prompt):
        if (tokens := len(generator.tokenizer.encode(prompt[:size]))) > 2 * context:
            raise _FarTooLongError(tokens, context)
        size *= 2


def checked_render(messages: list[Any], tools: list[Any], generator: Generator) -> str:
    """The text of a chat's prompt, once its beginnings have passed `check_prompt`."""
    count = _FIRST_MESSAGES
    while 2 * count < len(messages):
        beginning = ""
        with contextlib.suppress(QcandleError):  # a template may refuse a chat that ends here
            beginning = generator.template.render(messages[:count], tools)
        check_prompt(beginning, generator)
        count *= 2
    text = generator.template.render(messages, tools)
    check_prompt(text, generator)
    return text
