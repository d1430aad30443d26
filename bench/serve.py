"""Total tokens per second of 8 clients of `qcandle serve` against 1. Run it from the checkout, with the `test` extra.

python -m bench.serve MODEL
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.serving import serving

CHAT = "/v1/chat/completions"
TOPICS = ("rivers", "chess", "bread", "bicycles", "volcanoes", "violins", "bees", "maps", "tea", "glass", "owls")


def question(text, **fields):
    return {"messages": [{"role": "user", "content": text}]} | fields


def clients(args):
    """Streamed, sampled answers to different questions. The clock covers whole requests, with their prompts."""

    def tokens(topic):
        body = question(f"Write a long essay about {topic}.", max_tokens=args.tokens, seed=0, stream=True)
        events = server.fetch(CHAT, body | {"stream_options": {"include_usage": True}})[1].split("data: ")
        return json.loads(events[-2])["usage"]["completion_tokens"]

    with serving(args.model) as server, ThreadPoolExecutor(8) as pool:
        server.fetch(CHAT, question("Warm up.", max_tokens=8, n=8))
        rates = {1: [], 8: []}
        for run in range(args.repetitions):
            for count, results in rates.items():
                topics = [f"{topic} in {1900 + 10 * run + count}" for topic in TOPICS[:count]]
                start = time.perf_counter()
                results.append(sum(pool.map(tokens, topics)) / (time.perf_counter() - start))
    one, eight = map(statistics.median, rates.values())
    print(f"1 client {one:.1f} tokens/s, 8 clients {eight:.1f} tokens/s: {eight / one:.2f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-n", "--tokens", type=int, default=128, help="in each answer")
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    clients(parser.parse_args())


if __name__ == "__main__":
    main()
