"""Why the policy decides as it does. Only `reports.wording` turns a reason into English."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple


class Why(Enum):
    def __call__(self, **details: object) -> "Reason":
        return Reason(self, details)

    # A node is not needed.
    UNNEEDED = "unneeded"
    IDLE_TIMEOUT = "idle timeout"
    IDLE_AND = "idle and"
    CANCELLED = "cancelled"
    HOSTS_GONE = "hosts gone"
    GANG_INCOMPLETE = "gang incomplete"
    # A node is above a limit, or in the way.
    DELETED = "deleted"
    TYPE_REMOVED = "type removed"
    OVER_TYPE_MAXIMUM = "over type maximum"
    OVER_CLUSTER_MAXIMUM = "over cluster maximum"
    OVER_LIMIT = "over limit"
    WANTED_UNDER_TYPE_MAXIMUM = "wanted under type maximum"
    WANTED_UNDER_CLUSTER_MAXIMUM = "wanted under cluster maximum"
    WANTED_UNDER_LIMIT = "wanted under limit"
    WANTED_BY_CLUSTER = "wanted by cluster"
    WANTED_BY_GANG = "wanted by gang"
    WANTED_BY_TEAM = "wanted by team"
    WANTED_FOR_FAIR_SHARE = "wanted for fair share"
    STARVING = "starving"
    TEAM = "team"
    ORDERED = "ordered"
    AS_GIVEN = "as given"
    # A node is worth replacing.
    OUTDATED = "outdated"
    TOO_OLD = "too old"
    FITS_CHEAPER = "fits cheaper"
    FITS_OTHERS = "fits others"
    FITS_PREPAID = "fits prepaid"
    FITS_ON = "fits on"
    SAVES = "saves"
    SAVE_TOGETHER = "save together"
    TO_REPLACE = "to replace"
    BEING_REPLACED = "being replaced"
    # A node stays.
    DO_NOT_DISTURB = "do not disturb"
    UNKNOWN_WORK = "unknown work"
    PINNED = "pinned"
    CANNOT_CLOSE = "cannot close"
    LONG_TASK = "long task"
    AWAITS_TASKS = "awaits tasks"
    NOWHERE_TO_GO = "nowhere to go"
    FLOOR_UNMET = "floor unmet"
    MINIMUM_NEEDS_IT = "minimum needs it"
    RESERVATION_NEEDS_IT = "reservation needs it"
    WINDOW_TOO_SHORT = "window too short"
    CHEAPER_UNAVAILABLE = "cheaper unavailable"
    SAVES_ONLY_TOGETHER = "saves only together"
    NO_PREPAID_ROOM = "no prepaid room"
    NOT_REPAID = "not repaid"
    UNDONE_BEFORE = "undone before"
    OPENED = "opened"
    # A replacement ends early.
    BEING_DELETED = "being deleted"
    LEAVING_ANYWAY = "leaving anyway"
    NO_LONGER_WANTED = "no longer wanted"
    WINDOW_CLOSED = "window closed"
    NO_LONGER_SAVES = "no longer saves"
    NO_LONGER_ROOM = "no longer room"
    NOT_BOUGHT = "not bought"
    NOT_JOINED = "not joined"
    STALLED = "stalled"
    # A node is kept, or a type is weighed.
    FOR_REPLACEMENT = "for replacement"
    UNTIL_REPLACED = "until replaced"
    SCHEDULED = "scheduled"
    EXPECTED = "expected"
    SPARE = "spare"
    SPARE_MEANWHILE = "spare meanwhile"
    SPARE_UNMET = "spare unmet"
    BACKS_OFF = "backs off"
    MANY_REFUSED = "many refused"
    LOSES_MACHINES = "loses machines"
    FAILS_TO_JOIN = "fails to join"
    IN_ZONE = "in zone"
    # Verdicts.
    CREDITED = "credited"
    WATCHED = "watched"
    QUEUE_FALLS = "queue falls"
    EXPIRED = "expired"
    HEAD_SILENT = "head silent"
    STUCK = "stuck"
    STUCK_ALONE = "stuck alone"
    DOUBTED = "doubted"
    SOME_TRIALS_LAUNCH = "some trials launch"
    SOME_TRIALS_FIT = "some trials fit"
    GANG_RELEASED = "gang released"
    LABELS_MISSING = "labels missing"
    SIZE_MISMATCH = "size mismatch"


class Reason(NamedTuple):
    why: Why
    details: Mapping[str, object]
    """A value may be another reason."""
