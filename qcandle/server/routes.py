"""The routes that use a model, each with the class of its request."""

from starlette.datastructures import Headers
from starlette.types import Scope

from qcandle.server.errors import ErrorForm, anthropic_error, ollama_error, openai_error
from qcandle.server.protocols import chat, completions, encoding, messages, responses, tokens, transcription
from qcandle.server.protocols.body import Body
from qcandle.server.protocols.ollama import embedding, generation, listing

ROUTES: dict[str, type[Body]] = {
    "/v1/chat/completions": chat.ChatBody,
    "/v1/completions": completions.CompletionBody,
    "/v1/responses": responses.ResponseBody,
    "/v1/responses/input_tokens": responses.InputTokensBody,
    "/v1/messages": messages.MessagesBody,
    "/v1/messages/count_tokens": messages.CountTokensBody,
    "/v1/embeddings": encoding.EmbeddingsBody,
    "/v1/rerank": encoding.RerankBody,
    "/v1/audio/transcriptions": transcription.TranscriptionBody,
    "/v1/audio/translations": transcription.TranslationBody,
    "/tokenize": tokens.TokenizeBody,
    "/detokenize": tokens.DetokenizeBody,
    "/tokenizer_info": tokens.TokenizerInfoBody,
    "/api/chat": generation.ChatBody,
    "/api/generate": generation.GenerateBody,
    "/api/embed": embedding.EmbedBody,
    "/api/embeddings": embedding.EmbeddingsBody,
    "/api/tags": listing.TagsBody,
    "/api/ps": listing.RunningBody,
    "/api/show": listing.ShowBody,
    "/api/version": listing.VersionBody,
}

MANAGING = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/blobs/")
UNMANAGED = (
    "Requests cannot download, create or delete models on this server. Run `qcandle pull`, `qcandle convert` or "
    "`qcandle rm` on its machine."
)


def is_anthropic(scope: Scope) -> bool:
    return "anthropic-version" in Headers(scope=scope)


def error_form(scope: Scope) -> ErrorForm:
    if body := ROUTES.get(scope["path"]):
        return body.error_form
    if scope["path"].startswith("/api/"):
        return ollama_error
    return anthropic_error if is_anthropic(scope) else openai_error
