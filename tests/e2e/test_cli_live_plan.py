"""`plan --ray-address` against a real head."""

import pytest

from tests.support.research_cluster import cluster_document
from tests.support.waiting import wait_for

pytestmark = pytest.mark.heavy


@pytest.fixture
def plan(tidegate, yaml_file, ray_head):
    file = yaml_file(cluster_document())
    return lambda *flags: tidegate("plan", file, "--ray-address", ray_head.address, *flags)


def test_a_live_queue_is_planned_for_and_the_head_is_left_as_it_was(
    plan, ray_head, ray_driver, monkeypatch
):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray_head.token)
    ray_driver.run("waiting = [ray.remote(num_cpus=2)(lambda: 0).remote() for _ in range(5)]")
    wait_for(lambda: plan("--json").json["launch"] == {"c4": 3}, "the queue to be planned for")
    text = plan().out
    assert "1 live Ray node · would launch 3 nodes" in text
    assert "5 × 2 CPU" in text
    assert not ray_head.status().HasField("autoscaling_state")
    assert ray_head.workers() == []


def test_a_wrong_token_is_named_as_the_cause_but_not_shown(plan, ray_head, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-token")
    ran = plan()
    assert (ran.code, ran.out) == (1, "")
    assert f"{ray_head.address} refused the token" in ran.err
    assert "not-the-token" not in ran.err
