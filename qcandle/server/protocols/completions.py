"""OpenAI's `/v1/completions`."""

from typing import Any, ClassVar

from qcandle.api.conversation import (
    Completion,
    Event,
    Logprob,
    Logprobs,
    PromptLogprobs,
    Reply,
    Text,
    TextRequest,
)
from qcandle.base.errors import SettingError
from qcandle.server.models import ServedModel
from qcandle.server.protocols.body import List
from qcandle.server.protocols.choices import MOST_CHOICES, ChoicesBody, ChoicesView
from qcandle.server.protocols.sampling import first
from qcandle.server.protocols.work import Generation, Json, Work

_DEFAULT_TOKENS = 16  # as at OpenAI


class CompletionBody(ChoicesBody):
    refused: ClassVar = {"best_of": (1,)}

    prompt: str | List[int] | List[str | List[int]]
    suffix: str = ""
    echo: bool = False
    logprobs: bool | int | None = None

    def prepare(self, model: ServedModel) -> Work:
        prompt: Any = self.prompt
        prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        if (choices := len(prompts) * self.n) > MOST_CHOICES:
            raise SettingError("prompt", f"and n ask for {choices} choices; {MOST_CHOICES} is the most.")
        if self.echo and self.suffix:
            raise SettingError("echo", "cannot be combined with suffix. Leave one out.")
        limit = first(self.token_limit, model.settings({}).max_tokens, _DEFAULT_TOKENS)
        settings = self.settings(model, max_tokens=limit, logprobs=self.logprobs)
        scored = self.echo and settings.logprobs is not None
        replies, echoes = list[Reply](), list[str]()
        for prompt in prompts:
            request = TextRequest(prompt, settings, suffix=self.suffix or None, prompt_logprobs=scored)
            replies += model.conversation.replies(request, self.n)
            if self.echo:
                echoes += [prompt if isinstance(prompt, str) else model.loaded.tokenizer.decode(prompt)] * self.n
        return Generation(replies, CompletionView(self, model, replies, echoes))


class CompletionView(ChoicesView):
    def __init__(self, body: CompletionBody, model: ServedModel, replies: list[Reply], echoes: list[str]) -> None:
        super().__init__(body, model, len(replies) // body.n, "cmpl-", "text_completion")
        self._echo, self._echoes = body.echo, dict(enumerate(echoes))
        self._first_tokens = [reply.prompt[0] for reply in replies]
        self._decoders, self._offsets = [self._tokenizer.decoder() for _ in replies], [0] * len(replies)

    def _choice(self, index: int, events: list[Event]) -> Json:
        text = self._echoes.pop(index, "") + "".join(event.text for event in events if isinstance(event, Text))
        entries: list[Logprob | None] = []
        for event in events:
            if isinstance(event, PromptLogprobs):
                entries += [None, *event.entries]  # nothing predicts the first token
            elif isinstance(event, Logprobs):
                entries += event.entries
            elif isinstance(event, Completion) and self._echo and event.end_logprob:
                entries.append(event.end_logprob)  # evaluation harnesses ask for one token, and drop the last entry
        return {"text": text, "logprobs": self._logprobs(index, entries) if entries else None}

    def _logprobs(self, index: int, entries: list[Logprob | None]) -> Json:
        tokens, offsets = [entry.token if entry else self._first_tokens[index] for entry in entries], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].feed(token))
        return {
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": [entry and entry.logprob for entry in entries],
            "top_logprobs": [entry and self._top(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*entry.top.items(), (entry.token, entry.logprob)):
            top.setdefault(self._spelling(token), logprob)  # of two tokens with one spelling, the likelier
        return top
