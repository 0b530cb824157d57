"""Every route and every command, as each kind of user."""

import re

import click
import pytest
from click.testing import CliRunner

from broker.admin import activemq, api, console, metrics, probes
from broker.cli import main
from tests.register.site import CONFIG, token
from tests.support.calls import Api
from tests.support.layouts import TWO_NODES, Layout, runs_on
from tests.support.users import cheap_hash, user_table

OWN = [f"/{kind}/team.>" for kind in ("queue", "topic", "stream")]
USERS = (
    user_table("watcher", "secret", monitor=True)
    + user_table("manager", "secret", manage=OWN)
    + user_table("rival", "secret", manage=["/queue/rival.>"])
    + user_table("reader", "secret", read=OWN)
    + user_table("writer", "secret", write=OWN)
)
layout = runs_on(
    Layout("who-may", 1, TWO_NODES, USERS + CONFIG, http=True, settings={"namespace": "who-may"})
)

# The subject of the token is "stranger", whose grants are elsewhere.
KINDS = "nobody", "token", "writer", "reader", "rival", "manager", "watcher", "root"
PUBLIC, ANY_USER = set(KINDS), set(KINDS) - {"nobody"}
ADMIN = {"root"}
MANAGERS = {"root", "manager", "rival"}
MANAGE = {"root", "manager"}
READ = {"root", "manager", "reader"}
WATCH = READ | {"watcher"}
WRITE = {"root", "writer"}

