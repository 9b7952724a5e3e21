"""Turn one raw value, from any source, into a setting or a one-line error."""

from collections.abc import Callable
from typing import Any

from unstall.errors import SetupError
from unstall.settings import values
from unstall.settings.model import Spec

# A URL can carry a password, and people write a key in place of its variable, so a wrong one is not echoed.
_NEVER_ECHOED = (values.url, values.base_url, values.proxy_url, values.reverse, values.variable)


def parse_value[T](parse: Callable[[str], T], raw: object, origin: str, *, secret: bool = False) -> T:
    if isinstance(raw, list | dict):
        raise SetupError(f"{origin}: give a single value, not a list or a table")
    try:
        return parse(str(raw).strip())
    except ValueError as error:
        shown = "the value" if secret or parse in _NEVER_ECHOED else repr(str(raw)[:80])
        raise SetupError(f"{origin}: {shown} is wrong; {error}") from None


def parse_setting(spec: Spec, raw: object, origin: str) -> Any:
    if spec.many:
        items = raw if isinstance(raw, list | tuple) else [raw]
        return tuple(parse_value(spec.parse, item, origin, secret=spec.secret) for item in items)
    if spec.parse is values.keepalive and isinstance(raw, list):
        raw = ",".join(map(str, raw))
    return parse_value(spec.parse, raw, origin, secret=spec.secret)
