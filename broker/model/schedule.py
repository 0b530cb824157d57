"""When a message is to be delivered, if not now."""

from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Literal

from cronsim import CronSim, CronSimError

from broker.model.errors import ClientError, quoted

FOREVER = -1


@dataclass(frozen=True, slots=True)
class Schedule:
    """Says when a message is first delivered, and how it repeats.

    Times are in ms. With `cron`, each of its times starts the rest of the schedule afresh.
    """

    at: int = 0  # This is the first time, since 1970. If it is 0, `delay` counts.
    delay: int = 0
    period: int = 0
    repeat: int = 0  # This counts the deliveries after the first, or is FOREVER.
    cron: str = ""

    @property
    def is_once(self) -> bool:
        return not (self.repeat or self.cron)


@dataclass(frozen=True, slots=True)
class SchedulerRequest:
    """What a SEND to ActiveMQ's scheduler topic asks for."""

    action: Literal["BROWSE", "REMOVE", "REMOVEALL"]
    job_id: str
    start: int  # It is for the jobs that are next due from this time to `end`, in ms since 1970.
    end: int


def next_cron_time(cron: str, after_ms: int, zone: tzinfo = UTC) -> int:
    """Returns the first time after `after_ms` that a cron entry names, in ms since 1970.

    Raises ClientError if the entry is malformed or never comes due.
    """
    try:
        if len(cron.split()) != 5:
            raise CronSimError("it needs five fields")
        # ActiveMQ and Quartz allow `?` for `*`.
        fields = ("*" if field == "?" else field for field in cron.split())
        times = CronSim(" ".join(fields), datetime.fromtimestamp(after_ms / 1000, zone))
        # When summer time ends, an hour of local times comes twice, and the first answer may be in the past.
        while (due := round(next(times).timestamp() * 1000)) <= after_ms:
            pass
        return due
    except (CronSimError, ValueError) as error:
        raise ClientError(f"{quoted(cron)} is not a cron entry: {str(error).lower()}") from None
    except (StopIteration, OverflowError):
        raise ClientError(f"the cron entry {quoted(cron)} never comes due") from None
