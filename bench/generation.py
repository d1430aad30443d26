"""What generating adds to the bare engine, and what batching and speculation gain.

python bench/generation.py overhead MODEL      wall clock of sampled text against the bare decode rate
python bench/generation.py batch MODEL         eight sequences decoded together against one
python bench/generation.py sampler             time per token at a vocabulary of 150,000
python bench/generation.py speculation MODEL [--draft SMALL]
"""

import argparse
import statistics
import time

import numpy as np

import qcandle
from qcandle.measure.benchmark import Benchmark, Workload
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.generation.drafters import DraftModel
from qcandle.tasks.generation.sampler import Sampler
from qcandle.tasks.generation.settings import SamplingSettings
from qcandle.tasks.generation.speculation import Speculator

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
}


def overhead(args):
    """The wall clock is that of the whole call: tokenizing, a one-token prompt, sampling, and the streamed text."""
    with qcandle.load(args.model, threads=args.threads) as model:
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


def speculation(args):
    """Decode rates after the prompt. Each run starts with nothing learned, and must give plain decoding's tokens."""
    with qcandle.load(args.model, threads=args.threads, lookup=True, draft=args.draft) as model:
        scheduler = model._loaded.scheduler
        drafters = {"draft" if isinstance(d, DraftModel) else "lookup": d for d in scheduler._speculator._drafters}
        model.generate("Warm up " * 8, max_tokens=12)
        for task in args.task or TASKS:
            messages, expected, rates = [{"role": "user", "content": TASKS[task]}], None, {}
            for _ in range(args.repetitions):
                for name, drafter in ({"plain": None} | drafters).items():
                    scheduler._speculator = drafter and Speculator([drafter])
                    result = model.chat(messages, max_tokens=args.tokens, temperature=args.temperature, seed=0)
                    expected = expected or result.tokens
                    if result.tokens != expected:
                        raise SystemExit(f"{name} changed the text")
                    rates.setdefault(name, []).append((len(result.tokens) - 1) / result.generation_seconds)
            for name, values in rates.items():
                rate, plain = statistics.median(values), statistics.median(rates["plain"])
                print(f"{task:10} {len(expected):4} tokens  {name:7}{rate:7.1f} tokens/s  {rate / plain:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for measure in (sampler, overhead, batch, speculation):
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
    args.measure(args)


if __name__ == "__main__":
    main()
