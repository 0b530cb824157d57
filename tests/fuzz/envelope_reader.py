"""Any bytes give envelopes or a ValueError, and each envelope can be read and delivered."""

from types import SimpleNamespace

import atheris

from tests.fuzz.running import fuzz

with atheris.instrument_imports(include=["broker", "frames"]):
    from broker.model import envelope, jms_map
    from broker.model.destination import Destination, Kind
    from broker.model.message import Flag, Message
    from broker.stomp.sink import MessageSink
    from frames import Version

TOPIC = Destination(Kind.TOPIC, "news")
ID = next(envelope.message_ids())
SEEDS = [
    envelope.pack(Message({"destination": "/topic/news", "a:b": "c\\\n"}, b"body"), ID) * 2,
    envelope.pack(Message({"content-length": "1"}, b"\0", expires=1), ID),
    envelope.pack(Message({}, jms_map.to_xml({"size": 1, "name": "a"}), flags=Flag.MAP), ID),
]


def check(data):
    try:
        envelopes = envelope.split(data)
    except ValueError:
        return
    assert b"".join(each.item for each in envelopes) == data
    for each in envelopes:
        assert len(each.message().body) == each.body_size
        each.all_headers()
        each.has_expired()
        each.is_sound()
    for version in Version:
        outbox = SimpleNamespace(version=version, add_messages=lambda sink, frames: None)
        sink = MessageSink(outbox, "1", str(TOPIC), TOPIC, lambda: None, json_maps=True)
        sink.deliver(TOPIC, envelopes, [])


if __name__ == "__main__":
    fuzz(check, SEEDS)
