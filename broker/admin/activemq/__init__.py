"""ActiveMQ's HTTP tooling."""

from broker.admin.web import Route

ROUTES: list[Route] = []
