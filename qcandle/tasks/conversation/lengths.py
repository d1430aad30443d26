"""Refuses a prompt that is far too long, at a cost that follows the context and not the request.

Ever longer beginnings of it are tokenized until one has over twice the context's tokens. The margin covers any
difference between a beginning alone and within the whole, so no prompt that fits is refused.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from qcandle.base.errors import ContextError, QcandleError
from qcandle.text import images
from qcandle.text.tokenizer import Tokenizer

_FIRST_CHARACTERS, _FIRST_MESSAGES = 1 << 16, 256


class _FarTooLongError(ContextError):
    def __str__(self) -> str:
        return super().__str__().replace("has ", "has at least ", 1)


def check_prompt(prompt: object, tokenizer: Tokenizer, context: int) -> None:
    """For text or token ids. One that passes may still be too long."""
    if isinstance(prompt, list) and len(prompt) > context:
        raise ContextError(len(prompt), context)
    size = max(_FIRST_CHARACTERS, 2 * context + 1)
    while isinstance(prompt, str) and size < len(prompt):
        if (tokens := len(tokenizer.encode(prompt[:size]))) > 2 * context:
            raise _FarTooLongError(tokens, context)
        size *= 2


def check_chat(
    messages: Sequence[Any], tools: Sequence[Any], render: Callable[[Any], str], tokenizer: Tokenizer, context: int
) -> None:
    if images.has_images(messages):  # their data is no text
        messages = images.replaced(messages, lambda part: {"type": "text", "text": ""})
    count = _FIRST_MESSAGES
    while 2 * count < len(messages):
        beginning = ""
        with contextlib.suppress(QcandleError):  # a template may refuse a chat that ends here
            beginning = render(messages[:count])
        check_prompt(beginning, tokenizer, context)
        count *= 2
    if count > _FIRST_MESSAGES or _is_large([messages, tools], max(_FIRST_CHARACTERS, 2 * context)):
        check_prompt(render(messages), tokenizer, context)


def _is_large(data: Any, characters: int) -> bool:
    stack = [data]
    while stack and characters > 0:
        value = stack.pop()
        characters -= len(value) if isinstance(value, str) else 1
        stack += (
            [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
        )
    return characters <= 0
