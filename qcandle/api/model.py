"""A loaded model: the Python API."""

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from qcandle.adapters import Lora
from qcandle.api import requests, resolve
from qcandle.api.loaded import LoadedModel, Location, load_model
from qcandle.api.requests import Prompt
from qcandle.base.errors import QcandleError, naming
from qcandle.models.pooling import Pooling
from qcandle.program.state import KVType
from qcandle.tasks import scoring
from qcandle.tasks.conversation.reply import Reply
from qcandle.tasks.conversation.request import ChatRequest, TextRequest
from qcandle.tasks.generation.events import Event
from qcandle.tasks.generation.result import Completion
from qcandle.text.images import with_paths
from qcandle.text.messages import Message
from qcandle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qcandle.tasks.transcription.audio import Audio
    from qcandle.tasks.transcription.result import Transcript


class Model:
    """Made by `load`. Threads may share one: their generations are then decoded together.

    The settings that the generating methods take are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`,
    `repeat_penalty`, `repeat_last_n`, `presence_penalty`, `frequency_penalty`, `logit_bias`, `seed`, `stop`,
    `logprobs`, `min_tokens`, `ignore_eos`, `stop_token_ids`, `allowed_token_ids`, `bad_words`, and one constraint:
    `json_schema` (with `strict`), `regex`, `choices` or `grammar`.

    With messages they also take `tools`, `tool_choice`, `allowed_tools`, `parallel_tool_calls`, `reasoning`,
    `reasoning_effort`, `reasoning_budget`, `template_args`, `continue_final_message`, `add_generation_prompt` and
    `truncate`. With raw text they take `suffix` and `prompt_logprobs`.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its continuation can have together."""
        return self._loaded.engine.context

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    def generate(self, prompt: Prompt, **settings: Any) -> Completion:
        """Continues raw text or token ids."""
        return self._reply(prompt, settings).result()

    def chat(self, messages: Sequence[Message], **settings: Any) -> Completion:
        """Answers a list of OpenAI-style messages. If they do not fit the context, the oldest turns are left out."""
        return self._reply(messages, settings, chat=True).result()

    def stream(self, prompt: Prompt, **settings: Any) -> Generator[str, None, None]:
        """The text of `generate`, or for messages that of `chat`, in pieces as it is written."""
        return self._reply(prompt, settings).pieces()

    def events(self, prompt: Prompt, **settings: Any) -> Generator[Event, None, None]:
        """Reasoning, text, tool calls and log-probabilities as they are written, and then the result."""
        return self._reply(prompt, settings).events()

    def generate_batch(self, prompts: Iterable[Prompt], **settings: Any) -> list[Completion]:
        """Decodes many texts or chats together. On the CPU each result is the one that it would get alone."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise QcandleError("generate_batch takes a list of prompts. For one prompt, use generate.")
        requests.settings_of(settings, self._loaded.conversation.defaults)  # a bad one is no prompt's fault
        jobs = []
        for index, prompt in enumerate(prompts):
            with naming(f"prompts[{index}]"):
                jobs.append(self._reply(prompt, settings).job)
        return self._loaded.generator.complete(jobs, "prompts")

    async def agenerate(self, prompt: Prompt, **settings: Any) -> Completion:
        """`generate`, for an event loop, which stays free. Cancelling any async method frees its slot."""
        return await (await self._areply(prompt, settings)).aresult()

    async def achat(self, messages: Sequence[Message], **settings: Any) -> Completion:
        return await (await self._areply(messages, settings, chat=True)).aresult()

    async def astream(self, prompt: Prompt, **settings: Any) -> AsyncGenerator[str, None]:
        async with aclosing((await self._areply(prompt, settings)).apieces()) as pieces:
            async for piece in pieces:
                yield piece

    async def aevents(self, prompt: Prompt, **settings: Any) -> AsyncGenerator[Event, None]:
        reply = await self._areply(prompt, settings)
        async with aclosing(self._loaded.conversation.run([reply])) as batches:
            async for batch in batches:
                for _, event in batch:
                    yield event

    def render(self, messages: Sequence[Message], **settings: Any) -> str:
        """The prompt that `chat` would give the model."""
        return self._loaded.conversation.render(cast(ChatRequest, self._request(messages, settings, chat=True)))

    def score(self, prompt: Prompt, continuations: Iterable[str | Sequence[int]]) -> np.ndarray:
        """float32 [len(continuations)]: each one's summed log-probability after `prompt`, which is read once."""
        ids = self._loaded.conversation.prompt(self._request(prompt, {}, chat=False))
        return scoring.score(self._loaded.generator, ids, prompt if isinstance(prompt, str) else None, continuations)

    def _request(self, prompt: Any, options: Mapping[str, Any], chat: bool) -> ChatRequest | TextRequest:
        make = requests.chat_request if chat or requests.is_chat(prompt) else requests.text_request
        return make(with_paths(prompt), options, requests.settings_of(options, self._loaded.conversation.defaults))

    def _reply(self, prompt: Any, options: Mapping[str, Any], chat: bool = False) -> Reply:
        return self._loaded.conversation.replies(self._request(prompt, options, chat))[0]

    async def _areply(self, prompt: Any, options: Mapping[str, Any], chat: bool = False) -> Reply:
        import asyncio

        return await asyncio.to_thread(self._reply, prompt, options, chat)

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """float32 [len(ids), vocabulary], from position 0."""
        return self._loaded.engine_for("decoder").logits(ids)

    def embed(
        self,
        texts: Iterable[str],
        pooling: Pooling | None = None,
        normalize: bool | None = None,
        *,
        prompt_name: str | None = None,
    ) -> Any:
        """float32 [len(texts), width]. `pooling` is mean, cls, last or none; None follows the checkpoint.

        With "none" the result is a list of [tokens, width] arrays. A text that is too long is cut, with a warning.
        `prompt_name` picks one of the checkpoint's prompts, such as "query", to go before each text.
        """
        embedder = self._loaded.embedder
        vectors = list(embedder.embed(texts, pooling, normalize, prompt_name))
        return vectors if pooling == "none" else np.array(vectors, np.float32).reshape(-1, embedder.width)

    def rerank(self, query: str, documents: Iterable[str]) -> np.ndarray:
        """float32 [len(documents)]: a reranker's raw scores, in the order given. Higher is more relevant."""
        return np.fromiter(self._loaded.reranker.rerank(query, documents), np.float32)

    def transcribe(
        self,
        audio: "Audio",
        language: str | None = None,
        translate: bool = False,
        *,
        prompt: str | None = None,
        temperature: float = 0.0,
    ) -> "Transcript":
        """Speech to text, with a Whisper model. The result has `text`, `language`, `duration` and timed `segments`.

        `audio` is a file's path, bytes or binary stream, or 16 kHz mono samples. `language` is detected unless given.
        `translate` writes English. `prompt` has names and terms to spell as it does.
        """
        with self._loaded.transcriber.start(audio, language, translate, prompt, temperature) as job:
            return job.result()

    def close(self) -> None:
        """Frees the weights, the caches and the threads."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    model: Location,
    device: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    *,
    gpu_layers: int | None = None,
    kv_type: KVType = "f16",
    tokenizer: Location | None = None,
    chat_template: Location | None = None,
    template_args: Mapping[str, Any] | None = None,
    lookup: bool = False,
    draft: Location | None = None,
    parallel: int = 8,
    norm_eps: float | None = None,
    rope_base: float | None = None,
    lora: Lora = None,
    mmap: bool | None = None,
    speculation: bool = True,
    mmproj: Location | None = None,
    cpu_experts: int | None = None,
) -> Model:
    """Loads a GGUF or GGML file, a folder of safetensors, or `owner/repo[:QUANT]` from the Hugging Face Hub.

    On the CPU, `speculation` drafts by prompt lookup and with the model's own head, which changes no text. `lookup`
    asks for the first in any case, and `draft` is a small model to draft with.

    `parallel` sequences at most are decoded together. `norm_eps`
    and `rope_base` are for the older files that do not store them. `lora` is an adapter, as `PATH[:SCALE]` or
    `(path, scale)`, or a list of them. `mmap` runs from file-backed pages; None does so if the model does not fit.
    `mmproj` is the file of the vision tower, if it is not beside the model. With a GPU, the experts of the first
    `cpu_experts` layers stay on the CPU, or with True, all of them.
    """
    return Model(
        load_model(
            model, device, threads, context, gpu_layers=gpu_layers, kv_type=kv_type, tokenizer=tokenizer,
            chat_template=chat_template, template_args=template_args, lookup=lookup, draft=draft, parallel=parallel,
            norm_eps=norm_eps, rope_base=rope_base, lora=lora, mmap=mmap, speculation=speculation, mmproj=mmproj,
            cpu_experts=cpu_experts,
        )
    )  # fmt: skip


def load_tokenizer(path: Location) -> Tokenizer:
    """The tokenizer of a model file, a folder or a repository, or a tokenizer.json, .model or .bin file."""
    return Tokenizer(resolve.tokenizer_metadata(path))
