"""Models in a real MinIO and a real registry, each in a pod, through to an engine that answers."""

import gzip
import json
import shutil
import tempfile
from pathlib import Path

import pytest

from e2e import stores
from e2e.cluster.debian import docker_registry
from e2e.cluster.images import image_name
from e2e.cluster.install import wait_for_rollout
from e2e.cluster.mirror import mirror_directory
from e2e.cluster.tools import tool
from e2e.service import SMOLLM, on_cpu

pytestmark = pytest.mark.slow

S3, REGISTRY = "s3.default.svc.cluster.local:9000", "registry.default.svc.cluster.local:9000"
IN_S3 = {"model": "s3://models/smollm", "sourceSecretRef": {"name": "keys"}}
IN_REGISTRY = {"model": f"oci://{REGISTRY}/smollm:v1", "sourceSecretRef": {"name": "login"}}


def fill(folder):
    """Upload the model on loopback, and leave the servers' programs and data in the folder."""
    files = {file.name: file.read_bytes() for file in (mirror_directory() / SMOLLM).glob("[!.]*")}
    for name, program in (("s3", tool("minio")), ("registry", docker_registry())):
        (folder / name).mkdir()
        shutil.copy(program, folder / name / "program")
    with stores.minio(folder / "s3") as address:
        client = stores.s3_client(address)
        client.create_bucket(Bucket="models")
        for name, content in files.items():
            client.put_object(Bucket="models", Key=f"smollm/{name}", Body=content)
    with stores.registry(folder / "registry") as registry:
        # As an image has them: the small files in a compressed layer, and the weights in one of their own.
        weights = stores.tar_of({"models/model.safetensors": files.pop("model.safetensors")})
        rest = gzip.compress(stores.tar_of({f"models/{name}": content for name, content in files.items()}))
        registry.push("smollm:v1", [(f"{stores.TAR_TYPE}+gzip", rest, {}), (stores.TAR_TYPE, weights, {})])
    auth = {"htpasswd": {"realm": "test", "path": "/host/passwords"}}
    (folder / "registry/config.json").write_text(stores.registry_config(":9000", Path("/host/data"), auth))


def server(name, image, folder, command, environment):
    labels = {"app": name}
    container = {
        "name": name,
        "image": image,
        "command": ["sh", "-c", command],
        "env": [{"name": key, "value": value} for key, value in environment.items()],
        "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": True}],
        "resources": {"requests": {"cpu": "50m"}},
        "startupProbe": {"tcpSocket": {"port": 9000}, "periodSeconds": 1, "failureThreshold": 120},
    }
    pod = {
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": str(folder / name)}}],
        "securityContext": {"runAsUser": 0},
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
    }
    deployment = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    service, metadata = (
        {"selector": labels, "ports": [{"port": 9000}]},
        {"name": name, "namespace": "default"},
    )
    return (
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    )


@pytest.fixture
def sources(cluster, image_tag):
    client, image = cluster.client, image_name("operator", image_tag)
    # The mirror's folder is the one that every kind of node can see.
    with tempfile.TemporaryDirectory(dir=mirror_directory(), prefix=".stores-") as scratch:
        fill(folder := Path(scratch))
        minio = "cp -r /host/data /tmp/data && exec /host/program server --quiet /tmp/data"
        client.apply(*server("s3", image, folder, minio, stores.MINIO_ENVIRONMENT))
        client.apply(*server("registry", image, folder, "exec /host/program serve /host/config.json", {}))
        for name in ("s3", "registry"):
            wait_for_rollout(client, "default", f"deployment/{name}")
        yield
        client.kubectl("delete", "--namespace=default", "deployments,services", "s3", "registry")


@pytest.fixture
def small_claim(cluster, namespace, image_tag):
    """A claim with room for one copy of the model: another pod's memory-backed volume."""
    client, name = cluster.client, f"small-{namespace}"
    container = {"name": "hold", "image": image_name("operator", image_tag), "command": ["sleep", "3600"]}
    holder = {
        "containers": [container | {"volumeMounts": [{"name": "disk", "mountPath": "/disk"}]}],
        "volumes": [{"name": "disk", "emptyDir": {"medium": "Memory", "sizeLimit": "400Mi"}}],
        "terminationGracePeriodSeconds": 1,
    }

    def apply(kind, where, spec):
        client.apply(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": where}, "spec": spec}
        )

    apply("Pod", "default", holder)
    client.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=120s")
    uid = client.get("pods", name)["metadata"]["uid"]
    path = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/disk"
    shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": name}
    apply("PersistentVolume", None, shared | {"capacity": {"storage": "400Mi"}, "hostPath": {"path": path}})
    apply("PersistentVolumeClaim", namespace, shared | {"resources": {"requests": {"storage": "400Mi"}}})
    yield name
    client.kubectl("delete", f"pod/{name}", f"pv/{name}", "--wait=false")


def put_secret(service, name, values, kind="Opaque"):
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name},
        "type": kind,
        "stringData": values,
    }
    service.kubectl("apply", "--filename=-", stdin=json.dumps(secret))


def wait_for_stall(service, reason):
    def stall():
        stalled = service.condition("Stalled")
        return stalled if stalled and stalled["reason"] == reason else None

    return service.wait_for(reason, stall)["message"]


def test_a_bucket_and_a_registry_each_serve_a_model_from_a_cache_that_holds_one(
    service_named, sources, small_claim
):
    first, second = service_named("from-s3"), service_named("from-registry")
    put_secret(first, "keys", stores.aws_variables(S3))
    put_secret(first, "wrong", stores.aws_variables(S3) | {"AWS_SECRET_ACCESS_KEY": "mistaken"})
    put_secret(
        first, "login", {".dockerconfigjson": stores.pull_secret(REGISTRY)}, "kubernetes.io/dockerconfigjson"
    )
    # The claim's pages count towards the memory of the pod that writes them.
    cached = on_cpu(
        modelCache={"claimName": small_claim}, hardware={"cpu": {"cores": 0.2, "memory": "1200Mi"}}
    )

    first.apply(cached | IN_S3 | {"sourceSecretRef": {"name": "wrong"}})
    assert "refused the key" in wait_for_stall(first, "ModelAccessDenied")
    first.change(**IN_S3)
    first.wait_for("the right key to be tried", lambda: not first.condition("Stalled"))
    assert "Paris" in first.wait_until_it_answers().ask("What is the capital of France?")

    second.apply(cached | IN_REGISTRY)
    assert "larger claim" in wait_for_stall(second, "DiskFull")
    assert "Paris" in first.ask("What is the capital of France?")

    first.kubectl("delete", "mfs", first.name, "--cascade=foreground")
    second.wait_for("the first model to be pruned", lambda: second.condition("Ready"))
    assert "Paris" in second.wait_until_it_answers().ask("What is the capital of France?")
    assert second.status()["modelRevision"].startswith("sha256:")
    assert "Pruned s3@/models/smollm/" in second.kubectl("logs", *second.pod_names(), "--container=download")
