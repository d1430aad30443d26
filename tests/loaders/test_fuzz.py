"""Damaged files either work or raise QcandleError. QCANDLE_FUZZ_ROUNDS makes it longer."""

import contextlib
import json
import os
import random
import struct

import pytest

from qcandle import QcandleError, models
from qcandle.api.conversion import Conversion
from qcandle.cli import main
from tests.support import files

ROUNDS = int(os.environ.get("QCANDLE_FUZZ_ROUNDS", 80))
NUMBERS = [0, 1, 2, 3, 8, 9, 12, 31, 255, 1 << 16, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 40, (1 << 64) - 1]
VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    1 << 70,
    "",
    "F8_E4M3",
    "F64",
    "I8",
    "../x",
    "\0",
    "\ud800",
    [],
    [0],
    [1 << 62] * 2,
    {},
]

MODEL = files.small_model(format="Q4_0", layers=1, width=32, hidden=32, heads=4, context=8)
SAMPLES = {
    "v1.gguf": files.raw_gguf(MODEL.metadata, files.raw_tensors(MODEL), 1),
    "v3.gguf": files.raw_gguf(MODEL.metadata | {"split.count": 1, "general.alignment": 32}, files.raw_tensors(MODEL)),
    "ggml.bin": files.ggml_file(MODEL, "ggml", 0),
    "ggjt.bin": files.ggml_file(MODEL, "ggjt", 3),
    "v0.bin": files.llama2c_file(MODEL, 0),
    "v2.bin": files.llama2c_file(MODEL, 2),
    "tokenizer.bin": files.llama2c_tokenizer(),
}


def damaged_bytes(data, rng):
    """Most changes fall where the structure is: at the start, and around the names."""
    data = bytearray(data)
    names = [at for word in (b"llama.", b"general", b"split", b".weight") for at in _find(data, word)] or [0]
    for _ in range(rng.randint(1, 3)):
        near_a_name = max(0, rng.choice(names) + rng.randint(-40, 48))
        at = rng.choice([4 * rng.randrange(12), near_a_name, near_a_name, rng.randint(0, len(data))])
        number = struct.pack("<Q", rng.choice(NUMBERS))
        patch = rng.choice([number[:1], number[:4], number, rng.randbytes(1)])
        data[at : at + rng.choices([len(patch), 0, len(data)], [18, 1, 1])[0]] = patch
    return data


def _find(data, word):
    at = -1
    while (at := data.find(word, at + 1)) >= 0:
        yield at


def damaged_value(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damaged_value(value[key], rng)
    return value


def use(path, rng):
    """Lists it, converts every row and builds its program. True if all of that works."""
    assert main(["inspect", str(path), *rng.choice([[], ["--json"], ["--tensor", "output.weight"]])]) in (0, 1)
    with contextlib.suppress(QcandleError):
        conversion = Conversion.prepare(path, rng.choice(["COPY", "Q8_0"]))
        conversion.lay_out(path.parent)
        files.contents(conversion.result())
        return bool(models.build(conversion.source))
    return False


@pytest.mark.parametrize("name", SAMPLES)
def test_model_files(tmp_path, capsys, name):
    rng, outcomes = random.Random(name), set()
    (tmp_path / "v0.bin").write_bytes(SAMPLES["v0.bin"])
    for _ in range(ROUNDS):
        (tmp_path / name).unlink(missing_ok=True)
        (tmp_path / name).write_bytes(damaged_bytes(SAMPLES[name], rng))
        outcomes.add(use(tmp_path / name.replace("tokenizer", "v0"), rng))
        capsys.readouterr()
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["*1-of-*.safetensors", "*.index.json", "generation_config.json"])
def test_checkpoints(tmp_path, capsys, name):
    (path,) = files.checkpoint(tmp_path, shards=2, layers=1, width=32, hidden=32, heads=4).glob(name)
    rng, good, outcomes = random.Random(name), path.read_bytes(), set()
    start, stop = (0, len(good)) if name.endswith("json") else (8, 8 + struct.unpack_from("<Q", good)[0])
    for _ in range(ROUNDS):
        text = json.dumps(damaged_value(json.loads(good[start:stop]), rng)).encode()
        path.unlink()
        edited = struct.pack("<Q", len(text))[:start] + text + good[stop:]
        path.write_bytes(edited if rng.random() < 0.7 else damaged_bytes(good, rng))
        outcomes.add(use(tmp_path, rng))
        capsys.readouterr()
    assert False in outcomes
