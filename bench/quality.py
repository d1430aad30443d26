"""Calibrated files against llama-quantize with an importance matrix: KL divergence from the float model.

python bench/quality.py FOLDER 135M Q4_0 size=Q4_K_M [--chunks 8]     makes and scores files, and keeps them in FOLDER
python bench/quality.py FOLDER                                        reports all that FOLDER holds

A case is MIX for --calibrate, size=MIX for --target-size at the size of the peer's MIX, or imatrix=MIX for the peer's
own importance matrix. Needs QCANDLE_TEST_DATA and the repository's history.
It can be stopped at any time: whatever is already in FOLDER is not made again, and a calibration resumes.
"""

import argparse
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

import child
import numpy as np
import peer
from quality_report import MODELS, figure_path, peer_mix, report, results
from quality_texts import KINDS, REPORTED, texts

import qcandle
from qcandle import models
from qcandle.base import atomic, system
from qcandle.loaders.gguf import read_gguf
from qcandle.measure import perplexity
from qcandle.runtime.devices import create_engine
from qcandle.text import chunks


def remember(path: Path, make: Callable[[], dict]) -> None:
    if not path.exists():
        atomic.write_bytes(path, json.dumps(make()).encode())


class Bench:
    def __init__(self, folder: Path, model: str, count: int, threads: int) -> None:
        self.folder, self.model, self.count, self.threads = folder, model, count, threads
        self.source = self.path("BF16.gguf")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts().items():
            if not (folder / f"{name}.txt").exists():
                atomic.write_bytes(folder / f"{name}.txt", text.encode())
        if not self.source.exists():
            qcandle.convert(MODELS[model], self.source, "BF16")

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
        path, (method, _, mix) = self.path(f"ours-{case}.gguf"), case.rpartition("=")
        goal = {
            "": ("-q", mix, "--calibrate"),
            "size": ("--target-size", self.theirs(mix).stat().st_size),
            "imatrix": ("-q", mix, "--imatrix", self.path("imatrix.gguf")),
        }[method]

        def convert() -> dict:
            """Each model has a cache in the folder, so the time of its first file includes writing the text."""
            cache = self.path("cache")
            reused = any(cache.glob("calibration/*"))
            arguments = "convert", self.source, "-o", path, "--force", *goal, "-t", self.threads
            result = child.qcandle(*arguments, QCANDLE_CACHE=str(cache))
            figures = {name: getattr(result, name) for name in ("seconds", "cpu_seconds", "peak_bytes")}
            return figures | {"text_was_cached": reused, "resumed": "Resuming" in result.log}

        remember(figure_path(path, "time"), convert)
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
            with atomic.staged([path]) as (partial,), partial.open("wb") as file:
                np.save(file, [logits for _, logits in self.logits(self.source, kind)])
        return np.load(path, mmap_mode="r")

    def score(self, path: Path, kind: str) -> dict:
        """What `qcandle perplexity --reference` reports."""
        tally = perplexity.Tally()
        for reference, scored in zip(self.reference(kind), self.logits(path, kind), strict=True):
            tally.add(*scored, reference)
        return tally.result()

    def peer_perplexity(self, path: Path, kind: str) -> dict:
        log = self.llama_cpp("llama-perplexity", path, kind, "--chunks", self.count, "--no-escape")
        return {"perplexity": float(re.findall(r"PPL = ([\d.]+)", log)[-1])}

    def measure(self, path: Path, kinds: list[str], in_llama_cpp: bool) -> None:
        for tool, figures in [("score", self.score), ("llama", self.peer_perplexity)][: 1 + in_llama_cpp]:
            for kind in kinds:
                remember(figure_path(path, f"{tool}-{kind}-{self.count}"), functools.partial(figures, path, kind))


def checked_case(case: str) -> str:
    if not re.fullmatch(r"(size=|imatrix=)?[A-Z]\w+", case):
        raise argparse.ArgumentTypeError(f"{case} is not MIX, size=MIX or imatrix=MIX")
    return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path)
    add("model", nargs="?", choices=MODELS)
    add("cases", nargs="*", type=checked_case, default=["Q4_0"])
    add("--chunks", type=int, default=8, help="of each kind of text")
    add("--kinds", nargs="+", choices=[*KINDS, *(f"tune-{kind}" for kind in KINDS)], default=list(REPORTED))
    add("--skip-llama-perplexity", action="store_true", help="do not also run each file in llama.cpp")
    add("-t", "--threads", type=int, default=system.default_threads())
    args = parser.parse_args()
    if args.model:
        bench = Bench(args.folder, args.model, args.chunks, args.threads)
        # All are made first: a child's peak memory counts from this process's, which scoring raises.
        pairs = [(bench.theirs(peer_mix(case)), bench.ours(case)) for case in args.cases]
        for path in chain(*pairs):
            bench.measure(path, args.kinds, not args.skip_llama_perplexity)
    report(results(args.folder, args.kinds), args.kinds)


if __name__ == "__main__":
    main()
