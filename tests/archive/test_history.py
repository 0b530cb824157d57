"""Search and replay over HTTP."""

import base64
from datetime import UTC, datetime, timedelta, timezone

import pytest
from argon2 import PasswordHasher

from tests.support.archive import replay, search
from tests.support.calls import Api, at
from tests.support.servers import free_port
from tests.support.wire import now_ms

_HASH = PasswordHasher(time_cost=1, memory_cost=64, parallelism=1).hash
USERS = f"""
[[users]]
name = "groom"
password_hash = "{_HASH("groom")}"
read = ["/queue/stable.>"]
write = ["/queue/>"]

[[users]]
name = "owner"
password_hash = "{_HASH("owner")}"
admin = true
"""


@pytest.fixture(scope="module")
def node(shared_site):
    return shared_site.node('[[queues]]\nmatch = "capped.>"\nmax_length = 1\n')


@pytest.fixture
def archived(shared_site, node):
    def archived(destination, bodies, headers=None):
        before = shared_site.count(destination)
        shared_site.connect(node).send_all(destination, bodies, headers)
        shared_site.wait_for(destination, before + len(bodies))

    return archived


def found(node, destination, **query):
    status, page = search(node, destination, **query)
    assert status == 200, page
    return [item["body"] for item in page["items"]]


def pages(node, destination, **query):
    pages = [search(node, destination, **query)[1]]
    while pages[-1]["next"]:
        pages.append(search(node, destination, after=pages[-1]["next"], **query)[1])
    return [[item["body"] for item in page["items"]] for page in pages]


def test_pages_run_oldest_first(node, archived, queue):
    archived(queue, list("abcde"))
    archived(f"{queue}.other", ["z"])
    assert pages(node, queue, limit=2) == [["a", "b"], ["c", "d"], ["e"]]


def test_a_page_of_large_messages_is_cut_short(node, archived, queue):
    archived(queue, ["x" * 400_000] * 12)
    assert [len(page) for page in pages(node, queue)] == [10, 2]
    assert pages(node, queue, most_bytes=1) == [["x"] * 12]


def test_search_by_id_and_by_correlation_id(node, archived, queue):
    archived(queue, ["a", "b"], {"correlation-id": "it's 100%"})
    archived(queue, ["c"])
    second = search(node, queue)[1]["items"][1]
    assert found(node, queue, id=second["id"]) == ["b"]
    assert found(node, queue, correlation_id="it's 100%") == ["a", "b"]
    assert found(node, queue, correlation_id="' OR ''='") == found(node, queue, id="🐎") == []


def test_times_may_be_written_in_three_ways(node, archived, queue):
    archived(queue, ["early"])
    between = datetime.now(UTC)
    archived(queue, ["late"])
    assert found(node, queue, since=between.replace(tzinfo=None).isoformat()) == ["late"]
    assert found(node, queue, until=between.astimezone(timezone(timedelta(hours=-7))).isoformat()) == [
        "early"
    ]
    assert found(node, queue, since=now_ms() - 60_000, until="9999-01-01") == ["early", "late"]
    assert found(node, queue, since="2h", until="1h") == []


def test_bodies_are_text_or_base64(node, archived, topic):
    archived(topic, ["aé", b"\xff\1"])
    assert found(node, topic) == ["aé", base64.b64encode(b"\xff\1").decode()]
    cut = search(node, topic, most_bytes=2)[1]["items"][0]
    assert (cut["body"], cut["encoding"], cut["size"], cut["truncated"]) == ("a", "text", 3, True)


@pytest.mark.parametrize(
    ("destination", "query"),
    [
        ("", {}),
        ("/queue/a,/queue/b", {}),
        ("/temp-queue/a", {}),
        ("a", {"since": "Tuesday"}),
        ("a", {"since": "30"}),
        ("a", {"since": "1h", "until": "2h"}),
        ("a", {"after": "x"}),
    ],
    ids=str,
)
def test_a_bad_search_is_explained(node, destination, query):
    assert search(node, destination, **query)[0] == 400


def test_replay_sends_each_message_once_more_and_in_order(shared_site, node, archived, topic):
    bodies = [str(number) for number in range(1200)]
    archived(topic, bodies)
    listener = shared_site.subscriber(node, topic)
    assert replay(node, topic) == (200, {"count": 1200})
    assert [message.text for message in listener.messages(1200)] == bodies
    listener.expect_silence()


