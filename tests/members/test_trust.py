"""A member trusts no certificate but the one that comes of the secret."""

import asyncio
import ssl
from types import SimpleNamespace

import pytest
from redis.exceptions import ConnectionError as RedisConnectionError

from broker.config import Settings
from broker.store.client.link import Link
from broker.store.client.urls import server_at
from broker.store.members.group import Group
from tests.support.members import SECRET
from tests.support.servers import free_port


@pytest.mark.parametrize("caller", ["member", "node"])
def test_a_certificate_that_the_system_trusts_is_not_a_member_s(tmp_path, monkeypatch, caller):
    port, heard = free_port(), []

    def group(secret, folder):
        peers = "127.0.0.1,127.0.0.2,127.0.0.3"
        settings = Settings(peers=peers, peer_secret=secret, peer_port=port - 1, data_dir=tmp_path / folder)
        (made := Group(settings)).prepare()
        return made

    ours, other = group(SECRET, "ours"), group(SECRET[::-1], "other").folder / "tls.pem"
    monkeypatch.setenv("SSL_CERT_FILE", str(other))
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(other)

    async def listen(reader, writer):
        heard.append(await reader.read(1000))
        writer.close()

    async def call():
        async with await asyncio.start_server(listen, "127.0.0.1", port, ssl=context):
            of_node = server_at(ours.url, 10).sentinels[f"127.0.0.1:{port}"]
            await (of_node if caller == "node" else ours.sentinel_of("127.0.0.1")).connect()

    with pytest.raises(RedisConnectionError) as refusal:
        asyncio.run(call())

    assert (heard, "CERTIFICATE_VERIFY_FAILED" in str(refusal.value)) == ([], True)


def test_a_tls_connection_that_has_just_ended_makes_a_closed_link(tmp_path):
    port, peers = free_port(), "127.0.0.1,127.0.0.2,127.0.0.3"
    (group := Group(Settings(peers=peers, peer_secret=SECRET, data_dir=tmp_path))).prepare()
    (serving := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(group.folder / "tls.pem")
    calling = ssl.create_default_context(cafile=group.folder / "tls.pem")
    calling.check_hostname = False

    async def link_too_late():
        async with await asyncio.start_server(lambda _, end: end.close(), "127.0.0.1", port, ssl=serving):
            reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=calling)
            await writer.wait_closed()
            return Link(SimpleNamespace(_reader=reader, _writer=writer), 10)

    assert asyncio.run(link_too_late()).closed.is_set()
