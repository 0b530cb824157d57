"""Moves a key from a scratch Redis to the one that is being restored. A large key goes in pieces.

The scratch Redis gives up what has gone, so that the two together need little more memory than one.
"""

import asyncio
from collections.abc import AsyncIterator

from redis.crc import key_slot

from broker.store.client.link import Argument
from broker.store.client.server import Server, as_dict
from broker.store.client.shard import Shard

_Command = tuple[Argument, ...]

_PIECE = 2**20  # bytes
_ITEMS_READ = 16  # Each may be as large as a message.
_PENDING_READ = 1000
_POPS_AND_ADDS = {b"list": ("LPOP", "RPUSH"), b"zset": ("ZPOPMIN", "ZADD"), b"set": ("SPOP", "SADD")}


async def move_key(key: bytes, source: Shard, server: Server) -> None:
    """Nothing is sent twice, so a lost connection or a slot that moves meanwhile is an error."""
    link = await server.shard_of(key_slot(key) if server.is_cluster else 0).reads.link()
    piece: list[_Command] = []
    size = 0
    async for command in _commands_for(key, source):
        piece.append(command)
        size += sum(len(word) + 16 for word in command if isinstance(word, bytes))
        if size >= _PIECE:
            await asyncio.gather(*(link.call(*each) for each in piece))
            piece, size = [], 0
    await asyncio.gather(*(link.call(*each) for each in piece))
    await source.read("UNLINK", key)


async def _commands_for(key: bytes, source: Shard) -> AsyncIterator[_Command]:
    """The commands that make the key again. There are none if it has gone."""
    kind, size, expiry = await asyncio.gather(
        source.read("TYPE", key),
        source.read("MEMORY", "USAGE", key, "SAMPLES", 0),
        source.read("PEXPIRETIME", key),
    )
    if (size or 0) <= _PIECE or kind not in (*_POPS_AND_ADDS, b"hash", b"stream"):
        if dump := await source.read("DUMP", key):
            yield "RESTORE", key, max(expiry, 0), dump, "ABSTTL"
        return
    if kind == b"stream":
        async for command in _stream_commands(key, source):
            yield command
    elif kind == b"hash":
        cursor = None
        while cursor != b"0":
            cursor, words = await source.read("HSCAN", key, cursor or 0, "COUNT", _ITEMS_READ)
            if words:
                yield "HSET", key, *words
    else:
        pop, add = _POPS_AND_ADDS[kind]
        while words := await source.read(pop, key, _ITEMS_READ):
            yield add, key, *(reversed(words) if kind == b"zset" else words)  # ZADD takes the score first.
    if expiry > 0:
        yield "PEXPIREAT", key, expiry


async def _stream_commands(key: bytes, source: Shard) -> AsyncIterator[_Command]:
    stream = as_dict(await source.read("XINFO", "STREAM", key))
    groups = [as_dict(group) for group in await source.read("XINFO", "GROUPS", key)]
    for group in groups:
        read = -1 if group["entries-read"] is None else group["entries-read"]
        yield (
            "XGROUP",
            "CREATE",
            key,
            group["name"],
            group["last-delivered-id"],
            "MKSTREAM",
            "ENTRIESREAD",
            read,
        )
    while entries := await source.read("XRANGE", key, "-", "+", "COUNT", _ITEMS_READ):
        for entry_id, fields in entries:
            yield "XADD", key, entry_id, *fields
        await source.read("XDEL", key, *(entry_id for entry_id, _ in entries))
    history = "ENTRIESADDED", stream["entries-added"], "MAXDELETEDID", stream["max-deleted-entry-id"]
    yield "XSETID", key, stream["last-generated-id"], *history
    for name in (group["name"] for group in groups):
        for consumer in await source.read("XINFO", "CONSUMERS", key, name):
            yield "XGROUP", "CREATECONSUMER", key, name, as_dict(consumer)["name"]
        start = b"-"
        while pending := await source.read("XPENDING", key, name, start, "+", _PENDING_READ):
            for entry_id, consumer, idle, deliveries in pending:
                terms = "IDLE", idle, "RETRYCOUNT", deliveries, "FORCE", "JUSTID"
                yield "XCLAIM", key, name, consumer, 0, entry_id, *terms
            start = b"(" + pending[-1][0]
