from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelfleet.api.spec import Spec
from modelfleet.api.units import duration_seconds
from modelfleet.scaling.demand import Load, ScaleDecision, ScaleReason, wanted_replicas
from modelfleet.scaling.history import History
from modelfleet.scaling.replicas import bounds, choose_replicas, first_replicas

IDLE = Load(0, 0, 0)


def spec_with(replicas=None, **autoscaling):
    return Spec.model_validate({"model": "a/b", "replicas": replicas, "autoscaling": autoscaling})


def planned(peak, mean=1):
    return SimpleNamespace(plan=SimpleNamespace(replicas=peak), mean_replicas=mean)


class Scaler:
    """The monitor's loop, on a made-up clock."""

    def __init__(self, replicas, **autoscaling):
        self.spec = spec_with(**{"maxReplicas": 20, "headroom": 0, "scaleDownDelay": "60s"} | autoscaling)
        self.decision = ScaleDecision(replicas, ScaleReason.PLANNED, "")
        self.history, self.now = History(), 0

    def run(self, samples, seconds=2):
        policy = self.spec.autoscaling
        for _ in range(seconds // 2):
            self.now += 2
            wish = wanted_replicas(samples, self.decision.replicas, 8, policy)
            self.history = self.history.adding(wish, self.now, duration_seconds(policy.scale_down_delay))
            self.decision = choose_replicas(self.spec, planned(1), self.decision, self.history)
        return self.decision.replicas


@pytest.mark.parametrize(
    ("load", "replicas", "reason"),
    [
        (Load(4, 8, 0.8), 1, ScaleReason.PLANNED),
        (Load(5, 8, 0.1), 2, ScaleReason.QUEUE),
        (Load(20, 8, 0.1), 5, ScaleReason.QUEUE),
        (Load(0, 2, 0.93), 2, ScaleReason.KV),
        (Load(9, None, None), 3, ScaleReason.QUEUE),
    ],
)
def test_a_signal_over_its_target_adds_replicas_at_once(load, replicas, reason):
    scaler = Scaler(1)
    assert (scaler.run([load]), scaler.decision.reason) == (replicas, reason)


def test_the_reason_gives_the_figures():
    scaler = Scaler(1, targetKVUtilization=0.7)
    scaler.run([Load(0, 2, 0.93)])
    assert "KV cache at 93%, target 70%" in scaler.decision.message
    scaler.run([Load(40, None, None)])
    assert "only the queue counts" in scaler.decision.message


def test_headroom_is_spared_a_small_service_and_given_to_a_large_one():
    assert Scaler(1, headroom=1.5).run([Load(0, 4, 0.5)]) == 1
    assert Scaler(9, headroom=1.5).run([Load(0, 8, 0.8)] * 9) == 14


def test_replicas_fall_only_after_the_load_has_been_low_for_the_delay():
    scaler = Scaler(1)
    scaler.run([Load(16, 8, 0.1)], seconds=100)
    assert scaler.run([IDLE] * 4, seconds=58) == 4
    assert (scaler.run([IDLE] * 4), scaler.decision.reason) == (1, ScaleReason.LOW_LOAD)


def test_a_restarted_operator_waits_a_whole_delay_before_shrinking():
    scaler = Scaler(6)
    assert scaler.run([IDLE] * 6, seconds=60) == 6
    assert scaler.run([IDLE] * 6) == 1


def test_busy_replicas_stay_though_their_queue_is_empty():
    assert Scaler(4).run([Load(0, 6, 0.05)] * 4, seconds=200) == 3


def test_unknown_load_holds_the_count_and_says_so():
    scaler = Scaler(3)
    assert (scaler.run([None] * 3, seconds=200), scaler.decision.reason) == (3, ScaleReason.UNKNOWN)
    assert (scaler.run([IDLE] * 3), scaler.decision.reason) == (3, ScaleReason.KNOWN)


def test_a_silent_pod_counts_as_busy_but_never_adds_a_replica():
    assert Scaler(4).run([IDLE, IDLE, None, None], seconds=200) == 2
    assert Scaler(2).run([Load(0, 8, 0.7), None], seconds=200) == 2


def test_pods_that_never_got_ready_do_not_stop_a_scale_down():
    assert Scaler(8).run([IDLE] * 4, seconds=200) == 1


def test_a_slow_start_does_not_make_growth_cascade():
    assert Scaler(1).run([Load(12, 8, 0.5)], seconds=300) == 3


def test_a_steady_load_gives_the_same_decision_object():
    scaler = Scaler(1)
    scaler.run([Load(6, 8, 0.5)])
    settled = scaler.decision
    scaler.run([Load(3, 8, 0.5), Load(2, 7, 0.4)], seconds=200)
    assert scaler.decision is settled


@pytest.mark.parametrize(
    ("autoscaling", "expected", "first"),
    [
        ({}, (2, 8), 4),
        ({"maxReplicas": 1}, (1, 1), 1),
        ({"minReplicas": 12}, (12, 12), 12),
        ({"minReplicas": 0}, (1, 8), 4),
    ],
)
def test_bounds_default_from_the_plan_and_yield_to_the_user(autoscaling, expected, first):
    spec = spec_with(**autoscaling)
    assert (bounds(spec, planned(4, mean=2)), first_replicas(spec, planned(4, mean=2))) == (expected, first)


def test_fixed_replicas_override_the_bounds():
    assert first_replicas(spec_with(replicas=0, minReplicas=2), planned(4)) == 0


loads = st.builds(Load, st.floats(0, 1e9), st.none() | st.floats(0, 64), st.none() | st.floats(0, 1))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.none() | loads, max_size=6), max_size=20))
def test_replicas_never_leave_their_bounds(rounds):
    scaler = Scaler(3, minReplicas=2, maxReplicas=5, scaleDownDelay="4s", headroom=1.5)
    assert all(2 <= scaler.run(samples) <= 5 for samples in rounds)
