"""The web console."""

from broker.admin.web import Route

ROUTES: list[Route] = []
