"""Serves the JSON API, which docs/operating.rst introduces. Importing a handlers' module adds its routes."""

from broker.admin.api import (  # noqa: F401
    bridges,
    exchanges,
    history,
    members,
    messaging,
    openapi,
    queues,
    register,
    session,
    surroundings,
    tracing,
    trends,
)
from broker.admin.api.endpoints import ENDPOINTS

ROUTES = [each.route for each in ENDPOINTS]
