"""Handles the API's requests about exchanges, and the queues that are bound to them."""

from broker.admin.api.answers import page_response
from broker.admin.api.bodies import Body
from broker.admin.api.endpoints import endpoint
from broker.admin.operations.exchanges import Exchanges, ExchangeView
from broker.admin.operations.views import Page
from broker.admin.web import Request, Response, json_response
from broker.model.exchange import ExchangeType


class ExchangeChange(Body):
    """Gives a stored exchange's type."""

    type: ExchangeType


@endpoint("GET /exchanges", "List the exchanges, with their bindings", Page[ExchangeView])
async def exchanges(request: Request) -> Response:
    return page_response(Page(await Exchanges(request.listings).all()))


@endpoint("PUT /exchanges/{name}", "Make a stored exchange, or change its type", body=ExchangeChange)
async def set_exchange(request: Request) -> Response:
    """The change holds at every node when the answer comes. Bindings keep the meaning that they had."""
    operations = Exchanges(request.as_admin)
    await operations.set(request.path_args["name"], ExchangeChange.of(request).type)
    return json_response({})


@endpoint("DELETE /exchanges/{name}", "Remove a stored exchange, and leave its queues")
async def remove_exchange(request: Request) -> Response:
    await Exchanges(request.as_admin).remove(request.path_args["name"])
    return json_response({})


@endpoint("PUT /queues/{name}/bindings/{match}", "Bind a queue to an exchange and a key, or to a topic")
async def bind(request: Request) -> Response:
    await Exchanges(request.as_admin).bind(request.path_args["name"], request.path_args["match"])
    return json_response({})


@endpoint("DELETE /queues/{name}/bindings/{match}", "Remove a queue's binding, and leave its messages")
async def unbind(request: Request) -> Response:
    await Exchanges(request.as_admin).unbind(request.path_args["name"], request.path_args["match"])
    return json_response({})
