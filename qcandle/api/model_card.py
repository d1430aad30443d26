"""The README.md of a folder of quantized files, in the form that the Hugging Face Hub shows as a model card."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

import yaml

from qcandle import models
from qcandle.api.conversion import DEFAULT_MIX
from qcandle.base.report import size
from qcandle.base.version import VERSION
from qcandle.calibration.recipe import Recipe
from qcandle.converter import card, mixes
from qcandle.loaders.model_file import ModelFile, bits_per_weight
from qcandle.measure import chart
from qcandle.measure.benchmark import Workload
from qcandle.measure.perplexity import Tally

CHART = "quality.svg"
MARK = "<!-- Written by qcandle convert -->"

_LEAST_DIVERGENCE = 5e-6  # less is shown as 0
_PIPELINES = re.compile(
    r"text(2text)?-generation|image-text-to-text|feature-extraction|sentence-similarity|text-ranking"
    r"|automatic-speech-recognition"
)
_OTHER_FORMATS = {"safetensors", "onnx", "pytorch", "tensorflow", "tf", "jax", "openvino", "mlx", "transformers.js"}
_COMMANDS = {"chat": "chat {}", "complete": 'run {} -p "Hello"', "embed": 'embed {} -p "Hello"', "rerank": "serve {}"}
_COMMANDS["transcribe"] = "transcribe {} talk.mp3"


@dataclass
class Entry:
    """One quantized model."""

    label: str
    file: str  # the first, if it has several parts
    parts: int
    size: int
    bits: float
    recipe: Recipe
    tallies: list[Tally] = field(default_factory=list)  # for each text
    speeds: list[float] = field(default_factory=list)  # tokens per second, for each workload

    @property
    def result(self) -> dict[str, float]:
        return sum(self.tallies, Tally()).result()


class Method(NamedTuple):
    texts: list[str]
    built_in: bool
    length: int  # of a chunk
    workloads: list[Workload]
    repetitions: int
    machine: str


@dataclass
class ModelCard:
    """It names no local path."""

    model: ModelFile  # any of the entries, for its metadata
    source: ModelFile
    entries: list[Entry]
    method: Method | None  # None if only sizes are known
    towers: dict[str, int]  # their files' sizes
    merged: bool  # with an adapter
    repository: str | None  # of the source

    def _general(self, key: str, default: Any = "") -> Any:
        value = self.model.metadata.get(f"general.{key}")
        return value if isinstance(value, type(default)) and value else default

    @property
    def _name(self) -> str:
        return self._general("name", self.entries[0].file.removesuffix(".gguf"))

    @property
    def _base(self) -> str | None:
        return card.repository_at(self.model.metadata.get(card.SOURCE)) or self.repository

    def markdown(self) -> str:
        origin = f"[{self._base}]({card.address(self._base)})" if self._base else _escaped(self._name)
        sections = [
            f"---\n{yaml.safe_dump(self._front_matter(), sort_keys=False, allow_unicode=True)}---\n{MARK}",
            f"# {_escaped(self._name)} GGUF",
            f"GGUF files of {origin}{' with a LoRA adapter merged in' * self.merged}, made by qcandle {VERSION}. "
            + self._recipe(),
            self.table(),
            *(
                f"To read images, also take [{_escaped(name)}]({quote(name)}) ({size(n)})."
                for name, n in self.towers.items()
            ),
            self._usage(),
            *(self._quality(self.method) if self.method else ()),
        ]
        return "\n\n".join(section.strip() for section in sections if section) + "\n"

    def _front_matter(self) -> dict[str, Any]:
        tags = [tag for tag in self._general("tags", []) if isinstance(tag, str)]
        licences = self._general("license").split(",")
        fields = {
            "license": licences if len(licences) > 1 else licences[0],
            "license_name": self._general("license.name"),
            "license_link": self._general("license.link"),
            "base_model": self._base,
            "base_model_relation": self._base and ("finetune" if self.merged else "quantized"),
            "language": [name for name in self._general("languages", []) if isinstance(name, str)],
            "pipeline_tag": next(filter(_PIPELINES.fullmatch, reversed(tags)), None),
        }
        tags = [tag for tag in tags if tag not in (*_OTHER_FORMATS, fields["pipeline_tag"])]
        return {name: value for name, value in fields.items() if value} | {"tags": list(dict.fromkeys(["gguf", *tags]))}

    def _recipe(self) -> str:
        calibrated = [entry for entry in self.entries if entry.recipe.calibrates]
        if not calibrated:
            return "They were quantized with an importance matrix." if self.entries[0].recipe.imatrix else ""
        labels = "They" if calibrated == self.entries else ", ".join(entry.label for entry in calibrated)
        return f"{labels} {'was' if len(calibrated) == 1 < len(self.entries) else 'were'} quantized with calibration."

    def _usage(self) -> str:
        if self.model.metadata.get("general.architecture") not in models.ARCHITECTURES:
            return ""
        entry = next((each for each in self.entries if each.label == DEFAULT_MIX), self.entries[len(self.entries) // 2])
        return f"```sh\nqcandle {_COMMANDS[models.task(self.model)].format(shlex.quote(entry.file))}\n```"

    def table(self, links: bool = True) -> str:
        header, rows = ["File", "Size", "Bits per weight"], []
        for entry in self.entries:
            name = f"[{entry.label}]({quote(entry.file)})" if links else entry.label
            rows.append([name + f", in {entry.parts} parts" * (entry.parts > 1), size(entry.size), f"{entry.bits:.2f}"])
        if self.method:
            header += ["KL divergence", "Same top token", "Perplexity", "Prefill, tokens/s", "Decode, tokens/s"]
            for row, entry in zip(rows, self.entries, strict=True):
                result = entry.result
                row += [_divergence(result), f"{result['top_token_agreement']:.1%}", f"{result['perplexity']:.3f}"]
                row += [f"{rate:,.{int(rate < 100)}f}" for rate in entry.speeds]
            tensors = self.source.tensors.values()
            original = [f"Source ({mixes.nearest(tensors)})", size(sum(tensor.nbytes for tensor in tensors))]
            original += [f"{bits_per_weight(tensors):.2f}", "", "", f"{result['reference_perplexity']:.3f}", "", ""]
            rows.append(original)
        return _table(header, rows)

    def _quality(self, method: Method) -> list[str]:
        result, (prefill, decode) = self.entries[0].result, method.workloads
        sections = ["## Quality", f"![KL divergence against file size]({CHART})" if self.chart() else ""]
        if len(method.texts) > 1:
            rows = [[each.label, *(_divergence(tally.result()) for tally in each.tallies)] for each in self.entries]
            sections.append(_table(["KL divergence on", *map(_escaped, method.texts)], rows))
        texts = ", ".join(map(_escaped, method.texts))
        texts = f"qcandle's held-out texts ({texts}), which a language model wrote" if method.built_in else texts
        notes = [
            "KL divergence is the mean distance of a file's next-token probabilities from the source's, in nats, with "
            "its standard error. Lower is better.",
            "Same top token is how often the file and the source rank the same token first.",
            f"{result['tokens']:,} tokens were scored: the second halves of {result['chunks']:,} chunks of "
            f"{method.length} tokens from {texts}. Figures from other texts are not comparable.",
            f"Speed is qcandle's on {_escaped(method.machine)}: the median of {method.repetitions} runs with a prompt "
            f"of {prefill.tokens} tokens, or of decoding {decode.tokens}.",
        ]
        return [*sections, "\n".join(f"- {note}" for note in notes)]

    def chart(self) -> str | None:
        """A file that equals its source has no place on a logarithmic axis."""
        results = [(entry, entry.result) for entry in self.entries if self.method]
        points = [
            chart.Point(entry.label, entry.size, result["kl_divergence"], result["kl_divergence_error"])
            for entry, result in results
            if result["kl_divergence"] >= _LEAST_DIVERGENCE
        ]
        return f"{chart.svg(self._name, points)}{MARK}\n" if points else None


def _divergence(result: dict[str, float]) -> str:
    value, error = result["kl_divergence"], result["kl_divergence_error"]
    digits = 4 if value >= 0.005 else 5
    return f"{value:.{digits}f} ± {error:.{digits}f}" if value >= _LEAST_DIVERGENCE else "0"


def _escaped(text: str) -> str:
    """Names come from other people's files, and must not be read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = ([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
