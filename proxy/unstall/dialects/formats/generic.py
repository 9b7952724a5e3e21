"""Any other API. Its bodies are timed, and never read."""

from unstall.dialects.base import Dialect
from unstall.dialects.framing.payload import dump


def error_body(message: str, status: int) -> bytes:
    """OpenAI's shape, which most other APIs follow."""
    return dump({"error": {"message": message, "type": "server_error", "param": None, "code": "server_error"}})


GENERIC = Dialect("generic", None, error_body)
