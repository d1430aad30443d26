"""Outside references: llama.cpp, public test data, and the measures that compare logits."""

import ctypes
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


def llama_cpp_draft(path, tokens):
    """Its head's logits and hidden states for each token after the first, given its model's for the token before."""
    peer = llama_cpp_module()
    settings, contexts = peer.llama_model_default_params(), []
    settings.load_mtp = True
    model = peer.llama_model_load_from_file(str(path).encode(), settings)
    assert model

    def run(kind, tokens, states):
        settings = peer.llama_context_default_params()
        settings.ctx_type, settings.n_ctx, settings.n_threads, settings.n_threads_batch = kind, 256, 1, 1
        contexts.append(context := peer.llama_init_from_model(model, settings))
        peer.llama_set_embeddings_nextn(context, True, False)
        batch = peer.llama_batch_ext_init(context)
        for position, token in enumerate(tokens):
            index = peer.llama_batch_ext_add_token(batch, 0, token)
            peer.llama_batch_ext_set_pos(batch, index, (ctypes.c_int32 * 4)(*[position] * 4))
            peer.llama_batch_ext_set_output_logits(batch, index, True)
            if states is not None:
                state = peer.llama_embd(np.ctypeslib.as_ctypes(states[position]), 1, states.shape[1])
                assert peer.llama_batch_ext_set_embd_state(batch, index, state)
        assert peer.llama_process(context, peer.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        peer.llama_batch_ext_free(batch)
        sizes = peer.llama_vocab_n_tokens(peer.llama_model_get_vocab(model)), peer.llama_model_n_embd(model)
        rows = peer.llama_get_logits(context), peer.llama_get_embeddings_nextn(context)
        return [np.ctypeslib.as_array(each, (len(tokens), size)).copy() for each, size in zip(rows, sizes, strict=True)]

    results = run(1, tokens[1:], run(0, tokens[:-1], None)[1])
    for context in contexts:
        peer.llama_free(context)
    peer.llama_model_free(model)
    return results


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def mean_divergence(expected, actual):
    """Mean KL divergence of `actual` from `expected`, both [positions, vocabulary] logits."""

    def log_softmax(logits):
        shifted = logits.astype(float) - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return float((np.exp(p) * (p - q)).sum(-1).mean())
