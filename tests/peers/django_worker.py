"""Two django-stomp listeners and its publisher. Prints what each listener got, as JSON."""

import json
import sys
import time

from django.conf import settings

port, source, target = sys.argv[1:]
settings.configure(
    STOMP_SERVER_HOST="127.0.0.1",
    STOMP_SERVER_PORT=port,
    STOMP_SERVER_USER="guest",
    STOMP_SERVER_PASSWORD="guest",
    STOMP_SERVER_VHOST="/",
)

from django_stomp import execution  # noqa: E402
from django_stomp.builder import build_publisher  # noqa: E402

got = {"first": [], "second": []}


def handle(payload, listener):
    got[listener].append(payload.body["n"])
    payload.ack()


listeners = [
    execution.start_processing(
        source, f"{__name__}.handle", is_testing=True, return_listener=True, param_to_callback=name
    )
    for name in got
]
time.sleep(1)
with build_publisher("test").auto_open_close_connection() as publisher:
    for number in range(4):
        publisher.send({"n": number}, target, {"correlation-id": "c"})
time.sleep(1.5)
for listener in listeners:
    listener.close()
print(json.dumps(list(got.values())))
