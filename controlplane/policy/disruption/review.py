"""Asks the causes that replace nodes, and starts the replacement that the budget allows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from math import inf

from controlplane.events import log
from controlplane.events.log import Prospect
from controlplane.policy.decision import AT_ONCE, Review
from controlplane.policy.disruption import obstacles
from controlplane.policy.disruption.moves import (
    Move,
    between_tasks_until,
    offered_again_at,
    retry_at,
    roll_resumes_at,
)
from controlplane.policy.disruption.scene import Candidate, Scene
from controlplane.policy.disruption.table import CAUSES
from controlplane.policy.reasons import Reason, Why
from controlplane.policy.tuning import BLINK_S, LULL_S, MOST_TRIALS, NOISE, PATIENCE_S
from controlplane.state.records import Node

_Batch = tuple[str, Candidate, list[Node], list[Node]]
"""A cause, its candidate, the nodes to replace now, and those that are ready to follow."""


def review(scene: Scene) -> None:
    decision, earlier = scene.decision, scene.cluster.prospects
    if decision.buys or decision.moves or AT_ONCE in decision.deadlines:
        # The cluster is about to change, so the review stays due.
        decision.deadlines.append(scene.now + 1)
        return
    prospects: dict[str, Prospect] = {}
    batches: list[_Batch] = []
    for cause, rule in CAUSES.items():
        for candidate in rule.find(scene) if rule.replaces_while else ():
            for node in candidate.nodes:
                since = earlier[node.id].since if node.id in earlier else scene.now
                plain = Prospect(cause=cause, reason=scene.facts.say(candidate.reason), since=since)
                prospects[node.id] = candidate.prospects.get(node.id, plain)
                scene.taken.add(node.id)
            batches += _batches(scene, cause, candidate)
    has_started = _may_start(scene) and _start_one(scene, batches, prospects)
    _log_prospects(scene, prospects)
    next_at = min(scene.facts.upcoming(_timers(scene, prospects)), default=inf)
    decision.review = Review(scene.now if has_started else next_at, scene.is_search_complete)
    decision.deadlines += [AT_ONCE] * has_started


def _batches(scene: Scene, cause: str, candidate: Candidate) -> Iterator[_Batch]:
    """As many of its nodes as the budget allows, and then one of each type on its own."""
    scene.wake_at += candidate.ready_at.values()
    ready = [
        node
        for node in candidate.nodes
        if scene.now >= candidate.ready_at.get(node.id, candidate.at)
        if not obstacles.is_put_off(node, scene.now)
        if not obstacles.why_it_stays(scene.cluster, node, scene.now)
    ]
    # Objects pin a node only once they have stayed a while, and by then its successor is paid for.
    rays = scene.cluster.index.rays
    if storing := [n for n in ready if any(ray.holds_objects for ray in rays.get(n.id, ()))]:
        ready = [node for node in ready if node not in storing]
        scene.wake_at.append(scene.now + BLINK_S)
    room = max(1, obstacles.budget_left(scene.cluster))
    if ready:
        yield cause, candidate, ready[:room], ready[room:]
    for node in {node.node_type: node for node in reversed(ready)}.values():
        if ready[:room] != [node]:
            yield cause, candidate, [node], []


def _may_start(scene: Scene) -> bool:
    cluster = scene.cluster
    # A replica and its successor both hold room for a while, which would mislead a plan.
    drained = (
        key for each in cluster.replacements.values() if each.drained_at for key in each.nodes
    )
    rays = (ray for key in drained for ray in cluster.index.rays.get(key, ()))
    return (
        scene.facts.may_buy
        and not (scene.wish and scene.wish.wanted.purchases)
        and not any(ray.work and ray.work.replicas for ray in rays)
        and obstacles.is_window_open(cluster, scene.now)
        and obstacles.budget_left(cluster) > 0
    )


def _start_one(scene: Scene, batches: list[_Batch], prospects: dict[str, Prospect]) -> bool:
    """Notes in `prospects` what stands in the way of those that it tries in vain."""
    # The first are tried every time, and the others in turn.
    first, rest = batches[: MOST_TRIALS // 6], batches[MOST_TRIALS // 6 :]
    turn = scene.facts.memory.reviews % max(1, len(rest))
    for cause, candidate, nodes, later in first + (rest[turn:] + rest[:turn])[: len(first)]:
        move, details = _simulate(scene, cause, candidate, nodes, later)
        if obstacle := move.obstacle or _objection(scene, move):
            update = {"obstacle": scene.facts.say(obstacle)}
            prospects |= {n.id: prospects[n.id].model_copy(update=update) for n in nodes}
        else:
            _start(scene, cause, candidate.reason, move, details)
            return True
    return False


def _simulate(
    scene: Scene, cause: str, candidate: Candidate, nodes: list[Node], later: list[Node]
) -> tuple[Move, dict[str, object]]:
    """The move, and the fields of its event that say how it differs from a plain one."""
    planner, limits = scene.planner, scene.grant.planner_limits

    def judged(group: list[Node]) -> Move:
        move = planner.now(group, limits, cause)
        return replace(move, obstacle=move.obstacle or candidate.objection(move))

    move = judged(nodes)
    if cause == "cost" and not move.obstacle and (fewer := _not_bought_back(move)):
        smaller = judged(fewer)
        if not smaller.obstacle and smaller.saving >= (1 - NOISE) * move.saving:
            return smaller, {}
    whole = judged(nodes + later) if move.obstacle and later else move
    larger = {each.node_type for each in whole.purchases} - {node.node_type for node in nodes}
    if move.obstacle and larger and not whole.obstacle:
        # Small nodes pay off only together. They still go one budget at a time.
        part = planner.now(nodes, limits, cause, larger)
        return replace(part, saving=whole.saving), {"partners": tuple(n.id for n in later)}
    if move.obstacle and CAUSES[cause].breaks_minimum and _may_go_first(scene, nodes):
        first = planner.without_buying(nodes, keeps_floors=False)
        if not (first.obstacle or planner.at_best(nodes).obstacle):
            return first, {"goes_first": True}
    return move, {}


def _not_bought_back(move: Move) -> list[Node]:
    """Its nodes, less one for each of the same type that it buys. Empty if it buys none such."""
    bought, left = Counter({each.node_type: each.count for each in move.purchases}), []
    for node in move.nodes:
        bought[node.node_type] -= 1
        if bought[node.node_type] < 0:
            left.append(node)
    return left if len(left) < len(move.nodes) else []


def _may_go_first(scene: Scene, nodes: list[Node]) -> bool:
    """One at a time, at a maximum, and only while the pool is whole and its type can be bought."""
    cluster, name = scene.cluster, nodes[0].node_type
    family, counts = cluster.family(name), {key: t.nodes for key, t in cluster.types.items()}
    room = cluster.types[family].max_workers - cluster.by_family(counts)[family]
    return (
        len(nodes) == 1
        and (
            room < cluster.types[name].declared.share
            or len(cluster.nodes) >= cluster.spec.max_workers
        )
        and not (scene.pending or (scene.wish and scene.wish.whole.unmet))
        # An idle node that is about to go will make room anyway.
        and all(node.id in scene.needed for node in scene.idle)
        and not any(each.leaving for each in cluster.types.values())
        and not scene.facts.state.backoff(cluster, nodes[0].node_type)
    )


def _objection(scene: Scene, move: Move) -> Reason | None:
    cluster, now = scene.cluster, scene.now
    boot_s = max((cluster.boot_seconds(each.node_type) for each in move.purchases), default=0)
    if obstacles.window_closes_at(cluster, now, now + boot_s) <= now + boot_s:
        return Why.WINDOW_TOO_SHORT()
    # Ray may place work less tightly than it was planned, and so bring the node back.
    times, made_at = cluster.past_moves.get(_signature(scene, move), (0, 0))
    first_s = max(LULL_S, cluster.spec.disruption.after_s)
    return Why.UNDONE_BEFORE() if times and now < retry_at(made_at, 2 * times, first_s) else None


def _signature(scene: Scene, move: Move) -> str:
    """Equal for the same move, from the same nodes, under the same declared work."""
    cluster = scene.cluster
    fleet = sorted((name, known.nodes - known.leaving) for name, known in cluster.types.items())
    work = sorted((t.demand.shape, t.demand.count) for _, t in cluster.demands() if not t.queued)
    nodes = sorted(node.node_type for node in move.nodes)
    return blake2b(repr((fleet, work, nodes)).encode(), digest_size=6).hexdigest()


def _start(
    scene: Scene, cause: str, reason: Reason, move: Move, details: dict[str, object]
) -> None:
    if cause == "cost":
        counts = Counter({each.node_type: each.count for each in move.purchases})
        reason = Why.FITS_ON(nodes=counts) if counts else Why.FITS_OTHERS()
        if scene.planner.prices.are_real:
            why = Why.SAVES if len(move.nodes) == 1 else Why.SAVE_TOGETHER
            reason = why(reason=reason, hourly=move.saving, nodes=len(move.nodes))
    node_ids = tuple(node.id for node in move.nodes)
    event = log.ReplacementStarted(
        replacement_id=f"{node_ids[0]}.{scene.facts.state.seq}",
        nodes=node_ids,
        cause=cause,
        reason=scene.facts.say(reason),
        bought=(),
        kept=tuple(move.kept),
        signature=_signature(scene, move) if cause == "cost" else "",
    )
    buy_for(scene, event.model_copy(update=details), move)


def buy_for(scene: Scene, event: log.ReplacementStarted, move: Move) -> None:
    reason = scene.facts.say(Why.TO_REPLACE(nodes=event.nodes, reason=event.reason))
    costs = scene.planner.costs
    buys = (
        b for p in move.purchases for b in costs.in_zones(replace(p, reason=reason), move.problem)
    )
    scene.decision.replacing.append(
        (event, [each._replace(purchase=replace(each.purchase, serves=())) for each in buys])
    )


def _timers(scene: Scene, prospects: dict[str, Prospect]) -> Iterator[float]:
    """When the time alone may let a replacement start."""
    cluster, facts = scene.cluster, scene.facts
    yield from scene.wake_at
    for node in map(cluster.nodes.__getitem__, prospects):
        yield (node.setback.until or 0) if node.setback else 0
        yield between_tasks_until(cluster, node)
    if any(each.cause != "cost" or cluster.spec.optimize for each in prospects.values()):
        yield from (window.next_opening(scene.now) for window in cluster.spec.disruption.windows)
        yield from (offered_again_at(facts, name) for name in cluster.types)
        if any(each.obstacle and not each.awaits_tasks for each in prospects.values()):
            # Other clusters free room under a limit, and a saving repays more the longer it lasts.
            yield scene.now + PATIENCE_S
    yield from (roll_resumes_at(facts, name) for name in cluster.types)


def _log_prospects(scene: Scene, prospects: dict[str, Prospect]) -> None:
    """Those of nodes that are being replaced stay, so that a failed try need not wait anew."""
    cluster, known = scene.cluster, scene.cluster.prospects
    under_way = {node_id for each in cluster.replacements.values() for node_id in each.nodes}
    changes: dict[str, Prospect | None] = dict.fromkeys(
        node_id for node_id in known if node_id not in prospects and node_id not in under_way
    )
    for node_id, new in prospects.items():
        old = known.get(node_id)
        is_same = old and (
            (old.cause, old.reason, old.awaits_tasks) == (new.cause, new.reason, new.awaits_tasks)
            and abs(old.hourly_saving - new.hourly_saving) <= 2 * NOISE * old.hourly_saving
            and (not new.obstacle or old.obstacle == new.obstacle)
        )
        if not is_same:
            changes[node_id] = new
    if changes:
        scene.decision.events.append(log.ProspectsChanged(prospects=changes))
