"""The order of choice among types that can host a part."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from controlplane.model.resources import BYTE_RESOURCES
from controlplane.planner.catalog import Kind
from controlplane.planner.work import Part

# Ties are broken by surcharges too small to outweigh a price, or the surcharge before them.
_ON_DEMAND_SURCHARGE = 1e-6
_NODE_SURCHARGE = 1e-8
_RANK_SURCHARGE = 1e-12
_FREE_PRICE = 1e-9
# Ray keeps part of a machine's memory, so a measured type shows less than its unmeasured twin.
_TWIN_MEMORY_RATIO = 1.6


class Tier(NamedTuple):
    """Lower is better. Cost decides only between types of one tier."""

    negative_rank: int
    wastes_accelerator: bool
    unpriced: bool


def ranks_without_prices(kinds: Iterable[Kind]) -> set[int]:
    offers = (kind.offer for kind in kinds)
    return {offer.rank for offer in offers if offer.hourly_cost is None and offer.max_nodes}


def tier(kind: Kind, part: Part, without_prices: set[int]) -> Tier:
    offer = kind.offer
    wastes = kind.accelerated and not part.accelerated and offer.rank in without_prices
    return Tier(-offer.rank, wastes, offer.hourly_cost is None)


def prices_for(kinds: Sequence[Kind], wanted: Mapping[Part, int]) -> dict[Kind, float]:
    """What each type costs, or else its size in what is asked for. No two are equal."""
    if len(kinds) == 1:
        return {kinds[0]: 1.0}
    if any(kind.offer.hourly_cost is None for kind in kinds):
        prices = _sizes(kinds, wanted)
    else:
        prices = {kind: kind.offer.hourly_cost or _FREE_PRICE for kind in kinds}
    least = min(prices.values())
    return {
        kind: prices[kind] * (1 + _ON_DEMAND_SURCHARGE * (not kind.offer.spot))
        + least * (_NODE_SURCHARGE + _RANK_SURCHARGE * rank)
        for rank, kind in enumerate(sorted(kinds, key=plainness))
    }


def plainness(kind: Kind) -> tuple[int, float, float, str]:
    """Sorts first the type that brings least besides what is asked for."""
    size = kind.offer.resources
    extras = sum(1 for name in size if size[name] and name not in BYTE_RESOURCES)
    return extras, size.get("CPU", 0), size.get("memory", 0), kind.name


def _sizes(kinds: Sequence[Kind], wanted: Mapping[Part, int]) -> dict[Kind, float]:
    asked: dict[str, float] = {}
    for part, count in wanted.items():
        for name, amount in part.resources.items():
            asked[name] = asked.get(name, 0) + amount * count
    sizes = {
        kind: kind.offer.hosts
        * (sum(kind.offer.resources.get(name, 0) / asked[name] for name in asked) or 1.0)
        for kind in kinds
    }
    for spot in kinds:
        if spot.offer.spot:
            sizes[spot] = min(sizes[kind] for kind in kinds if are_twins(spot, kind))
    return sizes


def are_twins(one: Kind, other: Kind) -> bool:
    left, right = one.offer.resources, other.offer.resources
    less, more = sorted((left.get("memory", 0), right.get("memory", 0)))
    names = (left.keys() | right.keys()) - BYTE_RESOURCES
    return (
        one.offer.hosts == other.offer.hosts
        and (not less or more <= less * _TWIN_MEMORY_RATIO)
        and all(left.get(name, 0) == right.get(name, 0) for name in names)
    )
