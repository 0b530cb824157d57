"""Password hashes. argon2 is imported on first use, so a broker with no users never loads it."""

import contextlib


def hash_password(password: str) -> str:
    from argon2 import PasswordHasher

    return PasswordHasher().hash(password)


def is_password(stored_hash: str, candidates: tuple[str, ...]) -> bool:
    """Slow on purpose, so it belongs in a thread."""
    from argon2 import PasswordHasher
    from argon2.exceptions import InvalidHashError, VerificationError

    for candidate in candidates:
        with contextlib.suppress(VerificationError, InvalidHashError):
            return PasswordHasher().verify(stored_hash, candidate)
    return False
