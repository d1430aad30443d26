"""T5: qcandle against llama.cpp on the same file, alternately, and both against transformers in float32.

python bench/t5.py google/flan-t5-small TEXT.txt
python bench/t5.py google-t5/t5-small TEXT.txt -q F32 --accuracy

Each engine runs in a process of its own, and is timed from strings to a fixed number of greedy tokens, after a first
call. No prompt is used twice, and neither speculates.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import child
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.t5_peer import Peer

START, END = 0, 1
WORKLOADS = {  # the task, words in a prompt, tokens written, and prompts at once
    "translate a sentence": ("translate English to German", 20, 32, 1),
    "summarize a page": ("summarize", 250, 64, 1),
    "translate 8 sentences at once": ("translate English to German", 20, 32, 8),
}


def ours(job: dict, together: int):
    import qcandle

    model = qcandle.load(job["gguf"], "cpu", job["threads"], speculation=False)
    return lambda prompts, count: model.generate_batch(prompts, max_tokens=count, temperature=0, logit_bias={END: -100})


def peer(job: dict, together: int):
    import llama_cpp

    model = Peer(llama_cpp, job["gguf"], job["threads"], together)

    def run(prompts: list[str], count: int) -> None:
        model.encode([model.tokenize(prompt.encode()) for prompt in prompts])
        tokens = [[START]] * len(prompts)
        for position in range(count):
            logits = model.decode(tokens, position)
            logits[:, END] = -np.inf
            tokens = logits.argmax(1)[:, None].tolist()

    return run


ENGINES = {"qcandle": ours, "llama.cpp": peer}


def work(path: Path, engine: str) -> None:
    """In the child: prints the median seconds of each workload."""
    job, seconds = json.loads(path.read_text()), {}
    for name, (_, _, count, together) in WORKLOADS.items():
        run, times = ENGINES[engine](job, together), []
        for prompts in job["prompts"][name]:
            start = time.perf_counter()
            run(prompts, count)
            times.append(time.perf_counter() - start)
        seconds[name] = median(times[1:])
    print(json.dumps(seconds))


def speed(job: dict, rounds: int) -> None:
    (path := Path(job["gguf"]).with_name("job.json")).write_text(json.dumps(job))
    command = (sys.executable, __file__, "--child", path)
    results = [{engine: json.loads(child.run(*command, engine).output) for engine in ENGINES} for _ in range(rounds)]
    print("| Workload | qcandle, ms | llama.cpp, ms | Ratio |\n|---|---|---|---|")
    for name in WORKLOADS:
        own, other = (1000 * median(each[engine][name] for each in results) for engine in ENGINES)
        print(f"| {name} | {own:.1f} | {other:.1f} | {other / own:.2f} |")


def accuracy(job: dict, folder: Path) -> None:
    """The divergence is over the tokens that transformers writes. A gap is between its logits of two choices."""
    import llama_cpp
    import torch
    import transformers

    from qcandle.api.loaded import load_model
    from qcandle.runtime.encoder_input import EncoderInput
    from qcandle.runtime.engine import Feed
    from qcandle.runtime.sequence import Sequence
    from tests.support.oracles import mean_divergence

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    oracle = transformers.T5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    model, other = load_model(job["gguf"], "cpu", job["threads"]), Peer(llama_cpp, job["gguf"], job["threads"])
    scale = oracle.config.d_model**-0.5 if model.metadata["t5.scale_decoder_outputs"] else 1  # llama.cpp leaves it out
    rows: dict[str, list[np.ndarray]] = {"transformers": [], "qcandle": [], "llama.cpp": []}
    for prompt in (prompt for batches in job["prompts"].values() for batch in batches for prompt in batch):
        ids = tokenizer(prompt).input_ids
        assert model.tokenizer.encode(prompt) == ids
        written = oracle.generate(
            torch.tensor([ids]), max_new_tokens=48, output_logits=True, return_dict_in_generate=True
        )
        tokens = written.sequences[0, :-1].tolist()
        rows["transformers"].append(torch.cat(written.logits).numpy())
        rows["qcandle"] += model.engine.step([Feed(Sequence(), tokens, len(tokens), source=EncoderInput(ids))])
        rows["llama.cpp"].append(other.logits(ids, tokens) * scale)
    expected = rows.pop("transformers")
    print("| Engine | KL divergence | Same top token | Same greedy text | Widest gap |\n|---|---|---|---|---|")
    for engine, logits in rows.items():
        same = [a.argmax(1) == b.argmax(1) for a, b in zip(expected, logits, strict=True)]
        divergence = np.average(list(map(mean_divergence, expected, logits)), weights=list(map(len, same)))
        gap = max((a.max(1) - a[range(len(a)), b.argmax(1)]).max() for a, b in zip(expected, logits, strict=True))
        agreement = f"{np.concatenate(same).mean():.1%} | {sum(map(all, same))} of {len(same)}"
        print(f"| {engine} | {divergence:.2g} | {agreement} | {gap:.2g} |")


def main() -> None:
    import qcandle
    from qcandle.base import system
    from qcandle.loaders.locate import locate

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder of safetensors, or owner/repo")
    parser.add_argument("text", type=Path, help="prose to take the prompts from")
    parser.add_argument("-n", type=int, default=3, help="timed calls of each workload in a round")
    parser.add_argument("-q", default="Q8_0", help="the type of our file")
    parser.add_argument("-t", type=int, help="threads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--accuracy", action="store_true", help="compare with transformers, and time nothing")
    args = parser.parse_args()
    words, draws = args.text.read_text(encoding="utf-8").split(), random.Random(0)

    def prompt(task: str, length: int) -> str:
        start = draws.randrange(len(words) - length)
        return f"{task}: {' '.join(words[start : start + length])}"

    prompts = {
        name: [[prompt(task, length) for _ in range(together)] for _ in range(args.n + 1)]
        for name, (task, length, _, together) in WORKLOADS.items()
    }
    with tempfile.TemporaryDirectory() as name:
        folder = locate(args.model)[0]
        gguf = qcandle.convert(folder, Path(name, "model.gguf"), args.q)
        job = {"gguf": str(gguf), "threads": args.t or system.default_threads(), "prompts": prompts}
        accuracy(job, folder) if args.accuracy else speed(job, args.rounds)


if __name__ == "__main__":
    work(Path(sys.argv[2]), sys.argv[3]) if sys.argv[1:2] == ["--child"] else main()
