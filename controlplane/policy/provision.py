"""From needs and the market: what a cluster would buy and keep, and then what it does buy."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from controlplane.events import log
from controlplane.model.facts import Footprint
from controlplane.model.lifecycle import IN_FLIGHT, SERVING
from controlplane.planner import plan
from controlplane.planner.problem import Plan, Problem, Purchase
from controlplane.policy import claims
from controlplane.policy.decision import AT_ONCE, Deadlines, Decision
from controlplane.policy.facts import Facts, Grant
from controlplane.policy.limits import SharedLimits, covers
from controlplane.policy.market.cost import CostModel
from controlplane.policy.needs.holds import Hold, find_holds
from controlplane.policy.problem import build_problem, problem_deadlines, without_nodes
from controlplane.policy.reasons import Why
from controlplane.policy.tuning import FEWEST_PENDING, MOST_PENDING, PATIENCE_S, WATCH_S
from controlplane.state.records import Cluster, Node


@dataclass(slots=True)
class Wish:
    costs: CostModel
    whole: Plan
    """For all waiting work."""
    holds: dict[str, Hold]
    problem: Problem
    """Without the work that is held."""
    wanted: Plan
    """For `problem`."""
    needed: dict[str, str]
    """The idle and unjoined nodes that a need is placed on. Held work still keeps its nodes."""
    spare: set[str]
    """Those among them that are only kept spare, and so give way to any waiting work."""
    deadlines: Deadlines = field(default_factory=list)
    blocked_by_idle: Sequence[Purchase] = ()
    """All that it would buy without its needless idle nodes, if that is more than it can now."""
    request: log.QuotaRequest | None = None
    is_delayed: bool = False
    """Whether it cannot buy all of `request` in this turn, however much it is granted."""

    def is_needless(self, node: Node) -> bool:
        return (node.id not in self.needed or node.id in self.spare) and not node.must_leave


def unused_nodes(cluster: Cluster) -> tuple[list[Node], list[Node]]:
    """The nodes that are idle, and those that have not joined."""
    index, idle, pending = cluster.index, [], []
    for node in index.unsteady:
        if node.state == "acknowledged":
            if node.must_leave or node.id in index.idle:
                idle.append(node)
        elif node.state in IN_FLIGHT and not node.failure:
            pending.append(node)
    return idle, pending


def ending_nodes(cluster: Cluster) -> list[Node]:
    """Those that will soon be gone. One that drains with work on it may take any time."""
    if not any(known.leaving for known in cluster.types.values()):
        return []
    index = cluster.index
    return [
        node
        for node in index.unsteady
        if node.state == "terminating"
        or (node.state == "draining" and (node.id in index.idle or node.id not in index.rays))
    ]


def make_wish(facts: Facts) -> Wish:
    cluster, limits, costs = facts.cluster, SharedLimits(facts.state.limits), CostModel(facts)
    problem, whole = costs.plan(build_problem(facts, limits))
    idle, pending = unused_nodes(cluster)
    is_lacking = _is_short(whole) or bool(whole.purchases)
    holds = find_holds(facts, problem) if is_lacking or pending else {}
    keeping = whole
    if facts.is_budget_spent and whole.needed:
        keeping = plan(_without_floors(problem))
    elif pending and (surplus := {k: hold.surplus for k, hold in holds.items() if hold.surplus}):
        keeping = plan(less(problem, surplus))
    kept = _kept_for_moves(facts, idle if whole.purchases or pending else [])
    wish = Wish(
        costs, whole, holds, problem, whole, keeping.needed | kept, keeping.spare - kept.keys()
    )
    if holds and is_lacking:
        held = {key: hold.count for key, hold in holds.items()}
        wish.problem, wish.wanted = costs.plan(less(problem, held))
    wish.deadlines = problem_deadlines(facts) + [hold.until for hold in holds.values()]
    if whole.deferred or wish.wanted.deferred:
        wish.deadlines.append(facts.now + WATCH_S / 5)
    wished = _plan_without_idle_nodes(facts, wish, idle, limits) or wish.wanted
    if wished is not wish.wanted:
        wish.blocked_by_idle = wished.purchases
    if limits.caps and (wished.purchases or _is_short(wished)):
        wish.request = claims.request_for(facts, wish.problem, wished, limits)
        now = _count(_paced(cluster, wish.wanted.purchases)) if facts.may_buy else 0
        wish.is_delayed = wished is not wish.wanted or now < _count(wish.wanted.purchases)
    return wish


def _kept_for_moves(facts: Facts, idle: list[Node]) -> dict[str, str]:
    """Plans leave out a node whose end is near, but a minimum or a floor may still rest on it."""
    near_end = (node for node in idle if node.warning and node.warning.stage == "replacing")
    return {node.id: facts.say(Why.UNTIL_REPLACED()) for node in near_end} | {
        node_id: facts.say(Why.FOR_REPLACEMENT(node=each.nodes[0]))
        for each in facts.cluster.replacements.values()
        for node_id in (*each.bought, *each.kept)
    }


def _is_short(planned: Plan) -> bool:
    return bool(planned.notices) or any(v.verdict == "blocked" for v in planned.verdicts.values())


def _count(purchases: Iterable[Purchase]) -> int:
    return sum(purchase.count for purchase in purchases if not purchase.is_spare)


def less(problem: Problem, counts: Mapping[str, int]) -> Problem:
    requests = [replace(r, count=r.count - counts.get(r.key, 0)) for r in problem.requests]
    return replace(problem, requests=requests)


def _without_floors(problem: Problem) -> Problem:
    offers = [replace(offer, min_nodes=0) for offer in problem.offers]
    requests = [request for request in problem.requests if request.demand.kind != "reservation"]
    return replace(problem, offers=offers, requests=requests, headroom={}, spare=())


def _plan_without_idle_nodes(
    facts: Facts, wish: Wish, idle: list[Node], limits: SharedLimits
) -> Plan | None:
    """Idle nodes that nothing needs may fill a maximum under which waiting work needs room."""
    if not _is_short(wish.wanted):
        return None
    problem, useful = replace(wish.problem, spare=()), dict[str, str]()
    ending, needless = ending_nodes(facts.cluster), list(filter(wish.is_needless, idle))
    needless = _too_small_for_reservations(facts, wish, idle, limits) or needless
    if not (needless or ending):
        return None
    if needless and wish.wanted.unplaced_gangs:
        # A gang that is blocked as a whole would still use some of them.
        roomier = without_nodes(facts, problem, needless + ending, limits)
        useful = plan(replace(roomier, supply=problem.supply)).needed
        needless = [node for node in needless if node.id not in useful]
    wished = plan(without_nodes(facts, problem, needless + ending, limits))
    if _count(wished.purchases) <= _count(wish.wanted.purchases):
        return None
    going = {node.id for node in needless}
    wish.needed = useful | {k: why for k, why in wish.needed.items() if k not in going}
    wish.spare -= useful.keys()
    return wished


def _too_small_for_reservations(
    facts: Facts, wish: Wish, idle: list[Node], limits: SharedLimits
) -> list[Node]:
    """The idle nodes that only blocked reservations keep, if others in their place meet those."""
    cluster, problem, verdicts = facts.cluster, wish.problem, wish.wanted.verdicts
    blocked = {
        r.key: r.count
        for r in problem.requests
        if r.demand.kind == "reservation" and r.count and verdicts[r.key].verdict == "blocked"
    }
    if wish.holds or not (blocked and idle):
        return []
    problem = replace(problem, spare=())
    needed = _kept_for_moves(facts, []) | plan(less(problem, blocked)).needed
    nodes = [node for node in idle if node.id not in needed and not node.must_leave]
    leaving = nodes + ending_nodes(cluster)
    wished = plan(without_nodes(facts, problem, leaving, limits))
    room = {
        key: free + sum(node.facts.footprint.get(key, 0) for node in leaving)
        for key, free in limits.room_beside(facts.state.totals).items()
    }
    if (
        any(wished.verdicts[key].verdict == "blocked" for key in blocked)
        # If the others cannot be bought after all, the same nodes would be bought and ended again.
        or any(facts.state.backoff(cluster, each.node_type) for each in wished.purchases)
        or not covers(room, footprint(cluster, limits, wished.purchases))
    ):
        return []
    for purchase in wished.purchases:
        # Those that would only be bought again stay.
        alike = (n for n in nodes if n.node_type == purchase.node_type)
        staying = [n for n in alike if not cluster.is_outdated(n)][: purchase.count]
        nodes = [node for node in nodes if node not in staying]
    return nodes


def footprint(cluster: Cluster, limits: SharedLimits, purchases: Iterable[Purchase]) -> Footprint:
    return limits.footprint((cluster.types[each.node_type], each.count) for each in purchases)


def buy(facts: Facts, wish: Wish, grant: Grant, decision: Decision) -> Plan:
    """Buys the part of the wish that may be bought now. Returns the plan within the grant."""
    allowed, problem, request = wish.wanted, wish.problem, wish.request
    beyond = claims.beyond_guarantee(facts, request, grant)
    taken = footprint(facts.cluster, grant.limits, allowed.purchases)
    goes_beyond = any(limit.lacks_for(allowed.purchases) > 0 for limit in beyond)
    if goes_beyond or not covers(grant.allowance, taken):
        allowed = plan(replace(problem, limits=[problem.limits[0], *grant.planner_limits, *beyond]))
    bought = _paced(facts.cluster, allowed.purchases) if facts.may_buy else []
    decision.buys += [
        each for purchase in bought for each in wish.costs.in_zones(purchase, problem)
    ]
    if request and _count(bought):
        if allowed is wish.wanted and not wish.is_delayed:
            request = None
        else:
            request = claims.rest_of(request, grant.counts, facts.now, is_spent=not wish.is_delayed)
            # Only a new plan can say exactly what is still wanted.
            decision.deadlines.append(AT_ONCE)
    ask(facts, request, decision)
    gangs = (lot for lot in request.lots if lot.gang) if request else ()
    decision.deadlines += facts.upcoming(lot.since + PATIENCE_S for lot in gangs)
    return allowed


def ask(facts: Facts, request: log.QuotaRequest | None, decision: Decision) -> None:
    """A request that is not met stands until the cluster's next turn."""
    if request != facts.cluster.claim:
        decision.events.append(log.ShareClaimed(claim=request))


