"""What a conversion is asked to learn about the model before it quantizes."""

import os
from dataclasses import dataclass

from qcandle.base.checks import checked_number
from qcandle.base.errors import QcandleError

DEFAULT_TOKENS = 8192, 20480  # the least and the most
LEAST_TOKENS = 512


@dataclass(frozen=True)
class Recipe:
    """The fields are the arguments of `qcandle.convert` that have these names."""

    imatrix: str | os.PathLike[str] | None = None
    calibrate: bool = False
    calibration_text: str | os.PathLike[str] | None = None
    calibration_tokens: int | None = None
    seed: int | None = None
    target_size: int | None = None
    bits: float | None = None
    calibration_audio: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        checked_number("calibration_tokens", self.calibration_tokens, int, LEAST_TOKENS, 1 << 24, optional=True)
        checked_number("seed", self.seed, int, 0, (1 << 64) - 1, optional=True)
        checked_number("target_size", self.target_size, int, 1, 10**15, optional=True)
        checked_number("bits", self.bits, float, 1, 32, optional=True)
        for path in (self.imatrix, self.calibration_text, self.calibration_audio):
            if path is not None and not isinstance(path, str | os.PathLike):
                raise QcandleError(f"{path!r:.80} is not a path. Give the name of a file.")
        if self.target_size and self.bits:
            raise QcandleError("--target-size and --bits both set the size. Give one of them.")
        if self.imatrix is not None and self.calibrates:
            raise QcandleError("Calibration measures all that an importance matrix holds. Leave out --imatrix.")
        if not self.calibrates and (self.calibration_tokens, self.seed) != (None, None):
            raise QcandleError("--calibration-tokens and --seed are settings of calibration. Add --calibrate.")

    def tokens(self, width: int) -> int:
        """A wider model has more correlations to learn, so by default it gets ten tokens for each of its channels."""
        return self.calibration_tokens or min(max(10 * width, DEFAULT_TOKENS[0]), DEFAULT_TOKENS[1])

    @property
    def budget(self) -> str | None:
        """The size that was asked for, as it goes in a file's name."""
        if self.target_size:
            return f"{self.target_size / 1e6:.6g}MB"
        return f"{self.bits:g}bpw" if self.bits else None

    @property
    def calibrates(self) -> bool:
        return bool(self.calibrate or self.budget) or (self.calibration_text, self.calibration_audio) != (None, None)
