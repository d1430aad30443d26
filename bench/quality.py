"""Calibrated files against llama-quantize with an importance matrix: KL divergence from the float model.

python bench/quality.py FOLDER 135M Q4_0 Q4_K_M size [--chunks 8]     makes and scores files, and keeps them in FOLDER
python bench/quality.py FOLDER [--chart docs/quality.svg]             reports all that FOLDER holds

`size` stands for --target-size at the size of the peer's Q4_K_M. Needs QCANDLE_TEST_DATA; the chart needs matplotlib.
Whatever is already in FOLDER is not made again.
"""

import argparse
import contextlib
import json
import re
import statistics
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

import child
import numpy as np
import peer
from quality_texts import KINDS, texts

import qcandle
from qcandle import models
from qcandle.base import system
from qcandle.loaders.gguf import read_gguf
from qcandle.measure import perplexity
from qcandle.runtime.devices import create_engine
from qcandle.text import chunks


def remembered(path: Path, make: Callable[[], dict]) -> dict:
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


class Bench:
    def __init__(self, folder: Path, model: str, count: int, threads: int) -> None:
        self.folder, self.model, self.count, self.threads = folder, model, count, threads
        self.source = self.path("BF16.gguf")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts().items():
            if not (folder / f"{name}.txt").exists():
                (folder / f"{name}.txt").write_text(text, "utf-8")
        if not self.source.exists():
            qcandle.convert(f"HuggingFaceTB/SmolLM2-{model}-Instruct", self.source, "BF16")

    def path(self, name: str) -> Path:
        return self.folder / f"{self.model}-{name}"

    def llama_cpp(self, tool: str, model: Path, text: str, *options: object) -> str:
        common = "-c", 512, "-b", 512, "-t", self.threads
        result = child.run(peer.tool(tool), "-m", model, "-f", self.folder / f"{text}.txt", *common, *options)
        return result.output + result.log

    def theirs(self, mix: str) -> Path:
        imatrix, path, partial = self.path("imatrix.gguf"), self.path(f"peer-{mix}.gguf"), self.path("partial.gguf")
        if not imatrix.exists():
            self.llama_cpp("llama-imatrix", self.source, "mixed", "--no-ppl", "-o", partial)
            partial.rename(imatrix)
        if not path.exists():
            child.run(peer.tool("llama-quantize"), "--imatrix", imatrix, self.source, partial, mix, self.threads)
            partial.rename(path)
        return path

    def ours(self, case: str) -> Path:
        path = self.path(f"ours-{case}.gguf")
        goal = (
            ("--target-size", self.theirs("Q4_K_M").stat().st_size) if case == "size" else ("-q", case, "--calibrate")
        )

        def convert() -> dict:
            result = child.qcandle("convert", self.source, "-o", path, *goal, "-t", self.threads)
            return {name: getattr(result, name) for name in ("seconds", "cpu_seconds", "peak_bytes")}

        remembered(path.with_suffix(".time.json"), convert)
        return path

    def logits(self, path: Path, kind: str) -> Iterator[tuple[list[int], np.ndarray]]:
        tokenizer = qcandle.load_tokenizer(self.source)
        text = chunks.cut(chunks.read_tokens(self.folder / f"{kind}.txt", tokenizer), tokenizer, 512, kind)
        program, context = models.build(read_gguf(path), 512)
        with contextlib.closing(create_engine(program, context, device="cpu", threads=self.threads)) as engine:
            for chunk in islice(text, self.count):
                yield chunk, perplexity.scored_logits(engine, chunk)

    def reference(self, kind: str) -> np.ndarray:
        """The float model's logits, kept so that each file does not pay for them again."""
        path = self.path(f"{kind}-{self.count}.npy")
        if not path.exists():
            np.save(path, [logits for _, logits in self.logits(self.source, kind)])
        return np.load(path, mmap_mode="r")

    def score(self, path: Path) -> dict:
        """What `qcandle perplexity --reference` reports, on each kind of text."""
        results = {}
        for kind in KINDS:
            tally = perplexity.Tally()
            for reference, scored in zip(self.reference(kind), self.logits(path, kind), strict=True):
                tally.add(*scored, reference)
            results[kind] = tally.result()
        return results

    def peer_perplexities(self, path: Path) -> dict:
        logs = (self.llama_cpp("llama-perplexity", path, kind, "--chunks", self.count, "--no-escape") for kind in KINDS)
        return {kind: float(re.findall(r"PPL = ([\d.]+)", log)[-1]) for kind, log in zip(KINDS, logs, strict=True)}

    def measure(self, path: Path) -> None:
        remembered(path.with_suffix(".score.json"), lambda: self.score(path))
        remembered(path.with_suffix(".llama.json"), lambda: self.peer_perplexities(path))


