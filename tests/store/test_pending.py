"""The node's picture of a pending list, against a plain list that is edited as Redis would edit it."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from broker.model.destination import Destination, Kind
from broker.store.pending import Entry, PendingList, lease_of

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
    slots = slots[removal.trim :]
    for hole in removal.holes:
        assert slots[hole] is not BLANK
        slots[hole] = BLANK
    return [slot for slot in slots if slot is not BLANK] if removal.compact else slots


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(ROUNDS)
@example([(150, range(1, 140)), (5, [3, 1]), (0, [0])])
def test_removals_keep_the_list_in_step_with_what_is_held(rounds):
    pending, held, slots = PendingList(QUEUE, "lease"), [], []
    for claimed, places in rounds:
        for entry in [Entry() for _ in range(claimed)]:
            pending.extend([entry])
            held.append(entry)
            slots.append(entry)
        settled = [held[place] for place in dict.fromkeys(places) if place < len(held)]

        removal = pending.remove(settled)

        assert removal.length == len(slots)
        assert [slots[position] for position in removal.positions] == [e for e in held if e in settled]
        held, slots = [entry for entry in held if entry not in settled], apply(removal, slots)
        assert [slot for slot in slots if slot is not BLANK] == held == list(pending)
        assert len(pending) == len(held)
        assert slots[:1] != [BLANK]
        assert len(slots) <= 2 * len(held) + 64


def test_settling_in_order_only_trims():
    pending, entries = PendingList(QUEUE, "lease"), [Entry() for _ in range(5)]
    for entry in entries:
        pending.extend([entry])

    removal = pending.remove(entries[:3])

    assert (removal.trim, removal.holes, removal.compact) == (3, [], False)


def test_holders_are_distinct_and_name_their_lease():
    first, second = PendingList(QUEUE, "lease"), PendingList(QUEUE, "lease")

    assert first.holder != second.holder
    assert lease_of(first.holder) == lease_of(second.holder) == "lease"
