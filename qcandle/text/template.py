"""Messages to a prompt."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qcandle.base import forking
from qcandle.base.errors import QcandleError
from qcandle.loaders.model_file import Metadata
from qcandle.text import images, template_files
from qcandle.text.masking import Masker
from qcandle.text.messages import Message, as_parts, prepare
from qcandle.text.tokenizer import Tokenizer

Tools = Sequence[Mapping[str, Any]] | None
_RESERVED = ("messages", "tools", "add_generation_prompt")
_PROBE = "7391"  # digits survive a template's filters


class ChatTemplate:
    """`template` is a built-in name or a file, and by default the model's own. `arguments` are its extra variables.

    A model whose own template is missing or broken raises nothing until a prompt is rendered.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        metadata: Metadata,
        template: str | os.PathLike[str] | None = None,
        arguments: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
    ) -> None:
        """`system_prompt` is for the chats that have none."""
        for name in _RESERVED:
            if name in (arguments or {}):
                raise QcandleError(f"The template argument '{name}' is set by the chat itself. Leave it out.")
        self._tokenizer, self._system_prompt = tokenizer, system_prompt
        self._templates = template_files.choose(metadata, template)
        vocabulary = tokenizer._vocabulary
        ids = {
            "bos": vocabulary.bos_id,
            "eos": vocabulary.eos_id,
            "unk": vocabulary.unknown_id,
            "pad": vocabulary.pad_id,
        }
        self._variables: dict[str, Any] = {"documents": None}
        self._variables |= {
            f"{name}_token": "" if id is None else tokenizer.decode([id], special=True) for name, id in ids.items()
        }
        self._variables |= arguments or {}
        self._masker = Masker(vocabulary.control)
        self._needs_parts: dict[str, bool] = {}  # by source
        self.image_reader: Callable[[], images.ImageReader] = images.no_reader  # whoever loads a model sets it

    @property
    def source(self) -> str:
        """The Jinja text. Of a model with a second template for tools, that one."""
        return self._source(with_tools=True)

    def render(self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = True) -> str:
        """The prompt as transformers renders it. Tokenize with `encode`, which keeps messages from forging turns."""
        return self._render(messages, tools, add_generation_prompt, masked=False)

    def encode(self, messages: Sequence[Message], tools: Tools = None, add_generation_prompt: bool = True) -> list[int]:
        """The prompt's ids. Control tokens inside messages and tools stay text, and at most one BOS leads."""
        render = functools.partial(self._render, tools=tools, add_generation_prompt=add_generation_prompt, masked=True)
        tokenize = functools.partial(self._tokenizer._encode, parse_special=True, unmask=self._masker.unmask)
        if images.has_images(messages):
            ids = images.encode(messages, self.image_reader(), render, tokenize)
        else:
            ids = tokenize(render(messages))
        bos = self._tokenizer.bos_id
        if bos is not None and self._tokenizer._vocabulary.add_bos:
            ids.insert(0, bos)
        leading = next((index for index, id in enumerate(ids) if id != bos), len(ids))
        return ids[max(0, leading - 1) :]

    def _source(self, with_tools: bool) -> str:
        source = (with_tools and self._templates.get("tool_use")) or self._templates.get("default")
        if not source:
            named = f" It has templates named {', '.join(self._templates)}." if self._templates else ""
            raise QcandleError(f"This model has no chat template. Pass {template_files.FLAG}.{named}")
        return source

    @forking.postpones
    def _render(self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool, masked: bool) -> str:
        from qcandle.text import sandbox

        if tools and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
            raise QcandleError('Tools must be a list like [{"type": "function", "function": {"name": ...}}].')
        source = self._source(with_tools=bool(tools))
        prepared = prepare(messages, source)
        if self._system_prompt and messages[0]["role"] not in ("system", "developer"):
            prepared = prepare([{"role": "system", "content": self._system_prompt}, *messages], source)
        if source not in self._needs_parts:
            probe = [{"role": "user", "content": _PROBE}]
            self._needs_parts[source] = not self._shows(source, probe) and self._shows(source, as_parts(probe))
        chat = {"messages": as_parts(prepared) if self._needs_parts[source] else prepared, "tools": tools or None}
        try:
            chat = self._masker.mask(chat) if masked else chat
        except RecursionError:
            raise QcandleError("The messages or tools are nested too deeply. Simplify them.") from None
        return sandbox.render(source, self._variables | chat | {"add_generation_prompt": add_generation_prompt})

    def _shows(self, source: str, probe: list[dict[str, Any]]) -> bool:
        """Templates of multimodal models, such as SmolVLM's, print nothing for a content that is a string."""
        from qcandle.text import sandbox

        with contextlib.suppress(QcandleError):
            chat = {"messages": probe, "tools": None, "add_generation_prompt": True}
            return _PROBE in sandbox.render(source, self._variables | chat)
        return False
