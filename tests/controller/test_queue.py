import asyncio
from contextlib import asynccontextmanager

from modelfleet.controller.queue import WorkQueue


@asynccontextmanager
async def serving(work):
    queue = WorkQueue()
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
