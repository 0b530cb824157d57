"""When bodies go to the page store, and how their room comes back."""

import contextlib
import time

import pytest
from redis import Redis

from tests.support.backlog import FORCED, bundles_in, large_bodies, room_taken_by
from tests.support.calls import Api, at
from tests.support.servers import eventually, free_port
from tests.support.talk import EACH, send_each, work
from tests.support.wire import now_ms, texts

SIZE = 40_000
PATIENCE = 30  # seconds; a file goes some seconds after Redis has given it up


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "pages"


@pytest.fixture(params=["one Redis", "cluster"])
def redis(request, rig):
    return rig.cluster() if request.param == "cluster" else rig.redis()


@pytest.fixture
def start(rig, redis, folder):
    return lambda **settings: rig.broker(
        redis=redis.url, page_store=folder, http_port=free_port(), **settings
    )


def expect_nothing_left(redis, folder):
    eventually(lambda: {file.name for file in folder.glob("*/*")} == {"identity"}, PATIENCE)
    eventually(
        lambda: not any(redis.keys(f"hb:{role}*") for role in ("bundles", "stubs", "abandoned", "given_up"))
    )


def test_by_default_only_a_large_body_leaves_the_private_redis(rig, tmp_path):
    broker = rig.broker(data_dir=tmp_path / "data")
    producer, (small, large) = rig.connect(broker), large_bodies(2, SIZE)

    producer.send("/queue/q", small[: 32 * 1024])
    assert not bundles_in(tmp_path / "data/pages")
    producer.send("/queue/q", large)
    [file] = bundles_in(tmp_path / "data/pages")
    assert large.encode() in file.read_bytes()
    assert file.stat().st_mode & 0o777 == 0o600

    broker.kill()
    assert texts(rig.subscriber(broker.start(), "/queue/q").messages(2)) == [small[: 32 * 1024], large]


def test_a_folder_is_not_trusted_over_replicas_unless_a_size_is_given(rig, folder):
    redis = rig.redis(repl_diskless_sync_delay=0)
    replica = rig.redis(replicaof=f"127.0.0.1 {redis.port}")
    eventually(lambda: replica.client.role()[3] == b"connected", PATIENCE)

    for settings, count in ({}, 0), ({"page_bodies_over": "32KiB"}, 1):
        broker = rig.broker(redis=redis.url, page_store=folder, **settings)
        rig.connect(broker).send("/queue/q", "x" * SIZE)
        assert len(bundles_in(folder)) == count


@pytest.mark.parametrize("first", ["the node with the store", "the node without"])
def test_bodies_stay_in_redis_while_some_node_has_no_store(rig, folder, first):
    redis = rig.redis()
    stores = [{"page_store": folder}, {}][:: 1 if "with the" in first else -1]
    nodes = {bool(store): rig.broker(redis=redis.url, **store) for store in stores}

    rig.connect(nodes[True]).send("/queue/q", "x" * SIZE)

    assert not bundles_in(folder)
    assert rig.subscriber(nodes[False], "/queue/q").message().text == "x" * SIZE


def test_the_copies_of_a_message_share_its_body_until_the_last_has_gone(rig, start, redis, folder):
    broker, [body] = start(), large_bodies(1, 2**20)
    api, names = Api(broker), [f"Consumer.c{number}.VirtualTopic.t" for number in range(40)]
    for name in names:
        api.do("PUT", at(name))

    rig.connect(broker).send("/topic/VirtualTopic.t", body)

    assert len(body) < room_taken_by(folder) < 1.1 * len(body)
    for name in names[1:]:
        api.do("DELETE", at(name))
    eventually(lambda: len(bundles_in(folder)) == 1 and not redis.keys("hb:given_up*"), PATIENCE)
    assert rig.subscriber(broker, f"/queue/{names[0]}").message().text == body
    expect_nothing_left(redis, folder)


def test_one_message_that_stays_does_not_keep_its_neighbours_room(rig, start, redis, folder):
    broker, sent = start(), large_bodies(120, SIZE)
    producer = rig.connect(broker)
    within = producer.begin()
    send_each(producer, "/queue/q", [(body, {**within, "stays": n % 40 == 7}) for n, body in enumerate(sent)])
    producer.commit(within)
    assert len(bundles_in(folder)) == 1

    rig.subscriber(broker, "/queue/q", headers={"selector": "stays = 'False'"}).messages(117)

    eventually(lambda: room_taken_by(folder) <= 2 * 3 * SIZE, PATIENCE)
    assert texts(rig.subscriber(broker, "/queue/q").messages(3)) == sent[7::40]
    expect_nothing_left(redis, folder)


