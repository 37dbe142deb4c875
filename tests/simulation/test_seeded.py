"""Random scenarios keep every invariant, and give each of the referee's checks work to do."""

from collections import Counter
from functools import cache
from typing import get_args

import pytest

from controlplane.events.log import Event
from tests.simulation.generator import generate, plain, with_pools
from tests.simulation.harness import Run
from tests.simulation.planting import SEEDS
from tests.simulation.referee import Referee
from tests.simulation.seeded import run_seed

BATCH = 25

tally_of = cache(run_seed)


ONCE_FAILED = [206, 458, 629, 701, 870, 1444, 1775, 5185, 5704, 6258, 6530, 6760, 7082, 8136, 8486]
ONCE_FAILED += [1749, 1810, 4486, 5596, 5937, 8966, 9050, 900321, 901195, 901586, 901956]


@pytest.mark.parametrize("seed", ONCE_FAILED)
def test_a_seed_that_once_showed_a_fault_passes(seed):
    assert run_seed(seed)["launches"]


@pytest.mark.parametrize("seed", [460, 713])
def test_usage_replays_alike_whenever_the_leader_read_the_meter(seed):
    assert run_seed(seed, plain)["launches"]


def test_a_replacement_and_an_idle_timeout_in_one_step_do_not_break_a_minimum():
    assert run_seed(9765, plain)["busy nodes drained"]


@pytest.mark.parametrize("first", range(0, SEEDS, BATCH))
def test_random_faults_break_no_invariant_and_the_plane_converges(first):
    tally = sum(map(tally_of, range(first, first + BATCH)), Counter())
    assert tally["launches"] > 4 * BATCH
    assert tally["contests for free room"]


def test_nearly_every_launch_is_held_to_the_capacity_that_its_work_needs():
    tally = sum(map(tally_of, range(SEEDS)), Counter())
    held = sum(count for what, count in tally.items() if "launches held to the capacity" in what)
    assert held >= 0.98 * tally["launches"]


def test_the_seeds_exercise_every_check():
    tally = sum(map(tally_of, range(SEEDS)), Counter())
    least = {
        "replacements held to a saving": 10,
        "replacements of outdated nodes": 40,
        "replacements of old nodes": 10,
        "replacements cancelled": 10,
        "replacements stalled": 1,
        "busy nodes drained": 60,
        "borrowed nodes drained": 8,
        "borrowed nodes ended by force": 2,
        "contests between teams": 20,
        "drains for a warning with a deadline": 10,
        "drains for a warning with no deadline": 5,
        "drains held off by a starting actor": 3,
        "drains held off by an owner": 5,
        "drains held off by an object": 10,
        "drains held to the idle timeout": 200,
        "drains held to the room that Ray has": 5,
        "leaders that started from a snapshot": 50,
        "records within 1% of the cloud's": 55,
        "launches held to another type's price": 60,
        "launches for a schedule": 2,
        "launches for a forecast": 1,
    }
    assert {what: tally[what] for what in least if tally[what] < least[what]} == {}


def test_no_prepaid_pool_is_overfilled_and_the_record_has_its_unused_hours():
    tally = sum((run_seed(seed, with_pools) for seed in range(BATCH)), Counter())
    assert tally["nodes counted as prepaid"] > BATCH
    assert tally["moves into a prepaid pool"] > 5
    assert tally["launches held to a pool being full"] > 5
    assert tally["records with unused prepaid hours"] > BATCH / 2


def test_a_seed_gives_the_same_run_every_time():
    first, second = (Run(generate(7)).until(150).world.store.data.log for _ in range(2))
    assert first == second


def test_the_seeds_have_crowds_of_clusters_and_both_rules_of_placement():
    scenarios = list(map(generate, range(SEEDS)))
    assert sum(len(each["neighbours"]) >= 10 for each in scenarios) >= 4
    assert 20 <= sum(each.get("placement") == "spread" for each in scenarios) <= 50


def test_no_check_waits_for_an_event_that_the_log_does_not_have():
    kinds = {each.model_fields["type"].default for each in get_args(get_args(Event)[0])}
    assert {name.removeprefix("_on_") for name in dir(Referee) if name.startswith("_on_")} <= kinds