def results(folder: Path) -> list[dict]:
    rows = []
    for path in folder.glob("*.score.json"):
        stem = path.name.removesuffix(".score.json")
        row = dict(zip(("model", "maker", "case"), stem.split("-"), strict=True))
        row |= {file.name.split(".")[-2]: json.loads(file.read_text()) for file in folder.glob(f"{stem}.*.json")}
        row["bytes"] = (folder / f"{stem}.gguf").stat().st_size
        row["types"] = {name: tensor.format for name, tensor in read_gguf(folder / f"{stem}.gguf").tensors.items()}
        row["kl"] = [row["score"][kind]["kl_divergence"] for kind in KINDS]
        row["kl"].append(statistics.mean(row["kl"]))
        rows.append(row)
    return sorted(
        rows, key=lambda row: (row["model"][-1] == "B", row["model"], row["bytes"] // 10**6, row["maker"] != "peer")
    )


def report(rows: list[dict]) -> None:
    """Perplexities are geometric means over the kinds of text."""
    print("| Model | File | MB | Prose | Code | Legal | Mean | Perplexity | In llama.cpp |", "|---" * 9 + "|", sep="\n")
    peers, notes = {(row["model"], row["case"]): row for row in rows if row["maker"] == "peer"}, []
    for row in rows:
        cells, name = [f"{value:.4f}" for value in row["kl"]], f"{row['model']} {row['maker']} {row['case']}"
        if row["maker"] == "ours" and (other := peers.get((row["model"], row["case"].replace("size", "Q4_K_M")))):
            cells = [f"{cell} ({a / b:.2f})" for cell, a, b in zip(cells, row["kl"], other["kl"], strict=True)]
            notes.append(
                f"{name}: {'the same types as' if row['types'] == other['types'] else 'other types than'} the peer"
            )
        ours, original = (
            statistics.geometric_mean(row["score"][kind][key] for kind in KINDS)
            for key in ("perplexity", "reference_perplexity")
        )
        theirs = f"{statistics.geometric_mean(row['llama'].values()):.3f}" if "llama" in row else ""
        cells = [row["model"], f"{row['maker']} {row['case']}", f"{row['bytes'] / 1e6:.1f}", *cells]
        print("|", " | ".join([*cells, f"{ours:.3f}", theirs]), "|")
        notes.append(f"{name}: {row['score']['prose']['tokens']} tokens of each kind; float perplexity {original:.3f}")
        if "time" in row:
            notes.append(f"{name}: made in {row['time']}")
    print("", *notes, sep="\n")


def chart(rows: list[dict], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "qcandle", "font.size": 9}
    names = list(dict.fromkeys(row["model"] for row in rows))
    figure, panels = pyplot.subplots(
        1, len(names), figsize=(3.3 * len(names), 3.3), squeeze=False, layout="constrained"
    )
    series = (
        ("llama-quantize --imatrix", "s--", "#777777", lambda row: row["maker"] == "peer"),
        ("qcandle --calibrate", "o-", "#1f6fb2", lambda row: row["maker"] == "ours" and row["case"] != "size"),
        ("qcandle --target-size", "*", "#d9690b", lambda row: row["case"] == "size"),
    )
    for name, panel in zip(names, panels[0], strict=True):
        for label, style, colour, belongs in series:
            points = [(row["bytes"] / 1e6, row["kl"][-1], row) for row in rows if row["model"] == name and belongs(row)]
            panel.plot([x for x, _, _ in points], [y for _, y, _ in points], style, color=colour, label=label)
            for x, y, row in points:
                if row["maker"] == "peer":
                    panel.annotate(row["case"], (x, y), xytext=(4, 5), textcoords="offset points")
        sizes = [row["bytes"] / 1e6 for row in rows if row["model"] == name]
        panel.margins(y=0.25)
        panel.set_xlim(0.95 * min(sizes), 1.08 * max(sizes))
        panel.set(title=f"SmolLM2-{name}", xlabel="File size, MB", ylim=(0, None))
    panels[0, 0].set_ylabel("Mean KL divergence")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", nargs="?", choices=("135M", "360M", "1.7B"))
    parser.add_argument("cases", nargs="*", default=["Q4_0"])
    parser.add_argument("--chunks", type=int, default=8, help="of each kind of text")
    parser.add_argument("--chart", type=Path)
    parser.add_argument("-t", "--threads", type=int, default=system.default_threads())
    args = parser.parse_args()
    if args.model:
        bench = Bench(args.folder, args.model, args.chunks, args.threads)
        # All are made first: a child's peak memory counts from this process's, which scoring raises.
        pairs = [(bench.theirs(case.replace("size", "Q4_K_M")), bench.ours(case)) for case in args.cases]
        for path in chain(*pairs):
            bench.measure(path)
    report(results(args.folder))
    if args.chart:
        chart(results(args.folder), args.chart)


if __name__ == "__main__":
    main()
