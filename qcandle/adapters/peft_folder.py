"""An adapter as PEFT saves it. Its tensors go through the same table and transforms as a checkpoint's."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from qcandle.adapters.adapter import EMBEDDING, OUTPUT, Adapter, Changes
from qcandle.base.errors import QcandleError
from qcandle.converter.checkpoint import converted, plain_names
from qcandle.loaders import safetensors
from qcandle.loaders.json_file import read_json
from qcandle.models import transforms
from qcandle.models.architecture import Architecture, Weight, tensor_rows
from qcandle.models.config_reader import LARGEST, ConfigReader
from qcandle.models.low_rank import LowRank
from qcandle.quant.tensor import Tensor

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "invocation_string": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "replicated layers",
    "trainable_token_indices": "trainable tokens",
    "lora_bias": "a bias on B",
}
_CHANGES_BASE = re.compile(r"pissa|olora|corda|astra|loftq|lora_ga", re.I)
_STACKED_EXPERTS = re.compile(r"(.*\.experts)(\.base_layer)*")
_FACTOR = re.compile(r"(.*)\.lora_(?:[AB]\.weight|(embedding_)[AB])")


@dataclass(frozen=True)
class _Fit(ConfigReader):
    """Blames the choice of model for a tensor that is missing or misshapen."""

    adapter: Adapter | None = None

    def error(self, problem: str) -> QcandleError:
        return self.adapter.mismatch(problem) if self.adapter else super().error(problem)


class PeftAdapter(Adapter):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, [folder / safetensors.ADAPTER_CONFIG, folder / safetensors.ADAPTER_WEIGHTS])
        self._config = config = ConfigReader(str(self.files[0]), read_json(self.files[0]))
        if (kind := config.text("peft_type", "LORA")).upper() != "LORA":
            raise self.unsupported(f"the method {kind:.40}")
        for key, feature in _UNSUPPORTED.items():
            if config.values.get(key):
                raise self.unsupported(f"{feature} ({key})")
        if _CHANGES_BASE.match(start := str(config.values.get("init_lora_weights"))):
            raise self.unsupported(f"an initialization that changes the base model (init_lora_weights={start:.40})")
        self.base = config.text("base_model_name_or_path", "") or None

        tensors, self._factors = safetensors.read_adapter(folder), {}
        for module, embedding in dict.fromkeys(match.groups() for match in map(_FACTOR.fullmatch, tensors) if match):
            b, a = (
                self.factor(tensors, f"{module}.lora_" + (f"embedding_{x}" if embedding else f"{x}.weight"))
                for x in "BA"
            )
            if a.ndim > 2:
                raise self.unsupported(f"LoRA on a convolution ({module})")
            self.check_ranks(module, b, a)
            self._factors[module] = (a.T, b.T) if embedding else (b, a)
        if other := [name for name in tensors if ".lora_" in name]:
            raise self.unsupported(f"a variant of LoRA that has the tensor {other[0]}")
        self._saved = tensors
        if tensors and any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
            self.tokenizer = folder

    def _scaling(self, module: str, rank: int) -> float:
        """The rank is the tensors' own, so `rank_pattern` is not needed."""
        config, patterns = self._config, self._config.section("alpha_pattern")
        try:
            key = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise config.error(f"alpha_pattern has a key that is not a regular expression: {error}") from None
        alpha = config.number("lora_alpha", 8, 0, LARGEST) if key is None else patterns.number(key, None, 0, LARGEST)
        return alpha / (rank**0.5 if config.flag("use_rslora", False) else rank)

    def changes(self, model: Architecture, scale: float) -> Changes:
        family, fit, changes = type(model), _Fit(self.name, {}, adapter=self), Changes()
        rows = [row for table in model.tables() for row in tensor_rows(*table)]
        updates = dict(plain_names(dict(self._updates(family, rows, scale)), family))
        saved = dict(plain_names({name.replace(".base_layer.", "."): t for name, t in self._saved.items()}, family))
        frozen = {tensor for name, tensor in self._saved.items() if ".base_layer." in name}
        for stored, found, convert in ((saved, changes.saved, converted), (updates, changes.updates, _update)):
            left = dict(stored)
            for row in rows:
                if not (source := next((s for s in row.source.split("|") if s.replace("*", "0") in stored), None)):
                    continue
                if source in stored:
                    left[source] = stored[source]  # several rows may each take a part of one
                if stored.get(source) in frozen:
                    changes.frozen.add(row.name)
                if row.name in (EMBEDDING, OUTPUT):  # they may have been resized for new tokens
                    row = replace(row, shape=(stored[source].rows, *row.shape[1:]))
                found[row.name] = convert(fit, row, left, source)
            if left:
                raise self.mismatch(f"it has no place for {min(left)}")
        if not changes.updates and not changes.saved:
            raise self.mismatch("none of its tensors belongs to a language model")
        self._check_depth([row for row in rows if row.name.startswith("blk.")], changes)
        return changes

    def _updates(self, family: type[Architecture], rows: list[Weight], scale: float) -> Iterator[tuple[str, Tensor]]:
        """Under the names that a checkpoint gives the tensors to which they are added."""
        down = next((row.shape for row in rows if row.name.endswith("ffn_down_exps.weight")), None)
        inward = "gate_up_proj" if any(row.name.endswith("ffn_gate_exps.weight") for row in rows) else "up_proj"
        for module, (b, a) in self._factors.items():
            if not (down and (stacked := _STACKED_EXPERTS.fullmatch(module))):
                yield f"{module}.weight", LowRank.of(b * np.float32(scale * self._scaling(module, len(a))), a)
                continue
            # Only its shape says which parameter it is for. A's rows are [expert][rank], and B's columns the reverse.
            name = f"{stacked[1]}.{'down_proj' if (len(b), a.shape[1]) == down[1:] else inward}"
            rank, extra = divmod(len(a), down[0])
            if extra:
                raise self.mismatch(f"its {name} is not for {down[0]} experts")
            b = b * np.float32(scale * self._scaling(name, rank))
            experts = [LowRank.of(b[:, e :: down[0]], a[e * rank : (e + 1) * rank]) for e in range(down[0])]
            if _stacks_transposed(family, stacked[1]):
                experts = [LowRank.of(each.a.T, each.b.T) for each in experts]
            yield name, Tensor.stack(experts)

    def _check_depth(self, rows: list[Weight], changes: Changes) -> None:
        """An adapter that targets every layer must reach the last: a shallower model may have the same shapes."""
        targets = self._config.values.get("target_modules")
        if not isinstance(targets, list) or any(
            self._config.values.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules")
        ):
            return
        kinds = {name.split(".", 2)[-1] for name in changes.updates}
        endings = tuple(f".{target}.weight" for target in targets)
        targeted = [row.name for row in rows if row.name.split(".", 2)[2] in kinds and row.source.endswith(endings)]
        if targeted and targeted[-1] not in changes.updates:
            raise self.mismatch(f"it targets every layer, but has nothing for {targeted[-1]}")


