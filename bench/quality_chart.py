"""Draws docs/quality.svg from the table of results in docs/quality.md. Needs matplotlib."""

from doc_tables import DOCS, table
from matplotlib import pyplot, ticker
from quality_report import MODELS

SERIES = (  # how a row's file ends, and its label, marker and colour
    ("llama.cpp", "llama-quantize --imatrix", "s--", "#777777"),
    ("`--calibrate`", "qcandle --calibrate", "o-", "#1f6fb2"),
    ("`--target-size`", "qcandle --target-size", "*", "#d9690b"),
)

models: dict[str, list[tuple[float, float, str]]] = {}
for model, file, megabytes, *_, mean, _ in table("quality.md"):
    models.setdefault(model, []).append((float(megabytes), float(mean.split()[0]), file))

pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "qcandle", "font.size": 9}
figure, panels = pyplot.subplots(1, len(models), figsize=(3.3 * len(models), 3.3), layout="constrained")
for (model, points), panel in zip(models.items(), panels, strict=True):
    points.sort()
    for ending, label, style, colour in SERIES:
        own = [(x, y) for x, y, file in points if file.endswith(ending)]
        panel.plot([x for x, _ in own], [y for _, y in own], style, color=colour, label=label)
    for x, y, file in points:
        if file.endswith("llama.cpp"):
            panel.annotate(file.partition(",")[0], (x, y), xytext=(4, 5), textcoords="offset points")
    panel.set(title=MODELS[model.replace("-", "")].partition("/")[2], xlabel="File size, MB", yscale="log")
    panel.set_xlim(0.95 * points[0][0], 1.15 * points[-1][0])
    panel.margins(y=0.25)
    panel.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 3, 5)), minor_formatter=ticker.NullFormatter())
    panel.yaxis.set_major_formatter("{x:g}")
panels[0].set_ylabel("Mean KL divergence")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
figure.savefig(DOCS / "quality.svg", metadata={"Date": None, "Creator": None})
