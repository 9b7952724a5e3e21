"""The CA that this install signs with, and the bundles made from it."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from unstall.ca import home as layout
from unstall.ca import roots, signer, tool_configs
from unstall.ca.variables import git_needs_bundle
from unstall.settings.model import Settings


@dataclass(frozen=True, slots=True)
class Authority:
    cert: Path
    """The signing certificate, then the rest of its chain."""
    key: Path
    """A PEM file with the key. It may hold certificates too."""
    bundle: Path
    """For clients: `upstream_bundle` and our CA."""
    upstream_bundle: Path
    """For verifying upstreams: the system's roots, the user's own and `--upstream-ca`."""


def ensure(settings: Settings, environ: Mapping[str, str] = os.environ) -> Authority:
    """Make whatever is missing under `settings.home`. Any number of processes may call this at once."""
    home = settings.home.absolute()
    trusted = roots.trusted(_named(settings, environ), settings.upstream_ca, home)
    with layout.using(home):
        private = layout.private_folder(home)
        key = settings.ca_key or _installed_key(private)
        chain = signer.pem(inspect(settings))
        bundle = roots.to_pem(trusted | roots.from_pem(chain))

        layout.public_folder(home / layout.TRUST)
        for folder in (home, home / layout.TRUST):
            layout.publish(folder / layout.CERT, chain)
            layout.publish(folder / layout.BUNDLE, bundle)
        return Authority(
            cert=_by_content(home, chain) if settings.ca_cert else home / layout.CERT,
            key=key.absolute(),
            bundle=_by_content(home, bundle),
            upstream_bundle=_by_content(home, roots.to_pem(trusted)),
        )


def inspect(settings: Settings) -> list[x509.Certificate]:
    """The checked chain, signer first, or nothing before the first start. It writes nothing."""
    if settings.ca_cert and settings.ca_key:
        return signer.load(settings.ca_cert, settings.ca_key, "give --ca-cert and --ca-key a current CA and its key")
    file = settings.home / layout.PRIVATE / layout.KEY
    with layout.using(settings.home):
        if not file.exists():
            return []
    return signer.load(file, file, f"delete {file} to get a new CA, then restart the clients")


def _named(settings: Settings, environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    yield from roots.named_by_variables(environ)
    yield from tool_configs.of_aws_and_pip(environ)
    if git_needs_bundle(settings, environ):
        yield from tool_configs.of_git(environ)


def _installed_key(private: Path) -> Path:
    file = private / layout.KEY
    if not file.exists():
        # The kernel drops the lock with its holder, so a crash leaves nothing that blocks the next start.
        with (private / "ca.lock").open("wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                for draft in private.glob(f".{layout.KEY}.*"):
                    draft.unlink()
                layout.write(file, signer.create(), 0o600, durable=True)
    layout.restrict(file, 0o600)
    return file


def _by_content(home: Path, content: bytes) -> Path:
    return layout.publish(home / layout.TRUST / f"{hashlib.sha256(content).hexdigest()[:16]}.pem", content)
