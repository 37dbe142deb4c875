"""One pass over a scene: minimums, waiting work, reservations and then headroom."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby, takewhile

from controlplane.planner.catalog import Budget, Kind
from controlplane.planner.packing import Packing
from controlplane.planner.pool import Run, Use
from controlplane.planner.preference import plainness, ranks_without_prices, tier
from controlplane.planner.scene import Scene
from controlplane.planner.spares import spare_hosts
from controlplane.planner.work import Part, Work


class Draft:
    """What the planner makes of a scene when the nodes in `ordered` are already on their way."""

    def __init__(self, scene: Scene, ordered: Mapping[Kind, int]) -> None:
        self.scene = scene
        self.needed: dict[str, str] = {}
        self.wanted: dict[Kind, int] = {}
        """How many of the nodes that are ordered or bought have a purpose."""
        self.uses: dict[Work, list[Use]] = {}
        self.probes: dict[Work, Kind] = {}
        """Work that waits for a node to show its type's size."""
        self.minimums: dict[Kind, int] = {}
        """Nodes that each type still lacks, before any purchase."""
        self._spares_kept = False

        budget = Budget.now(scene.problem.offers, scene.problem.limits)
        packing = self.packing = Packing(scene.kinds, budget, [], len(scene.hosts))
        packing.may_hedge = not ordered
        new = [run for kind, count in ordered.items() for run in packing.buy(kind, count)]
        packing.runs = scene.free_runs + new + self._buy_minimums(ordered)
        self.left = packing.place(scene.waiting)
        self._record(packing.uses)
        if scene.floors:
            self._place_floors()
        if scene.headroom:
            placed = len(packing.uses)
            packing.runs = self._needed_first(packing.runs)
            self.left |= packing.place(scene.headroom)
            self._record(packing.uses[placed:])
        for work, left in self.left.items():
            if left:
                self._probe(work)
            if left and work.gang:
                self._hold_for_gang(work)
        self._keep_minimums()

    def nodes(self) -> dict[Kind, int]:
        """All that is ordered or bought, by type."""
        nodes: dict[Kind, int] = {}
        for kind, _, count in self.packing.bought:
            nodes[kind] = nodes.get(kind, 0) + count
        return nodes

    def keep(self, first: int, hosts: int, why: str) -> None:
        """Marks the hosts at these positions as needed."""
        supply = self.scene.hosts
        if first < len(supply):
            for host in supply[first : first + hosts]:
                if host.node is not None and (host.idle or not host.joined):
                    self.needed.setdefault(host.node, why)
            return
        # Only a draft that buys nothing more is asked what it wants, and it has one order a type.
        bought = self.packing.bought
        kind, start, _ = bought[bisect_right(bought, first, key=lambda order: order.first) - 1]
        self._want(kind, -(-(first + hosts - start) // kind.offer.hosts))

    def keep_spares(self) -> None:
        """Keeps more of the nodes on their way, since Ray may pack worse than this draft."""
        if self._spares_kept:
            return
        self._spares_kept = True
        scene, waiting = self.scene, dict[Part, int]()
        for work in scene.waiting:
            for use in self.uses.get(work, ()):
                waiting[use.part] = waiting.get(use.part, 0) + use.placed
            if self.left[work] and not work.gang:
                [part] = work.options[0]
                waiting[part] = waiting.get(part, 0) + self.left[work]
        if len(waiting) < 2:
            return
        coming = takewhile(lambda host: not host.joined, reversed(scene.hosts))
        if self.wanted != self.nodes() or any(host.node not in self.needed for host in coming):
            kept: dict[int, int] = {}
            for part, run, hosts in spare_hosts(scene.free_runs + self.packing.new_runs(), waiting):
                if hosts > kept.get(run.first, 0):
                    kept[run.first] = hosts
                    self.keep(run.first, hosts, scene.work_of[part].label)

    def _hold_for_gang(self, work: Work) -> None:
        """Keeps what a gang has gathered while the rest of its nodes wait out a back-off."""
        main, budget = self.packing, self.packing.budget.copy()
        for offer in self.scene.problem.offers:
            budget.nodes.setdefault(offer.name, offer.max_nodes - offer.existing)
        if budget.nodes != main.budget.nodes:
            later = Packing(main.kinds, budget, main.runs.copy(), main.end)
            later.place([replace(work, count=1)])
            for use in later.uses:
                if use.run.first < len(self.scene.hosts):
                    self.keep(use.run.first, use.hosts, work.label)

    def _want(self, kind: Kind, nodes: int) -> None:
        self.wanted[kind] = max(self.wanted.get(kind, 0), nodes)

    def _record(self, uses: Iterable[Use]) -> None:
        for use in uses:
            work = self.scene.work_of[use.part]
            self.uses.setdefault(work, []).append(use)
            self.keep(use.run.first, use.hosts, work.label)

    def _buy_minimums(self, ordered: Mapping[Kind, int]) -> list[Run]:
        runs = []
        kinds = [kind for kind in self.scene.kinds if kind.offer.min_nodes]
        for kind in sorted(kinds, key=lambda kind: -kind.offer.rank):
            lacking = kind.offer.min_nodes - self.scene.nodes_by_type[kind.name]
            if lacking > 0:
                self.minimums[kind] = lacking
                self._want(kind, lacking)
                count = min(lacking - ordered.get(kind, 0), self.packing.budget.allows(kind.name))
                if count > 0:
                    runs += self.packing.buy(kind, count)
        return runs

    def _keep_minimums(self) -> None:
        for kind in self.scene.kinds:
            if minimum := kind.offer.min_nodes:
                hosts = [h for h in self.scene.hosts if h.node and h.node_type == kind.name]
                busy = {host.node for host in hosts if host.joined and not host.idle}
                nodes = list(dict.fromkeys(host.node for host in hosts if host.node))
                nodes.sort(key=lambda node: node not in busy and node not in self.needed)
                for node in nodes[:minimum]:
                    if node not in busy:
                        self.needed.setdefault(node, f"min_workers ({minimum}) of {kind.name}")

    def _place_floors(self) -> None:
        """A floor is packed against whole hosts, so work and what it bought count towards it."""
        main = self.packing
        floor = Packing(main.kinds, main.budget, [], main.end)
        floor.runs = self._needed_first(self.scene.total_runs + main.new_runs())
        self.left |= floor.place(self.scene.floors)
        main.budget, main.end = floor.budget, floor.end
        main.bought += floor.bought
        main.runs += floor.new_runs()
        self._record(floor.uses)

    def _needed_first(self, runs: Iterable[Run]) -> list[Run]:
        """Puts first the joined hosts that stay in any case, so that no other is kept for less."""
        supply, stay, others = self.scene.hosts, list[Run](), list[Run]()
        minimums = {kind.name: kind.offer.min_nodes for kind in self.scene.kinds}

        def stays(position: int) -> bool:
            host = supply[position]
            return not host.idle or host.node is None or host.node in self.needed

        for run in runs:
            if not run.joined:
                others.append(run)
                continue
            for staying, span in groupby(range(run.first, run.first + run.hosts), stays):
                positions = list(span)
                piece = run._replace(first=positions[0], hosts=len(positions))
                (stay if staying else others).append(piece)
        others.sort(key=lambda run: (not run.joined, not minimums.get(run.node_type or "")))
        return stay + others

    def _probe(self, work: Work) -> None:
        """Sees to it that one node comes to show its size, if that might place `work`."""
        scene, budget = self.scene, self.packing.budget
        kinds = scene.might_host(work)
        if not kinds or not scene.is_feasible(work):
            return
        without_prices, part = ranks_without_prices(scene.kinds), work.options[0][0]
        kinds.sort(
            key=lambda kind: (
                tier(kind, part, without_prices),
                kind.offer.hourly_cost or 0,
                not kind.offer.spot,
                plainness(kind),
            )
        )
        by_name, new = {kind.name: kind for kind in kinds}, self.nodes()
        for position, host in enumerate(scene.hosts):
            if not host.joined and host.node_type and host.node_type in by_name:
                self.probes[work] = by_name[host.node_type]
                self.keep(position, 1, work.label)
                return
        unseen = [kind for kind in kinds if not kind.offer.existing and budget.allows(kind.name)]
        for kind in ([kind for kind in kinds if kind in new] or unseen)[:1]:
            if kind not in new:
                self.packing.buy(kind, 1)
            self.probes[work] = kind
            self._want(kind, 1)
