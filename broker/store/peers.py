"""Questions to the other nodes, about what only they know: their connections and subscriptions."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Awaitable, Callable
from typing import Any

from broker.model.errors import ClientError
from broker.store.commits import Commits
from broker.store.wire.link import REDIS_TROUBLE

_PATIENCE = 1  # seconds for a node that is connected to Redis and does not answer


class Peers:
    def __init__(self, commits: Commits) -> None:
        self.answerers: dict[str, Callable[..., Awaitable[Any]]] = {}  # by question
        self._server = commits.common.server
        self._keys = commits.common.keys
        self._commits = commits
        self._numbers = itertools.count()
        self._open: dict[int, asyncio.Queue[Any]] = {}

    async def ask_all(self, question: str, **arguments: object) -> list[Any]:
        """This node's answer, and then the others'."""
        return [await self.answerers[question](**arguments), *await self.ask_others(question, **arguments)]

    async def ask_others(self, question: str, **arguments: object) -> list[Any]:
        """The answers of the nodes that give one in time. Arguments and answers are JSON."""
        own, number = self._commits.lease.id, next(self._numbers)
        inbox = self._open[number] = asyncio.Queue()
        message = {"question": question, "arguments": arguments, "number": number, "from": own}
        answers: list[Any] = []
        try:
            others = await self._commits.common.live_leases() - {own}
            expected = sum([await self._tell(lease, message) for lease in others])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    while len(answers) < expected:
                        answers.append(await inbox.get())
        finally:
            del self._open[number]
        return answers

    async def relay(self, payload: bytes) -> None:
        """Publish on the other nodes' channels for topics."""
        for lease in await self._commits.common.live_leases() - {self._commits.lease.id}:
            await self._server.read(
                self._keys.home, "PUBLISH", self._keys.channels["topics"] + lease, payload
            )

    def hear(self, payload: bytes) -> None:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # anyone can publish to a channel
            message = json.loads(payload)
            if "question" in message:
                answer = self.answerers[message["question"]](**message["arguments"])
                self._commits.spawn(self._reply(message["from"], message["number"], answer))
            else:
                self._open[message["number"]].put_nowait(message["answer"])

    async def _reply(self, asker: str, number: int, answer: Awaitable[Any]) -> None:
        with contextlib.suppress(ClientError, *REDIS_TROUBLE):
            await self._tell(asker, {"number": number, "answer": await answer})

    async def _tell(self, lease: str, message: object) -> bool:
        """Returns whether it may have been heard. A cluster counts only the listeners at one shard."""
        channel = self._keys.channels["peers"] + lease
        heard = await self._server.read(self._keys.home, "PUBLISH", channel, json.dumps(message))
        return bool(heard) or self._server.is_cluster
