"""A conversation in progress, and the slash commands that act on it."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from qcandle.api import requests
from qcandle.api.conversation import ChatRequest, Completion, Conversation, SamplingSettings
from qcandle.base.errors import ContextError, QcandleError
from qcandle.base.report import log
from qcandle.cli import attachments, keyboard, streams, transcripts
from qcandle.cli.chat_model import ChatModel
from qcandle.cli.options import SAMPLING
from qcandle.cli.transcripts import Autosave, Messages

SETTABLE = ("max_tokens", *SAMPLING, "stop")

HELP = {
    "/help": "show this",
    "/clear": "start again, keeping the system prompt",
    "/system [TEXT]": "show or set the system prompt; /system off removes it",
    "/attach FILE": "send a text file or a picture with the next message",
    "/undo": "take back the attachments, or else the last message and its answer",
    "/retry": "answer the last message again",
    "/model [NAME]": "list the models, or go on with another",
    "/set [NAME VALUE]": "show or change a setting; the value default resets it",
    "/save FILE": "write the conversation as a JSON list of OpenAI messages",
    "/load FILE": "continue a saved conversation",
    "/stats": "show the last answer's speed and how full the context is",
    "/exit": "leave, as does Ctrl-D",
}
KEYS = 'For several lines press Alt-Enter, end a line with \\, or enclose them in """.\nCtrl-C stops an answer.'


