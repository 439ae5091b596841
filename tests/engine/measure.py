"""Measures peak memory against the plan, and speed, under full load. Linux only.

python -m tests.engine.measure MODEL [the engine's flags, with --kv-cache-memory-bytes]
"""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelfleet_engine import footprint
from modelfleet_engine.cli import parse_settings
from modelfleet_engine.model.config import parse_config
from modelfleet_engine.model.source import ModelSource
from tests.engine.servers import serving

TOKENS = 128


def tokens_per_second(server, concurrency, requests):
    def ask(_):
        options = {"max_tokens": TOKENS, "top_p": 0.95, "stream": True, "extra_body": {"ignore_eos": True}}
        list(server.client.completions.create(model="test", prompt=" the" * TOKENS, **options))

    start = time.monotonic()
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(ask, range(requests)))
    return requests * TOKENS / (time.monotonic() - start)


def main():
    settings = parse_settings()
    if settings.kv_cache_memory_bytes is None:
        sys.exit("Give --kv-cache-memory-bytes, small enough for the load to fill.")
    sizes = parse_config(ModelSource(settings.model).read_json("config.json", required=True)).dimensions
    fixed_bytes = footprint.weights_bytes(sizes, settings.quantization) + settings.kv_cache_memory_bytes
    overhead_bytes = footprint.overhead_bytes(sizes, settings.max_num_seqs, settings.max_num_batched_tokens)
    with serving(settings.model, *sys.argv[2:]) as server:
        alone = tokens_per_second(server, 1, 2)
        crowded = tokens_per_second(server, 2 * settings.max_num_seqs, 2 * settings.max_num_seqs)
        preemptions = server.metric("num_preemptions_total")
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak_bytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
    print(
        f"planned {(fixed_bytes + overhead_bytes) / 2**20:.0f} MiB (overhead {overhead_bytes / 2**20:.0f}), "
        f"peak {peak_bytes / 2**20:.0f} MiB (overhead {(peak_bytes - fixed_bytes) / 2**20:.0f}); "
        f"tokens a second: {alone:.0f} alone, {crowded:.0f} at full load; preemptions: {preemptions:.0f}"
    )


if __name__ == "__main__":
    main()
