from e2e.cluster.install import OPERATOR_NAMESPACE
from e2e.service import on_cpu

PROMPT = "Is zugzwang a word?"


def test_no_pod_can_write_its_root_and_no_engine_has_a_token_and_no_log_has_a_prompt(cluster, service_named):
    service = service_named("chat").apply(on_cpu()).wait_until_it_answers()
    assert service.ask(PROMPT)

    (engine,) = service.engine_pods()
    pods = [engine, *cluster.client.get("--namespace", OPERATOR_NAMESPACE, "pods")["items"]]
    for pod in (pod for pod in pods if "deletionTimestamp" not in pod["metadata"]):
        where = ("--namespace", pod["metadata"]["namespace"], pod["metadata"]["name"])
        mounts = cluster.client.kubectl("exec", *where, "--", "cat", "/proc/mounts").stdout
        (root,) = (line.split() for line in mounts.splitlines() if line.split()[1] == "/")
        assert "ro" in root[3].split(",")
        assert ("serviceaccount" in mounts) == (pod is not engine)
        assert "zugzwang" not in cluster.client.kubectl("logs", *where).stdout