class Session:
    """If it `saves`, that happens after every change."""

    def __init__(self, model: ChatModel, changes: dict[str, Any], messages: Messages, saves: bool) -> None:
        self.attached: Messages = []  # parts of the next question
        self._model, self._changes, self._messages = model, changes, messages
        self._autosave = Autosave() if saves else None
        self._last: Completion | None = None

    @property
    def _conversation(self) -> Conversation:
        return self._model.conversation

    def ask(self, question: str) -> Completion:
        content = [*self.attached, {"type": "text", "text": question}] if self.attached else question
        return self._answer([*self._messages, {"role": "user", "content": content}], self._settings())

    def _update(self, messages: Messages, last: Completion | None = None, new: bool = False) -> None:
        """A `new` conversation leaves the file of the one before it."""
        self._messages, self._last = messages, last
        self._autosave = self._autosave and (Autosave() if new else self._autosave)
        if self._autosave and any(message["role"] != "system" for message in messages):
            self._autosave.write(self._model.location, messages)

    def command(self, line: str) -> None:
        name, argument = (*line.split(maxsplit=1), "")[:2]
        actions: dict[str, Callable[[str], object]] = {
            "/help": self._help,
            "/?": self._help,
            "/clear": self._clear,
            "/system": self._system,
            "/attach": self._attach,
            "/image": self._attach,
            "/undo": self._undo,
            "/model": self._switch,
            "/retry": self._retry,
            "/set": self._set,
            "/save": self._save,
            "/load": self._load,
            "/stats": self._stats,
        }
        if name not in actions:
            raise QcandleError(f"There is no command {name}. /help lists them; a leading space sends it as text.")
        actions[name](argument.strip())

    def _settings(self) -> SamplingSettings:
        return requests.settings_of(self._changes, self._conversation.defaults)

    def _request(self, messages: Messages, settings: SamplingSettings, truncate: bool = True) -> ChatRequest:
        return requests.chat_request(messages, self._changes | {"truncate": truncate}, settings)

    def check_template(self) -> None:
        self._conversation.render(self._request([{"role": "user", "content": "Hello"}], self._settings()))

    @keyboard.echo_off()
    def _answer(self, messages: Messages, settings: SamplingSettings, retrying: bool = False) -> Completion:
        """An error leaves the conversation as it was. After Ctrl-C it has as much of the answer as there is."""
        (reply,) = self._conversation.replies(self._request(messages, settings))
        job = reply.job
        try:
            with contextlib.closing(streams.pieces(reply)) as stream:
                streams.writer(markdown=not settings.constraint)(stream)
        finally:
            if (result := job.so_far()).content or (job.done and not job.error):
                self.attached = self.attached if retrying else []
                self._update([*messages, {"role": "assistant", "content": result.content}], result)
        streams.note_limit(job.result(), self._conversation.context)
        return job.result()

    def _system_messages(self) -> Messages:
        return [message for message in self._messages[:1] if message["role"] == "system"]

    def _help(self, _: str) -> None:
        log.info("%s\n%s", "\n".join(f"  {usage:20}{summary}" for usage, summary in HELP.items()), KEYS)

    def _clear(self, _: str) -> None:
        self.attached = []
        self._update(self._system_messages(), new=True)
        log.info("Cleared the conversation.")

    def _system(self, text: str) -> None:
        current = self._system_messages()
        if text:
            system = [] if text == "off" else [{"role": "system", "content": text}]
            self._update([*system, *self._messages[len(current) :]], self._last)
            current = self._system_messages()
        log.info("%s", f"System prompt: {current[0]['content']}" if current else "There is no system prompt.")

    def _attach(self, name: str) -> None:
        parts = [*self.attached, attachments.file_part(_path(name, "/attach", "notes.txt"))]
        alone = [*self._system_messages(), {"role": "user", "content": parts}]
        tokens = len(self._conversation.prompt(self._request(alone, self._settings())))
        if tokens >= self._conversation.context:
            raise ContextError(tokens, self._conversation.context)
        self.attached = parts
        log.info("It goes with your next message, which has %d tokens so far.", tokens)

    def _last_question(self, verb: str) -> int:
        turns = [index for index, message in enumerate(self._messages) if message["role"] == "user"]
        if not turns:
            raise QcandleError(f"There is nothing to {verb}. Send a message first.")
        return turns[-1]

    def _undo(self, _: str) -> None:
        if self.attached:
            self.attached = []
            log.info("Took back the attachments.")
        else:
            self._update(self._messages[: self._last_question("undo")])
            log.info("Took back the last message and its answer.")

    def _retry(self, _: str) -> None:
        settings = replace(self._settings(), seed=None)  # or it would not differ
        self._answer(self._messages[: self._last_question("retry") + 1], settings, retrying=True)

    def _switch(self, name: str) -> None:
        if name:
            self._model.switch(name.strip("'\""))
            self._update(self._messages)
        log.info("Chatting with %s.%s", self._model.name, "" if name else self._model.others())

    def _set(self, argument: str) -> None:
        names: tuple[str, ...] = SETTABLE
        if argument:
            name, text = (*argument.replace("=", " ", 1).split(maxsplit=1), "", "")[:2]
            names = (name := name.lstrip("-").replace("-", "_"),)
            if name not in SETTABLE or not text:
                raise QcandleError(f"Use /set NAME VALUE, with one of: {', '.join(SETTABLE)}.")
            value: Any = None if text == "default" else text
            with contextlib.suppress(ValueError):
                value = text if name == "stop" and text[0] not in '["' and value else json.loads(text)
            self._conversation.defaults.updated({name: value})
            self._changes[name] = value
        settings = self._settings()
        log.info("%s", "\n".join(f"  {name:20}{json.dumps(getattr(settings, name))}" for name in names))

    def _save(self, name: str) -> None:
        transcripts.save(path := _path(name, "/save"), self._messages)
        log.info("Saved %d messages to %s.", len(self._messages), path)

    def _load(self, name: str) -> None:
        path = _path(name, "/load")
        messages = transcripts.read(path)
        if any(message["role"] != "system" for message in messages):
            self._conversation.render(self._request(messages, self._settings(), truncate=False))
        self._update(messages, new=True)
        transcripts.show(messages)
        log.info("Loaded %d messages from %s.", len(messages), path)

    def _stats(self, _: str) -> None:
        if not self._last:
            raise QcandleError("There is no answer to report on. Send a message first.")
        used, context = self._last.prompt_tokens + self._last.completion_tokens, self._conversation.context
        log.info("%s\nContext: %d of %d tokens.", streams.timings(self._last), used, context)


def _path(name: str, command: str, example: str = "chat.json") -> Path:
    if not name.strip("'\""):
        raise QcandleError(f"{command} needs a file, as in {command} {example}.")
    return Path(os.path.expanduser(name.strip("'\"")))
