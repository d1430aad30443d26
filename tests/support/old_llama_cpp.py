"""Logits from a 2023 release of llama-cpp-python: old_llama_cpp.py RELEASE_FOLDER TOKEN,... MODEL...

Each model's logits for the last token go to MODEL.npy. It is a script of its own so that releases do not meet.
"""

import ctypes
import runpy
import sys

import numpy as np

if __name__ == "__main__":
    api = runpy.run_path(f"{sys.argv[1]}/llama_cpp/llama_cpp.py")
    tokens = [int(token) for token in sys.argv[2].split(",")]
    for path in sys.argv[3:]:
        settings = api["llama_context_default_params"]()
        settings.n_ctx, settings.rms_norm_eps = 32, 1e-6  # the first releases have this epsilon built in
        if "llama_load_model_from_file" in api:
            model = api["llama_load_model_from_file"](path.encode(), settings)
            context = api["llama_new_context_with_model"](model, settings)
        else:
            context = api["llama_init_from_file"](path.encode(), settings)
        assert not api["llama_eval"](context, (ctypes.c_int * len(tokens))(*tokens), len(tokens), 0, 1)
        np.save(f"{path}.npy", np.float32(api["llama_get_logits"](context)[: api["llama_n_vocab"](context)]))
        api["llama_free"](context)
