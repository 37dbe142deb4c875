"""Gives every demand its verdict, and doubts a fit that Ray never bears out."""

from controlplane.events import log
from controlplane.model.demand import Verdict
from controlplane.model.view import DOUBTED
from controlplane.reconcile.problem import has_expired
from controlplane.reconcile.scale_up import Outlook
from controlplane.reconcile.sweep import sweep_trouble
from controlplane.reconcile.turn import Turn
from controlplane.state.records import Ask

SHORTEST_TRUST_S = 30

_EXPIRED = Verdict(
    verdict="fits", reason="it is older than the reservation expiry, and no longer keeps nodes"
)
_STUCK = Verdict(
    verdict="blocked",
    reason="it seems to fit a running node, yet Ray does not place it, and a new node did not help",
)
_STUCK_ALONE = Verdict(
    verdict="blocked",
    reason="it seems to fit a running node, yet Ray does not place it, and no type could host it",
)


def block_everything(turn: Turn, reason: str) -> None:
    blocked = log.Assessment(verdict=Verdict(verdict="blocked", reason=reason))
    _record(turn, {key: blocked for key, _ in turn.cluster.asks()}, [])


def assess(turn: Turn, outlook: Outlook) -> None:
    asks = dict(turn.cluster.asks())
    assessments = {key: _assessment(turn, outlook, key, ask) for key, ask in asks.items()}
    # Queued work that a declaration accounts for shares the declaration's fate.
    declared = {
        ask.demand.shape: key for key, ask in asks.items() if ask.waiting and not ask.queued
    }
    for key, ask in asks.items():
        if ask.queued and not ask.waiting and ask.demand.shape in declared:
            assessments[key] = assessments[declared[ask.demand.shape]]
    _record(turn, assessments, outlook.allowed.notices)
    if turn.may_act:
        for ask in asks.values():
            _doubt_if_stuck(turn, ask)


def _assessment(turn: Turn, outlook: Outlook, key: str, ask: Ask) -> log.Assessment:
    if has_expired(turn, ask):
        return log.Assessment(verdict=_EXPIRED)
    whole, verdict = outlook.whole.verdicts[key], outlook.allowed.verdicts[key]
    if whole.verdict == "infeasible":
        return log.Assessment(verdict=_mindful_of_mismatches(turn, ask, whole))
    if elsewhere := outlook.allowed.verdicts.get(f"{DOUBTED}/{key}"):
        return log.Assessment(verdict=_of_doubted(turn, ask, verdict, elsewhere))
    hold = outlook.holds.get(key)
    is_short = whole.verdict == "blocked" or any(key in p.serves for p in outlook.whole.purchases)
    if hold is None or not is_short:
        return log.Assessment(verdict=whole if hold else verdict)
    if whole.verdict == "blocked" and hold.verdict.verdict != "fits":
        return log.Assessment(verdict=whole, held=True)
    return log.Assessment(verdict=hold.verdict if verdict.verdict == "fits" else verdict, held=True)


def _mindful_of_mismatches(turn: Turn, ask: Ask, infeasible: Verdict) -> Verdict:
    """Work that fits a type as declared, but not as it turned out, is told so."""
    demand = ask.demand
    selected = {
        label
        for selector in (demand.label_selector, *demand.bundle_label_selectors)
        for label in selector
    }
    for known in turn.cluster.types.values():
        if selected.intersection(known.missing_labels):
            reason = f"{known.mismatch}; mend its start commands or labels, or `retry` the type"
            return Verdict(verdict="blocked", reason=reason, considered=infeasible.considered)
    mismatches = [known.mismatch for known in turn.cluster.types.values() if known.mismatch]
    if not mismatches:
        return infeasible
    # Nothing is launched for infeasible work, so a size that has been mended would never show.
    note = f"{'; '.join(mismatches)}; if that has been mended, `retry` the type"
    return infeasible.model_copy(update={"reason": f"{infeasible.reason} ({note})"})


def _of_doubted(turn: Turn, ask: Ask, rest: Verdict, elsewhere: Verdict) -> Verdict:
    if elsewhere.verdict == "infeasible":
        return _STUCK_ALONE
    if elsewhere.verdict != "fits":
        reason = f"it seems to fit a running node, yet Ray does not place it; {elsewhere.reason}"
        return elsewhere.model_copy(update={"reason": reason})
    if rest.verdict != "fits":
        return rest
    was_stuck = ask.assessment is not None and ask.assessment.verdict == _STUCK
    return _STUCK if was_stuck or _has_long_seemed_to_fit(turn, ask) else elsewhere


def _has_long_seemed_to_fit(turn: Turn, ask: Ask) -> bool:
    backlog, assessment = turn.cluster.backlogs.get(ask.demand.shape), ask.assessment
    if not (backlog and assessment) or assessment.held or assessment.verdict.verdict != "fits":
        return False
    trust_s = max(SHORTEST_TRUST_S, 3 * turn.cluster.spec.settle_seconds)
    return turn.is_due(max(ask.assessed_at, backlog.fell_at) + trust_s)


def _doubt_if_stuck(turn: Turn, ask: Ask) -> None:
    """Declared work may simply not have been submitted, so only Ray's own queue is doubted."""
    if not (ask.queued and ask.waiting) or ask.demand.kind == "reservation":
        return
    shape = ask.demand.shape
    if _has_long_seemed_to_fit(turn, ask) and not turn.cluster.backlogs[shape].doubted_nodes:
        turn.emit(log.FitDoubted(shape=shape, ray_nodes=tuple(turn.cluster.head.nodes)))
        turn.wake(turn.now)


def _record(turn: Turn, assessments: dict[str, log.Assessment], notices: list[str]) -> None:
    cluster = turn.cluster
    changed = {
        key: new
        for key, ask in cluster.asks()
        if _gist(new := assessments[key]) != _gist(ask.assessment)
    }
    troubles = [sweep_trouble(turn), turn.desk.trouble]
    if turn.desk.sweep.head_error and cluster.head.silent_since is not None:
        troubles.append(f"the provider cannot find or start the head: {turn.desk.sweep.head_error}")
    all_notices = (*notices, *filter(None, troubles))
    if changed or all_notices != cluster.notices:
        turn.emit(log.DemandAssessed(assessments=changed, notices=all_notices))


def _gist(assessment: log.Assessment | None) -> tuple[str, str, bool] | None:
    if assessment is None:
        return None
    return assessment.verdict.verdict, assessment.verdict.reason, assessment.held