def test_a_replayed_message_keeps_all_but_its_id_and_expiry(shared_site, node, archived, topic, queue):
    headers = {"note": "a:'b'", "priority": "7", "expires": "1", "dedupe-id": "d", "content-length": "2"}
    archived(topic, [b"\0\xff"], headers)
    (original,) = search(node, topic)[1]["items"]
    assert replay(node, topic, to=queue) == (200, {"count": 1})

    message = shared_site.subscriber(node, queue).message()
    assert (message.body, message["note"], message["priority"]) == (b"\0\xff", "a:'b'", "7")
    assert (message["destination"], message["expires"]) == (queue, "0")
    assert message["original-message-id"] == original["id"] != message["message-id"]


def test_replay_stops_at_a_full_queue(node, archived, queue, name):
    archived(queue, ["a", "b"])
    status, answer = replay(node, queue, to=f"capped.{name}")
    assert status >= 400
    assert "max_length" in answer["error"]


def test_history_needs_read_and_replay_needs_an_admin(site):
    node = site.node(USERS)
    groom = site.connect(node, headers={"login": "groom", "passcode": "groom"})
    groom.send("/queue/stable.hay,/queue/office")
    site.wait_for("/queue/stable.hay", 1)

    assert search(node, "stable.hay", "groom")[1]["items"][0]["user"] == "groom"
    assert site.sql("SELECT DISTINCT user FROM hoofbeat_messages") == [("groom",)]
    assert search(node, "stable.hay")[0] == 401
    assert search(node, "office", "groom")[0] == 403
    assert replay(node, "stable.hay", "groom")[0] == 403
    assert replay(node, "stable.hay", "owner") == (200, {"count": 1})


def test_a_broker_with_no_archive_says_so(site, shared_redis):
    node = site.broker(redis=shared_redis.url, namespace=site.name, http_port=free_port())
    status, answer = search(node, "hay")
    assert status == 404
    assert "[archive]" in answer["error"]


@pytest.mark.parametrize("how", ["sent", "imported"])
@pytest.mark.parametrize("kind", ["queue", "topic"])
def test_a_replayed_message_still_waits_until_it_is_due(shared_site, node, archived, queue, name, how, kind):
    api, due, to = Api(node), now_ms() + 3 * 86_400_000, f"/{kind}/{name}.to"
    if how == "sent":
        archived(queue, ["later"], {"AMQ_SCHEDULED_DELAY": due - now_ms()})
    else:
        api.do("POST", at(queue, "/import"), {"body": "later", "due": due, "headers": {"timestamp": "1"}})
        shared_site.wait_for(queue, 1)
    archived(queue, ["soon"], {"AMQ_SCHEDULED_DELAY": 1})
    archived(queue, ["now"], {"timestamp": due, "hoofbeat-due": due})
    listener = shared_site.subscriber(node, to)
    assert replay(node, queue, to=to) == (200, {"count": 3})
    assert [message.text for message in listener.gather()] == ["soon", "now"]
    is_queue = kind == "queue"
    (waiting,) = (
        api.items(at(to, "/messages"), state="delayed") if is_queue else api.items("scheduled", search=to)
    )
    assert waiting["due"] == pytest.approx(due, abs=60_000)
    assert "hoofbeat-due" not in waiting["headers"]


@pytest.mark.parametrize("when", [{}, {"x-delay": 3_600_000}], ids=["ready", "delayed"])
@pytest.mark.parametrize("by", ["/queue/Consumer.A.", "/topic/"])
def test_a_replay_replaces_nothing_newer(shared_site, node, archived, queue, name, by, when):
    api, waiting, to = Api(node), f"/queue/Consumer.A.VirtualTopic.{name}", f"{by}VirtualTopic.{name}"
    shared_site.subscriber(node, waiting).disconnect()
    archived(queue, ["old"], {"replace-id": "k"} | when)
    shared_site.connect(node).send(to, "new", {"replace-id": "k"} | when)

    assert replay(node, queue, to=to) == (200, {"count": 1})

    left = [each["body"] for each in api.items("scheduled", search=name, kind="all") if to in str(each)]
    assert sorted(left + api.bodies(waiting)) == ["new", "old"]


def test_a_second_replay_leaves_out_the_first_ones_copies(shared_site, node, archived, queue):
    archived(queue, list("ab"))
    between = datetime.now(UTC).isoformat()
    for copies in (2, 4):
        assert Api(node).do("GET", "history/count", destination=queue)["count"] == 2
        assert replay(node, queue) == (200, {"count": 2})
        shared_site.wait_for(queue, 2 + copies)
    assert replay(node, queue, since=between) == (200, {"count": 0})
    assert found(node, queue) == list("ababab")
    assert replay(node, queue, id=search(node, queue)[1]["items"][-1]["id"]) == (200, {"count": 1})


