"""Handles the API's requests about the members, and about moving the primary."""

from dataclasses import dataclass

from pydantic import Field

from broker.admin.api.bodies import Body
from broker.admin.api.endpoints import endpoint
from broker.admin.web import Request, Response, json_response
from broker.store import Standing


class Switching(Body):
    to: str = Field("", description="The replica's host. By default it is the one that is least behind.")


@dataclass(frozen=True, slots=True)
class Switched:
    old: str
    new: str
    pause: float  # Clients had to wait for so many seconds.


@endpoint("GET /members", "List the members, with their roles", Standing)
async def members(request: Request) -> Response:
    """It is answered even while the broker has no primary. Only a monitor is shown the members."""
    if not (roster := request.broker.store.roster):
        return json_response(Standing([], can_survive=0))
    standing = await roster.standing()
    return json_response(standing if request.permissions.monitor else Standing([], standing.can_survive))


@endpoint("POST /switchover", "Move the primary to a replica", Switched, body=Switching)
async def switchover(request: Request) -> Response:
    """It needs members or Sentinel. Nothing is lost or repeated, and no connection is closed."""
    listings = request.as_admin
    to = Switching.of(request).to.strip().strip("[]").lower()
    with listings.actor.doing("switchover", to or "any replica"):
        done = await listings.broker.store.switchover.lead(to)
    assert done is not None
    return json_response(Switched(*done))
