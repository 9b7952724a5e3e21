"""Make a CA, or check that a certificate and a key can act as one."""

import logging
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from unstall.errors import SetupError

log = logging.getLogger(__name__)

LIFETIME = timedelta(days=3650)
BACKDATED = timedelta(days=3)
"""For clients whose clock is behind."""
EXPIRY_NOTICE = timedelta(days=30)

type Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


def create() -> bytes:
    """A new key and its certificate as one PEM text, so that one rename stores both."""
    key = ec.generate_private_key(ec.SECP256R1())
    # Verifiers look an issuer up by name, and one bundle can hold the CAs of several installs.
    name = x509.Name(
        [
            x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "unstall"),
            x509.NameAttribute(x509.NameOID.COMMON_NAME, f"unstall CA {secrets.token_hex(4)}"),
        ]
    )
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=True,
        crl_sign=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - BACKDATED)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    plain = serialization.NoEncryption()
    return key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, plain) + pem([certificate])


def pem(chain: Iterable[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in chain)


def load(cert_file: Path, key_file: Path, fix: str) -> list[x509.Certificate]:
    """The chain, with the signing certificate first. `fix` says how to replace a CA that cannot be used."""
    key = _key(key_file, fix)
    try:
        chain = x509.load_pem_x509_certificates(_read(cert_file))
        signer = next((each for each in chain if each.public_key() == key.public_key()), None)
        extensions = {type(extension.value): extension.value for extension in signer.extensions} if signer else {}
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension) as error:
        raise SetupError(f"{cert_file} is damaged or holds no PEM certificate; {fix}") from error
    if signer is None:
        raise SetupError(f"the key in {key_file} does not match the certificate in {cert_file}; {fix}")

    constraints, usage = extensions.get(x509.BasicConstraints), extensions.get(x509.KeyUsage)
    if not (constraints and constraints.ca) or (usage and not usage.key_cert_sign):
        raise SetupError(f"{cert_file} is not a CA certificate (it needs CA:TRUE and keyCertSign); {fix}")
    if usage is None:
        log.warning("the CA in %s has no keyUsage, so Python 3.13 rejects it; reissue it with keyCertSign", cert_file)
    for certificate in chain:
        _check_dates(certificate, cert_file, fix)
    return [signer, *(each for each in chain if each != signer)]


def _key(file: Path, fix: str) -> Key:
    try:
        key = serialization.load_pem_private_key(_read(file), password=None)
    except TypeError as error:
        raise SetupError(
            f"the key in {file} is encrypted; decrypt it with `openssl pkey -in {file} -out ca.key`"
        ) from error
    except (ValueError, UnsupportedAlgorithm) as error:
        raise SetupError(f"{file} is damaged or holds no PEM private key; {fix}") from error
    if isinstance(key, rsa.RSAPrivateKey) and key.key_size >= 2048:
        return key
    if isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP256R1 | ec.SECP384R1):
        return key
    raise SetupError(f"the key in {file} must be EC P-256, EC P-384 or RSA of at least 2048 bits; {fix}")


def _check_dates(certificate: x509.Certificate, file: Path, fix: str) -> None:
    now, start, end = datetime.now(UTC), certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if end <= now:
        raise SetupError(f"a CA certificate in {file} expired on {end:%Y-%m-%d}; {fix}")
    if start > now:
        raise SetupError(
            f"a CA certificate in {file} is not valid until {start:%Y-%m-%d %H:%M} UTC; correct the clock, or {fix}"
        )
    if end - now < EXPIRY_NOTICE:
        log.warning("a CA certificate in %s expires on %s; %s", file, f"{end:%Y-%m-%d}", fix)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {file}: {error.strerror}; let this user read it") from error
