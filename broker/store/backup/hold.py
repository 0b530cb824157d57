"""The hold that a backup has on the page store. No node deletes a page while its key exists."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from importlib.resources import files

from broker.model.errors import StartupError
from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.server import Server
from broker.store.keys import Keys

_SCRIPT = (files(__package__) / "hold.lua").read_bytes()
_LIFETIME, _RENEWAL_PERIOD = 30, 2  # seconds


@contextlib.asynccontextmanager
async def holding_pages(server: Server, keys: Keys) -> AsyncIterator[None]:
    """Raises StartupError on entry if another backup has the hold, and on exit if it lapsed meanwhile."""
    token = secrets.token_hex(16)

    async def ask(action: str) -> bool:
        terms = action, token, _LIFETIME * 1000
        return bool(await server.read(keys.home, "EVAL", _SCRIPT, 1, keys.backup, *terms))

    async def renew_forever() -> None:
        while True:
            await asyncio.sleep(_RENEWAL_PERIOD)
            with contextlib.suppress(*REDIS_TROUBLE):
                await ask("renew")

    if not await ask("take"):
        raise StartupError(f"another backup is running, or was killed less than {_LIFETIME} s ago")
    renewing = asyncio.create_task(renew_forever())
    try:
        yield
        # Renewing never brings a lapsed hold back, so one that is there now has been there throughout.
        if not await ask("renew"):
            raise StartupError(f"the key {keys.backup} lapsed, so pages may have been deleted; try again")
    finally:
        renewing.cancel()
        with contextlib.suppress(*REDIS_TROUBLE):
            await ask("end")
