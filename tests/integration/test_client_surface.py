"""Whatever a user can reach from the client is promised for ever, so docs/client.md names it."""

import re
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from controlplane import AsyncClient, Client, HeadReport
from controlplane.client.answers import PlaneStatus
from controlplane.client.handles import HeadView
from controlplane.model.demand import Verdict
from controlplane.model.view import DrainOrder, PendingNodes

PAGE = (Path(__file__).parents[2] / "docs" / "client.md").read_text()
NAMED = set(
    re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", re.sub(r"(?s)```.*?```", "", PAGE))))
)


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        inner = [field.annotation for field in annotation.model_fields.values()]
    else:
        inner = get_args(annotation)
    for each in inner:
        yield from models_in(each)


@pytest.mark.anyio
async def test_both_clients_and_what_they_return_have_only_the_promised_members(redis_url, plane):
    promised = [
        {"close", "declare", "head", "status"},
        {"update", "verdicts", "wait_for_capacity", "withdraw"},
        {"close", "followed", "next_view", "now", "report", "unreachable", "verdicts", "view"},
    ]
    with Client(redis_url, plane) as client:
        assert [*map(public, (client, client.declare("c", []), client.head("c")))] == promised
    async with AsyncClient(redis_url, plane) as client:
        things = client, await client.declare("c", []), await client.head("c")
        assert [*map(public, things)] == promised
    assert set().union(*promised, public(HeadView((), ()))) - NAMED == set()


@pytest.mark.parametrize("root", [PlaneStatus, HeadReport, Verdict, DrainOrder, PendingNodes])
def test_every_member_of_a_value_is_documented(root):
    for model in models_in(root):
        members = model.model_fields.keys() | (public(model) - public(BaseModel))
        assert members - NAMED == set(), model
