"""Turns the work on nodes that the platform is about to end into requests for room elsewhere."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from controlplane.model.demand import Demand
from controlplane.model.head import RayNode
from controlplane.model.lifecycle import SERVING
from controlplane.model.resources import add, scale, subtract
from controlplane.planner.problem import Request
from controlplane.policy.facts import Facts
from controlplane.policy.reasons import Why
from controlplane.policy.tuning import SETBACK_S
from controlplane.state.records import EndWarning, Node

REPLACEMENT = "replacement"
"""The source in the keys of these requests."""


def displaced_work(facts: Facts) -> list[Request]:
    if not (facts.cluster.near_end or facts.cluster.index.draining):
        return []
    return [*_of_preempted_nodes(facts), *_of_warned_nodes(facts)]


def running_work(ray: RayNode) -> list[Demand]:
    """What needs room elsewhere. Usage that the bridge has not named is taken as one task."""
    if ray.work is None or ray.idle_since is not None:
        return []
    work = ray.work.movable
    unnamed = subtract(ray.movable_usage, _total(d for d in work if d.resources or d.bundles))
    return [*work, Demand(id="tasks", resources=unnamed)] if unnamed else list(work)


def moving_work(facts: Facts) -> Iterator[Request]:
    """That for which a replacement has bought nodes, so that those do not count as spare."""
    cluster = facts.cluster
    for each in cluster.replacements.values():
        bought = [cluster.nodes.get(node_id) for node_id in each.bought]
        if (
            bought
            and not each.drained_at
            and all(n and n.machine and not n.failure for n in bought)
        ):
            rays = (ray for node_id in each.nodes for ray in cluster.index.rays.get(node_id, ()))
            note = {"note": facts.say(Why.SPARE_MEANWHILE(node=each.nodes[0]))}
            for number, demand in enumerate(d for ray in rays for d in running_work(ray)):
                key = f"{REPLACEMENT}/{each.id}/{number}"
                yield Request(key, demand.model_copy(update=note), demand.count)


def room_kept_until(warning: EndWarning) -> float:
    """A machine may outlive its warning for ever."""
    return max(warning.drain_at, warning.interruption.ends_at or 0) + SETBACK_S


def _of_preempted_nodes(facts: Facts) -> Iterator[Request]:
    """Those that someone else has told Ray to drain."""
    index = facts.cluster.index
    for node_id in sorted(index.draining):
        node = facts.cluster.nodes[node_id]
        if node.state in SERVING and not _needs_room(facts, node):
            # A platform ends all of a node's hosts, but one that refused our own drain stays.
            going = (
                r for r in index.rays[node_id] if r.draining or r.id not in node.drained_ray_nodes
            )
            busy = (ray for ray in going if ray.idle_since is None)
            if work := tuple(ray.movable_usage or {"CPU": 1.0} for ray in busy):
                demand = Demand(id=f"work of preempted node {node_id}", bundles=work)
                yield Request(f"{REPLACEMENT}/{node_id}", demand, 1)


def _needs_room(facts: Facts, node: Node) -> bool:
    if node.id not in facts.cluster.near_end or node.state == "terminating":
        return False
    return facts.now < room_kept_until(facts.cluster.warned[node.id])


def _of_warned_nodes(facts: Facts) -> Iterator[Request]:
    """Work of one shape is one request, since a platform may take hundreds of nodes at once."""
    by_shape: dict[str, list[tuple[str, Demand]]] = defaultdict(list)
    for node_id in sorted(facts.cluster.near_end):
        if _needs_room(facts, facts.cluster.nodes[node_id]):
            for demand in _work_on(facts.cluster.index.rays.get(node_id, [])):
                by_shape[demand.shape].append((node_id, demand))
    for shape, found in by_shape.items():
        (first, demand), others = found[0], len({node_id for node_id, _ in found}) - 1
        name = f"work of interrupted node {first}" + (f" and {others} more" if others else "")
        count = sum(each.count for _, each in found)
        yield Request(f"{REPLACEMENT}/{shape}", demand.model_copy(update={"id": name}), count)


def _work_on(rays: list[RayNode]) -> Iterator[Demand]:
    """Tasks and replicas may spread over smaller nodes. What else a host holds stays together."""
    rests = []
    for ray in rays:
        if ray.idle_since is not None:
            continue
        usage = ray.movable_usage
        named = ray.work.movable if ray.work else ()
        # Serve asks for a replica's successor itself, as soon as the drain has begun.
        asked = [each for each in named if each.kind == "serve" and ray.draining]
        others = [each for each in named if each not in asked]
        if subtract(_total(named), usage):
            # Work is read less often than usage, and some of it has ended or is bound to the node.
            named, others = tuple(asked), []
        yield from others
        if rest := subtract(usage, _total(named)):
            rests.append(rest)
    if rests:
        yield Demand(id="rest", bundles=tuple(rests))


def _total(work: Iterable[Demand]) -> dict[str, float]:
    return add(scale(each.size, each.count) for each in work)
