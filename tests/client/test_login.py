"""TLS, logins and grants."""

import logging
import random
import ssl

import pytest

from hoofbeat import Producer, Refused, Unconfirmed, Worker
from tests.client.helpers import PATIENCE, Inbox, in_background, working
from tests.support.identity import Identity
from tests.support.rig import Rig
from tests.support.servers import free_port
from tests.support.users import user_table

PASSCODE = "hay:and\\straw"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """The options with which a client gets in to a broker that has TLS and a user."""
    folder = tmp_path_factory.mktemp("guarded")
    identity, port = Identity(folder / "identity"), free_port()
    config = user_table("shop", PASSCODE, read=["/queue/shop.>"], write=["/queue/shop.>"])
    with Rig(folder) as rig:
        rig.broker(config=config, tls_port=port, tls_cert=identity.cert, tls_key=identity.key)
        tls = identity.client_context()
        yield {"hosts": f"127.0.0.1:{port}", "login": "shop", "passcode": PASSCODE, "tls": tls}


def test_messages_flow_both_ways_over_tls_and_no_secret_is_logged(guarded, name, caplog):
    caplog.set_level(logging.DEBUG)
    queue, inbox = f"/queue/shop.{name}", Inbox()
    bodies = [b"private" + random.randbytes(size) for size in [2**22, *[500] * 300]]
    with Producer(**guarded) as producer, working(queue, inbox, prefetch=50, **guarded) as worker:
        producer.send_all(queue, bodies)
        messages = inbox.take(len(bodies))
    assert [each.body for each in messages] == bodies
    shown = caplog.text + repr([producer, worker, messages[1], vars(producer), vars(worker)])
    assert "stomp.py" in caplog.text
    assert ("straw" in shown, "private" in shown) == (False, False)


def test_a_passcode_may_come_from_a_function_at_each_connection(guarded, name):
    passcodes = [PASSCODE, PASSCODE]
    producer = Producer(**guarded | {"passcode": passcodes.pop})
    for _ in range(2):
        with producer:
            producer.send(f"/queue/shop.{name}", "bale")
    assert passcodes == []


def test_a_wrong_login_is_raised_at_once(guarded):
    wrong = guarded | {"login": "nobody"}
    for call in (
        lambda: Producer(**wrong).send("/queue/shop.a", ""),
        Worker("/queue/shop.a", print, **wrong).run,
    ):
        with pytest.raises(Refused) as caught:
            in_background(call).result(PATIENCE)
        assert caught.value.code == "bad-login"


def test_a_missing_grant_is_raised_at_once(guarded):
    with pytest.raises(Refused) as caught:
        Producer(**guarded).send("/queue/bank", "bale")
    assert caught.value.code == "forbidden"


def test_a_user_with_no_more_than_its_queue_can_ask_and_answer(guarded, name):
    queue = f"/queue/shop.{name}"
    with Producer(**guarded) as producer, working(queue, lambda request: request.body * 2, **guarded):
        assert producer.ask(queue, "ho").text == "hoho"


def test_a_user_with_no_more_than_its_queue_can_cancel(guarded, name):
    with Producer(**guarded) as producer:
        producer.send(f"/queue/shop.{name}", "bale", replace_id="k")
        assert producer.cancel(f"/queue/shop.{name}", "k")


def test_a_certificate_that_is_not_trusted_is_named(guarded):
    with pytest.raises(Unconfirmed, match="CERTIFICATE_VERIFY_FAILED"):
        Producer(**guarded | {"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, timeout=1).send("/queue/a", "")


@pytest.mark.parametrize("host", ["stomp://shop:straw@127.0.0.1", "shop:straw", "ws://127.0.0.1/straw", ""])
def test_a_bad_host_is_not_quoted(host):
    with pytest.raises(ValueError, match="a host must be") as caught:
        Producer(host)
    assert "straw" not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_passcode_cannot_add_a_header(guarded):
    with pytest.raises(ValueError, match="'passcode' has a character") as caught:
        Producer(**guarded | {"passcode": "straw\nclient-id:x"}).send("/queue/shop.a", "")
    assert "straw" not in str(caught.value)


def test_a_broker_with_a_virtual_host_takes_the_client_under_any_name(rig, queue):
    broker = rig.broker(dialect="rabbitmq", virtual_host="shop")
    # This is 127.0.0.1 as one word, like a short name that the broker does not know as its own.
    assert Producer(f"2130706433:{broker.port}").send(queue, "bale")
