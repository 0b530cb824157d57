"""The writer's patience, in timings that are hard to bring about with a running broker."""

import asyncio
import threading
import time

import pytest

from broker.store.paging import writer


@pytest.mark.parametrize("is_node_stopped", [True, False])
def test_a_store_is_blamed_only_for_time_in_which_the_node_ran(tmp_path, monkeypatch, is_node_stopped):
    write_through, may_write = writer._write_through, threading.Event()
    monkeypatch.setattr(writer, "_write_through", lambda *each: may_write.wait(30) and write_through(*each))

    def stand_still():
        time.sleep(2.2)
        asyncio.get_running_loop().call_later(0.05, may_write.set)

    async def outcome():
        done = asyncio.get_running_loop().create_future()
        writer.Writer().write(str(tmp_path / "a"), str(tmp_path / "b"), [b"body"], 1, done.set_result)
        if is_node_stopped:
            stand_still()
        return await done

    error = asyncio.run(outcome())
    may_write.set()

    assert str(error) == ("None" if is_node_stopped else "no answer in 2 s")
