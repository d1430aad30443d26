"""Programs written against release 027695f keep working, and the files that it wrote still open."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

import qcandle
from tests.compatibility import stored, surface
from tests.support.serving import serving

ROOT = Path(__file__).parents[2]
RELEASE = json.loads(stored.SURFACE.read_text())
SETTINGS = {
    "max_tokens": 3, "temperature": 0.5, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.1,
    "repeat_last_n": 8, "presence_penalty": 0.1, "frequency_penalty": 0.1, "logit_bias": {5: 1.0}, "seed": 1,
    "stop": ["never"], "logprobs": 2, "json_schema": {"type": "object"},
}  # fmt: skip


@pytest.fixture(scope="module")
def signatures():
    return surface.signatures(stored.MODEL)


@pytest.mark.parametrize("name", RELEASE["signatures"])
def test_signatures(name, signatures):
    old, new = RELEASE["signatures"][name], signatures[name]
    if old is None:
        assert new is None
        return
    defaults = {parameter: default for parameter, _, default in new}
    for position, (parameter, kind, default) in enumerate(old):
        if kind == "POSITIONAL_OR_KEYWORD":
            assert new[position][:2] == [parameter, kind]
        if kind != "VAR_KEYWORD":
            assert parameter in defaults and default in (None, defaults[parameter])
    required = {parameter for parameter, kind, default in new if default is None and not kind.startswith("VAR")}
    assert required <= {parameter for parameter, _, default in old if default is None}


def test_names_and_generation_settings():
    assert {"Model", "QcandleError", "convert", "load", "load_tokenizer", "quantize"} <= set(qcandle.__all__)
    with qcandle.load(stored.MODEL, device="numpy") as model:
        assert isinstance(model, qcandle.Model)
        text = model.chat(surface.QUESTION, **SETTINGS).text
        assert text.startswith("{")
        assert "".join(model.stream(surface.QUESTION, **SETTINGS)) == text
        assert model.generate_batch([surface.QUESTION], **SETTINGS)[0].text == text


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_flags(command):
    old = RELEASE["flags"][command]
    new = surface.command_flags(str(ROOT / command) if command.endswith(".py") else command)
    assert not old.keys() - new.keys()
    for flag, takes in old.items():
        wider = {None: ("?", "+", "*"), "?": ("*",), "+": ("*",), 0: ("?",)}.get(takes["values"], ())
        assert new[flag]["values"] in (takes["values"], *wider), flag
        assert new[flag]["choices"] is None or set(takes["choices"]) <= set(new[flag]["choices"]), flag
    assert not [flag for flag, takes in new.items() if takes["required"] and not old.get(flag, {}).get("required")]


def test_routes_and_their_fields():
    with serving(stored.MODEL, "--device", "numpy") as server:
        replies = surface.replies(server)
    for request, fields in RELEASE["replies"].items():
        assert not set(fields) - set(replies[request]), request


def test_tokens():
    tokenizer = qcandle.load_tokenizer(stored.MODEL)
    assert {text: tokenizer.encode(text) for text in RELEASE["tokens"]} == RELEASE["tokens"]


def test_an_importance_matrix_still_guides_quantizing(tmp_path):
    def tensors(path):
        return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def weighted_error(path, name="blk.0.attn_v.weight"):
        original, rounded = (tensors(file)[name] for file in (stored.MODEL, path))
        exact, near = (gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in (original, rounded))
        return (np.square(exact - near) * tensors(stored.IMATRIX)[f"{name}.in_sum2"].data).sum()

    plain = qcandle.convert(stored.MODEL, tmp_path / "plain.gguf", "Q4_0")
    guided = qcandle.convert(stored.MODEL, tmp_path / "guided.gguf", "Q4_0", imatrix=stored.IMATRIX)
    assert weighted_error(guided) < weighted_error(plain)


def test_a_saved_chat_loads_and_gets_the_same_answer(tmp_path):
    lines = [f"/load {stored.CHAT}", f"/save {tmp_path}/loaded.json", "/retry", f"/save {tmp_path}/retried.json"]
    surface.type_into_chat(stored.MODEL, lines, *stored.CHAT_FLAGS)
    for name in ("loaded.json", "retried.json"):
        assert json.loads((tmp_path / name).read_bytes()) == json.loads(stored.CHAT.read_bytes())
