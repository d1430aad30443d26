"""Times a tokenizer's start-up, and shows that its encoding time grows linearly.

python bench/tokenizer.py MODEL PROSE.txt
"""

import argparse
import time
from pathlib import Path

import tokenizers

from qcandle.api.resolve import tokenizer_metadata
from qcandle.text.tokenizer import Tokenizer

SIZES = (250_000, 500_000, 1_000_000)  # characters


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), 1000 * (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="anything that --tokenizer takes")
    parser.add_argument("prose", type=Path, help="a text file")
    args = parser.parse_args()
    metadata, prose = tokenizer_metadata(args.model), args.prose.read_text(encoding="utf-8")

    tokenizer, build = timed(Tokenizer, metadata)
    print(f"tokenizers {tokenizers.__version__}, {len(tokenizer)} tokens")
    print(f"start-up and a prompt of 300 characters: {build + timed(tokenizer.encode, prose[:300])[1]:.0f} ms")
    print(f"the first long text, which builds the whole model: {timed(tokenizer.encode, prose[:5000])[1]:.0f} ms")

    texts = {"prose": prose, "letters only": "".join(filter(str.isalpha, prose)), "one letter": "a", "spaces": " "}
    print(f"{'ms for characters':18}", *(f"{size:>10,}" for size in SIZES))
    for name, text in texts.items():
        text *= SIZES[-1] // len(text) + 1
        print(f"{name:18}", *(f"{timed(tokenizer.encode, text[:size])[1]:10.0f}" for size in SIZES), flush=True)


if __name__ == "__main__":
    main()
