"""Keeps one redis-server process running in a folder of its own, whether it is a Redis or a sentinel."""

import asyncio
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path

import structlog

from broker.model.errors import StartupError
from broker.store.private.folder import DataFolder, Login
from broker.store.private.process import Lifeline, RedisProcess, check_version, find_program

log = structlog.get_logger()

# These are seconds. A process that has run for the longest delay counts as healthy, and restarts at once.
_FIRST_RESTART_DELAY = 0.05
_LONGEST_RESTART_DELAY = 2.0


class Keeper:
    """Runs the process, and runs it again whenever it exits, until `stop`. A subclass gives `_launch`."""

    lifeline: Lifeline  # `start` sets it. A process that inherits its `broker_end` keeps this one running.

    def __init__(self, title: str, folder: Path, login: Login | None = None) -> None:
        self._title = title
        self._folder = DataFolder(folder, login)
        self._program = ""
        self._process: RedisProcess | None = None
        self._cleanup = AsyncExitStack()

    async def start(self) -> str:
        """Starts the process, and returns its URL once it answers.

        If this fails or is cancelled, it leaves nothing running.
        """
        self._program = find_program()
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(self._folder)
            self.lifeline = cleanup.enter_context(closing(Lifeline()))
            cleanup.push_async_callback(self._stop_process)
            try:
                process = await self._try_to_launch()
            except StartupError:
                await check_version(self._program)
                raise
            cleanup.push_async_callback(cancel, asyncio.create_task(self._supervise(process)))
            self._cleanup = cleanup.pop_all()
        return self._folder.url

    async def stop(self) -> None:
        """Has the process sync its data and exit, and unlocks the folder.

        It is harmless if the process is not running.
        """
        await self._cleanup.aclose()

    async def __aenter__(self) -> str:
        return await self.start()

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def _launch(self) -> RedisProcess:
        """Prepares the folder, and calls `_run`."""
        raise NotImplementedError

    async def _try_to_launch(self) -> RedisProcess:
        try:
            await self._folder.clear_for_redis()
            return await self._launch()
        except OSError as error:
            raise StartupError(f"cannot run {self._program} in {self._folder.path}: {error}") from None

    async def _run(self, arguments: list[str]) -> RedisProcess:
        self._process = RedisProcess([self._program, *arguments], self._title, self._folder, self.lifeline)
        await self._process.wait_until_ready()
        return self._process

    async def _supervise(self, process: RedisProcess) -> None:
        """Restarts the process whenever it exits, with growing delays while it keeps failing."""
        delay = 0.0
        while True:
            ready_at = time.monotonic()
            ending = await process.wait()
            exited_at = time.monotonic()
            log.warning(f"{self._title} exited; restarting it", reason=ending)
            if exited_at - ready_at >= _LONGEST_RESTART_DELAY:
                delay = 0.0
            while True:
                await asyncio.sleep(delay)
                delay = min(max(2 * delay, _FIRST_RESTART_DELAY), _LONGEST_RESTART_DELAY)
                try:
                    process = await self._try_to_launch()
                    break
                except StartupError as error:
                    log.error(f"{self._title} did not restart", reason=str(error), retry_in=delay)
            log.info(f"{self._title} restarted", seconds_down=round(time.monotonic() - exited_at, 3))

    async def _stop_process(self) -> None:
        if self._process:
            await self._process.stop()


async def cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
