"""Finds strings in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerScanner:
    """Passes text through up to the first marker, holding back only what may be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.found = False
        self.held = ""  # once a marker is found: it, and all that followed

    @property
    def marker(self) -> str | None:
        """The one that was found."""
        return next((marker for marker in self._markers if self.found and self.held.startswith(marker)), None)

    def feed(self, piece: str, final: bool = False) -> str:
        """The text that is now known to precede every marker."""
        text = self.held + piece
        if self.found:
            end = 0
        elif starts := [start for marker in self._markers if (start := text.find(marker)) >= 0]:
            self.found, end = True, min(starts)
        elif final:
            end = len(text)
        else:
            end = min((_partial_start(text, marker) for marker in self._markers), default=len(text))
        self.held = text[end:]
        return text[:end]


def _partial_start(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
