"""Tasks keep every node under `max_workers` busy, while work needs another or larger kind."""

from collections.abc import Iterator
from dataclasses import replace

from controlplane.model.demand import MAX_COUNT, Demand
from controlplane.model.resources import times_within
from controlplane.planner import plan
from controlplane.planner.problem import Request
from controlplane.policy.disruption.obstacles import takes_turns_since, why_it_stays
from controlplane.policy.disruption.scene import Candidate, Scene
from controlplane.policy.limits import TOLERANCE
from controlplane.policy.provision import Wish
from controlplane.policy.reasons import Why
from controlplane.policy.tuning import STARVED_AFTER_S
from controlplane.state.records import Cluster, Node


def find(scene: Scene) -> Iterator[Candidate]:
    cluster, wish = scene.cluster, scene.wish
    if wish is None or not cluster.spec.disruption.nodes_at_once(1):
        return
    waiting = (
        (_could_run_in_turn(cluster, request.demand), tracked.waiting_since, request.key, request)
        for request in wish.problem.requests
        if (tracked := cluster.find_demand(request.key)) and request.count
        if request.demand.kind != "reservation"
        if scene.said[request.key].verdict.verdict == "blocked"
    )
    if (first := min(waiting, default=None)) is None:
        return
    has_its_turn, since, _, request = first
    scene.wake_at.append(since + STARVED_AFTER_S)
    if scene.now >= since + STARVED_AFTER_S:
        choose = _outgrown if has_its_turn else _in_the_way
        for node in choose(scene, wish, request, since):
            yield Candidate([node], Why.STARVING(demand=request.demand.id))


def _in_the_way(scene: Scene, wish: Wish, request: Request, since: float) -> list[Node]:
    """Just enough nodes to make room for one that can host the request."""
    if (cluster := scene.cluster).index.unsteady:
        return []
    problem = wish.problem
    own, *shared = problem.limits
    bounds = [own, *problem.type_limits]
    roomy = [replace(limit, room=limit.ceiling) for limit in bounds]
    alone = replace(problem, requests=[replace(request, count=1)], spare=(), headroom={})
    planned = plan(replace(alone, limits=[*roomy, *shared], type_limits=()))
    lacking = [limit.lacks_for(planned.purchases) for limit in bounds]
    if planned.verdicts[request.key].verdict != "launching":
        return []
    staying, chosen = dict(scene.staying), []
    for node in sorted(scene.serving(), key=wish.costs.prices.of_node):
        frees = [limit.weights.get(node.node_type, 0) for limit in bounds]
        if (
            any(freed and lack > TOLERANCE for freed, lack in zip(frees, lacking, strict=True))
            and cluster.can_spare(node.node_type, staying)
            and _would_soon_be_empty(scene, node, since)
        ):
            staying[node.node_type] -= 1
            lacking = [lack - freed for freed, lack in zip(frees, lacking, strict=True)]
            chosen.append(node)
    return chosen if max(lacking) <= TOLERANCE else []


def _outgrown(scene: Scene, wish: Wish, request: Request, since: float) -> list[Node]:
    """Small nodes, whose places the queue would fill with ones at least twice as large."""
    cluster, problem, size = scene.cluster, wish.problem, request.demand.size
    own, *shared = problem.limits
    if own.room or len(request.demand.parts) > 1 or not size:
        return []
    alone = replace(problem, requests=[request], spare=(), headroom={})
    _, planned = wish.costs.plan(replace(alone, limits=[replace(own, room=1), *shared]))
    if not planned.purchases:
        return []
    larger = next(o for o in problem.offers if o.name == planned.purchases[0].node_type)
    holds = larger.hosts * times_within(size, larger.resources, MAX_COUNT)
    at_once = cluster.spec.disruption.nodes_at_once(len(cluster.nodes))
    # Under further limits, the plan has shown room for only one.
    room = 1 if shared or problem.type_limits else larger.max_nodes - larger.existing
    most = min(at_once, room, request.count // max(1, holds)) - len(cluster.index.unsteady)
    staying, chosen = dict(scene.staying), list[Node]()
    for node in sorted(scene.serving(), key=wish.costs.prices.of_node) if most > 0 else ():
        if (
            len(chosen) < most
            and 2 * node.facts.hosts * times_within(size, node.facts.resources, holds) <= holds
            and cluster.can_spare(node.node_type, staying)
            and _would_soon_be_empty(scene, node, since)
            and {each.size == size for each in scene.planner.work_on(node.id)} == {True}
        ):
            staying[node.node_type] -= 1
            chosen.append(node)
    return chosen


def _would_soon_be_empty(scene: Scene, node: Node, since: float) -> bool:
    stays = why_it_stays(scene.cluster, node, scene.now, insists=True)
    return not stays and takes_turns_since(scene.cluster, node, since)


def _could_run_in_turn(cluster: Cluster, demand: Demand) -> bool:
    hosts = [seen.ray for seen in cluster.head.nodes.values() if demand.accepts(seen.ray.labels)]
    parts = [demand.size] if demand.strategy == "STRICT_PACK" else demand.parts
    return all(any(times_within(part, ray.total, 1) for ray in hosts) for part in parts)
