"""The table of what bench/quality.py has measured."""

import json
import statistics
from pathlib import Path

from qcandle.loaders.gguf import read_gguf

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS["GPT2"] = "openai-community/gpt2"


def peer_mix(case: str) -> str:
    return case.rpartition("=")[2]


def figure_path(file: Path, name: str) -> Path:
    return file.with_suffix(f".{name}.json")


def _stored(file: Path, *names: str) -> list[dict]:
    """All of them, or none."""
    paths = [figure_path(file, name) for name in names]
    return [json.loads(path.read_text()) for path in paths] if all(map(Path.exists, paths)) else []


def results(folder: Path, kinds: list[str]) -> list[dict]:
    """Of the files that have been scored on every kind, each on the most chunks that its peer has had."""
    rows = []
    for file in folder.glob("*-*-*.gguf"):
        model, maker, case = file.stem.split("-")
        counts = folder.glob(f"{model}-peer-{peer_mix(case)}.score-{kinds[0]}-*.json")
        count = max((int(path.stem.rpartition("-")[2]) for path in counts), default=0)
        scores, peers = (_stored(file, *(f"{tool}-{kind}-{count}" for kind in kinds)) for tool in ("score", "llama"))
        if scores:
            row = {"model": model, "maker": maker, "case": case}
            row |= {"scores": scores, "llama": peers, "time": _stored(file, "time"), "bytes": file.stat().st_size}
            row["types"] = {name: tensor.format for name, tensor in read_gguf(file).tensors.items()}
            row["kl"] = [score["kl_divergence"] for score in scores]
            row["kl"].append(statistics.mean(row["kl"]))
            rows.append(row)
    return sorted(rows, key=lambda row: ([*MODELS].index(row["model"]), row["bytes"] // 10**6, row["maker"] != "peer"))


def report(rows: list[dict], kinds: list[str]) -> None:
    """Perplexities are geometric means over the kinds of text."""
    titles = ["Model", "File", "MB", *map(str.title, kinds), "Mean", "Perplexity", "In llama.cpp"]
    print(f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", sep="\n")
    peers, notes = {(row["model"], row["case"]): row for row in rows if row["maker"] == "peer"}, []
    for row in rows:
        cells, name = [f"{value:.4f}" for value in row["kl"]], f"{row['model']} {row['maker']} {row['case']}"
        if row["maker"] == "ours" and (other := peers.get((row["model"], peer_mix(row["case"])))):
            cells = [f"{cell} ({a / b:.2f})" for cell, a, b in zip(cells, row["kl"], other["kl"], strict=True)]
            types = "the same" if row["types"] == other["types"] else "other"
            notes.append(f"{name}: {types} types, and {row['bytes'] - other['bytes']:+,} bytes, against the peer")
        ours, original, theirs = (
            f"{statistics.geometric_mean(each[key] for each in row[source]):.3f}" if row[source] else ""
            for source, key in (("scores", "perplexity"), ("scores", "reference_perplexity"), ("llama", "perplexity"))
        )
        cells = [row["model"], f"{row['maker']} {row['case']}", f"{row['bytes'] / 1e6:.1f}", *cells, ours, theirs]
        print("|", " | ".join(cells), "|")
        notes.append(f"{name}: {row['scores'][0]['tokens']} tokens of each kind; float perplexity {original}")
        notes += (f"{name}: made in {time}" for time in row["time"])
    print("", *notes, sep="\n")
