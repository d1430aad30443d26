"""Time to the first token of an answer about an image, alternated with llama.cpp on the same two files.

    python bench/vision.py HuggingFaceTB/SmolVLM-256M-Instruct "$LLAMA_CPP_DIR/tools/mtmd/test-1.jpeg"

The time runs from the image's file to the first logits, with the model loaded and nothing of the image cached.
Both engines must make the same number of tokens of it. With --exact, qcandle's greedy text in F32 is compared with
transformers' instead, for each of several images.
"""

import argparse
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import mtmd
from PIL import Image

import qcandle
from qcandle.api.loaded import load_model
from qcandle.base import system
from qcandle.loaders.locate import locate

QUESTION = "Describe this image in detail."

Engine = Callable[[bytes], tuple[int, int]]
"""From an image's file to the prompt's length and the first token."""


def chat(image: object, **options: str) -> list[dict]:
    parts = [{"type": "image", "image": image, **options}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def ours(model: qcandle.Model) -> Engine:
    def run(data: bytes) -> tuple[int, int]:
        reply = model.chat(chat(data), max_tokens=1, temperature=0)
        assert reply.cached_tokens < 16
        return reply.prompt_tokens, reply.tokens[0]

    return run


def theirs(peer: mtmd.Peer, prompt: str) -> Engine:
    def run(data: bytes) -> tuple[int, int]:
        chunks = peer.chunks(prompt, Image.open(io.BytesIO(data)).convert("RGB"))
        return peer.length(chunks), int(peer.logits(chunks).argmax())

    return run


def speed(args: argparse.Namespace, folder: Path) -> None:
    path = Path(args.model)
    if not path.is_file():
        path = qcandle.convert(args.model, folder / "model.gguf", args.q, mmproj_type=args.mmproj_type)
    threads, data = args.t or system.default_threads(), args.images[0].read_bytes()
    loaded = load_model(path, "cpu", threads)
    template = loaded.generator.template
    prompt = template.render(chat(None)).replace(template.image_reader().placeholder, mtmd.MARKER)
    engines = {"qcandle": ours(qcandle.Model(loaded))}
    for flash in args.flash:
        peer = mtmd.Peer(path, path.with_name(f"mmproj-{path.name}"), threads, 4096, flash == "on")
        engines[f"llama.cpp, flash attention {flash}"] = theirs(peer, prompt)
    qcandle.Model(loaded).chat(chat(data, detail="low"), max_tokens=1)  # loads the tower, as the peer has
    seconds, results = {name: list[float]() for name in engines}, {}
    for index in range(args.rounds):
        for name, engine in engines.items():
            start = time.perf_counter()
            results[name] = engine(data + bytes(index))  # with more padding it is a new image to our caches
            seconds[name].append(time.perf_counter() - start)
            print(f"{name}: {seconds[name][-1]:.2f} s", file=sys.stderr)
    assert len({length for length, _ in results.values()}) == 1, results
    print("| Engine | Prompt tokens | First token | Seconds | qcandle's speed over it |\n|---|---|---|---|---|")
    for name, (length, token) in results.items():
        ratio = median(other / own for other, own in zip(seconds[name], seconds["qcandle"], strict=True))
        print(
            f"| {name} | {length} | {loaded.tokenizer.decode([token])!r} | {median(seconds[name]):.2f} | {ratio:.2f} |"
        )


def exactness(args: argparse.Namespace) -> None:
    import torch
    import transformers

    folder = locate(args.model)[0]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    model, same = qcandle.load(f"{folder}:F32", "cpu", args.t), True
    for path in args.images:
        text = processor.apply_chat_template(chat(None), add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = oracle.generate(**inputs, do_sample=False, max_new_tokens=args.n)[0, length:].tolist()
        reply = model.chat(chat(path), max_tokens=args.n, temperature=0)
        agrees = reply.prompt_tokens == length and reply.tokens == [
            t for t in tokens if t not in model.tokenizer.end_ids
        ]
        verdict = "the same" if agrees else "DIFFERENT"
        print(f"{path.name}: {length} + {len(reply.tokens)} tokens, {verdict}: {reply.text!r}")
        if not agrees:
            same = False
            print(f"transformers: {processor.decode(tokens)!r}")
    raise SystemExit(not same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder of safetensors, owner/repo, or NAME.gguf beside mmproj-NAME.gguf")
    parser.add_argument("images", type=Path, nargs="+", help="only the first is timed")
    parser.add_argument("-q", default="Q8_0", help="the type of the text model")
    parser.add_argument("--mmproj-type", default="Q8_0", help="the type of the tower")
    parser.add_argument("-t", type=int, help="threads")
    parser.add_argument("--flash", nargs="+", choices=("on", "off"), default=["on", "off"], help="llama.cpp's to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--exact", action="store_true", help="compare greedy texts with transformers")
    parser.add_argument("-n", type=int, default=64, help="tokens to compare")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        exactness(args) if args.exact else speed(args, Path(folder))


if __name__ == "__main__":
    main()
