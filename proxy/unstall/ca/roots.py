"""Sets of trusted certificates, gathered from PEM files.

A certificate is kept as its base64 text. That is enough to find duplicates, it cannot carry a private key along,
and it spares each start the parsing of the system's 150 roots.
"""

import logging
import os
import re
import ssl
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from unstall.ca.variables import CA_FOLDERS_VARIABLE, CA_VARIABLES
from unstall.errors import SetupError

log = logging.getLogger(__name__)

type Certificates = frozenset[bytes]

SYSTEM_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Alpine, Arch, NixOS
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL, Amazon Linux
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS
)
MAX_FILE_SIZE = 16 << 20

_BEGIN = b"-----BEGIN CERTIFICATE-----"
_END = b"-----END CERTIFICATE-----"
_HASHED_NAME = re.compile(r"[0-9a-f]{8}\.\d+")


def from_pem(text: bytes) -> Certificates:
    blocks = (block.partition(b"-----") for block in text.split(_BEGIN)[1:])
    return frozenset(body.translate(None, b" \t\r\n") for body, _, rest in blocks if rest.startswith(_END[5:]))


def to_pem(certificates: Iterable[bytes]) -> bytes:
    """Sorted, so that one set is always one file."""
    lines = []
    for body in sorted(certificates):
        lines += [_BEGIN, *[body[start : start + 64] for start in range(0, len(body), 64)], _END]
    return b"\n".join([*lines, b""])


def trusted(environ: Mapping[str, str], upstream_ca: Path | None, home: Path) -> Certificates:
    """The system's roots, those that the CA variables name, and `--upstream-ca`."""
    system_file = next((path for path in map(Path, SYSTEM_FILES) if os.access(path, os.R_OK)), None)
    found = _read(system_file) if system_file else frozenset()
    if not found or sys.platform == "darwin":  # macOS keeps its current roots in the keychain, not in that file
        import certifi

        found |= _read(Path(certifi.where()))

    seen = {os.path.realpath(path) for path in (system_file, system_file.parent)} if system_file else set()
    for variable, name in _named(environ):
        if (real := os.path.realpath(name)) in seen:
            continue
        seen.add(real)
        try:
            found |= _sound(_read(Path(name)) - found, name)
        except OSError as error:
            # A variable may name our own bundle before the first start has written it.
            if not Path(real).is_relative_to(home.resolve()):
                log.warning("%s names %s, which is left out of the bundle: %s", variable, name, error.strerror)
    return found | _upstream(upstream_ca, found) if upstream_ca else found


def _named(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for variable in CA_VARIABLES:
        if name := environ.get(variable):
            yield variable, name
    for name in filter(None, environ.get(CA_FOLDERS_VARIABLE, "").split(os.pathsep)):
        yield CA_FOLDERS_VARIABLE, name


def _upstream(path: Path, known: Certificates) -> Certificates:
    try:
        given = _read(path)
    except OSError as error:
        raise SetupError(f"cannot read --upstream-ca {path}: {error.strerror}") from error
    if not given:
        raise SetupError(
            f"--upstream-ca {path} holds no PEM certificate; convert a DER file with `openssl x509 -inform der`"
        )
    if not all(map(_loads, given - known)):
        raise SetupError(f"--upstream-ca {path} holds a damaged certificate; export the file again")
    return given


def _read(path: Path) -> Certificates:
    if path.is_dir():
        files = (file for file in path.iterdir() if _HASHED_NAME.fullmatch(file.name) and file.is_file())
        return frozenset().union(*map(_read, files))
    with path.open("rb") as file:
        return from_pem(file.read(MAX_FILE_SIZE))


def _sound(certificates: Certificates, source: str) -> Certificates:
    """OpenSSL refuses a whole bundle for one damaged certificate in it."""
    sound = frozenset(filter(_loads, certificates))
    if sound != certificates:
        log.warning("%s holds a damaged certificate, which is left out of the bundle", source)
    return sound


def _loads(body: bytes) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=to_pem([body]).decode("ascii"))
    except (ssl.SSLError, ValueError):
        return False
    return True
