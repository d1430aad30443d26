"""whisper.cpp's `ggml-*.bin`: GGML's magic, a header, mel filters, the text tokens, and tensors with OpenAI's names.

What this gives is a checkpoint, not yet a model: `converter.source` renames it and builds its tokenizer.
"""

import struct

from qcandle.base.errors import QcandleError
from qcandle.loaders import binary, ggml
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.tensor import Tensor

CONFIG, TOKENS = "whisper.cpp.config.", "whisper.cpp.tokens"  # each character of a token is one of its bytes

_HEADER = (
    "vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers",
    "max_length", "decoder_width", "decoder_attention_heads", "decoder_layers", "num_mel_bins",
)  # fmt: skip
_FFT_BINS = 201


def recognizes(file: binary.Reader) -> bool:
    """Llama's files have the same magic, but no filters of [mel bands, FFT bins] after their header."""
    if file.data[:4] != b"lmgg" or len(file.data) < 56:
        return False
    bands, _, *filters = struct.unpack_from("<4I", file.data, 40)
    return filters == [bands, _FFT_BINS]


def read_whisper_cpp(file: binary.Reader) -> ModelFile:
    _, *sizes, file_type, bands, bins = file.unpack(f"4s{len(_HEADER) + 3}I", "the header")
    file.skip(4 * bands * bins, "the mel filters")  # they are the standard ones, which are computed
    count = file.limited(file.unpack("I", "the vocabulary")[0], min(sizes[0], 1 << 20), "the number of tokens")
    tokens = [file.sized("I", 256, "a token").decode("latin-1") for _ in range(count)]
    tensors: dict[str, Tensor] = {}
    # The thousands of the file type count the changes to the block layouts, as GGJT's versions do from 1.
    for name, tensor in ggml.stored_tensors(file, min(file_type // 1000 + 1, 3), False, file.damaged, most_axes=3):
        if tensors.setdefault(name, tensor) is not tensor:
            raise file.damaged(f"tensor {name!r:.60} appears twice")
        if name.endswith(".bias") and tensor.columns == 1:  # the convolutions' are stored as columns
            tensors[name] = Tensor.from_floats(tensor.dequantize().ravel())
    if "encoder.positional_embedding" not in tensors:
        raise QcandleError(f"{file.path} is cut off: it lacks most of its tensors. Download it again.")
    config = {CONFIG + key: size for key, size in zip(_HEADER, sizes, strict=True)}
    return ModelFile(file.path, config | {TOKENS: tokens}, tensors)
