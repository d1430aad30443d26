"""What Ray costs against one process, and the bytes that a token sends between stages.

    python -m bench.cluster MODEL [--stages 2] [--threads 1] [--parts stages,batch,serve]
    python -m bench.cluster MODEL... --parts bytes

Ray runs on this machine. Every worker has `--threads` threads, and so has the one process that it is compared with.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import time

import numpy as np

from qcandle import models
from qcandle.api.loaded import load_model
from qcandle.api.model import Model
from qcandle.api.resolve import open_model
from qcandle.batch.answering import Answerer
from qcandle.batch.rows import Line
from qcandle.cluster import loading, session
from qcandle.cluster.job import Job
from qcandle.runtime.stages import balanced_cuts, split_at

PARALLEL, TOKENS = 8, 32


def report_bytes(path, stages):
    program, _ = models.build(open_model(path))
    parts = split_at(program, balanced_cuts(program, stages))
    between = [4 * sum(value.width for value in part.outputs.values()) for part in parts[:-1]]
    weights = [round(part.weight_bytes / 1e6) for part in parts]
    print(f"{path}: {between} bytes a token between stages, {4 * program.result.width} of logits; {weights} MB held")


def compare(name, unit, count, alone, on_ray, repeats):
    """Each is a function of the repeat's number. They take turns, and their answers must be equal."""
    times = {alone: [], on_ray: []}
    for repeat in range(repeats + 1):  # the first warms up
        results = []
        for run, seconds in times.items():
            start = time.perf_counter()
            results.append(run(repeat))
            seconds.append(time.perf_counter() - start)
        assert results[0] == results[1], f"{name}: the answers differ"
    one, ray = (1e3 * statistics.median(seconds[1:]) / count for seconds in times.values())
    print(f"{name:34} {one:8.2f} ms a {unit} in one process, {ray:8.2f} on Ray ({ray / one:.2f}x)", flush=True)


def time_stages(job, whole, repeats):
    def workload(model, sequences, length, tokens):
        def run(repeat):
            prompts = np.random.default_rng([repeat, sequences, length]).integers(10, 1000, (sequences, length))
            results = model.generate_batch(prompts.tolist(), max_tokens=tokens, seed=0, ignore_eos=True, logprobs=1)
            return [each.logprobs for each in results]

        return run

    with Model(loading.load(job)) as staged:
        for name, shape, count in [
            ("decode, 1 sequence", (1, 1, TOKENS), TOKENS),
            (f"decode, {PARALLEL} sequences", (PARALLEL, 1, TOKENS), PARALLEL * TOKENS),
            ("prefill of 512", (1, 512, 1), 512),
        ]:
            runs = workload(Model(whole), *shape), workload(staged, *shape)
            compare(f"{job.stages} stages, {name}", "token", count, *runs, repeats)


def body(number):
    return {"prompt": f"{number}. Once upon a time", "max_tokens": TOKENS, "seed": 0, "ignore_eos": True}


def time_batch(job, whole, count):
    """With the start of the worker, which a long batch pays once."""
    from qcandle.cluster import data

    lines = [Line(n, json.dumps({"url": "/v1/completions", "body": body(n)}), "") for n in range(count)]
    results = []
    with contextlib.closing(Answerer(whole, {}, PARALLEL)) as answerer:
        for name, rows in (("one process", answerer.answer(lines)), ("Ray Data", data.answer(job, {}, iter(lines)))):
            start, times, choices = time.perf_counter(), [], []
            for row in rows:
                choices.append(json.loads(row)["response"]["body"]["choices"])
                times.append(time.perf_counter() - start)
            results.append(choices)
            rate = 1e3 * (times[-1] - times[count // 2 - 1]) / (count // 2)
            print(f"batch, {name:12} {times[-1]:6.2f} s for {count} lines; {rate:.1f} ms a line in the second half")
    assert results[0] == results[1], "batch: the answers differ"


def time_serve(job, whole, repeats):
    from qcandle.cluster.serving import deployed
    from qcandle.server.models import OneModel, ServedModel
    from qcandle.server.service import Service

    def requests(service, changes):
        def run(repeat):
            status, content = loop.run(service.fetch("/v1/completions", json.dumps(body(repeat) | changes).encode()))
            assert status == 200, content
            if changes.get("stream"):
                return "".join(json.loads(frame[6:])["choices"][0]["text"] for frame in content.split(b"\n\n")[:-2])
            return json.loads(content)["choices"]

        return run

    alone = Service(OneModel(ServedModel(whole.name, whole, {})), PARALLEL, 0)
    with asyncio.Runner() as loop, deployed(job, {}, 0, "bench") as replicated:
        for name, changes in (("1 token", {"max_tokens": 1}), (f"{TOKENS} tokens streamed", {"stream": True})):
            compare(f"serve, {name}", "request", 1, requests(alone, changes), requests(replicated, changes), repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--lines", type=int, default=128, help="of the batch: a multiple of 64")
    parser.add_argument("--parts", default="bytes,stages,batch,serve")
    args = parser.parse_args()
    parts = set(args.parts.split(","))
    options = {"device": "cpu", "threads": args.threads, "parallel": PARALLEL, "speculation": False}
    for path in args.models:
        if "bytes" in parts:
            report_bytes(path, args.stages)
        if parts == {"bytes"}:
            continue
        session.connect("local", args.stages)
        with load_model(path, **options) as whole:
            if "stages" in parts:
                time_stages(Job.checked("local", path, options, args.stages, 1), whole, args.repeats)
            replica = Job.checked("local", path, options, 1, 1).joined()
            if "batch" in parts:
                time_batch(replica, whole, args.lines)
            if "serve" in parts:
                time_serve(replica, whole, args.repeats)


if __name__ == "__main__":
    main()
