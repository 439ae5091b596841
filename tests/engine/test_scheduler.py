import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelfleet_engine.footprint import PAGE_TOKENS
from modelfleet_engine.scheduling.request import Request
from modelfleet_engine.scheduling.scheduler import Limits, Scheduler
from modelfleet_engine.scheduling.step import Sampled


def scheduler_with(prompts, seqs=8, tokens=64, pages=100, max_tokens=8):
    scheduler = Scheduler(Limits(max_num_seqs=seqs, max_num_batched_tokens=tokens, kv_pages=pages))
    for length in prompts:
        scheduler.add(Request(token_ids=[0] * length, max_tokens=max_tokens))
    return scheduler


def step(scheduler):
    plan = scheduler.plan()
    scheduler.account(plan, [Sampled([1]) for chunk in plan.chunks if chunk.sampling])
    return [len(chunk.token_ids) for chunk in plan.chunks], plan.held_back_by


@pytest.mark.parametrize(
    ("prompts", "limits", "steps"),
    [
        ([5, 7], {}, [([5, 7], None), ([1, 1], None)]),
        ([5, 7, 9], {"seqs": 2}, [([5, 7], "sequences"), ([1, 1], "sequences")]),
        ([4, 20], {"tokens": 10}, [([4, 6], "tokens"), ([1, 9], "tokens"), ([1, 5], None), ([1, 1], None)]),
        ([1, 1, 1], {"tokens": 2}, [([1, 1], "tokens"), ([1, 1], "tokens")]),
        ([20, 20, 1], {"pages": 3}, [([20], "kv"), ([1], "kv")]),
        ([16, 16], {"pages": 2, "max_tokens": 2}, [([16, 16], None), ([1], "kv"), ([17], None)]),
    ],
    ids=["batch", "sequence limit", "chunked prefill", "budget", "no overtaking", "preemption"],
)
def test_each_step_keeps_to_its_limits(prompts, limits, steps):
    scheduler = scheduler_with(prompts, **limits)
    assert [step(scheduler) for _ in steps] == steps


def test_requests_end_for_their_own_reasons():
    scheduler = scheduler_with([])
    for max_tokens in (5, 1, 5, 5):
        scheduler.add(Request(token_ids=[0], max_tokens=max_tokens, stop_token_ids=frozenset({9})))
    outputs = scheduler.account(scheduler.plan(), [Sampled(ids) for ids in ([9], [1], [], [1])])
    assert [output.finish_reason for output in outputs] == ["stop", "length", "error", None]
    assert scheduler.load.running == 1


def test_a_request_that_could_never_finish_is_refused():
    with pytest.raises(ValueError, match="longer than the whole KV cache"):
        scheduler_with([30], pages=2)


arrivals = st.tuples(st.just("add"), st.integers(1, 40), st.integers(1, 24))
aborts = st.tuples(st.just("abort"), st.integers(0, 20), st.just(0))
pauses = st.tuples(st.just("run"), st.integers(1, 8), st.just(0))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    limits=st.builds(
        Limits,
        max_num_seqs=st.integers(1, 6),
        max_num_batched_tokens=st.integers(1, 48),
        kv_pages=st.integers(4, 10),
    ),
    events=st.lists(st.one_of(arrivals, aborts, pauses), min_size=8, max_size=30),
)
def test_every_request_ends_within_limits_and_reads_only_its_own_cache(limits, events):
    scheduler, requests, aborted, cache = Scheduler(limits), [], set(), {}

    def slot(chunk, position):
        return chunk.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    def checked_step():
        plan = scheduler.plan()
        assert 0 < len(plan.chunks) <= limits.max_num_seqs
        assert sum(len(chunk.token_ids) for chunk in plan.chunks) <= limits.max_num_batched_tokens
        held = [page for request in requests for page in request.pages]
        assert len(held) == len(set(held)) == limits.kv_pages - scheduler.pages.free_pages
        order = [requests.index(request) for request in (*scheduler.running, *scheduler.waiting)]
        assert order == sorted(order)
        for request, chunk in zip(plan.requests, plan.chunks, strict=True):
            assert chunk.token_ids
            for position in range(chunk.start_position, chunk.end_position):
                cache[slot(chunk, position)] = (request, position)
            assert all(cache[slot(chunk, at)] == (request, at) for at in range(chunk.end_position))
        scheduler.account(plan, [Sampled([1]) for chunk in plan.chunks if chunk.sampling])

    for kind, number, max_tokens in events:
        if kind == "add":
            requests.append(Request(token_ids=[0] * number, max_tokens=max_tokens))
            scheduler.add(requests[-1])
        elif kind == "abort" and requests:
            aborted.add(request := requests[number % len(requests)])
            scheduler.abort(request)
            assert not request.pages
        elif kind == "run":
            for _ in range(number):
                if scheduler.has_work:
                    checked_step()
    # The oldest request gains a token or more each step.
    for _ in range(sum(request.prompt_tokens + request.max_tokens for request in requests)):
        if scheduler.has_work:
            checked_step()
    assert not scheduler.has_work
    assert scheduler.load.kv_usage == 0
    assert all(request.output_tokens == request.max_tokens for request in set(requests) - aborted)
