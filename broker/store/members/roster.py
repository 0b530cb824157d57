"""Tells a node how the members stand, for its health checks and for operators."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Literal

from broker.background import now
from broker.store.health import Health
from broker.store.members.group import Group
from broker.store.members.sight import Lookout, Sight, User, View

_LOOK_PERIOD = 0.5  # seconds
_ALONE_AFTER = 2  # A member that has not seen most others for so many seconds takes itself to be cut off.
_MOST_LAG = 3  # A replica that has confirmed nothing for longer than so many seconds is not counted on.
_FRAGILE = "a member is away or behind, so one more failure would stop the broker"
_IN_A_MINORITY = "this member cannot reach most of the others"
_JOINING = "this member has yet to catch up with the others"


@dataclass(frozen=True, slots=True)
class MemberView:
    name: str
    role: Literal["primary", "replica", "joining", "unreachable"]
    lag: int | None  # A replica has yet to be sent so many bytes of the primary's writes.
    has_sentinel: bool
    is_this_one: bool
    trouble: str = ""

    @property
    def is_sound(self) -> bool:
        return self.role in ("primary", "replica") and self.has_sentinel


@dataclass(frozen=True, slots=True)
class Standing:
    """How the members stand, as one of them sees it. A broker with no `peers` has none."""

    items: list[MemberView]
    can_survive: int  # So many more members may fail. It is -1 while the broker is stopped.


class Roster:
    def __init__(self, group: Group, health: Health) -> None:
        self.name = ""  # This is the node's own member.
        self._group = group
        self._health = health
        self._lookout = Lookout(group)
        health.unready = _JOINING

    async def start(self) -> None:
        self.name, _ = await self._group.find_own_place()

    async def watch(self) -> None:
        """Keeps the node's health up to date. A rolling restart goes by that, so it waits for the copy."""
        in_touch_at = robust_at = now()
        has_joined = False
        with contextlib.closing(self._lookout):
            while True:
                standing = await self.standing()
                if sum(each.role != "unreachable" for each in standing.items) >= self._group.majority:
                    in_touch_at = now()
                if standing.can_survive > 0:
                    robust_at = now()
                has_joined |= any(each.is_this_one and each.is_sound for each in standing.items)
                if now() - in_touch_at > _ALONE_AFTER:
                    self._health.unready = _IN_A_MINORITY
                else:
                    self._health.unready = "" if has_joined else _JOINING
                self._health.note("fragile", _FRAGILE, applies=now() - robust_at > _ALONE_AFTER)
                await asyncio.sleep(_LOOK_PERIOD)

    async def standing(self) -> Standing:
        view = await self._lookout.look()
        open_ones = [each for each in view.sights.values() if User.NODE in each.users and not each.follows]
        primary = max(open_ones, key=lambda each: each.progress, default=None)
        members = [self._view_of(name, view, primary) for name in self._group.names]
        sound = sum(each.is_sound for each in members)
        return Standing(members, max(-1, sound - self._group.majority))

    def _view_of(self, name: str, view: View, primary: Sight | None) -> MemberView:
        facts, sight = (self._lookout.has_sentinel(name), name == self.name), view.sights.get(name)
        if not sight:
            return MemberView(
                name, "unreachable", None, False, name == self.name, self._lookout.why_silent(name)
            )
        if sight is primary:
            return MemberView(name, "primary", None, *facts)
        heard = primary.replicas.get(name) if primary else None
        is_in_step = heard and heard["state"] == "online" and int(heard["lag"]) <= _MOST_LAG
        if not (primary and is_in_step and sight.is_linked and {User.SYNCED, User.SENTINEL} <= sight.users):
            return MemberView(name, "joining", None, *facts, "it is not in step with a primary")
        lag = max(0, primary.info["master_repl_offset"] - sight.info["slave_repl_offset"])
        return MemberView(name, "replica", lag, *facts)
