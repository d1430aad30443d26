"""Every family, by its architecture in GGUF. A family's file is imported when it is first needed."""

import importlib
from collections.abc import Iterator, Mapping

from qcandle.models.architecture import Architecture

_CLASSES = {
    "llama": "llama.Llama",
    "qwen2": "qwen.Qwen2",
    "qwen2moe": "qwen.Qwen2Moe",
    "qwen3": "qwen.Qwen3",
    "qwen3moe": "qwen.Qwen3Moe",
    "qwen35": "qwen35.Qwen35",
    "qwen35moe": "qwen35.Qwen35Moe",
    "qwen3next": "qwen35.Qwen3Next",
    "lfm2": "lfm2.Lfm2",
    "lfm2moe": "lfm2.Lfm2Moe",
    "gemma": "gemma.Gemma",
    "gemma2": "gemma.Gemma2",
    "gemma3": "gemma.Gemma3",
    "gpt-oss": "gpt_oss.GptOss",
    "deepseek2": "deepseek.DeepSeek2",
    "glm4moe": "glm.Glm4Moe",
    "gemma4": "gemma4.Gemma4",
    "mistral3": "mistral3.Mistral3",
    "phi3": "phi3.Phi3",
    "smollm3": "smollm3.SmolLM3",
    "granite": "granite.Granite",
    "granitemoe": "granite.GraniteMoe",
    "granitehybrid": "granite.GraniteHybrid",
    "mamba2": "mamba2.Mamba2",
    "nemotron_h": "nemotron_h.NemotronH",
    "nemotron_h_moe": "nemotron_h.NemotronHMoe",
    "falcon": "falcon.Falcon",
    "gpt2": "gpt2.Gpt2",
    "bert": "bert.Bert",
    "mpnet": "mpnet.MPNet",
    "nomic-bert": "nomic_bert.NomicBert",
    "gemma-embedding": "gemma.GemmaEmbedding",
    "t5": "t5.T5",
    "t5encoder": "t5.T5Encoder",
    "whisper": "whisper.Whisper",
    "rwkv4": "rwkv4.Rwkv4",
    "rwkv5": "rwkv5.Rwkv5",
    "rwkv6": "rwkv6.Rwkv6",
    "rwkv7": "rwkv7.Rwkv7",
}


class _Families(Mapping[str, type[Architecture]]):
    def __getitem__(self, name: str) -> type[Architecture]:
        module, _, family = _CLASSES[name].partition(".")
        return getattr(importlib.import_module(f"{__package__}.{module}"), family)

    def __iter__(self) -> Iterator[str]:
        return iter(_CLASSES)

    def __len__(self) -> int:
        return len(_CLASSES)


ARCHITECTURES = _Families()
