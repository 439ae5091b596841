from types import SimpleNamespace

import pytest

from modelfleet.gateway.bodies import BodyBudget
from modelfleet.gateway.errors import Refusal


async def test_a_backlog_leaves_room_for_a_request_that_wakes_another_service():
    bodies, chunks = BodyBudget(max_body_bytes=60, budget_bytes=200), [b"", b"a" * 60] * 2

    async def readany():
        return chunks.pop()

    content = SimpleNamespace(readany=readany)
    backlog = [SimpleNamespace(content_length=60, version=None, content=content) for _ in range(2)]
    for request in backlog:
        await bodies.read(request)

    bodies.check_room_to_hold(already_held=0)
    with pytest.raises(Refusal, match="no memory"):
        bodies.check_room_to_hold(already_held=100)
