"""A cloud that keeps its own ledger, and the provider that calls it. It runs on real time."""

import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import anyio

from controlplane.model.cluster import ClusterConfig, ClusterSpec, NodeType
from controlplane.model.machine import Host, Machine
from provider_adapters.base import Provider


def fake_config(name="a", *, max_workers=10, document=None, node_types=None, **node_type):
    """A cluster of one-CPU workers named `small`."""
    small = NodeType(**{"resources": {"CPU": 1}, "max_workers": max_workers, **node_type})
    spec = ClusterSpec(
        name=name,
        provider="fake",
        config_hash=f"hash-{name}",
        node_types=node_types or {"small": small},
        max_workers=max_workers,
        settle_seconds=0,
    )
    return ClusterConfig(spec=spec, document=document or {})


@dataclass
class LedgerLine:
    id: str
    plane_id: str
    cluster: str
    launch_id: str
    node_type: str
    created_at: float
    ended_at: float | None = None
    busy: bool = False
    """Kept up to date by the machine's head."""


class FakeCloud:
    def __init__(self, *, idempotent=True, listing_lag_s=0.0, latency_s=0.0, call_timeout_s=60.0):
        self.idempotent = idempotent
        self.listing_lag_s = listing_lag_s
        self.latency_s = latency_s
        self.call_timeout_s = call_timeout_s
        self.ledger = []
        self.by_cluster = defaultdict(dict)
        """The running machines, by cluster and id."""
        self.creations = Counter()
        """By launch, the calls that made machines."""
        self.ended_busy = []
        self.refusals = {}
        """By node type, an exception for `create` to raise."""
        self.answering = anyio.Event()
        """Replace it with an unset event to make creates take effect, but not answer."""
        self.answering.set()
        self._by_launch = {}
        self._random = random.Random(0)

    def running(self, cluster=None):
        """Safe to call from another thread."""
        groups = list(self.by_cluster.values()) if cluster is None else [self.by_cluster[cluster]]
        return [line for group in groups for line in group.copy().values()]

    def peak(self, cluster=None, ignoring=()):
        """The most machines that ever ran at once, without those of some launches."""
        lines = [
            x for x in self.ledger if cluster in (None, x.cluster) and x.launch_id not in ignoring
        ]
        changes = [(line.created_at, 1) for line in lines]
        changes += [(line.ended_at, -1) for line in lines if line.ended_at]
        count = peak = 0
        for _, change in sorted(changes):
            count += change
            peak = max(peak, count)
        return peak

    def provider(self, context):
        """A `provider_factory` for an adapter worker in this process."""
        return FakeProvider(context, self.call, **self.traits())

    def traits(self):
        names = ("idempotent", "listing_lag_s", "call_timeout_s")
        return {name: getattr(self, name) for name in names}

    async def call(self, method, *arguments):
        await self._travel()
        answer = getattr(self, method)(*arguments)
        await self._travel()
        if method == "create":
            await self.answering.wait()
        return answer

    async def _travel(self):
        if self.latency_s:
            await anyio.sleep(self._random.uniform(0, self.latency_s))

    def create(self, plane_id, cluster, launch_id, node_type, count):
        if node_type in self.refusals:
            raise self.refusals[node_type]
        if not (self.idempotent and launch_id in self._by_launch):
            self.creations[launch_id] += 1
            numbers = range(len(self.ledger), len(self.ledger) + count)
            now = time.time()
            lines = [
                LedgerLine(f"m-{n}", plane_id, cluster, launch_id, node_type, now) for n in numbers
            ]
            self._by_launch[launch_id] = lines
            self.ledger += lines
            self.by_cluster[cluster].update((line.id, line) for line in lines)
        return [_described(line) for line in self._by_launch[launch_id]]

    def list(self, plane_id, cluster):
        visible_before = time.time() - self.listing_lag_s
        return [
            _described(line)
            for line in self.by_cluster[cluster].values()
            if line.plane_id == plane_id and line.created_at <= visible_before
        ]

    def terminate(self, cluster, machine_ids):
        """Ends whatever it is told to, so that a wrong order shows in the ledger."""
        for machine_id in machine_ids:
            if line := self.by_cluster[cluster].pop(machine_id, None):
                line.ended_at = time.time()
                if line.busy:
                    self.ended_busy.append(line.id)
        return list(machine_ids)


def _described(line):
    return line.id, line.launch_id, line.node_type, "gone" if line.ended_at else "running"


class FakeProvider(Provider):
    """`call` is `FakeCloud.call`, or its stand-in in another process."""

    def __init__(self, context, call, *, idempotent, listing_lag_s, call_timeout_s):
        super().__init__(context)
        self.idempotent = idempotent
        self.listing_lag_s = listing_lag_s
        self.call_timeout_s = call_timeout_s
        self._call = call
        self._cluster = context.config.spec.name
        self._owner = (context.plane_id, self._cluster)

    async def create(self, launch):
        made = await self._call("create", *self._owner, launch.id, launch.node_type, launch.count)
        return [_machine(*fields) for fields in made]

    async def list_machines(self):
        return [_machine(*fields) for fields in await self._call("list", *self._owner)]

    async def terminate(self, machine_ids):
        return await self._call("terminate", self._cluster, list(machine_ids))


def _machine(machine_id, launch_id, node_type, state):
    hosts = (Host(instance_id=machine_id),)
    return Machine(
        id=machine_id, launch_id=launch_id, node_type=node_type, state=state, hosts=hosts
    )
