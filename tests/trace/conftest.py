import pytest

from tests.support.calls import Api
from tests.support.layouts import Layout, queue_tables, runs_on
from tests.support.users import user_table

SHOP = ["/queue/shop.>", "/topic/shop.>"]
POLICIES = {
    "/queue/>": 'dead_letter_queue = "DLQ.<name>"; redelivery_delay = "10ms"',
    "/queue/impatient.>": 'ack_timeout = "50ms"; max_redeliveries = 1',
    "/queue/ring.>": 'max_length = 1; overflow = "drop-oldest"',
    "/queue/*.pooled.>": 'dead_letter_queue = "pool"',
    "/queue/quiet.>": "trace = false",
    "/queue/every.>": "trace = true; max_deliveries = 1000",
}
USERS = (
    user_table("guest", "guest", admin=True)
    + user_table("shop", "guest", read=SHOP, write=SHOP)
    + user_table("boss", "guest", read=SHOP, write=SHOP, manage=SHOP)
)

layout = runs_on(Layout("trace", config=USERS + queue_tables(POLICIES), http=True, settings={"lease": "2s"}))


@pytest.fixture
def api(nodes):
    return Api(nodes[0], "guest", "guest")
