"""Derives all that the members need in order to trust each other from the one secret that they share."""

import hashlib
import hmac
import os
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from broker.config import Settings


@cache
def _stretched(secret: str) -> bytes:
    """Anyone who connects is shown the certificate, so each guess at the secret has to be costly."""
    return hashlib.scrypt(secret.encode(), salt=b"hoofbeat members", n=2**14, r=8, p=1)


def write_privately(file: Path, content: bytes) -> None:
    """Replaces a file, whole or not at all, with one that only its owner can read. It blocks."""
    if file.exists() and file.read_bytes() == content:  # A member whose disk is full can still start.
        return
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = file.with_suffix(f".{os.getpid()}")
    with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
        output.write(content)
        output.flush()
        os.fsync(output.fileno())
    draft.replace(file)


class Secret:
    """Gives each purpose a value of its own, from which the secret cannot be worked out."""

    def __init__(self, settings: Settings) -> None:
        assert settings.peer_secret is not None
        self._root = _stretched(settings.peer_secret.get_secret_value().strip())

    def password(self, *purpose: str) -> str:
        return hmac.new(self._root, " ".join(purpose).encode(), "sha256").hexdigest()

    def rule(self, *purpose: str) -> str:
        """Returns the ACL rule that accepts a password. It has only a hash, so it is no secret."""
        return "#" + hashlib.sha256(self.password(*purpose).encode()).hexdigest()

    def certificate(self) -> bytes:
        """Returns the key and certificate, as PEM, that every member has and that alone they trust.

        Ed25519 signs without chance, so each member makes the very same bytes.
        """
        from cryptography import x509
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

        key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.password("tls")))
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Hoofbeat members")])
        validity = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
        certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *validity).sign(key, None)
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return private + certificate.public_bytes(Encoding.PEM)
