"""Capacity that is bought ahead of work is there when the work comes, and can host it."""

import re

from tidegate.simulation import parse_scenario
from tidegate.simulation.world import World

from tests.simulation.harness import cluster, outcome, play, sized, tasks

BOOT_S = 260


def test_headroom_is_kept_on_a_node_that_the_clusters_replicas_fit():
    types = {
        "pair": {"resources": {"CPU": 12, "GPU": 2}, "hourly_cost": 2},
        "octo": {"resources": {"CPU": 64, "GPU": 8}, "hourly_cost": 9.5},
    }
    replica = {"kind": "serve", "resources": {"GPU": 8}}
    run = outcome(
        1000,
        [replica | {"id": "base"}, replica | {"id": "extra", "at": 950}],
        cluster=cluster(types, headroom={"GPU": 8}),
        boot_seconds=BOOT_S,
    )
    assert run.placed_at["extra"] == 950
    assert "pair" not in run.final_nodes


def test_a_surge_that_waited_for_a_slow_boot_counts_towards_the_forecast():
    work = [tasks(f"report{n}", 3, cpu=6, at=400 + 3600 * n, runs_for=420) for n in range(3)]
    file = cluster({"slow": sized(6, hourly_cost=0.8)}, forecast=True)
    run = play(8000, work, cluster=file, boot_seconds=BOOT_S)
    waits = [run.waiting[each["id"]]["mean_seconds"] for each in work]
    assert min(waits[:2]) >= BOOT_S
    assert waits[2] == 0


def restless_deployment(hours):
    """It gains two replicas every 20 minutes, and loses them 10 minutes later."""
    counts = [[at, 3 + 2 * (at // 600 % 2)] for at in range(0, 3600 * hours, 600)]
    return {"id": "api", "kind": "serve", "resources": {"CPU": 4}, "counts": counts}


def test_a_higher_wait_cost_buys_less_delay_for_a_higher_bill():
    def day(serve):
        types = {"c4": sized(4, hourly_cost=1)}
        file = cluster(types, optimize="cost", wait_cost={"serve": serve})
        return play(4 * 3600, [restless_deployment(4)], cluster=file, boot_seconds=BOOT_S)

    patient, hurried = day(0), day(100)
    assert hurried.delay_seconds < 0.4 * patient.delay_seconds
    assert hurried.cost > patient.cost
    assert patient.logged("spare_changed") == []
    assert (patient.logged("demand_declared"), bool(hurried.logged("demand_declared"))) == (
        [],
        True,
    )


def test_a_steady_deployment_gets_no_spare_node():
    file = cluster({"c4": sized(4, hourly_cost=1)}, optimize="cost")
    assert play(4 * 3600, [tasks("api", 3, cpu=4, kind="serve")], cluster=file).created == {"c4": 3}


def test_a_spare_node_says_why_it_is_kept():
    file = cluster({"c4": sized(4, hourly_cost=1)}, optimize="cost", forecast=False)
    run = play(3 * 3600 + 500, [restless_deployment(4)], cluster=file, boot_seconds=BOOT_S)
    assert sum("spare" in reason for reason in run.node_reasons("acknowledged")) == 2
    assert run.until(3 * 3600 + 601).site.jobs[0].queued() == 0


def test_a_spare_node_that_is_bought_during_a_replacement_says_why():
    types = {
        "c4": sized(4, hourly_cost=1, max_workers=20),
        "bargain": sized(4, hourly_cost=0.3, max_workers=20, spot=True),
    }
    document = {
        "cluster": cluster(types, optimize="cost", forecast=False),
        "workload": [restless_deployment(4), tasks("base", 5, cpu=4, kind="serve")],
        "faults": [{"kind": "no_capacity", "node_type": "bargain", "until": 2400}],
        "boot_seconds": BOOT_S,
        "duration": 3300,
    }
    # The referee allows for spare nodes and for replacements, but not for both at once.
    world = World(parse_scenario(document))
    world.run(document["duration"])
    reasons = [r.event.reason for r in world.store.data.log if r.event.type == "launch_requested"]
    assert any(re.fullmatch(r"as spare capacity while \S+ is being replaced", r) for r in reasons)
