"""Random RWKV models, their logits from the `rwkv` package, and their tensors under each publisher's names."""

import contextlib
import functools
import importlib.util
import io
import json
import os
import re
from unittest import mock

import numpy as np
import pytest

from tests.support import tiny

WIDTH, HEADS, HEAD_SIZE, INNER, LAYERS = 256, 4, 64, 320, 3
RANKS = {"w": 64, "a": 48, "v": 32, "g": 96}


@functools.cache
def weights(version):
    """Under the names, and in the shapes, of the checkpoints of RWKV's authors."""
    random, tensors, row, heads = np.random.default_rng(version), {}, (1, 1, WIDTH), (HEADS, HEAD_SIZE)

    def uniform(name, shape, low=0, high=1):
        tensors[name] = random.uniform(low, high, shape).astype(np.float32)

    def matrix(name, *shape, inputs=-1):
        uniform(name, shape, *np.array([-1, 1]) * (3 / shape[inputs]) ** 0.5)

    def norm(name):
        uniform(f"{name}.weight", WIDTH, 0.5, 1.5)
        uniform(f"{name}.bias", WIDTH, -0.3, 0.3)

    def low_rank(name, rank):
        matrix(f"{name}1", WIDTH, rank, inputs=0)
        matrix(f"{name}2", rank, WIDTH, inputs=0)

    for name in ("emb", "head"):
        matrix(f"{name}.weight", 256, WIDTH)
    for name in ("blocks.0.ln0", "ln_out"):
        norm(name)
    shift = {6: "time_maa_", 7: "x_"}.get(version, "time_mix_")
    shifts = [f"att.{shift}{each}" for each in {4: "kvr", 5: "kvrg", 6: "xwkvrg", 7: "rwkvag"}[version]]
    shifts += [f"ffn.{shift}{each}" for each in ("k" if version == 7 else "kr")]
    squares = ["att.receptance", "att.key", "att.value", "att.output"]
    squares += ["att.gate"] * (version in (5, 6)) + ["ffn.receptance"] * (version < 7)
    for block in (f"blocks.{layer}." for layer in range(LAYERS)):
        att, ffn = block + "att.", block + "ffn."
        for name in ["ln1", "ln2"] + ["att.ln_x"] * (version > 4):
            norm(block + name)
        for name in shifts:
            uniform(block + name, row)
        for name in squares:
            matrix(f"{block}{name}.weight", WIDTH, WIDTH)
        matrix(ffn + "key.weight", INNER, WIDTH)
        matrix(ffn + "value.weight", WIDTH, INNER)
        if version == 4:
            uniform(att + "time_decay", WIDTH, -4, 0)
            uniform(att + "time_first", WIDTH, -1, 1)
        if version in (5, 6):
            uniform(att + "time_decay", heads if version == 5 else row, -4, 0)
            uniform(att + "time_faaaa", heads, -1, 1)
        if version == 6:
            matrix(att + "time_maa_w1", WIDTH, 5 * 32, inputs=0)
            uniform(att + "time_maa_w2", (5, 32, WIDTH), -0.1, 0.1)
            low_rank(att + "time_decay_w", 64)
        if version == 7:
            for name, rank in RANKS.items():
                low_rank(att + name, rank)
            for name in ("w0", "a0", "v0", "k_k", "k_a"):
                uniform(att + name, row, *((-4, 0) if name == "w0" else (-1, 2)))
            uniform(att + "r_k", heads, -0.2, 0.2)
    return tensors


@functools.cache
def logits(version):
    """The package picks its version as it is imported, so each gets a module of its own. Scripting is only slow."""
    pytest.importorskip("rwkv")
    import torch

    spec, state = importlib.util.find_spec("rwkv.model"), {n: torch.tensor(v) for n, v in weights(version).items()}
    package = importlib.util.module_from_spec(spec)
    with (
        mock.patch.dict(os.environ, RWKV_JIT_ON="0", RWKV_CUDA_ON="0", RWKV_V7_ON=str(int(version == 7))),
        mock.patch.multiple(torch.jit, ScriptModule=torch.nn.Module, script=lambda f: f, script_method=lambda f: f),
        mock.patch("torch.load", return_value=state),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        spec.loader.exec_module(package)
        return package.RWKV("random", "cpu fp32").forward(tiny.TOKENS, None, full_output=True)[0].numpy()


def _renamed(tensors, *rules):
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): values for name, values in tensors.items()}
    return tensors


def _spelled_out(tensors):
    return _renamed(
        tensors, *((f"time_mix_{name[0]}$", f"time_mix_{name}") for name in ("key", "value", "receptance", "gate"))
    )


def as_transformers(version):
    parts = ("^emb", "embeddings"), ("ln0", "pre_ln"), (r"\.att\.", ".attention."), (r"\.ffn\.", ".feed_forward.")
    return _spelled_out(_renamed(weights(version), *parts, ("^(?!head)", "rwkv.")))


def as_candle(version):
    return _spelled_out(_renamed(as_transformers(version), ("time_maa", "time_mix")))


def as_fla(joined=False):
    """Its first layout has a layer's six token shifts `joined`."""
    tensors = {name: values for name, values in weights(7).items() if not re.match(r"blocks\.0\.att\.v\d", name)}
    for name, values in tensors.items():
        tensors[name] = values.T if name[-1] in "12" else values if ".att.x_" in name else values.squeeze()
    for att in (f"blocks.{layer}.att." for layer in range(LAYERS * joined)):
        tensors[att + "x_x"] = np.stack([tensors.pop(f"{att}x_{each}").ravel() for each in "rwkvag"])
    names = {"ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm", "ln_x": "g_norm", "ln_out": "norm"}
    names |= {"^emb": "embeddings", "^blocks": "layers", r"att\.([rkvo])\w+\.weight": r"att.\1_proj.weight"}
    names |= {"0$": "_lora.lora.2.bias", "1$": "_lora.lora.0.weight", "2$": "_lora.lora.2.weight"}
    return _renamed(tensors, *names.items(), (r"\.att\.", ".attn."), ("^", "model."), ("model.head", "lm_head"))


_SIZES = {"vocab_size": 256, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
_OLDER = _SIZES | {"head_size": HEAD_SIZE, "layer_norm_epsilon": 1e-5, "rescale_every": 2}
_FLA = {"head_dim": HEAD_SIZE, "norm_eps": 1e-5, "hidden_act": "sqrelu", "num_heads": None, "attn": None}
_FLA |= {f"{name}_low_rank_dim": rank for name, rank in zip(("decay", "a", "v", "gate"), RANKS.values(), strict=True)}
CONFIGS = {
    5: _OLDER | {"model_type": "rwkv5", "architectures": ["Rwkv5ForCausalLM"]},
    6: _OLDER | {"model_type": "rwkv6", "architectures": ["Rwkv6ForCausalLM"]},
    7: _SIZES | _FLA | {"model_type": "rwkv7", "architectures": ["RWKV7ForCausalLM"]},
}


def save(folder, tensors, config=None, name="model.safetensors"):
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    save_file({key: np.ascontiguousarray(values) for key, values in tensors.items()}, folder / name)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder
