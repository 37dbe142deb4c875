"""States a cluster's situation as a problem for the planner."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from math import inf

from controlplane.model.conventions import NODE_ID_LABEL, names_one_node
from controlplane.model.demand import MAX_BUNDLES, Demand
from controlplane.model.head import RayNode
from controlplane.model.lifecycle import IN_FLIGHT, SERVING
from controlplane.model.view import DOUBTED
from controlplane.planner.problem import Limit, Offer, Problem, Request, Supply
from controlplane.policy.decision import Deadlines
from controlplane.policy.facts import Facts
from controlplane.policy.limits import SharedLimits
from controlplane.policy.market.families import Families, families_of, family_limits
from controlplane.policy.market.prepaid import pool_limits
from controlplane.policy.needs.displaced import displaced_work, moving_work, room_kept_until
from controlplane.policy.needs.spare import headroom_shape
from controlplane.policy.reasons import Why
from controlplane.policy.tuning import HORIZON_S, LULL_S, MOST_SOLD_OUT
from controlplane.state.records import GangWait, KnownType, Node, TrackedDemand

_ANY_NUMBER = 2**31 - 1


def build_problem(facts: Facts, limits: SharedLimits, *, node_by_node: bool = False) -> Problem:
    """Steady nodes that the requests cannot tell apart are given as one, unless `node_by_node`."""
    cluster = facts.cluster
    families, pools = families_of(cluster), pool_limits(facts)
    offers = _offers(facts, limits, {name for pool in pools if pool.room for name in pool.weights})
    _join_families(facts, offers, families)
    bounding = (p for p in pools if cluster.types[min(p.weights)].declared.is_only_prepaid)
    most = cluster.spec.max_workers
    room = max(0, most - len(cluster.nodes))
    label = f"the cluster's max_workers ({most})"
    limit = Limit(label, {offer.name: 1 for offer in offers}, room, most)
    requests = [*_requests(facts), *displaced_work(facts)]
    spare = [Request(demand.id, demand, demand.count) for demand in cluster.spare]
    spare += moving_work(facts) if spare and not node_by_node else ()
    shape = headroom_shape(cluster) if cluster.spec.headroom else None
    sizes = [request.demand.size for request in (*requests, *spare)]
    asked = set(cluster.spec.headroom).union(*sizes, shape.size if shape else ())
    node_by_node = node_by_node or _tells_nodes_apart(requests, asked)
    steady = () if node_by_node else cluster.index.steady.alike(in_memory="memory" in asked)
    return Problem(
        offers=offers,
        requests=requests,
        supply=_supply(facts, cluster.nodes.values() if node_by_node else cluster.index.unsteady),
        busy=[
            Supply("", each.total, each.free, each.labels, None, each.node_type, hosts=each.nodes)
            for each in steady
        ],
        limits=[limit, *limits.for_planner(cluster, limits.room_beside(cluster.totals))],
        headroom=cluster.spec.headroom,
        headroom_shape=shape,
        spare=spare,
        turn=facts.memory.turns,
        type_limits=[*family_limits(cluster, families), *bounding],
        pools=pools,
    )


def _tells_nodes_apart(requests: list[Request], asked: set[str]) -> bool:
    return (
        "object_store_memory" in asked
        or any(map(names_one_node, asked))
        or any(r.demand.topology_label or _names_nodes(r.demand) for r in requests)
    )


def _names_nodes(demand: Demand) -> bool:
    selectors = (demand.label_selector, *demand.fallback_selectors, *demand.bundle_label_selectors)
    return bool(demand.avoid_nodes) or any(NODE_ID_LABEL in each for each in selectors)


def problem_deadlines(facts: Facts) -> Deadlines:
    """When the problem changes with the time alone."""
    cluster = facts.cluster
    times = [wait.retry_at or 0 for wait in released_gangs(facts).values()]
    for name, known in cluster.types.items():
        if backoff := facts.state.backoff(cluster, name):
            times.append(backoff.until)
        if known.missing_labels:
            times.append(known.measured_at + HORIZON_S)
    if cluster.spec.reservation_expiry_s is not None:
        times += [_expires_at(facts, tracked) for _, tracked in cluster.demands()]
    times += [room_kept_until(cluster.warned[node_id]) for node_id in cluster.near_end]
    return facts.upcoming(times)


def without_nodes(
    facts: Facts, problem: Problem, nodes: list[Node], limits: SharedLimits
) -> Problem:
    """The problem as it would be once these nodes were gone."""
    cluster, ids = facts.cluster, {node.id for node in nodes}
    by_type = Counter(node.node_type for node in nodes)
    room = {
        key: cap - cluster.totals.held(key) + sum(n.facts.footprint.get(key, 0) for n in nodes)
        for key, cap in limits.caps.items()
    }
    workers = max(0, cluster.spec.max_workers - len(cluster.nodes) + len(nodes))
    return replace(
        problem,
        offers=[
            replace(o, existing=o.existing - by_type[o.name]) if o.name in by_type else o
            for o in problem.offers
        ],
        supply=[host for host in problem.supply if host.node not in ids],
        limits=[replace(problem.limits[0], room=workers), *limits.for_planner(cluster, room)],
        type_limits=[
            replace(each, room=each.room + sum(each.weights.get(n.node_type, 0) for n in nodes))
            for each in problem.type_limits
        ],
    )


def released_gangs(facts: Facts) -> dict[str, GangWait]:
    """By shape, the gangs whose nodes were given back, and that are not to be tried again yet."""
    return {
        shape: wait
        for shape, backlog in facts.cluster.backlogs.items()
        if (wait := backlog.gang_wait) and facts.now < (wait.retry_at or 0)
    }


def _offers(facts: Facts, limits: SharedLimits, prepaid: set[str]) -> list[Offer]:
    cluster, halt = facts.cluster, facts.halt
    offers = []
    for name, known in cluster.types.items():
        declared = known.declared
        if known.removed or (name == cluster.spec.head_node_type and not declared.max_workers):
            continue
        offer = Offer(
            name=name,
            resources=known.resources,
            # Its family's limit bounds an alternative, and says so in the file's own terms.
            max_nodes=_ANY_NUMBER if declared.alternative_of else declared.max_workers,
            labels=_labels(facts, known),
            hosts=declared.hosts,
            min_nodes=declared.min_workers,
            existing=known.nodes,
            hourly_cost=known.hourly_cost,
            priority=declared.priority,
            failures=_earlier_failures(facts, name),
            spot=declared.spot,
            measured=known.measured is not None,
            unavailable=halt or limits.refusal(known),
            is_alternative=bool(declared.alternative_of),
            is_prepaid=name in prepaid,
        )
        backoff = facts.state.backoff(cluster, name)
        if backoff and facts.now < backoff.until and not offer.unavailable:
            offer.unavailable = facts.say(Why.BACKS_OFF(obstacle=backoff.reason))
            offer.backs_off = True
        offers.append(offer)
    return offers


def _join_families(facts: Facts, offers: list[Offer], families: Families) -> None:
    for named in (offer for offer in offers if offer.name in families):
        shares = families[named.name]
        # An idle node that is larger than the whole minimum must not be kept for it.
        named.family = {name: share for name, share in shares.items() if share <= named.min_nodes}
        members = [offer for offer in offers if offer.name in shares]
        if sum(offer.backs_off for offer in members) >= MOST_SOLD_OUT:
            for offer in (offer for offer in members if not offer.unavailable):
                offer.unavailable, offer.backs_off = facts.say(Why.MANY_REFUSED()), True


def _earlier_failures(facts: Facts, node_type: str) -> int:
    """How often a type has failed, if another has only just done so; it then goes to the back.

    Slow failures outlast back-offs, so two bad types would otherwise take turns for ever.
    Alternatives that were at fault stay behind the named type for a while in any case.
    """
    backoff, cluster = facts.state.backoff(facts.cluster, node_type), facts.cluster
    if backoff and cluster.types[node_type].declared.alternative_of:
        own = facts.state.backoffs.get(cluster.backoff_keys(node_type)[0])
        if own and facts.now < own.until + HORIZON_S:
            return own.failures
    falling_back = backoff and any(
        failure.node_type != node_type and facts.now - failure.failed_at < LULL_S
        for failure in facts.cluster.failures
    )
    return backoff.failures if backoff and falling_back else 0


def _labels(facts: Facts, known: KnownType) -> dict[str, str]:
    missing = known.missing_labels
    if not missing or facts.now >= known.measured_at + HORIZON_S:
        return known.learned_labels | known.declared.ray_labels
    kept = {key: value for key, value in known.declared.ray_labels.items() if key not in missing}
    return known.learned_labels | kept


def has_expired(facts: Facts, tracked: TrackedDemand) -> bool:
    return facts.now >= _expires_at(facts, tracked)


def _expires_at(facts: Facts, tracked: TrackedDemand) -> float:
    """Only Ray's floor needs an expiry: declared demand has its lease."""
    expiry_s = facts.cluster.spec.reservation_expiry_s
    is_floor = tracked.queued and tracked.demand.kind == "reservation"
    return tracked.since + expiry_s if is_floor and expiry_s is not None else inf


