from e2e.outages import operator_stopped
from e2e.service import on_cpu


def delete_and_see_the_children_go(service):
    kinds = {child["kind"] for child in service.children()}
    assert kinds >= {"ControllerRevision", "Deployment", "ReplicaSet", "Pod", "Service", "EndpointSlice"}

    service.kubectl("delete", "mfs", service.name, "--timeout=60s")

    service.wait_for("its children to go", lambda: not service.children())


def test_deleting_a_service_removes_its_children_with_or_without_the_operator(cluster, service_named):
    first, second = (service_named(name).apply(on_cpu()) for name in ("first", "second"))
    first.wait_until_it_answers()
    second.wait_until_it_answers()

    delete_and_see_the_children_go(first)

    with operator_stopped(cluster.client):
        assert "Paris" in second.ask("What is the capital of France?")
        delete_and_see_the_children_go(second)
