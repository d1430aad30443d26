"""How far each engine's logits are from a float32 run of a file's own dequantized weights. Needs llama-cpp-python.

python bench/accuracy.py smol.gguf text.txt [TOKENS]
"""

import sys
from pathlib import Path
from statistics import mean

import qcandle

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.oracles import llama_cpp_logits, mean_divergence


def main(path: str, text: str, count: str = "384") -> None:
    tokens = qcandle.load_tokenizer(path).encode(Path(text).read_text()[: 26 * int(count)])[: int(count)]

    def logits(**settings: str) -> object:
        with qcandle.load(path, **settings) as model:
            return model.logits(tokens)

    expected = logits(device="numpy")
    for name, compute in (
        ("qcandle", lambda: logits(device="cpu")),
        ("qcandle, --kv-type q8_0", lambda: logits(device="cpu", kv_type="q8_0")),
        ("llama.cpp", lambda: llama_cpp_logits(path, tokens)),
    ):
        divergence = mean(mean_divergence(*rows) for rows in zip(expected, compute(), strict=True))
        print(f"{name}: mean KL divergence {divergence:.5f} over {len(tokens)} tokens", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
