"""The fixtures' writers against the programs that read these layouts at the time.

LLAMA_CPP_2023 is a folder of unpacked llama-cpp-python releases, each with its library built in its llama_cpp/.
"""

import subprocess
import sys

import numpy as np
import pytest

from qcandle.loaders import open_file
from tests.support import files, old_llama_cpp, tiny
from tests.support.oracles import llama_cpp_2023_folder, relative_error

TOKENS = [1, 260, 70, 262]
PLAIN = ["F32", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]


@pytest.mark.parametrize(
    ("release", "container", "version", "types"),
    [
        ("0.1.48", "ggml", 0, PLAIN[:4]),
        ("0.1.48", "ggmf", 1, PLAIN[:4]),
        ("0.1.48", "ggjt", 1, PLAIN),
        ("0.1.50", "ggjt", 2, PLAIN),
        ("0.1.78", "ggjt", 3, PLAIN),
        ("0.1.78", "ggjt", 3, ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]),
        ("0.1.79", "gguf", 1, ["F16", "Q4_0"]),
    ],
)
def test_they_compute_our_logits(tmp_path, release, container, version, types):
    folder = llama_cpp_2023_folder() / f"llama_cpp_python-{release}"
    paths = [tmp_path / kind for kind in types]
    for path in paths:  # these releases know only a few layer counts, and derive the hidden size from the width
        width = 256 if path.name.endswith("K") else 64
        sizes = {"layers": 32, "width": width, "hidden": 3 * width, "heads": 2, "kv_heads": 2}
        rows = 272 if version < 2 and container != "gguf" else len(files.PIECES)  # 0.1.48 misjudges odd tensor sizes
        model = files.small_model(format=path.name, vocabulary=rows, **sizes)
        if container == "gguf":
            model.metadata["llama.rope.dimension_count"] = width // 2
            path.write_bytes(files.raw_gguf(model.metadata, files.raw_tensors(model), version))
        else:
            path.write_bytes(files.ggml_file(model, container, version))
    subprocess.run([sys.executable, old_llama_cpp.__file__, folder, ",".join(map(str, TOKENS)), *paths], check=True)
    for path in paths:
        ours = tiny.logits(open_file(path, norm_eps=1e-6), TOKENS)[-1]
        assert relative_error(ours, np.load(f"{path}.npy")) < 0.1, path.name  # they round activations to 8 bits
