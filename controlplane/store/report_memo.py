"""Decodes inbox entries, sparing the nodes of a report that are the same as in the last."""

from typing import NamedTuple

import msgpack

from controlplane.events.codec import DecodeError
from controlplane.events.inbox import InboxMessage, Report
from controlplane.model.head import MAX_RAY_NODES, RayNode
from controlplane.store.codecs import MESSAGE

SMALL_BYTES = 2048


class _Pieces(NamedTuple):
    before: bytes
    nodes: list[bytes]
    after: bytes


class ReportMemo:
    """For one inbox. Nodes are nearly all that decoding a report costs."""

    def __init__(self) -> None:
        self._known: dict[bytes, RayNode] = {}

    def decode(self, data: bytes) -> InboxMessage:
        pieces = _split(data) if len(data) >= SMALL_BYTES else None
        # Decoding the whole entry says what is wrong with it, and at which node.
        return (pieces and self._decode_news(pieces)) or MESSAGE.decode(data)

    def _decode_news(self, pieces: _Pieces) -> Report | None:
        new = [packed for packed in pieces.nodes if packed not in self._known]
        header = msgpack.Packer(buf_size=8).pack_array_header(len(new))
        try:
            message = MESSAGE.decode(b"".join([pieces.before, header, *new, pieces.after]))
        except DecodeError:
            return None
        if not isinstance(message, Report) or len(message.report.nodes) != len(new):
            return None
        self._known.update(zip(new, message.report.nodes, strict=True))
        nodes = tuple([self._known[packed] for packed in pieces.nodes])
        if new or len(nodes) != len(self._known):
            self._known = dict(zip(pieces.nodes, nodes, strict=True))
        report = message.report.model_copy(update={"nodes": nodes})
        return message.model_copy(update={"report": report})


def _split(data: bytes) -> _Pieces | None:
    """None for anything that does not look like a report."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data))
    unpacker.feed(data)
    nodes = []
    try:
        unpacker.read_array_header()
        unpacker.skip()
        if not (_enter(unpacker, "report") and _enter(unpacker, "nodes")):
            return None
        before = data[: unpacker.tell()]
        if (count := unpacker.read_array_header()) > MAX_RAY_NODES:
            return None
        end = unpacker.tell()
        for _ in range(count):
            unpacker.skip()
            start, end = end, unpacker.tell()
            nodes.append(data[start:end])
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        return None
    return _Pieces(before, nodes, data[end:])


def _enter(unpacker: msgpack.Unpacker, key: str) -> bool:
    """Moves to the value of `key` in the map that comes next."""
    for _ in range(unpacker.read_map_header()):
        if unpacker.unpack() == key:
            return True
        unpacker.skip()
    return False
