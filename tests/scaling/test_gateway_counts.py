import pytest

from modelfleet.scaling.demand import ScaleReason
from modelfleet.scaling.load import GatewayLoad, PodLoad, TokenRates
from tests.scaling.scaler import IDLE, Scaler

QUIET = GatewayLoad()
NO_GAUGES = PodLoad(None)


def test_an_idle_service_goes_to_zero_after_the_delay_and_a_held_request_wakes_it():
    scaler = Scaler(2, minReplicas=0)
    assert scaler.run([IDLE] * 2, 60, QUIET) == 2
    assert (scaler.run([IDLE] * 2, 2, QUIET), scaler.decision.reason) == (0, ScaleReason.IDLE)
    asleep = scaler.decision
    scaler.run([], 600, QUIET)
    assert scaler.decision is asleep
    assert (scaler.run([], 2, GatewayLoad(held=1)), scaler.decision.reason) == (1, ScaleReason.WOKEN)


def test_a_request_that_gave_up_between_two_rounds_still_wakes_the_service():
    scaler = Scaler(0, minReplicas=0)
    assert scaler.run([], 4, GatewayLoad(requests_total=7)) == 0
    assert scaler.run([], 2, GatewayLoad(requests_total=8)) == 1


def test_a_woken_service_stays_through_a_start_that_outlasts_the_delay():
    scaler = Scaler(0, minReplicas=0)
    scaler.run([], 2, GatewayLoad(held=1))
    assert (scaler.run([], 600, QUIET), scaler.decision.reason) == (1, ScaleReason.WOKEN)


def test_a_crowd_wakes_several_replicas():
    assert Scaler(0, minReplicas=0).run([], 10, GatewayLoad(held=30)) == 3


def test_short_requests_that_no_scrape_sees_keep_a_replica():
    scaler = Scaler(1, minReplicas=0)
    assert all(scaler.run([IDLE], 40, GatewayLoad(requests_total=count)) == 1 for count in range(9))


@pytest.mark.parametrize(
    ("pods", "gateway"),
    [
        ([IDLE], None),
        ([IDLE], GatewayLoad(is_complete=False)),
        ([IDLE], GatewayLoad(in_flight=1)),
        ([PodLoad(0, 1, 0)], QUIET),
        ([PodLoad(0, 0, 0, rates=TokenRates(3))], QUIET),
        ([None], QUIET),
    ],
)
def test_only_a_service_that_is_known_to_be_idle_goes_to_zero(pods, gateway):
    assert Scaler(1, minReplicas=0).run(pods, 200, gateway) == 1


def test_a_service_at_zero_says_when_nothing_could_wake_it():
    scaler = Scaler(0, minReplicas=0)
    assert (scaler.run([], 20), scaler.decision.reason) == (0, ScaleReason.UNKNOWN)
    assert "no gateway pod answers" in scaler.decision.message


def test_fixed_replicas_are_never_woken():
    scaler = Scaler(0)
    scaler.spec = scaler.spec.model_copy(update={"replicas": 0})
    assert scaler.run([], 10, GatewayLoad(held=9)) == 0


@pytest.mark.parametrize("pod", [PodLoad(0, 8, 0.1), None])
def test_held_requests_count_as_queue_even_if_the_pods_are_silent(pod):
    scaler = Scaler(1)
    assert (scaler.run([pod], 2, GatewayLoad(28, 8)), scaler.decision.reason) == (3, ScaleReason.QUEUE)


def test_the_gateway_stands_in_for_an_engine_with_no_gauges():
    scaler = Scaler(1)
    assert scaler.run([NO_GAUGES], 4, GatewayLoad(28, 8)) == 3
    assert scaler.history.signals == ("running", "gateway")
    assert scaler.run([NO_GAUGES] * 3, 200, GatewayLoad(in_flight=10)) == 2
    assert scaler.run([NO_GAUGES] * 2, 200, GatewayLoad(is_complete=False)) == 2
    assert scaler.run([NO_GAUGES] * 2, 200, QUIET) == 1
