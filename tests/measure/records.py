"""Made-up bench records and plans."""

from modelfleet.api.plan import Plan
from modelfleet.measure.bench.record import BenchRecord

SETUP = {
    "model": "org/m",
    "revision": "abc",
    "precision": "bfloat16",
    "engine": "modelfleet 0.1.0",
    "hardware": "1 x L4",
    "replicas": 1,
    "maxNumSeqs": 8,
    "maxNumBatchedTokens": 256,
    "prefixCaching": True,
    "kvCacheTokens": 4096,
}


def record(setup=(), workload=(), **fields):
    """Only what version 1 requires, so it also shows that such a record still opens."""
    load = {"concurrency": 8, "requests": 32, "timeoutSeconds": 300, "api": "chat"}
    return BenchRecord.model_validate(
        {
            "version": 1,
            "startedAt": "2026-01-01T00:00:00Z",
            "url": "http://host/v1",
            "servedModel": "m",
            "setup": SETUP | dict(setup),
            "workload": load | dict(workload),
            "timingIncludes": "everything",
            "upperBound": True,
            "durationSeconds": 10,
            "completed": 32,
            "errors": 0,
            "timeouts": 0,
            "cancelled": 0,
            "requestsPerSecond": 3.2,
            "outputTokensPerSecond": 100,
        }
        | fields
    )


def planned(**fields):
    sizes = [
        "weightsBytes",
        "kvCacheBytes",
        "overheadBytes",
        "kvBytesPerToken",
        "kvCacheTokens",
        "ruleOfThumbBytes",
    ]
    counts = ["gpusPerReplica", "replicas", "concurrency", "concurrencyPerReplica"]
    engine = {
        "runtime": "bundled",
        "gpu": "L4",
        "maxModelLen": 2048,
        "maxNumSeqs": 8,
        "maxNumBatchedTokens": 256,
    }
    return Plan.model_validate(dict.fromkeys(sizes + counts, 1) | engine | fields)