Q, STREAM, GROUP = (
    "/api/v1/queues/team.a",
    "/api/v1/queues/%2Fstream%2Fteam.a",
    "/api/v1/queues/%2Fgroup%2Fteam.a%2Fg",
)
MBEAN = "org.apache.activemq:type=Broker,brokerName=localhost,destinationType=Queue,destinationName=team.a"
# Each request has those whom it is not refused. What it then does, or whether it finds anything, is for other
# tests.
REQUESTS = [
    *((f"GET {path}", None, PUBLIC) for path in ("/healthz", "/readyz", "/", "/console/main.js")),
    *(
        (f"GET /api/v1/{path}", None, ANY_USER)
        for path in (
            *(
                "session",
                "openapi.json",
                "queues",
                "dead-letters",
                "overview",
                "attention",
                "warnings",
                "topics",
            ),
            *("streams", "durables", "connections", "nodes", "policies", "history", "history/count"),
        )
    ),
    ("GET /api/v1/exchanges", None, ANY_USER),
    ("PUT /api/v1/exchanges/new", {"type": "topic"}, ADMIN),
    *((f"{method} {Q}/bindings/%2Fexchange%2Fnew", None, ADMIN) for method in ("PUT", "DELETE")),
    ("DELETE /api/v1/exchanges/new", None, ADMIN),
    ("GET /metrics", None, ANY_USER),
    *((f"GET /api/v1/{path}", None, ANY_USER) for path in ("trend", "trends", "bridges")),
    *((f"GET {each}/trend", None, WATCH) for each in (Q, STREAM, GROUP, "/api/v1/queues/%2Ftopic%2Fteam.a")),
    ("GET /api/v1/trace?id=x", None, ANY_USER),
    ("GET /api/v1/members", None, ANY_USER),
    ("POST /api/v1/switchover", {}, ADMIN),
    ("GET /api/v1/tail?destination=team.a", None, READ),
    ("POST /api/v1/session", {"login": "root", "passcode": "secret"}, PUBLIC),
    ("DELETE /api/v1/session", None, ANY_USER),
    *((f"GET {Q}{rest}", None, WATCH) for rest in ("", "/similar", "/policies", "/count", "/holders")),
    ("GET /api/v1/topics/team.a/subscribers", None, WATCH),
    *((f"GET {Q}/{rest}", None, READ) for rest in ("messages", "dead-letters", "export", "count?contains=a")),
    ("POST /api/v1/receive", {"destination": "/queue/team.b", "wait": 0}, READ),
    ("POST /api/v1/send", {"destination": "/topic/team.b"}, WRITE),
    ("POST /api/v1/cancel", {"destination": "/topic/team.b", "key": "k"}, WRITE),
    *((f"POST /api/v1/{verb}", {"token": "x"}, ANY_USER) for verb in ("ack", "nack")),
    *(
        (f"POST {Q}/{verb}", None, MANAGE)
        for verb in ("pause", "resume", "purge", "remove", "retry", "release")
    ),
    (f"POST {Q}/move", {"to": "team.b"}, MANAGE),
    (f"POST {Q}/move", {"to": "rival.b"}, ADMIN),
    (f"DELETE {Q}/messages/x", None, MANAGE),
    (f"POST {Q}/correct", {"id": "x", "body": "y"}, MANAGE),
    (f"PUT {Q}", None, MANAGE),
    ("DELETE /api/v1/queues/team.gone", None, MANAGE),
    (f"POST {STREAM}/trim", {"keep": 9}, MANAGE),
    (f"POST {GROUP}/rewind", {"to": "first"}, MANAGE),
    ("POST /api/v1/durables", {"client_id": "c", "name": "d", "topic": "/topic/team.a"}, MANAGE),
    ("DELETE /api/v1/durables/client%2Fc%2Fd", None, MANAGE),
    ("GET /api/v1/scheduled", None, MANAGERS),
    ("DELETE /api/v1/scheduled/x", None, MANAGERS),
    ("GET /api/v1/audit", None, MANAGERS),
    ("GET /api/v1/audit?queue=team.a", None, MANAGE),
    *((f"{method} {Q}/import", None, ADMIN) for method in ("GET", "POST")),
    ("POST /api/v1/replay", {"destination": "team.a", "since": "1h"}, ADMIN),
    ("DELETE /api/v1/pages/x", None, ADMIN),
    ("DELETE /api/v1/connections/x", None, ADMIN),
    *((f"GET /api/v1/{path}", None, ADMIN) for path in ("users", "revocations")),
    ("PUT /api/v1/users/new", {"password_hash": cheap_hash("x")}, ADMIN),
    ("PUT /api/v1/policies/team.a", {"rules": {"max_rate": "9/s"}}, ADMIN),
    ("PUT /api/v1/revocations/new2", None, ADMIN),
    *(
        (f"DELETE /api/v1/{path}", None, ADMIN)
        for path in ("users/new", "policies/team.a", "revocations/new2")
    ),
    ("POST /api/message/team.b?type=topic", b"body=x", WRITE),
    *(
        (f"{method} /api/message/team.b?type=queue&readTimeout=1&oneShot=true", None, READ)
        for method in ("GET", "DELETE")
    ),
    (f"GET /api/jolokia/read/{MBEAN}/QueueSize", None, WATCH),
    ("POST /api/jolokia", {"type": "exec", "mbean": MBEAN, "operation": "purge"}, MANAGE),
    *((f"GET /admin/xml/{page}.jsp", None, ANY_USER) for page in ("queues", "topics", "subscribers")),
]
COMMANDS = [
    *(
        (name, ANY_USER)
        for name in ("queues", "topics", "streams", "durables", "connections", "attention", "nodes")
    ),
    *((name, ANY_USER) for name in ("policies", "history team.a")),
    ("bridges", ANY_USER),
    ("exchanges", ANY_USER),
    *(
        (f"exchange {rest}", ADMIN)
        for rest in (
            "set new topic",
            "bind team.a /exchange/new",
            "unbind team.a /exchange/new",
            "remove new",
        )
    ),
    ("trend", ANY_USER),
    ("trend team.a", WATCH),
    ("trace x", ANY_USER),
    ("tail team.a --selector =", READ),  # The bad selector ends it for those who may watch.
    *((f"{name} team.a", WATCH) for name in ("exists", "policies", "holders", "subscribers")),
    *((f"{name} team.a", READ) for name in ("browse", "dead-letters", "export")),
    *((f"{name} team.a", MANAGE) for name in ("create", "pause", "resume", "audit")),
    *(
        (f"{name} --yes", MANAGE)
        for name in ("purge team.a", "remove team.a x", "retry team.a", "release team.a")
    ),
    *(
        (f"{name} --yes", MANAGE)
        for name in ("move team.a team.b", "delete team.doomed", "trim team.a --keep 9")
    ),
    ("correct team.a x --body y --yes", MANAGE),
    ("rewind team.a --group g --to first --yes", MANAGE),
    *((name, MANAGERS) for name in ("scheduled", "audit")),
    *((name, ADMIN) for name in ("users", "revoke new2", "import team.a", "policy set team.a max_rate=9/s")),
    *(
        (f"{name} --yes", ADMIN)
        for name in ("discard-page x", "close x", "user remove new", "policy remove team.a")
    ),
    ("user set new --keep-password", ADMIN),
    ("switchover", ADMIN),
    ("replay team.a --since 1h --yes", ADMIN),
]
# These do not use the API. The first two speak STOMP, whose permissions tests/security has.
WITHOUT_THE_API = {
    "send",
    "cancel",
    "receive",
    "migrate",
    "serve",
    "check",
    "conf",
    "passwd",
    "backup",
    "restore",
}
REFUSAL = re.compile(r"may not|not an admin|needs --login|login and passcode are needed")


