"""The pytest plugin. pytest imports it on every run, so it imports the rest only when a test asks.

An application may have a `broker` module of its own, which importing ours would hide. So setup.cfg installs
this file and brokers.py as `pytest_hoofbeat` too, and neither of them imports `broker`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .brokers import Launcher, StompBroker


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "stomp_broker(**settings): settings for the stomp_broker fixture")


@pytest.fixture(scope="session")
def _stomp_broker_launcher() -> Iterator["Launcher"]:
    from .brokers import Launcher

    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture
def stomp_broker_settings() -> dict[str, Any]:
    """Override this to give settings and policies to `stomp_broker`."""
    return {}


@pytest.fixture
def stomp_broker(
    request: pytest.FixtureRequest, stomp_broker_settings: dict[str, Any], _stomp_broker_launcher: "Launcher"
) -> Iterator["StompBroker"]:
    """An empty STOMP broker for this test, with `host`, `port`, `url`, `http_url` and `ws_url`."""
    from .brokers import LaunchError

    settings = dict(stomp_broker_settings)
    for marker in reversed(list(request.node.iter_markers("stomp_broker"))):  # the nearest comes last
        if marker.args:
            pytest.fail("the stomp_broker marker takes only keyword arguments", pytrace=False)
        settings |= marker.kwargs
    try:
        with _stomp_broker_launcher.run(settings) as broker:
            yield broker
            request.node.add_report_section("teardown", "stomp_broker log", broker.log)
    except LaunchError as error:
        raise pytest.fail.Exception(f"stomp_broker: {error}", pytrace=False) from None
