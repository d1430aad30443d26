"""What a decoded token costs the host on WebGPU, and on a real GPU, the speed of a model.

python bench/webgpu.py            a narrow model with the layers, heads and vocabulary of Llama-3-8B, for any adapter
python bench/webgpu.py --full     Llama-3-8B's real shapes, with random weights; it needs 6 GB on the GPU
"""

import argparse
import time

import numpy as np
from random_models import SHAPES, random_model

from qcandle import models
from qcandle.kernels.webgpu import WebGpuBackend
from qcandle.measure.benchmark import Benchmark, Workload
from qcandle.runtime import devices
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence

SHAPES["narrow-8b"] = ("llama", (128256, 32, 256, 256, 32, 8), {})


def host_cost(engine: Engine, gpu, depth: int, tokens: int) -> str:
    """The CPU time of the calling thread, which leaves out waiting, and a software adapter's own threads."""
    sequence, times = Sequence(), []
    if depth:
        engine.step([Feed(sequence, [1] * depth, 0)])
    engine.step([Feed(sequence, [1])])  # compiles, and builds the bind groups
    dispatches, submissions = gpu.dispatches, gpu.submissions
    for _ in range(tokens):
        start = time.thread_time()
        engine.step([Feed(sequence, [1])])
        times.append(time.thread_time() - start)
    counts = (gpu.dispatches - dispatches) / tokens, (gpu.submissions - submissions) / tokens
    return f"| {depth} | {counts[0]:.0f} | {counts[1]:.0f} | {1e3 * np.median(times):.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--adapter", type=int, default=0)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--tokens", type=int, default=15)
    args = parser.parse_args()
    gpu = devices.open_webgpu(args.adapter)
    program, context = models.build(random_model("llama-8b" if args.full else "narrow-8b"))
    engine = Engine(program, WebGpuBackend(program, gpu), context)
    print(gpu.description, "\n\n| Depth | Dispatches | Submissions | Host time, ms |\n|---|---|---|---|", flush=True)
    for depth in (0, 256):
        print(host_cost(engine, gpu, depth, args.tokens), flush=True)
    if args.full:
        print("\n| Work | Tokens/s | GB/s |\n|---|---|---|")
        for work in Workload("decode", 128), Workload("decode", 128, depth=4096), Workload("prefill", 512):
            rate, _, read = Benchmark(engine, work).measure(3)
            traffic = f"{read / 1e9:.0f}" if read else ""
            print(f"| {work.test} {work.tokens}, depth {work.depth} | {rate:.1f} | {traffic} |", flush=True)
    engine.close()


if __name__ == "__main__":
    main()
