"""What a provider's section and a type's `node_config` imply, read without asking the provider."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from controlplane.config import tpu
from controlplane.config.ec2 import instance_types
from controlplane.config.errors import MAX_WARNINGS, Origin, closest
from controlplane.config.merging import dig

Facts = dict[str, Any]
"""Fields of `NodeType`. The file's own win over them."""

PROCESS_BOOT_SECONDS = 10
_SCOPE_KEYS = {
    "aws": ("region",),
    "gcp": ("project_id", "region"),
    "azure": ("subscription_id", "resource_group", "location"),
    "aliyun": ("region",),
    "kuberay": ("namespace", "ray_cluster"),
    "local": ("head_ip",),
    "process": (),
}
_OTHER_SCOPE_KEYS = ("project_id", "region", "namespace")
_REQUIRED_KEYS = {"aws": "region", "external": "module"}
_DURATION_KEYS = ("call_timeout_s", "listing_lag_s", "unschedulable_grace_s")
_COMMON_KEYS = (
    "availability_zone",
    "cache_stopped_nodes",
    "disable_node_updaters",
    "project_id",
    "region",
    "security_group",
    "use_internal_ips",
)


def scope_of(provider: Mapping[str, Any]) -> str:
    keys = _SCOPE_KEYS.get(provider["type"], _OTHER_SCOPE_KEYS)
    return "/".join(str(provider[key]) for key in keys if isinstance(provider.get(key), str | int))


def check_provider(provider: Mapping[str, Any], origin: Origin) -> None:
    name = provider["type"]
    if name in ("aws", "gcp", "azure"):
        for key in sorted(provider.keys() - _COMMON_KEYS)[:MAX_WARNINGS]:
            match = closest(key, _COMMON_KEYS, cutoff=0.8)
            if match and match not in provider:
                origin.warn(("provider", key), "may be misspelt", f"did you mean {match}?")
    if name == "aws" and provider.get("cache_stopped_nodes") is not False:
        problem = "Ray would stop idle workers and reuse them, but Tidegate terminates them"
        origin.warn(("provider", "cache_stopped_nodes"), problem, "set it to false")
    for key in _DURATION_KEYS:
        seconds = provider.get(key, 0)
        if type(seconds) not in (int, float) or not 0 <= seconds < 1e10:
            raise origin.error(("provider", key), "must be a number of seconds", "write one")
    required = _REQUIRED_KEYS.get(name)
    if required and not isinstance(provider.get(required), str):
        if misspelt := closest(required, provider.keys() - {required}):
            raise origin.error(("provider", misspelt), "unknown key", f"did you mean {required}?")
        raise origin.error(("provider", required), "is missing", f"{name} needs it; add it")


def _is_spot(node_config: Mapping[str, Any]) -> bool:
    """By any cloud's marker, since an `external` provider often wraps one of them."""
    scheduling = node_config.get("scheduling")
    rules = [*scheduling] if isinstance(scheduling, list) else [scheduling]
    return (
        dig(node_config, "InstanceMarketOptions", "MarketType") == "spot"
        or dig(node_config, "azure_arm_parameters", "priority") in ("Spot", "spot", "Low")
        or any(
            dig(rule, "preemptible") is True
            or dig(rule, "spot") is True
            or dig(rule, "provisioningModel") == "SPOT"
            for rule in [*rules, node_config.get("schedulingConfig")]
        )
    )


def _sold_as(machine: object, spot: bool, *place: object) -> Facts:
    parts = [machine, "spot" if spot else "on-demand", *place]
    offering = "/".join(str(part)[:80] for part in parts if part) if machine else ""
    return {"spot": spot, "offering": offering}


def _aws(node_config: Mapping[str, Any], is_head: bool, origin: Origin) -> Facts:
    name = node_config.get("InstanceType")
    spot = _is_spot(node_config)
    facts = _sold_as(name, spot, dig(node_config, "Placement", "AvailabilityZone"))
    if not name:
        if misspelt := closest("InstanceType", node_config.keys() - {"InstanceType"}, cutoff=0.85):
            raise origin.error((misspelt,), "unknown key", "did you mean InstanceType?")
        if "LaunchTemplate" not in node_config:
            origin.warn((), "has no InstanceType, so EC2 cannot launch it", "add one")
        return facts
    size = instance_types().get(str(name))
    if size is None:
        same_letter = [known for known in instance_types() if known[0] == str(name)[0].lower()]
        match = closest(str(name), same_letter, cutoff=0.8)
        mend = f"did you mean {match}?" if match else "EC2 will be asked for its size and price"
        origin.warn(("InstanceType",), "is not in the built-in table of EC2 types", mend)
        return facts
    # A spot machine costs at most its on-demand price, and at most the bid.
    price = size.hourly_cost
    with suppress(TypeError, ValueError):
        bid = float(dig(node_config, "InstanceMarketOptions", "SpotOptions", "MaxPrice"))
        if spot and price and 0 < bid < price:
            price = bid
    return facts | {"resources": size.resources(is_head=is_head), "hourly_cost": price}


def _gcp(node_config: Mapping[str, Any], _is_head: bool, origin: Origin) -> Facts:
    spot = _is_spot(node_config)
    key = next((key for key in ("acceleratorType", "acceleratorConfig") if key in node_config), "")
    if "machineType" in node_config or not key:
        accelerator = dig(node_config, "guestAccelerators", 0, "acceleratorType")
        return _sold_as(node_config.get("machineType"), spot, accelerator)
    given = node_config[key]
    shape = tpu.slice_named(given) or tpu.slice_shaped(dig(given, "type"), dig(given, "topology"))
    if shape is None:
        mend = "write a type such as v4-32, or a configuration such as {type: V4, topology: 2x2x4}"
        raise origin.error((key,), "is not a TPU slice", mend)
    return _sold_as(shape.name, spot) | {
        "resources": {shape.head_resource: 1},
        "hosts": shape.hosts,
    }


def _azure(node_config: Mapping[str, Any], _is_head: bool, _origin: Origin) -> Facts:
    return _sold_as(dig(node_config, "azure_arm_parameters", "vmSize"), _is_spot(node_config))


_READERS: dict[str, Callable[[Mapping[str, Any], bool, Origin], Facts]] = {
    "aws": _aws,
    "gcp": _gcp,
    "azure": _azure,
    "process": lambda *_: {"boot_seconds": PROCESS_BOOT_SECONDS},
}


def type_facts(provider: str, node_config: Mapping[str, Any], is_head: bool, at: Origin) -> Facts:
    facts = _READERS[provider](node_config, is_head, at) if provider in _READERS else {}
    return {"spot": _is_spot(node_config)} | facts
