"""Describes the public surface of whichever qcandle is imported: signatures, flags and HTTP replies."""

import argparse
import inspect
import json
import os
import runpy
import sys
from unittest import mock

import numpy as np

import qcandle
from qcandle.cli import main

QUESTION = [{"role": "user", "content": "Hello"}]
_GREEDY = {"max_tokens": 3, "temperature": 0}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = {
    "health": ("/health", None),
    "models": ("/v1/models", None),
    "chat": ("/v1/chat/completions", {"messages": QUESTION, "logprobs": True, "top_logprobs": 1, **_GREEDY}),
    "chat stream": ("/v1/chat/completions", {"messages": QUESTION, **_GREEDY, **_STREAM}),
    "completion": ("/v1/completions", {"prompt": "Hello", "n": 2, **_GREEDY}),
    "completion stream": ("/v1/completions", {"prompt": "Hello", **_GREEDY, **_STREAM}),
    "bad request": ("/v1/completions", {"prompt": "Hello", "temperature": "warm"}),
}
_MEMBERS = {
    "Model": "generate chat stream generate_batch logits close context tokenizer __enter__",
    "Tokenizer": "encode decode __len__",
    "QuantizedWeights": "data shape dequantize matmul",
    "Completion": "text tokens finish_reason prompt_tokens cached_tokens completion_tokens prompt_seconds "
    "generation_seconds logprobs",
    "Logprob": "token logprob top",
}


def signatures(model_path):
    """{name: [[parameter, kind, default], ...]}, or None for an attribute."""
    with qcandle.load(model_path, device="numpy") as model:
        completion = model.generate("Hello", logprobs=1, **_GREEDY)
        owners = {
            "Model": model,
            "Tokenizer": model.tokenizer,
            "QuantizedWeights": qcandle.quantize(np.ones((1, 32)), "Q8_0"),
            "Completion": completion,
            "Logprob": completion.logprobs[0],
        }
        found = {name: getattr(qcandle, name) for name in ("convert", "load", "load_tokenizer", "quantize")}
        for owner, names in _MEMBERS.items():
            found |= {f"{owner}.{name}": getattr(owners[owner], name) for name in names.split()}
    return {name: _parameters(value) if callable(value) else None for name, value in found.items()}


def _parameters(function):
    return [
        [parameter.name, parameter.kind.name, None if parameter.default is parameter.empty else repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
    ]


def command_flags(command):
    """{flag, or the position of an argument: what it takes}, for a subcommand or the path of a script."""

    class Built(BaseException):
        pass

    def stop(parser, *_, **__):
        raise Built(parser)

    try:
        with mock.patch.multiple(argparse.ArgumentParser, parse_known_args=stop, parse_known_intermixed_args=stop):
            if command.endswith(".py"):
                with mock.patch.object(sys, "argv", [command, "--help"]):
                    runpy.run_path(command, run_name="__main__")
            else:
                main([command])
    except Built as built:
        parser = built.args[0]
    if not command.endswith(".py"):
        parser = next(action for action in parser._actions if action.nargs == argparse.PARSER).choices[command]
    return _flags(parser)


def _flags(parser):
    flags, position = {}, 0
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, child in action.choices.items():
                flags |= {f"{name} {flag}": value for flag, value in _flags(child).items()}
            continue
        position += not action.option_strings
        takes = {"values": action.nargs, "required": action.required, "choices": action.choices and [*action.choices]}
        flags |= dict.fromkeys(action.option_strings or [f"argument {position}"], takes)
    return flags


def replies(server):
    """{request: its status, and the path of every field in its reply}, and the names of the metrics."""
    found = {}
    for name, (path, body) in REQUESTS.items():
        status, text, _ = server.fetch(path, body)
        events = [line[6:] for line in text.split("\n") if line.startswith("data: {")] or [text]
        found[name] = sorted({f"status {status}"}.union(*(_paths(json.loads(event)) for event in events)))
    return found | {"metrics": sorted(server.metrics())}


def _paths(value, prefix=""):
    if isinstance(value, dict):
        return {prefix}.union(*(_paths(item, f"{prefix}.{key}") for key, item in value.items())) - {""}
    if isinstance(value, list):
        return {prefix}.union(*(_paths(item, f"{prefix}[]") for item in value))
    return {prefix}


def type_into_chat(model_path, lines, *flags):
    """Runs `qcandle chat` on a pseudo-terminal."""
    import pexpect

    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"}
    arguments = ["-m", "qcandle", "chat", str(model_path), *flags]
    with pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8", timeout=120) as child:
        for line in [*lines, "/exit"]:
            child.expect_exact("\x1b[?2004h")  # the editor turns on bracketed paste
            child.send(f"{line}\r")
        child.expect(pexpect.EOF)
        assert child.wait() == 0
