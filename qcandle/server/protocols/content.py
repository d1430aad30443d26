"""Chat messages, built from the blocks of the protocols that have them."""

from qcandle.server.protocols.work import Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    """The conversation layer decodes a `data:` URL, and refuses any other."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail} if detail else {"url": url}}


class Transcript:
    """Blocks that follow each other with one role make one message, as chat templates expect."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: str, parts: list[Json]) -> None:
        self._turn(role)["content"] += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, id: str, parts: list[Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": id, "content": parts})

    def finished(self) -> list[Json]:
        for message in self.messages:
            message["content"] = message["content"] or (None if "tool_calls" in message else "")
        return self.messages

    def _turn(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]
