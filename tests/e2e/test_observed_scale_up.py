"""One real scale-up, each role in its own process, seen by the real Jaeger and Prometheus."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.ray_plane import ROLES, RayPlane, cluster_document
from tests.support.services import free_port, program
from tests.support.traces import get_json, real_jaeger
from tests.support.waiting import wait_for

pytestmark = pytest.mark.heavy

RULES = Path(__file__).parents[2] / "deploy/helm/tidegate/files/alerts.yaml"
TYPES = {"small": {"resources": {"CPU": 1}, "max_workers": 1, "hourly_cost": 0.25}}


class ObservedPlane(RayPlane):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.health = {role: f"127.0.0.1:{free_port()}" for role in ROLES}

    def start(self, role, name=None):
        self.environment["TIDEGATE_HEALTH"] = self.health[role]
        super().start(role, name)


@contextmanager
def real_prometheus(folder, targets):
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "tidegate", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), f"--web.listen-address={address}", "--log.level=error"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield f"http://{address}/api/v1"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def seen(redis_url, ray_head, tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    with real_jaeger() as (jaeger, zipkin):
        tracing = {
            "OTEL_TRACES_EXPORTER": "zipkin_json",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": zipkin,
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        plane = ObservedPlane(redis_url, "observed", folder, tracing)
        with plane, real_prometheus(folder, list(plane.health.values())) as prometheus:
            plane.apply(cluster_document("research", ray_head, TYPES))
            job = "ray.get(ray.remote(lambda: 6 * 7).remote(), timeout=200)"
            assert ray_head.driver().run(job) == 42
            [node] = plane.wait(lambda: plane.nodes("research", "acknowledged"), "the node")
            yield SimpleNamespace(plane=plane, node=node, jaeger=jaeger, prometheus=prometheus)


def values(seen, query):
    answer = get_json(f"{seen.prometheus}/query?{urlencode({'query': query})}")
    return [float(series["value"][1]) for series in answer["data"]["result"]] if answer else []


def test_jaeger_holds_one_connected_trace_from_demand_to_acknowledgement(seen, ray_head):
    [explained] = seen.plane.client.explain(seen.node.id)
    expected = {
        ("tidegate-head", "demand"),
        ("tidegate-reconciler", "launch requested"),
        ("tidegate-adapter", "provider create"),
        ("tidegate-reconciler", "boot"),
        ("tidegate-adapter", "provider confirm"),
        ("tidegate-reconciler", "nodes acknowledged"),
    }

    def whole_trace():
        answer = get_json(f"{seen.jaeger}/api/traces/{explained.trace_id}")
        for trace in answer["data"] if answer else []:
            services = {id: process["serviceName"] for id, process in trace["processes"].items()}
            steps = {(services[s["processID"]], s["operationName"]) for s in trace["spans"]}
            return steps >= expected and trace
        return None

    trace = wait_for(whole_trace, "every step to reach Jaeger")
    spans = {span["spanID"]: span for span in trace["spans"]}
    roots = [span["operationName"] for span in spans.values() if not span["references"]]
    assert roots == ["demand"]
    assert all(ref["spanID"] in spans for span in spans.values() for ref in span["references"])
    assert ray_head.token not in json.dumps(trace)

    for service in ("tidegate-reconciler", "tidegate-adapter"):
        every = get_json(f"{seen.jaeger}/api/traces?service={service}")["data"]
        assert [each["traceID"] for each in every] == [trace["traceID"]]

    lines = [json.loads(line) for line in seen.plane.log("reconciler").splitlines()]
    [decision] = [line for line in lines if line["message"].startswith("launch ")]
    assert (decision["trace_id"], decision["cluster"]) == (explained.trace_id, "research")


def test_every_role_is_healthy_and_ready(seen):
    for role, address in seen.plane.health.items():
        for path in ("healthz", "readyz"):
            assert get_json(f"http://{address}/{path}") == {"ok": True, "roles": {role: "ok"}}


@pytest.mark.parametrize(
    ("query", "value"),
    [
        ("sum(up)", 3),
        ("sum(tidegate_leader)", 1),
        ('tidegate_nodes{cluster="research", state="acknowledged"}', 1),
        ("tidegate_hourly_cost", 0.25),
        ('tidegate_launched_nodes_total{outcome="joined"}', 1),
        ("tidegate_launch_seconds_count", 1),
        ("tidegate_register_seconds_count", 1),
        ('tidegate_orders_total{provider="process", order="create", outcome="ok"}', 1),
        ("sum(tidegate_inbox_lag_seconds_count) > bool 0", 1),
    ],
)
def test_prometheus_scrapes_the_scale_up(seen, query, value):
    wait_for(lambda: values(seen, query) == [value], f"{query} to be {value}")


def test_prometheus_loads_the_rules_and_they_notice_trouble(seen):
    def rules():
        [group] = get_json(f"{seen.prometheus}/rules")["data"]["groups"]
        return group["rules"]

    def noticed():
        return {rule["name"] for rule in rules() if rule["alerts"]}

    [written] = yaml.safe_load(RULES.read_text())["groups"]
    wait_for(lambda: values(seen, "sum(tidegate_leader)") == [1], "a scrape")
    wait_for(lambda: all(rule["health"] != "unknown" for rule in rules()), "an evaluation")
    wait_for(lambda: not noticed(), "a healthy plane to raise no alert")
    assert [(rule["name"], rule["health"]) for rule in rules()] == [
        (rule["alert"], "ok") for rule in written["rules"]
    ]

    with seen.plane.client.declare("research", [{"id": "train", "resources": {"GPU": 1}}]) as lease:
        lease.verdicts(timeout_s=90)
        seen.plane.kill("head")
        seen.plane.kill("adapter")
        seen.plane.client.sweep("research")
        trouble = {"TidegateHeadSilent", "TidegateWorkUnclaimed", "TidegateDemandStuck"}
        wait_for(lambda: noticed() >= trouble, trouble)
    seen.plane.kill("reconciler")
    wait_for(lambda: "TidegateNoLeader" in noticed(), "the leader to be missed")
