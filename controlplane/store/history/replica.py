"""Rebuilds the state from a snapshot and the log, as of now or of any retained moment."""

import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, TypeVar

from anyio.lowlevel import checkpoint

from controlplane.events.codec import decompress
from controlplane.events.packing import pack
from controlplane.state import PlaneState, apply
from controlplane.state.fold import apply_unmetered
from controlplane.state.records import Cluster
from controlplane.store.connection.part import Access, Part
from controlplane.store.errors import HistoryError, LogGapError
from controlplane.store.history.log import PAGE, Log, Position, position_of, record_of
from controlplane.store.history.retention import SnapshotMark
from controlplane.store.history.snapshots import (
    PIECE,
    SNAPSHOT,
    Contents,
    contents_field,
    decode_contents,
    id_hashes,
    ids_field,
    piece_field,
)

LOAD_ATTEMPTS = 3
PIECES_A_PAGE = 200

T = TypeVar("T")


@dataclass
class Replica:
    """A state, and the place in the log up to which it was folded."""

    state: PlaneState
    position: Position


class History(Part):
    def __init__(self, access: Access) -> None:
        super().__init__(access)
        self._log = Log(access)

    async def load_state(self, at: float | None = None) -> PlaneState:
        """Raises `HistoryError` if the moment `at` has been trimmed away."""
        return (await self.load(math.inf if at is None else at)).state

    async def load(self, until: float = math.inf) -> Replica:
        return await retried(lambda: self._load(until))

    async def catch_up(self, replica: Replica, wait_s: float = 0, until: float = math.inf) -> None:
        """Folds in what is new. After a `LogGapError`, `load` again."""
        while True:
            entries = await self._log.entries_after(replica.position, wait_s)
            for entry in entries:
                record = record_of(entry)
                if record.at > until:
                    return
                apply(replica.state, record)
                replica.position = position_of(entry)
            if len(entries) < PAGE:
                return
            wait_s = 0

    async def snapshots(self) -> list[SnapshotMark]:
        """Oldest first."""
        marks = await self._link.call("ZRANGE", self._keys.snapshot_index, 0, -1)
        return [SnapshotMark.parse(mark) for mark in marks]

    async def fetch(self, mark: SnapshotMark) -> "FetchedSnapshot":
        """All that the snapshot needs, still encoded, since the leader may soon drop it."""
        plane, contents = await self._opening(mark)
        return await self._with_clusters(plane, contents or {})

    async def load_for(self, id_: str, cluster: str | None = None) -> PlaneState:
        """The present state, with no record of usage and only the clusters that may know an id."""
        return await retried(lambda: self._load_for(id_, cluster))

    async def _load(self, until: float) -> Replica:
        marks = await self.snapshots()
        replica = Replica(PlaneState(), Position())
        if usable := [mark for mark in marks if mark.at <= until]:
            mark = usable[-1]
            snapshot = await self.fetch(mark)
            replica = Replica(await snapshot.state_in_steps(), Position(mark.seq, mark.commit))
        elif marks and await self._log.first_seq() != 1:
            oldest = datetime.fromtimestamp(math.ceil(marks[0].at), UTC).isoformat()
            raise HistoryError(f"that moment is no longer retained; the oldest is {oldest}")
        await self.catch_up(replica, until=until)
        return replica

    async def _load_for(self, id_: str, cluster: str | None) -> PlaneState:
        marks = await self.snapshots()
        plane, contents = await self._opening(marks[-1]) if marks else (None, None)
        if plane is None or contents is None:
            return (await self._load(math.inf)).state
        tail = await self._entries_after(Position(marks[-1].seq, marks[-1].commit))
        names = {cluster} if cluster else await self._knowing(id_, contents, tail)
        chosen = {name: listed for name, listed in contents.items() if name in names}
        state = (await self._with_clusters(plane, chosen)).state()
        names.add("")
        # Decoding is the slow part, and a record holds its cluster's name under this key.
        holds = re.compile(b"|".join(re.escape(pack("cluster") + pack(name)) for name in names))
        for record in (record_of(entry) for entry in tail if holds.search(entry[1][1])):
            if record.cluster in names and record.event.type != "usage_closed":
                apply_unmetered(state, record)
        return state

    async def _entries_after(self, position: Position) -> list[Any]:
        entries: list[Any] = []
        while True:
            entries += (page := await self._log.entries_after(position))
            if len(page) < PAGE:
                return entries
            position = position_of(page[-1])

    async def _knowing(self, id_: str, contents: Contents, tail: list[Any]) -> set[str]:
        """The clusters whose piece, or one of whose later events, may hold the id."""
        # A launch's event does not list its nodes, whose ids are its own and a number.
        ids = list(filter(None, {id_, re.sub(r"-\d+$", "", id_)}))
        fields = [ids_field(name, listed.piece) for name, listed in contents.items()]
        stored = await self._hash_values(self._keys.snapshots, fields)
        hashes, names = id_hashes(ids), set()
        for (name, listed), of_piece in zip(contents.items(), stored, strict=True):
            if listed.piece and of_piece is None:
                raise LogGapError(f"the snapshot at event {listed.piece} has been dropped")
            if any(each in listed.ids or each in (of_piece or b"") for each in hashes):
                names.add(name)
        for packed in (pack(each.encode(errors="replace").decode()) for each in ids):
            names.update(record_of(entry).cluster for entry in tail if packed in entry[1][1])
        return names

    async def _opening(self, mark: SnapshotMark) -> tuple[bytes, Contents | None]:
        fields = (str(mark), contents_field(mark))
        plane, contents = await self._link.call("HMGET", self._keys.snapshots, *fields)
        if plane is None:
            raise LogGapError(f"the snapshot at event {mark.seq} has been dropped")
        plane = decompress(plane, f"the snapshot at event {mark.seq}")
        return plane, decode_contents(contents) if contents else None

    async def _with_clusters(self, plane: bytes, contents: Contents) -> "FetchedSnapshot":
        names = [name for name, listed in contents.items() if listed.piece]
        pieces: dict[str, bytes] = {}
        for start in range(0, len(names), PIECES_A_PAGE):
            page = names[start : start + PIECES_A_PAGE]
            fields = [piece_field(name, contents[name].piece) for name in page]
            found = await self._link.call("HMGET", self._keys.snapshots, *fields)
            if None in found:
                raise LogGapError("a part of the snapshot has been dropped")
            pieces.update(zip(page, found, strict=True))
        seqs = sorted({seq for listed in contents.values() for seq in listed.events})
        return FetchedSnapshot(plane, contents, pieces, await self._log.pick(seqs))


