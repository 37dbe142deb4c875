"""Puts the policy's reasons into words. Nothing reads the words back, so they can change freely."""

from string import Formatter
from typing import Any

from controlplane.model.resources import format_resources
from controlplane.policy.reasons import Reason, Why
from controlplane.reports.phrases import duration, some

_WAITING = "waiting work needs another node under"
_SEEMS_TO_FIT = "it seems to fit a running node, yet Ray does not place it"
_TAKE_TURNS = "some of its trials, and the others will take turns, because {obstacle}"
_PERIODS = {3600: "hour", 86_400: "day", 7 * 86_400: "week"}

WORDS = {
    Why.UNNEEDED: "the work that it was bought for no longer waits",
    Why.IDLE_TIMEOUT: "it has been idle for its timeout of {seconds:g} s",
    Why.IDLE_AND: "it is idle, and {reason}",
    Why.CANCELLED: "it was cancelled: {reason}",
    Why.HOSTS_GONE: "some of its hosts are gone",
    Why.GANG_INCOMPLETE: "the rest of the placement group that it was kept for cannot be bought",
    Why.DELETED: "{by} deleted the cluster",
    Why.TYPE_REMOVED: "the type {name} is no longer in the cluster's file",
    Why.OVER_TYPE_MAXIMUM: "the type {name} is above its max_workers ({most})",
    Why.OVER_CLUSTER_MAXIMUM: "the cluster is above its max_workers ({most})",
    Why.OVER_LIMIT: "{limit} is exceeded",
    Why.WANTED_UNDER_TYPE_MAXIMUM: f"{_WAITING} the max_workers of {{name}}",
    Why.WANTED_UNDER_CLUSTER_MAXIMUM: f"{_WAITING} the cluster's max_workers ({{most}})",
    Why.WANTED_UNDER_LIMIT: f"{_WAITING} {{limit}}",
    Why.WANTED_BY_CLUSTER: "{cluster} is waiting under {limit}",
    Why.WANTED_BY_GANG: "a placement group of {cluster} has waited longer under {limit}",
    Why.WANTED_BY_TEAM: "the team {team} needs the resources that it is guaranteed",
    Why.WANTED_FOR_FAIR_SHARE: "{cluster} has waited long for its fair share of the plane's limits",
    Why.STARVING: "the demand {demand} has waited long for a node that max_workers has no room for",
    Why.TEAM: "the team {team}",
    Why.ORDERED: "{by} asked for it to be drained",
    Why.AS_GIVEN: "{text}",
    Why.OUTDATED: "it was made from an older definition of its type",
    Why.TOO_OLD: "it is older than max_age_s ({seconds:duration})",
    Why.FITS_CHEAPER: "its work fits on cheaper nodes",
    Why.FITS_OTHERS: "its work fits on the other nodes",
    Why.FITS_PREPAID: "its work fits on prepaid machines",
    Why.FITS_ON: "its work fits on {nodes:counts}",
    Why.SAVES: "{reason}, which saves {hourly:.3g} an hour",
    Why.SAVE_TOGETHER: "{reason}, and replacing all {nodes} nodes saves {hourly:.3g} an hour",
    Why.TO_REPLACE: "to replace {nodes:first}: {reason}",
    Why.BEING_REPLACED: "it is being replaced: {reason}",
    Why.DO_NOT_DISTURB: "its type, {name}, is marked do_not_disturb",
    Why.UNKNOWN_WORK: "Tidegate cannot tell what runs on it",
    Why.PINNED: "it has {pins:some}",
    Why.CANNOT_CLOSE: "it runs tasks, and this release of Ray cannot close a node to them",
    Why.LONG_TASK: "it has a task that has run for more than {seconds:duration}",
    Why.AWAITS_TASKS: "its tasks cannot move, and no new ones have followed them",
    Why.NOWHERE_TO_GO: "its work has nowhere to go: {obstacle}",
    Why.FLOOR_UNMET: "without it, {notice}",
    Why.MINIMUM_NEEDS_IT: "min_workers ({least}) of {name} needs it",
    Why.RESERVATION_NEEDS_IT: "the reservation {demand} needs it",
    Why.WINDOW_TOO_SHORT: "the disruption window would close before its replacement had joined",
    Why.CHEAPER_UNAVAILABLE: "the cheaper nodes cannot be bought now: {obstacle}",
    Why.SAVES_ONLY_TOGETHER: "it saves only together with more nodes than the limits allow",
    Why.NO_PREPAID_ROOM: "the prepaid machines have no room for it now",
    Why.NOT_REPAID: "the saving would not yet repay the move",
    Why.UNDONE_BEFORE: "the same move was made lately, and the cluster came back to this",
    Why.OPENED: "it was opened again for work that had nowhere else to go",
    Why.BEING_DELETED: "the cluster is being deleted",
    Why.LEAVING_ANYWAY: "the nodes are leaving anyway",
    Why.NO_LONGER_WANTED: "the cluster's file no longer asks for it",
    Why.WINDOW_CLOSED: "the disruption window closed before there was room",
    Why.NO_LONGER_SAVES: "the move would no longer save money",
    Why.NO_LONGER_ROOM: "there was no longer room for its work",
    Why.NOT_BOUGHT: "its replacement could not be bought: {obstacle}",
    Why.NOT_JOINED: "its replacement failed: {obstacle}",
    Why.STALLED: "its drain had not finished after {seconds:duration}",
    Why.FOR_REPLACEMENT: "the work of {node}, which is being replaced",
    Why.UNTIL_REPLACED: "the time until its replacement has joined",
    Why.SCHEDULED: "the schedule {schedule} asks for {resources:resources}",
    Why.EXPECTED: "this work has come back every {period_s:period}, and is expected again",
    Why.SPARE: (
        "spare capacity: a rise in load or a loss of machines is expected to need more "
        "{resource} within one boot {chance:.0%} of the time"
    ),
    Why.SPARE_MEANWHILE: "spare capacity while {node} is being replaced",
    Why.SPARE_UNMET: "there would be less spare capacity than is worth keeping",
    Why.BACKS_OFF: "it is backing off after a failed launch: {obstacle}",
    Why.MANY_REFUSED: "many of the type's alternatives have just been refused",
    Why.LOSES_MACHINES: (
        "{zone:zone}it loses {rate:.2g} of its machines an hour, so with the boots, lost work and "
        "delay it counts as {counted:.3g} an hour and not {price:.3g}"
    ),
    Why.FAILS_TO_JOIN: (
        "{zone:zone}about {share:.0%} of its launches never join, so with that wait it counts as "
        "{counted:.3g} an hour and not {price:.3g}"
    ),
    Why.IN_ZONE: "{reason}, in {zone}",
    Why.CREDITED: "it has probably started already, and Ray's queue has not caught up yet",
    Why.WATCHED: (
        "running nodes may soon have room, so it is watched for {seconds:g} s before a launch"
    ),
    Why.QUEUE_FALLS: (
        "its queue is falling fast enough to be gone before a new node could boot and be of use"
    ),
    Why.EXPIRED: "it is older than the reservation expiry, and no longer keeps nodes",
    Why.HEAD_SILENT: "the head is silent, so nothing is launched: {silence}",
    Why.STUCK: f"{_SEEMS_TO_FIT}, and a new node did not help",
    Why.STUCK_ALONE: f"{_SEEMS_TO_FIT}, and no type could host it",
    Why.DOUBTED: f"{_SEEMS_TO_FIT}; {{reason}}",
    Why.SOME_TRIALS_LAUNCH: f"new nodes are on their way for {_TAKE_TURNS}",
    Why.SOME_TRIALS_FIT: f"the cluster has room for {_TAKE_TURNS}",
    Why.GANG_RELEASED: (
        "{obstacle}; the nodes that it had were given back after gang_hold_s "
        "({seconds:duration}), and it will be tried again"
    ),
    Why.LABELS_MISSING: "{mismatch}; fix its start commands or labels, or run `tidegate retry`",
    Why.SIZE_MISMATCH: "{reason} ({mismatch}; if that has been fixed, run `tidegate retry`)",
}

_FORMS: dict[str, Any] = {
    "duration": duration,
    "resources": format_resources,
    "some": some,
    "period": _PERIODS.get,
    "zone": lambda zone: zone and f"in {zone} ",
    "counts": lambda counts: ", ".join(f"{count} × {name}" for name, count in counts.items()),
    "first": lambda names: names[0] + f" and {len(names) - 1} more" * (len(names) > 1),
}


class _Wording(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, Reason):
            return say(value)
        form = _FORMS.get(format_spec)
        return str(form(value)) if form else format(value, format_spec)


def say(reason: Reason) -> str:
    words = WORDS[reason.why]
    return _Wording().vformat(words, (), reason.details) if reason.details else words
