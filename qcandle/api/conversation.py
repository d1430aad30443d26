"""The conversation layer, as the command line and the server use it. `LoadedModel.conversation` gives a model's."""

from qcandle.tasks.conversation.conversation import Conversation
from qcandle.tasks.conversation.reply import Reply
from qcandle.tasks.conversation.request import ChatRequest, TextRequest
from qcandle.tasks.generation.driver import Driver
from qcandle.tasks.generation.events import (
    Event,
    Logprobs,
    PromptLogprobs,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.result import Completion, Logprob, ToolCall
from qcandle.tasks.generation.settings import NUMBERS, SamplingSettings

__all__ = [
    "NUMBERS", "ChatRequest", "Completion", "Conversation", "Driver", "Event", "Job", "Logprob", "Logprobs",
    "PromptLogprobs", "Reasoning", "Reply", "SamplingSettings", "Text", "TextRequest", "ToolCall", "ToolCallArguments",
    "ToolCallStart",
]  # fmt: skip
