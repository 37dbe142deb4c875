"""Under `optimize: cost`, lasting work ends up on the cheapest nodes that can hold it."""

import pytest

from tests.simulation.harness import cluster, outcome, play, sized, tasks


def optimized(types, **keys):
    return cluster(types, optimize="cost", **keys)


def test_a_steady_stream_soon_costs_no_more_with_the_key_than_without():
    types = {"bit": sized(3, hourly_cost=0.2), "slab": sized(18, hourly_cost=0.9)}
    stream = [tasks("rows", 90_000, cpu=3, concurrency=6, runs_for=90)]
    plain, run = (
        play(2400, stream, cluster=file, boot_seconds=25)
        for file in (cluster(types), optimized(types))
    )
    assert run.final_nodes == plain.final_nodes == {"slab": 1}
    assert run.cost - plain.cost < 0.9 / 6, "ten minutes of one slab"


def test_replicas_on_a_small_node_each_are_merged_within_the_default_budget():
    types = {"solo": sized(5, hourly_cost=0.3), "trio": sized(15, hourly_cost=0.6)}
    run = play(
        2400, [tasks("rank", 6, cpu=5, kind="serve")], cluster=optimized(types), nodes={"solo": 6}
    )
    assert run.final_nodes == run.created == {"trio": 2}
    assert (run.interrupted, run.delay_seconds) == (0, 0)


def test_spot_nodes_that_are_sold_one_at_a_time_add_up_to_replace_a_large_node():
    types = {"bargain": sized(12, hourly_cost=0.2, spot=True), "giant": sized(48, hourly_cost=3.5)}
    run = play(
        3000,
        [tasks("search", 16, cpu=3, kind="serve")],
        cluster=optimized(types),
        nodes={"giant": 1},
        faults=[
            {"kind": "no_capacity", "node_type": "bargain", "until": 500},
            {"kind": "partial_fill", "node_type": "bargain", "count": 1, "at": 500},
        ],
    )
    assert run.final_nodes == run.created == {"bargain": 4}
    assert run.interrupted == 0


def test_idle_nodes_that_hold_a_floor_move_to_the_preferred_type_once_it_is_sold_again():
    types = {
        "reserved": sized(32, hourly_cost=0, priority=1, max_workers=3),
        "hourly": sized(32, hourly_cost=7),
    }
    floor = {"cron": "30 14 * * *", "duration_s": "3h", "resources": {"CPU": 96}}
    run = play(
        900,
        cluster=optimized(types, schedules=[floor]),
        starts_at="2027-05-04T14:20:00Z",
        faults=[{"kind": "no_capacity", "node_type": "reserved", "until": 900}],
    )
    assert run.final_nodes == {"hourly": 3}
    assert run.until(2700).final_nodes == {"reserved": 3}


@pytest.mark.parametrize("strategy", ["STRICT_PACK", "PACK"])
def test_replicas_that_are_placement_groups_are_gathered_after_a_peak(strategy):
    types = {"octo": {"resources": {"CPU": 64, "GPU": 8}, "hourly_cost": 24}}
    replica = {"kind": "serve", "strategy": strategy}
    work = []
    for n in range(3):
        work += [
            replica | {"id": f"chat{n}", "at": 150 * n, "bundles": [{"GPU": 1}] * 2},
            replica | {"id": f"rush{n}", "at": 150 * n, "bundles": [{"GPU": 3}] * 2, "until": 700},
        ]
    run = outcome(3000, work, cluster=optimized(types))
    assert run.created["octo"] >= 3
    assert (run.final_nodes, run.interrupted) == ({"octo": 1}, 0)


def test_no_node_is_replaced_by_its_own_type_as_part_of_a_merge():
    types = {"solo": sized(5, hourly_cost=0.3), "trio": sized(15, hourly_cost=0.6)}
    work = [tasks("rank", 4, cpu=5, kind="serve")]
    run = play(2400, work, cluster=optimized(types), nodes={"solo": 4})
    assert (run.created, run.final_nodes) == ({"trio": 1}, {"trio": 1, "solo": 1})


@pytest.mark.parametrize("budget", [1, 3, "100%"])
def test_half_empty_nodes_are_merged_without_buying_more_of_them(budget):
    types = {"duo": sized(10, hourly_cost=1)}
    work = []
    for n in range(6):
        work += [
            tasks(f"stays{n}", cpu=5, kind="serve", at=n),
            tasks(f"goes{n}", cpu=5, kind="serve", at=n, until=200),
        ]
    file = optimized(types, disruption={"budget": budget}, wait_cost={"serve": 0})
    run = play(2400, work, cluster=file, nodes={"duo": 6})
    assert (run.created, run.final_nodes, run.interrupted) == ({}, {"duo": 3}, 0)
