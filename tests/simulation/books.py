"""What the referee remembers of a run, and the questions that its checks share."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from math import inf
from zoneinfo import ZoneInfo

from cronsim import CronSim
from tidegate.simulation import faults
from tidegate.simulation.leader import TAKEOVER_S

from controlplane.events import log
from controlplane.model.cluster import PlaneLimits
from controlplane.model.machine import Interruption
from controlplane.model.resources import BYTE_RESOURCES
from tests.simulation.capacity import Size

REPORT_AGE_S = 1.5
"""The oldest that the leader's picture of a cluster can be while nothing delays messages."""
FRESH_S = 6
SILENT_S = 10
TASK_MARGIN_S = 20
POOL_DRAIN_S = 600
BLOCK_ENDS_EARLY_S = 1800


class Violation(AssertionError):
    def __init__(self, invariant, at, text):
        super().__init__(f"{invariant}: at {at:.2f} s, {text}")
        self.invariant = invariant


@dataclass
class Intent:
    cluster: str
    event: log.LaunchRequested
    at: float
    size: Size
    """Of the machines that its type's definition made at that time."""
    calls: list = field(default_factory=list)
    reported: set = field(default_factory=set)
    closed: bool = False
    given_up: bool = False
    """It was cancelled or has failed, although its answer may be yet to come."""
    forgotten: bool = False
    """A lost tail took the launch or its claim, so it may overbuy."""

    @property
    def made(self):
        return [machine for call in self.calls for machine in call.made]


