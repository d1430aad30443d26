"""Draws docs/speed.svg from the whole models in the first table of docs/speed.md. Needs matplotlib."""

import matplotlib.pyplot as plt
from doc_tables import DOCS, table

rows = [row for row in table("speed.md") if "layers" not in row[0]]
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qcandle", "font.family": "sans-serif"})
figure, axes = plt.subplots(figsize=(7.5, 0.55 * len(rows) + 1), layout="constrained")
for label, column, shift, color in (("Prefill", 3, -0.2, "#2563a8"), ("Decode", 6, 0.2, "#e08a1e")):
    places, ratios = [index + shift for index in range(len(rows))], [float(row[column]) for row in rows]
    axes.bar_label(axes.barh(places, ratios, 0.38, color=color, label=label), fmt="%.1f", padding=3)
axes.set_yticks(range(len(rows)), [row[0] for row in rows])
axes.legend(frameon=False)
axes.axvline(1, color="#333", linestyle="--", linewidth=1)
axes.set_xlabel("Tokens per second, where llama.cpp is 1")
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
