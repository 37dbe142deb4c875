"""Runs a command's work against the plane."""

import sys
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from controlplane.client.admin import AdminClient

T = TypeVar("T")


def with_client(
    redis: str | None, plane: str | None, work: "Callable[[AdminClient], Awaitable[T]]"
) -> T:
    import asyncio

    _import_redis_quickly()
    from controlplane.client.admin import AdminClient
    from controlplane.client.location import find_store

    async def run() -> T:
        async with find_store(redis, plane) as store:
            return await work(AdminClient(store))

    return asyncio.run(run())


def _import_redis_quickly() -> None:
    """redis-py loads OpenTelemetry's SDK if it can, for metrics of its own that are never on."""
    if "opentelemetry" in sys.modules:
        return
    sys.modules["opentelemetry"] = None  # type: ignore[assignment]
    try:
        import_module("redis.asyncio")
    finally:
        del sys.modules["opentelemetry"]
