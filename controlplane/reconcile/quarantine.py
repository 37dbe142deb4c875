"""A fault in one cluster's turn quarantines that cluster, and the others go on."""

from collections.abc import Callable, Mapping
from typing import TypeVar, TypeVarTuple

from controlplane.events import log
from controlplane.reconcile.desk import Desk
from controlplane.reconcile.journal import Journal
from controlplane.reconcile.turn import Turn

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Guard:
    """For one step."""

    def __init__(self, journal: Journal, desks: Mapping[str, Desk]) -> None:
        self.journal = journal
        self.desks = desks

    def run(
        self, name: str, work: Callable[[Turn, *Arguments], T], *arguments: *Arguments
    ) -> T | None:
        """None if the cluster is unknown or quarantined, or if `work` raises."""
        clusters = self.journal.state.clusters
        cluster = clusters.get(name)
        if cluster is None or cluster.quarantine:
            return None
        turn = Turn(self.journal, cluster, self.desks[name])
        try:
            return work(turn, *arguments)
        except Exception as error:
            if name in clusters:
                turn.emit(log.ClusterQuarantined(reason=_describe_fault(error)))
            return None


def _describe_fault(error: Exception) -> str:
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    place = f" in {frame.tb_frame.f_code.co_qualname}, line {frame.tb_lineno}" if frame else ""
    return f"{type(error).__name__}{place}: {error}"
