"""Draws docs/quality.svg from the table of results in docs/quality.md, whose rows take hours to measure.

python bench/quality_chart.py     needs matplotlib
"""

from itertools import takewhile
from pathlib import Path

from matplotlib import pyplot, ticker
from quality_report import MODELS

PAGE = Path(__file__).parent.parent / "docs" / "quality.md"
SERIES = (  # what ends a row's "File", its label, and its marker and colour
    ("llama.cpp", "llama-quantize --imatrix", "s--", "#777777"),
    ("`--calibrate`", "qcandle --calibrate", "o-", "#1f6fb2"),
    ("`--target-size`", "qcandle --target-size", "*", "#d9690b"),
)


def table() -> list[dict[str, str]]:
    text = PAGE.read_text()
    lines = takewhile(bool, text[text.index("| Model | File | MB |") :].splitlines())
    titles, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]


def point(row: dict[str, str]) -> tuple[float, float]:
    return float(row["MB"]), float(row["Mean"].split()[0])


def main() -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "qcandle", "font.size": 9}
    rows = table()
    names = list(dict.fromkeys(row["Model"] for row in rows))
    figure, panels = pyplot.subplots(1, len(names), figsize=(3.3 * len(names), 3.3), layout="constrained")
    for name, panel in zip(names, panels, strict=True):
        own = sorted((row for row in rows if row["Model"] == name), key=point)
        for ending, label, style, colour in SERIES:
            points = [point(row) for row in own if row["File"].endswith(ending)]
            panel.plot([x for x, _ in points], [y for _, y in points], style, color=colour, label=label)
        for row in own:
            if row["File"].endswith(SERIES[0][0]):
                panel.annotate(row["File"].partition(",")[0], point(row), xytext=(4, 5), textcoords="offset points")
        panel.set(title=MODELS[name.replace("-", "")].partition("/")[2], xlabel="File size, MB", yscale="log")
        panel.set_xlim(0.95 * point(own[0])[0], 1.15 * point(own[-1])[0])
        panel.margins(y=0.25)
        panel.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_formatter=ticker.NullFormatter())
        panel.yaxis.set_major_formatter("{x:g}")
    panels[0].set_ylabel("Mean KL divergence")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
