"""Conversion time against llama-quantize, and the converter's peak memory.

python bench/convert.py time MODEL-BF16.gguf [-q Q4_K_M] [-t THREADS] [-r RUNS]
python bench/convert.py memory SOURCE...     any sources that `qcandle convert` takes
python bench/convert.py layers               generated checkpoints of 24 and 240 layers
"""

import argparse
import json
import statistics
import struct
import tempfile
from pathlib import Path

import child
import peer

from qcandle.base import report, system


def ours(source: object, args: argparse.Namespace, folder: Path) -> tuple[float, int]:
    """Seconds and peak bytes."""
    (folder / "ours.gguf").unlink(missing_ok=True)
    result = child.qcandle("convert", source, "-o", folder / "ours.gguf", "-q", args.quant, "-t", args.threads)
    return result.seconds, result.peak_bytes


def theirs(source: object, args: argparse.Namespace, folder: Path) -> tuple[float, int]:
    (folder / "peer.gguf").unlink(missing_ok=True)
    result = child.run(peer.tool("llama-quantize"), source, folder / "peer.gguf", args.quant, args.threads)
    return result.seconds, result.peak_bytes


def generate(folder: Path, layers: int, width: int = 512, hidden: int = 1536, vocabulary: int = 32768) -> Path:
    """A BF16 Llama checkpoint, whose tensors all repeat the same random weights."""
    import numpy as np

    shapes = {"embed_tokens": (vocabulary, width), "norm": (width,)}
    block = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    block |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    header, size = {}, 0
    for name, shape in shapes.items():
        offsets = [size, size := size + 2 * int(np.prod(shape))]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    weights = (np.random.default_rng(0).standard_normal(1 << 19, np.float32) / 50).view(np.uint16)[1::2].tobytes()
    folder.mkdir(exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text) + -len(text) % 8) + text + b" " * (-len(text) % 8))
        file.writelines(weights[: size - start] for start in range(0, size, len(weights)))
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": hidden, "vocab_size": vocabulary}
    config |= {"num_hidden_layers": layers, "num_attention_heads": width // 64, "tie_word_embeddings": True}
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
    tokenizer = {"model": model, "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False}}
    for name, document in (("config", config), ("tokenizer", tokenizer)):
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("time", "memory", "layers"))
    parser.add_argument("sources", nargs="*")
    parser.add_argument("-q", "--quant", default="Q4_K_M")
    parser.add_argument("-t", "--threads", type=int, default=system.default_threads())
    parser.add_argument("-r", "--runs", type=int, default=3)
    args = parser.parse_args()
    print(f"{args.quant}, {args.threads} threads, {system.cpu_name()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ours(generate(folder / "model", 1, vocabulary=256), args, folder)  # compiles the quantizers
        if args.what == "time":
            print("| Source | qcandle | llama-quantize | Ratio | Peak memory of each |\n|---|---|---|---|---|")
            for source in args.sources:
                with open(source, "rb") as file:  # both read it from the page cache
                    while file.read(1 << 20):
                        pass
                runs = [(*ours(source, args, folder), *theirs(source, args, folder)) for _ in range(args.runs)]
                seconds, peak, peer_seconds, peer_peak = map(statistics.median, zip(*runs, strict=True))
                times = f"{seconds:.1f} s | {peer_seconds:.1f} s | {seconds / peer_seconds:.2f}"
                print(f"| {Path(source).name} | {times} | {report.size(peak)} and {report.size(peer_peak)} |")
            return
        print("| Source | Peak memory | Output |\n|---|---|---|")
        for source in args.sources if args.what == "memory" else (24, 240):
            generated = args.what == "layers"
            _, peak = ours(generate(folder / "model", source) if generated else source, args, folder)
            size = report.size((folder / "ours.gguf").stat().st_size)
            print(f"| {source}{' layers' * generated} | {report.size(peak)} | {size} |", flush=True)


if __name__ == "__main__":
    main()
