"""What the planner is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from controlplane.model.demand import Consideration, Demand, Verdict

_ABOVE_ANY_PRIORITY = 2**33


@dataclass(slots=True)
class Offer:
    """A node type that could be bought. Counts and the price are per node of `hosts` hosts."""

    name: str
    resources: Mapping[str, float]
    """Of one host, with what was learned from real nodes already merged in."""
    max_nodes: int
    labels: Mapping[str, str] = field(default_factory=dict)
    hosts: int = 1
    min_nodes: int = 0
    existing: int = 0
    """Nodes that count against `max_nodes`, including those that supply nothing."""
    hourly_cost: float | None = None
    priority: int = 0
    failures: int = 0
    """Recent ones. They send it behind every type with fewer, whatever the priorities."""
    spot: bool = False
    measured: bool = False
    """A node has joined. Until then undeclared memory is unknown, as is all of an empty type."""
    unavailable: str | None = None
    """Why it cannot be bought for now, such as a back-off."""
    backs_off: bool = False
    """Whether a failed launch is the only reason for that."""
    overhead: float = 1
    """What the waiting work really pays for a node, as a multiple of its price."""
    discount: float = 1
    """The price of its best zone, as a share of `hourly_cost`."""
    risk: float = 1
    """What losses and failed launches multiply that by, for any node that is not spare."""
    note: str = ""
    """Says why."""
    family: Mapping[str, float] = field(default_factory=dict)
    """The other types that can meet `min_nodes`, and what a node of each counts as."""
    is_alternative: bool = False
    """There are many such types, so only a few of those that lose are given a reason."""
    is_prepaid: bool = False
    """Whether one of the problem's `pools` has room for it."""

    @property
    def rank(self) -> int:
        """A higher one is used first."""
        return self.priority - _ABOVE_ANY_PRIORITY * self.failures


@dataclass(slots=True)
class Supply:
    """One host that runs or is on its way."""

    id: str
    """Its Ray node id once it has joined, which is what `Demand.avoid_nodes` names."""
    total: Mapping[str, float]
    free: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    node: str | None = None
    """The node that it is a host of; None for the head and for machines that are not ours."""
    node_type: str | None = None
    joined: bool = True
    idle: bool = False
    takes_gangs: bool = True
    """False on a replica that has lost a host."""
    hosts: int = 1
    """How many it stands for. It is above 1 only in `Problem.busy`."""


@dataclass(slots=True)
class Request:
    """`count` requests of `demand`'s shape that wait; `demand.count` is not used."""

    key: str
    demand: Demand
    count: int


@dataclass(slots=True)
class Limit:
    """A bound on a weighted sum of nodes: `max_workers`, a resource, or cost an hour."""

    label: str
    """As the user would name it, such as `the cluster's max_workers (20)`."""
    weights: Mapping[str, float]
    """What one node of each type takes; a type that is left out takes nothing."""
    room: float
    """What may be added now. Work that needs more is blocked."""
    ceiling: float
    """What an empty cluster could have. One request that needs more is infeasible."""
    is_shared: bool = False
    """Whether other clusters draw on it too."""
    kept: float = 0
    """Free room beyond `room`, which the cluster `kept_for` is to have."""
    kept_for: str = ""

    def lacks_for(self, purchases: Sequence["Purchase"]) -> float:
        """How much more room they need than there is. It is negative if some would be left."""
        return sum(self.weights.get(p.node_type, 0) * p.count for p in purchases) - self.room


@dataclass(slots=True)
class Problem:
    offers: Sequence[Offer]
    requests: Sequence[Request]
    supply: Sequence[Supply] = ()
    """Earlier hosts are kept first. Those on their way stand in the order of their purchase."""
    limits: Sequence[Limit] = ()
    headroom: Mapping[str, float] = field(default_factory=dict)
    """Resources to keep free once every request is placed."""
    headroom_shape: Demand | None = None
    """As much of the headroom as this makes up must be free in pieces of its size."""
    spare: Sequence[Request] = ()
    """Room that is worth keeping free. It is placed last, and nothing is said if it cannot be."""
    busy: Sequence[Supply] = ()
    """Further supply: nodes of one host that stay in any case, with those that are alike as one."""
    turn: int = 0
    """Chooses which requests are planned, if there are too many unlike ones for one plan."""
    is_estimate: bool = False
    """Nothing will be bought from it, so the quick, tight packing will do, without its reasons."""
    type_limits: Sequence[Limit] = ()
    """Further limits that bind only some types, such as a maximum that alternatives share."""
    pools: Sequence[Limit] = ()
    """Nodes that are paid for already. They are used first, and more may be bought beyond them."""


@dataclass(slots=True)
class Purchase:
    node_type: str
    count: int
    serves: tuple[str, ...]
    """Keys of requests, the main one first; empty for a minimum or headroom."""
    reason: str
    considered: tuple[Consideration, ...] = ()
    unpaced: int = 0
    """How many of the nodes are for reservations, or for gangs that span nodes."""
    is_spare: bool = False


@dataclass(slots=True)
class GangPurchase:
    """The part of a plan's purchases that holds `count` gangs of one shape."""

    demand: Demand
    count: int
    nodes: dict[str, int]
    spans_nodes: bool
    """Whether a gang lies on several nodes, counting those that it already has."""


@dataclass(slots=True)
class Plan:
    purchases: list[Purchase] = field(default_factory=list)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """For every request, as things stand once the purchases are issued.

    Reasons avoid counts that change with the queue, because each change is logged.
    """
    needed: dict[str, str] = field(default_factory=dict)
    """Idle or unjoined nodes that must stay, each with what needs it: `demand etl`."""
    kept_for: dict[str, str] = field(default_factory=dict)
    """The shape of that demand, for those that a demand needs."""
    spare: set[str] = field(default_factory=set)
    """Those that are only kept spare."""
    placed: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By request: how many have room, and how many of those on nodes that have joined."""
    unmet: dict[tuple[str, str], str] = field(default_factory=dict)
    """By the setting and its type or resource: why a minimum or headroom cannot be met."""
    gangs: list[GangPurchase] = field(default_factory=list)
    deferred: set[str] = field(default_factory=set)
    """The keys of the requests that are left for a plan with another `turn`."""
    unplaced_gangs: list[Request] = field(default_factory=list)
    """Blocked requests for gangs of a shape of which not even one can be placed."""

    @property
    def notices(self) -> list[str]:
        return list(self.unmet.values())
