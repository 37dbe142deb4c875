import pytest

from provider_adapters.kuberay.pods import Pod


def waiting_pod(reason, statuses):
    container = {"name": "ray", "state": {"waiting": {"reason": reason}}}
    metadata = {"name": "worker", "labels": {}, "creationTimestamp": "2025-01-01T00:00:00Z"}
    return Pod.of({"metadata": metadata, "spec": {}, "status": {statuses: [container]}})


@pytest.mark.parametrize("statuses", ["initContainerStatuses", "containerStatuses"])
@pytest.mark.parametrize(
    "reason",
    [
        "CreateContainerConfigError",
        "CreateContainerError",
        "ErrImageNeverPull",
        "ErrImagePull",
        "ImageInspectError",
        "ImagePullBackOff",
        "InvalidImageName",
        "RegistryUnavailable",
        "SignatureValidationFailed",
    ],
)
def test_a_container_that_the_kubelet_cannot_make_is_a_configuration_error(reason, statuses):
    obstacle = waiting_pod(reason, statuses).obstacle
    assert obstacle.remedy == "fix_configuration"
    assert reason in obstacle.message


@pytest.mark.parametrize("reason", ["ContainerCreating", "PodInitializing"])
def test_a_container_that_is_on_its_way_meets_no_obstacle(reason):
    assert waiting_pod(reason, "containerStatuses").obstacle is None
