"""Two real heads on one plane."""

import pytest

from controlplane.model.cluster import PlaneLimits
from tests.support.ray_head import RayHead
from tests.support.ray_plane import cluster_document

pytestmark = pytest.mark.heavy

TYPES = {"c1": {"resources": {"CPU": 1}}}
GROUPS = "groups = [ray.util.placement_group([{'CPU': 1}]) for _ in range(5)]"


def test_two_heads_share_one_limit_by_weight(ray_plane, ray_head):
    with RayHead() as other:
        heads = {"heavy": ray_head, "light": other}
        drivers = {name: head.driver() for name, head in heads.items()}
        for name, weight in (("heavy", 2), ("light", 1)):
            ray_plane.apply(cluster_document(name, heads[name], TYPES, weight=weight))
        ray_plane.client.apply(PlaneLimits(max_nodes=3))
        # Busy nodes are never taken back, so neither cluster may have a head start.
        ray_plane.client.pause()
        for driver in drivers.values():
            driver.run(GROUPS)

        def waiting(name):
            return sum(each.count for each in ray_plane.status(name).demands)

        def verdicts(name):
            return [each.verdict for each in ray_plane.status(name).demands]

        ray_plane.wait(lambda: waiting("heavy") == waiting("light") == 5, "both to wait")
        ray_plane.client.resume()
        ray_plane.wait(lambda: (waiting("heavy"), waiting("light")) == (3, 4), "the shares")
        assert [len(head.workers()) for head in heads.values()] == [2, 1]
        ray_plane.wait(lambda: verdicts("light") == ["blocked"], "the rest to be blocked")
        assert len(ray_plane.started_nodes()) == 3
