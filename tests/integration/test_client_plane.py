"""The client against a real reconciler, adapter worker and Redis."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import controlplane
from controlplane import AsyncClient, Client, InfeasibleDemandError, StoreError
from controlplane.client import asking
from controlplane.model.cluster import PlaneLimits
from tests.support.live_plane import reporting
from tests.support.operator_client import OperatorClient
from tests.support.research_cluster import cluster_config
from tests.support.services import free_port
from tests.support.waiting import wait_for


def cpus(count, each=1):
    return [{"id": "etl", "count": count, "resources": {"CPU": each}}]


@pytest.fixture
def client(redis_url, plane):
    with OperatorClient(redis_url, plane) as opened:
        yield opened


@pytest.fixture
def cloud(start_roles, redis_url, plane, client):
    cloud = start_roles(redis_url, plane)
    assert client.apply(cluster_config(), wait_s=60).outcome == "accepted"
    with reporting(client, cloud):
        yield cloud


def demands_of(client):
    return {demand.id: demand.count for demand in client.status().clusters[0].demands}


def test_demand_is_declared_grown_and_withdrawn(client, cloud):
    with client.declare("research", cpus(6)) as lease:
        assert lease.wait_for_capacity(60)["etl"].verdict == "fits"
        assert len(cloud.running()) == 2
        lease.update(cpus(10))
        lease.wait_for_capacity(60)
        assert len(cloud.running()) == 3
        wait_for(lambda: demands_of(client) == {"etl": 10}, "the status")
        [why] = client.explain("etl")
        assert [option.node_type for option in why.considered if option.chosen] == ["c4"]
    wait_for(lambda: demands_of(client) == {}, "the withdrawal")


def test_waiting_for_infeasible_demand_raises_with_the_reason(client, cloud):
    lease = client.declare("research", cpus(1, each=64))
    assert lease.verdicts(60)["etl"].verdict == "infeasible"
    with pytest.raises(InfeasibleDemandError, match="64 CPU") as raised:
        lease.wait_for_capacity(60)
    assert list(raised.value.verdicts) == ["etl"]
    assert not cloud.running()


@pytest.mark.anyio
async def test_the_error_leaves_async_blocks_unwrapped(cloud, redis_url, plane):
    async def ask_too_much():
        async with (
            AsyncClient(redis_url, plane) as client,
            await client.declare("research", cpus(1, each=64)) as lease,
        ):
            await lease.wait_for_capacity(60)

    with pytest.raises(InfeasibleDemandError):
        await ask_too_much()


@pytest.mark.parametrize(("ending", "lease_s"), [("os._exit(0)", 0.5), ("pass", 3600)])
def test_demand_ends_with_its_process(client, cloud, redis_url, plane, ending, lease_s):
    program = (
        "import os, sys; from controlplane import Client;"
        f"Client(*sys.argv[1:]).declare('research', {cpus(1)}, lease_s={lease_s}).verdicts(60);"
        + ending
    )
    subprocess.run([sys.executable, "-c", program, redis_url, plane], check=True)
    wait_for(lambda: cloud.running() and demands_of(client) == {}, "the demand to end")


def test_many_threads_share_one_client(client, cloud):
    def declare(index):
        demand = {"id": f"job-{index}", "resources": {"CPU": 1}}
        return list(client.declare("research", [demand]).wait_for_capacity(60))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(declare, range(4))) == [[f"job-{index}"] for index in range(4)]


def test_closing_frees_a_thread_that_waits(client):
    lease = client.declare("research", cpus(1))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lease.verdicts)
        wait_for(waiting.running, "the thread to start")
        lease.withdraw()
        with pytest.raises(RuntimeError, match="closed"):
            waiting.result(60)
    client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.status()


def test_a_command_waits_for_a_leader_that_starts_later(
    client, start_roles, redis_url, plane, monkeypatch
):
    monkeypatch.setattr(asking, "LEADER_GRACE_S", 0.01)
    receipt = client.apply(cluster_config())
    assert (receipt.outcome, client.clusters(), client.status().leader) == ("queued", [], None)
    assert "no reconciler is running" in receipt.message
    start_roles(redis_url, plane)
    assert wait_for(client.clusters, "the queued command") == ["research"]


def test_events_are_paged_and_filtered(client, cloud):
    client.apply(PlaneLimits(max_nodes=3), wait_s=60)
    client.pause("research", wait_s=60)
    seen = client.events("research")
    assert {record.cluster for record in seen} == {"research"}
    [pause] = [record for record in seen if record.event.type == "pause_set"]
    assert [record.seq for record in client.events(after=1, limit=2)] == [2, 3]
    assert client.events("research", after=pause.seq - 1, limit=1) == [pause]


def test_an_unknown_cluster_gets_a_suggestion(client, cloud):
    with pytest.raises(LookupError, match="did you mean research"):
        client.status("reserch")
    assert client.pause("reserch", wait_s=60).outcome == "refused"


def test_without_a_server_the_client_says_how_to_get_one(own_environment):
    with pytest.raises(ConnectionError, match="tidegate up"):
        Client()


def test_an_unreachable_redis_fails_a_reading_with_the_public_error():
    with Client(f"redis://127.0.0.1:{free_port()}") as client, pytest.raises(StoreError):
        client.status()


def test_the_public_api_is_what_has_been_promised():
    assert " ".join(controlplane.__all__) == (
        "AsyncClient Client Demand DrainAnswer HeadReport InfeasibleDemandError RayNode StoreError"
    )


def test_importing_the_package_loads_nothing_until_a_name_is_used():
    program = "import sys, controlplane; print({'pydantic', 'redis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
    names = controlplane.__all__
    assert [getattr(controlplane, name).__name__ for name in names] == names
