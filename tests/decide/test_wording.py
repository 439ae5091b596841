import pytest

from modelfleet.decide.wording import ready_count, refusal_cause, scheduler_cause, shortened

NO_GPU = "0/3 nodes are available: 1 Insufficient cpu, 2 Insufficient nvidia.com/gpu."


@pytest.mark.parametrize(
    ("ready", "wanted", "text"),
    [
        (2, 1, "2 replicas are ready."),
        (1, 1, "1 of 1 replica is ready."),
        (1, 4, "1 of 4 replicas is ready."),
        (0, 1, "0 of 1 replica is ready."),
        (3, 4, "3 of 4 replicas are ready."),
    ],
)
def test_a_count_of_ready_replicas_makes_sense(ready, wanted, text):
    assert ready_count(ready, wanted) == text


@pytest.mark.parametrize(
    "rest",
    [
        "",
        " preemption: 0/3 nodes are available: 3 No victims.",
        " no new claims to deallocate, preemption: 0/3.",
    ],
)
def test_the_schedulers_reasons_are_kept_whole(rest):
    assert scheduler_cause(NO_GPU + rest) == NO_GPU


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ('Error creating: pods "a-x1" is forbidden: exceeded quota: pods', "exceeded quota: pods."),
        ('(combined from similar events): Error creating: Pod "a-x1" is invalid: spec.a: no', "spec.a: no."),
        (
            'Error creating: admission webhook "a" denied the request: no',
            'admission webhook "a" denied the request: no.',
        ),
    ],
)
def test_a_refusal_is_the_same_for_every_pod(message, cause):
    assert refusal_cause(message) == cause


def test_a_long_message_is_cut_between_words_and_says_so():
    assert shortened(NO_GPU, 49) == "0/3 nodes are available: 1 Insufficient cpu ..."
