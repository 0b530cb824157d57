"""How a binding's routes are written in Redis."""

import json

from broker.model.destination import Destination


def spell_routes(patterns: list[Destination], selector: str = "", ignored_client: str = "") -> dict[str, str]:
    terms = json.dumps({"selector": selector, "ignored_client": ignored_client})
    return {pattern.path: terms for pattern in patterns}
