"""A virtual topic's queue collects from the moment that it exists, however it was made."""

import pytest

from tests.support.servers import eventually
from tests.support.stored import key


@pytest.mark.parametrize("how", ["create", "send", "move", "import", "push"])
def test_a_virtual_topics_queue_collects_however_it_was_made(api, redis, producer, subscriber, name, how):
    queue = f"Consumer.billing.VirtualTopic.{name}"
    if how == "create":
        api.output("create", queue)
    elif how == "send":
        producer.send(queue, "first")
    elif how == "move":
        producer.send(name, "first")
        api.do("POST", f"queues/{name}/move", {"to": queue})
    elif how == "import":
        api.do("POST", f"queues/{queue}/import", b'{"body": "first"}')
    else:
        redis.client.lpush(key("queue", queue), "first")
        eventually(lambda: api.items("queues", glob=queue))

    producer.send(f"/topic/VirtualTopic.{name}", "published")

    assert len(subscriber(queue).until("published")) == (how != "create")
