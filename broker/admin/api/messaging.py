"""Handles the API's requests to send and receive messages, which act as the user would over STOMP."""

import contextlib

from broker.admin.api.bodies import Cancelled, Cancelling, Received, Receiving, Sending, Sent, Verdict
from broker.admin.api.endpoints import endpoint
from broker.admin.operations.records import read_body
from broker.admin.operations.views import show_body
from broker.admin.web import Request, Response, json_response


@endpoint("POST /send", "Send a message", Sent, body=Sending, large_body=True)
async def send(request: Request) -> Response:
    sending = Sending.of(request)
    body = read_body(sending.body, sending.encoding)
    # Consumers tell bytes from text by whether there is a content-length.
    framing = {"content-length": str(len(body))} if sending.encoding == "base64" else {}
    with request.connect() as connection:
        headers = sending.headers | framing | {"receipt-message-id": "true"}
        receipt = await connection.publish(sending.destination, body, headers)
    del receipt.headers["receipt-id"]
    return json_response(Sent(receipt.headers.pop("message-id", None), receipt.headers))


@endpoint("POST /cancel", "Cancel the message or job that has a key", Cancelled, body=Cancelling)
async def cancel(request: Request) -> Response:
    asked = Cancelling.of(request)
    with request.connect() as connection:
        receipt = await connection.publish(asked.destination, b"", {"cancel-id": asked.key})
    return json_response(Cancelled(receipt.headers["cancelled"] != "0", "held" in receipt.headers))


@endpoint("POST /receive", "Take a message and hold it", Received, body=Receiving)
async def receive(request: Request) -> Response:
    asked = Receiving.of(request)
    with contextlib.ExitStack() as unless_held:
        connection = unless_held.enter_context(request.connect())
        if not (message := await connection.take(asked.destination, asked.wait, asked.headers)):
            return Response(status=204)
        token = request.backend.holds.keep(connection, message, asked.hold)
        unless_held.pop_all()
    headers = {name: value for name, value in message.headers.items() if name not in ("ack", "subscription")}
    return json_response(Received(token, headers["message-id"], headers, *show_body(message.body)))


@endpoint("POST /ack", "Acknowledge a held message, at any node", body=Verdict)
async def ack(request: Request) -> Response:
    return await _settle(request, "ACK")


@endpoint("POST /nack", "Reject a held message, at any node", body=Verdict)
async def nack(request: Request) -> Response:
    return await _settle(request, "NACK")


async def _settle(request: Request, command: str) -> Response:
    body = Verdict.of(request)
    user = request.permissions.name
    await request.backend.holds.settle(body.token, user, command, requeue=body.requeue)
    return json_response({})
