"""The JSON API, which docs/operating.rst introduces and openapi.py describes."""

from functools import partial

from broker.admin.api import history, messaging, openapi, queues, surroundings
from broker.admin.web import Route

_V1 = openapi.PREFIX
_QUEUE = f"{_V1}/queues/{{name}}"

ROUTES = [
    Route("GET", f"{_V1}/openapi.json", openapi.serve),
    Route("GET", f"{_V1}/overview", surroundings.overview),
    Route("GET", f"{_V1}/me", surroundings.me),
    Route("GET", f"{_V1}/queues", queues.index),
    Route("GET", _QUEUE, queues.describe),
    Route("PUT", _QUEUE, queues.create),
    Route("DELETE", _QUEUE, queues.delete),
    Route("POST", f"{_QUEUE}/pause", partial(queues.set_paused, paused=True)),
    Route("POST", f"{_QUEUE}/resume", partial(queues.set_paused, paused=False)),
    Route("GET", f"{_QUEUE}/messages", queues.browse),
    Route("DELETE", f"{_QUEUE}/messages/{{id}}", queues.remove_one),
    Route("POST", f"{_QUEUE}/purge", queues.remove),
    Route("POST", f"{_QUEUE}/remove", queues.remove),
    Route("POST", f"{_QUEUE}/move", queues.move),
    Route("POST", f"{_QUEUE}/retry", queues.retry),
    Route("GET", f"{_QUEUE}/export", queues.export),
    Route("POST", f"{_QUEUE}/import", queues.import_, large_body=True),
    Route("GET", f"{_V1}/topics", surroundings.topics),
    Route("GET", f"{_V1}/streams", surroundings.streams),
    Route("GET", f"{_V1}/durables", surroundings.durables),
    Route("DELETE", f"{_V1}/durables/{{id}}", surroundings.delete_durable),
    Route("GET", f"{_V1}/scheduled", surroundings.scheduled),
    Route("DELETE", f"{_V1}/scheduled/{{id}}", surroundings.cancel_job),
    Route("GET", f"{_V1}/connections", surroundings.connections),
    Route("DELETE", f"{_V1}/connections/{{id}}", surroundings.close_connection),
    Route("GET", f"{_V1}/nodes", surroundings.nodes),
    Route("GET", f"{_V1}/history", history.search),
    Route("POST", f"{_V1}/replay", history.replay),
    Route("POST", f"{_V1}/send", messaging.send, large_body=True),
    Route("POST", f"{_V1}/receive", messaging.receive),
    Route("POST", f"{_V1}/ack", partial(messaging.settle, command="ACK")),
    Route("POST", f"{_V1}/nack", partial(messaging.settle, command="NACK")),
]
