"""Embedding or reranking: qcandle against transformers in float32, llama.cpp and onnxruntime, alternately.

python bench/embedding.py sentence-transformers/all-MiniLM-L6-v2 TEXT.txt
python bench/embedding.py cross-encoder/ms-marco-MiniLM-L6-v2 TEXT.txt --words 100 --onnx model_quantized.onnx

The model must pool by the mean, or be a BERT reranker. Each engine runs in a process of its own, and is timed from
strings to results after a first call. Those that pad get batches of 32 texts of like length, as sentence-transformers
makes them. llama.cpp runs our file, with flash attention and without. It has no token types, so its
scores differ.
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

QUERY = "when was the song first released"
PADDED_BATCH, PEER_BATCH = 32, 512  # texts, and tokens


def ours(job: dict):
    import qcandle

    model = qcandle.load(job["gguf"], "cpu", job["threads"])
    return lambda texts: model.rerank(QUERY, texts) if job["reranks"] else model.embed(texts)


def _padded(job: dict, forward):
    """`forward` maps a batch's numpy inputs to its hidden states or logits."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"])

    def run(texts: list[str]) -> np.ndarray:
        order, results = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), PADDED_BATCH):
            batch = [texts[index] for index in order[start : start + PADDED_BATCH]]
            pair = ([QUERY] * len(batch), batch) if job["reranks"] else (batch,)
            inputs = tokenizer(*pair, padding=True, truncation=True, max_length=job["length"], return_tensors="np")
            output = forward(inputs)
            results += list(
                output[:, 0] if job["reranks"] else np.einsum("btw,bt->bw", output, np.float32(inputs.attention_mask))
            )
        return np.array(results)[np.argsort(order)]

    return run


def float32(job: dict):
    import torch
    import transformers

    torch.set_num_threads(job["threads"])
    kind = transformers.AutoModelForSequenceClassification if job["reranks"] else transformers.AutoModel
    model = torch.inference_mode()(kind.from_pretrained(job["folder"]).float())
    return _padded(job, lambda inputs: model(**{name: torch.tensor(x) for name, x in inputs.items()})[0].numpy())


def onnx(job: dict):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    session = onnxruntime.InferenceSession(job["onnx"], options, ["CPUExecutionProvider"])
    return _padded(job, lambda inputs: session.run(None, {x.name: inputs[x.name] for x in session.get_inputs()})[0])


def peer(job: dict, flash: bool):
    import llama_cpp

    model = llama_cpp.Llama(job["gguf"], verbose=False)
    params = llama_cpp.llama_context_default_params()
    params.embeddings, params.kv_unified, params.flash_attn_type, params.n_seq_max = True, True, int(flash), 64
    params.n_ctx = params.n_batch = params.n_ubatch = max(PEER_BATCH, job["length"])
    params.n_threads = params.n_threads_batch = job["threads"]
    context, batch = (
        llama_cpp.llama_init_from_model(model.model, params),
        llama_cpp.llama_batch_init(params.n_batch, 0, 1),
    )
    width, query = (1, model.tokenize(QUERY.encode())) if job["reranks"] else (model.n_embd(), [])

    def step(sequences: list[list[int]]) -> list:
        rows = [(id, position, number) for number, ids in enumerate(sequences) for position, id in enumerate(ids)]
        for row, (batch.token[row], batch.pos[row], batch.seq_id[row][0]) in enumerate(rows):
            batch.n_seq_id[row], batch.logits[row] = 1, True
        batch.n_tokens = len(rows)
        assert llama_cpp.llama_decode(context, batch) == 0
        return [llama_cpp.llama_get_embeddings_seq(context, number)[:width] for number in range(len(sequences))]

    def run(texts: list[str]) -> np.ndarray:
        results, waiting = [], []
        for text in texts:
            *ids, closing = query + model.tokenize(text.encode(), special=True)[bool(query) :]
            ids = [*ids[: job["length"] - 1], closing]
            if len(waiting) == params.n_seq_max or sum(map(len, waiting)) + len(ids) > params.n_batch:
                results, waiting = results + step(waiting), []
            waiting.append(ids)
        return np.array(results + step(waiting))

    return run


