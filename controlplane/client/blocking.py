"""The blocking client: the async one on its own thread, so that leases outlast busy callers."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from controlplane.client.handles import AsyncHeadLink, AsyncLease, HeadView
from controlplane.client.lease import DemandsLike, LeaseProducer
from controlplane.client.plane import AsyncClient
from controlplane.model.head import HeadReport

P = ParamSpec("P")
T = TypeVar("T")
Twin = TypeVar("Twin")


class _LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._submitting = threading.Lock()
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="tidegate-client", daemon=True)
        self._thread.start()

    @property
    def running(self) -> bool:
        # A forked child has the object, but not the thread.
        return not self._stopped and self._pid == os.getpid()

    def _serve(self) -> None:
        # On its way out the runner cancels what is left, which frees any caller that still waits.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    def wait(self, start: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            return await start()

        with self._submitting:
            if not self.running:
                raise RuntimeError("the client is closed, or was made before a fork")
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def call(self, function: Callable[[], T]) -> T:
        async def run() -> T:
            return function()

        return self.wait(run)

    def stop(self) -> None:
        with self._submitting:
            if not self._stopped:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


class _Blocking(Generic[Twin]):
    def __init__(self, twin: Twin, thread: _LoopThread) -> None:
        self._twin = twin
        self._thread = thread


def _blocking(
    method: Callable[Concatenate[Twin, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Blocking[Any], P], T]:
    """The same method, with the same parameters, waited for."""

    def wait(self: _Blocking[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.wait(lambda: method(self._twin, *args, **kwargs))

    wait.__name__, wait.__doc__ = method.__name__, method.__doc__
    return wait


class Lease(_Blocking[AsyncLease]):
    """One producer's demand on one cluster. It is renewed in the background until withdrawn."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.withdraw()

    def update(self, demands: DemandsLike) -> None:
        """Replaces all of the demand, without waiting for Redis."""
        self._thread.call(lambda: self._twin.update(demands))

    def withdraw(self) -> None:
        if self._thread.running:
            self._thread.wait(self._twin.withdraw)

    verdicts = _blocking(AsyncLease.verdicts)
    wait_for_capacity = _blocking(AsyncLease.wait_for_capacity)


def producer_behind(lease: Lease) -> LeaseProducer:
    """For Tidegate's own code, and only to read: it belongs to the client's thread."""
    return lease._twin._producer


class HeadLink(_Blocking[AsyncHeadLink]):
    """Call `report` or `unreachable` after every reading of the head, changed or not."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._thread.running:
            self._thread.wait(self._twin.close)

    @property
    def view(self) -> HeadView | None:
        return self._twin.view

    def now(self) -> float:
        return self._twin.now()

    def report(self, report: HeadReport, at: float | None = None) -> None:
        self._thread.call(lambda: self._twin.report(report, at))

    def unreachable(self, reason: str) -> None:
        self._thread.call(lambda: self._twin.unreachable(reason))

    @property
    def followed(self) -> bool:
        return self._thread.call(lambda: self._twin.followed)

    verdicts = _blocking(AsyncHeadLink.verdicts)
    next_view = _blocking(AsyncHeadLink.next_view)


class Client(_Blocking[AsyncClient]):
    """One plane, from any number of threads."""

    def __init__(self, url: str | None = None, plane: str | None = None) -> None:
        super().__init__(AsyncClient(url, plane), _LoopThread())
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Withdraws this client's leases, and closes its links and connections."""
        atexit.unregister(self.close)
        if self._thread.running:
            try:
                self._thread.wait(self._twin.close)
            finally:
                self._thread.stop()

    def declare(
        self, cluster: str, demands: DemandsLike, *, name: str | None = None, lease_s: float = 15
    ) -> Lease:
        """Asks for room for `demands` until the lease is withdrawn, or this process is gone."""
        twin = self._thread.wait(
            lambda: self._twin.declare(cluster, demands, name=name, lease_s=lease_s)
        )
        return Lease(twin, self._thread)

    def head(self, cluster: str) -> HeadLink:
        """A link through which the caller acts as the cluster's head."""
        return HeadLink(self._thread.wait(lambda: self._twin.head(cluster)), self._thread)

    status = _blocking(AsyncClient.status)
