"""Work that Ray does not count as busy, and work that a drain would wait for without end."""

import pytest

from tests.simulation.harness import cluster, play, sized, tasks

TYPES = {"large": sized(8, hourly_cost=0.8, max_workers=1), "small": sized(2, hourly_cost=0.2)}
THRIFTY = {"optimize": "cost", "disruption": {"after_s": 10}}
TRICKLE = tasks("light", 10_000, concurrency=1, runs_for=5, at=100, until=900)
with_and_without_optimize = pytest.mark.parametrize("keys", [{}, THRIFTY], ids=["plain", "thrifty"])


@with_and_without_optimize
def test_a_node_stays_while_a_default_actor_starts_on_it(keys):
    actor = {"id": "reader", "kind": "actor", "starts_in": 600}
    run = play(500, [actor], cluster=cluster(**keys))
    assert "still starting" in run.node_reasons("acknowledged")[0]
    assert (run.until(2000).interrupted, run.created, run.terminated) == (0, {"c4": 1}, {})


@with_and_without_optimize
def test_a_node_stays_while_one_of_its_processes_owns_something(keys):
    run = play(900, [tasks("parent", runs_for=10, owns_for=1000)], cluster=cluster(**keys))
    assert "a process that owns" in run.node_reasons("acknowledged")[0]
    assert (run.until(1500).interrupted, run.terminated) == (0, {"c4": 1})


def test_a_node_that_holds_a_result_is_not_replaced_and_the_reader_runs_on_it():
    first = tasks("first", cpu=8, runs_for=10, result_read_by="last")
    work = [first, TRICKLE, tasks("last", cpu=8, at=900, runs_for=10)]
    run = play(899, work, cluster=cluster(TYPES, **THRIFTY))
    assert (run.created, run.logged("replacement_started")) == ({"large": 1}, [])
    assert "objects that are still in use" in run.node_reasons("acknowledged")[0]
    assert run.until(1000).placed_at["last"] == 900


def test_a_move_is_called_off_when_a_task_leaves_a_result_on_the_closed_node():
    first = tasks("first", cpu=8, runs_for=10)
    slow = tasks("slow", cpu=0.5, at=80, runs_for=600, result_read_by="last")
    work = [first, slow, TRICKLE, tasks("last", cpu=8, at=900, runs_for=10)]
    document = cluster(TYPES, disruption={"max_age_s": 300})
    run = play(600, work, cluster=document)
    assert run.node_reasons("draining")
    assert run.until(1000).placed_at["last"] == pytest.approx(900, abs=10)
    assert run.interrupted == 0


def test_a_closed_node_is_opened_for_work_that_has_nowhere_else_to_go():
    work = [tasks("first", cpu=8, runs_for=10), tasks("slow", at=80), tasks("wide", cpu=6, at=900)]
    run = play(899, work, cluster=cluster(TYPES, disruption={"max_age_s": 300}))
    assert run.node_reasons("draining")
    assert run.until(1000).placed_at["wide"] == pytest.approx(900, abs=5)


def test_a_queue_that_cannot_use_a_closed_node_does_not_hurry_its_drain():
    first = tasks("first", cpu=8, runs_for=100, result_read_by="last")
    elsewhere = {"id": "train", "resources": {"GPU": 1}}
    work = [first, elsewhere, tasks("last", cpu=8, at=300, runs_for=10)]
    run = play(400, work, cluster=cluster(TYPES), commands=[{"at": 100, "do": "drain"}])
    assert run.placed_at["last"] == pytest.approx(300, abs=5)


def test_a_deleted_cluster_opens_a_node_for_the_task_that_its_result_waits_for():
    first = tasks("first", cpu=8, runs_for=100, result_read_by="last")
    work = [first, tasks("last", cpu=8, at=300, runs_for=10)]
    commands = [{"at": 100, "do": "drain"}, {"at": 200, "do": "delete"}]
    run = play(400, work, cluster=cluster(TYPES), commands=commands)
    assert run.placed_at["last"] == pytest.approx(300, abs=5)
    assert run.final_nodes == {}


def test_a_bridge_that_dies_leaves_no_node_closed():
    work = [tasks("first", cpu=8, runs_for=10), tasks("slow", at=80), tasks("wide", cpu=6, at=900)]
    faults = [{"kind": "crash", "role": "bridge", "at": 800, "until": 1000}]
    run = play(1100, work, cluster=cluster(TYPES, disruption={"max_age_s": 300}), faults=faults)
    assert run.placed_at["wide"] == pytest.approx(1000, abs=10)


@pytest.mark.parametrize(("long_requests", "nodes"), [(False, {"small": 1}), (True, {"large": 1})])
def test_a_replica_moves_only_if_its_requests_would_finish(long_requests, nodes):
    work = [tasks("chat", kind="serve", long_requests=long_requests, starts_in=30)]
    run = play(900, work, cluster=cluster(TYPES, **THRIFTY), nodes={"large": 1})
    assert (run.final_nodes, run.interrupted) == (nodes, 0)


def test_a_node_with_a_time_limit_is_drained_early_enough_for_its_long_tasks():
    work = [tasks("fit", 200, cpu=2, runs_for=900, concurrency=2)]
    run = play(9000, work, faults=[{"kind": "time_limit", "seconds": 2400}])
    assert (run.died, run.interrupted) == ({}, 0)
    assert run.terminated["c4"] >= 3


def test_a_drain_under_a_queue_waits_for_what_the_running_tasks_leave():
    work = [
        tasks("warm", 8, cpu=4, runs_for=5),
        tasks("parents", 3, cpu=4, at=200, runs_for=60, owns_for=40),
    ]
    types = {"c4": sized(4, max_workers=1)}
    run = play(900, work, types, nodes={"c4": 1}, commands=[{"at": 230, "do": "drain"}])
    assert run.interrupted == 0