def credentials(kind):
    return {"nobody": ("", ""), "token": ("bearer", token("stranger"))}.get(kind, (kind, "secret"))


@pytest.fixture
def prepare(broker, rig):
    """Makes what the requests name, and again before each user's turn, since some delete it."""
    root, client = Api(broker, "root"), rig.connect(broker, headers={"login": "root", "passcode": "secret"})
    client.unsubscribe(client.subscribe("/stream/team.a", headers={"group": "g"}))

    def prepare():
        for queue in "team.a", "team.doomed":
            root.do("PUT", f"queues/{queue}")
        root.do("POST", "durables", {"client_id": "c", "name": "d", "topic": "/topic/team.a"})

    return prepare


@pytest.mark.parametrize("kind", KINDS)
def test_each_route(broker, prepare, kind):
    user, wrong = Api(broker, *credentials(kind)), []
    prepare()
    for line, body, allowed in REQUESTS:
        answer = user.ask(*line.split(), body)
        # Jolokia gives its status in the body, and has no MBean for what the user may not see.
        status = answer.json["status"] if "jolokia" in line and answer.status == 200 else answer.status
        is_refused = status in (401, 403) or ("jolokia" in line and status == 404)
        if is_refused == (kind in allowed) or status >= 500:
            wrong.append((line, status, answer.body[:200]))
    assert wrong == []


@pytest.mark.parametrize("kind", KINDS)
def test_each_command(broker, prepare, kind):
    (login, passcode), wrong = credentials(kind), []
    environment = {"HOOFBEAT_URL": Api(broker).url, "HOOFBEAT_LOGIN": login, "HOOFBEAT_PASSCODE": passcode}
    prepare()
    for line, allowed in COMMANDS:
        result = CliRunner().invoke(
            main, line.split(), '{"body": "x"}\n', environment, catch_exceptions=False
        )
        if (result.exit_code and bool(REFUSAL.search(result.output))) == (
            kind in allowed
        ) or "Usage:" in result.output:
            wrong.append((line, result.output))
    assert wrong == []


def test_the_tables_leave_nothing_out():
    def is_tried(route):
        expression = re.sub(r"\\\{\w+\\\}", "[^/]+", re.sub(r"\\\{\w+\\\*\\\}", ".*", re.escape(route.path)))
        return any(re.fullmatch(rf"{route.method} {expression}(\?.*)?", line) for line, _, _ in REQUESTS)

    routes = [route for face in (probes, api, metrics, activemq, console) for route in face.ROUTES]
    tried = {route.handler for route in routes if is_tried(route)}
    assert [route.path for route in routes if route.handler not in tried] == []
    assert [route.path for route in api.ROUTES if not is_tried(route)] == []

    def names_in(group):
        subgroups = {name: each for name, each in group.commands.items() if isinstance(each, click.Group)}
        nested = {f"{name} {inner}" for name, each in subgroups.items() for inner in names_in(each)}
        return group.commands.keys() - subgroups.keys() | nested

    untried = {
        name for name in names_in(main) if not any(f"{line} ".startswith(f"{name} ") for line, _ in COMMANDS)
    }
    assert untried == WITHOUT_THE_API
