"""Finds the one server that holds a plane. Sentinel and Cluster only decide where to connect."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import anyio
from redis import exceptions
from redis.asyncio import connection as connections

from controlplane.store.address import Address, Endpoint
from controlplane.store.session import PASSING_ERRORS, TIMEOUT_S, Command, Session, time_limit

MAX_CONNECTIONS = 10_000

T = TypeVar("T")


def new_pool(
    address: Address, endpoint: Endpoint | None, account: dict[str, Any]
) -> connections.ConnectionPool:
    kind: type[connections.AbstractConnection] = connections.UnixDomainSocketConnection
    place: dict[str, Any] = {"path": address.socket_path}
    if endpoint is not None:
        kind = connections.Connection if address.tls is None else connections.SSLConnection
        place = {"host": endpoint[0], "port": endpoint[1], **(address.tls or {})}
    return connections.ConnectionPool(
        connection_class=kind,
        max_connections=MAX_CONNECTIONS,
        protocol=2,
        driver_info=None,
        socket_timeout=None,
        socket_connect_timeout=TIMEOUT_S / 2,
        **place,
        **account,
    )


class Finder:
    def __init__(self, address: Address, slot_key: str) -> None:
        self._address = address
        self._slot_key = slot_key
        self._seeds = list(address.endpoints)

    async def primary(self) -> Endpoint | None:
        """None stands for the Unix socket."""
        if self._address.socket_path:
            return None
        if self._address.topology != "sentinel":
            return await self._first_answer(self._ask_server)
        host, port = await self._first_answer(
            partial(self._ask_sentinel, "GET-MASTER-ADDR-BY-NAME")
        )
        return host.decode(), int(port)

    async def watched_replicas(self) -> int:
        replicas = await self._first_answer(partial(self._ask_sentinel, "REPLICAS"))
        return sum(b"s_down" not in fields[fields.index(b"flags") + 1] for fields in replicas)

    async def _first_answer(self, ask: Callable[[Endpoint], Awaitable[T]]) -> T:
        *others, last = self._seeds
        for endpoint in others:
            try:
                return await ask(endpoint)
            except PASSING_ERRORS:
                # To the back, so that a dead seed is waited for only once.
                self._seeds.sort(key=endpoint.__eq__)
        return await ask(last)

    async def _ask_sentinel(self, question: str, sentinel: Endpoint) -> Any:
        service, account = self._address.service, self._address.sentinel_account
        answer = await self._ask(sentinel, account, ("SENTINEL", question, service))
        if isinstance(answer, Exception):
            raise answer
        if answer is None:
            raise exceptions.ConnectionError(f"no primary is named {service!r}")
        return answer

    async def _ask_server(self, server: Endpoint) -> Endpoint:
        """Any node of a Cluster names the slot's owner, whatever the URL's scheme."""
        try:
            await self._ask(server, self._address.account, ("EXISTS", self._slot_key))
        except exceptions.MovedError as moved:
            return moved.host or server[0], moved.port
        return server

    async def _ask(self, endpoint: Endpoint, account: dict[str, Any], command: Command) -> Any:
        pool = new_pool(self._address, endpoint, account)
        connection = pool.make_connection()  # type: ignore[no-untyped-call]
        try:
            async with time_limit():
                await connection.connect()
            return (await Session(connection).attempt([command]))[0]
        finally:
            with anyio.CancelScope(shield=True):
                await connection.disconnect(nowait=True)
