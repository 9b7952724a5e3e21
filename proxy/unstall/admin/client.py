"""Ask running proxies. http.client loads quickly, and never sends us through a proxy variable."""

import http.client
import json
import sys
from dataclasses import dataclass, field

import msgspec

from unstall.admin import registry
from unstall.errors import SetupError
from unstall.settings import values
from unstall.settings.model import Settings
from unstall.settings.values import Address
from unstall.text import scrub

TIMEOUT_SECONDS = 10.0
MAX_BODY_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class AdminClient:
    address: Address
    token: str | None = field(default=None, repr=False)
    timeout_seconds: float = TIMEOUT_SECONDS

    def call(self, method: str, route: str) -> tuple[int, object]:
        """The status and the JSON. Raise SetupError if it does not answer as a proxy would."""
        connection = http.client.HTTPConnection(*self.address, timeout=self.timeout_seconds)
        try:
            connection.connect()
            # The proxy refuses names that it does not know, but always knows its address.
            headers = {"Host": str(Address(*connection.sock.getpeername()[:2])).encode()}
            if self.token:
                headers["Authorization"] = f"Bearer {self.token}".encode(errors="surrogateescape")
            connection.request(method, route, headers=headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read(MAX_BODY_BYTES))
        except TimeoutError:
            raise SetupError(f"the proxy at {self.address} does not answer; if it is suspended, resume it") from None
        except OSError as error:
            reason = (error.strerror or "the connection broke").lower()
            raise SetupError(f"no proxy answers at {self.address}: {reason}; start one, or check --admin") from None
        except (http.client.HTTPException, ValueError):
            raise self.unexpected(None) from None
        finally:
            connection.close()

    def get[T](self, route: str, shape: type[T]) -> T:
        _, body = self.call("GET", route)
        try:
            return msgspec.convert(body, shape)
        except msgspec.ValidationError:
            raise self.unexpected(body) from None

    def get_list[T](self, route: str, item: type[T]) -> list[T]:
        return self.get(route, list[item])  # type: ignore[valid-type]

    def unexpected(self, body: object) -> SetupError:
        if isinstance(body, dict) and isinstance(reason := body.get("error"), str):
            return SetupError(f"the proxy at {self.address} says: {scrub(reason[:500])}")
        return SetupError(
            f"{self.address} does not answer as this release's admin port does; check --admin, or restart it"
        )


def targets(settings: Settings) -> list[AdminClient]:
    """The proxy of `--admin`, or else all that run in this home and the one that a variable or the config names."""
    found = {}
    for proxy in registry.running(settings.home):
        address = values.address(proxy.admin)
        found[address] = AdminClient(address, proxy.key or settings.admin_token)
    address = settings.admin.reachable
    named = found.get(address) or AdminClient(address, settings.admin_token)
    if by_flag(settings):
        return [named]
    if "admin" in settings.sources and address.port and not (found and address.loopback):
        found[address] = named
    return list(found.values())


def by_flag(settings: Settings) -> bool:
    return settings.sources.get("admin") == "--admin"


def gather[T](settings: Settings, route: str, item: type[T]) -> list[T]:
    """Join the proxies' lists. One that fails is named on stderr, or raises SetupError if none answered."""
    asked = targets(settings)
    items: list[T] = []
    problems = []
    for target in asked:
        try:
            items += target.get_list(route, item)
        except SetupError as problem:
            problems.append(problem)
    if problems and len(problems) == len(asked):
        raise problems[0]
    for each in problems:
        print(f"unstall: {each}", file=sys.stderr)
    return items


def nothing_to_list(settings: Settings, usual_words: str) -> str:
    return usual_words if targets(settings) else nothing_running(settings)


def nothing_running(settings: Settings) -> str:
    return f"no proxy is running in {settings.home}; start `unstall run` or `unstall serve`, or give --home or --admin"
