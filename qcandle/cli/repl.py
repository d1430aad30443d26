"""Reads messages from a terminal, with line editing, history and several lines."""

import os
import re
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from qcandle.base import cache
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.cli.session import HELP, Session

QUOTES = '"""'


def converse(session: Session) -> None:
    editor: PromptSession[str] = PromptSession(
        [("bold ansigreen", ">>> ")],
        multiline=True,
        prompt_continuation="... ",
        key_bindings=_keys(),
        history=_history(),
        completer=WordCompleter([usage.split()[0] for usage in HELP], sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    while True:
        line = None
        try:
            line = editor.prompt()
            if line.rstrip() in ("/exit", "/quit", "/bye"):
                return
            if re.match(r"/[a-z?]*(\s|$)", line):  # a path such as /etc/hosts is text
                session.command(line)
            elif text := _unquoted(line):
                session.ask(text)
        except EOFError:
            return
        except KeyboardInterrupt:
            log.info("Ctrl-D or /exit leaves." if line is None else "\nStopped.")
        except QcandleError as error:
            log.error("%s", error)
        print(file=sys.stderr)


def _unquoted(line: str) -> str:
    text = line.strip()
    return text[3:-3].strip("\n") if text.startswith(QUOTES) and text[3:].endswith(QUOTES) else text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif buffer.text.startswith(QUOTES) and QUOTES not in buffer.text[3:]:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _history() -> History:
    path = cache.folder() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
