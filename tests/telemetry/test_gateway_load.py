import json

import pytest

from modelfleet.api.identity import ServiceKey
from modelfleet.scaling.load import GatewayLoad, RequestCounts
from modelfleet.telemetry.gateway_load import GatewayPod, Gateways

CHAT, OTHER = ServiceKey("team", "chat"), ServiceKey("team", "other")


@pytest.fixture
def poll(site, session):
    """Polls gateway pods with these names and answers. A pod whose answer is None is silent."""
    gateways = Gateways(session)

    async def poll(**answers):
        site.pages.clear()
        site.pages.update({f"/{uid}": text for uid, text in answers.items() if text is not None})
        gateways.pods = [GatewayPod(uid, f"http://{site.address}/{uid}", True) for uid in answers]
        return await gateways.poll([CHAT, OTHER])

    return poll


def answer(requests=0, **revisions):
    counts = {name: {"attemptsTotal": n, "failuresTotal": failed} for name, (n, failed) in revisions.items()}
    return json.dumps({"services": {"team/chat": {"requestsTotal": requests, "revisions": counts}}})


async def test_revisions_are_summed_over_the_pods_from_their_first_answers(poll):
    assert (await poll(a=answer(900, old=(900, 9)), b=answer()))[CHAT] == GatewayLoad()
    loads = await poll(a=answer(915, old=(905, 9), new=(10, 4)), b=answer(3, new=(3, 1)))
    assert loads[CHAT].revisions == {"old": RequestCounts(5, 0), "new": RequestCounts(13, 5)}
    assert (loads[CHAT].requests_total, loads[OTHER]) == (18, GatewayLoad())


async def test_totals_never_fall_when_a_pod_is_silent_restarts_or_goes(poll):
    rounds = [
        ({"a": answer(), "b": answer()}, None),
        ({"a": answer(10, new=(10, 2)), "b": answer(20, new=(20, 3))}, RequestCounts(30, 5)),
        ({"a": None, "b": answer(20, new=(20, 3))}, RequestCounts(30, 5)),
        ({"a": answer(11, new=(11, 2)), "b": answer(4, new=(4, 4))}, RequestCounts(35, 9)),
        ({"b": answer()}, RequestCounts(35, 9)),
        ({"b": answer(1, new=(1, 0)), "c": answer(50, new=(50, 50))}, RequestCounts(36, 9)),
    ]
    loads = [(await poll(**answers))[CHAT] for answers, _ in rounds]
    assert [load.revisions.get("new") for load in loads] == [total for _, total in rounds]
    assert [load.requests_total for load in loads] == [0, 30, 30, 35, 35, 36]
    assert [load.is_complete for load in loads] == [True, True, False, True, True, True]


async def test_a_revision_that_the_gateway_dropped_goes_on_from_its_total(poll):
    for text in (answer(), answer(9, old=(9, 1)), answer(9), answer(12, old=(3, 0))):
        await poll(a=text)
    assert (await poll(a=answer(14, old=(2, 0))))[CHAT].revisions == {"old": RequestCounts(14, 1)}


async def test_only_the_revisions_that_had_requests_last_are_kept(poll):
    for count in range(100):
        loads = await poll(a=answer(2 * count, busy=(count, 0), **{f"r{count}": (1, 0)}))
    assert set(loads[CHAT].revisions) == {"busy", *(f"r{count}" for count in range(69, 100))}
    assert loads[CHAT].revisions["busy"] == RequestCounts(99, 0)


async def test_an_older_gateway_has_no_revisions(poll):
    assert (await poll(a='{"services": {"team/chat": {"held": 2}}}'))[CHAT] == GatewayLoad(held=2)


@pytest.mark.parametrize(
    "value", ["9" * 400, "1e19", "-1", "NaN", "Infinity", "null", "true", '"3"'], ids=lambda text: text[:9]
)
@pytest.mark.parametrize(
    "counts", ['{"held": X}', '{"requestsTotal": X}', '{"revisions": {"r": {"failuresTotal": X}}}']
)
async def test_an_impossible_figure_makes_only_its_own_service_unknown(poll, counts, value):
    text = '{"services": {"team/other": {"held": 1}, "team/chat": ' + counts.replace("X", value) + "}}"
    assert await poll(a=text) == {OTHER: GatewayLoad(held=1)}
    assert not (await poll(a=text, b=answer()))[CHAT].is_complete


@pytest.mark.parametrize(
    "text",
    [
        "",
        "<html>",
        "[]",
        "{}",
        '{"services": []}',
        "[" * 50_000,
        '{"services": {}, "x": [' + "[]," * 10**6 + "0]}",
    ],
    ids=lambda text: text[:20],
)
async def test_an_answer_that_is_not_the_gateways_is_unknown(poll, text):
    assert await poll(a=text) == {}
