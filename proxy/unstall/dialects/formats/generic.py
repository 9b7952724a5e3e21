"""Any other API. Its bodies are timed, and never read."""

from unstall.dialects.base import Dialect
from unstall.dialects.framing.payload import dump

_CODES = {401: "invalid_api_key", 402: "insufficient_quota", 429: "rate_limit_exceeded"}


def worded(message: str, status: int) -> str:
    """Some clients decide by an error's text whether to retry: pi 0.73 looks for such words as these."""
    return f"{message} (server error {status})" if status >= 500 else message


def error_object(message: str, status: int) -> dict[str, object]:
    """OpenAI's shape, which most other APIs follow."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"message": worded(message, status), "type": kind, "param": None, "code": _CODES.get(status, kind)}


def error_body(message: str, status: int) -> bytes:
    return dump({"error": error_object(message, status)})


GENERIC = Dialect("generic", None, error_body)
