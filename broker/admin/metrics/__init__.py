"""Prometheus metrics."""

from broker.admin.web import Route

ROUTES: list[Route] = []
