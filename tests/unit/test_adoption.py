"""An adoption that fails halfway."""

from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from controlplane import HeadReport
from controlplane.model.cluster import ClusterConfig, HeadAccess
from tests.support.stepped_plane import spec
from workers import adoption

pytestmark = pytest.mark.anyio

RESTART = "python monitor.py --gcs-address=head:6379"
SECRET = "Zx9-planted-4711"
CONFIG = ClusterConfig(
    spec=spec(head=HeadAccess(address="head:6379")), document={"provider": {"api_key": SECRET}}
)


@pytest.fixture
def provider(monkeypatch):
    @asynccontextmanager
    async def connect(access):
        yield AsyncMock()

    provider = AsyncMock(call_timeout_s=60)
    provider.adopt.return_value = provider.list_machines.return_value = []
    monkeypatch.setattr(adoption, "create_provider", lambda context: provider)
    monkeypatch.setattr(adoption, "connect", connect)
    monkeypatch.setattr(adoption, "read_report", AsyncMock(return_value=HeadReport()))
    monkeypatch.setattr(adoption, "find_monitors", lambda session: ["monitor"])
    monkeypatch.setattr(adoption, "stop_monitor", lambda monitor: RESTART)
    return provider


async def failure(tmp_path):
    client = AsyncMock()
    client.apply.return_value = SimpleNamespace(outcome="refused", message="it has no price")
    with pytest.raises(adoption.AdoptionError) as raised:
        await adoption.adopt_cluster(client, CONFIG, "plane", tmp_path)
    return str(raised.value)


@pytest.mark.parametrize(("trouble", "cause"), [(None, "no price"), (TimeoutError, "not answer")])
async def test_a_failure_after_rays_autoscaler_has_stopped_gives_the_way_back(
    provider, tmp_path, trouble, cause
):
    provider.list_machines.side_effect = trouble
    message = await failure(tmp_path)
    assert cause in message
    assert message.endswith(RESTART)


@pytest.mark.parametrize("step", ["build", "adopt", "list_machines"])
async def test_a_secret_in_any_error_of_the_provider_is_not_shown(
    provider, tmp_path, monkeypatch, step
):
    error = RuntimeError(f"the cloud refused {SECRET}")
    if step == "build":
        monkeypatch.setattr(adoption, "create_provider", Mock(side_effect=error))
    else:
        getattr(provider, step).side_effect = error
    message = await failure(tmp_path)
    assert "the cloud refused" in message
    assert SECRET not in message


async def test_a_failure_before_rays_autoscaler_has_stopped_does_not_call_it_stopped(
    provider, tmp_path
):
    provider.adopt.side_effect = TimeoutError
    assert "stopped" not in await failure(tmp_path)
