"""What generating adds to the bare engine, and what batching and speculation gain.

python bench/generation.py overhead MODEL      wall clock of sampled text against the bare decode rate
python bench/generation.py batch MODEL         eight sequences decoded together against one
python bench/generation.py sampler             time per token at a vocabulary of 150,000
python bench/generation.py verify MODEL        the cost of a step that checks several tokens, in single steps
python bench/generation.py speculation MODEL [--draft SMALL]      decode rates against plain decoding
python bench/generation.py loss MODEL          whole calls with the default drafters, where they cannot help

MODEL may be `random-head`: a Qwen3.5-0.8B of random weights, whose head for multi-token prediction is never right.
"""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from random_models import random_model

import qcandle
from qcandle.converter.writer import write_gguf
from qcandle.measure.benchmark import Benchmark, Workload
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.generation.sampler import Sampler
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.tasks.generation.speculation import Speculator
from qcandle.text.alphabet import spell

TEXT = (
    "The town libary opened in 1924, in a brick building that had once been a grain store. For its first ten years it "
    "had only one employee, who kept the catalog on cards and delivered books to the outlying farms by bicycle. A "
    "flood in 1951 destroyed the lower floor, but volunteers carried most of the colection upstairs during the night. "
    "The building was repaired the following spring, and a reading room for children was added in 1968. Today the "
    "library lends tools and musical instruments as well as books, and it stays open untill nine on weekdays."
)
TASKS = {
    "rewrite": f"Rewrite this text with its spelling mistakes corrected.\n\n{TEXT}",
    "open chat": "What should I think about when I choose between living in a city and living in the country?",
    "explain": "Explain why the sky is blue to a curious teenager.",
    "advise": "I have a job interview next week and I am nervous. Any advice?",
}


def overhead(args):
    """The wall clock is that of the whole call: tokenizing, a one-token prompt, sampling, and the streamed text."""
    with qcandle.load(args.model, threads=args.threads, speculation=False) as model:
        endless = dict.fromkeys(model.tokenizer.end_ids, -100)

        def bare(run):
            sequence = Sequence()
            for token in range(args.tokens):
                model._loaded.engine.step([Feed(sequence, [token])])

        def sampled(run):
            list(model.stream("Once", max_tokens=args.tokens, seed=run, logit_bias=endless))

        rates = {bare: [], sampled: []}
        for run in range(-1, args.repetitions):  # the first warms up
            for work, results in rates.items():
                start = time.perf_counter()
                work(run)
                results += [args.tokens / (time.perf_counter() - start)] * (run >= 0)
    engine, real = map(statistics.median, rates.values())
    print(f"bare engine {engine:.1f} tokens/s, sampled and streamed {real:.1f} tokens/s: {real / engine:.2f}")


def batch(args):
    """Decode rates over all the sequences, alternately."""
    with qcandle.load(args.model, threads=args.threads) as model:
        works = [Benchmark(model._loaded.engine, Workload("decode", args.tokens, sequences=count)) for count in (1, 8)]
        rounds = [[work.rate() for work in works] for _ in range(args.repetitions)]
    one, eight = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(b / a for a, b in rounds)
    print(f"one sequence {one:.1f} tokens/s, eight {eight:.1f} tokens/s")
    print(f"{statistics.median(ratios):.2f} times; the rounds gave {ratios[0]:.2f} to {ratios[-1]:.2f}")


def sampler(args):
    """Probabilities fall as rank ** -1.3, with a tail heavier than a trained model's."""
    random = np.random.default_rng(0)
    rows = [random.permutation(-1.3 * np.log(np.arange(1, 150_001, dtype=np.float32))) for _ in range(200)]
    history = random.integers(0, 150_000, 500).tolist()
    for name, changes in {
        "greedy": {"temperature": 0},
        "defaults": {},
        "defaults and penalties": {"repeat_penalty": 1.1, "frequency_penalty": 0.1},
        "top-p 0.95 alone": {"temperature": 1, "top_k": 0, "min_p": 0},
        "no filter": {"temperature": 1, "top_k": 0, "min_p": 0, "top_p": 1},
    }.items():
        chooser, seconds = Sampler(SamplingSettings().updated(changes), 0), []
        for logits in map(np.copy, rows):
            start = time.perf_counter()
            chooser.sample(logits, history)
            seconds.append(time.perf_counter() - start)
        print(f"{name:28}{1e3 * statistics.median(seconds):.3f} ms")


def verify(args):
    """Each token gets its logits and can be rolled back, as a draft's. The sizes alternate, at a depth of 128."""
    with qcandle.load(args.model, threads=args.threads) as model:
        engine, sequence, seconds = model._loaded.engine, Sequence(), {}
        tokens = np.random.default_rng(0).integers(0, engine.vocabulary, 144).tolist()
        engine.step([Feed(sequence, tokens[:128])])
        for _ in range(args.repetitions + 1):
            for count in (1, 2, 3, 4, 6, 8, 16):
                start = time.perf_counter()
                engine.step([Feed(sequence, tokens[-count:], count, rollback=count)])
                seconds.setdefault(count, []).append(time.perf_counter() - start)
                sequence.truncate(128)
    plain = statistics.median(seconds[1][1:])
    for count, values in seconds.items():
        median = statistics.median(values[1:])
        print(f"{count:2} tokens {1e3 * median:7.1f} ms {median / plain:5.2f}")


