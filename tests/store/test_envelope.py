"""Envelopes in bulk are what they are one by one."""

import itertools
import re

import pytest

from broker.model.message import Flag, Message
from broker.store import envelope

IDS = envelope.message_ids()


def packed(**fields):
    return envelope.pack(Message({"note": "plain", "content-length": "3"}, b"hay", **fields), next(IDS))


def test_ids_rise_and_keep_their_width():
    ids = list(itertools.islice(envelope.message_ids(), 70_000))
    assert ids == sorted(set(ids))
    assert all(re.fullmatch(rb"[0-9a-f]{14}-[0-9a-f]{11}", each) for each in ids)


def test_envelopes_packed_alike_differ_only_in_id_and_body():
    model, bodies = packed(priority=7, expires=5), [b"", b"abc", b"x" * 1000]
    copies = envelope.split(b"".join(envelope.pack_like(model, bodies, IDS)))
    stamped = envelope.unpack(model).headers()
    assert [copy.message() for copy in copies] == [
        Message({**stamped, "content-length": str(len(body))}, body, 7, 5) for body in bodies
    ]
    assert len({copy.id for copy in copies}) == len(bodies)


@pytest.mark.parametrize("place", [0, 1, 3])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda item: packed(expires=1),
        lambda item: packed(flags=Flag.DAMAGED),
        lambda item: item.replace(b"plain", b"pl\0in"),
        lambda item: item[:10] + b"\n" + item[11:],
    ],
    ids=["expiry", "flag", "header", "id"],
)
def test_one_odd_envelope_is_found_among_like_ones(spoil, place):
    items = envelope.pack_like(packed(), [b"hay"] * 4, IDS)
    assert envelope.are_ordinary(envelope.unpack_all(items))
    items[place] = spoil(items[place])
    assert not envelope.are_ordinary(envelope.unpack_all(items))
