"""Draws docs/speed.svg from the first table of docs/speed.md. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"

table = next(part for part in (DOCS / "speed.md").read_text().split("\n\n") if part.startswith("| Model"))
rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qcandle", "font.family": "sans-serif"})
figure, axes = plt.subplots(figsize=(7.5, 0.3 * len(rows) + 1), layout="constrained")
bars = axes.barh(
    [f"{model}, {work}" for model, work, *_ in rows],
    [float(row[4]) for row in rows],
    color=["#2563a8" if "prefill" in row[1] else "#e08a1e" for row in rows],
)
axes.bar_label(bars, fmt="%.1f", padding=3)
axes.axvline(1, color="#333", linestyle="--", linewidth=1)
axes.set_xlabel("Tokens per second, where llama.cpp is 1")
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
