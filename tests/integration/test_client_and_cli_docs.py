"""The examples in docs/client.md and docs/cli.md, run against a real plane."""

import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pytest
import typer

from tests.support.live_plane import reporting
from tests.support.operator_client import OperatorClient
from tests.support.research_cluster import cluster_config, cluster_document
from workers.cli.app import build_app

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture
def cloud(own_environment, start_roles, redis_url, plane, monkeypatch, yaml_file, tmp_path):
    monkeypatch.setenv("TIDEGATE_REDIS_URL", redis_url)
    monkeypatch.setenv("TIDEGATE_PLANE", plane)
    monkeypatch.chdir(tmp_path)
    yaml_file(cluster_document())
    yaml_file({"demands": [{"id": "etl", "resources": {"CPU": 1}}]}, "demand.yaml")
    return start_roles(redis_url, plane)


@pytest.mark.parametrize("example", blocks("client.md", "python"), ids=lambda _: "example")
def test_each_client_example_prints_what_its_comments_say(example, cloud, capsys):
    with OperatorClient() as client:
        client.apply(cluster_config(), wait_s=60)
        with nullcontext() if ".head(" in example else reporting(client, cloud):
            exec(example, {})
    promised = re.findall(r"print\(.*\)  # (.*)", example)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


def test_the_commands_tour_runs(cloud, tidegate):
    [tour] = blocks("cli.md", "sh")
    for line in tour.splitlines():
        ran = tidegate(*shlex.split(line, comments=True)[1:])
        assert (ran.code, ran.err) == (0, ""), line


def test_every_command_is_documented():
    page = (DOCS / "cli.md").read_text()
    names = [
        f"{name} {inner}".strip()
        for name, command in typer.main.get_command(build_app()).commands.items()
        for inner in getattr(command, "commands", [""])
    ]
    assert "run head" in names
    assert [name for name in names if f"`{name}" not in page] == []
