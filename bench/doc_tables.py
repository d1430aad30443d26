"""The tables in docs/, from which the charts there are drawn."""

from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def table(page: str) -> list[list[str]]:
    """The cells below the titles of the page's first table of models."""
    text = next(part for part in (DOCS / page).read_text().split("\n\n") if part.startswith("| Model"))
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]