def _alternate(model, variants, repetitions, generate):
    """Each variant's results and wall clocks. A run starts with nothing learned or cached, and keeps the text."""
    scheduler, runs = model._loaded.scheduler, {name: [] for name in ("plain", *variants)}
    for repetition in range(repetitions):
        for name in list(runs)[:: -1 if repetition % 2 else 1]:
            scheduler._speculator = Speculator(variants[name]) if name in variants else None
            model._loaded.engine.store.prefixes.clear()
            start = time.perf_counter()
            runs[name].append((generate(), time.perf_counter() - start))
            if runs[name][-1][0].tokens != runs["plain"][0][0].tokens:
                raise SystemExit(f"{name} changed the text")
    return runs


def speculation(args):
    """Decode rates after the prompt, and the speed of the whole call."""
    with qcandle.load(args.model, threads=args.threads, draft=args.draft) as model:
        drafters = model._loaded.drafters
        variants = {"lookup": drafters[:1]} | ({"draft" if args.draft else "head": drafters} if drafters[1:] else {})
        model.generate("Warm up " * 8, max_tokens=12)
        for task in args.task or TASKS:
            messages = [{"role": "user", "content": TASKS[task]}]
            settings = {"max_tokens": args.tokens, "temperature": args.temperature, "seed": 0}
            runs = _alternate(model, variants, args.repetitions, functools.partial(model.chat, messages, **settings))
            decode = {name: statistics.median(r.generation_seconds for r, _ in each) for name, each in runs.items()}
            whole = {name: statistics.median(seconds for _, seconds in each) for name, each in runs.items()}
            for name in runs:
                count = len(runs[name][0][0].tokens)
                print(
                    f"{task:10} {count:4} tokens  {name:7}{(count - 1) / decode[name]:7.1f} tokens/s  "
                    f"{decode['plain'] / decode[name]:.2f} times, {whole['plain'] / whole[name]:.2f} with the prompt"
                )


def loss(args):
    """A text drawn at random from a few tokens always matches itself, and seldom goes on as it did."""
    with qcandle.load(args.model, threads=args.threads) as model:
        endless, ids = dict.fromkeys(model.tokenizer.end_ids, -100), np.random.default_rng(0).integers(100, 9999, 1024)
        few = {"temperature": 5, "top_p": 1, "min_p": 0, "top_k": 5, "logit_bias": dict.fromkeys(range(70, 75), 100)}
        cases = {
            "unpredictable text": (ids[:32], {"max_tokens": args.tokens, "temperature": 3, "logit_bias": endless}),
            "misleading matches": (ids[:32] % 5 + 70, {"max_tokens": args.tokens, **few}),
            "long prompt, short answer": (ids, {"max_tokens": 8, "temperature": 3, "logit_bias": endless}),
        }
        model.generate(ids[:40], max_tokens=8, logit_bias=endless)
        for case, (prompt, settings) in cases.items():
            generate = functools.partial(model.generate, prompt, seed=0, **settings)
            runs = _alternate(model, {"default": model._loaded.drafters}, args.repetitions, generate)
            plain, default = ([seconds for _, seconds in each] for each in runs.values())
            median = statistics.median(b / a - 1 for a, b in zip(plain, default, strict=True))
            print(f"{case:26}{median:+.1%} time in the median round, {min(default) / min(plain) - 1:+.1%} best to best")


def _random_head(folder):
    file = random_model("qwen3.5-0.8b", head=True)
    tokens = [spell(bytes([byte])) for byte in range(256)]
    tokens += [f"t{index}" for index in range(256, file.tensors["token_embd.weight"].rows)]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": []}
    file.metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    write_gguf(path := Path(folder, "random-head.gguf"), file.metadata, file.tensors)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for measure in (sampler, overhead, batch, verify, loss, speculation):
        command = commands.add_parser(measure.__name__, description=measure.__doc__)
        command.set_defaults(measure=measure)
        if measure is not sampler:
            command.add_argument("model")
            command.add_argument("-t", "--threads", type=int)
            command.add_argument("-n", "--tokens", type=int, default=128)
            command.add_argument("-r", "--repetitions", type=int, default=3)
    command.add_argument("--draft")
    command.add_argument("--temperature", type=float, default=0)
    command.add_argument("--task", choices=TASKS, action="append")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if getattr(args, "model", None) == "random-head":
            args.model = _random_head(folder)
        args.measure(args)


if __name__ == "__main__":
    main()
