"""The user's own gateways, as their environment names them."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from unstall.guard.policy.providers import is_loopback
from unstall.settings import values

__all__ = ["base_urls", "gateway_hosts", "is_loopback"]


def base_urls(environ: Mapping[str, str]) -> dict[str, str]:
    """The `*_BASE_URL` and `*_API_BASE` variables that hold an HTTP URL."""
    return {
        name: value.strip()
        for name, value in environ.items()
        if name.upper().endswith(("_BASE_URL", "_API_BASE")) and values.is_url(value.strip())
    }


def gateway_hosts(environ: Mapping[str, str]) -> list[str]:
    return sorted({host for url in base_urls(environ).values() if (host := urlsplit(url).hostname)})
