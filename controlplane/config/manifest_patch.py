"""The edit that hands a RayCluster's scaling from KubeRay's autoscaler to Tidegate."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from controlplane.config.errors import Origin
from controlplane.config.manifest_schema import Metadata, RayClusterSpec
from controlplane.config.merging import dig
from controlplane.config.validation import validate

SPEC_KEYS = {
    "RayCluster": ("spec",),
    "RayJob": ("spec", "rayClusterSpec"),
    "RayService": ("spec", "rayClusterConfig"),
}
_V2_VARIABLE = "RAY_enable_autoscaler_v2"

_Edit = tuple[str, dict[str, Any]]
"""Why, and one operation of a JSON Patch, with its path relative to the cluster's spec."""


def advise_patch(manifest: Mapping[str, Any], written: Any, origin: Origin) -> None:
    """Warns of what the cluster's spec, `written`, still needs."""
    kind = manifest["kind"]
    spec = validate(RayClusterSpec, written, origin.under(*SPEC_KEYS[kind]))
    metadata = validate(Metadata, manifest.get("metadata"), origin.under("metadata"))
    _advise_own_command(written, origin.under(*SPEC_KEYS[kind]))
    edits = [*_head_edits(spec, written), *_worker_edits(spec, written)]
    if not edits:
        return
    root = "/" + "/".join(SPEC_KEYS[kind])
    patch = [operation | {"path": root + operation["path"]} for _, operation in edits]
    command = ["kubectl", "patch", kind.lower(), metadata.name, "-n", metadata.namespace]
    command += ["--type=json", "-p", json.dumps(patch, separators=(",", ":"))]
    reasons = ", ".join(dict.fromkeys(reason for reason, _ in edits))
    restart = _restart_advice(manifest, spec)
    mend = f"{restart}. Edit the file likewise, or run: {shlex.join(command)}"
    origin.warn(SPEC_KEYS[kind], f"needs a patch before Tidegate scales it ({reasons})", mend)


def _advise_own_command(written: Mapping[str, Any], at: Origin) -> None:
    """KubeRay leaves a command that holds `ray start` as it is, so `rayStartParams` miss it."""
    container = written["headGroupSpec"]["template"]["spec"]["containers"][0]
    command = f"{container.get('command')} {container.get('args')}"
    if "ray start" in command and "--no-monitor" not in command:
        path = ("headGroupSpec", "template", "spec", "containers", 0)
        at.warn(path, "runs its own `ray start`, which starts a monitor", "add --no-monitor to it")


def _set(path: str, value: object) -> dict[str, Any]:
    return {"op": "add", "path": path, "value": value}


def _set_within(parent: str, exists: object, key: str, value: object) -> dict[str, Any]:
    return _set(f"{parent}/{key}", value) if exists else _set(parent, {key: value})


def _has_monitor(spec: RayClusterSpec) -> bool:
    return str(spec.headGroupSpec.rayStartParams.no_monitor).lower() != "true"


def _head_edits(spec: RayClusterSpec, written: Mapping[str, Any]) -> Iterator[_Edit]:
    if spec.enableInTreeAutoscaling:
        yield "KubeRay's autoscaler must be off", _set("/enableInTreeAutoscaling", False)
    if _has_monitor(spec):
        params = written["headGroupSpec"].get("rayStartParams")
        edit = _set_within("/headGroupSpec/rayStartParams", params, "no-monitor", "true")
        yield "the head must start no monitor", edit
    variables = spec.headGroupSpec.template.spec.containers[0].env
    for index, variable in reversed(list(enumerate(variables))):
        if variable.get("name") == _V2_VARIABLE and str(variable.get("value")) in ("1", "true"):
            path = f"/headGroupSpec/template/spec/containers/0/env/{index}"
            reason = f"KubeRay refuses {_V2_VARIABLE} with its autoscaler off"
            yield reason, {"op": "remove", "path": path}


def _worker_edits(spec: RayClusterSpec, written: Mapping[str, Any]) -> Iterator[_Edit]:
    groups = spec.workerGroupSpecs
    for index, group in enumerate(groups):
        if group.template.spec.restartPolicy != "Never":
            path = f"/workerGroupSpecs/{index}/template/spec/restartPolicy"
            yield "drained workers must not restart", _set(path, "Never")
    timed = any(group.idleTimeoutSeconds is not None for group in groups)
    if timed and spec.autoscalerOptions.version != "v2":
        edit = _set_within("/autoscalerOptions", written.get("autoscalerOptions"), "version", "v2")
        yield "KubeRay takes a group's idleTimeoutSeconds only with version v2", edit


def _restart_advice(manifest: Mapping[str, Any], spec: RayClusterSpec) -> str:
    kind = manifest["kind"]
    if kind == "RayJob":
        return "a RayCluster that the job has already made keeps its old spec"
    if kind == "RayService":
        if dig(manifest, "spec", "upgradeStrategy", "type") == "None":
            return "with upgradeStrategy None, the service's running RayCluster keeps its old spec"
        return "the head must restart, which KubeRay does by upgrading to a new RayCluster"
    if spec.upgradeStrategy.get("type") == "Recreate":
        return "the head must restart, and upgradeStrategy Recreate restarts every pod at once"
    if spec.enableInTreeAutoscaling:
        return "a running head must restart, to lose its autoscaler container"
    if _has_monitor(spec):
        return "a running head must restart, to lose its monitor"
    return "the head need not restart"
