"""Whatever stops a reconcile, or a Job's pod, reaches a condition with its cause."""

from contextlib import contextmanager

import pytest

from e2e.cluster.host import free_ports, wait_for
from tests.controller.harness import ON_CPU, condition, revision_of


@contextmanager
def failing_webhook(namespace, group, resource):
    """Nothing listens at its address, so the API server answers 500 to each write of the resource."""
    (port,) = free_ports(1)
    hook = {
        "name": "broken.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{port}/"},
        "rules": [{"apiGroups": [group], "apiVersions": ["*"], "operations": ["*"], "resources": [resource]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    kind = "ValidatingWebhookConfiguration"
    meta = {"name": namespace.name}
    namespace.cluster.apply(
        {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": meta, "webhooks": [hook]}
    )
    try:
        probe = ("annotate", resource, "--all", "a=b", "--dry-run=server")
        wait_for("the webhook", lambda: namespace.kubectl(*probe, check=False).returncode)
        yield
    finally:
        namespace.kubectl("delete", kind, namespace.name)


def warnings(namespace):
    return [event["message"] for event in namespace.items("events", "--field-selector=type=Warning")]


def test_a_failing_webhook_is_named_and_what_runs_still_scales(namespace):
    old = revision_of(namespace.serve())
    with failing_webhook(namespace, "apps", "controllerrevisions"):
        namespace.apply(ON_CPU | {"replicas": 3, "engine": {"maxModelLen": 512}})
        status = namespace.state("WriteFailed")
        assert "broken.example.com" in condition(status, "Stalled")["message"]
        assert condition(status, "Ready")["status"] == "True"
        assert namespace.replicas() == {old: 3}
        wait_for("the Event", lambda: any("broken.example.com" in text for text in warnings(namespace)))
    namespace.state("RollingOut")


def test_a_revision_that_cannot_be_read_is_reported_and_changes_nothing(namespace, operator):
    name = revision_of(namespace.serve())
    stored = namespace.get("controllerrevision", name)
    meta = {key: stored["metadata"][key] for key in ("namespace", "labels", "ownerReferences")}
    namespace.cluster.apply(stored | {"metadata": meta | {"name": "damaged"}, "data": {"version": 1}})
    assert "ValidationError" in condition(namespace.state("OperatorError"), "Stalled")["message"]
    assert namespace.replicas() == {name: 1}
    namespace.kubectl("delete", "controllerrevision", "damaged")
    namespace.state("Ready")
    operator.log.write_text("")  # It has the traceback that this test caused.


@pytest.mark.parametrize(
    ("pod", "cause"),
    [({"priorityClassName": "prodd"}, "no PriorityClass with name prodd"), ({}, "exceeded quota")],
    ids=["priority class", "quota"],
)
def test_a_refusal_of_the_inspection_pod_is_said_at_once(namespace, pod, cause):
    if not pod:
        namespace.kubectl("create", "quota", "none", "--hard=pods=0")
        wait_for("the quota to be counted", lambda: namespace.get("quota/none").get("status"))
    namespace.apply(ON_CPU | {"pod": pod})
    assert cause in condition(namespace.state("PodsRefused"), "Stalled")["message"]

    namespace.kubectl("delete", "quota", "--all")
    namespace.apply(ON_CPU | {"revision": "v2"})
    namespace.new_pod("inspect")
    namespace.state("Inspecting")
