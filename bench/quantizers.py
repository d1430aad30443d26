"""Error and speed of each quantizer against ggml's, on real weights. Needs llama-cpp-python for its ggml library.

python bench/quantizers.py MODEL-BF16.gguf [TYPE...] [--imatrix FILE] [--rows 8]

With an importance matrix, both quantizers get it, and it weights the errors. Times are CPU time on one thread, and
leave out what each does once: our compiling, and ggml's setting up of its grids.
"""

import argparse
import ctypes
import os
import time
from pathlib import Path

import numpy as np

from qcandle.calibration import imatrix
from qcandle.loaders.gguf import read_gguf
from qcandle.quant import codec
from qcandle.quant.formats import WRITABLE, GridFormat, QuantizedFormat, writable
from qcandle.quant.quantizer import quantize_rows

Sample = tuple[np.ndarray, np.ndarray | None]  # rows, and the importance of their columns


def ggml_quantize(values: np.ndarray, format: QuantizedFormat, importance: np.ndarray | None = None) -> np.ndarray:
    import llama_cpp

    if importance is None and isinstance(format, GridFormat):  # ggml aborts without one
        importance = np.ones(values.shape[1], np.float32)
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(llama_cpp.__file__).parent / "lib")
    library = ctypes.CDLL(str(next(folder.glob("*ggml-base*"))))
    out = np.empty((len(values), format.row_bytes(values.shape[1])), np.uint8)
    source, target, weights = (None if a is None else ctypes.c_void_p(a.ctypes.data) for a in (values, out, importance))
    library.ggml_quantize_chunk(format.id, source, target, *map(ctypes.c_int64, (0, *values.shape)), weights)
    return out


def read_samples(path: str, importance_path: str | None, rows: int) -> list[Sample]:
    file = read_gguf(path)
    matrices = {name: t for name, t in file.tensors.items() if t.rows > 1 and t.columns % 256 == 0}
    if not importance_path:
        return [(np.concatenate([tensor.floats(0, rows).reshape(-1, 256) for tensor in matrices.values()]), None)]
    weights = imatrix.read(importance_path, file, set())
    return [(t.floats(0, rows), weights[name][0]) for name, t in matrices.items() if name in weights]


def compare(format: QuantizedFormat, samples: list[Sample]) -> tuple[float, float]:
    """The geometric mean of our RMSE over ggml's, and its time over ours. They take turns, so load slows both."""
    errors, seconds = np.empty((2, len(samples))), np.zeros(2)
    for index, (values, importance) in enumerate(samples):
        for side, quantize in enumerate((quantize_rows, ggml_quantize)):
            quantize(values[:1], format, importance)
            start = time.process_time()
            data = quantize(values, format, importance)
            seconds[side] += time.process_time() - start
            squares = np.square(codec.dequantize(format, data) - values)
            errors[side, index] = np.sqrt((squares if importance is None else squares * importance).sum())
    return float(np.exp(np.log(errors[0] / errors[1]).mean())), seconds[1] / seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("types", nargs="*", type=writable, default=[f for f in WRITABLE.values() if f.block > 1])
    parser.add_argument("--imatrix")
    parser.add_argument("--rows", type=int, default=8, help="of each matrix")
    args = parser.parse_intermixed_args()
    samples = read_samples(args.model, args.imatrix, args.rows)
    print(f"{sum(values.size for values, _ in samples):,} weights\n")
    print("| Type | RMSE, of ggml's | Speed, times ggml's |\n|---|---|---|")
    for format in args.types:
        print("| {} | {:.3f} | {:.2f} |".format(format, *compare(format, samples)), flush=True)


if __name__ == "__main__":
    main()
