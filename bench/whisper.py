"""Whisper: qcandle against whisper.cpp and faster-whisper's int8, alternately, and all against transformers in float32.

python bench/whisper.py openai/whisper-base              # speed
python bench/whisper.py openai/whisper-base --accuracy   # word error rate

The recordings are llama.cpp's tools/mtmd/test-2.mp3, under $LLAMA_CPP_DIR, and tests/models/prose.txt read by
espeak-ng. Each engine runs in a process of its own. bench/whisper_peers.py has the decoding settings that they share.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from statistics import median

import child
import numpy as np
import whisper_peers

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from tests.support import speech  # noqa: E402

RECORDED = (
    "The New York Times from July 21, 1969. This isn't just newsprint and ink. This is the moment when humanity's "
    "oldest dream became front page reality. Men Walk on Moon declares the bold headline across America's newspaper "
    "of record. For over a century, the New York Times has documented our nation's most pivotal moments, but rarely "
    "has any story matched the cosmic significance of this one."
)
"""What test-2.mp3 says, model-labelled."""

VOICES = ("en-us", "en-gb", "en-us+f3", "en-gb-x-rp")


def recordings(passages: int, words: int) -> list[tuple[str, np.ndarray]]:
    """Texts and their samples: the real recording, then passages of whole sentences with at least `words` words."""
    found = [(RECORDED, speech.samples_of(Path(os.environ["LLAMA_CPP_DIR"], "tools/mtmd/test-2.mp3")))]
    sentences = re.split(r"(?<=[.?!])\s+", (ROOT / "tests/models/prose.txt").read_text(encoding="utf-8").strip())
    text = ""
    for sentence in sentences * len(VOICES):
        if len((text := f"{text} {sentence}").split()) >= words and len(found) <= passages:
            found.append((text, speech.spoken(text, VOICES[(len(found) - 1) % len(VOICES)])))
            text = ""
    return found


def transformers_texts(checkpoint: Path, clips: list[np.ndarray]) -> list[str]:
    import torch
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(checkpoint)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint, dtype=torch.float32)
    settings = {"temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0), "logprob_threshold": -1.0, "no_speech_threshold": 0.6}
    settings |= {"compression_ratio_threshold": 1.35, "return_timestamps": True}  # its ratio is of ids, not of text
    settings |= {"language": "en"} if model.generation_config.is_multilingual else {}
    texts = []
    torch.manual_seed(0)
    for samples in clips:
        padding = "longest" if len(samples) > 30 * speech.RATE else "max_length"
        inputs = processor(
            samples,
            sampling_rate=speech.RATE,
            truncation=False,
            padding=padding,
            return_attention_mask=True,
            return_tensors="pt",
        )
        texts += processor.batch_decode(model.generate(**inputs, **settings), skip_special_tokens=True)
    return texts


def accuracy(texts: dict[str, list[str]], truths: list[str]) -> None:
    def rate(expected: list[str], actual: list[str]) -> str:
        pairs = [(speech.words(a), speech.words(b)) for a, b in zip(expected, actual, strict=True)]
        return f"{sum(speech.word_errors(*pair) for pair in pairs) / sum(len(a) for a, _ in pairs):.2%}"

    print(f"Word error rates, over {sum(len(speech.words(text)) for text in truths)} words.\n")
    print("| Engine | All | The recording | espeak-ng | Against transformers' text |\n|---|---|---|---|---|")
    for engine, own in texts.items():
        cells = (
            rate(truths, own),
            rate(truths[:1], own[:1]),
            rate(truths[1:], own[1:]),
            rate(texts["transformers"], own),
        )
        print(f"| {engine} | {' | '.join(cells)} |")


def speed(rounds: list[dict[str, list[dict]]], clips: list[np.ndarray]) -> None:
    engines = list(rounds[0])
    print(f"| Recording | {' | '.join(engines)} |\n|---|{'---|' * len(engines)}")
    for index, samples in enumerate(clips):
        own, *others = (median(each[engine][index]["seconds"] for each in rounds) for engine in engines)
        cells = [f"{own:.2f} s", *(f"{seconds:.2f} s ({seconds / own:.2f} times ours)" for seconds in others)]
        print(f"| {'espeak-ng' if index else 'test-2.mp3'}, {len(samples) / speech.RATE:.0f} s | {' | '.join(cells)} |")


def main() -> None:
    import qcandle
    from qcandle.base import system
    from qcandle.loaders.locate import locate, model_name

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder of safetensors, or owner/repo")
    parser.add_argument("-q", default="Q8_0", help="the type of our file and of whisper.cpp's")
    parser.add_argument("-t", type=int, default=system.default_threads(), help="threads")
    parser.add_argument("-n", type=int, help="passages of about a minute (1 for speed, 6 for accuracy)")
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the files")
    parser.add_argument("--accuracy", action="store_true", help="compare with transformers, and time nothing")
    parser.add_argument("--engines", nargs="+", default=list(whisper_peers.ENGINES), choices=whisper_peers.ENGINES)
    parser.add_argument("--folder", type=Path, default=ROOT / ".peer/whisper", help="keeps the peers and the files")
    args = parser.parse_args()

    peers, name = whisper_peers.Peers(args.folder), model_name(checkpoint := locate(args.model)[0])
    if not (gguf := peers.folder / f"{name}-{args.q}.gguf").exists():
        qcandle.convert(checkpoint, gguf, args.q)
    commands = {
        "qcandle": (sys.executable, gguf),
        "whisper.cpp": (peers.python, peers.ggml(checkpoint, name, args.q)),
        "faster-whisper": (peers.python, peers.ctranslate2(checkpoint, name)),
    }
    passages = (6 if args.accuracy else 1) if args.n is None else args.n
    truths, clips = map(list, zip(*recordings(passages, 150), strict=True))
    np.savez(stored := peers.folder / f"{name}-{passages}.npz", *clips)

    def run(engine: str) -> list[dict]:
        python, path = commands[engine]
        return json.loads(child.run(python, whisper_peers.__file__, engine, path, args.t, stored).output)

    if args.accuracy:
        texts = {engine: [each["text"] for each in run(engine)] for engine in args.engines}
        texts["transformers"] = transformers_texts(checkpoint, clips)
        (peers.folder / f"{name}-texts.json").write_text(json.dumps(texts | {"truth": truths}, indent=1))
        accuracy(texts, truths)
    elif args.rounds:
        speed([{engine: run(engine) for engine in args.engines} for _ in range(args.rounds)], clips)


if __name__ == "__main__":
    main()
