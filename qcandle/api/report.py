"""`convert --report`: measures the files that were written against their source, and writes the model card."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from qcandle import models
from qcandle.api import model_card
from qcandle.api.conversion import Conversion, PathName
from qcandle.api.model_card import CHART, MARK, Entry
from qcandle.base import atomic, report, system
from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.converter import writer
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.locate import repository_of
from qcandle.loaders.model_file import ModelFile, bits_per_weight
from qcandle.loaders.safetensors import ADAPTER_CONFIG, CARD
from qcandle.measure import comparison, texts
from qcandle.measure.benchmark import Benchmark, Workload
from qcandle.runtime.devices import create_engine
from qcandle.text.tokenizer import Tokenizer

PROMPT_TOKENS, DECODED_TOKENS, REPETITIONS = 256, 32, 3


class Report:
    """The texts are read at once, so that a bad one costs no conversion."""

    def __init__(self, conversions: list[Conversion], folder: Path, text: PathName | Sequence[PathName] | None) -> None:
        self._conversions, self._source = conversions, conversions[0].source
        self.card, self.chart = folder / CARD, folder / CHART
        if conversions[0].path.name == ADAPTER_CONFIG:
            raise QcandleError(
                "--report compares models, and this is an adapter. Merge it: convert MODEL --lora ADAPTER."
            )
        self._paths = [Path(os.path.expanduser(path)) for path in texts.paths(text)]
        seen = [os.path.expanduser(path) for each in conversions if (path := each.recipe.calibration_text)]
        for path in self._paths:
            if any(os.path.exists(other) and path.samefile(other) for other in seen):
                raise QcandleError(f"{path} is the calibration text, which would flatter the files. Report on another.")
        self._chunks: list[list[list[int]]] = []
        try:
            self._length = texts.chunk_length([self._source], None, "measuring it")
            tokenizer = Tokenizer(self._source.metadata)
        except QcandleError as error:
            if text is not None:
                raise
            log.warning("The model card will give sizes only. %s", error)
        else:
            self._chunks = [list(texts.read(path, tokenizer, self._length)) for path in self._paths]

    def check_output(self, overwrite: bool) -> None:
        """A README.md of another origin is never replaced, since -o may be any folder."""
        for path in (self.card, self.chart):
            if path.is_file() and MARK.encode() not in path.read_bytes():
                raise QcandleError(f"{path} exists, and --report did not write it. Choose another folder with -o.")
            writer.check_output(path, self._paths, overwrite)

    def write(self, written: list[list[writer.Part]], towers: list[Path], threads: int | None) -> None:
        entries = [
            Entry(
                conversion.recipe.budget or conversion.mix, parts[0].path.name, len(parts), writer.total_size(parts),
                bits_per_weight([tensor for part in parts for tensor in part.tensors]), conversion.recipe,
            )
            for conversion, parts in zip(self._conversions, written, strict=True)
        ]  # fmt: skip
        files = [read_gguf(parts[0].path) for parts in written]
        method = self._measure(entries, files, threads) if self._chunks else None
        entries.sort(key=lambda entry: entry.size)
        card = model_card.ModelCard(
            files[0], self._source, entries, method, {path.name: path.stat().st_size for path in towers},
            merged=bool(self._conversions[0].adapter_files), repository=repository_of(self._conversions[0].path),
        )  # fmt: skip
        if chart := card.chart():
            atomic.write_bytes(self.chart, chart.encode(errors="replace"))
        else:
            self.chart.unlink(missing_ok=True)  # an earlier report's
        atomic.write_bytes(self.card, card.markdown().encode(errors="replace"))
        log.info("%s\nWrote %s", card.table(links=False), self.card)

    def _measure(self, entries: list[Entry], files: list[ModelFile], threads: int | None) -> model_card.Method:
        """On the CPU, where logits do not depend on the number of threads."""
        count = sum(map(len, self._chunks))
        tallies = comparison.compare(
            files, self._source, self._chunks, count, self._length, device="cpu", threads=threads
        )
        workloads = [
            Workload("prefill", min(PROMPT_TOKENS, self._length)),
            Workload("decode", min(DECODED_TOKENS, self._length)),
        ]
        with report.progress("Timing", len(files)) as advance:
            for entry, file, own in zip(entries, files, tallies, strict=True):
                entry.tallies = own
                program, context = models.build(file, self._length)
                with contextlib.closing(create_engine(program, context, device="cpu", threads=threads)) as engine:
                    for benchmark in (Benchmark(engine, workload) for workload in workloads):
                        entry.speeds.append(statistics.median(benchmark.rate() for _ in range(REPETITIONS)))
                advance(1)
        names = [path.stem if path in texts.BUILT_IN else path.name for path in self._paths]
        machine = f"{system.cpu_name()}, {(count := threads or system.default_threads())} thread{'s' * (count > 1)}"
        return model_card.Method(names, self._paths == texts.BUILT_IN, self._length, workloads, REPETITIONS, machine)
