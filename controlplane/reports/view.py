"""Builds the view that a cluster's producers read."""

from collections import Counter
from functools import lru_cache
from math import inf
from typing import Literal, NamedTuple

from controlplane.model.cluster import DISCOVERED
from controlplane.model.demand import Verdict, VerdictName
from controlplane.model.view import HEAD, ClusterView, DrainOrder, PendingNodes, TypeBounds
from controlplane.policy.disruption.table import CAUSES, cause_of_drain
from controlplane.policy.tuning import SETBACK_S
from controlplane.state.records import Cluster, Node, PlaneState

FAILURES_SHOWN_S = 1800


class _Kind(NamedTuple):
    """All that a view takes from a node type. It rarely changes, so what follows is cached."""

    name: str
    resources: tuple[tuple[str, float], ...]
    hosts: int
    least: int
    most: int
    family: str
    most_in_family: float
    """A type shares its maximum with its alternatives."""
    is_shown: bool


def cluster_view(state: PlaneState, cluster: Cluster, now: float) -> ClusterView:
    head, access = cluster.head, cluster.spec.head
    applied = {source: producer.seq for source, producer in cluster.producers.items()}
    applied.pop(HEAD, None)
    if head.bridge:
        applied[head.bridge] = head.seq
    found = {
        "address": cluster.head_address,
        "dashboard_url": access.dashboard_url or head.sighting.dashboard_url,
        "is_tenants": cluster.spec.config_hash.startswith(DISCOVERED),
    }
    kinds = _kinds(cluster)
    return ClusterView(
        cluster=cluster.name,
        head=access.model_copy(update=found),
        bridge=head.bridge if head.silent_since is None else None,
        applied=applied,
        verdicts=_verdicts(cluster),
        drains=_drains(cluster),
        pending=_pending(cluster),
        failures=tuple(f for f in cluster.failures if now - f.failed_at < FAILURES_SHOWN_S),
        node_types=_bounds(kinds, cluster.spec.max_workers),
        max_workers=cluster.spec.max_workers,
        max_resources=_max_resources(state, cluster, kinds),
        paused=state.brake(cluster) is not None,
        wants_work=True,
    )


def _verdicts(cluster: Cluster) -> dict[str, dict[str, Verdict]]:
    return {
        source: {
            demand_id: _brief(said.verdict.verdict, said.verdict.reason)
            for demand_id, tracked in producer.asks.items()
            if (said := tracked.assessment)
        }
        for source, producer in cluster.producers.items()
    }


@lru_cache(maxsize=1024)
def _brief(verdict: VerdictName, reason: str) -> Verdict:
    return Verdict(verdict=verdict, reason=reason)


def _kinds(cluster: Cluster) -> tuple[_Kind, ...]:
    return tuple(
        _Kind(
            name,
            tuple(known.resources.items()),
            kind.hosts,
            kind.min_workers,
            most,
            family := cluster.family(name),
            cluster.types[family].max_workers / kind.share,
            bool(known.nodes) or not kind.alternative_of,
        )
        for name, known in cluster.types.items()
        if (most := known.max_workers)
        for kind in [known.declared]
    )


@lru_cache(maxsize=1024)
def _bounds(kinds: tuple[_Kind, ...], most: int) -> dict[str, TypeBounds]:
    return {
        kind.name: TypeBounds(
            resources=dict(kind.resources),
            hosts=kind.hosts,
            min_workers=kind.least,
            max_workers=min(kind.most, most),
        )
        for kind in kinds
        if kind.is_shown
    }


def _drains(cluster: Cluster) -> tuple[DrainOrder, ...]:
    draining = (node for node in cluster.index.unsteady if node.state == "draining")
    return tuple(_order(cluster, n, ray_id) for n in draining for ray_id in n.drained_ray_nodes)


def _order(cluster: Cluster, node: Node, ray_id: str) -> DrainOrder:
    cause = cause_of_drain(node)
    rule, since = CAUSES[cause], node.since
    if rule.is_urgent:
        joined_at = next((at for state, at in node.timeline if state == "acknowledged"), since)
        task_s = max((times.mean_s for times in cluster.head.run_times.values()), default=inf)
        since = min(since, joined_at + task_s)
    # Where tasks have lately come to own something, the next ones may too.
    wary_until = cluster.head.unseen_at + SETBACK_S if cluster.head.unseen_at else 0
    return DrainOrder(
        id=node.drain_id(ray_id),
        ray_node_id=ray_id,
        reason="idle" if cause == "idle" else "preemption",
        message=node.reason,
        unless_pinned=not rule.awaits_pins,
        insists=rule.insists,
        since=max(since, wary_until),
        deadline=node.drain_deadline,
    )


def _pending(cluster: Cluster) -> tuple[PendingNodes, ...]:
    counts: Counter[tuple[str, str, Literal["requested", "launching", "booting"], float]] = (
        Counter()
    )
    for node in cluster.index.unsteady:
        if node.state in ("requested", "launching", "booting") and not node.failure:
            counts[node.launch_id, node.node_type, node.state, node.timeline[0][1]] += 1
    return tuple(
        PendingNodes(launch_id=launch, node_type=name, state=state, count=count, requested_at=at)
        for (launch, name, state, at), count in counts.items()
    )


@lru_cache(maxsize=1024)
def _most_to_buy(kinds: tuple[_Kind, ...], max_nodes: int) -> dict[str, float]:
    """For each resource alone: the richest types first, up to the bounds on nodes."""
    sources: dict[str, list[tuple[float, int]]] = {}
    by_family: dict[str, dict[str, float]] = {}
    for kind in kinds:
        for name, amount in kind.resources:
            sources.setdefault(name, []).append((amount * kind.hosts, kind.most))
            whole = amount * kind.hosts * kind.most_in_family
            richest = by_family.setdefault(name, {})
            richest[kind.family] = max(richest.get(kind.family, 0), whole)
    most: dict[str, float] = {}
    for name, amounts in sources.items():
        total, nodes_left = 0.0, max_nodes
        for amount, max_workers in sorted(amounts, reverse=True):
            count = min(nodes_left, max_workers)
            total, nodes_left = total + amount * count, nodes_left - count
        most[name] = min(total, sum(by_family[name].values()))
    return most


def _max_resources(
    state: PlaneState, cluster: Cluster, kinds: tuple[_Kind, ...]
) -> dict[str, float]:
    limits, max_nodes = state.limits, cluster.spec.max_workers
    if limits.max_nodes is not None:
        max_nodes = min(max_nodes, limits.max_nodes)
    most = {
        k: min(n, limits.resources.get(k, n)) for k, n in _most_to_buy(kinds, max_nodes).items()
    }
    # The head and the workers that others started come on top of all that the plane may buy.
    for ray in cluster.index.unowned.values():
        for name, amount in ray.total.items():
            if not name.startswith("node:"):
                most[name] = most.get(name, 0) + amount
    return most
