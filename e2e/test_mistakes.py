import json

import pytest

from e2e.service import SMOLLM, manifest, on_cpu


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"modle": SMOLLM}, 'unknown field "spec.modle"'),
        (on_cpu(autoscaling={"maxReplica": 2}), 'unknown field "spec.autoscaling.maxReplica"'),
        (on_cpu(runtime="vlm"), 'spec.runtime: Unsupported value: "vlm": supported values: "bundled"'),
        (on_cpu(autoscaling={"scaleDownDelay": "10 minutes"}), "must be a duration such as"),
        (on_cpu(autoscaling={"minReplicas": 3, "maxReplicas": 2}), "minReplicas must not be greater than"),
        (on_cpu(hardware={"cpu": {}, "gpus": ["L4"]}), "cpu is in place of GPUs"),
        (on_cpu(traffic={"qps": 1, "concurrency": 4}), "give either concurrency, or qps"),
    ],
    ids=["field", "nested field", "choice", "unit", "bounds", "hardware", "traffic"],
)
def test_a_mistyped_or_contradictory_manifest_is_refused_at_apply(cluster, spec, complaint):
    text = json.dumps(manifest("mistake", spec))

    result = cluster.client.kubectl("apply", "--filename=-", stdin=text, check=False)

    assert complaint in result.stderr
    assert not cluster.client.succeeds("get", "mfs", "mistake")
