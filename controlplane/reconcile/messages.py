"""Turns producers' messages into events, and notices when producers fall silent."""

from collections.abc import Iterable, Mapping
from math import inf

from controlplane.events import log
from controlplane.events.inbox import Beat, Declaration, InboxMessage, Report, Unreachable
from controlplane.model.demand import MAX_DEMANDS, Demand
from controlplane.model.view import HEAD
from controlplane.reconcile.desk import FRESH_S, SILENT_AFTER_S
from controlplane.reconcile.turn import Turn
from controlplane.state.records import Ask

MAX_PRODUCERS = 1000
MAX_DECLARED_DEMANDS = 2 * MAX_DEMANDS
SILENCE_EXPLAINED_EVERY_S = 60


def accept_message(turn: Turn, message: InboxMessage) -> str | None:
    """Returns why the message is rejected, if it is. Repeats and stragglers are just dropped."""
    if message.cluster != turn.cluster.name:
        return f"it is addressed to the cluster {message.cluster!r}, not to this inbox's"
    at = min(message.at, turn.now)
    match message:
        case Declaration():
            return _accept_declaration(turn, message, at)
        case Report():
            return _accept_report(turn, message, at)
        case Beat():
            _accept_beat(turn, message, at)
        case Unreachable():
            _accept_unreachable(turn, message, at)
    return None


def _accept_declaration(turn: Turn, message: Declaration, at: float) -> str | None:
    producers = turn.cluster.producers
    producer = producers.get(message.incarnation)
    if producer is None and len(producers) >= MAX_PRODUCERS:
        return f"the cluster already has {MAX_PRODUCERS} producers"
    if producer is None or message.seq > producer.seq:
        asks = producer.asks if producer else {}
        if len(message.demands) > len(asks):
            others = sum(len(other.asks) for other in producers.values()) - len(asks)
            if others + len(message.demands) > MAX_DECLARED_DEMANDS:
                return f"the cluster would have more than {MAX_DECLARED_DEMANDS} demands"
        event = log.DemandDeclared(
            producer=message.incarnation,
            seq=message.seq,
            name=message.name,
            lease_s=message.lease_s,
            demands=_changed(asks, message.demands),
            withdrawn=_withdrawn(asks, message.demands),
        )
        turn.emit(event, message.trace)
        turn.wake(turn.now)
        turn.desk.liveness_due_at = min(turn.desk.liveness_due_at, at + message.lease_s)
    _renew_lease(turn, message.incarnation, at)
    return None


def _renew_lease(turn: Turn, producer: str, at: float) -> None:
    beats = turn.desk.beats
    beats[producer] = max(at, beats.get(producer, at))


def _changed(asks: Mapping[str, Ask], demands: Iterable[Demand]) -> tuple[Demand, ...]:
    return tuple(new for new in demands if new.id not in asks or not new.same(asks[new.id].demand))


def _withdrawn(asks: Mapping[str, Ask], demands: Iterable[Demand]) -> tuple[str, ...]:
    kept = {demand.id for demand in demands}
    return tuple(demand_id for demand_id in asks if demand_id not in kept)


def _is_followed(turn: Turn, bridge: str, at: float) -> bool:
    """One bridge is followed until it falls silent; then the next to speak takes over."""
    head, desk = turn.cluster.head, turn.desk
    if head.bridge in (None, bridge):
        return True
    lapsed = head.silent_since is not None or at - desk.heard_at > FRESH_S
    return lapsed and at > desk.heard_at


def _accept_report(turn: Turn, message: Report, at: float) -> str | None:
    head, report = turn.cluster.head, message.report
    if not _is_followed(turn, message.incarnation, at):
        return None
    if head.bridge != message.incarnation or message.seq > head.seq:
        # The store hands over the very same nodes for as long as their bytes stay the same.
        is_unchanged = report.nodes is turn.desk.reported_nodes
        nodes, known = ((), {}) if is_unchanged else (report.nodes, head.nodes)
        live = {ray.id for ray in nodes}
        demands = (*report.queue, *report.declared)
        if len(live) < len(nodes) or len({d.id for d in demands}) < len(demands):
            return "the report uses one id for two nodes, or for two demands"
        producer = turn.cluster.producers.get(HEAD)
        asks = producer.asks if producer else {}
        event = log.HeadReported(
            bridge=message.incarnation,
            seq=message.seq,
            session=report.session,
            rival=report.rival,
            nodes=tuple(n for n in nodes if n.id not in known or not n.same(known[n.id].ray)),
            dead_nodes=tuple(ray_id for ray_id in known if ray_id not in live),
            queue=_changed(asks, report.queue),
            declared=_changed(asks, report.declared),
            withdrawn=_withdrawn(asks, demands),
            drains=None if report.drains == head.drains else report.drains,
        )
        turn.emit(event, message.trace)
        turn.desk.reported_nodes = report.nodes
        turn.wake(turn.now)
    if message.seq == head.seq:
        _hear_head(turn, at)
    return None


def _accept_beat(turn: Turn, message: Beat, at: float) -> None:
    head = turn.cluster.head
    if message.incarnation in turn.cluster.producers:
        _renew_lease(turn, message.incarnation, at)
    elif (message.incarnation, message.seq) == (head.bridge, head.seq):
        _hear_head(turn, at)


def _hear_head(turn: Turn, at: float) -> None:
    desk = turn.desk
    if desk.awaits_report or not turn.has_fresh_report:
        turn.wake(turn.now)
    desk.heard_at = max(desk.heard_at, at)
    is_news = at > desk.unreachable_at and turn.now - at <= FRESH_S
    if is_news and turn.cluster.head.silent_since is not None:
        turn.emit(log.HeadReturned())
        desk.silence_explained_at = -inf
        desk.liveness_due_at = min(desk.liveness_due_at, at + SILENT_AFTER_S)


def _accept_unreachable(turn: Turn, message: Unreachable, at: float) -> None:
    head, desk = turn.cluster.head, turn.desk
    if at < desk.heard_at or not _is_followed(turn, message.incarnation, at):
        return
    if _is_being_dismantled(turn):
        return
    desk.unreachable_at = max(desk.unreachable_at, at)
    # Two bridges with two complaints must not take turns in the log.
    may_explain = turn.now - desk.silence_explained_at >= SILENCE_EXPLAINED_EVERY_S
    if head.silent_since is None or (may_explain and head.silence != message.reason):
        turn.emit(log.HeadSilenced(reason=message.reason))
        desk.silence_explained_at = turn.now
        turn.wake(turn.now)


def _is_being_dismantled(turn: Turn) -> bool:
    """Its head is then expected to go, which is no cause for alarm."""
    return turn.cluster.deletion is not None and not turn.cluster.nodes


def check_liveness(turn: Turn) -> None:
    """Beats are not logged, so a new leader gives every producer its full time."""
    cluster, desk = turn.cluster, turn.desk
    desk.liveness_due_at = inf

    def has_lapsed(heard_at: float, allowed_s: float) -> bool:
        deadline = max(heard_at, desk.opened_at) + allowed_s
        if turn.now >= deadline:
            turn.wake(turn.now)
            return True
        desk.liveness_due_at = min(desk.liveness_due_at, deadline)
        return False

    if cluster.head.silent_since is None and has_lapsed(desk.heard_at, SILENT_AFTER_S):
        if _is_being_dismantled(turn):
            desk.liveness_due_at = turn.now + SILENT_AFTER_S
        else:
            turn.emit(log.HeadSilenced(reason=f"no report came for {SILENT_AFTER_S:g} s"))
    for source, producer in list(cluster.producers.items()):
        if source != HEAD and has_lapsed(desk.beats.get(source, -inf), producer.lease_s):
            turn.emit(log.LeaseLapsed(producer=source, name=producer.name))
            desk.beats.pop(source, None)
