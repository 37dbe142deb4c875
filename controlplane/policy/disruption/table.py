"""The causes of removal, in the order in which they choose nodes, and what each may override."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from controlplane.policy.disruption.causes import (
    age,
    borrowed,
    cost,
    idle,
    limit,
    ordered,
    outdated,
    prepaid,
    room,
    starved,
    warned,
)
from controlplane.policy.disruption.scene import Candidate, Scene
from controlplane.state.records import Cluster, Node


class Rule(NamedTuple):
    find: Callable[[Scene], Iterable[Candidate]]
    replaces_while: Callable[[Cluster, list[Node]], object] | None = None
    """With this, room is bought first, within the budget and the windows, while it holds."""
    is_slow: bool = False
    """It is asked only in reviews, as every cause that replaces nodes is."""
    breaks_minimum: bool = False
    """At a maximum, one node at a time may go before its replacement is bought."""
    insists: bool = False
    """The node must go although work queues for it. Otherwise it is opened again for that work."""
    is_urgent: bool = False
    """Others are owed its room, so tasks from before the drain may count as having turned over."""
    awaits_pins: bool = False
    """It stays closed until its pinned work has ended. Otherwise such work calls the drain off."""


CAUSES: dict[str, Rule] = {
    "ordered": Rule(ordered.find, insists=True, awaits_pins=True),
    "warned": Rule(warned.find),
    "idle": Rule(idle.find),
    "limit": Rule(limit.find, insists=True),
    "borrowed": Rule(borrowed.find, insists=True, is_urgent=True),
    "room": Rule(room.find),
    "starved": Rule(starved.find, is_slow=True, insists=True),
    "outdated": Rule(outdated.find, outdated.is_wanted, breaks_minimum=True),
    "age": Rule(age.find, age.is_wanted, breaks_minimum=True),
    "prepaid": Rule(prepaid.find, prepaid.is_wanted),
    "cost": Rule(cost.find, cost.is_wanted),
}


def cause_of_drain(node: Node) -> str:
    """An operator's order, or a deadline, may come in the middle of another drain."""
    is_ordered = (node.dismissal and node.dismissal.by) or node.drain_deadline is not None
    return "ordered" if is_ordered else node.drain_cause
