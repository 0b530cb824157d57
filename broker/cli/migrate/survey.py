"""Looks over what a queue at the source holds, and takes nothing."""

from broker.bridge import census
from broker.bridge.bodies import IN_DOUBT, is_in_doubt
from broker.bridge.errors import BrokerError
from broker.bridge.lines import Rules, line_of, shortfalls
from broker.bridge.link import Link
from broker.bridge.source import Backlog, Peer, Product
from broker.cli.display import count_of_messages
from broker.cli.migrate.tally import Tally
from broker.model.destination import Destination, Kind
from broker.model.message import GROUP_HEADER


def survey(source: Peer, backlog: Backlog, rules: Rules, tally: Tally) -> None:
    """Counts a queue's messages and what would change in them. The source must be able to browse."""
    place, product = str(backlog), source.product
    tally.add(place, 0)
    with Link(source.address) as link:
        for frame in link.browse(backlog.destination):
            found = list(shortfalls(line_of(frame, product, rules), rules))
            tally.add(place, 1, [*found, IN_DOUBT] if is_in_doubt(frame, product) else found)
        if product is Product.ACTIVEMQ:
            for frame in link.browse(backlog.destination, {"selector": f"{GROUP_HEADER} IS NOT NULL"}):
                if not frame.headers.get(rules.group_from or ""):
                    tally.add(place, 0, ["with a JMSXGroupID, which ActiveMQ does not deliver"])


def note_delayed(source: Peer, backlog: Backlog, tally: Tally) -> None:
    """Tells the tally of a Hoofbeat's delayed messages, which it hands out only once they are due."""
    if source.product is not Product.HOOFBEAT or backlog.durable:
        return
    what = f"what is delayed in {backlog}"
    try:
        queue = Destination(Kind.QUEUE, backlog.destination.removeprefix("/queue/"))
        count = census.delayed(source.address, queue)
    except BrokerError as error:
        tally.leave(what, f"it cannot be counted; {error}")
    else:
        advice = "--follow waits for them, and --into moves them to a broker that takes delays"
        tally.leave(what, f"{count_of_messages(count)}, not yet due. {advice}" if count else None)
