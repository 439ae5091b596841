from contextlib import contextmanager

import pytest

from e2e.load import (
    RUNNING,
    open_stream,
    read_to_the_end,
    remove_a_pod_in_mid_stream,
    steady_load,
)
from e2e.service import on_cpu

CPU_SECONDS = "process_cpu_seconds_total"
WAITING = "vllm:num_requests_waiting"
KV_USE = "vllm:kv_cache_usage_perc"
ONE_OR_TWO = {"minReplicas": 1, "maxReplicas": 2, "headroom": 0}


def tokens_that_outlast_a_scale_down(service, pod):
    """The operator's next look and the pod's preStop pause take about 8 seconds.

    By the engine's CPU time, as a busy machine may be idle a moment later.
    """
    before = service.gauge(pod, CPU_SECONDS)
    read_to_the_end(open_stream(service, 1, 32), 32)
    return min(round(14 * 32 / (service.gauge(pod, CPU_SECONDS) - before)), 4000)


def test_a_queue_adds_a_replica_and_its_removal_cuts_no_stream(service_named):
    service = service_named("queue").apply(
        on_cpu(
            engine={"maxModelLen": 4096, "maxNumSeqs": 2},
            autoscaling={**ONE_OR_TWO, "targetQueueLength": 2, "targetKVUtilization": 1},
        )
    )
    (first_pod,) = service.wait_until_it_answers().pod_names()
    long_tokens = tokens_that_outlast_a_scale_down(service, first_pod)
    assert service.status()["scaling"]["desiredReplicas"] == 1

    with steady_load(service, clients=8, prompt_tokens=8, output_tokens=12):
        service.wait_for_ready_replicas(2)
        (second_pod,) = set(service.pod_names()) - {first_pod}
        service.wait_for("the new pod to share the load", lambda: service.gauge(second_pod, RUNNING))
    assert service.event_messages("QueueLength")
    assert not service.event_messages("KVUtilization")

    streams, leaving = remove_a_pod_in_mid_stream(service, long_tokens)
    (staying,) = streams.keys() - {leaving}
    assert service.gauge(staying, RUNNING) == 1
    streams[staying].close()
    service.wait_for("SIGTERM to reach it", lambda: not service.is_healthy(leaving))
    assert service.gauge(leaving, RUNNING) == 1
    read_to_the_end(streams[leaving], long_tokens)

    service.wait_for("the drained pod to exit", lambda: leaving not in service.pod_names())
    assert service.event_messages("LowLoad")
    assert len(service.pod_names()) == 1


@contextmanager
def under_kv_pressure(service):
    """Start the service, and keep its cache over the target with no request waiting."""
    service.apply(
        on_cpu(
            engine={"maxModelLen": 256, "maxNumSeqs": 4},
            autoscaling={**ONE_OR_TWO, "targetKVUtilization": 0.5, "scaleDownDelay": "8s"},
        )
    )
    (first_pod,) = service.wait_until_it_answers().pod_names()
    assert service.status()["scaling"]["desiredReplicas"] == 1
    # Enough requests to pass the target, yet all of them fit at once, so none has to wait.
    clients = service.status()["plan"]["kvCacheTokens"] // 256
    assert 1 <= clients <= 4

    with steady_load(service, clients=clients, prompt_tokens=192, output_tokens=64):
        service.wait_for(
            "a full cache and an empty queue",
            lambda: service.gauge(first_pod, KV_USE) > 0.5 and service.gauge(first_pod, WAITING) == 0,
        )
        yield service


def test_kv_pressure_with_no_queue_adds_a_replica(service_named):
    with under_kv_pressure(service_named("kv")) as service:
        service.wait_for("a second pod", lambda: len(service.pod_names()) == 2)
        service.wait_for("the reason to be posted", lambda: service.event_messages("KVUtilization"))
    assert not service.event_messages("QueueLength")


@pytest.mark.slow
def test_a_replica_that_kv_pressure_added_goes_when_the_load_ends(service_named):
    with under_kv_pressure(service_named("kv")) as service:
        service.wait_for_ready_replicas(2)
    assert not service.event_messages("QueueLength")

    service.wait_for("a replica to go", lambda: service.status()["scaling"]["desiredReplicas"] == 1)
    service.wait_for_ready_replicas(1)
    service.wait_for("the reason to be posted", lambda: service.event_messages("LowLoad"))
