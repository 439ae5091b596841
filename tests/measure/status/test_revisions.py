import json

import pytest

from modelfleet.cli.status_report import show_services
from modelfleet.decide.holdings import Holdings
from modelfleet.measure.cluster import LiveService
from modelfleet.measure.status.numbers import Observed, numbers_of
from tests.measure.fake_endpoint import modelfleet

SIZES = {"maxNumSeqs": 8, "kvCacheTokens": 640, "replicas": 2, "readyReplicas": 1}
NEW = {"name": "chat-new", "model": "org/m", "runtime": "vllm", "gpu": "L4", "gpusPerReplica": 2} | SIZES
OLD = {"name": "chat-old", "model": "org/old", "runtime": "bundled", "gpusPerReplica": 0} | SIZES
NEW_ROW, OLD_ROW = "team/chat chat-new org/m vllm 2 x L4 1/2", "team/chat chat-old org/old bundled CPU 1/2"


@pytest.mark.parametrize(
    ("revisions", "holding", "shown"),
    [
        ([NEW], "Ready", []),
        ([], "Stalled", []),
        ([NEW], "Stalled", [NEW_ROW]),
        ([NEW], "Reconciling", [NEW_ROW]),
        ([OLD], "Ready", [OLD_ROW]),
        ([NEW, OLD], "Ready", [NEW_ROW, OLD_ROW]),
    ],
)
def test_revisions_are_shown_unless_only_the_spec_serves(capsys, revisions, holding, shown):
    condition = {"type": holding, "status": "True", "reason": "Any", "lastTransitionTime": ""}
    service = LiveService(
        {
            "metadata": {"namespace": "team", "name": "chat"},
            "spec": {"model": "org/m"},
            "status": {"revisions": revisions, "conditions": [condition]},
        }
    )
    show_services([service], [numbers_of(service, Holdings(0, 0, None), Observed(5))], 5)

    text = capsys.readouterr().out
    assert [" ".join(line.split()) for line in text.splitlines() if "chat-" in line] == shown
    assert ("Revision" in text) == bool(shown)


async def test_the_json_always_has_the_revisions(live):
    live.patch("mfs/chat", {"status": {"revisions": [NEW]}}, "--subresource=status")
    _, out, _ = await modelfleet("status", f"{live.name}/chat", "-o", "json")
    (revision,) = json.loads(out)["services"][0]["revisions"]
    assert NEW.items() <= revision.items()
