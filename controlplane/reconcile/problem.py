"""States a cluster's situation as a problem for the planner."""

from controlplane.model.demand import MAX_BUNDLES, Demand
from controlplane.model.head import RayNode
from controlplane.model.lifecycle import IN_FLIGHT, SERVING
from controlplane.model.view import DOUBTED
from controlplane.planner.problem import Limit, Offer, Problem, Request, Supply
from controlplane.reconcile.sharing import Caps
from controlplane.reconcile.sweep import sweep_trouble
from controlplane.reconcile.turn import Turn
from controlplane.state.census import Census
from controlplane.state.records import Ask, KnownType, Node

REPLACEMENT = "replacement"
"""The source in the keys of requests that stand for a preempted node's work."""

MISSING_LABELS_REMEMBERED_S = 3600
FALLBACK_WINDOW_S = 60


def build_problem(turn: Turn, census: Census, caps: Caps) -> Problem:
    cluster = turn.cluster
    offers = _offers(turn, caps)
    most = cluster.spec.max_workers
    room = max(0, most - len(cluster.nodes))
    limit = Limit(f"max_workers ({most})", {offer.name: 1 for offer in offers}, room, most)
    return Problem(
        offers=offers,
        requests=[*_requests(turn), *_replacements(turn, census)],
        supply=_supply(turn, census),
        limits=[limit, *caps.limits(cluster, caps.room_if_alone(cluster))],
        headroom=cluster.spec.headroom,
    )


def _offers(turn: Turn, caps: Caps) -> list[Offer]:
    cluster = turn.cluster
    halt = turn.state.brake(cluster) or (None if turn.desk.sweep.done else sweep_trouble(turn))
    offers = []
    for name, known in cluster.types.items():
        declared = known.declared
        if known.removed or (name == cluster.spec.head_node_type and not declared.max_workers):
            continue
        offer = Offer(
            name=name,
            resources=known.resources,
            max_nodes=declared.max_workers,
            labels=_labels(turn, known),
            hosts=declared.hosts,
            min_nodes=declared.min_workers,
            existing=known.nodes,
            hourly_cost=known.hourly_cost,
            priority=declared.priority,
            failures=_earlier_failures(turn, name),
            spot=declared.spot,
            measured=known.measured is not None,
            unavailable=halt or caps.refusal(known),
        )
        backoff = turn.state.backoff(cluster, name)
        if backoff and not turn.is_due(backoff.until):
            offer.unavailable = offer.unavailable or f"it is backing off: {backoff.reason}"
        offers.append(offer)
    return offers


def _earlier_failures(turn: Turn, node_type: str) -> int:
    """How often a type has failed, if another has only just done so; it then goes to the back.

    Slow failures outlast back-offs, so two bad types would otherwise take turns for ever.
    """
    backoff = turn.state.backoff(turn.cluster, node_type)
    falling_back = backoff and any(
        failure.node_type != node_type and turn.now - failure.failed_at < FALLBACK_WINDOW_S
        for failure in turn.cluster.failures
    )
    return backoff.failures if backoff and falling_back else 0


def _labels(turn: Turn, known: KnownType) -> dict[str, str]:
    missing = known.missing_labels
    if not missing or turn.is_due(known.measured_at + MISSING_LABELS_REMEMBERED_S):
        return known.learned_labels | known.declared.labels
    kept = {key: value for key, value in known.declared.labels.items() if key not in missing}
    return known.learned_labels | kept


def has_expired(turn: Turn, ask: Ask) -> bool:
    """Only Ray's floor needs an expiry: declared demand has its lease."""
    expiry_s = turn.cluster.spec.reservation_expiry_s
    is_floor = ask.queued and ask.demand.kind == "reservation"
    return is_floor and expiry_s is not None and turn.is_due(ask.since + expiry_s)


def _requests(turn: Turn) -> list[Request]:
    requests = []
    for key, ask in turn.cluster.asks():
        demand = ask.demand
        request = Request(key, demand, 0 if has_expired(turn, ask) else ask.waiting)
        requests.append(request)
        backlog = turn.cluster.backlogs.get(demand.shape)
        if backlog and backlog.doubted_nodes and ask.queued and request.count:
            request.count -= 1
            avoided = (*demand.avoid_nodes, *backlog.doubted_nodes)[:MAX_BUNDLES]
            elsewhere = Demand.model_validate(demand.model_dump() | {"avoid_nodes": avoided})
            requests.append(Request(f"{DOUBTED}/{key}", elsewhere, 1))
    return requests


def _replacements(turn: Turn, census: Census) -> list[Request]:
    """The work on a node that someone else is draining will need a new home."""
    requests = []
    for node_id, rays in census.rays.items():
        node = turn.cluster.nodes.get(node_id)
        if node and node.state in SERVING and any(ray.draining for ray in rays):
            work = tuple(filter(None, map(_movable_work, rays)))
            if work:
                demand = Demand(id=f"work of preempted node {node_id}", bundles=work)
                requests.append(Request(f"{REPLACEMENT}/{node_id}", demand, 1))
    return requests


def _movable_work(ray: RayNode) -> dict[str, float]:
    if ray.idle_since is not None:
        return {}
    bound = ("node:", "object_store_memory")
    work = {name: amount for name, amount in ray.used.items() if not name.startswith(bound)}
    return work or {"CPU": 1.0}


def _supply(turn: Turn, census: Census) -> list[Supply]:
    """Each node counts either as all of its type or as what Ray reports, never as both."""
    cluster = turn.cluster
    running = [
        _reported(turn, seen.ray, None, whole=True)
        for ray_id, seen in cluster.head.nodes.items()
        if ray_id not in census.owners and not seen.ray.draining
    ]
    coming = []
    for node in cluster.nodes.values():
        known, rays = cluster.types[node.node_type], census.rays.get(node.id, [])
        if node.dismissal or (known.removed and not rays):
            continue
        in_flight = node.state in IN_FLIGHT and not node.failure
        if in_flight or node.state in SERVING:
            whole = in_flight or census.is_whole(node)
            if not any(ray.draining for ray in rays):
                running += [_reported(turn, ray, node, whole) for ray in rays]
        if in_flight:
            size, labels = known.resources, _labels(turn, known)
            coming += [
                Supply(f"{node.id}/{host}", size, size, labels, node.id, node.node_type, False)
                for host in range(len(rays), known.declared.hosts)
            ]
    return running + coming


def _reported(turn: Turn, ray: RayNode, node: Node | None, whole: bool) -> Supply:
    node_type = node.node_type if node else ray.node_type
    labels = ray.labels
    if labels is None:
        known = turn.cluster.types.get(node_type)
        labels = known.declared.labels if known else {}
    return Supply(
        id=ray.id,
        total=ray.total,
        free=ray.free,
        labels=labels,
        node=node.id if node else None,
        node_type=node_type if node else None,
        idle=ray.idle_since is not None,
        takes_gangs=whole,
    )
