"""The shape of a scale-up's trace, as it arrives over OTLP."""

import anyio
import pytest

from controlplane.telemetry import setup_tracing, span
from controlplane.telemetry.metrics import REGISTRY
from provider_adapters import ProviderError
from tests.support.live_plane import live_plane
from tests.support.traces import OtlpReceiver, get_json
from tests.support.waiting import eventually

pytestmark = pytest.mark.anyio

SPOT = {"resources": {"CPU": 4}, "max_workers": 5, "hourly_cost": 0.1, "node_config": {}}


@pytest.fixture
def receiver():
    with OtlpReceiver() as receiver, pytest.MonkeyPatch.context() as patch:
        for name, value in (receiver.environment | {"OTEL_BSP_SCHEDULE_DELAY": "20"}).items():
            patch.setenv(name, value)
        setup_tracing("test")
        yield receiver
    setup_tracing("test")


@pytest.fixture
async def live(receiver, store):
    async with live_plane(store) as live:
        yield live


def named(receiver, name):
    return [span for span in receiver.spans if span.name == name]


def ancestry(receiver, leaf):
    by_id = {span.id: span for span in receiver.spans}
    line = [leaf]
    while line[0].parent:
        line.insert(0, by_id[line[0].parent])
    return [span.name for span in line[:-1]]


async def test_a_launch_continues_one_demands_trace_and_links_to_the_others(live, receiver):
    await live.add_cluster()
    await live.client.pause()
    one = await live.public_client.declare("research", [{"id": "one", "resources": {"CPU": 1}}])
    two = await live.public_client.declare("research", [{"id": "two", "resources": {"CPU": 2}}])
    await one.verdicts()
    await two.verdicts()
    await live.client.resume()
    [last] = await eventually(lambda: named(receiver, "nodes acknowledged"), "the acknowledgement")

    [launch] = named(receiver, "launch requested")
    assert sorted([launch.parent, *launch.links]) == sorted(s.id for s in named(receiver, "demand"))
    assert len(launch.links) == 1
    assert ancestry(receiver, last) == ["demand", "launch requested", "provider confirm"]
    [boot], [create] = named(receiver, "boot"), named(receiver, "provider create")
    assert (boot.parent, create.parent) == (launch.id, launch.id)
    [created] = named(receiver, "machines created")
    assert created.parent == create.id
    assert boot.started < created.ended
    [explained] = await live.client.explain(launch.attributes["tidegate.launch_id"])
    assert explained.trace_id == launch.trace


async def test_a_fallback_shows_in_the_trace_that_the_page_links_to(live, receiver, monkeypatch):
    monkeypatch.setenv("TIDEGATE_TRACE_URL", "http://jaeger.test")
    live.cloud.refusals["spot"] = ProviderError("try_another_type", "sold out")
    await live.add_cluster(available_node_types={"spot": SPOT})
    await live.public_client.declare("research", [{"id": "etl", "resources": {"CPU": 4}}])
    await eventually(lambda: named(receiver, "nodes acknowledged"), "the acknowledgement")

    calls = [
        (s.attributes["tidegate.node_type"], s.error) for s in named(receiver, "provider create")
    ]
    assert calls == [("spot", "try_another_type: sold out"), ("c4", None)]
    [trace] = {span.trace for span in receiver.spans}
    url = await live.serve_page() + "api/explain?id=etl"
    [explained] = (await anyio.to_thread.run_sync(get_json, url))["explanations"]
    assert explained["trace_url"] == f"http://jaeger.test/trace/{trace}"


async def test_reports_beats_and_listings_make_no_spans(live, receiver):
    def listings():
        labels = {"provider": "process", "order": "list", "outcome": "ok"}
        return REGISTRY.get_sample_value("tidegate_orders_total", labels) or 0

    async def is_active():
        return (await live.client.status()).clusters[0].condition == "active"

    before = listings()
    await live.add_cluster()
    await eventually(is_active, "the head's report")
    await eventually(lambda: listings() > before, "a listing")
    with span("marker"):
        pass
    await eventually(lambda: named(receiver, "marker"), "the export")
    assert [span.name for span in receiver.spans] == ["marker"]


async def test_a_secret_that_a_provider_quotes_stays_out_of_the_trace(live, receiver):
    live.cloud.refusals["c4"] = RuntimeError("the key planted-secret-4711 was refused")
    await live.add_cluster(provider={"type": "process", "api_key": "planted-secret-4711"})
    await live.public_client.declare("research", [{"id": "etl", "resources": {"CPU": 4}}])
    [call, *_] = await eventually(lambda: named(receiver, "provider create"), "the call")
    assert call.error.startswith("outcome_unknown")
    assert b"planted-secret-4711" not in b"".join(receiver.bodies)
