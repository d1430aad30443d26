"""What `qcandle inspect -c N` predicts, against a process that reads a prompt of that length.

python bench/estimate.py smol.gguf -c 2048
"""

import argparse
import json
import sys
from pathlib import Path

import child


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("-c", type=int, default=2048, help="the context")
    parser.add_argument("--tokenizer", default="", help="for a random model, which has none")
    args = parser.parse_args()
    print("| Model | Peak MB | Estimate | Prefill, tokens/s | Estimate | Decode | Estimate |\n" + "|---" * 7 + "|")
    for model in args.models:
        guess = json.loads(child.qcandle("inspect", model, "-c", args.c, "--json").output)["estimate"]
        child.run(sys.executable, "-c", RUN, model, 300, args.tokenizer)  # compiles the kernels
        result, speed = child.run(sys.executable, "-c", RUN, model, args.c, args.tokenizer), guess["tokens_per_second"]
        prefill, decode = map(float, result.output.split())
        pairs = (
            result.peak_bytes / 1e6,
            guess["peak_bytes"] / 1e6,
            prefill,
            speed["prefill"],
            decode,
            speed["decode_at_end"],
        )
        print(f"| {Path(model).name} | " + " | ".join(f"{value:.0f}" for value in pairs) + " |", flush=True)


RUN = """import random, sys, qcandle
context = int(sys.argv[2])
model = qcandle.load(sys.argv[1], "cpu", context=context, tokenizer=sys.argv[3] or None)
model.tokenizer.encode("Hello")
prompt = random.choices(range(len(model.tokenizer)), k=context - 17)
result = model.generate(prompt, max_tokens=17, logit_bias=dict.fromkeys(model.tokenizer.end_ids, -100))
print(len(prompt) / result.prompt_seconds, 16 / result.generation_seconds)"""

if __name__ == "__main__":
    main()
