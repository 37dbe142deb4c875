"""Packs models and dataclasses as msgpack maps, in half the time that dumping them first takes."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import msgpack
from pydantic import BaseModel

from controlplane.model.demand import Demand

_FIRST_BUFFER_BYTES = 1024
_DEMAND_DEFAULTS = tuple(
    (name, field.get_default(call_default_factory=True))
    for name, field in Demand.model_fields.items()
)


def pack(value: object) -> bytes:
    packed: bytes = msgpack.Packer(default=_as_map, buf_size=_FIRST_BUFFER_BYTES).pack(value)
    return packed


def _as_map(value: Any) -> dict[str, Any]:
    kind: type = type(value)
    return _field_reader(kind)(value)


@cache
def _field_reader(kind: type) -> Callable[[Any], dict[str, Any]]:
    if issubclass(kind, Demand):
        return _without_defaults
    if issubclass(kind, BaseModel):
        # Readers would refuse the fields that a user's subclass adds.
        ours = (base for base in kind.__mro__ if base.__module__.startswith("controlplane."))
        model: type[BaseModel] = next(ours, kind)
        names = tuple(model.model_fields)

        def read_model(value: BaseModel) -> dict[str, Any]:
            # Cached properties share the dictionary with the fields.
            values = value.__dict__
            return values if len(values) == len(names) else {name: values[name] for name in names}

        return read_model
    if is_dataclass(kind):
        names = tuple(field.name for field in fields(kind))
        read = attrgetter(*names)
        return lambda record: dict(zip(names, read(record), strict=True))
    raise TypeError(f"a {kind.__name__} cannot be stored")


def _without_defaults(demand: Demand) -> dict[str, Any]:
    """Demands are most of the traffic, and few of their fields are set. The defaults are public."""
    values = demand.__dict__
    return {name: values[name] for name, default in _DEMAND_DEFAULTS if values[name] != default}
