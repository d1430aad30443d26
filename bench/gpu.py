"""Times and checks the CUDA backend on a real GPU, with and without its fast paths. It needs pytest and no network.

python bench/gpu.py [--model TRAINED.gguf] [--skip-checks]
"""

import argparse
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import numpy as np
from random_models import random_model

from qcandle import models
from qcandle.api.resolve import open_model
from qcandle.kernels.cuda import paths
from qcandle.measure.benchmark import Benchmark, Workload
from qcandle.runtime import devices
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from qcandle.text.tokenizer import Tokenizer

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

RUNS, COMPARED_TOKENS = 3, 160


class Row(NamedTuple):
    work: Workload
    target: str = ""
    ablated: tuple[str, ...] = ()  # paths that are also switched off one at a time
    sampled: bool = False  # a shortlist of the logits will do, as in a chat


DECODE, PREFILL = Workload("decode", 128), Workload("prefill", 512)
EIGHT, MANY = Workload("decode", 64, sequences=8), Workload("decode", 32, sequences=32)
TABLE = [
    ("llama-8b", "Q4_K_M", {}, [
        Row(DECODE, "80%"),
        Row(DECODE, "", ("top-k",), sampled=True),
        Row(Workload("decode", 128, depth=4096)),
        Row(EIGHT, "2,600", ("batches", "fusion")),
        Row(MANY, "6,000", ("batches", "attention", "fusion")),
        Row(MANY, "", ("top-k",), sampled=True),
        Row(PREFILL, "22,000", ("prompts", "attention", "fusion")),
        Row(Workload("prefill", 8192), "20,000", ("prompts",)),
    ]),
    ("qwen3-30b-a3b", "Q4_K_M", {}, [Row(DECODE, "40%"), Row(MANY, "", ("experts",)), Row(PREFILL, "", ("experts",))]),
    ("qwen3.5-0.8b", "Q4_K_M", {}, [Row(DECODE), Row(PREFILL, "", ("fusion",))]),
    ("llama-8b", "Q8_0", {}, [Row(DECODE), Row(PREFILL, "", ("prompts",))]),
    ("smol-1.7b", "Q4_K_M", {}, [Row(DECODE), Row(PREFILL)]),
    ("moe-1gb", "Q4_K_M", {}, [Row(DECODE), Row(PREFILL)]),
    ("moe-1gb", "Q4_K_M", {"cpu_experts": True}, [Row(DECODE), Row(PREFILL)]),
    ("smol-1.7b", "Q4_K_M", {"device": "cuda:0,cuda:1"}, [Row(DECODE), Row(Workload("prefill", 2048))]),
]  # fmt: skip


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


def gpu_count() -> int:
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def gpu_backends(backend) -> list:
    if hasattr(backend, "stages"):
        return [each for stage in backend._workers._backends for each in gpu_backends(stage)]
    if hasattr(backend, "_launches"):
        return [backend]
    return [each for part in getattr(backend, "_parts", None) or [backend._gpu] for each in gpu_backends(part)]


def use_paths(engine, names: frozenset[str]) -> None:
    """Without loading the weights again."""
    for backend in gpu_backends(engine.backend):
        backend._gpu.paths = names
        backend._launches.clear()


def timed(engine, row: Row, names: frozenset[str], ceiling: float) -> str:
    def sampled_step(feeds):
        for feed in feeds:
            feed.shortlist = engine.vocabulary
        return type(engine).step(engine, feeds)

    use_paths(engine, names)
    engine.step = sampled_step if row.sampled else lambda feeds: type(engine).step(engine, feeds)
    rate, _, read = Benchmark(engine, row.work).measure(RUNS)
    return f"{rate:,.0f}" + (f" ({read / ceiling:.0%})" if read and row.work.sequences == 1 else "")


