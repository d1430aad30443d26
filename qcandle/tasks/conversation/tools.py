"""The tools of a request, in one form."""

import copy
import inspect
import re
from collections.abc import Mapping
from typing import Any

from qcandle.base.errors import SettingError
from qcandle.tasks.conversation.request import ChatRequest
from qcandle.tasks.generation.schemas import TypedSchema, followed, subschemas

Tool = dict[str, Any]
"""OpenAI's {"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}."""

MOST_TOOLS = 1024
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Raises|Examples?):\s*$|:param )", re.MULTILINE)


def tools_of(request: ChatRequest) -> tuple[list[Tool], list[Tool]]:
    """Those that the prompt shows, and those that may be called."""
    if len(request.tools) > MOST_TOOLS:
        raise SettingError("tools", f"may have at most {MOST_TOOLS} entries, not {len(request.tools)}.")
    tools = [_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools)]
    names = [tool["function"]["name"] for tool in tools]
    allowed = names if request.allowed_tools is None else request.allowed_tools
    if unknown := [name for name in allowed if name not in names]:
        raise SettingError("tool_choice", f"names {unknown[0]!r:.80}, which is not in tools.")
    if request.tool_choice == "required" and not allowed:
        raise SettingError("tool_choice", "requires a call, but there are no tools to call.")
    if request.tool_choice == "none":
        return [], []
    return tools, [tool for tool, name in zip(tools, names, strict=True) if name in allowed]


def filled(tool: Tool) -> Tool:
    """With the optional fields that some templates fail without."""
    parameters = {"type": "object", "properties": {}} | dict(tool["function"].get("parameters") or {})
    if isinstance(properties := parameters["properties"], Mapping):
        defaults = {"type": "any", "description": ""}
        parameters["properties"] = {k: defaults | v if isinstance(v, dict) else defaults for k, v in properties.items()}
    function = tool["function"]
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def _tool(tool: Any, name: str) -> Tool:
    if callable(tool):
        return {"type": "function", "function": _described(tool, name)}
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
        raise SettingError(name, 'must be {"type": "function", "function": {"name": ...}}, or a Python function.')
    if not isinstance(function.get("name"), str) or not re.fullmatch(
        r'[^"\\\x00-\x1f\ud800-\udfff]{1,512}', function["name"]
    ):
        raise SettingError(
            name, "needs a name of at most 512 characters, with no quotation marks or control characters."
        )
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise SettingError(name, "must have a JSON schema as its parameters.")
    inner = {key: value for key, value in function.items() if value is not None and key != "type"}
    return {"type": "function", "function": inner}


def _described(function: Any, name: str) -> dict[str, Any]:
    """From the annotations, and from a docstring in Google's or Sphinx's style."""
    parameters = dict(TypedSchema(function, name))
    if "$ref" in parameters:  # a class that refers to itself
        parameters = copy.deepcopy(followed(parameters, parameters)) | {"$defs": parameters["$defs"]}
    if not hasattr(function, "__name__") or not function.__name__.isidentifier() or "properties" not in parameters:
        raise SettingError(name, "must be a named function whose arguments can all be given by keyword.")
    docstring = inspect.cleandoc(function.__doc__ or "")
    summary = _SECTION.split(docstring)[0]
    parameters.pop("description", None)
    for schema in subschemas(parameters):
        schema.pop("title", None)
    for argument, schema in parameters["properties"].items():
        entry = rf"^( *)(?::param )?{re.escape(argument)}(?: \(.*?\))?:(.*(?:\n\1 +\S.*)*)"
        if found := re.search(entry, docstring[len(summary) :], re.MULTILINE):
            schema.setdefault("description", " ".join(found[2].split()))
    if parameters.get("additionalProperties") is False:
        del parameters["additionalProperties"]  # implied, and it would cost tokens
    return {"name": function.__name__, "description": summary.strip(), "parameters": {"type": "object"} | parameters}
