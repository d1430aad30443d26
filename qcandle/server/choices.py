"""A job's output as one of OpenAI's choices, in pieces or whole."""

import functools
from abc import ABC, abstractmethod
from typing import Any

from qcandle.server.tools import CallParser
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.result import Logprob
from qcandle.tasks.generation.thinking import ThinkingSplitter
from qcandle.text.tokenizer import Tokenizer


class Choice(ABC):
    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job, self.closed = job, False
        self._reported = 0  # log-probabilities
        self._bytes = functools.cache(lambda token: tokenizer.token_bytes(token, special=True))

    @property
    def unread_logprobs(self) -> int:
        return len(self.job.logprobs) - self._reported

    def read(self, stream: bool) -> dict[str, Any] | None:
        """What is new since the last call, if anything. Read once, after the job is done, it is the whole choice."""
        job, done = self.job, self.job.done  # first, since the job runs on in another thread
        text = "".join(job.pieces.popleft() for _ in range(len(job.pieces)))
        if self.closed or not (text or done):
            return None
        self.closed, logprobs = done, job.logprobs[self._reported :]
        self._reported += len(logprobs)
        choice = {"finish_reason": job.result().finish_reason if done else None} | self._content(text, done, stream)
        return choice | {"logprobs": self._logprobs(logprobs) if logprobs else None}

    @abstractmethod
    def _content(self, text: str, final: bool, stream: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _logprobs(self, entries: list[Logprob]) -> dict[str, Any]: ...

    def _spelling(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")


class TextChoice(Choice):
    def __init__(self, job: Job, tokenizer: Tokenizer, echo: str) -> None:
        super().__init__(job, tokenizer)
        self._echo, self._offset, self._decoder = echo, 0, tokenizer.decoder()

    def _content(self, text: str, final: bool, stream: bool) -> dict[str, Any]:
        text, self._echo = self._echo + text, ""
        return {"text": text}

    def _logprobs(self, entries: list[Logprob]) -> dict[str, Any]:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._decoder.feed(entry.token))
        return {
            "tokens": [self._spelling(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{self._spelling(token): value for token, value in e.top.items()} for e in entries],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    def __init__(self, job: Job, tokenizer: Tokenizer, parser: CallParser | None, parallel: bool) -> None:
        super().__init__(job, tokenizer)
        self._thinking, self._parser, self._parallel = ThinkingSplitter.of(job, tokenizer), parser, parallel
        self._introduced = False

    def _content(self, text: str, final: bool, stream: bool) -> dict[str, Any]:
        thinking, content = self._thinking.feed(text, final)
        message: dict[str, Any] = {} if self._introduced else {"role": "assistant"}
        message["content"] = self._parser.feed(content, final) if self._parser else content
        self._introduced = True
        if thinking:
            message["reasoning_content"] = thinking
        choice: dict[str, Any] = {"delta" if stream else "message": message}
        if self._parser and (calls := self._parser.calls[: None if self._parallel else 1]):
            message["content"] = message["content"] or None
            message["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)] if stream else calls
            choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, entries: list[Logprob]) -> dict[str, Any]:
        def describe(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._spelling(token), "logprob": logprob, "bytes": tuple(self._bytes(token))}

        return {
            "content": [
                describe(entry.token, entry.logprob) | {"top_logprobs": [describe(*pair) for pair in entry.top.items()]}
                for entry in entries
            ]
        }
