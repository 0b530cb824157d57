"""Text as editors and shells save it."""

import codecs

from broker.model.errors import ClientError


def unmarked(text: bytes) -> bytes:
    """UTF-8 without its byte order mark. Never use this on a message's body, which is the user's bytes."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ClientError("the text is UTF-16; save it as UTF-8")
    return text.removeprefix(codecs.BOM_UTF8)


def is_pem(text: str) -> bool:
    """Whether it is a key or a certificate, as it stands or in Base64."""
    return "-----BEGIN" in text or "LS0tLS1CRUdJT" in text
