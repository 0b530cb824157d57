"""Asks the other nodes about what only they know, such as their connections and subscriptions."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from broker.model.errors import ClientError
from broker.store.client.link import masking_trouble
from broker.store.cluster.slots import Slots

_PATIENCE = 1  # A node that is connected to Redis has so many seconds to answer.


class Peers:
    """Sends questions and answers between nodes, as JSON on each node's own pub/sub channel."""

    def __init__(self, slots: Slots) -> None:
        # Whoever can answer a question puts a function here, under the question's name.
        self.answerers: dict[str, Callable[..., Awaitable[Any]]] = {}
        self._server = slots.state.server
        self._keys = slots.state.keys
        self._slots = slots
        self._numbers = itertools.count()
        self._open: dict[int, asyncio.Queue[Any]] = {}  # Answers gather here, by their question's number.

    async def ask_all(self, question: str, **arguments: object) -> list[Any]:
        """Asks every node, and returns this node's answer followed by the others'."""
        return [await self.answerers[question](**arguments), *await self.ask_others(question, **arguments)]

    async def ask_others(self, question: str, **arguments: object) -> list[Any]:
        """Asks the other nodes, and returns the answers that come in time. Arguments and answers are JSON."""
        own, number = self._slots.lease.id, next(self._numbers)
        inbox = self._open[number] = asyncio.Queue()
        message = {"question": question, "arguments": arguments, "number": number, "from": own}
        answers: list[Any] = []
        try:
            others = await self.live_leases() - {own}
            expected = sum([await self._tell(lease, message) for lease in others])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while len(answers) < expected:
                        answers.append(await inbox.get())
        finally:
            del self._open[number]
        return answers

    async def are_all_listening(self) -> bool:
        """Returns whether every node is subscribed at the primary, by publishing nothing to each."""
        channel = self._keys.channels["peers"]
        return all([await self._publish(channel + lease, "") for lease in await self.live_leases()])

    async def relay(self, payload: bytes) -> None:
        """Publishes a relay on each other node's channel for topics."""
        for lease in await self.live_leases() - {self._slots.lease.id}:
            await self._publish(self._keys.channels["topics"] + lease, payload)

    def hear(self, payload: bytes) -> None:
        """Takes a message from this node's channel, which is a question to answer or an answer to its own."""
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Anyone can publish to a channel.
            message = json.loads(payload)
            if "question" in message:
                answer = self.answerers[message["question"]](**message["arguments"])
                self._slots.spawn(self._reply(message["from"], message["number"], answer))
            else:
                self._open[message["number"]].put_nowait(message["answer"])

    async def _reply(self, asker: str, number: int, answer: Awaitable[Any]) -> None:
        with contextlib.suppress(ClientError):
            await self._tell(asker, {"number": number, "answer": await answer})

    async def _tell(self, lease: str, message: object) -> bool:
        """Sends a message to one node, and returns whether it may have been heard.

        A Cluster counts only the listeners at one shard, so there it always may.
        """
        heard = await self._publish(self._keys.channels["peers"] + lease, json.dumps(message))
        return bool(heard) or self._server.is_cluster

    async def _publish(self, channel: str, payload: str | bytes) -> int:
        with masking_trouble():
            return int(await self._server.read(self._keys.home, "PUBLISH", channel, payload))

    async def live_leases(self) -> set[str]:
        with masking_trouble():
            return await self._slots.state.live_leases()
