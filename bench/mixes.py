"""Each mix against llama-quantize's. Needs llama-cpp-python.

python bench/mixes.py MODEL-BF16.gguf TEXT [MIX...] [--chunks 8] [--imatrix FILE]

Divergences are mean KL over chunks of 512 tokens, from float32 runs on the numpy backend.
Files: llama.cpp runs both files, against the float model. Only the quantizers differ.
Engines: both run llama.cpp's file, against its own dequantized weights. Only the kernels differ.
Time: the CPU time of our whole conversion, over llama-quantize's.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import child
import numpy as np
import peer

import qcandle
from qcandle import models
from qcandle.converter.mixes import FILE_TYPES
from qcandle.loaders.gguf import read_gguf
from qcandle.runtime.devices import create_engine

sys.path[0] = str(Path(__file__).parents[1])
from tests.support.oracles import llama_cpp_logits, mean_divergence  # noqa: E402

CHUNK = 512
QUANTIZE = Path(__file__).parents[1] / "convert" / "quantize.py"
MIXES = [mix for mix in FILE_TYPES if mix.startswith(("Q", "IQ"))]


def logits(path: Path, chunks: np.ndarray, device: str) -> list[np.ndarray]:
    if device == "llama.cpp":
        return [llama_cpp_logits(path, chunk.tolist()) for chunk in chunks]
    engine = create_engine(*models.build(read_gguf(path), CHUNK), device=device)
    results = [engine.logits(chunk) for chunk in chunks]
    engine.close()
    return results


def compared(actual: float, other: float) -> str:
    return f"{actual:.3g} | {other:.3g} | {actual / other:.3f}"


def divergence(expected: list[np.ndarray], actual: list[np.ndarray]) -> float:
    return float(np.mean(list(map(mean_divergence, expected, actual))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("mixes", nargs="*")
    parser.add_argument("--chunks", type=int, default=8, help="for the files")
    parser.add_argument("--engine-chunks", type=int, default=1, help="for the engines; may be 0")
    parser.add_argument("--imatrix", help="for both quantizers; llama-quantize needs one for most of IQ1 to IQ3")
    args = parser.parse_intermixed_args()
    logging.getLogger("qcandle").setLevel(logging.ERROR)
    tokens = qcandle.load_tokenizer(args.model).encode(args.text.read_text(encoding="utf-8"))
    chunks = np.reshape(tokens[: args.chunks * CHUNK], (args.chunks, CHUNK))
    exact, few = logits(args.model, chunks, "numpy"), chunks[: args.engine_chunks]
    options = ["--imatrix", args.imatrix] if args.imatrix else []
    usual = [mix for mix in MIXES if options or not mix.startswith(("IQ1", "IQ2", "IQ3"))]
    columns = "Mix | Size ratio | Time ratio | Our file | Its file | Ratio | Our engine | Its engine | Ratio"
    print(f"| {columns} |\n" + "|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
        for mix in args.mixes or usual:
            seconds = child.run(sys.executable, QUANTIZE, *options, args.model, ours, mix).cpu_seconds
            peer_seconds = child.run(peer.tool("llama-quantize"), *options, args.model, theirs, mix).cpu_seconds
            our_file = divergence(exact, logits(ours, chunks, "llama.cpp"))
            actual, engines = logits(theirs, chunks, "llama.cpp"), "| |"
            files = compared(our_file, divergence(exact, actual))
            if len(few):
                dequantized, own = logits(theirs, few, "numpy"), logits(theirs, few, "cpu")
                engines = compared(divergence(dequantized, own), divergence(dequantized, actual))
            costs = f"{ours.stat().st_size / theirs.stat().st_size:.4f} | {seconds / peer_seconds:.2f}"
            print(f"| {mix} | {costs} | {files} | {engines} |", flush=True)


if __name__ == "__main__":
    main()
