"""The format of each dialect."""

from dataclasses import replace

from unstall.rehearsal.formats import anthropic, base, bedrock, gemini, ollama, openai
from unstall.rehearsal.formats.base import Format, Stream
from unstall.rehearsal.requests import Dialect, Request

_GENERIC = replace(
    openai.CHAT,
    stream=lambda answer: Stream([], [base.data_event({"text": word}) for word in answer.words], []),
    whole=lambda answer: {"text": answer.text},
)
# One body under each provider's name for the count.
_TOKEN_COUNT = replace(
    anthropic.MESSAGES,
    whole=lambda answer: dict.fromkeys(("input_tokens", "inputTokens", "totalTokens"), answer.input_tokens),
)

_FORMATS = {
    Dialect.CHAT: openai.CHAT,
    Dialect.RESPONSES: openai.RESPONSES,
    Dialect.CODEX: openai.CODEX,
    Dialect.ANTHROPIC: anthropic.MESSAGES,
    Dialect.GEMINI: gemini.SSE,
    Dialect.GEMINI_ARRAY: gemini.ARRAY,
    Dialect.CODE_ASSIST: gemini.CODE_ASSIST,
    Dialect.CONVERSE: bedrock.CONVERSE,
    Dialect.INVOKE: bedrock.INVOKE,
    Dialect.OLLAMA: ollama.CHAT,
    Dialect.OLLAMA_GENERATE: ollama.GENERATE,
    Dialect.TOKEN_COUNT: _TOKEN_COUNT,
    Dialect.GENERIC: _GENERIC,
}


def format_for(request: Request) -> Format:
    return openai.WEBSOCKET if request.websocket else _FORMATS[request.dialect]
