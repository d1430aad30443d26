"""Messages to a prompt."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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


Chat = tuple[list[dict[str, Any]], Tools]


@dataclass(frozen=True)
class Rendering:
    """What one caller changes about a prompt."""

    arguments: Mapping[str, Any] = field(default_factory=dict)
    rewrite: Callable[..., Chat] = lambda *chat: chat  # of the prepared, masked messages and tools
    finish: Callable[[str], str] = str  # of the masked prompt


_AS_IS = Rendering()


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
        _check_arguments(arguments or {}, _RESERVED)
        self.tokenizer, self._system_prompt = tokenizer, system_prompt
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
        self._needs: dict[str, tuple[bool, Tools]] = {}  # by source: content as parts, and what means no tools
        self.image_reader: Callable[[], images.ImageReader] = images.no_reader  # whoever loads a model sets it

    @property
    def source(self) -> str:
        """The Jinja text. Of a model with a second template for tools, that one."""
        return self.source_for(with_tools=True)

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        add_generation_prompt: bool = True,
        rendering: Rendering = _AS_IS,
    ) -> str:
        """The prompt as transformers renders it. Tokenize with `encode`, which keeps messages from forging turns."""
        return self._render(messages, tools, add_generation_prompt, rendering, masked=False)

    def encode(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        add_generation_prompt: bool = True,
        rendering: Rendering = _AS_IS,
    ) -> list[int]:
        """The prompt's ids. Control tokens inside messages and tools stay text, and at most one BOS leads."""
        render = functools.partial(
            self._render, tools=tools, add_generation_prompt=add_generation_prompt, rendering=rendering, masked=True
        )
        tokenize = functools.partial(
            self.tokenizer._encode,
            parse_special=True,
            unmask=self._masker.unmask,
            unmask_added=self._tag_masker.unmask,
            remember=True,
        )
        if images.has_images(messages):
            ids = images.encode(messages, self.image_reader(), render, tokenize)
        else:
            ids = tokenize(render(messages))
        bos = self.tokenizer.bos_id
        if bos is not None and self.tokenizer._vocabulary.add_bos:
            ids.insert(0, bos)
        leading = next((index for index, id in enumerate(ids) if id != bos), len(ids))
        return ids[max(0, leading - 1) :]

    def masked(self, text: str) -> str:
        return self._masker.mask(text)

    def unmasked(self, text: str) -> str:
        return self._tag_masker.unmask(self._masker.unmask(text))

    @forking.cached_property
    def _tag_masker(self) -> Masker:
        """Tags such as Qwen's <tool_call> are added tokens, but no control tokens."""
        sources, added = "".join(self._templates.values()), self.tokenizer._vocabulary.user_defined
        return Masker(
            [tag for tag in added if tag[:1] in "<[" and tag[-1:] in ">]" and (tag in sources or "tool" in tag)]
        )

    def source_for(self, with_tools: bool) -> str:
        source = (with_tools and self._templates.get("tool_use")) or self._templates.get("default")
        source = source or self._templates.get("tool_use")
        if not source:
            named = f" It has templates named {', '.join(self._templates)}." if self._templates else ""
            raise QcandleError(f"This model has no chat template. Pass {template_files.FLAG}.{named}")
        return source

    @forking.postpones
    def _render(
        self, messages: Sequence[Message], tools: Tools, add_generation_prompt: bool, rendering: Rendering, masked: bool
    ) -> str:
        from qcandle.text import sandbox

        if tools and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
            raise QcandleError('Tools must be a list like [{"type": "function", "function": {"name": ...}}].')
        _check_arguments(rendering.arguments, (*_RESERVED, "bos_token", "eos_token", "unk_token", "pad_token"))
        chat: Chat = prepare(messages, self.source_for(with_tools=bool(tools))), tools
        if self._system_prompt and messages[0]["role"] not in ("system", "developer"):
            chat[0].insert(0, {"role": "system", "content": self._system_prompt})
        try:
            chat, arguments = self._masked(*chat, rendering.arguments) if masked else (chat, rendering.arguments)
        except RecursionError:
            raise QcandleError("The messages or tools are nested too deeply. Simplify them.") from None
        prepared, tools = rendering.rewrite(*chat)
        source = self.source_for(with_tools=bool(tools))
        parts, no_tools = self._needs.get(source) or self._needs.setdefault(source, self._find_needs(source))
        variables: dict[str, Any] = {"messages": as_parts(prepared) if parts else prepared, "tools": tools or no_tools}
        variables |= {"add_generation_prompt": add_generation_prompt}
        return rendering.finish(sandbox.render(source, {**self._variables, **arguments, **variables}))

    def _masked(self, messages: list[dict[str, Any]], tools: Tools, arguments: Mapping[str, Any]) -> tuple[Chat, Any]:
        """With tools, tags are masked too, except in the system prompt, which may teach them, and in answers."""
        messages, tools, arguments = self._masker.mask([messages, tools, arguments])
        if tools or any(message["role"] == "tool" for message in messages):
            tools, mask = self._tag_masker.mask(tools), self._tag_masker.mask
            for message in messages:
                keys = {"system": (), "developer": (), "assistant": ("tool_calls",)}.get(message["role"], message)
                message |= {key: mask(message[key]) for key in keys if key in message}
        return (messages, tools), arguments

    def _find_needs(self, source: str) -> tuple[bool, Tools]:
        """SmolVLM's template prints nothing for a content that is a string, and Hermes's fails with no tools."""
        from qcandle.text import sandbox

        probe = [{"role": "user", "content": _PROBE}]
        needs: list[tuple[bool, Tools]] = [(False, None), (True, None), (False, [])]
        for parts, tools in needs:
            with contextlib.suppress(QcandleError):
                chat = {"messages": as_parts(probe) if parts else probe, "tools": tools, "add_generation_prompt": True}
                if _PROBE in sandbox.render(source, self._variables | chat):
                    return parts, tools
        return needs[0]


def _check_arguments(arguments: Mapping[str, Any], reserved: Sequence[str]) -> None:
    for name in reserved:
        if name in arguments:
            raise QcandleError(f"The template argument '{name}' is set by the chat itself. Leave it out.")
