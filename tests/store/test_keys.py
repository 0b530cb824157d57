"""A queue's name goes into its keys and comes back out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from redis.crc import key_slot

from broker.model.destination import Destination, Kind, group_of
from broker.store.keys import Keys, queue_of, tag_of

PIECES = st.sampled_from(["{", "}", "~", "%", "7B", "7D", "7E", "25", "/", ":", *map(str, Kind)])
NAMES = st.lists(PIECES | st.text(min_size=1, max_size=2), min_size=1, max_size=8).map("".join)
SHARING_A_SLOT = (Kind.GROUP, Kind.TEMP_QUEUE)  # their tags have two parts
QUEUES = st.builds(
    Destination,
    st.sampled_from([kind for kind in Kind if kind.is_stored and kind not in SHARING_A_SLOT]),
    NAMES,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@seeded
@given(QUEUES)
def test_a_tag_has_no_braces_and_leads_back_to_its_queue(queue):
    tag = tag_of(queue)

    assert not {"{", "}"} & set(tag)
    assert queue_of(tag.encode()) == queue


@seeded
@given(NAMES.map(str.encode) | st.binary(max_size=8))
def test_a_queue_has_one_tag_only(tag):
    queue = queue_of(tag)

    assert queue is None or tag_of(queue).encode() == tag


@seeded
@given(QUEUES)
def test_keys_lead_back_to_their_queue_within_their_namespace(queue):
    keys = Keys("hb")
    ready, pending = keys.queue(queue).ready, keys.pending(queue, "lease.1").encode()

    assert keys.parse(ready) == ("queue", queue, "")
    assert keys.parse(pending) == ("pending", queue, "lease.1")
    assert Keys("other").parse(ready) is None


@pytest.mark.parametrize("name", ["orders", "a/b.c", "50% off", "a~b", "größe"])
def test_native_producers_can_write_ordinary_names_as_they_are(name):
    assert Keys("hb").queue(Destination(Kind.QUEUE, name)).ready == f"hb:queue:{{{name}}}".encode()


@seeded
@given(NAMES.filter(str.isprintable), NAMES)
def test_a_stream_and_its_groups_share_a_slot(name, group):
    keys, stream = Keys("hb"), Destination(Kind.STREAM, name)
    assert keys.parse(keys.stream(stream).encode()) == ("stream", stream, "")
    for queue in (stream, group_of(stream, group)):
        assert queue_of(tag_of(queue).encode()) == queue
        assert key_slot(keys.queue(queue).meta) == key_slot(keys.stream(stream).encode())


@seeded
@given(NAMES.filter(lambda token: "." not in token), NAMES)
def test_a_connections_temporary_queues_share_a_slot(token, name):
    keys, queue = Keys("hb", cluster=True), Destination(Kind.TEMP_QUEUE, f"{token}.{name}")

    assert keys.parse(keys.queue(queue).ready) == ("queue", queue, "")
    assert keys.slot_of(queue) == keys.slot_of(Destination(Kind.TEMP_QUEUE, token))


@seeded
@given(st.builds(Destination, st.sampled_from(Kind), NAMES.filter(str.isprintable)))
def test_in_a_cluster_all_the_keys_of_a_batch_share_its_slot(destination):
    keys = Keys("hb", cluster=True)
    slot = keys.slot_of(destination)
    names = [
        *keys.common(slot),
        keys.lease(slot, "n-1"),
        keys.prepared_part(slot, "n.1"),
        keys.seen(destination),
    ]
    if destination.kind.is_stored:
        names += [*map(bytes.decode, keys.queue(destination)), keys.pending(destination, "n-1.1")]

    assert {key_slot(name.encode()) for name in names} == {slot}
