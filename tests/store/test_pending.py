"""The node's picture of a pending list, against a plain list that is edited as Redis would edit it."""

import itertools

from hypothesis import example, given, settings
from hypothesis import strategies as st

from broker.model.destination import Destination, Kind
from broker.store.ops.pending import PendingList, lease_of

QUEUE = Destination(Kind.QUEUE, "hay")
BLANK = None

# A round claims some messages, then settles those at the given places among the ones held.
ROUNDS = st.lists(
    st.tuples(
        st.integers(0, 150),
        st.lists(st.integers(0, 300), max_size=20) | st.builds(range, st.integers(0, 3), st.integers(0, 300)),
    ),
    max_size=12,
)


def apply(removal, slots):
    if isinstance(removal, int):
        return slots[removal:]
    slots = slots[removal["trim"] :]
    for hole in removal.get("holes", ()):
        assert slots[hole] is not BLANK
        slots[hole] = BLANK
    return [slot for slot in slots if slot is not BLANK] if removal.get("compact") else slots


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(ROUNDS)
@example([(150, range(1, 140)), (5, [3, 1]), (0, [0])])
def test_removals_keep_the_list_in_step_with_what_is_held(rounds):
    pending, held, slots, numbers = PendingList(QUEUE, "lease", ""), [], [], itertools.count()
    for claimed, places in rounds:
        new = list(itertools.islice(numbers, claimed))
        pending.numbers += new
        held, slots = held + new, slots + new
        settled = [held[place] for place in dict.fromkeys(places) if place < len(held)]

        removal = pending.plan(settled)

        assert len(pending.numbers) == len(slots)
        assert [slots[position] for position in pending.positions(settled)] == sorted(settled)
        pending.apply(removal)
        held, slots = [number for number in held if number not in settled], apply(removal, slots)
        assert [slot for slot in slots if slot is not BLANK] == held
        assert [slots[position] for position in pending.positions(held)] == held
        assert len(pending) == len(held)
        assert slots[:1] != [BLANK]
        assert len(slots) <= 2 * len(held) + 64


def test_settling_in_order_only_trims():
    pending = PendingList(QUEUE, "lease", "")
    pending.numbers += range(5)

    assert pending.plan([0, 1, 2]) == 3


def test_holders_are_distinct_and_name_their_lease():
    first, second = PendingList(QUEUE, "lease", ""), PendingList(QUEUE, "lease", "")

    assert first.holder != second.holder
    assert lease_of(first.holder) == lease_of(second.holder) == "lease"
