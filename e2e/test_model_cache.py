import json

import pytest

from e2e.cluster.images import image_name
from e2e.service import SMOLLM, on_cpu

pytestmark = pytest.mark.slow


@pytest.fixture
def claim(cluster, namespace, image_tag):
    """On an empty folder of the node that belongs to root, as a new disk does."""
    client, name, path = cluster.client, f"models-{namespace}", f"/var/lib/{namespace}-disk"
    (node,) = (node["metadata"]["name"] for node in client.get("nodes")["items"])
    container = {"name": "make", "image": image_name("operator", image_tag), "command": ["true"]}
    maker = {
        "restartPolicy": "Never",
        "containers": [container | {"volumeMounts": [{"name": "disk", "mountPath": "/disk"}]}],
        "volumes": [{"name": "disk", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}],
    }
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
    shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": name}
    volume = shared | {
        "capacity": {"storage": "1Gi"},
        "local": {"path": path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    wanted = shared | {"resources": {"requests": {"storage": "1Gi"}}}
    for kind, where, spec in (
        ("Pod", "default", maker),
        ("PersistentVolume", None, volume),
        ("PersistentVolumeClaim", namespace, wanted),
    ):
        client.apply(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": where}, "spec": spec}
        )
    client.kubectl("wait", "--for=jsonpath={.status.phase}=Succeeded", f"pod/{name}", "--timeout=120s")
    yield name
    client.kubectl("delete", f"pod/{name}", f"pv/{name}", "--wait=false")


def test_replicas_share_one_download_which_a_pvc_model_then_reads(service_named, claim):
    # Its name is the one that service links would turn into VLLM_PORT.
    service = service_named("vllm").apply(on_cpu(replicas=2, modelCache={"claimName": claim}))
    service.wait_until_it_answers().wait_for_ready_replicas(2)
    assert "Paris" in service.ask("What is the capital of France?")
    pods = service.pod_names()
    logs = [service.kubectl("logs", pod, "--container=download") for pod in pods]
    assert sorted("Downloading" in log for log in logs) == [False, True], logs
    assert service.event_messages("Downloading")
    assert "VLLM_PORT" not in service.kubectl("exec", pods[0], "--container=engine", "--", "env")

    folder = f"{SMOLLM}/{service.status()['modelRevision']}"
    service.change(replicas=0)
    offline = service_named("offline").apply(on_cpu(model=f"pvc://{claim}/{folder}"))
    assert "Paris" in offline.wait_until_it_answers().ask("What is the capital of France?")
    assert "HF_ENDPOINT" not in json.dumps(offline.engine_pods())
