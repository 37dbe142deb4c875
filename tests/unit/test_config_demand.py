"""Demand files."""

import pytest

from controlplane.config import ConfigError, load_demand_file
from controlplane.model.demand import MAX_DEMANDS, Demand


def test_a_demand_file_is_read_with_units_and_defaults(cluster_files):
    path = cluster_files.write("""
        demands:
          - {id: 007, count: '5', resources: {CPU: 2, memory: 8Gi}, label_selector: {spot: true}}
          - {id: ppo, kind: trial, bundles: [{CPU: 1}, {memory: 1e9}], strategy: STRICT_SPREAD}
          - {id: plain, kind: actor, count: 1e3}
    """)
    assert load_demand_file(path) == (
        Demand(
            id="007",
            count=5,
            resources={"CPU": 2, "memory": 2**33},
            label_selector={"spot": "true"},
        ),
        Demand(
            id="ppo", kind="trial", bundles=({"CPU": 1}, {"memory": 1e9}), strategy="STRICT_SPREAD"
        ),
        Demand(id="plain", kind="actor", count=1000),
    )


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ("{id: b, resources: {CPU: -1}}", "resources.CPU: must not be negative"),
        ("{id: b, resources: {GPU: .nan}}", "resources.GPU: must be finite"),
        ("{id: b, bundles: [{CPU: .inf}]}", "bundles[0].CPU: must be finite"),
        ("{id: b, resources: {memory: 1e400}}", "resources.memory: is too large"),
        ("{id: b, resources: {CPU: 0.00001}}", "CPU: 1e-05 is below Ray's smallest amount"),
        ("{id: b, resources: {CPU:1}}", "after a colon and a space"),
        ("{id: b, resources: {CPU: 1}, count: -1}", "count: must be at least 0"),
        ("{id: b, resources: {CPU: 1}, count: 1.5}", "count: must be a whole number"),
        ("{id: b, resources: {CPU: 1}, count: 99999999999999999999999}", "count: must be at most"),
        (
            "{id: b, bundles: [{CPU: 1}], strategy: SPRED}",
            "SPRED is not a known value; did you mean SPREAD",
        ),
        ("{id: b, resources: {CPU: 1}, kind: job}", "kind: job is not a known value"),
        ("{id: b, resources: {CPU: 1}, bundles: [{CPU: 1}]}", "not both"),
        ("{id: b, resources: {CPU: 1}, label_selector: {a: 'in('}}", "is not a selector"),
        (
            "{id: b, resources: {CPU: 1}, label_selector: {a: !b }}",
            "quote a value that starts with !",
        ),
        ("{id: b, resource: {CPU: 1}}", "did you mean resources?"),
        ("{id: b, resources: {CPU: 1}, count: }", "count: is empty"),
        ("{id: b, bundles: []}", "bundles: is empty"),
        ("{resources: {CPU: 1}}", "id: is missing"),
        ("{id: a, resources: {CPU: 1}}", "the id a is repeated"),
    ],
)
def test_a_bad_demand_is_refused_by_name_on_its_line(cluster_files, entry, named):
    path = cluster_files.write(f"demands:\n- {{id: a, resources: {{CPU: 1}}}}\n- {entry}\n")
    with pytest.raises(ConfigError) as raised:
        load_demand_file(path)
    assert named in str(raised.value)
    assert raised.value.line == 3


def test_too_many_demands_are_refused_before_any_is_read(cluster_files):
    with pytest.raises(ConfigError, match="more than 5,000 entries"):
        load_demand_file(cluster_files.write("demands:\n" + "- x\n" * (MAX_DEMANDS + 1)))