def test_copies_that_went_elsewhere_are_that_queues_own_history(shared_site, node, archived, queue):
    archived(f"{queue}.a", list("ab"))
    replay(node, f"{queue}.a", to=f"{queue}.redo")
    shared_site.wait_for(f"{queue}.redo", 2)
    assert replay(node, f"{queue}.*", to=queue) == (200, {"count": 2})
    assert replay(node, f"{queue}.redo") == (200, {"count": 2})


def test_a_replay_sends_no_more_than_was_counted(shared_site, node, archived, queue):
    archived(queue, ["counted"])
    with shared_site.mariadb.connect(shared_site.name) as connection, connection.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute(
            "SELECT COUNT(*) FROM hoofbeat_messages FORCE INDEX (PRIMARY) FOR UPDATE"
        )  # stops inserts
        shared_site.connect(node).send(queue, "not yet in MySQL")
        span = Api(node).do("GET", "history/count", destination=queue)
    shared_site.wait_for(queue, 2)
    assert span["count"] == 1
    assert replay(node, queue, since=span["since"], until=span["until"]) == (200, {"count": 1})


def test_a_replay_starts_afresh_once_its_queue_has_been_purged(node, archived, queue):
    archived(queue, list("ab"))
    for _ in range(2):
        assert replay(node, queue, to=f"{queue}.to", job="j") == (200, {"count": 2})
        Api(node).do("POST", at(f"{queue}.to", "/purge"))


@pytest.mark.parametrize("emptying", [["purge"], ["delete"], ["remove", "--contains", "m"]], ids=" ".join)
def test_a_wildcard_replay_starts_afresh_only_in_the_queues_that_were_emptied(
    node, archived, queue, emptying
):
    api, command = Api(node), ("replay", f"{queue}.*", "--since", "1h", "--yes")
    archived(f"{queue}.a", ["m1", "m2"])
    archived(f"{queue}.b", ["m3"])
    assert api.output(*command) == "replayed 3 messages\n"
    api.output(*emptying, f"{queue}.a", "--yes")
    assert api.do("GET", "history/count", destination=f"{queue}.a", since="1h")["count"] == 2
    assert api.output(*command) == "replayed 2 messages\n"
    assert api.output(*command) == "replayed 0 messages\n"
    assert (api.bodies(f"{queue}.a"), api.bodies(f"{queue}.b")) == (["m1", "m2"], ["m3", "m3"])


def test_a_purge_that_spared_a_replay_does_not_let_it_double(node, archived, queue):
    archived(queue, list("ab"))
    with Api(node).asking("purge", queue):
        assert replay(node, queue, job="j") == (200, {"count": 2})
    assert replay(node, queue, job="j") == (200, {"count": 0, "was_done": True})


def test_a_replay_says_when_some_of_what_it_sent_may_be_gone(node, archived, queue):
    api, command = Api(node), ("replay", queue, "--since", "1h", "--to", f"{queue}.to", "--yes")
    archived(queue, ["m1", "m2"])
    api.output(*command)
    api.output("remove", f"{queue}.to", "--contains", "m1", "--yes")
    errors = api.command(*command).stderr
    assert b"may be gone" in errors
    assert b"--again" in errors
    assert api.bodies(f"{queue}.to") == ["m2"]


def test_a_bare_wildcard_covers_queues_topics_and_streams(site):
    node = site.node()
    client = site.connect(node)
    for kind in ("queue", "topic", "stream"):
        client.send(f"/{kind}/a.eu", kind)
        site.wait_for(f"/{kind}/a.eu", 1)
    assert found(node, ">") == found(node, "*.eu") == ["queue", "topic", "stream"]
    assert found(node, "/queue/>") == found(node, "queue://>") == found(node, "a.*") == ["queue"]
    listener = site.subscriber(node, "/topic/a.eu")
    assert replay(node, ">") == (200, {"count": 3})
    assert listener.message().text == "topic"
    assert Api(node).bodies("a.eu") == ["queue"] * 2


def test_a_bare_wildcard_shows_only_the_kinds_that_the_user_may_read(site):
    node = site.node(USERS.replace("/queue/stable.>", "/topic/>"))
    site.connect(node, headers={"login": "owner", "passcode": "owner"}).send("/queue/a,/topic/a")
    site.wait_for("/topic/a", 1)
    site.wait_for("/queue/a", 1)
    assert [each["destination"] for each in search(node, ">", "groom")[1]["items"]] == ["/topic/a"]
