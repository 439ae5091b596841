from modelfleet.measure.simulate.rivals import Hpa, Keda, KubeAi, LlmD
from modelfleet.scaling.load import PodLoad, Sample


def run(policy, current, load, seconds, since=0, ready=None):
    for at in range(since + 2, since + seconds + 1, 2):
        current = policy(Sample(at, {str(n): load for n in range(ready or current)}), current)
    return current


def test_keda_follows_the_queue_at_the_hpas_pace_and_shrinks_after_five_minutes():
    keda = Keda(1, 100)
    assert run(keda, 1, PodLoad(100), 14, ready=1) == 5
    assert run(keda, 5, PodLoad(100), 46, since=14, ready=1) == 20
    assert run(keda, 20, PodLoad(0), 280, since=60) == 20
    assert run(keda, 20, PodLoad(0), 40, since=340) == 1


def test_the_hpa_has_a_dead_band_and_counts_starting_pods():
    assert run(Hpa(1, 100, 4, 0.8), 10, PodLoad(0, 9, 0.87), 60) == 10
    assert run(Hpa(1, 100, 4, 0.8), 10, PodLoad(0, 9, 0.99), 60, ready=10) == 13


def test_kubeai_follows_the_mean_of_requests_in_flight():
    kubeai = KubeAi(1, 100)
    assert run(kubeai, 1, PodLoad(0, 50), 600, ready=1) == 1
    assert run(kubeai, 1, PodLoad(400, 50), 300, since=600, ready=1) == 3


def test_llm_d_moves_one_replica_at_a_time_and_waits_for_it():
    assert run(LlmD(1, 100), 2, PodLoad(0, 9, 0.75), 300, ready=2) == 3
    assert run(LlmD(1, 100), 2, PodLoad(0, 9, 0.6), 300) == 2
    assert run(LlmD(1, 100), 8, PodLoad(0, 1, 0.1), 58) == 6
