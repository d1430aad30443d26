"""The model of a conversation on a terminal, which `/model` can replace."""

import argparse
import os

from qcandle.api.conversation import ChatRequest, Conversation
from qcandle.cli import options
from qcandle.cli.listing import printable
from qcandle.loaders.locate import split_name

_OF_ONE_MODEL = ("lora", "draft", "tokenizer", "chat_template", "mmproj", "norm_eps", "rope_base")


class ChatModel:
    conversation: Conversation

    def __init__(self, args: argparse.Namespace, name: str) -> None:
        self._load(args, name)

    def _load(self, args: argparse.Namespace, name: str) -> None:
        self._loaded = options.load_model(args, name)
        self._loaded.generator.check_continues("chat")
        self._args, self.name, self.conversation = args, self._loaded.name, self._loaded.conversation
        self.location = os.path.abspath(name) if os.path.exists(split_name(name)[0]) else name

    def switch(self, name: str) -> None:
        """Only one model is in memory at a time. If the new one cannot chat, the old one is loaded again."""
        from qcandle.api import resolve

        resolve.open_model(name, threads=self._args.threads)  # downloads and converts
        previous = self._args, self.location
        general = {key: value for key, value in vars(self._args).items() if key not in _OF_ONE_MODEL}
        self.close()
        try:
            self._load(argparse.Namespace(**general), name)
            self.conversation.render(ChatRequest([{"role": "user", "content": "Hello"}], self.conversation.defaults))
        except BaseException:
            self.close()
            self._load(*previous)
            raise

    def others(self) -> str:
        from qcandle.api import library

        names = [printable(entry.name) for entry in library.entries() if entry.task == "chat"]
        return " /model NAME takes a file, a repository, or one of these:\n  " * bool(names) + "\n  ".join(names)

    def close(self) -> None:
        self._loaded.close()
