"""Checks and times the CUDA backend on a real GPU. It needs pytest and no network.

python bench/gpu.py
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from random_models import random_model

from qcandle import models
from qcandle.measure.benchmark import Benchmark, Workload
from qcandle.runtime import devices
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from tests.support.oracles import mean_divergence  # noqa: E402

READ = """extern "C" __global__ void read(const uint4* data, long long count, unsigned* out) {
    unsigned total = 0;
    #pragma unroll 8
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        total ^= data[i].x ^ data[i].y ^ data[i].z ^ data[i].w;
    if (total == 1) *out = total;
}"""


def bandwidth(processors: int) -> float:
    """Bytes per second: the better of a read loop and a copy, which counts both directions."""
    import cupy
    from cupyx.profiler import benchmark

    data, other = cupy.random.randint(2, 1 << 30, (2, 1 << 28), cupy.int32)
    read = cupy.RawKernel(READ, "read")
    trials = [(2, lambda: cupy.copyto(other, data))]
    trials += [
        (1, lambda n=n: read((n * processors,), (512,), (data, np.int64(data.nbytes // 16), other))) for n in (4, 32)
    ]
    return max(times * data.nbytes / np.median(benchmark(trial, n_repeat=20).gpu_times) for times, trial in trials)


def compare_logits(name: str) -> None:
    program, context = models.build(random_model(name, layers=4))
    tokens = np.random.default_rng(0).integers(0, 1000, 160).tolist()
    expected = devices.create_engine(program, context, device="numpy").logits(tokens)
    engine, sequence = devices.create_engine(program, context, device="cuda"), Sequence()
    prefill, decode = (
        engine.logits(tokens),
        np.concatenate([engine.step([Feed(sequence, [token])])[0] for token in tokens]),
    )
    engine.close()
    cpu = devices.create_engine(program, context, device="cpu").logits(tokens)
    pairs = (expected, prefill), (expected, decode), (prefill, decode), (expected, cpu)
    *on_gpu, on_cpu = (mean_divergence(*pair) for pair in pairs)
    columns = "numpy to prefill {:.1e}, numpy to decode {:.1e}, prefill to decode {:.1e}; numpy to the CPU {:.1e}"
    print(f"{name}, 4 layers, mean KL:", columns.format(*on_gpu, on_cpu), flush=True)
    if not max(on_gpu) < 1.25 * on_cpu:  # both round inputs to int8, which now and then picks another expert
        sys.exit("The GPU's logits are further from numpy's than the CPU's are.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip-checks", action="store_true")
    gpu = devices.open_gpu()
    print(gpu.description, flush=True)
    if not parser.parse_args().skip_checks:
        tests = [sys.executable, "-m", "pytest", "-q", "tests/kernels/cuda_cases.py"]
        subprocess.run(tests, cwd=ROOT, env=os.environ | {"QCANDLE_TEST_GPU": "1"}, check=True)
        for name in ("smol-1.7b", "moe-1gb"):
            compare_logits(name)
    ceiling = bandwidth(gpu.processors)
    print(
        f"Bandwidth: {ceiling / 1e9:.0f} GB/s\n\n"
        "| Model | Work | Tokens/s | GB/s | Of the bandwidth |\n|---|---|---|---|---|"
    )
    common = [Workload("decode", 128), Workload("prefill", 512)]
    for name, mix, workloads in (
        ("llama-8b", "Q4_K_M", [*common, Workload("decode", 128, depth=4096), Workload("decode", 64, sequences=8)]),
        ("llama-8b", "Q8_0", common),
        ("smol-1.7b", "Q4_K_M", common),
        ("moe-1gb", "Q4_K_M", common),
    ):
        engine = devices.create_engine(*models.build(random_model(name, mix)), device="cuda")
        for work in workloads:
            rate, _, read = Benchmark(engine, work).measure(5)
            label = (
                f"{work.test} {work.tokens}"
                + f", depth {work.depth}" * (work.depth > 0)
                + f", {work.sequences} sequences" * (work.sequences > 1)
            )
            traffic = f"{read / 1e9:.0f} | {read / ceiling:.0%}" if read else " | "
            print(f"| {name} {mix} | {label} | {rate:.0f} | {traffic} |", flush=True)
        engine.close()


if __name__ == "__main__":
    main()
