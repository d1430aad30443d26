"""Jinja as transformers sets it up for chat templates. Importing this module imports jinja2."""

import copy
import functools
import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qcandle.base.errors import QcandleError
from qcandle.text.template_files import FLAG

_CHANGES_LISTS = re.compile(r"append\b|pop\b")


class _Generation(Extension):
    """`{% generation %}` marks what a model is trained on. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Kimi K2's templates keep a queue of ids."""
        if attr in ("append", "pop") and type(obj) is list and all(isinstance(item, str) for item in obj):
            return True
        return super().is_safe_attribute(obj, attr, value)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    value = list(value) if isinstance(value, Iterator) else value  # what `map` gives
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise QcandleError(
        f"The chat template refuses these messages: {str(message).rstrip('.')}. Change them, or pass {FLAG}."
    )


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> tuple[jinja2.Template, bool]:
    """The template, and whether it reads `messages`."""
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    environment.filters["tojson"] = _tojson
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    tree = environment.parse(source)
    reads = any(name.name == "messages" and name.ctx == "load" for name in tree.find_all(nodes.Name))
    return environment.from_string(tree), reads


def render(source: str, variables: dict[str, Any]) -> str:
    if re.fullmatch(r"[\w.-]{1,60}", source.strip()):
        raise QcandleError(f"The chat template is the name '{source.strip()}', which is not built in. Pass {FLAG}.")
    try:
        template, reads_messages = _compile(source)
        prompt = template.render(copy.deepcopy(variables) if _CHANGES_LISTS.search(source) else variables)
    except QcandleError:
        raise
    except jinja2.TemplateSyntaxError as error:
        if re.search(r"\.(Prompt|Messages)\b", source):
            raise QcandleError(f"The chat template is one of Ollama's Go templates, not Jinja. Pass {FLAG}.") from None
        raise QcandleError(
            f"The chat template is broken at line {error.lineno}: {error.message} Pass {FLAG}."
        ) from None
    except Exception as error:  # a template is a program, and can fail in any way
        raise QcandleError(
            f"The chat template failed on these messages ({type(error).__name__}: {error}). Check them, or pass {FLAG}."
        ) from None
    if not reads_messages:
        raise QcandleError(f"The chat template never uses `messages`, so the model would not see them. Pass {FLAG}.")
    return prompt
