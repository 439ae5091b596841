import pytest

from modelfleet.api.settings import Settings
from tests.decide.paper_cluster import READY, PaperCluster


def engine(**status):
    return {"containerStatuses": [{"name": "engine"} | status]}


SELF_CHECK = engine(state={"terminated": {"exitCode": 70, "message": "The GPU self-check failed: attention"}})
NO_IMAGE = engine(state={"waiting": {"reason": "ErrImagePull", "message": "not found"}})
CRASHES = engine(restartCount=3, lastState={"terminated": {"exitCode": 1}})


def with_broken_bundled_engine(status, **spec):
    cluster = PaperCluster({"L40S": 1}, minutes=0, **{"replicas": 1, "runtime": None} | spec)
    cluster.start = lambda pod: (
        status if "modelfleet-engine" in pod["spec"]["containers"][0]["image"] else READY
    )
    return cluster


def fallbacks(cluster):
    return [event.message for event in cluster.events if event.reason == "RuntimeFallback"]


@pytest.mark.parametrize(
    ("status", "words"), [(SELF_CHECK, "attention"), (NO_IMAGE, "pulled"), (CRASHES, "crashing")]
)
def test_a_first_service_is_replanned_on_vllm_and_stays_there(status, words):
    cluster = with_broken_bundled_engine(status)
    cluster.run(8)
    assert (cluster.status["state"], cluster.status["plan"]["runtime"], cluster.ready()) == (
        "Ready",
        "vllm",
        {2: 1},
    )
    assert [words in message for message in fallbacks(cluster)] == [True]

    cluster.run(2, traffic={"concurrency": 2})
    assert "because the bundled engine" in cluster.status["plan"]["assumptions"][0]
    cluster.run(8, engine={"maxModelLen": 2048})
    assert (cluster.status["plan"]["runtime"], cluster.ready(), len(fallbacks(cluster))) == (
        "vllm",
        {3: 1},
        1,
    )


@pytest.mark.parametrize(
    ("spec", "values"),
    [
        ({"runtime": "bundled"}, {}),
        ({}, {"defaultRuntime": "bundled"}),
        ({"engine": {"image": "modelfleet-engine:mine"}}, {}),
    ],
)
def test_a_named_runtime_or_image_stays_and_says_what_failed(spec, values):
    cluster = with_broken_bundled_engine(SELF_CHECK, **spec)
    cluster.settings = Settings.model_validate(values)
    cluster.run(8)
    assert (cluster.status["state"], cluster.status["plan"]["runtime"]) == ("SelfCheckFailed", "bundled")


def test_an_engine_update_that_fails_its_check_is_undone_and_changes_no_runtime():
    cluster = PaperCluster({"L40S": 2}, replicas=1, runtime=None)
    cluster.start = lambda pod: SELF_CHECK
    cluster.settings = Settings.model_validate({"engineUpdates": "rolling", "image": {"tag": "broken"}})
    cluster.run(8)
    assert (cluster.status["state"], cluster.ready(), fallbacks(cluster)) == ("RolledBack", {1: 1}, [])
