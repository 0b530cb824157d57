import pytest


@pytest.fixture
def start(rig, shared_redis, name):
    """start(config, **settings) is a broker for this test alone."""
    return lambda config="", **settings: rig.broker(
        config=config, redis=shared_redis.url, namespace=name, **settings
    )