def _requests(facts: Facts) -> list[Request]:
    requests, released = [], released_gangs(facts)
    for key, tracked in facts.cluster.demands():
        demand = tracked.demand
        is_left_out = demand.shape in released or has_expired(facts, tracked)
        request = Request(key, demand, 0 if is_left_out else tracked.waiting)
        requests.append(request)
        backlog = facts.cluster.backlogs.get(demand.shape)
        if backlog and backlog.doubted_nodes and tracked.queued and request.count:
            request.count -= 1
            avoided = (*demand.avoid_nodes, *backlog.doubted_nodes)[:MAX_BUNDLES]
            elsewhere = Demand.model_validate(demand.model_dump() | {"avoid_nodes": avoided})
            requests.append(Request(f"{DOUBTED}/{key}", elsewhere, 1))
    return requests


def _supply(facts: Facts, nodes: Iterable[Node]) -> list[Supply]:
    """Each node counts either as all of its type or as what Ray reports, never as both."""
    cluster, index = facts.cluster, facts.cluster.index
    running = [
        _reported(facts, ray, None, whole=True)
        for ray in index.unowned.values()
        if not ray.draining
    ]
    coming = []
    for node in nodes:
        rays = index.rays.get(node.id, ())
        in_flight = node.state in IN_FLIGHT and not node.failure
        if node.is_written_off or not (in_flight or node.state in SERVING):
            continue
        if node.id not in index.draining:
            whole = in_flight or index.is_whole(node)
            for ray in rays:
                running.append(_reported(facts, ray, node, whole))
        if in_flight and (rays or not cluster.types[node.node_type].removed):
            known, own = cluster.types[node.node_type], node.facts
            is_present = own.fingerprint == known.declared.machine_fingerprint
            size, labels = own.resources, _labels(facts, known) if is_present else own.labels
            coming += [
                Supply(f"{node.id}/{host}", size, size, labels, node.id, node.node_type, False)
                for host in range(len(rays), own.hosts)
            ]
    return running + coming


def _reported(facts: Facts, ray: RayNode, node: Node | None, whole: bool) -> Supply:
    node_type = node.node_type if node else ray.node_type
    labels = ray.labels
    if labels is None:
        known = facts.cluster.types.get(node_type)
        labels = node.facts.labels if node else known.declared.labels if known else {}
    is_idle = ray.idle_since is not None
    if node is None:
        return Supply(ray.id, ray.total, ray.free, labels, idle=is_idle)
    return Supply(ray.id, ray.total, ray.free, labels, node.id, node_type, True, is_idle, whole)
