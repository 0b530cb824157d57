"""The certificate that a node shows, and the authority that it expects of clients."""

import ssl
from pathlib import Path
from typing import NoReturn

from broker.config import Settings
from broker.model.errors import StartupError

_MISMATCHES = ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


class Certificates:
    def __init__(self, settings: Settings) -> None:
        self.context = _context(settings)

    def reload(self, settings: Settings) -> None:
        """Use these files for new connections. Raises StartupError, changing nothing, if they are bad."""
        self.context = _context(settings)


def _context(settings: Settings) -> ssl.SSLContext:
    if not settings.tls_cert:
        raise StartupError("tls_cert is needed while a TLS port is open")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    _load_identity(context, settings.tls_cert, settings.tls_key)
    if settings.tls_client_ca:
        _require_client_certificates(context, settings.tls_client_ca)
    return context


def _load_identity(context: ssl.SSLContext, chain: Path, key: Path | None) -> None:
    # OpenSSL's errors do not say which file is at fault.
    _expect_pem("tls_cert", chain, "certificate")
    if key:
        _expect_pem("tls_key", key, "private key")
    else:
        _expect_pem("tls_cert", chain, "private key", advice=", and tls_key is not set")

    def refuse_to_prompt() -> NoReturn:
        raise StartupError(f"the key in {key or chain} is encrypted; decrypt it with `openssl pkey`")

    try:
        context.load_cert_chain(chain, key, refuse_to_prompt)
    except OSError as error:
        if getattr(error, "reason", None) in _MISMATCHES:
            raise StartupError(f"the key in {key or chain} does not match tls_cert {chain}") from None
        files = f"tls_cert {chain}" + (f" with tls_key {key}" if key else "")
        raise StartupError(f"cannot use {files}: {plain_reason(error)}") from None


def _require_client_certificates(context: ssl.SSLContext, authority: Path) -> None:
    _expect_pem("tls_client_ca", authority, "certificate")
    try:
        context.load_verify_locations(authority)
    except OSError as error:
        raise StartupError(f"cannot use tls_client_ca {authority}: {plain_reason(error)}") from None
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an intermediate can be trusted without its root


def _expect_pem(setting: str, path: Path, kind: str, advice: str = "") -> None:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {setting} {path}: {error.strerror}") from None
    if f"{kind.upper()}-----".encode() not in content:
        raise StartupError(f"{setting} {path} holds no PEM {kind}{advice}")


def plain_reason(error: OSError) -> str:
    """An error's cause, without OpenSSL's codes and line numbers."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    if isinstance(error, ssl.SSLError):
        return (getattr(error, "reason", None) or "malformed data").replace("_", " ").lower()
    return str(error.strerror)
