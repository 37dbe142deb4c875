"""Versioned msgpack encoding of everything that is stored or sent."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgpack
from pydantic import TypeAdapter, ValidationError

from controlplane.events.packing import pack

FORMAT_VERSION = 1

T = TypeVar("T")


class DecodeError(ValueError):
    """The bytes are not a value of the expected kind; the message says why."""


class NewerFormatError(DecodeError):
    """The bytes were written by a later release."""


class Codec(Generic[T]):
    """Encodes one type as the msgpack array `[format version, body]`."""

    def __init__(self, kind: Any, what: str) -> None:
        self._kind = kind
        self._what = what

    @cached_property
    def _validate(self) -> Callable[[object], T]:
        adapter: TypeAdapter[T] = TypeAdapter(self._kind)
        adapter.rebuild()
        return adapter.validator.validate_python

    def encode(self, value: T) -> bytes:
        return pack((FORMAT_VERSION, value))

    def decode(self, data: bytes) -> T:
        try:
            return self._validate(self._body(data))
        except ValidationError as error:
            raise DecodeError(f"not a valid {self._what}: {first_problem(error)}") from None

    def _body(self, data: bytes) -> object:
        try:
            envelope = msgpack.unpackb(data)
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            raise DecodeError(f"the {self._what} is not msgpack ({type(error).__name__})") from None
        if type(envelope) is list and len(envelope) == 2:
            version, body = envelope
            if version == FORMAT_VERSION:
                return body
            if isinstance(version, int) and version > FORMAT_VERSION:
                raise NewerFormatError(
                    f"the {self._what} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade Tidegate"
                )
        raise DecodeError(f"the {self._what} is not the array [format version, body]")


def first_problem(error: ValidationError) -> str:
    """The first complaint of a failed validation, with the path to its key."""
    problem = error.errors(include_input=False, include_url=False)[0]
    path = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return (f"{path}: {message}" if path else message)[:400]
