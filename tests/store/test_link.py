import asyncio
import socket
import threading

import uvloop

from broker.store.client.link import REDIS_TROUBLE
from broker.store.client.shard import Shard


def test_a_call_fails_at_once_behind_a_proxy_that_accepts_and_closes():
    async def call(port):
        link = await Shard({"host": "127.0.0.1", "port": port}, 5).connect()
        await link.call("PING")

    async def failures(port):
        return await asyncio.gather(*(call(port) for _ in range(20)), return_exceptions=True)

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=lambda: [proxy.accept()[0].close() for _ in range(20)], daemon=True).start()
        errors = uvloop.run(failures(proxy.getsockname()[1]))

    assert all(isinstance(error, REDIS_TROUBLE) for error in errors)
    assert not [error for error in errors if "no answer" in str(error)]
