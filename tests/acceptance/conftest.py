import pytest


@pytest.fixture(params=["lone_node", "node_pair", "node_with_workers", "nodes_on_cluster"])
def nodes(request):
    """Every case runs on each shape of broker."""
    found = request.getfixturevalue(request.param)
    return found if isinstance(found, list) else [found]
