"""The client, async and blocking. Names are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from controlplane.client.answers import PlaneStatus, Receipt
    from controlplane.client.blocking import Client, Lease
    from controlplane.client.errors import InfeasibleDemandError
    from controlplane.client.head import AsyncHeadLink
    from controlplane.client.plane import AsyncClient
    from controlplane.store import StoreError

__all__ = [
    "AsyncClient",
    "AsyncHeadLink",
    "Client",
    "InfeasibleDemandError",
    "Lease",
    "PlaneStatus",
    "Receipt",
    "StoreError",
]

_MODULES = {
    "AsyncClient": "client.plane",
    "AsyncHeadLink": "client.head",
    "InfeasibleDemandError": "client.errors",
    "StoreError": "store",
    **dict.fromkeys(("Client", "Lease"), "client.blocking"),
    **dict.fromkeys(("PlaneStatus", "Receipt"), "client.answers"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"controlplane.{_MODULES[name]}"), name)
