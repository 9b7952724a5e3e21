"""The providers' hosts, which are decrypted without being asked for, and their names in metrics."""

import ipaddress
import re
from fnmatch import translate
from functools import lru_cache

KNOWN_HOSTS = {
    "openai": ("api.openai.com", "*.api.openai.com", "chatgpt.com"),
    "anthropic": ("api.anthropic.com", "aws-external-anthropic.*.api.aws", "claude.googleapis.com"),
    "google": ("generativelanguage.googleapis.com", "cloudcode-pa.googleapis.com"),
    "vertex": ("aiplatform.googleapis.com", "*-aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com"),
    "bedrock": ("bedrock-runtime.*.amazonaws.com", "bedrock-runtime-fips.*.amazonaws.com", "bedrock-mantle.*.api.aws"),
    "azure": ("*.openai.azure.com", "*.services.ai.azure.com"),
    "copilot": ("api.githubcopilot.com", "api.*.githubcopilot.com"),
    "openrouter": ("openrouter.ai",),
    "opencode": ("opencode.ai",),
    "deepseek": ("api.deepseek.com",),
    "groq": ("api.groq.com",),
    "xai": ("api.x.ai",),
    "mistral": ("api.mistral.ai",),
}
_PATTERNS = {name: re.compile("|".join(map(translate, globs))) for name, globs in KNOWN_HOSTS.items()}
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


@lru_cache(maxsize=1024)
def known_provider(host: str) -> str | None:
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(host)), None)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback or address.is_unspecified


@lru_cache(maxsize=1024)
def is_local(host: str) -> bool:
    """Whether a server runs on the user's own machine, where loading a model can take minutes."""
    return host in _LOCAL_NAMES or is_loopback(host)
