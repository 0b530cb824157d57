"""Who may join, and which primary may be used."""

import pytest

from broker.model.errors import StartupError
from broker.store.members.rules import FOUND, Ruling, group_to_join, is_stranded, rule_on
from broker.store.members.sight import Marker, Sight

NAMES = ("a", "b", "c")


def member(name, batches=None, *users, epoch=1, group="g", follows="", has_data=False):
    marker = None if batches is None else Marker(group, epoch, "a", batches)
    info = {"master_host": follows, **({"db0": {}} if marker or has_data else {})}
    return Sight(name, None, info, frozenset(users), marker)


def synced(name, batches, **more):
    return member(name, batches, "admitted", "synced", **more)


@pytest.mark.parametrize(
    ("own", "others", "group"),
    [
        (member("a"), [member("b"), member("c")], FOUND),
        (member("b"), [member("a"), member("c")], None),
        (member("a"), [member("b")], None),  # The third may have data.
        (member("a"), [member("b"), member("c", has_data=True)], None),
        (member("c", has_data=True), [member("a"), member("b")], FOUND),
        (member("a"), [synced("b", 5)], "g"),
        (member("a", 5), [], None),
        (member("a", 5), [member("b", 9)], "g"),
        (member("a", 5), [member("b"), member("c")], "g"),
        (member("a", 5), [member("b", 5), member("c", 5, group="h")], "g"),
        (member("a", 5), [member("b"), member("c", 5, group="h")], None),
    ],
)
def test_a_member_joins_only_once_its_data_is_known_to_be_the_group_s(own, others, group):
    assert group_to_join(own, others, NAMES) == group


@pytest.mark.parametrize(
    ("own", "others"),
    [
        (member("a", has_data=True), [member("b", has_data=True)]),
        (member("a", has_data=True), [member("b", 5)]),
        (member("a", 5, group="h"), [synced("b", 5)]),
        (member("a", 5, group="h"), [member("b", 5), member("c", 5)]),
    ],
)
def test_a_member_with_other_data_is_refused(own, others):
    with pytest.raises(StartupError, match="nothing has been changed"):
        group_to_join(own, others, NAMES)


@pytest.mark.parametrize(
    ("primary", "others", "has_waited", "ruling"),
    [
        (synced("b", 9), [synced("c", 8, follows="b")], False, Ruling.OPEN),
        (synced("b", 9), [synced("c", 8, follows="a")], True, Ruling.WAIT),  # It may still confirm for a.
        (synced("b", 8), [synced("c", 9, follows="b")], False, Ruling.DEPOSE),
        (synced("b", 9), [synced("c", 2, epoch=2, follows="b")], False, Ruling.DEPOSE),
        (synced("b", 8), [synced("c", 8, follows="b"), synced("a", 9)], False, Ruling.OPEN),
        (synced("b", 9), [], True, Ruling.WAIT),
        (member("a"), [synced("b", 9, follows="a")], True, Ruling.DEPOSE),
        (member("a", 5), [member("b", 5, follows="a"), member("c", 9)], True, Ruling.DEPOSE),
        (member("a", 9), [member("b", 5, follows="a"), member("c", 9)], False, Ruling.OPEN),
        (member("a", 9), [member("b", 5, follows="a")], False, Ruling.WAIT),
        (member("a", 9), [member("b", 5, follows="a")], True, Ruling.OPEN),
        (member("a", 9), [member("b", follows="a")], True, Ruling.WAIT),  # Only c may have what b has lost.
    ],
)
def test_a_primary_is_used_only_if_it_has_every_receipted_write(primary, others, has_waited, ruling):
    assert rule_on(primary, others, len(NAMES), has_waited=has_waited) is ruling


@pytest.mark.parametrize(
    ("replicas", "in_reach", "size", "stranded"),
    [
        ("bc", "b", 3, False),
        ("bc", "", 3, True),
        ("b", "", 3, False),  # With one member gone, no other would make a better primary.
        ("bcde", "bc", 5, False),
        ("bcde", "b", 5, True),
    ],
)
def test_a_primary_is_stranded_while_most_members_are_out_of_reach(replicas, in_reach, size, stranded):
    info = {f"slave{number}": {"ip": name} for number, name in enumerate(replicas)}
    primary = Sight("a", None, info, frozenset(), None)
    assert is_stranded(primary, [*map(member, in_reach)], size) is stranded
