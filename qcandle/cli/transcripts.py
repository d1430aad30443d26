"""Conversations on disk and on the screen: those that a user saves, and those that are saved after each turn."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from qcandle.base import atomic, cache
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.base.text_files import json_value, read_text
from qcandle.cli import streams
from qcandle.cli.listing import printable

Messages = list[dict[str, Any]]

KEPT = 100  # conversations that were saved by themselves
_SHOWN_LINES = 12  # of a message that is not an answer


def read(path: Path) -> Messages:
    return _read(path)["messages"]


def _read(path: Path) -> dict[str, Any]:
    """A list of messages, or an object that has them and the model's name."""
    stored = json_value(read_text(path), path)
    stored = stored if isinstance(stored, dict) else {"messages": stored}
    if isinstance(messages := stored.get("messages"), list) and all(
        isinstance(m, dict) and "role" in m for m in messages
    ):
        return stored
    raise QcandleError(f'{path} is not a conversation. It should be a JSON list of {{"role": ..., "content": ...}}.')


def save(path: Path, messages: Messages) -> None:
    if path.exists() and not _holds_messages(path):
        raise QcandleError(f"{path} exists and is not a saved conversation. Choose another name.")
    try:
        _write(path, messages)
    except OSError as error:
        raise QcandleError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None


def _write(path: Path, value: object) -> None:
    atomic.write_bytes(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="replace"))


def _holds_messages(path: Path) -> bool:
    with contextlib.suppress(QcandleError):
        size = path.stat().st_size
        return size == 0 or (size < 1 << 26 and _read(path).keys() == {"messages"})
    return False


class Autosave:
    """One conversation's file in the cache folder, where only its owner can read it."""

    def __init__(self) -> None:
        self._path, self._warned = cache.folder() / "chats" / f"{time.time_ns():020}-{os.getpid()}.json", False

    def write(self, model: str, messages: Messages) -> None:
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            _write(self._path, {"model": model, "messages": messages})
            for old in _autosaved()[:-KEPT]:
                old.unlink(missing_ok=True)
        except OSError as error:
            if not self._warned:
                log.warning("Cannot save the conversation for --resume: %s. /save FILE keeps it.", error)
            self._warned = True


def _autosaved() -> list[Path]:
    return sorted(cache.folder().glob("chats/[0-9]*-[0-9]*.json"), key=lambda path: (path.stat().st_mtime_ns, path))


def latest() -> tuple[str | None, Messages]:
    """The model and the messages of the conversation that was last saved by itself."""
    if not (paths := _autosaved()):
        raise QcandleError("There is no conversation to resume. Start one without --resume.")
    stored = _read(paths[-1])
    return stored.get("model"), stored["messages"]


def show(messages: Messages) -> None:
    for message in messages:
        text = _text(message.get("content"))
        if message["role"] == "assistant":
            streams.writer(markdown=True)(iter([("", text)]))
        else:
            lines = [printable(line[:500].expandtabs()) for line in text.splitlines()]
            if len(lines) > _SHOWN_LINES:
                lines[_SHOWN_LINES // 2 : -_SHOWN_LINES // 2] = [f"[{len(lines) - _SHOWN_LINES} more lines]"]
            mark = ">>>" if message["role"] == "user" else f"{printable(str(message['role']))}:"
            print(mark, "\n... ".join(lines), flush=True)
        if message["role"] != "user":
            print(file=sys.stderr)


def _text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(str(part.get("text", "[image]") if isinstance(part, dict) else part) for part in content)
    return str(content or "")
