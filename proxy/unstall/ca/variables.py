"""The environment variables by which runtimes are told which CAs to trust."""

from collections.abc import Mapping

CA_VARIABLES: Mapping[str, str] = {
    "SSL_CERT_FILE": "OpenSSL, Python's ssl, httpx, aiohttp, Go, Bun and Codex",
    "REQUESTS_CA_BUNDLE": "requests and botocore",
    "AWS_CA_BUNDLE": "the AWS SDKs",
    "NODE_EXTRA_CA_CERTS": "Node, Bun, Claude Code, opencode and Gemini CLI",
    "CODEX_CA_CERTIFICATE": "Codex",
    "CURL_CA_BUNDLE": "curl",
    "GIT_SSL_CAINFO": "git",
    "DENO_CERT": "Deno",
}
"""Each variable and who reads it. Most replace the default roots, so all of them get the whole bundle."""

CA_FOLDERS_VARIABLE = "SSL_CERT_DIR"
"""Read for the user's own CAs, and never set."""
