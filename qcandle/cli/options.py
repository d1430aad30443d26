"""Flags that several commands share."""

import argparse
import io
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import json_value, read_stream, read_text

if TYPE_CHECKING:
    from qcandle.api.loaded import LoadedModel
    from qcandle.cluster.job import Job

# Each is an argument of `load`. A command passes those that it has flags for.
_LOAD_OPTIONS = (
    *("threads", "context", "device", "gpu_layers", "kv_type", "tokenizer", "norm_eps", "rope_base"),
    *("lookup", "draft", "parallel", "chat_template", "mmproj", "lora", "mmap", "cpu_experts"),
)

_WRAPPER_KEYS = ("response_format", "json_schema", "schema", "format", "function", "parameters", "input_schema")
_SCHEMA_KEYS = {"properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}

# name: (type, help)
SAMPLING: dict[str, tuple[type, str]] = {
    "temperature": (float, "0 is greedy (0.8)"),
    "top_k": (int, "keep this many of the likeliest tokens; 0 keeps all (40)"),
    "top_p": (float, "keep the likeliest tokens that hold this share of the probability (0.95)"),
    "min_p": (float, "keep tokens at least this likely, relative to the best (0.05)"),
    "repeat_penalty": (float, "divides the logits of recent tokens (1, which is off)"),
    "repeat_last_n": (int, "how many tokens count as recent (64)"),
    "presence_penalty": (float, "subtracted from the logit of each token in the answer so far (0)"),
    "frequency_penalty": (float, "the same, for each time that it occurs (0)"),
    "seed": (int, "the same seed gives the same text (random)"),
}


def text_argument(argument: str) -> str:
    """Python leaves bytes that the locale's encoding lacks as lone surrogates. They are read like any other text."""
    if re.search("[\udc80-\udcff]", argument):
        return read_stream(io.BytesIO(os.fsencode(argument)), "An argument")
    return argument


def _layers(argument: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", argument):
        raise argparse.ArgumentTypeError(f"{argument!r} is not a number of layers. For all, put the flag last.")
    return int(argument)


def add_model_options(parser: argparse.ArgumentParser, threads: Callable[[str], object] = int) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-t", "--threads", type=threads, metavar="N", help="CPU threads (default: the physical cores)")
    add("-c", "--context", type=int, metavar="N", help="most tokens in a sequence (default: the model's own)")
    add("--device", default="auto", help="auto (default), cpu, cuda[:N], webgpu[:N], or several GPUs as cuda:0,cuda:1")
    add("--gpu-layers", type=int, metavar="N", help="layers on the GPU; the rest run on the CPU")
    summary = "with a GPU, keep the experts on the CPU: all, or those of the first N layers"
    add("--cpu-experts", type=_layers, nargs="?", const=True, metavar="N", help=summary)
    add("--kv-type", choices=("f16", "q8_0"), default="f16", help="KV cache type; q8_0 halves its memory")
    add(
        "--mmap",
        action=argparse.BooleanOptionalAction,
        help="run from a mapped copy in the cache (default: only if the model does not fit in memory)",
    )
    add("--tokenizer", metavar="PATH", help="take the tokenizer from this file, folder or repository")
    add_lora_option(add)
    add_legacy_options(parser)


def add_lora_option(add: Callable[..., object], verb: str = "apply") -> None:
    summary = f"{verb} a LoRA adapter: a PEFT folder, a GGUF adapter or owner/repo; may be repeated"
    add("--lora", action="append", metavar="PATH[:SCALE]", help=summary)


def add_legacy_options(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("GGML and llama2.c files", "They do not store these settings.")
    group.add_argument("--norm-eps", type=float, metavar="X", help="the norms' epsilon, such as 1e-5")
    group.add_argument("--rope-base", type=float, metavar="X", help="the RoPE base, such as 10000")
    return group


def add_generation_options(parser: argparse.ArgumentParser, schema: bool = True) -> None:
    add = parser.add_argument_group("generating", "Defaults are the model's own, or else those shown.").add_argument
    add("-n", "--max-tokens", type=int, metavar="N", help="most tokens to generate (until the text or context ends)")
    for name, (kind, summary) in SAMPLING.items():
        add("--" + name.replace("_", "-"), type=kind, metavar="N" if kind is int else "X", help=summary)
    add("--stop", type=text_argument, action="append", metavar="TEXT", help="end before this text; may be repeated")
    if schema:
        add("--json-schema", type=Path, metavar="FILE", help="write only JSON that this schema allows")
        add("--regex", type=text_argument, metavar="PATTERN", help="write only text that this matches")
        add("--grammar", type=Path, metavar="FILE", help="write only text that this GBNF or Lark grammar allows")
    add = parser.add_argument_group("speculative decoding", "The text stays exactly the same.").add_argument
    summary = "do not draft by prompt lookup or with the model's own head, as is the default on the CPU"
    add("--no-speculation", dest="speculation", action="store_false", help=summary)
    add("--lookup", action="store_true", help="prompt lookup even on a GPU, or with --no-speculation")
    add("--draft", metavar="MODEL", help="a small draft model with the same vocabulary")


def add_template_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat template").add_argument
    add("--mmproj", metavar="FILE", help="the vision tower, for images (default: the one beside the model)")
    add("--chat-template", metavar="NAME|FILE", help="llama2, llama3, chatml, mistral, gemma, or a Jinja file")
    add(
        "--template-arg",
        type=text_argument,
        action="append",
        metavar="KEY=VALUE",
        help="such as enable_thinking=false; may be repeated",
    )


def add_cluster_options(parser: argparse.ArgumentParser, replicas: bool = False) -> None:
    add = parser.add_argument_group("several machines", "These need the ray extra.").add_argument
    add("--ray", metavar="local|ADDRESS", help="a Ray cluster's HOST:PORT, or local to start one on this machine")
    add("--stages", type=int, metavar="N", help="split the model's layers over N workers")
    if replicas:
        add("--replicas", type=int, metavar="N", help="copies of the model (default: one for each node)")


def cluster_job(args: argparse.Namespace, model: str) -> "Job | None":
    """What the flags ask of Ray, if anything. Nothing is started yet."""
    ray, stages, replicas = (getattr(args, name, None) for name in ("ray", "stages", "replicas"))
    if ray is None and stages in (None, 1) and replicas is None:
        return None
    if stages is None and "replicas" not in args:
        raise QcandleError("This command uses --ray only to split the model. Add --stages N.")
    from qcandle.cluster.job import Job

    return Job.checked("local" if ray is None else ray, model, load_options(args), stages, replicas)


def load_model(args: argparse.Namespace, model: str) -> "LoadedModel":
    from qcandle.api import loaded

    if job := cluster_job(args, model):
        from qcandle.cluster import loading

        return loading.load(job)
    return loaded.load_model(model, **load_options(args))


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _LOAD_OPTIONS if name in args}
    options["speculation"] = getattr(args, "speculation", False)  # a command without the flag generates nothing
    return options | {"template_args": dict(map(_template_argument, getattr(args, "template_arg", None) or ()))}


def setting_changes(args: argparse.Namespace) -> dict[str, Any]:
    """Checked here, so that a mistake does not have to wait for a model to load."""
    from qcandle.base.errors import SettingError
    from qcandle.tasks.generation.settings import SamplingSettings

    changes = {name: getattr(args, name) for name in ("max_tokens", *SAMPLING, "stop")}
    if getattr(args, "json_schema", None):
        changes["json_schema"] = _read_schema(args.json_schema)
    changes["regex"] = getattr(args, "regex", None)
    if getattr(args, "grammar", None):
        changes["grammar"] = read_text(args.grammar)
    try:
        SamplingSettings().updated(changes)
    except SettingError as error:
        raise QcandleError(str(error).replace(error.name, "--" + error.name.replace("_", "-"), 1)) from None
    return changes


def _read_schema(path: Path) -> dict[str, Any]:
    """A JSON Schema, also from inside a response format or a tool, whose wrapper would allow any JSON."""
    schema = json_value(read_text(path), path)
    while isinstance(schema, dict) and schema.get("type") in (None, "json_schema", "json_object", "function"):
        inner = [key for key in _WRAPPER_KEYS if isinstance(schema.get(key), dict)]
        if not inner or schema.keys() & _SCHEMA_KEYS:
            break
        schema = schema[inner[0]]
    if not isinstance(schema, dict):
        raise QcandleError(f'{path} is not a JSON Schema. It should hold an object, such as {{"type": "array"}}.')
    return schema


def _template_argument(text: str) -> tuple[str, Any]:
    """A value is JSON where it can be, so that `false` is false."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise QcandleError(f"--template-arg takes KEY=VALUE, such as enable_thinking=false, not {text!r}.")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value
