"""Requests to replies."""

import functools
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from qcandle.base import forking
from qcandle.base.errors import SettingError
from qcandle.loaders.model_file import Metadata
from qcandle.tasks.conversation import lengths
from qcandle.tasks.conversation.infill import Infill
from qcandle.tasks.conversation.reply import Reply, changes
from qcandle.tasks.conversation.request import ChatRequest, TextRequest
from qcandle.tasks.generation.events import Event
from qcandle.tasks.generation.generator import Generator
from qcandle.tasks.generation.guide import Guide

if TYPE_CHECKING:
    from qcandle.tasks.conversation.chat import Chat

_LONGEST_COUNTED = 1 << 18
"""`prompt` takes at least twice this many tokens, whatever the context."""


class Conversation:
    """Thread-safe. All but `run` may block, so an event loop calls the others in a thread."""

    def __init__(self, generator: Generator, metadata: Metadata) -> None:
        self._generator, self._metadata = generator, metadata
        self.defaults, self.tokenizer, self.driver = generator.defaults, generator.tokenizer, generator.driver
        self.context = generator.engine.context

    def replies(self, request: ChatRequest | TextRequest, n: int = 1) -> list[Reply]:
        """`n` replies to one prompt, with consecutive seeds. None has begun."""
        generator, settings = self._generator, request.settings
        guide: Callable[[], Guide | None]
        if isinstance(request, ChatRequest):
            prompt = self._chat.prompt(request, self.context)
            generator.check_length(ids := prompt.tokens)
            guide = self._chat.guides(request, prompt)
            make = functools.partial(generator.job_from_ids, reply=not request.continue_final_message)
        else:
            ids, guide = self._text_prompt(request, self.context), lambda: None
            if request.suffix:
                settings = replace(settings, stop_token_ids=(*settings.stop_token_ids, *self._infill.end_ids))
            if request.prompt_logprobs:
                generator.check_continues("scoring a prompt")
            make = functools.partial(generator.job_from_ids, scored_from=1 if request.prompt_logprobs else None)
        seeds = [None if settings.seed is None else settings.seed + copy for copy in range(n)]
        return [Reply(generator, make(ids, replace(settings, seed=seed), guide=guide()), ids) for seed in seeds]

    def prompt(self, request: ChatRequest | TextRequest) -> list[int]:
        """The tokens that the model would read. They need not fit the context."""
        limit = max(self.context, _LONGEST_COUNTED)
        if isinstance(request, TextRequest):
            return self._text_prompt(request, limit)
        return self._chat.prompt(request, self.context if request.truncate else limit).tokens

    def render(self, request: ChatRequest) -> str:
        """The text of the prompt."""
        return self._chat.prompt(request, self.context if request.truncate else None).text

    async def run(self, replies: Sequence[Reply], stream: bool = True) -> AsyncGenerator[list[tuple[int, Event]], None]:
        """Yields the new events, each with the index of its reply. Without `stream` it yields once, at the end.

        It raises the first error of any reply. Closing or cancelling it frees the slots.
        """
        async with aclosing(changes(self.driver, [reply.job for reply in replies], stream)) as waits:
            async for _ in waits:
                for reply in replies:
                    reply.job.pieces.clear()
                if events := [(index, event) for index, reply in enumerate(replies) for event in reply.read()]:
                    yield events

    def _text_prompt(self, request: TextRequest, limit: int) -> list[int]:
        for text in (request.prompt, request.suffix):
            lengths.check_prompt(text, self.tokenizer, limit)
        if not isinstance(request.suffix, str | None):
            raise SettingError("suffix", f"must be a string, not {request.suffix!r:.40}.")
        if not request.suffix:
            return self._generator.encode(request.prompt)
        prefix = request.prompt if isinstance(request.prompt, str) else self._generator.encode(request.prompt)
        return self._infill.prompt(prefix, request.suffix)

    @forking.cached_property
    def _infill(self) -> Infill:
        return Infill(self.tokenizer, self._metadata)

    @forking.cached_property
    def _chat(self) -> "Chat":
        from qcandle.tasks.conversation.chat import Chat

        self._generator.check_continues("chat")
        return Chat(self._generator)
