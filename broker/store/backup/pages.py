"""Copies pages between a page store and a backup, checking each."""

import asyncio
from collections.abc import Iterator

from broker.model.errors import StartupError, quoted
from broker.store.paging import page
from broker.store.paging.stores import PageStore

_AT_ONCE = 4


def read_page(store: PageStore, folder: str, name: str) -> bytes:
    """Returns it as it is stored. It blocks, and raises StartupError unless the page is whole."""
    if "/" in name or not page.Name.of(name):
        raise StartupError(f"{quoted(name)} is not the name of a page")
    try:
        page.decode(name, data := store.read(f"{folder}/{name}"))
    except (OSError, ValueError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise StartupError(f"cannot read the page {store.address}/{folder}/{name}: {cause}") from None
    return data


async def copy_pages(
    names: Iterator[str], source: PageStore, source_folder: str, target: PageStore, target_folder: str
) -> None:
    def copy(name: str) -> None:
        data = read_page(source, source_folder, name)
        try:
            target.write(f"{target_folder}/{name}", data)
        except OSError as error:
            raise StartupError(f"cannot write to {target.address}: {error.strerror or error}") from None

    failures: list[StartupError] = []

    async def work() -> None:
        while not failures and (name := next(names, None)) is not None:
            try:
                await asyncio.to_thread(copy, name)
            except StartupError as failure:
                failures.append(failure)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
    if failures:
        raise failures[0]
