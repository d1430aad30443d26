"""What an adapter of rank 16 on every linear layer costs. Run it on an idle machine.

python bench/lora.py smol-1.7b smol.gguf      # random models by name, or files
"""

import argparse
import re
from statistics import median, quantiles

import numpy as np
from random_models import SHAPES, random_model

from qcandle import models
from qcandle.api.resolve import open_model
from qcandle.loaders.model_file import ModelFile
from qcandle.measure.benchmark import Benchmark, Workload
from qcandle.models.low_rank import Adapted, LowRank
from qcandle.runtime.devices import create_engine


def with_random_adapter(file: ModelFile, rank: int) -> ModelFile:
    random, tensors = np.random.default_rng(0), dict(file.tensors)
    for name, tensor in file.tensors.items():
        if len(tensor.shape) == 2 and re.match(r"blk\.\d+\.(?!ffn_gate_inp|ssm_conv)", name):
            shapes = (tensor.rows, rank), (rank, tensor.columns)
            factors = (0.01 * random.standard_normal(shape, np.float32) for shape in shapes)
            tensors[name] = Adapted.of(tensor, LowRank.of(*factors))
    return ModelFile(file.name, file.metadata, tensors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print("| Model | Bytes per token | Decode speed | Prefill speed |\n|---|---|---|---|")
    for name in args.models:
        file = random_model(name) if name in SHAPES else open_model(name)
        files = file, with_random_adapter(file, args.rank)
        engines = [create_engine(*models.build(each, 512), device=args.device) for each in files]
        plain, adapted = (engine.program.weight_bytes_per_token() for engine in engines)
        cells = [f"{adapted / plain - 1:+.1%}"]
        for workload in Workload("decode", 32), Workload("prefill", 256):
            without, with_it = (Benchmark(engine, workload) for engine in engines)
            changes = [with_it.rate() / without.rate() - 1 for _ in range(args.rounds)]  # in alternation
            low, _, high = quantiles(changes)
            cells.append(f"{median(changes):+.1%} (quartiles {low:+.1%}, {high:+.1%})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        for engine in engines:
            engine.close()


if __name__ == "__main__":
    main()
