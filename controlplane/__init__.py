"""Tidegate's library. Names are imported on first use, so that commands start quickly."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from controlplane.client.blocking import Client
    from controlplane.client.errors import InfeasibleDemandError
    from controlplane.client.plane import AsyncClient
    from controlplane.model.demand import Demand
    from controlplane.model.head import DrainAnswer, HeadReport, RayNode
    from controlplane.store import StoreError

__all__ = [
    "AsyncClient",
    "Client",
    "Demand",
    "DrainAnswer",
    "HeadReport",
    "InfeasibleDemandError",
    "RayNode",
    "StoreError",
]

_MODULES = {
    "AsyncClient": "client.plane",
    "Client": "client.blocking",
    "InfeasibleDemandError": "client.errors",
    "StoreError": "store",
    "Demand": "model.demand",
    **dict.fromkeys(("DrainAnswer", "HeadReport", "RayNode"), "model.head"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
