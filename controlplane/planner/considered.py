"""Says why each node type was chosen for a work, or lost."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from controlplane.model.demand import Consideration
from controlplane.model.resources import format_amount
from controlplane.planner.catalog import Budget, Kind
from controlplane.planner.conventions import IMPLICIT_PREFIX
from controlplane.planner.preference import Tier, are_twins, ranks_without_prices, tier
from controlplane.planner.work import Part


@lru_cache(maxsize=4096)
def _consideration(node_type: str, chosen: bool, reason: str) -> Consideration:
    return Consideration(node_type=node_type, chosen=chosen, reason=reason)


class Considerer:
    """Explains the choices of one plan."""

    def __init__(self, kinds: Sequence[Kind], budget: Budget) -> None:
        self._without_prices = ranks_without_prices(kinds)
        self._unavailable = {kind: why_unavailable(kind, budget) for kind in kinds}

    def consider(self, parts: Sequence[Part], chosen: Collection[str]) -> tuple[Consideration, ...]:
        """Every type, the chosen ones first."""
        winners = [kind for kind in self._unavailable if kind.name in chosen]
        won, lost = list[Consideration](), list[Consideration]()
        for kind, unavailable in self._unavailable.items():
            for part in parts:
                if kind.name in part.fits:
                    if kind in winners:
                        reason = _holds(kind, part)
                    else:
                        reason = unavailable or _why_lost(kind, part, winners, self._without_prices)
                    break
            else:
                reason = why_unfit(kind, parts[0])
            (won if kind in winners else lost).append(
                _consideration(kind.name, kind in winners, reason)
            )
        return (*won, *lost)


@lru_cache(maxsize=4096)
def _too_small(name: str, has: float, needs: float) -> str:
    amounts = format_amount(name, has), format_amount(name, needs)
    return f"it has {amounts[0]} {name}, and {amounts[1]} is needed on one node"


def why_unfit(kind: Kind, part: Part) -> str:
    if part.rule.terms and (term := part.rule.unmet_term(kind.labels)):
        return f"its labels do not match {term}"
    size = kind.offer.resources
    for name, amount in part.resources.items():
        has = size.get(name, 0)
        if has >= amount or name in kind.unknown or name.startswith(IMPLICIT_PREFIX):
            continue
        return _too_small(name, has, amount) if has else f"it has no {name}"
    if unknown := [name for name in kind.unknown if name in part.resources]:
        return f"its {', '.join(unknown)} is not declared, and unknown until a node joins"
    return "the fractions asked for do not fit on its devices"


def why_unavailable(kind: Kind, budget: Budget) -> str | None:
    if budget.allows(kind.name):
        return None
    if kind.offer.unavailable:
        return kind.offer.unavailable
    if budget.nodes[kind.name] <= 0:
        return f"it is at its max_workers ({kind.offer.max_nodes})"
    labels = sorted(limit.label for limit in budget.exceeded_by(kind.name))
    return f"another would exceed {' and '.join(labels)}"


def _holds(kind: Kind, part: Part) -> str:
    each, price = kind.holds(part), kind.offer.hourly_cost
    holds = f"a node holds {each} {part.noun}{'s' * (each > 1)}"
    return holds if price is None else f"{holds} for {price:g} an hour"


def _why_lost(kind: Kind, part: Part, winners: Sequence[Kind], without_prices: set[int]) -> str:
    for rival in winners:
        if rival.name in part.fits:
            break
    else:
        return "the nodes that may still be bought would not hold a whole request"
    if kind.offer.rank != rival.offer.rank or without_prices:
        ours, theirs = tier(kind, part, without_prices), tier(rival, part, without_prices)
        if ours != theirs:
            return _why_tier_lost(kind, rival, ours, theirs)
    if kind.offer.hourly_cost == rival.offer.hourly_cost and are_twins(kind, rival):
        if rival.offer.spot and not kind.offer.spot:
            return f"it is the on-demand twin of {rival.name}"
        if kind.offer.resources == rival.offer.resources and rival.name < kind.name:
            return f"it ties with {rival.name}, which comes first by name"
    if kind.offer.hourly_cost is None:
        return f"{_holds(kind, part)}; {rival.name} fits the waiting work at least as closely"
    return f"{_holds(kind, part)}; the waiting work as a whole costs no more without it"


def _why_tier_lost(kind: Kind, rival: Kind, ours: Tier, theirs: Tier) -> str:
    if ours < theirs:
        return f"there is room on {rival.name} nodes that are launching anyway"
    if ours.negative_rank > theirs.negative_rank:
        if kind.offer.failures > rival.offer.failures:
            return "it failed earlier, so the others are tried first"
        return f"its priority ({kind.offer.priority}) is below that of {rival.name}"
    if ours.wastes_accelerator > theirs.wastes_accelerator:
        return "its accelerators are kept for work that needs them"
    return f"it has no hourly_cost, and {rival.name} has"