@dataclass
class FetchedSnapshot:
    plane: bytes
    contents: Contents
    pieces: dict[str, bytes]
    entries: dict[int, Any]

    def state(self) -> PlaneState:
        return self._plane_with({name: self._cluster(name) for name in self.contents})

    async def state_in_steps(self) -> PlaneState:
        """A large one takes seconds, in which the process must go on with its other work."""
        clusters = {}
        for name in self.contents:
            clusters[name] = self._cluster(name)
            await checkpoint()
        return self._plane_with(clusters)

    def _plane_with(self, clusters: dict[str, Cluster]) -> PlaneState:
        plane = SNAPSHOT.decode(self.plane)
        return replace(plane, clusters=clusters) if clusters else plane

    def _cluster(self, name: str) -> Cluster:
        # What these events did to the plane is in the snapshot already.
        scratch = PlaneState()
        if piece := self.pieces.get(name):
            scratch.clusters[name] = PIECE.decode(decompress(piece, f"the snapshot of {name}"))
        for seq in self.contents[name].events:
            apply_unmetered(scratch, record_of(self.entries[seq]))
        return scratch.clusters[name]


async def retried(load: Callable[[], Awaitable[T]]) -> T:
    for _ in range(LOAD_ATTEMPTS):
        # The leader may have trimmed meanwhile.
        with suppress(LogGapError):
            return await load()
    raise LogGapError("the log does not continue from its snapshot: were keys deleted or evicted?")
