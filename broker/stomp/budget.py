"""Keeps count of the memory that connections take up, and holds it to the limits."""

from typing import Protocol

from broker.config import Settings


class Tenant(Protocol):
    def fail(self, reason: str) -> None: ...


class Budget:
    def __init__(self, settings: Settings) -> None:
        self._each = settings.max_connection_memory
        self._all = settings.max_node_memory
        self._held: dict[Tenant, int] = {}  # what only the client, or closing it, can free
        self._waiting: dict[Tenant, int] = {}  # for Redis, which frees it
        self._total_held = self._total_waiting = 0

    @property
    def is_backed_up(self) -> bool:
        """Connections whose frames wait for Redis should not be read."""
        return self._total_waiting > self._all // 8

    def update(self, tenant: Tenant, held: int, waiting: int) -> None:
        self._total_held += held - self._held.get(tenant, 0)
        self._total_waiting += waiting - self._waiting.get(tenant, 0)
        self._held[tenant], self._waiting[tenant] = held, waiting
        if held > self._each:
            tenant.fail(f"the connection takes over {self._each} bytes of memory (max_connection_memory)")
        elif self._total_held > self._all:
            largest = max(self._held, key=self._held.__getitem__)
            self.forget(largest)
            largest.fail(f"connections take over {self._all} bytes (max_node_memory), and this one the most")

    def forget(self, tenant: Tenant) -> None:
        self._total_held -= self._held.pop(tenant, 0)
        self._total_waiting -= self._waiting.pop(tenant, 0)
