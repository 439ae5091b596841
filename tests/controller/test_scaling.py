"""The engines and gateways here are stand-ins that answer with set figures; `e2e/` scales real ones."""

from contextlib import ExitStack

from e2e.cluster.host import wait_for
from tests.controller.harness import ON_CPU, condition
from tests.controller.stand_in_pods import answering, gateway_answer, gateway_pod, gauges


def scaled_to(namespace, count):
    return namespace.status_when(lambda status: status["scaling"]["desiredReplicas"] == count)


def engine_pods(namespace):
    return {pod["metadata"]["name"] for pod in namespace.items("pods", "-l", "modelfleet.dev/revision")}


def event_message(namespace, reason):
    selector = f"--field-selector=involvedObject.kind=InferenceService,reason={reason}"
    return wait_for(f"the Event {reason}", lambda: namespace.items("events", selector))[0]["message"]


def test_an_idle_service_goes_to_zero_and_a_request_held_at_either_gateway_wakes_it(cluster, namespace):
    with answering(gauges()) as engine, gateway_pod(cluster), gateway_pod(cluster) as second:
        autoscaling = {"minReplicas": 0, "scaleDownDelay": "1s"}
        namespace.apply(ON_CPU | {"autoscaling": autoscaling})
        namespace.finish_inspection()
        namespace.start_pod(podIP=engine.address)
        wait_for("the gateway to be polled", lambda: second.reads)
        status = scaled_to(namespace, 0)
        assert (status["scaling"]["reason"], condition(status, "Ready")["status"]) == ("Idle", "True")
        assert "gateway" in status["scaling"]["signals"]
        assert list(namespace.replicas().values()) == [0]

        second.text = gateway_answer(f"{namespace.name}/chat", held=1, requestsTotal=1)
        scaled_to(namespace, 1)
        assert list(namespace.replicas().values()) == [1]
        assert "from 0 to 1" in event_message(namespace, "Woken")


def test_the_least_loaded_pod_goes_and_a_silent_one_stays(namespace):
    texts = {"busy": gauges(running=3), "light": gauges(running=1), "silent": "<html>"}
    with ExitStack() as stack:
        namespace.apply(ON_CPU | {"replicas": 3})
        namespace.finish_inspection()
        engines = {role: stack.enter_context(answering(text)) for role, text in texts.items()}
        pods = {role: namespace.start_pod(podIP=e.address)["metadata"]["name"] for role, e in engines.items()}
        wait_for("two rounds", lambda: min(engine.reads for engine in engines.values()) > 1)

        for count, left in ((2, ("busy", "silent")), (1, ("silent",))):
            namespace.kubectl("scale", "mfs/chat", f"--replicas={count}")
            wait_for("a pod to go", lambda count=count: len(engine_pods(namespace)) == count)
            assert engine_pods(namespace) == {pods[role] for role in left}


def test_growth_that_lacks_gpus_says_so_and_is_given_up_when_the_load_ends(namespace):
    with answering(gauges(waiting=5)) as engine:
        autoscaling = {"maxReplicas": 2, "scaleDownDelay": "1s"}
        namespace.serve(ON_CPU | {"autoscaling": autoscaling}, podIP=engine.address)
        no_room = {
            "type": "PodScheduled",
            "status": "False",
            "reason": "Unschedulable",
            "message": "0/1 nodes are available: 1 Insufficient nvidia.com/gpu.",
        }
        pending = f"pod/{namespace.new_pod()['metadata']['name']}"
        namespace.patch(pending, {"status": {"conditions": [no_room]}}, "--subresource=status")
        status = namespace.status_when(lambda status: "blocked" in status["scaling"])
        assert "Insufficient nvidia.com/gpu" in status["scaling"]["blocked"]
        assert "1 of 2 replicas" in event_message(namespace, "ScaleUpBlocked")

        engine.text = gauges()
        scaled_to(namespace, 1)
        namespace.status_when(lambda status: "blocked" not in status["scaling"])


def test_growth_that_a_quota_blocks_says_so(namespace):
    namespace.serve(ON_CPU | {"replicas": 1})
    namespace.kubectl("create", "quota", "team", "--hard=pods=1")
    wait_for("the quota to count", lambda: namespace.get("quota", "team").get("status", {}).get("used"))
    namespace.kubectl("scale", "mfs/chat", "--replicas=3")
    assert "exceeded quota: team" in event_message(namespace, "ScaleUpBlocked")