class Books:
    def __init__(self, world):
        self.world = world
        self.clock = world.clock
        self.intents = {}
        self.replacements = {name: {} for name in world.sites}
        self.tally = Counter()
        """What was allowed but is worth counting, and how often each check applied."""
        self._machines = {}
        self._known_at = {}
        self._specs = defaultdict(list)
        self._limits = [(-1e9, PlaneLimits())]
        self._launched = set()
        self._forced = set()
        self._deleted = set()
        self._named_by_operator = set()
        self._deadlines = {}
        self._failed_at = {}
        """When a launch of each type last failed, in any cluster."""
        self._emptying = {}
        """The machines that a replacement drained while they were busy, and when."""
        self._drains = {}
        """The machines that the plane is draining or ending, and since when."""
        self._dismissed = set()
        self._told_to_end = set()
        self._leaving = set()
        self._called_gone = set()
        self._drained_at = defaultdict(lambda: -1e9)

    def require(self, holds, invariant, text):
        if not holds:
            raise Violation(invariant, self.clock.now, text)

    def _spec(self, name):
        return self._specs[name][-1][1]

    def _lately(self, schedule, kinds, seconds):
        now = self.clock.now
        found = [fault for kind in kinds for fault in schedule.every(kind) if fault.at <= now]
        return [f for f in found if now < (f.at if f.kind == "lost_tail" else f.end) + seconds]

    def _accountable(self, site):
        """All that runs, but for machines that turned up after their launch was given up."""
        for machine in site.cloud.live.values():
            intent = self.intents.get(machine.launch_id)
            late = intent and intent.closed and machine.id not in intent.reported
            if machine.plane_id and not late and not (intent and intent.forgotten):
                yield machine

    def _unanswered(self, site):
        """The launches that are open and have made no machine yet."""
        for intent in self.intents.values():
            if intent.cluster == site.name and not (
                intent.closed or intent.forgotten or intent.made
            ):
                yield intent

    def _held(self, site, leaving=True):
        """The type and size of each node, from its request until the log says that it is gone."""
        for machine in site.cloud.machines.values():
            ours = machine.plane_id and machine.id not in self._called_gone
            if ours and (leaving or machine.id not in self._leaving):
                yield machine.node_type, Size.of_machine(machine)
        for intent in self._unanswered(site):
            if leaving or not intent.given_up:
                yield from [(intent.event.node_type, intent.size)] * intent.event.count

    def _most_held(self, site):
        """The type and size of every node that the plane may still count."""
        machines = (m for m in site.cloud.machines.values() if m.plane_id)
        held = [
            (m.node_type, Size.of_machine(m)) for m in machines if m.id not in self._called_gone
        ]
        for intent in self.intents.values():
            if intent.cluster == site.name and not intent.closed:
                unmade = intent.event.count - len(intent.made)
                held += [(intent.event.node_type, intent.size)] * unmade
        return held

    def _team(self, site):
        return self._spec(site.name).team if self._specs[site.name] else None

    def _sites_of(self, team):
        return [site for site in self.world.sites.values() if self._team(site) == team]

    def _most_of_team(self, team, resource):
        held = (size for site in self._sites_of(team) for _, size in self._most_held(site))
        return sum(size.takes(resource) for size in held)

    def _least_of_team(self, team, resource):
        known = set(self._machines.values())
        return sum(
            Size.of_machine(machine).takes(resource)
            for site in self._sites_of(team)
            for machine in site.cloud.live.values()
            if machine in known and machine.id not in self._leaving
        )

    def _covered(self, team, size):
        """The team's guarantees that such a node counts against. A scarce device counts alone."""
        limits = self._limits[-1][1]
        guaranteed = limits.teams[team].guaranteed if team in limits.teams else {}
        named = {*limits.resources, *(k for each in limits.teams.values() for k in each.guaranteed)}
        scarce = {name for name in named - {"CPU", *BYTE_RESOURCES} if size.takes(name)}
        counted = scarce or {name for name in guaranteed if size.takes(name)}
        return {name: guaranteed[name] for name in counted} if counted <= guaranteed.keys() else {}

    def _report_age_s(self, site):
        return FRESH_S + REPORT_AGE_S if self._disturbed(site) else REPORT_AGE_S

    def _blind_s(self, site):
        """How long ago the leader's report may have been read from Ray."""
        late = self._lately(self.world.faults, (faults.LateMessages,), 15)
        return self._report_age_s(site) + max((fault.seconds for fault in late), default=0)

    def _commit_delay_s(self, site):
        """A stalled leader commits what it decided up to a takeover's time ago."""
        return TAKEOVER_S * bool(self._disturbed(site))

    def _disturbed(self, site):
        delays = (faults.LateMessages, faults.Crash, faults.Stall, faults.LostTail)
        return self._lately(self.world.faults, delays, 15) or self._lately(
            site.faults, (faults.HeadDown, faults.Stuck), 15
        )

    def _is_warned(self, site, machine):
        """A time limit is known from the start, and asks for a drain only near its end."""
        if not self._warnings(site, machine):
            return False
        tasks = (job.work.timing for job in site.jobs if job.demand.kind == "task")
        lengths = [each.runs_for for each in tasks if each.runs_for is not None]
        # The last tasks that it takes must have time to end, however much their lengths vary.
        task_s = lengths and 1.1 * max(lengths) + 3 * (max(lengths) - min(lengths)) + TASK_MARGIN_S
        return any(
            each.drain_s is None
            or self.clock.timestamp >= each.ends_at - max(each.drain_s, task_s or 0) - 0.01
            for each in self._warnings(site, machine)
        )

    def _warnings(self, site, machine):
        """The cloud's own, and the ends of the prepaid pools that the machine could be in."""
        if not (pools := self._limits[-1][1].prepaid) or not self._specs[site.name]:
            return machine.warnings
        spec = self._spec(site.name)
        ends = (
            pool.until - BLOCK_ENDS_EARLY_S * spec.node_types[machine.node_type].is_reserved
            for pool in pools.values()
            if pool.until and machine.node_type in spec.covered_by(pool)
        )
        limit = partial(Interruption, machine_id=machine.id, reason="", drain_s=POOL_DRAIN_S)
        return [*machine.warnings, *(limit(ends_at=at) for at in ends)]

    def is_deleted(self, site):
        """Applying a file again brings a deleted cluster back."""
        applied_at = max((at for at, _ in site.script.changes), default=-1)
        return any(each.do == "delete" and each.at >= applied_at for each in site.script.commands)

    def _may_end_anything(self, site, machine_id):
        gone = any(f.gone and f.at <= self.clock.now for f in site.faults.every(faults.HeadDown))
        # The plane counts from 1970, where a float cannot hold less than a microsecond.
        is_overdue = self.clock.now + 1e-6 >= self._deadlines.get(machine_id, inf)
        return gone or is_overdue or site.name in self._forced or machine_id in self._forced


def hosts_of(site, machine):
    """Its live Ray nodes."""
    return list(filter(None, (site.ray.live.get(each.instance_id) for each in machine.raylets)))


def is_open(window, start, end):
    """Whether a window or a schedule is open at some moment between two timestamps."""
    earliest = datetime.fromtimestamp(start - window.duration_s, ZoneInfo(window.timezone))
    opening = next(CronSim(window.cron, earliest), None)
    return opening is not None and opening.timestamp() <= end


def in_force(history, since):
    """The values that have held at some moment from `since` on."""
    earlier = [value for at, value in history if at < since]
    return earlier[-1:] + [value for at, value in history if at >= since]
