"""What calibration has multiplied the rows and columns of a model's tensors by. An adapter's changes need the same.

They are metadata, since llama.cpp refuses a tensor that it does not know. Each scale is 2 ** (exponent / 16).
"""

from dataclasses import dataclass, field

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.loaders.model_file import Metadata, ModelFile
from qcandle.models.low_rank import LowRank
from qcandle.quant.formats import F32
from qcandle.quant.tensor import Tensor

STEPS = 16  # to a doubling
_ROWS, _COLUMNS, _EXPONENTS = (f"qcandle.channel_scales.{key}" for key in ("rows", "columns", "exponents"))


@dataclass
class ChannelScales:
    """Integer exponents, by tensor name. A vector is one row."""

    rows: dict[str, np.ndarray] = field(default_factory=dict)
    columns: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def read(file: ModelFile) -> "ChannelScales":
        scales, left = ChannelScales(), np.asarray(file.metadata.get(_EXPONENTS, np.zeros(0, int)))
        damaged = QcandleError(f"{file.name}: {_EXPONENTS} does not fit the tensors. Convert the model again.")
        if left.dtype.kind != "i" or left.ndim != 1:
            raise damaged
        for key, axis, found in ((_ROWS, "rows", scales.rows), (_COLUMNS, "columns", scales.columns)):
            for name in map(str, np.ravel(file.metadata.get(key, []))):
                if name not in file.tensors or (length := getattr(file.tensors[name], axis)) > len(left):
                    raise damaged
                found[name], left = left[:length].astype(int), left[length:]
        if len(left):
            raise damaged
        return scales

    def metadata(self) -> Metadata:
        """Two lists of names, and the exponents of each in turn."""
        if not self.columns:
            return {}
        exponents = np.concatenate([*self.rows.values(), *self.columns.values()])
        kind = np.int8 if np.abs(exponents).max() < 128 else np.int16
        return {_ROWS: list(self.rows), _COLUMNS: list(self.columns), _EXPONENTS: exponents.astype(kind)}

    def then(self, later: "ChannelScales") -> "ChannelScales":
        """The scales of a model that is calibrated a second time."""
        pairs = ((self.rows, later.rows), (self.columns, later.columns))
        return ChannelScales(*(old | {name: old.get(name, 0) + new[name] for name in new} for old, new in pairs))

    def rescaled(self, file: ModelFile) -> dict[str, Tensor]:
        """The tensors that change."""
        return {name: self.scaled(name, file.tensors[name]) for name in self.rows | self.columns}

    def scaled(self, name: str, tensor: Tensor) -> Tensor:
        """In float32, if `name` has scales."""
        if name not in self.rows and name not in self.columns:
            return tensor
        rows, columns = (
            np.exp2(exponents.get(name, np.zeros(length)) / STEPS).astype(np.float32)
            for exponents, length in ((self.rows, tensor.rows), (self.columns, tensor.columns))
        )
        if isinstance(tensor, LowRank):
            return LowRank.of(tensor.b * rows[:, None], tensor.a * columns)

        def read(start: int, stop: int) -> np.ndarray:
            values = tensor.floats(start, stop) * columns
            values *= rows[start:stop, None]
            return values.view(np.uint8)

        return Tensor(F32, tensor.shape, read, tensor.release)
