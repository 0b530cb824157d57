"""How a binding's routes are written in Redis. See lua/bindings.lua."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from broker.model.destination import Destination


class Route(NamedTuple):
    pattern: Destination  # of the topics whose messages it takes
    selector: str = ""
    ignored_client: str = ""  # whose own messages it leaves out


def spell_routes(routes: Iterable[Route]) -> dict[str, str]:
    return {
        pattern.path: json.dumps({"selector": selector, "ignored_client": ignored_client})
        for pattern, selector, ignored_client in routes
    }


def read_routes(text: bytes) -> list[Route]:
    """Raises ValueError, TypeError or AttributeError if they are malformed."""
    return [Route(Destination.at(path), **json.loads(terms)) for path, terms in json.loads(text).items()]
