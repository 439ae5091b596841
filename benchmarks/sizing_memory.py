"""Compares the bundled engine's peak memory at full load with the pod's planned limit. It needs Linux.

Writes its table into docs/contributing/sizing.md.
It fails if a peak is over its limit, or more than 20% under it.
"""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2e.cluster.host import peak_resident_bytes
from tests.sizing.planned_engine import kv_cache_tokens, planned_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = Path(__file__).parents[1] / "docs/contributing/sizing.md"
HEADER = "| Spec | KV tokens planned | KV tokens got | Limit, MiB | Peak, MiB | Peak / limit |"
OUTPUT_TOKENS = 32
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def traffic(concurrency):
    return {"concurrency": concurrency, "promptTokens": 200, "outputTokens": 100}


CASES = {
    "4 requests": {"traffic": traffic(4), "engine": {"maxModelLen": 2048}},
    "24 requests, int8": {"traffic": traffic(24), "engine": {"quantization": "int8"}},
    "`memory: 400Mi`, int4, n-gram speculation": {
        "cpu": {"memory": "400Mi"},
        "traffic": traffic(8),
        "engine": {"quantization": "int4", "speculative": {"method": "ngram"}},
    },
}


def load_fully(server, plan):
    """Sends a request with a schema, one of the whole context, then twice what the cache and batch hold."""
    chance = random.Random(0)

    def prompt(tokens):
        return [chance.randrange(100, 40_000) for _ in range(tokens - OUTPUT_TOKENS)]

    def ask(token_ids):
        options = {
            "max_tokens": OUTPUT_TOKENS,
            "top_p": 0.95,
            "stream": True,
            "extra_body": {"ignore_eos": True},
        }
        list(server.client.completions.create(model="test", prompt=token_ids, timeout=1800, **options))

    server.client.chat.completions.create(
        model="test",
        messages=[{"role": "user", "content": "Name a city."}],
        max_tokens=OUTPUT_TOKENS,
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    )
    ask(prompt(plan.max_model_len))
    share = min(plan.max_model_len, plan.kv_cache_tokens // plan.max_num_seqs)
    with ThreadPoolExecutor(2 * plan.max_num_seqs) as pool:
        list(pool.map(ask, [prompt(share) for _ in range(2 * plan.max_num_seqs)]))


def main():
    rows, missed = [HEADER, "|---|--:|--:|--:|--:|--:|"], False
    print(HEADER, flush=True)
    for name, fields in CASES.items():
        with planned_engine(MODEL, **fields) as (plan, server):
            load_fully(server, plan)
            got = kv_cache_tokens(server)
            peak = peak_resident_bytes(server.process.pid)
        share = peak / plan.memory_bytes
        missed |= got != plan.kv_cache_tokens or not 0.8 <= share <= 1
        cells = name, plan.kv_cache_tokens, got, plan.memory_bytes >> 20, peak >> 20, f"{share:.0%}"
        rows.append(f"| {' | '.join(map(str, cells))} |")
        print(rows[-1], flush=True)
    PAGE.write_text(re.sub(rf"{re.escape(HEADER)}(\n\|.*)*", "\n".join(rows), PAGE.read_text()))
    sys.exit("A plan missed its target." if missed else 0)


if __name__ == "__main__":
    main()