def _paced(cluster: Cluster, purchases: list[Purchase]) -> list[Purchase]:
    """Cuts purchases down to `upscaling_speed`. Minimums, gangs and reservations are exempt."""
    if not purchases:
        return []
    states = Counter(node.state for node in cluster.index.unsteady)
    states["acknowledged"] += len(cluster.index.steady)
    pending = sum(states[state] for state in IN_FLIGHT)
    room = hard_room = MOST_PENDING - pending
    if (speed := cluster.spec.upscaling_speed) is not None:
        # An empty cluster still has its head, or no speed could take it past the fewest allowed.
        running = max(1, sum(states[state] for state in SERVING))
        room = max(FEWEST_PENDING, ceil(min(speed * running, hard_room))) - pending
    held = cluster.by_family({name: t.nodes - t.leaving for name, t in cluster.types.items()})
    allowed = []
    for purchase in purchases:
        family = cluster.family(name := purchase.node_type)
        lacking = cluster.types[family].declared.min_workers - held[family]
        below_minimum = ceil(lacking / cluster.types[name].declared.share)
        count = min(purchase.count, max(room, below_minimum, purchase.unpaced), hard_room)
        if count > 0:
            allowed.append(replace(purchase, count=count))
            room -= count
            hard_room -= count
    return allowed
