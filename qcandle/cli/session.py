"""A conversation in progress, and the slash commands that act on it."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from qcandle.api.conversation import ChatRequest, Completion, Conversation, SamplingSettings
from qcandle.base import atomic
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.text_files import json_value, read_text
from qcandle.cli import keyboard, streams
from qcandle.cli.options import SAMPLING
from qcandle.text import images

Messages = list[dict[str, Any]]

SETTABLE = ("max_tokens", *SAMPLING, "stop")

HELP = {
    "/help": "show this",
    "/clear": "start again, keeping the system prompt",
    "/system [TEXT]": "show or set the system prompt; /system off removes it",
    "/image FILE": "show a picture with the next message",
    "/retry": "answer the last message again",
    "/set [NAME VALUE]": "show or change a setting; the value default resets it",
    "/save FILE": "write the conversation as a JSON list of OpenAI messages",
    "/load FILE": "continue a saved conversation",
    "/stats": "show the last answer's speed and how full the context is",
    "/exit": "leave, as does Ctrl-D",
}
KEYS = 'For several lines press Alt-Enter, end a line with \\, or enclose them in """.\nCtrl-C stops an answer.'


class Session:
    def __init__(
        self, conversation: Conversation, changes: dict[str, Any], system: str | None, shown: Messages
    ) -> None:
        self._images = shown  # for the next question
        self._conversation, self._changes = conversation, changes
        self._messages: Messages = [{"role": "system", "content": system}] if system else []
        self._last: Completion | None = None

    def ask(self, question: str) -> Completion:
        shown, self._images = self._images, []
        content = [*shown, {"type": "text", "text": question}] if shown else question
        return self._answer([*self._messages, {"role": "user", "content": content}], self._settings())

    def command(self, line: str) -> None:
        name, argument = (*line.split(maxsplit=1), "")[:2]
        actions: dict[str, Callable[[str], object]] = {
            "/help": self._help,
            "/?": self._help,
            "/clear": self._clear,
            "/system": self._system,
            "/image": self._image,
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
        return self._conversation.defaults.updated(self._changes)

    def _request(self, messages: Messages, settings: SamplingSettings, truncate: bool = True) -> ChatRequest:
        return ChatRequest(messages, settings, truncate=truncate)

    def check_template(self) -> None:
        self._conversation.render(self._request([{"role": "user", "content": "Hello"}], self._settings()))

    @keyboard.echo_off()
    def _answer(self, messages: Messages, settings: SamplingSettings) -> Completion:
        """An error leaves the conversation as it was. After Ctrl-C it has as much of the answer as there is."""
        (reply,) = self._conversation.replies(self._request(messages, settings))
        job = reply.job
        write = streams.write_plain
        if sys.stdout.isatty() and not settings.constraint:
            from qcandle.cli.markdown import write_markdown as write
        try:
            with contextlib.closing(streams.pieces(reply)) as stream:
                write(stream)
        finally:
            if (result := job.so_far()).content or (job.done and not job.error):
                self._messages, self._last = [*messages, {"role": "assistant", "content": result.content}], result
        streams.note_limit(job.result(), self._conversation.context)
        return job.result()

    def _system_messages(self) -> Messages:
        return [message for message in self._messages[:1] if message["role"] == "system"]

    def _help(self, _: str) -> None:
        log.info("%s\n%s", "\n".join(f"  {usage:20}{summary}" for usage, summary in HELP.items()), KEYS)

    def _clear(self, _: str) -> None:
        self._messages, self._last, self._images = self._system_messages(), None, []
        log.info("Cleared the conversation.")

    def _system(self, text: str) -> None:
        current = self._system_messages()
        if text:
            self._messages[: len(current)] = [] if text == "off" else [{"role": "system", "content": text}]
            current = self._system_messages()
        log.info("%s", f"System prompt: {current[0]['content']}" if current else "There is no system prompt.")

    def _image(self, name: str) -> None:
        if not name.strip("'\""):
            raise QcandleError("/image needs a file, as in /image photo.jpg.")
        part = image_part(_path(name, "/image"))
        self._conversation.prompt(self._request([{"role": "user", "content": [part]}], self._settings()))  # fails now
        self._images.append(part)
        log.info("The image goes with your next message.")

    def _retry(self, _: str) -> None:
        turns = [index for index, message in enumerate(self._messages) if message["role"] == "user"]
        if not turns:
            raise QcandleError("There is nothing to retry. Send a message first.")
        self._answer(self._messages[: turns[-1] + 1], replace(self._settings(), seed=None))  # or it would not differ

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
        path = _path(name, "/save")
        if path.exists() and not _holds_messages(path):
            raise QcandleError(f"{path} exists and is not a saved conversation. Choose another name.")
        try:
            text = json.dumps(self._messages, indent=2, ensure_ascii=False) + "\n"
            atomic.write_bytes(path, text.encode(errors="replace"))
        except OSError as error:
            raise QcandleError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None
        log.info("Saved %d messages to %s.", len(self._messages), path)

    def _load(self, name: str) -> None:
        path = _path(name, "/load")
        messages = _read_messages(path)
        if any(message["role"] != "system" for message in messages):
            self._conversation.render(self._request(messages, self._settings(), truncate=False))
        self._messages, self._last = messages, None
        log.info("Loaded %d messages from %s.", len(messages), path)

    def _stats(self, _: str) -> None:
        if not self._last:
            raise QcandleError("There is no answer to report on. Send a message first.")
        used, context = self._last.prompt_tokens + self._last.completion_tokens, self._conversation.context
        log.info("%s\nContext: %d of %d tokens.", streams.timings(self._last), used, context)


def image_part(name: str | Path) -> dict[str, Any]:
    """It holds the file's bytes, so a saved conversation needs no other file."""
    from qcandle.tasks.images.decoding import Picture

    data = images.read_file(Path(name))
    Picture(data, str(name)).rgb()  # so that an error names the file
    return images.as_data_url(data, name)


def _path(name: str, command: str) -> Path:
    if not name.strip("'\""):
        raise QcandleError(f"{command} needs a file, as in {command} chat.json.")
    return Path(os.path.expanduser(name.strip("'\"")))


def _read_messages(path: Path) -> Messages:
    messages = json_value(read_text(path), path)
    if isinstance(messages, list) and all(isinstance(item, dict) and "role" in item for item in messages):
        return messages
    raise QcandleError(f'{path} is not a conversation. It should be a JSON list of {{"role": ..., "content": ...}}.')


def _holds_messages(path: Path) -> bool:
    with contextlib.suppress(QcandleError):
        return path.stat().st_size == 0 or (path.stat().st_size < 1 << 26 and _read_messages(path) is not None)
    return False
