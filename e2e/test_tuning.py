import json

import pytest

from e2e.commands import modelfleet
from e2e.service import on_cpu


@pytest.mark.slow
def test_a_sweep_runs_on_a_copy_removes_it_and_gives_a_patch_that_applies(cluster, service_named, tmp_path):
    engine = {"maxModelLen": 512, "maxNumSeqs": 1, "maxNumBatchedTokens": 64}
    traffic = {"concurrency": 1, "promptTokens": 48, "outputTokens": 12}
    spec = on_cpu(engine=engine, traffic=traffic, slo={"ttft": "2m", "tpot": "5s"}, replicas=1)
    service = service_named("chat").apply(spec).wait_until_it_answers()

    def everything():
        (live,) = json.loads(service.kubectl("get", "mfs", "--output=json"))["items"]
        return live["metadata"]["generation"], [pod["metadata"]["uid"] for pod in service.engine_pods()]

    before = everything()
    flags = ["--max-num-seqs=4", "--max-num-batched-tokens=16", "--concurrency=2", "--duration=4s"]
    report = tmp_path / "tune.html"

    result = modelfleet(cluster, "tune", f"{service.namespace}/chat", *flags, f"--report={report}", "-ojson")

    tuning = json.loads(result.stdout)
    tried = [tuple(trial["limits"].values()) for trial in tuning["trials"]]
    assert tried in ([(1, 64), (4, 64), (best, 16)] for best in (1, 4))
    loaded = [trial["runs"]["saturating"] for trial in tuning["trials"]]
    assert all(run["completed"] and run["upperBound"] and not run["errors"] for run in loaded)
    assert loaded[0]["bindingLimit"] == "requests"
    assert not [warning for warning in tuning["warnings"] if "an engine runs with" in warning]
    assert tuning["verdict"] in report.read_text()
    assert everything() == before
    service.kubectl(
        "patch", "mfs/chat", "--dry-run=server", "--type=merge", "-p", json.dumps(tuning["patch"])
    )
    service.wait_for("the copy's pods to go", lambda: "-tune-" not in service.kubectl("get", "pods,jobs"))
