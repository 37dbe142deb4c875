"""Copies a part of the state, so that later events leave the copy as it was."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

from controlplane.state import records

T = TypeVar("T")

_RECORDS = {
    kind for kind in vars(records).values() if isinstance(kind, type) and is_dataclass(kind)
}
_MUTABLE = frozenset({dict, list, *_RECORDS})


def detached(value: T) -> T:
    """Frozen values are shared, which makes this many times quicker than `deepcopy` or encoding."""
    copy: Any
    if isinstance(value, dict):
        copy = {k: detached(v) if type(v) in _MUTABLE else v for k, v in value.items()}
    elif isinstance(value, list):
        copy = [detached(v) if type(v) in _MUTABLE else v for v in value]
    else:
        kind: type = type(value)
        copy = kind(*[detached(v) if type(v) in _MUTABLE else v for v in _fields_of(kind)(value)])
    return copy  # type: ignore[no-any-return]


@cache
def _fields_of(kind: type) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*(field.name for field in fields(kind)))
