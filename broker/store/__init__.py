"""The only code that knows Redis. The rest of the broker imports these names and nothing behind them.

A step that Redis turns down raises `Refused`, and any call that cannot reach it raises `Unavailable`.
"""

from broker.model.errors import Refused, Unavailable
from broker.store.backup.restore import restore
from broker.store.backup.take import back_up
from broker.store.client.review import examine
from broker.store.client.urls import RedisUrl
from broker.store.commit.lane import Lane
from broker.store.commit.loop import CommitLoop
from broker.store.hosting import host_redis, own_redis
from broker.store.inspection import Stored, inspect_data, own_member
from broker.store.members.roster import Standing
from broker.store.memory import REPLACE_ID_BYTES
from broker.store.meta import WAYS_OUT
from broker.store.meters import budget_meter, bytes_meter, durables_meter
from broker.store.ops import calls
from broker.store.ops.batch import Step
from broker.store.ops.cancelling import Cancel
from broker.store.ops.claims import (
    Claim,
    Look,
    Portion,
    Seen,
    Stretch,
    Take,
    Taker,
    Window,
    read_seen,
)
from broker.store.ops.declaring import Declare
from broker.store.ops.dedupe import Dedupe
from broker.store.ops.pending import PendingList
from broker.store.ops.publishing import Atomic, FanOut, Offer, Once, Publish, Retain
from broker.store.ops.rerouting import Reroute
from broker.store.ops.routes import Route
from broker.store.ops.settling import Attach, Bar, Dispose, Release, Suspect
from broker.store.ops.withdrawing import Withdraw
from broker.store.private.disk import DiskWatch
from broker.store.private.process import check_version, find_program
from broker.store.private.server import PrivateRedis
from broker.store.queries.catalogue import FRONT, Catalogue, Figures, Found, Mark, State, entry_mark
from broker.store.queries.editor import Choice, Decide, Move
from broker.store.queries.extent import Extent
from broker.store.queries.readings import Reading
from broker.store.queries.timetable import rank_of
from broker.store.queries.trace_ring import LONGEST_NAME, Entry, Snapshot
from broker.store.records import (
    ClaimAnswer,
    DroppedUnread,
    Era,
    GroupEvent,
    GroupFreed,
    HolderGone,
    Overwritten,
    Turns,
    Want,
    Withdrawn,
)
from broker.store.store import Store
from broker.store.tracing import WATCH_TIME
from broker.store.upkeep.tracer import Tracer

__all__ = [
    "FRONT",
    "LONGEST_NAME",
    "REPLACE_ID_BYTES",
    "WATCH_TIME",
    "WAYS_OUT",
    "Atomic",
    "Attach",
    "Bar",
    "Cancel",
    "Catalogue",
    "Choice",
    "Claim",
    "ClaimAnswer",
    "CommitLoop",
    "Decide",
    "Declare",
    "Dedupe",
    "DiskWatch",
    "Dispose",
    "DroppedUnread",
    "Entry",
    "Era",
    "Extent",
    "FanOut",
    "Figures",
    "Found",
    "GroupEvent",
    "GroupFreed",
    "HolderGone",
    "Lane",
    "Look",
    "Mark",
    "Move",
    "Offer",
    "Once",
    "Overwritten",
    "PendingList",
    "Portion",
    "PrivateRedis",
    "Publish",
    "Reading",
    "RedisUrl",
    "Refused",
    "Release",
    "Reroute",
    "Retain",
    "Route",
    "Seen",
    "Snapshot",
    "Standing",
    "State",
    "Step",
    "Store",
    "Stored",
    "Stretch",
    "Suspect",
    "Take",
    "Taker",
    "Tracer",
    "Turns",
    "Unavailable",
    "Want",
    "Window",
    "Withdraw",
    "Withdrawn",
    "back_up",
    "budget_meter",
    "bytes_meter",
    "calls",
    "check_version",
    "durables_meter",
    "entry_mark",
    "examine",
    "find_program",
    "host_redis",
    "inspect_data",
    "own_member",
    "own_redis",
    "rank_of",
    "read_seen",
    "restore",
]
