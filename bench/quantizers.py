"""Error and speed of each quantizer against ggml's, on real weights. Needs llama-cpp-python for its ggml library.

python bench/quantizers.py MODEL-BF16.gguf
"""

import ctypes
import os
import sys
import time
from pathlib import Path

import numpy as np

from qcandle.loaders.gguf import read_gguf
from qcandle.quant import codec
from qcandle.quant.formats import WRITABLE, BlockFormat
from qcandle.quant.quantizer import quantize_rows


def ggml_quantize(values: np.ndarray, format: BlockFormat) -> np.ndarray:
    import llama_cpp

    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(llama_cpp.__file__).parent / "lib")
    library = ctypes.CDLL(str(next(folder.glob("*ggml-base*"))))
    out = np.empty((len(values), format.row_bytes(values.shape[1])), np.uint8)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (values, out))
    library.ggml_quantize_chunk(format.id, *pointers, *map(ctypes.c_int64, (0, *values.shape)), None)
    return out


def main(path: str) -> None:
    matrices = [tensor for tensor in read_gguf(path).tensors.values() if tensor.rows > 1 and tensor.columns % 256 == 0]
    values = np.concatenate([tensor.floats(0, 8).reshape(-1, 256) for tensor in matrices])
    print(
        f"{values.size:,} weights from {len(matrices)} matrices\n\n"
        "| Type | RMSE, of ggml's | Speed, times ggml's |\n|---|---|---|"
    )
    for format in WRITABLE.values():
        if isinstance(format, BlockFormat):
            results = []
            for quantize in (quantize_rows, ggml_quantize):
                quantize(values[:1], format)
                start = time.perf_counter()
                data = quantize(values, format)
                seconds = time.perf_counter() - start
                results.append((np.linalg.norm(codec.dequantize(format, data) - values), seconds))
            (error, seconds), (peer_error, peer_seconds) = results
            print(f"| {format.name} | {error / peer_error:.3f} | {peer_seconds / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
