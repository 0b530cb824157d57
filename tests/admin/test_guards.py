"""Who gets in: users and not strangers, tools and not web pages."""

import pytest

from broker.admin.api import ROUTES
from broker.admin.web import guards
from broker.config import Settings
from broker.model.errors import Forbidden
from tests.support.calls import Api

BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"}
ELSEWHERE = "http://elsewhere.example"


def example(route):
    return route.method, route.path.format(name="clerk.any", id="any", subject="any", match="any")


def test_every_route_needs_a_login(guarded):
    for request in [*map(example, ROUTES), ("GET", "/metrics")]:
        answer = Api(guarded).ask(*request)
        assert answer.status == 401, request
        assert answer.headers["WWW-Authenticate"].startswith("Basic")


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_probes_need_none(guarded, path):
    assert Api(guarded).ask("GET", path, None, {"Host": "any.example"}).body == b"ok\n"
    assert Api(guarded).ask("HEAD", path).status == 200


def test_credentials_are_checked(guarded):
    session = Api(guarded, "clerk").do("GET", "session")
    assert (session["name"], session["admin"]) == ("clerk", False)
    assert Api(guarded, "clerk", "wrong").ask("GET", "session").status == 401
    assert Api(guarded).ask("GET", "session", None, {"Authorization": "Basic \xff"}).status == 401


def test_every_change_needs_an_admin(guarded):
    for route in ROUTES:
        is_for_anyone = route.path.rpartition("/")[2] in (
            "send",
            "cancel",
            "receive",
            "ack",
            "nack",
            "session",
        )
        if route.method != "GET" and not is_for_anyone:
            assert Api(guarded, "clerk").ask(*example(route)).status == 403, route


def test_a_user_sees_and_uses_only_their_own_queues(guarded, name):
    root, clerk = Api(guarded, "root"), Api(guarded, "clerk")
    root.do("POST", "send", {"destination": f"root.{name}"})
    clerk.do("POST", "send", {"destination": f"clerk.{name}"})
    assert [each["name"] for each in clerk.items("queues", glob=f"*{name}")] == [f"clerk.{name}"]
    assert f"root.{name}".encode() not in clerk.ask("GET", "/metrics").body
    for path in ("", "/messages", "/export"):
        assert clerk.ask("GET", f"queues/root.{name}{path}").status == 403
    for path in ("send", "receive"):
        assert clerk.ask("POST", path, {"destination": f"root.{name}"}).status == 403
    received = clerk.do("POST", "receive", {"destination": f"clerk.{name}"})
    assert received["headers"]["JMSXUserID"] == "clerk"
    assert root.ask("POST", "ack", {"token": received["token"]}).status == 404
    clerk.do("POST", "ack", {"token": received["token"]})


@pytest.mark.parametrize(
    ("headers", "may_read", "may_change"),
    [
        ({}, True, True),
        ({"Origin": "http://localhost"}, True, True),
        ({"Origin": "localhost"}, True, True),
        ({"Origin": ELSEWHERE, "User-Agent": "Go-http-client/1.1"}, True, False),
        ({"Origin": "null"}, True, False),
        ({"Sec-Fetch-Site": "same-origin"}, True, True),
        ({"Sec-Fetch-Site": "none"}, True, False),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost:3000"}, False, False),
        ({"Sec-Fetch-Site": "cross-site"}, False, False),
        ({"Sec-Fetch-Site": "same-origin", "Host": "rebound.example"}, False, False),
        ({"Host": "localhost.rebound.example"}, False, False),
        ({"Host": "[::1]:8161"}, True, True),
        (BROWSER, True, False),
        ({**BROWSER, "Origin": ELSEWHERE}, False, False),
        ({**BROWSER, "Referer": "http://localhost:3000/", "Host": "localhost:8161"}, False, False),
        ({**BROWSER, "Origin": "http://localhost:8161", "Host": "localhost:8161"}, True, True),
    ],
)
def test_pages_elsewhere_are_kept_out(api, name, headers, may_read, may_change):
    assert api.ask("GET", "session", None, headers).status == (200 if may_read else 403)
    assert api.ask("POST", "send", {"destination": name}, headers).status == (200 if may_change else 403)
    assert api.ask("GET", f"queues/{name}").status == (200 if may_change else 404)


def test_http_hosts_adds_names(guarded):
    assert Api(guarded, "clerk").ask("GET", "session", None, {"Host": "MQ.example.org:443"}).status == 200
    assert Api(guarded, "clerk").ask("GET", "session", None, {"Host": "mq.example.com"}).status == 403


def test_an_exposed_broker_takes_names_that_cannot_be_rebound_to_any_use():
    exposed = Settings(host="0.0.0.0", allow_anonymous=True)
    for host in ("hoofbeat:8161", "hoofbeat.shop.svc.cluster.local"):
        guards.check_host({"host": host}, exposed, has_users=False)
    guards.check_host({"host": "mq.example.com"}, exposed, has_users=True)
    with pytest.raises(Forbidden):
        guards.check_host({"host": "mq.example.com"}, exposed, has_users=False)


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "session", 200), ("GET", "x", 404), ("PUT", "session", 405)]
)
def test_no_answer_can_be_sniffed_or_framed(api, method, path, status):
    answer = api.ask(method, path)
    assert answer.status == status
    assert (answer.headers["X-Content-Type-Options"], answer.headers["X-Frame-Options"]) == (
        "nosniff",
        "DENY",
    )
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]


def test_a_body_is_refused_before_it_has_all_come(guarded):
    root = Api(guarded, "root")
    assert root.ask("POST", "send", None, {"Content-Length": str(2**40)}).status == 413
    unfinished = b"%x\r\n%b" % (2**30, bytes(2**21))
    with root.open("POST", "send", None, {"Transfer-Encoding": "chunked"}) as connection:
        connection.send(unfinished)
        assert connection.getresponse().status == 413


def test_only_messages_may_be_large(api, name):
    assert api.ask("POST", f"queues/{name}/remove", {"selector": " " * 2**21}).status == 413
    api.do("POST", "send", {"destination": name, "body": "x" * 2**21})
    api.do("DELETE", f"queues/{name}")
