import json
import subprocess
import sys

import pytest

from tests.engine.aiperf import install_aiperf
from tests.engine.models import save_tiny_llama
from tests.engine.servers import serving
from tests.measure.fake_endpoint import MODELFLEET

_FIGURES = {
    "output tokens a second": ("output_token_throughput", lambda r: r["outputTokensPerSecond"]),
    "first token, ms": ("time_to_first_token", lambda r: 1000 * r["ttftSeconds"]["mean"]),
    "per token, ms": ("inter_token_latency", lambda r: 1000 * r["tpotSeconds"]["mean"]),
    "end to end, ms": ("request_latency", lambda r: 1000 * r["endToEndSeconds"]["mean"]),
}
# Each step is padded to a fixed time, so that both clients meet the same server however busy the machine is.
_PACED = """
import sys, time
from modelfleet_engine.backends.native.backend import NativeBackend
from modelfleet_engine.cli import main

step = NativeBackend.step

def paced(self, chunks):
    end = time.monotonic() + 0.05 + 0.002 * sum(len(chunk.token_ids) for chunk in chunks)
    sampled = step(self, chunks)
    time.sleep(max(0, end - time.monotonic()))
    return sampled

NativeBackend.step = paced
sys.exit(main())
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_bench_agrees_with_aiperf_within_a_tenth_on_the_same_server(tmp_path):
    aiperf = install_aiperf()
    save_tiny_llama(tmp_path / "model")
    flags = ["--max-num-seqs=2", "--no-enable-prefix-caching", "--max-model-len=512", "--threads=1"]
    with serving(tmp_path / "model", *flags, command=[sys.executable, "-c", _PACED]) as server:
        theirs = [
            aiperf,
            "profile",
            "--model=test",
            f"--url={server.url}",
            f"--tokenizer={tmp_path / 'model'}",
        ]
        theirs += ["--endpoint-type=completions", "--streaming", "--concurrency=4", "--request-count=16"]
        theirs += ["--isl=64", "--osl=32", "--extra-inputs=ignore_eos:true", "--use-server-token-count"]
        theirs += [
            "--no-gpu-telemetry",
            "--no-server-metrics",
            "--ui-type=none",
            f"--artifact-dir={tmp_path}",
        ]
        ours = [
            MODELFLEET,
            "bench",
            f"--url={server.url}",
            "--api=completions",
            "--concurrency=4",
            "-o",
            "json",
        ]
        ours += ["--requests=16", "--prompt-tokens=64", "--output-tokens=32", "--warmup=0"]
        subprocess.run(theirs, check=True, cwd=tmp_path, stdout=subprocess.DEVNULL)
        record = json.loads(subprocess.check_output(ours))

    report = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    ratios = {name: read(record) / report[key]["avg"] for name, (key, read) in _FIGURES.items()}
    print("bench over aiperf:", ratios)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.1)
