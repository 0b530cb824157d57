"""The JSON API."""

from broker.admin.web import Route

ROUTES: list[Route] = []