ENGINES = {
    "qcandle": ours,
    "transformers, float32": float32,
    "llama.cpp": lambda job: peer(job, flash=False),
    "llama.cpp, flash attention": lambda job: peer(job, flash=True),
    "onnxruntime": onnx,
}


def work(path: Path, engine: str) -> None:
    """In the child: prints the seconds, and saves the results beside the job."""
    job = json.loads(path.read_text())
    run = ENGINES[engine](job)
    run(job["texts"][:PADDED_BATCH])
    start = time.perf_counter()
    results = run(job["texts"])
    print(time.perf_counter() - start)
    np.save(path.with_name(f"{engine}.npy"), results.reshape(len(job["texts"]), -1))


def agreement(results: np.ndarray, expected: np.ndarray) -> str:
    if expected.shape[1] == 1:
        return f"scores within {np.abs(results - expected).max():.2f}"
    cosines = (results * expected).sum(1) / np.linalg.norm(results, axis=1) / np.linalg.norm(expected, axis=1)
    return f"cosine at least {cosines.min():.4f}"


def prepare(args: argparse.Namespace, gguf: Path) -> tuple[dict, list[str]]:
    """The job, and the engines that can run it."""
    import qcandle
    from qcandle.api.loaded import load_model
    from qcandle.base import system
    from qcandle.loaders.locate import locate

    words, lengths = args.text.read_text(encoding="utf-8").split(), random.Random(0)
    starts = (lengths.randrange(len(words)) for _ in range(args.n))
    texts = [" ".join(words[start : start + lengths.randint(args.words // 2, 3 * args.words // 2)]) for start in starts]
    folder = locate(args.model)[0]
    with load_model(qcandle.convert(folder, gguf, args.q), "cpu") as model:
        job = {"reranks": model.reranks, "length": (model.reranker if model.reranks else model.embedder).max_length}
        absent = ["llama.cpp"] * (model.metadata["general.architecture"] == "mpnet") + ["onnxruntime"] * (not args.onnx)
    job |= {"folder": str(folder), "gguf": str(gguf), "onnx": args.onnx, "texts": texts}
    return job | {"threads": args.t or system.default_threads()}, [
        e for e in ENGINES if not e.startswith(tuple(absent))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder of safetensors, or owner/repo")
    parser.add_argument("text", type=Path, help="prose to take the texts from")
    parser.add_argument("-n", type=int, default=256, help="texts")
    parser.add_argument("--words", type=int, default=40, help="in a text, on average")
    parser.add_argument("-q", default="Q8_0", help="the type of our file")
    parser.add_argument("-t", type=int, help="threads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--onnx", metavar="FILE", help="the same model for onnxruntime, such as its int8 export")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        path = Path(name, "job.json")
        job, engines = prepare(args, path.with_name("model.gguf"))
        path.write_text(json.dumps(job))
        command, threads = (sys.executable, __file__, "--child", path), {"OMP_NUM_THREADS": str(job["threads"])}
        rounds = [{e: float(child.run(*command, e, **threads).output) for e in engines} for _ in range(args.rounds)]
        results = {engine: np.load(path.with_name(f"{engine}.npy")) for engine in engines}
    print("| Engine | Texts/s | qcandle's speed over it | Against float32 |\n|---|---|---|---|")
    for engine in engines:
        rate, ratio = args.n / median(r[engine] for r in rounds), median(r[engine] / r["qcandle"] for r in rounds)
        print(
            f"| {engine} | {rate:.1f} | {ratio:.2f} | {agreement(results[engine], results['transformers, float32'])} |"
        )


if __name__ == "__main__":
    work(Path(sys.argv[2]), sys.argv[3]) if sys.argv[1:2] == ["--child"] else main()