def time_model(name: str, mix: str, placement: dict, rows: list[Row], passed: frozenset[str], ceiling: float) -> None:
    engine = devices.create_engine(*models.build(random_model(name, mix)), **{"device": "cuda"} | placement)
    title = " ".join([name, mix, *(f"{key}={value}" for key, value in placement.items())])
    try:
        for row in rows:
            work, label = row.work, f"{row.work.test} {row.work.tokens}" + ", sampled" * row.sampled
            label += f", depth {work.depth}" * (work.depth > 0) + f", {work.sequences} sequences" * (work.sequences > 1)
            old, new = (timed(engine, row, names, ceiling) for names in (frozenset(), passed))
            others = (f"{off}: {timed(engine, row, passed - {off}, ceiling)}" for off in row.ablated if off in passed)
            print(f"| {title} | {label} | {old} | {new} | {row.target} | {'; '.join(others)} |", flush=True)
    finally:
        engine.close()


def compare_logits(name: str, file, tokens: list[int], passed: frozenset[str]) -> None:
    """The mean KL divergence of each way to run the tokens, from the numpy backend and from the CPU."""
    program, context = models.build(file)
    expected, cpu = (devices.create_engine(program, context, device=each).logits(tokens) for each in ("numpy", "cpu"))
    engine, limit, worst = devices.create_engine(program, context, device="cuda"), mean_divergence(expected, cpu), 0.0
    print(f"{name}: the CPU from numpy {limit:.1e}")
    for label, names in (("no fast path", frozenset[str]()), ("fast paths", passed)):
        use_paths(engine, names)
        for step in (1, 8, len(tokens)):
            sequence, pieces = Sequence(), (tokens[first : first + step] for first in range(0, len(tokens), step))
            logits = np.concatenate([engine.step([Feed(sequence, piece, len(piece))])[0] for piece in pieces])
            error, from_cpu = mean_divergence(expected, logits), mean_divergence(cpu, logits)
            print(f"  {label}, steps of {step}: from numpy {error:.1e}, from the CPU {from_cpu:.1e}", flush=True)
            worst = np.maximum(worst, error)
    engine.close()
    if not worst < 1.25 * limit + 1e-5:  # both round inputs to int8, which now and then picks another expert
        raise AssertionError("The GPU's logits are further from numpy's than the CPU's are.")


def compare_trained(path: str, passed: frozenset[str]) -> None:
    file = open_model(path)
    tokens = Tokenizer(file.metadata).encode((ROOT / "README.md").read_text())[:COMPARED_TOKENS]
    compare_logits(path, file, tokens, passed)


def test_kernels() -> None:
    cases = [f"tests/kernels/{name}.py" for name in ("cuda_path_cases", "cuda_cases")]
    settings = os.environ | {"QCANDLE_TEST_GPU": "1"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", *cases], cwd=ROOT, env=settings, check=True)


def succeeds(part, *arguments) -> bool:
    """Time on a card is scarce, so one failure does not end the run."""
    try:
        part(*arguments)
    except Exception:
        traceback.print_exc()
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="also compare this trained model's logits with the CPU's")
    parser.add_argument("--skip-checks", action="store_true", help="leave out the tests of every kernel")
    args, gpu = parser.parse_args(), devices.open_gpu()
    passed, ceiling = gpu.paths, bandwidth(gpu.processors)
    print(f"{gpu.description}\nBandwidth: {ceiling / 1e9:.0f} GB/s")
    print("Fast paths:", ", ".join(f"{name} {'on' if name in passed else 'OFF'}" for name in paths.CHECKS))
    print("\nTokens/s, and for one sequence the share of the bandwidth. The targets are an H100's.\n")
    print("| Model | Work | No fast path | Fast paths | Target | All but one |\n|---|---|---|---|---|---|", flush=True)
    table = [entry for entry in TABLE if entry[2].get("device", "").count(",") < gpu_count()]
    results = [succeeds(time_model, *entry, passed, ceiling) for entry in table]
    print(f"\nMean KL divergence over {COMPARED_TOKENS} tokens\n")
    tokens = np.random.default_rng(0).integers(0, 1000, COMPARED_TOKENS).tolist()
    for name in ("smol-1.7b", "moe-1gb"):
        results.append(succeeds(compare_logits, f"{name}, 4 layers", random_model(name, layers=4), tokens, passed))
    results.append(not args.model or succeeds(compare_trained, args.model, passed))
    results.append(args.skip_checks or succeeds(test_kernels))
    sys.exit(0 if all(results) else "Some of this failed: see above.")


if __name__ == "__main__":
    main()
