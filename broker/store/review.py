"""Checks that a Redis is fit to hold messages."""

from typing import Any

from broker.model.errors import StartupError

OLDEST_VERSION = (7, 0)


def review(info: dict[str, Any]) -> list[str]:
    """Take the output of INFO, which managed services allow where they forbid CONFIG. Return warnings."""
    version = str(info.get("redis_version", "0"))
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST_VERSION:
        raise StartupError(f"Redis is version {version}, and Hoofbeat needs 7.0 or later")
    if info.get("cluster_enabled"):
        raise StartupError("Redis runs in cluster mode, which Hoofbeat does not support")
    warnings = []
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        warnings.append(f"maxmemory-policy is {policy}, so a full Redis may evict messages; set noeviction")
    if not info.get("aof_enabled", True):
        warnings.append(
            "appendonly is off, so there is no persistence between snapshots and a restart of Redis "
            "loses messages; set appendonly yes"
        )
    return warnings
