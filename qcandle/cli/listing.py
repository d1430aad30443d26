"""Plain tables for standard output."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Names and values come from files, and must not steer the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
