"""Outside references: llama.cpp, public test data, and the measures that compare logits."""

import os
from pathlib import Path

import numpy as np
import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _folder(setting, what):
    if not os.path.isdir(os.environ.get(setting, "")):
        pytest.skip(f"set {setting} to {what}")
    return Path(os.environ[setting])


def public_data():
    return _folder("QCANDLE_TEST_DATA", "the folder of public test data (vocab/, text/)")


def llama_cpp_folder():
    return _folder("LLAMA_CPP_DIR", "a llama.cpp source tree with its tools in build/bin")


def llama_cpp_module():
    """`bench/peer.py` installs it with no library of its own, to use the one in LLAMA_CPP_LIB_PATH."""
    try:
        return pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    except FileNotFoundError:
        pytest.skip("set LLAMA_CPP_LIB_PATH to the folder of llama.cpp's libraries")


def llama_cpp_2023_folder():
    return _folder("LLAMA_CPP_2023", "a folder of 2023's llama-cpp-python releases")


def llama_cpp_logits(path, tokens, context=None, **settings):
    model = llama_cpp_module().Llama(
        str(path), n_ctx=context or len(tokens) + 8, logits_all=True, verbose=False, **settings
    )
    model.eval(list(tokens))
    logits = np.array(model.scores[: len(tokens)])
    model.close()
    return logits


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def mean_divergence(expected, actual):
    """Mean KL divergence of `actual` from `expected`, both [positions, vocabulary] logits."""

    def log_softmax(logits):
        shifted = logits.astype(float) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return float((np.exp(p) * (p - q)).sum(-1).mean())