def _stacks_transposed(family: type[Architecture], module: str) -> bool:
    """Whether its checkpoints hold experts as [experts, inputs, outputs]."""
    probe = {f"{module}.down_proj": Tensor.from_floats(np.zeros((1, 1, 2)))}
    return any(matrix.shape == (2, 1) for _, matrix in plain_names(probe, family))


def _update(settings: ConfigReader, row: Weight, stored: dict[str, Tensor], source: str) -> Tensor:
    """`converted`, but with the factors kept if they can be."""
    if row.transform is transforms.transpose:  # PEFT's factors multiply to [outputs, inputs] however a layer is stored
        row = replace(row, transform=None, source_shape=None)
    update = stored.get(source)
    whole = converted(settings, row, stored, source)
    if not isinstance(update, LowRank) or whole.shape != update.shape or row.is_array:
        return whole
    return _factored(update, row.transform) or whole if row.transform else update


def _factored(update: LowRank, transform: transforms.Transform) -> LowRank | None:
    """The transformed update as factors: a transform of rows applies to B, and one of columns to A.

    Which it is shows on a random matrix of rank two. Applied to the wrong factor, it fails or gives other values.
    """

    def transformed(matrix: LowRank, side: str) -> LowRank:
        factors = {"b": matrix.b, "a": matrix.a}
        return LowRank.of(**factors | {side: transform(Tensor.from_floats(factors[side])).dequantize()})

    random, (rows, columns) = np.random.default_rng(0), update.shape
    probe = LowRank.of(random.standard_normal((rows, 2), np.float32), random.standard_normal((2, columns), np.float32))
    sample = [(row, row + 1) for row in random.integers(rows, size=16).tolist()]
    expected = [transform(probe).floats(*each) for each in sample]
    for side in "ba":
        with contextlib.suppress(ValueError, IndexError):
            tried = transformed(probe, side)
            if tried.shape == probe.shape and np.allclose(
                [tried.floats(*each) for each in sample], expected, atol=1e-4
            ):
                return transformed(update, side)
    return None
