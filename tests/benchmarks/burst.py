"""A burst of inbox events, through to the commit.

Declarations, each of which changes a count, are appended as fast as one process can. The clock runs
from the first append until every cluster's view shows its last one. The burst goes once to a single
cluster, and once to 200 clusters with 10,000 nodes, with one producer in each. The leader logs only
a producer's newest state of those that it reads together. So the fleet also gets the worst case:
ten producers a cluster take turns, and hardly any declaration can be passed over.
"""

import time

from tests.benchmarks.figures import Figure
from tests.benchmarks.rig import FLEET_CLUSTERS, NODES_A_CLUSTER, running_plane

MESSAGES_AN_APPEND = 500
TARGET_A_SECOND = 10_000


async def measure():
    figures = []
    # One inbox holds 20,000 entries.
    for what, clusters, producers, count in (
        ("one cluster", 1, 1, 19_000),
        ("the fleet", FLEET_CLUSTERS, 1, 100_000),
        ("the fleet from ten producers a cluster", FLEET_CLUSTERS, 10, 100_000),
    ):
        async with running_plane() as rig:
            await rig.add_clusters(clusters, NODES_A_CLUSTER)
            before = await rig.store.log.end()
            seconds = await _commit_burst(rig, count, producers)
            events = (await rig.store.log.end()).seq - before.seq
        title = f"{count:,} to {what}, logged as {events:,} events"
        figures.append(Figure(title, count / seconds, "a second", at_least=TARGET_A_SECOND))
    return figures


async def _commit_burst(rig, count, producers):
    """Returns the seconds that it took."""
    heads, started = list(rig.heads.values()), time.monotonic()
    for first in range(0, count, MESSAGES_AN_APPEND):
        numbers = range(first, min(count, first + MESSAGES_AN_APPEND))
        turns = (divmod(number, len(heads)) for number in numbers)
        await rig.send([heads[head].change_tasks(turn % producers) for turn, head in turns])
    await rig.until_committed(heads)
    return time.monotonic() - started
