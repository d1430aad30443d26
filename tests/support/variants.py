"""Every family and variant as a tiny checkpoint. Each file in `families/` has a table of them."""

import functools
import importlib
from pathlib import Path

from tests.support import tiny
from tests.support.families import encoders, t5

VARIANTS = {
    name: variant
    for path in sorted(Path(__file__).with_name("families").glob("*.py"))
    for name, variant in importlib.import_module(f"tests.support.families.{path.stem}").VARIANTS.items()
}
DECODERS = [name for name in VARIANTS if name not in ("bert", "whisper", *encoders.VARIANTS, *t5.VARIANTS)]


@functools.cache
def checkpoint(root, name):
    """The variant's folder under `root`, and the logits that its oracle computes for `tiny.TOKENS`."""
    folder, variant = root / name, VARIANTS[name]
    if variant.save:
        return folder, variant.save(folder)
    return folder, tiny.transformers_logits(tiny.tiny_checkpoint(folder, variant.model_type, **variant.config))
