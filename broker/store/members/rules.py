"""Decides, from one look at the members, who may join and whether a primary may be used. It does no I/O."""

from collections.abc import Sequence
from enum import Enum, auto

from broker.model.errors import StartupError
from broker.store.members.sight import Sight, User

FOUND = "found"  # This stands for the id of a group that the member is to make.
_REMEDY = "nothing has been changed; to have a member join with no data, move its data folder away"


def group_to_join(own: Sight, others: Sequence[Sight], names: Sequence[str]) -> str | None:
    """Returns the id of the group that a member belongs to, FOUND, or None if that cannot be told yet.

    Raises StartupError if joining would overwrite its data, or that of others.
    """
    others = [each for each in others if not each.is_loading]
    if own.is_loading:
        return None
    admitted = [each for each in others if User.ADMITTED in each.users and each.marker]
    holders = [each for each in others if each.has_data]
    is_whole = len(others) == len(names) - 1
    if not own.has_data:
        if admitted and admitted[0].marker:
            return admitted[0].marker.group
        return FOUND if is_whole and not holders and own.name == names[0] else None

    group = own.marker.group if own.marker else None
    strangers = [each for each in holders if not (group and each.marker and each.marker.group == group)]
    is_outvoted = 2 * len(strangers) > len(names) or any(each in admitted for each in strangers)
    if strangers and (is_outvoted or not group):
        listed = ", ".join(each.name for each in strangers)
        raise StartupError(f"this member's data is another broker's than that of {listed}; {_REMEDY}")
    is_backed = 2 * (1 + len(holders) - len(strangers)) > len(names) or any(
        each not in strangers for each in admitted
    )
    if is_whole and not strangers:
        return group or FOUND
    return group if is_backed else None


class Ruling(Enum):
    """What is to become of a primary that has been elected, or has restarted."""

    OPEN = auto()  # It has every write that was receipted.
    WAIT = auto()
    DEPOSE = auto()  # Another member would make a better one.


def rule_on(primary: Sight, others: Sequence[Sight], size: int, *, has_waited: bool) -> Ruling:
    """Decides whether a primary is shown to have every receipted write.

    Most members have each such write. So it is enough that most follow this primary, and can therefore
    confirm nothing more for another, and that none of those has more than it. But a member that has not been
    synced since it started may have lost what it once confirmed. If the count needs one of those, no member
    at all may have more, and those that are silent are given a while to answer.
    """
    needed = size // 2  # So many others make a majority with it.
    ahead = [each for each in others if each.progress > primary.progress]
    synced = [each for each in others if each.marker and User.SYNCED in each.users]
    if primary.marker and User.SYNCED in primary.users:
        witnesses = [each for each in synced if each not in ahead]
        if sum(each.follows == primary.name for each in witnesses) >= needed:
            return Ruling.OPEN
        if len(witnesses) >= needed:
            return Ruling.WAIT
    elif len(synced) > needed:  # They can go on from each other, where they would have to copy it whole.
        return Ruling.DEPOSE
    if ahead:
        return Ruling.DEPOSE
    followers = [each for each in others if each.follows == primary.name]
    if not primary.marker or any(each.is_loading for each in (primary, *others)):
        return Ruling.WAIT
    is_whole = len(others) == size - 1
    voters = followers if is_whole else [each for each in followers if each.marker and has_waited]
    return Ruling.OPEN if len(voters) >= needed else Ruling.WAIT


def is_replicated(primary: Sight, others: Sequence[Sight], size: int) -> bool:
    """Whether most members are in step with a primary, and would have its writes after a power cut.

    A replica that has just copied all the data keeps nothing safely until it has written a new file.
    """
    in_step = (each for each in others if each.follows == primary.name and each.is_linked and each.marker)
    has_been_copied = primary.info.get("sync_full")
    ready = [
        each
        for each in in_step
        if each.progress[0] == primary.progress[0]
        and not (
            has_been_copied and (each.info["aof_rewrite_in_progress"] or each.info["aof_rewrite_scheduled"])
        )
    ]
    return len(ready) >= size // 2


def is_stranded(primary: Sight, others: Sequence[Sight], size: int) -> bool:
    """Whether most members are out of a primary's reach, though it still has them as its replicas."""
    return len(primary.replicas.keys() - {each.name for each in others}) > size // 2


def may_be_elected(own: Sight, others: Sequence[Sight], primary: str) -> bool:
    """Whether the sentinels should consider a replica, which they should not if it would only be deposed."""
    rivals = (each for each in others if each.name != primary and User.ADMITTED in each.users)
    return bool(own.marker) and (own.is_linked or all(each.progress <= own.progress for each in rivals))
