"""The async client. It imports the parts that a call needs when that call is made."""

from __future__ import annotations

import asyncio
import getpass
import os
import secrets
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from controlplane.client.location import plane_name, redis_url
from controlplane.store import Store, StoreError

if TYPE_CHECKING:
    from controlplane.client.answers import PlaneStatus, Receipt
    from controlplane.client.head import AsyncHeadLink
    from controlplane.client.lease import AsyncLease, DemandsLike
    from controlplane.client.producer import Producer
    from controlplane.events.log import Record
    from controlplane.model.cluster import ClusterConfig, PlaneLimits
    from controlplane.model.status import Explanation

REPLY_WAIT_S = 10.0


class AsyncClient:
    """One plane, from one asyncio event loop. It connects on first use, and again as needed.

    `declare`, `head`, `status` and `close` are public. The rest serves Tidegate's own commands and
    roles, and may change.
    """

    def __init__(self, url: str | None = None, plane: str | None = None) -> None:
        self._attach(Store(redis_url(url), plane_name(plane)), who=None, owns_store=True)

    @classmethod
    def over(cls, store: Store, *, who: str | None = None) -> Self:
        """A client that shares `store`, and leaves it open. The log names `who`, or `user@host`."""
        client = cls.__new__(cls)
        client._attach(store, who, owns_store=False)
        return client

    def _attach(self, store: Store, who: str | None, *, owns_store: bool) -> None:
        self.store = store
        self.plane = store.plane
        self._who = who
        self._owns_store = owns_store
        self._producers: set[Producer] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Withdraws this client's leases, and closes its links and connections."""
        import anyio

        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(producer.close() for producer in list(self._producers)))
            if self._owns_store:
                await self.store.aclose()

    async def declare(
        self, cluster: str, demands: DemandsLike, *, name: str | None = None, lease_s: float = 15
    ) -> AsyncLease:
        """Asks for room for `demands` until the lease is withdrawn, or this process is gone."""
        from controlplane.client.lease import AsyncLease

        lease = AsyncLease(self.store, cluster, demands, name or _program(), lease_s)
        self._keep(lease)
        return lease

    async def head(self, cluster: str) -> AsyncHeadLink:
        """A link through which the caller acts as the cluster's head."""
        from controlplane.client.head import AsyncHeadLink

        link = AsyncHeadLink(self.store, cluster)
        # The link reports an outage itself, and keeps trying.
        with suppress(StoreError):
            await self.store.clock.read()
        self._keep(link)
        return link

    def _keep(self, producer: Producer) -> None:
        self._producers.add(producer)
        producer._start(on_stop=self._producers.discard)

    async def status(self, cluster: str | None = None, *, at: float | None = None) -> PlaneStatus:
        """The plane now, or at a retained moment given in seconds since the epoch."""
        from controlplane.client import reading

        if at is None:
            return await reading.current_status(self.store, cluster)
        return await reading.past_status(self.store, cluster, at)

    async def clusters(self) -> list[str]:
        return await self.store.statuses.cluster_names()

    async def explain(self, id: str) -> list[Explanation]:
        """Why, for every demand, launch and node with that id."""
        from controlplane.client import reading

        return await reading.explanations(self.store, id)

    async def events(
        self, cluster: str | None = None, *, after: int | None = None, limit: int = 100
    ) -> list[Record]:
        """The newest `limit` events, or the first that follow number `after`; oldest first."""
        if after is None:
            return await self.store.log.tail(limit, cluster)
        found: list[Record] = []
        while len(found) < limit and (page := await self.store.log.read(after)):
            found += [record for record in page if cluster in (None, record.cluster)]
            after = page[-1].seq
        return found[:limit]

    async def apply(
        self, config: ClusterConfig | PlaneLimits, *, wait_s: float = REPLY_WAIT_S
    ) -> Receipt:
        """Creates or changes a cluster, or replaces the plane's limits."""
        from controlplane.model.cluster import PlaneLimits

        if isinstance(config, PlaneLimits):
            return await self._command("apply_limits", wait_s, limits=config)
        return await self._command("apply_cluster", wait_s, config, spec=config.spec)

    async def delete(
        self, cluster: str, *, force: bool = False, wait_s: float = REPLY_WAIT_S
    ) -> Receipt:
        """Ends the cluster's workers as they become idle, or with `force` at once."""
        return await self._command("delete_cluster", wait_s, cluster=cluster, force=force)

    async def release(self, cluster: str, *, wait_s: float = REPLY_WAIT_S) -> Receipt:
        """Forgets the cluster, and ends nothing."""
        return await self._command("release_cluster", wait_s, cluster=cluster)

    async def pause(self, cluster: str | None = None, *, wait_s: float = REPLY_WAIT_S) -> Receipt:
        """Stops launching and ending nodes, in one cluster or in all."""
        return await self._command("set_paused", wait_s, cluster=cluster, paused=True)

    async def resume(self, cluster: str | None = None, *, wait_s: float = REPLY_WAIT_S) -> Receipt:
        return await self._command("set_paused", wait_s, cluster=cluster, paused=False)

    async def drain(
        self, node: str, *, force: bool = False, wait_s: float = REPLY_WAIT_S
    ) -> Receipt:
        """Ends a node once it is idle, or with `force` at once."""
        return await self._command("drain_node", wait_s, node=node, force=force)

    async def retry(self, cluster: str, node_type: str, *, wait_s: float = REPLY_WAIT_S) -> Receipt:
        """Clears a node type's back-off."""
        return await self._command("retry_type", wait_s, cluster=cluster, node_type=node_type)

    async def sweep(self, cluster: str, *, wait_s: float = REPLY_WAIT_S) -> Receipt:
        """Lists the provider's machines now."""
        return await self._command("sweep_cluster", wait_s, cluster=cluster)

    async def claim(self, plane_id: str, *, wait_s: float = REPLY_WAIT_S) -> Receipt:
        """Takes the id of a plane whose Redis was lost, so that its machines are found again."""
        return await self._command("claim_plane", wait_s, plane_id=plane_id)

    async def _command(
        self, kind: str, wait_s: float, config: ClusterConfig | None = None, **fields: Any
    ) -> Receipt:
        from controlplane.client.asking import ask

        body = {"type": kind, "id": secrets.token_hex(12), "by": self._who or _user(), **fields}
        return await ask(self.store, body, config, wait_s)


def _user() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        # A container may run under an id that has no name.
        user = f"uid{os.getuid()}"
    return f"{user}@{socket.gethostname()}"[:256]


def _program() -> str:
    return f"{os.path.basename(sys.argv[0])[:100] or 'python'}:{os.getpid()}"
