import json

from e2e.cluster.host import wait_for
from modelfleet.model.report import Report
from tests.controller.harness import COMMIT, ON_CPU, condition, revision_of

CHILDREN = "deployments,services,controllerrevisions,jobs"


def failure(reason, message):
    return Report.model_validate({"failure": {"reason": reason, "message": message}})


def test_a_service_goes_from_apply_to_ready(namespace):
    namespace.apply(ON_CPU)
    status = namespace.state("Inspecting")
    assert [condition(status, kind)["status"] for kind in ("Ready", "Reconciling", "Stalled")] == [
        "False",
        "True",
        "False",
    ]
    before = namespace.get("mfs/chat")

    namespace.finish_inspection()
    namespace.state("Starting")
    pod = namespace.start_pod()
    status = namespace.state("Ready")

    assert f"--revision={COMMIT}" in pod["spec"]["initContainers"][0]["args"]
    assert status["url"] == f"http://modelfleet-gateway.default.svc/{namespace.name}/v1"
    assert (status["readyReplicas"], status["modelRevision"], status["plan"]["runtime"]) == (
        1,
        COMMIT,
        "bundled",
    )
    assert [c["type"] for c in status["conditions"] if c["status"] == "True"] == ["Ready", "UpToDate"]
    assert sorted(item["kind"] for item in namespace.items(CHILDREN)) == [
        "ControllerRevision",
        "Deployment",
        "Service",
    ]
    assert namespace.items("pods", "-l", status["selector"])[0]["metadata"]["name"] == pod["metadata"]["name"]
    assert namespace.kubectl("get", "mfs", "--no-headers").stdout.split()[:6] == [
        *("chat", "test/smollm", "0", "1", "1", "Ready")
    ]
    after = namespace.get("mfs/chat")
    for resource in (before, after):
        del resource["status"], resource["metadata"]["resourceVersion"]
    assert after == before


def test_an_operator_upgrade_restarts_nothing_until_a_refresh(namespace, operator):
    pod = {
        "resources": {"requests": {"cpu": 0.5, "memory": "2048Mi"}},
        "env": [{"name": "EMPTY", "value": ""}],
        "volumes": [{"name": "scratch", "emptyDir": {"sizeLimit": "1024Mi"}}],
    }
    namespace.serve(ON_CPU | {"pod": pod})
    before = namespace.items(CHILDREN)
    assert operator.stop() == 0
    logged = len(operator.log.read_text())
    operator.start(image={"registry": "registry.test", "tag": "2"})
    try:
        namespace.status_when(lambda status: condition(status, "UpToDate")["status"] == "False")
        assert namespace.items(CHILDREN) == before
        assert "applied" not in operator.log.read_text()[logged:]

        namespace.kubectl("annotate", "mfs/chat", "modelfleet.dev/refresh=1")
        namespace.finish_inspection()
        namespace.start_pod()
        status = namespace.status_when(lambda s: s["state"] == "Ready" and s["image"].endswith(":2"))
        assert condition(status, "UpToDate")["status"] == "True"
    finally:
        operator.stop()
        operator.start()


def test_edited_and_deleted_children_are_repaired(namespace):
    name = revision_of(namespace.serve())
    original = namespace.get("deployment", name)["spec"]
    namespace.kubectl("set", "image", f"deployment/{name}", "engine=other:1")
    namespace.kubectl("scale", f"deployment/{name}", "--replicas=3")
    wait_for("the repair", lambda: namespace.get("deployment", name)["spec"] == original)

    namespace.kubectl("delete", "deployments,services", "--all")
    wait_for("both again", lambda: len(namespace.items("deployments,services")) == 2)
    assert namespace.get("deployment", name)["spec"] == original
    assert namespace.items("jobs") == []


def test_losing_the_stored_revision_does_not_stop_the_pods(namespace):
    pod = namespace.serve()
    namespace.kubectl("delete", "controllerrevisions", "--all")
    assert namespace.state("Inspecting")["readyReplicas"] == 1
    namespace.finish_inspection()
    namespace.state("Ready")
    assert [p["metadata"]["uid"] for p in namespace.items("pods", "-l", "modelfleet.dev/revision")] == [
        pod["metadata"]["uid"]
    ]


def test_an_unknown_model_stalls_alone_and_is_tried_again(namespace):
    namespace.apply(ON_CPU | {"model": "test/missing"}, "lost")
    first = namespace.finish_inspection(failure("ModelNotFound", "The hub has no test/missing."), "lost")
    assert "no test/missing" in condition(namespace.state("ModelNotFound", "lost"), "Stalled")["message"]
    namespace.serve()

    assert namespace.new_pod("inspect", "lost")["metadata"]["uid"] != first["metadata"]["uid"]
    assert namespace.get("mfs/lost")["status"]["state"] == "ModelNotFound"
    namespace.finish_inspection(name="lost")
    namespace.state("Starting", "lost")


def test_a_missing_token_secret_is_named(namespace):
    namespace.apply(ON_CPU | {"tokenSecretRef": {"name": "hf"}})
    waiting = {"reason": "CreateContainerConfigError", "message": 'secret "hf" not found'}
    namespace.set_container(namespace.new_pod("inspect"), {}, state={"waiting": waiting})
    assert 'secret "hf" not found' in condition(namespace.state("PodMisconfigured"), "Stalled")["message"]


def test_pod_settings_that_the_api_server_refuses_are_reported(namespace):
    namespace.apply(ON_CPU | {"pod": {"volumes": [{"name": "data", "emptyDri": {}}]}})
    assert "emptyDri" in condition(namespace.state("Rejected"), "Stalled")["message"]
    namespace.serve()


def test_anothers_service_is_never_taken_over(namespace):
    namespace.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    theirs = namespace.get("service/chat")
    namespace.apply(ON_CPU)
    namespace.state("NameConflict")
    assert namespace.items(CHILDREN) == [theirs]


def test_long_and_dotted_names_all_serve(namespace):
    names = ["x" * 252 + "a", "x" * 252 + "b", "3.1-llama"]
    for name in names:
        namespace.serve(name=name)
    assert len({json.dumps(item["spec"]["selector"]) for item in namespace.items("services")}) == 3


def test_a_service_made_again_under_its_name_starts_afresh(namespace):
    first = revision_of(namespace.serve())
    namespace.kubectl("delete", "mfs/chat")
    assert revision_of(namespace.serve()) != first
    wait_for("the old children to go", lambda: first not in namespace.replicas(), 150)
