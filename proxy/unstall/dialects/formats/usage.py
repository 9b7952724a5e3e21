"""Token counts as (input, output). Input includes cached tokens, which some providers count apart."""

from unstall.dialects.framing.payload import Json, count, mapping

type Tokens = tuple[int | None, int | None]

ANTHROPIC_INPUTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def of_chat(usage: Json) -> Tokens:
    return count(usage.get("prompt_tokens")), count(usage.get("completion_tokens"))


def of_messages(usage: Json) -> Tokens:
    """Also right for Responses, which has the same two names and no separate cache counts."""
    return _total(usage, *ANTHROPIC_INPUTS), count(usage.get("output_tokens"))


def of_gemini(usage: Json) -> Tokens:
    """Output leaves thoughts out, as Gemini's own count does."""
    return count(usage.get("promptTokenCount")), count(usage.get("candidatesTokenCount"))


def of_converse(usage: Json) -> Tokens:
    inputs = _total(usage, "inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens")
    return inputs, count(usage.get("outputTokens"))


def of_invoke(metrics: Json) -> Tokens:
    inputs = _total(metrics, "inputTokenCount", "cacheReadInputTokenCount", "cacheWriteInputTokenCount")
    return inputs, count(metrics.get("outputTokenCount"))


def of_ollama(line: Json) -> Tokens:
    return count(line.get("prompt_eval_count")), count(line.get("eval_count"))


def of_cohere(usage: Json) -> Tokens:
    return of_messages(mapping(usage.get("tokens")))


def of_interaction(usage: Json) -> Tokens:
    return count(usage.get("total_input_tokens")), count(usage.get("total_output_tokens"))


def of_document(document: Json) -> Tokens:
    usage = mapping(document.get("usage"))
    found = (
        of_chat(usage),
        of_messages(usage),
        of_converse(usage),
        of_cohere(usage),
        of_interaction(usage),
        of_gemini(mapping(document.get("usageMetadata"))),
        of_ollama(document),
    )
    return next((tokens for tokens in found if tokens != (None, None)), (None, None))


def _total(usage: Json, *names: str) -> int | None:
    counts = [tokens for name in names if (tokens := count(usage.get(name))) is not None]
    return sum(counts) if counts else None
