"""Serves Prometheus metrics. Any node reports on all of them; docs/monitoring.rst lists the series."""

import asyncio
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest

from broker.admin.metrics import families
from broker.admin.metrics.survey import latest_survey
from broker.admin.web import Request, Response, Route, text_error

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass(eq=False)
class _Collected:
    """Gives ready-made metrics to a registry, which takes only collectors."""

    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


async def scrape(request: Request) -> Response:
    survey, lag = None, None
    if request.broker.store.outage is None:
        survey = await latest_survey(request.listings)
        if archive := request.backend.archive:
            lag = await archive.lag()
    warnings = list(request.broker.store.health.warnings)

    def render() -> bytes:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Collected([*families.of(survey, warnings), *families.of_archive(lag)]))
        return generate_latest(registry)

    return Response(await asyncio.to_thread(render), _CONTENT_TYPE)


ROUTES = [Route("GET", "/metrics", scrape, error=text_error)]
