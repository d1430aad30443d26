"""LoRA adapters: reading them, applying them to a model, and writing them as GGUF."""

import os
from collections.abc import Sequence

_Adapter = str | os.PathLike[str] | tuple[str | os.PathLike[str], float]
Lora = _Adapter | Sequence[_Adapter] | None
"""`PATH[:SCALE]`, a pair of a path and a scale, or a list of those."""
