"""Connections to whichever server holds the plane now. Nothing is ever sent twice by itself."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from redis import exceptions
from redis.asyncio import connection as connections

from controlplane.store.address import Address, Endpoint
from controlplane.store.errors import StoreError, StoreRefusedError, StoreUnavailableError
from controlplane.store.finder import Finder, new_pool
from controlplane.store.session import PASSING_ERRORS, Command, Script, Session, time_limit


class Link:
    def __init__(self, address: Address, slot_key: str) -> None:
        self.address = address
        self._finder = Finder(address, slot_key)
        self._pool: connections.ConnectionPool | None = None
        self._finding = anyio.Lock()
        self._primary: Endpoint | None = None

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """Turns every Redis error inside the block into a `StoreError`."""
        pool = self._pool
        try:
            pool = pool or await self._find_pool()
            async with time_limit():
                connection = await pool.get_connection()  # type: ignore[no-untyped-call]
            try:
                yield Session(connection)
            except BaseException:
                # A reply may still be on its way, and must not reach the next caller.
                with anyio.CancelScope(shield=True):
                    await connection.disconnect(nowait=True)
                raise
            finally:
                with anyio.CancelScope(shield=True):
                    await pool.release(connection)
                    if pool is not self._pool:
                        await connection.disconnect(nowait=True)
        except (exceptions.RedisError, OSError) as error:
            if isinstance(error, PASSING_ERRORS) and pool is self._pool:
                await self.aclose()
            raise self._translate(error) from None

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        async with self.session() as session:
            return await session.pipeline(commands)

    async def call(self, *command: str | bytes | int | float) -> Any:
        return (await self.pipeline([command]))[0]

    async def run(self, script: Script, keys: Sequence[str], *arguments: str | bytes | int) -> Any:
        async with self.session() as session:
            return await session.run(script, keys, *arguments)

    async def watched_replicas(self) -> int | None:
        """How many replicas Sentinel takes to be up; None unless it still names our server."""
        primary = self._primary
        try:
            # In this order, the count cannot be that of a newer primary.
            count = await self._finder.watched_replicas()
            if await self._finder.primary() == primary:
                return count
        except (exceptions.RedisError, OSError):
            return None
        await self.aclose()
        return None

    async def aclose(self) -> None:
        """The next call looks for the server afresh. Calls under way close their own connection."""
        pool, self._pool = self._pool, None
        if pool is not None:
            with anyio.move_on_after(1, shield=True), suppress(exceptions.RedisError, OSError):
                await pool.disconnect(inuse_connections=False)

    def _translate(self, error: Exception) -> StoreError:
        where = f"Redis at {self.address.shown}"
        # Redis repeats the arguments of a command that it does not know.
        cause = str(error).partition(", with args")[0] or type(error).__name__
        if isinstance(error, exceptions.AuthenticationError):
            return StoreRefusedError(f"{where} refused the user name or password in the URL")
        if isinstance(error, PASSING_ERRORS):
            return StoreUnavailableError(f"cannot reach {where}: {cause}")
        return StoreRefusedError(f"{where} refused a command: {cause}")

    async def _find_pool(self) -> connections.ConnectionPool:
        async with self._finding:
            if self._pool is None:
                self._primary = await self._finder.primary()
                self._pool = new_pool(self.address, self._primary, self.address.account)
            return self._pool
