"""The log's record of who did what: one `audit` event for each deed, whichever face it came by."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import NamedTuple

import structlog

from broker.model.errors import INTERNAL_ERROR, ClientError

log = structlog.get_logger()


class Actor(NamedTuple):
    user: str
    address: str
    face: str  # "api", "activemq" or "stomp"

    def record(self, action: str, target: str = "", outcome: str = "done", **details: object) -> None:
        write = log.info if outcome == "done" else log.warning
        given = {name: value for name, value in details.items() if value not in (None, "")}
        write("audit", action=action, **self._asdict(), target=target, outcome=outcome, **given)

    @contextlib.contextmanager
    def doing(self, action: str, target: str, **details: object) -> Iterator[dict[str, object]]:
        """Records the block however it ends. The block may add details, such as a count."""
        outcome = "interrupted"
        try:
            yield details
            outcome = "done"
        except Exception as error:
            outcome, details["cause"] = (
                "failed",
                str(error) if isinstance(error, ClientError) else INTERNAL_ERROR,
            )
            raise
        finally:
            self.record(action, target, outcome, **details)

    async def counting(
        self, action: str, target: str, progress: AsyncGenerator[int, None], **details: object
    ) -> AsyncGenerator[int, None]:
        """Passes a running count on, and records the last."""
        with self.doing(action, target, count=0, **details) as noted:
            async with contextlib.aclosing(progress):
                async for count in progress:
                    noted["count"] = count
                    yield count
