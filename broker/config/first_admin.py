"""The admin that variables give to a broker with no config file."""

import functools
import re
from collections.abc import Mapping

from pydantic import ValidationError

from broker.config.users import UserTable
from broker.model.errors import StartupError
from broker.model.variables import read_variable

_USER, _PASSWORD, _HASH = ADMIN_VARIABLES = (
    "HOOFBEAT_ADMIN_USER",
    "HOOFBEAT_ADMIN_PASSWORD",
    "HOOFBEAT_ADMIN_PASSWORD_HASH",
)
_UNSENDABLE = re.compile(r"[\0\r\n\ud800-\udfff]")


def first_admin(environment: Mapping[str, str]) -> UserTable | None:
    """Raises StartupError."""
    given = {variable: read_variable(environment, variable) for variable in ADMIN_VARIABLES}
    if not any(given.values()):
        return None
    name, password, stored_hash = (each[0].strip() if each else "" for each in given.values())
    # An empty password is an error, or a secret that failed to arrive would leave the broker open.
    if not (password or stored_hash):
        raise StartupError(f"the first admin has no password; set {_PASSWORD} or {_HASH}")
    if password and stored_hash:
        raise StartupError(f"set {_PASSWORD} or {_HASH}, not both")
    if _UNSENDABLE.search(password):
        raise StartupError(f"{_PASSWORD} must be one line of UTF-8")
    try:
        return UserTable.model_validate(
            {"name": name or "admin", "password_hash": stored_hash or _hash(password), "admin": True}
        )
    except ValidationError as invalid:
        error = invalid.errors()[0]
        variable = _USER if error["loc"] == ("name",) else _HASH
        problem = error["msg"].removeprefix("Value error, ")
        raise StartupError(f"bad value for {variable}: {problem[0].lower()}{problem[1:]}") from None


@functools.lru_cache(maxsize=1)  # so that a reload does not wait for it again
def _hash(password: str) -> str:
    """A changed hash logs its user out, so the salt is fixed.

    That gives nothing away, since this hash never leaves a process that can read the password itself.
    """
    from argon2 import PasswordHasher

    return PasswordHasher().hash(password, salt=b"hoofbeat's first admin")
