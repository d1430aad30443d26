"""The release's stored results, and its models rebuilt without qcandle.

Only a model's header is stored. Each tensor's values follow from its name, by a generator that numpy has frozen.
"""

import json
import lzma
import zlib
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

DATA = Path(__file__).parent / "data"
MODEL, IMATRIX, CHAT = DATA / "tiny.gguf", DATA / "imatrix.gguf", DATA / "chat.json"
SURFACE, HEADERS, LOGITS = DATA / "surface.json", DATA / "headers.json.xz", DATA / "logits.npz"

TOKENS = np.random.RandomState(0).randint(3, 256, 100).tolist()
"""More than a page of the cache, and than the windows and original contexts of these models."""

CHAT_FLAGS = ["--device", "numpy", "--temperature", "0", "--max-tokens", "6"]
CHAT_LINES = ["/system Answer in French, café style.", "Hello", "And the rest?"]


def headers():
    return json.loads(lzma.decompress(HEADERS.read_bytes()))


def sample(logits):
    """The part that is stored: either side of a window's edge and of a page's, for every eighth token."""
    return logits[[0, 1, 23, 24, 40, 63, 64, 99], ::8]


def weights(name, shape):
    """Matrices keep the size of their input. Norms and RoPE factors are near one, and biases near zero."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    values = noise * (3 / shape[-1]) ** 0.5 if len(shape) > 1 else 0.5 * noise + name.endswith(".weight")
    return values.astype(np.float32)


def write_gguf(path, header):
    writer = gguf.GGUFWriter(path, header["metadata"]["general.architecture"][0])
    for key, (value, *types) in header["metadata"].items():
        if key != "general.architecture":
            writer.add_key_value(key, value, *(gguf.GGUFValueType[name] for name in types))
    for name, shape in header["tensors"].items():
        writer.add_tensor(name, weights(name, shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_checkpoint(folder, header):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(header["config"]))
    tensors = {name: weights(name, shape) for name, shape in header["tensors"].items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder
