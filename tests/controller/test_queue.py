import asyncio
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry

from modelfleet.controller.queue import WorkQueue


@asynccontextmanager
async def serving(work, registry=None):
    queue = WorkQueue(registry)
    workers = [asyncio.create_task(queue.serve(work)) for _ in range(3)]
    try:
        async with asyncio.timeout(30):
            yield queue
    finally:
        for worker in workers:
            worker.cancel()


async def test_changes_during_a_reconcile_cause_one_more_after_it_and_hold_up_no_other():
    started, release = asyncio.Queue(), asyncio.Event()

    async def work(key):
        started.put_nowait(key)
        await release.wait()

    async with serving(work) as queue:
        queue.add("a")
        assert await started.get() == "a"
        for key in "aaab":
            queue.add(key)
        assert await started.get() == "b"
        release.set()
        assert await started.get() == "a"
        queue.add("c")
        assert await started.get() == "c"


async def test_a_failure_and_a_requested_recheck_both_come_back():
    results, done = [OSError("down"), 0.01, None], asyncio.Event()

    async def work(_):
        result = results.pop(0)
        if isinstance(result, Exception):
            raise result
        if result is None:
            done.set()
        return result

    async with serving(work) as queue:
        queue.add("a")
        await done.wait()
    assert results == []


async def test_the_metrics_count_waiting_services_reconciles_and_errors():
    registry, attempts, done = CollectorRegistry(), [], asyncio.Event()

    async def fails_once(key):
        attempts.append(key)
        if len(attempts) == 1:
            raise OSError
        done.set()

    def value(name):
        return registry.get_sample_value(f"modelfleet_operator_{name}")

    async with serving(fails_once, registry) as queue:
        queue.add("a")
        assert value("queue_depth") == 1
        await done.wait()
    names = ("queue_depth", "queue_wait_seconds_count", "reconcile_seconds_count", "reconcile_errors_total")
    assert [value(name) for name in names] == [0, 2, 2, 1]
