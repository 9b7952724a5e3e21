"""mitmproxy's TLS addon, with our CA and our upstream roots."""

import time
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mitmproxy import certs, connection, ctx, tls
from mitmproxy.addons import tlsconfig
from mitmproxy.proxy.context import Context

from unstall.ca.authority import Authority

_REUSE_SECONDS = 86400


class Certificates(tlsconfig.TlsConfig):
    """The stock addon would make a CA of its own in the user's home folder."""

    def __init__(self, authority: Authority) -> None:
        chain = x509.load_pem_x509_certificates(authority.cert.read_bytes())
        # The CA was checked when it was loaded, and checking an RSA key again is slow.
        key: Any = load_pem_private_key(authority.key.read_bytes(), None, unsafe_skip_rsa_key_validation=True)
        chain_file = authority.cert if len(chain) > 1 else None
        self.certstore = certs.CertStore(key, certs.Cert(chain[0]), chain_file, b"", certs.DHParams(b""))
        self._cleared_at = time.time()

    def configure(self, updated: object) -> None:
        pass

    def load_upstream_roots(self) -> None:
        """mitmproxy reads them once, for the first connection. By then the home may be gone, or descriptors short."""
        nobody = connection.Client(peername=("", 0), sockname=("", 0))
        server = connection.Server(address=("localhost", 443))
        self.tls_start_server(tls.TlsData(server, Context(nobody, ctx.options)))

    def get_cert(self, conn_context: Context) -> certs.CertStoreEntry:
        # mitmproxy would go on using a certificate after its six months have run out.
        if abs(time.time() - self._cleared_at) > _REUSE_SECONDS:
            self._cleared_at = time.time()
            self.certstore.certs.clear()
            self.certstore.expire_queue.clear()
        return super().get_cert(conn_context)
