"""Real drivers, a real head, and a plane of real processes with the `process` provider."""

import secrets

import pytest

from tests.support.ray_head import RayHead
from tests.support.ray_plane import cluster_document, nodes_under

pytestmark = pytest.mark.heavy

KILL_THE_PARENT = """
import os, sys
if any(word.endswith("-1.pid") for word in sys.orig_argv):
    os.kill(os.getppid(), 9)
"""


@pytest.fixture(scope="module")
def ray_head():
    with RayHead(settings={"RAY_enable_infeasible_task_early_exit": "true"}) as head:
        yield head


@pytest.fixture
def cluster(ray_plane, ray_head):
    """Applies the node types to a new cluster on the shared head, and returns its name."""
    name = f"c-{secrets.token_hex(3)}"

    def apply(node_types, **keys):
        ray_plane.apply(cluster_document(name, ray_head, node_types, **keys))
        return name

    yield apply
    ray_plane.delete(name)


def test_default_actors_start_workers_once_and_two_bridges_drain_them_once(
    ray_plane, ray_head, ray_driver, cluster
):
    ray_plane.start("head", name="second-head")
    types = {"c4": {"resources": {"CPU": 4}}}
    name = cluster(types)
    ray_driver.run("""
        @ray.remote
        class Actor:
            def ping(self): pass
        actors = [Actor.remote() for _ in range(4)]
        ray.get([actor.ping.remote() for actor in actors])
    """)
    ray_plane.wait(lambda: not ray_plane.status(name).demands, "the demand to be withdrawn")
    ray_plane.wait(lambda: "reading the head" in ray_plane.log("second-head"), "a second bridge")
    ray_plane.wait(lambda: [node.busy for node in ray_plane.nodes(name)] == [True], "a busy node")
    [worker] = ray_head.workers()

    ray_driver.run("del actors")
    cluster(types, idle_timeout_minutes=0.03)
    ray_plane.wait(lambda: not ray_plane.nodes(name), "the worker to end")
    ray_plane.kill("second-head")
    assert ray_plane.launched(name) == ["c4"]
    assert not ray_head.workers()
    assert not nodes_under(ray_plane.home)
    asked = [line for line in ray_head.log("gcs_server.out") if "HandleDrainNode" in line]
    calls = sum(worker.node_id.hex() in line for line in asked)
    assert calls == len(ray_plane.events(name, "drain_started")) > 0


def reserve_two_nodes(driver):
    driver.run("group = ray.util.placement_group([{'CPU': 1}] * 2, strategy='STRICT_SPREAD')")


def check_exactly_two_nodes(plane, head, driver, name):
    plane.wait(lambda: len(plane.nodes(name, "acknowledged")) == 2, "two workers")
    assert driver.run("group.wait(120)")
    plane.wait(lambda: not plane.status(name).demands, "the demand to be withdrawn")
    assert plane.launched(name) == ["c1", "c1"]
    assert len(plane.started_nodes(name)) == len(head.workers()) == 2


def test_a_reconciler_killed_in_mid_launch_buys_nothing_twice(
    ray_plane, ray_head, ray_driver, cluster
):
    name = cluster({"c1": {"resources": {"CPU": 1}}})
    reserve_two_nodes(ray_driver)
    ray_plane.wait(lambda: ray_plane.started_nodes(name), "the launch to begin")
    ray_plane.kill("reconciler")
    assert not ray_plane.nodes(name, "acknowledged")
    ray_plane.start("reconciler")
    check_exactly_two_nodes(ray_plane, ray_head, ray_driver, name)


def test_an_adapter_killed_in_mid_launch_starts_nothing_twice(
    ray_plane, ray_head, ray_driver, cluster, tmp_path
):
    # The process that is to become the second node kills the worker that has just spawned it.
    (tmp_path / "sitecustomize.py").write_text(KILL_THE_PARENT)
    ray_plane.stop("adapter")
    ray_plane.start("adapter", environment={"PYTHONPATH": str(tmp_path)})
    name = cluster({"c1": {"resources": {"CPU": 1}}})
    reserve_two_nodes(ray_driver)
    assert ray_plane.processes["adapter"].wait(180) == -9
    assert not ray_plane.events(name, "machines_created")
    ray_plane.start("adapter")
    check_exactly_two_nodes(ray_plane, ray_head, ray_driver, name)


def test_ray_status_shows_launches_and_failures(ray_plane, ray_head, ray_driver, cluster):
    broken = {"resources": {"CPU": 1, "rare": 1, "object_store_memory": 1000}}
    name = cluster({"broken": broken, "waiting": {"resources": {"CPU": 1, "other": 1}}})
    ray_driver.run("task = ray.remote(lambda: 1); a = task.options(resources={'rare': 1}).remote()")
    ray_plane.wait(lambda: ray_head.status().autoscaling_state.failed_instance_requests, "failure")

    # With no adapter worker, the next launch stays pending for as long as it takes to look.
    ray_plane.stop("adapter")
    try:
        ray_driver.run("b = task.options(resources={'other': 1}).remote()")
        ray_plane.wait(
            lambda: "waiting" in str(ray_head.status().autoscaling_state.pending_instance_requests),
            "the launch",
        )
        text = ray_head.ray_status()
        ray_driver.stop()
        ray_plane.wait(lambda: ray_plane.events(name, "launch_cancelled"), "the cancellation")
    finally:
        ray_plane.start("adapter")
    pending, _, failures = text.partition("Pending:")[2].partition("Recent failures:")
    assert "waiting, 1 launching" in pending
    assert "broken: LaunchFailed" in failures


def test_infeasible_work_is_reported_to_ray_until_the_file_allows_it(
    ray_plane, ray_head, ray_driver, cluster
):
    types = {"c1": {"resources": {"CPU": 1}}}
    name = cluster(types)
    error = ray_driver.run("""
        try:
            ray.get(ray.remote(lambda: 1).options(num_cpus=2).remote(), timeout=120)
        except Exception as raised:
            error = type(raised).__name__
        error
    """)
    assert error == "TaskUnschedulableError"

    def infeasible_groups():
        return ray_head.status().autoscaling_state.infeasible_gang_resource_requests

    ray_driver.run("group = ray.util.placement_group([{'CPU': 2}])")
    ray_plane.wait(infeasible_groups, "the group to be reported")
    assert not ray_plane.launched(name)

    cluster(types | {"c2": {"resources": {"CPU": 2}}})
    ray_plane.wait(lambda: not infeasible_groups(), "the report to be withdrawn")
    assert ray_driver.run("ray.get(ray.remote(lambda: 1).options(num_cpus=2).remote())") == 1
    assert set(ray_plane.launched(name)) == {"c2"}
