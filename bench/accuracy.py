"""How far each engine's logits are from a float32 run of a file's own dequantized weights. Needs llama-cpp-python.

python bench/accuracy.py smol.gguf text.txt
"""

import sys
from pathlib import Path

import qcandle

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.oracles import llama_cpp_logits, mean_divergence


def main(path: str, text: str) -> None:
    tokens = qcandle.load_tokenizer(path).encode(Path(text).read_text()[:10_000])[:384]

    def logits(**settings: str) -> object:
        with qcandle.load(path, **settings) as model:
            return model.logits(tokens)

    expected = logits(device="numpy")
    for name, actual in (
        ("qcandle", logits(device="cpu")),
        ("qcandle, --kv-type q8_0", logits(device="cpu", kv_type="q8_0")),
        ("llama.cpp", llama_cpp_logits(path, tokens)),
    ):
        print(f"{name}: mean KL divergence {mean_divergence(expected, actual):.5f} over {len(tokens)} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
