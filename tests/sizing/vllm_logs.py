"""Plans each run of a file of vLLM's logged memory figures, and gives the planner's error on it.

python -m tests.sizing.vllm_logs [DATA_FOLDER]
"""

import json
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from modelfleet.api.plan import Unplannable
from tests.outside_data import DATA
from tests.sizing.cases import GIB, size

ENGINE = {
    "gpu_memory_utilization": "gpuMemoryUtilization",
    "max_model_len": "maxModelLen",
    "max_num_seqs": "maxNumSeqs",
    "max_num_batched_tokens": "maxNumBatchedTokens",
    "kv_cache_dtype": "kvCacheDtype",
}
RARE_CARDS = {"gpus": {"cards": {"RTX 2080 Ti 22GB": {"memory": "22528Mi"}}}}


@dataclass
class Errors:
    """Planned less logged: shares of the logged figure, and GiB. None where the log lacks the figure."""

    run: str
    release: tuple[int, ...]
    weights: float | None
    token_bytes: float | None
    capacity: float | None
    pool_gib: float | None


def errors_of(run, data):
    version = run.get("vllm_version", "0.6.0")  # The logs that name none have the V0 engine's format.
    engine = {field: run[key] for key, field in ENGINE.items() if key in run}
    engine["image"] = f"vllm/vllm-openai:v{version}"
    # vLLM's own defaults, where a log does not say.
    large = re.match("H|B", run["gpu"])
    engine.setdefault("gpuMemoryUtilization", 0.9)
    engine.setdefault("maxNumSeqs", 1024 if large else 256)
    engine.setdefault("maxNumBatchedTokens", 8192 if large else 2048)
    config = json.loads((data / "model-configs" / f"{run['model'].replace('/', '--')}.json").read_text())
    hardware = {"gpusPerReplica": run.get("tensor_parallel", 1)}
    try:
        plan = size(config, [run["gpu"]], values=RARE_CARDS, hardware=hardware, engine=engine).plan
    except Unplannable as refusal:
        plan = refusal.closest

    def error(planned, logged):
        return planned / logged - 1 if logged else None

    tokens, pool = run.get("kv_tokens") or 16 * run.get("gpu_blocks", 0), run["kv_gib_per_gpu"]
    comparable = "max_model_len" in run
    return Errors(
        run["id"],
        tuple(map(int, version.split(".")[:2])),
        error(plan.weights_bytes / GIB, run.get("weights_gib_per_gpu")),
        error(plan.kv_bytes_per_token, tokens and pool * GIB / tokens),
        error(plan.kv_cache_tokens, comparable and tokens),
        plan.kv_cache_bytes / GIB - pool if comparable else None,
    )


def all_errors(data=DATA):
    return [
        errors_of(json.loads(line), data) for line in (data / "vllm-memory.jsonl").read_text().splitlines()
    ]


def sizes(errors, figure):
    return [abs(getattr(each, figure)) for each in errors if getattr(each, figure) is not None]


def main():
    errors = all_errors(Path(sys.argv[1]) if sys.argv[1:] else DATA)
    forms = {"weights": ".2%", "token_bytes": ".2%", "capacity": ".2%", "pool_gib": ".2f"}
    print(f"{'':28}", *(f"{figure:>12}" for figure in forms))
    for each in errors:
        cells = [(getattr(each, figure), form) for figure, form in forms.items()]
        print(
            f"{each.run:28}",
            *(f"{'' if value is None else format(value, form):>12}" for value, form in cells),
        )
    for title, runs in (("all", errors), ("0.17 and later", [e for e in errors if e.release >= (0, 17)])):
        for summary in (statistics.median, max):
            cells = [format(summary(sizes(runs, figure)), form) for figure, form in forms.items()]
            print(f"{f'{title}, {summary.__name__}':28}", *(f"{cell:>12}" for cell in cells))


if __name__ == "__main__":
    main()
