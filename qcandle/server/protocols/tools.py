"""What the protocols' tools and tool choices come to."""

from collections.abc import Sequence

from qcandle.base.errors import SettingError
from qcandle.server.protocols.body import note_ignored
from qcandle.server.protocols.work import Json


def function(name: str, description: str | None, parameters: Json | None, strict: bool = False) -> Json:
    """A tool as chat templates expect it."""
    details = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in details.items() if value is not None}}


def skip_hosted(kinds: Sequence[str], functions: Sequence[object]) -> None:
    """Agents offer tools such as web search beside their own, and do without them. Alone they are the request."""
    if kinds and not functions:
        raise SettingError("tools", f"has only {kinds[0]!r:.40}, which this server does not run. Send functions.")
    note_ignored("tool of type", kinds)


def choice(functions: list[Json], mode: str, names: list[str] | None, parallel: bool) -> Json:
    """The arguments of a `ChatRequest`. `names` are the only functions that may be called."""
    return {"tools": functions, "tool_choice": mode, "allowed_tools": names, "parallel_tool_calls": parallel}
