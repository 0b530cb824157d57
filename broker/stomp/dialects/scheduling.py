"""Reads a request to ActiveMQ's scheduler topic."""

from collections.abc import Sequence

from broker.model.destination import Destination
from broker.model.errors import ClientError, quoted
from broker.model.job import JOB_ID_HEADER
from broker.model.message import LATEST_TIME
from broker.model.schedule import SchedulerRequest
from broker.stomp.headers import Headers, moment, optional

ACTION = "AMQ_SCHEDULER_ACTION"
_TOPIC = "ActiveMQ.Scheduler.Management"


def read_request(headers: Headers, destinations: Sequence[Destination]) -> SchedulerRequest | None:
    """Returns what a SEND asks of the scheduler, if anything. Raises ClientError.

    ActiveMQ ignores a request that it cannot carry out, and a range that has only one end. Either would
    leave a client believing something untrue, so the first is refused here and the second is honoured.
    """
    if not (action := optional(headers, ACTION)):
        return None
    if [each.name.casefold() for each in destinations] != [_TOPIC.casefold()]:
        raise ClientError(f"{ACTION} is for /topic/{_TOPIC}")
    start, end = moment(headers, "ACTION_START_TIME") or 0, moment(headers, "ACTION_END_TIME")
    job_id = optional(headers, JOB_ID_HEADER) or ""
    terms = job_id, start, LATEST_TIME if end is None else end
    match action.upper():
        case "BROWSE":
            if not optional(headers, "reply-to"):
                raise ClientError(f"{ACTION}:BROWSE needs a reply-to destination")
            return SchedulerRequest("BROWSE", *terms)
        case "REMOVE":
            if not job_id:
                raise ClientError(f"{ACTION}:REMOVE needs the header {JOB_ID_HEADER!r}")
            return SchedulerRequest("REMOVE", *terms)
        case "REMOVEALL":
            return SchedulerRequest("REMOVEALL", *terms)
    raise ClientError(f"{ACTION} must be BROWSE, REMOVE or REMOVEALL, not {quoted(action)}")
