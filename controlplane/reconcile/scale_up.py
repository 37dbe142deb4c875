"""Plans what the cluster should have, and launches the part of it that may be bought now."""

from collections import Counter
from dataclasses import dataclass, replace
from math import ceil

from controlplane.events import log
from controlplane.model.lifecycle import IN_FLIGHT, SERVING
from controlplane.planner import plan
from controlplane.planner.problem import Plan, Problem, Purchase
from controlplane.reconcile.launches import request_launch
from controlplane.reconcile.restraint import Hold, find_holds
from controlplane.reconcile.sharing import GANG_PATIENCE_S, Caps, covers
from controlplane.reconcile.turn import Turn
from controlplane.state.census import Census

FEWEST_PENDING_ALLOWED = 5
MOST_PENDING_ALLOWED = 10_000


@dataclass(slots=True)
class Outlook:
    whole: Plan
    """For all waiting work. It alone says which nodes are needed, so a hold never ends one."""
    holds: dict[str, Hold]
    allowed: Plan
    """For the work that is not held, within the cluster's share of the plane's limits."""
    claim: log.Claim | None = None
    """All that it wants, if that is more than its share."""


def look_ahead(turn: Turn, census: Census, problem: Problem, caps: Caps) -> Outlook:
    whole = allowed = plan(problem)
    is_short = whole.purchases or any(v.verdict == "blocked" for v in whole.verdicts.values())
    holds = find_holds(turn, census, problem) if is_short else {}
    if holds:
        requests = [
            replace(request, count=request.count - holds[request.key].count)
            if request.key in holds
            else request
            for request in problem.requests
        ]
        problem = replace(problem, requests=requests)
        allowed = plan(problem)
    if not (caps.caps and allowed.purchases):
        return Outlook(whole, holds, allowed)
    claim = _claim(turn, problem, allowed.purchases, caps)
    # Clusters that ask in the same step all state their claims before any of them buys.
    even_part = {key: room / (1 + turn.rivals) for key, room in caps.free.items()}
    turn.yielded = turn.rivals > 0 and not covers(even_part, claim.total)
    allowance = caps.allowance(turn.cluster, claim, turn.now)
    if covers(allowance, claim.total):
        return Outlook(whole, holds, allowed, claim if turn.yielded else None)
    limits = [problem.limits[0], *caps.limits(turn.cluster, allowance)]
    return Outlook(whole, holds, plan(replace(problem, limits=limits)), claim)


def _claim(turn: Turn, problem: Problem, purchases: list[Purchase], caps: Caps) -> log.Claim:
    cluster = turn.cluster
    gangs = {r.key: r.count for r in problem.requests if r.count and len(r.demand.parts) > 1}
    gang = next((key for purchase in purchases for key in purchase.serves if key in gangs), None)
    step = [
        (cluster.types[purchase.node_type], ceil(purchase.count / gangs[gang]))
        for purchase in purchases
        if gang is not None and gang in purchase.serves
    ]
    gang_since = None
    holds_a_part = any(host.idle and host.node for host in problem.supply)
    if step and sum(count for _, count in step) + holds_a_part > 1:
        earlier = cluster.claim.gang_since if cluster.claim else None
        gang_since = turn.now if earlier is None else earlier
    return log.Claim(
        total=caps.footprint((cluster.types[p.node_type], p.count) for p in purchases),
        step=caps.footprint(step or [(cluster.types[purchases[0].node_type], 1)]),
        gang_since=gang_since,
    )


def buy(turn: Turn, outlook: Outlook, caps: Caps) -> None:
    cluster, claim = turn.cluster, outlook.claim
    purchases = outlook.allowed.purchases if turn.may_act and not turn.yielded else []
    bought = []
    for purchase, count in _paced(turn, purchases):
        request_launch(turn, purchase, count)
        bought.append((cluster.types[purchase.node_type], count))
    if claim and bought:
        spent = caps.footprint(bought)
        claim = log.Claim(
            total={key: max(0, amount - spent[key]) for key, amount in claim.total.items()},
            step=claim.step,
            gang_since=claim.gang_since
            and (turn.now if covers(spent, claim.step) else claim.gang_since),
        )
    if claim and claim.gang_since is not None:
        turn.is_due(claim.gang_since + GANG_PATIENCE_S)
    set_claim(turn, claim)


def set_claim(turn: Turn, claim: log.Claim | None) -> None:
    if claim != turn.cluster.claim:
        turn.emit(log.ShareClaimed(claim=claim))


def _paced(turn: Turn, purchases: list[Purchase]) -> list[tuple[Purchase, int]]:
    """Cuts purchases down to `upscaling_speed`, from which minimums are exempt."""
    if not purchases:
        return []
    cluster = turn.cluster
    states = Counter(node.state for node in cluster.nodes.values())
    pending = sum(states[state] for state in IN_FLIGHT)
    room = hard_room = MOST_PENDING_ALLOWED - pending
    if (speed := cluster.spec.upscaling_speed) is not None:
        # An empty cluster still has its head, or no speed could take it past the fewest allowed.
        running = max(1, sum(states[state] for state in SERVING))
        room = max(FEWEST_PENDING_ALLOWED, ceil(min(speed * running, hard_room))) - pending
    below_minimum = {
        name: known.declared.min_workers - known.nodes + known.leaving
        for name, known in cluster.types.items()
    }
    paced = []
    for purchase in purchases:
        count = min(purchase.count, max(room, below_minimum[purchase.node_type]), hard_room)
        if count > 0:
            paced.append((purchase, count))
            below_minimum[purchase.node_type] -= count
            room -= count
            hard_room -= count
    return paced
