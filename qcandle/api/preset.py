"""What a model's name brings beside its file: the parameters, system prompt and adapters of one of Ollama's."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qcandle.base.errors import SettingError
from qcandle.loaders import ollama_store
from qcandle.tasks.generation.settings import SamplingSettings

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n", "seed", "stop")

OLLAMA_SETTINGS = {name: name for name in (*_SAME_NAMES, "presence_penalty", "frequency_penalty")}
OLLAMA_SETTINGS["num_predict"] = "max_tokens"
"""Ollama's name for each of our settings that it has."""


@dataclass(frozen=True)
class Preset:
    parameters: Mapping[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    adapters: list[Path] = field(default_factory=list)

    @staticmethod
    def of(model: object) -> "Preset":
        found = ollama_store.find(model)
        return Preset(found.parameters, found.system_prompt, found.layers("adapter")) if found else Preset()

    @property
    def context(self) -> int | None:
        stated = self.parameters.get("num_ctx")
        return stated if isinstance(stated, int) and stated > 0 else None

    def applied_to(self, settings: SamplingSettings) -> SamplingSettings:
        """A value that cannot be used, such as -1 for "no limit", leaves its default."""
        for theirs, name in OLLAMA_SETTINGS.items():
            with contextlib.suppress(SettingError):
                settings = settings.updated({name: self.parameters.get(theirs)})
        return settings