@pytest.mark.parametrize("paging", [{}, FORCED], ids=["in memory", "paged"])
def test_every_way_out_gives_the_room_back(rig, start, redis, folder, paging):
    config = '[[queues]]\nmatch = "ring"\nmax_length = 1\noverflow = "drop-oldest"\n'
    broker = start(config=config, page_bodies_over=1000, **paging)
    api, producer, sent = Api(broker), rig.connect(broker), large_bodies(60, 1500)
    for name in "purged", "deleted", "removed", "moved", "ring", "acked":
        producer.send_all(f"/queue/{name}", sent)
    producer.send_all("/queue/purged", sent, {"AMQ_SCHEDULED_DELAY": 10**6})
    producer.send_all("/queue/expired", sent, {"expires": now_ms() + 1500})
    producer.send_all("/queue/repeated", sent, {"dedupe-id": "same"})
    for _ in range(2):
        send_each(producer, "/queue/replaced", [(body, {"replace-id": n}) for n, body in enumerate(sent)])
    producer.send_all("/queue/aborted", sent, within := producer.begin())
    producer.abort(within)
    (owner := rig.connect(broker)).send_all("/temp-queue/t", sent)
    assert api.do("GET", at("purged"))["paged"] == 120

    owner.disconnect()
    api.do("POST", at("purged", "/purge"), {})
    api.do("DELETE", at("deleted"))
    api.do("POST", at("removed", "/remove"), {"selector": "1 = 1"})
    api.do("POST", at("moved", "/move"), {"to": "acked"})
    worker = rig.subscriber(broker, "/queue/acked", EACH)
    for message in reversed(held := worker.messages(120)):
        worker.ack(message)
    assert texts(held) == sent * 2
    for name, left in {"ring": sent[-1:], "repeated": sent[:1]}.items():
        assert texts(rig.subscriber(broker, f"/queue/{name}").messages(len(left))) == left
    newer = texts(rig.subscriber(broker, "/queue/replaced").messages(len(sent)))
    # One that replaces a message in a page goes to the back.
    assert sorted(newer) == sorted(sent) if paging else newer == sent
    eventually(lambda: api.depths("expired") == (0, 0, 0), PATIENCE)
    api.ask("DELETE", at("ActiveMQ.DLQ"))
    expect_nothing_left(redis, folder)


def test_deleting_a_queue_of_many_bundles_gives_all_the_room_back(rig, start, redis, folder):
    broker = start(page_bodies_over=1000)
    producer = rig.connect(broker)
    for _ in range(600):
        producer.send("/queue/q", "x" * 1001)

    Api(broker).do("DELETE", at("q"))

    expect_nothing_left(redis, folder)


def test_files_are_written_over_under_load_and_no_body_is_the_worse(rig, tmp_path):
    broker, sent = rig.broker(data_dir=tmp_path / "data", workers=2), large_bodies(1500, SIZE)
    producer, consumers = rig.connect(broker), [rig.subscriber(broker, "/queue/busy") for _ in range(2)]

    for start in range(0, len(sent), 10):
        producer.send("/queue/kept", sent[start][: SIZE - start])
        producer.send_all("/queue/busy", sent[start : start + 10])
        shares = work(consumers, 10)
        assert sorted(texts(shares[0] + shares[1])) == sorted(sent[start : start + 10])

    kept = texts(rig.subscriber(broker, "/queue/kept").messages(150))
    assert kept == [sent[start][: SIZE - start] for start in range(0, len(sent), 10)]
    eventually(lambda: not bundles_in(tmp_path / "data/pages"), PATIENCE)


def test_a_file_that_another_node_may_still_have_open_is_never_written_over(rig, tmp_path):
    """A node that was taken for dead may wake, and finish its write."""
    broker, bodies = rig.broker(data_dir=tmp_path / "data"), large_bodies(5, SIZE)
    producer, consumer = rig.connect(broker), rig.subscriber(broker, "/queue/busy")
    home = next((tmp_path / "data/pages").iterdir())
    theirs = [home / f"bodies.0.{'a' * 14}-1.{number}.0" for number in range(50)]

    def pass_some():
        producer.send_all("/queue/busy", bodies)
        assert texts(consumer.messages(len(bodies))) == bodies

    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(Redis(unix_socket_path=str(tmp_path / "data/redis.sock"), protocol=2))
        held = [stack.enter_context(file.open("w+b")) for file in theirs]
        pass_some()
        redis.hset("hb:given_up", mapping={file.name: 0 for file in theirs})
        deadline = time.monotonic() + PATIENCE
        while any(file.exists() for file in theirs):
            assert time.monotonic() < deadline
            pass_some()
        pass_some()

        assert {file.read() for file in held} == {b""}


@pytest.mark.parametrize("end", ["rest", "terminate", "kill"])
def test_the_file_that_is_opened_for_the_next_bundle_is_not_left_behind(rig, start, redis, folder, end):
    producer, sent = rig.connect(broker := start(lease="1s")), []

    def has_opened_one_ahead():
        for body in large_bodies(3, SIZE):
            producer.send("/queue/q", body)
            sent.append(body)
        time.sleep(0.01)
        return len(bundles_in(folder)) > len(sent)

    eventually(has_opened_one_ahead, PATIENCE)
    if end != "rest":
        getattr(broker, end)()
        broker = start(lease="1s")

    assert texts(rig.subscriber(broker, "/queue/q").messages(len(sent))) == sent
    expect_nothing_left(redis, folder)
