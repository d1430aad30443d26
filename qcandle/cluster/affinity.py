"""The key by which the requests that share a prefix go to one replica."""

from collections.abc import Iterator, Mapping
from typing import Any

from qcandle.base import cache

PROMPT_START = 256
"""Characters, or token ids, of a raw prompt that count."""

_INSTRUCTIONS = ("system", "developer")


def conversation_key(fields: Mapping[str, Any]) -> str | None:
    """The same for every turn of a conversation: it covers the text up to the end of the user's first message.

    `fields` are a request's, in any of the protocols, and are not yet checked.
    """
    if isinstance(given := fields.get("prompt_cache_key"), str) and given:
        return cache.digest(given)
    turns = fields.get("messages", fields.get("input"))
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if isinstance(turns, list):
        texts = [*_texts(fields.get("system")), *_texts(fields.get("instructions"))]
        for turn in turns:
            if not isinstance(turn, dict):
                return None
            texts += _texts(turn.get("content"))
            if turn.get("role") not in _INSTRUCTIONS:
                break
        return cache.digest(*texts)
    prompt = fields.get("prompt")
    return cache.digest(str(prompt[:PROMPT_START])) if isinstance(prompt, str | list) else None


def _texts(content: Any) -> Iterator[str]:
    """Clients send one message as a string or as parts, and move their cache markers from turn to turn."""
    for part in content if isinstance(content, list) else [content]:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            yield text
