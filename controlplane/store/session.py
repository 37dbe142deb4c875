"""Calls over one connection. Replies are raw RESP2, which is the same on every Redis version."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from redis import exceptions
from redis.asyncio import connection as connections

TIMEOUT_S = 5.0
MAX_BLOCK_S = 2.0
"""Blocking reads end well before the time-out, so that only a silent server trips it."""

Command = Sequence[str | bytes | int | float]

PASSING_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.AskError,  # MOVED is one of these
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    OSError,
)


def block_ms(seconds: float) -> int:
    """At least 1, since Redis reads 0 as for ever."""
    return max(1, int(min(seconds, MAX_BLOCK_S) * 1000))


@asynccontextmanager
async def time_limit() -> AsyncIterator[None]:
    """In place of redis-py's own, whose `wait_for` can swallow a cancellation on Python 3.11."""
    try:
        async with asyncio.timeout(TIMEOUT_S):
            yield
    except TimeoutError:
        raise exceptions.TimeoutError(f"no answer in {TIMEOUT_S:g} s") from None


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class Session:
    """One connection. While its calls succeed, they have all reached the same server process."""

    def __init__(self, connection: connections.AbstractConnection) -> None:
        self._connection = connection

    async def attempt(self, commands: Sequence[Command]) -> list[Any]:
        """Pipelines the commands; a refused one yields its error in place of a reply."""
        connection = self._connection
        replies: list[Any] = []
        async with time_limit():
            await connection.send_packed_command(connection.pack_commands(commands), False)
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except PASSING_ERRORS:
                    raise
                except exceptions.ResponseError as error:
                    replies.append(error)
        return replies

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        replies = await self.attempt(commands)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    async def call(self, *command: str | bytes | int | float) -> Any:
        return (await self.pipeline([command]))[0]

    async def run(self, script: Script, keys: Sequence[str], *arguments: str | bytes | int) -> Any:
        try:
            return await self.call("EVALSHA", script.sha, len(keys), *keys, *arguments)
        except exceptions.NoScriptError:
            return await self.call("EVAL", script.source, len(keys), *keys, *arguments)
