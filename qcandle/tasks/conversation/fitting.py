"""Fits a conversation into the context."""

import bisect
from collections.abc import Callable, Sequence

from qcandle.base.report import log
from qcandle.tasks.conversation.prompts import Prompt
from qcandle.text.messages import Message


def fitted(
    messages: Sequence[Message], encode: Callable[[Sequence[Message]], Prompt], context: int, max_tokens: int | None
) -> Prompt:
    """The prompt, without as many of the oldest turns as it takes to leave room for an answer.

    System messages at the start and the last turn always stay, so the result may still be too long.
    """
    prompt = encode(messages)
    stride = max(1, context // 4)
    excess = len(prompt.tokens) + min(512 if max_tokens is None else max_tokens, stride) - context
    roles = [message["role"] for message in messages]
    head = next((index for index, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    cuts = [index for index, role in enumerate(roles) if role == "user" and index > head]
    if excess <= 0 or not cuts:
        return prompt

    def shortened(cut: int) -> Prompt:
        return encode([*messages[:head], *messages[cut:]])

    # Whole strides are dropped, so the cut stays where it is for several turns and their cache stays valid.
    length = len(prompt.tokens) - -(-excess // stride) * stride
    cut = cuts[min(bisect.bisect_left(cuts, True, key=lambda cut: len(shortened(cut).tokens) <= length), len(cuts) - 1)]
    prompt = shortened(cut)
    if len(prompt.tokens) <= context:
        log.warning("Dropped the oldest %d messages to fit the context of %d tokens.", cut - head, context)
    return prompt
