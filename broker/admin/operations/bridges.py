"""Lists the bridges' flows, from what the nodes that run them say."""

from dataclasses import dataclass

from broker.admin.operations.listings import Listings
from broker.admin.operations.names import address_of
from broker.delivery.consumer.options import Durable
from broker.model.destination import Destination, Kind
from broker.model.flow import SUBSCRIPTION_NAME, Flow

QUESTION = "bridges"  # A node answers this with the progress of each flow that it runs.


@dataclass(frozen=True, slots=True)
class FlowView:
    """The state of one queue or topic that a bridge carries in one direction."""

    bridge: str
    direction: str  # It is "inbound" or "outbound".
    destination: str
    peer: str  # This is the other broker's host and port. Like `cause`, it is shown only to a monitor.
    backlog: str | None  # This is the address at which an outbound flow's messages wait.
    waiting: int | None  # So many wait there. STOMP does not tell how many wait at another broker.
    node: str | None = None
    state: str = "stopped"  # That means that no node runs it. Else it is "starting", "running" or "retrying".
    cause: str = ""  # This says what holds it up, or why a message is left.
    lag: int | None = None  # It last had nothing to carry so many seconds ago.
    carried: int = 0  # It has carried so many messages since this node took it over.
    left: int = 0  # So many stay at the source, since their bodies do not come over STOMP.


def backlog_of(flow: Flow) -> Destination | None:
    """Returns the queue or durable subscription here that an outbound flow reads."""
    if flow.direction == "inbound":
        return None
    is_queue = flow.destination.kind is Kind.QUEUE
    return flow.destination if is_queue else Durable.of_client(flow.client_id, SUBSCRIPTION_NAME).queue


async def flows(listings: Listings) -> list[FlowView]:
    """Describes the flows of the destinations whose figures the user may see."""
    broker, permissions = listings.broker, listings.permissions
    visible = {
        flow: str(table.address) if permissions.monitor else ""
        for table in broker.settings.bridges
        for flow in table.flows
        if permissions.may_watch(flow.destination)
    }
    if not visible:
        return []
    told = {
        Flow(*each["flow"]): each for answer in await broker.store.peers.ask_all(QUESTION) for each in answer
    }
    figures = await broker.store.catalogue.figures([*filter(None, map(backlog_of, visible))])
    depths = {each.queue: each.ready + each.pending for each in figures}
    views = []
    for flow, peer in visible.items():
        hidden = ("flow",) if permissions.monitor else ("flow", "cause")
        progress = {name: value for name, value in told.get(flow, {}).items() if name not in hidden}
        queue = backlog_of(flow)
        address, waiting = (address_of(queue), depths.get(queue, 0)) if queue else (None, None)
        views.append(
            FlowView(flow.bridge, flow.direction, str(flow.destination), peer, address, waiting, **progress)
        )
    return views
