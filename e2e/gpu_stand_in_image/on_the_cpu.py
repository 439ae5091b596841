"""Drop the flags that size a replica for a GPU, then run the engine."""

import argparse
import os

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in (
        "backend",
        "device",
        "gpu-memory-utilization",
        "kv-cache-memory-bytes",
        "tensor-parallel-size",
    ):
        parser.add_argument(f"--{flag}")
    dropped, kept = parser.parse_known_args()
    print(f"Test stand-in: running on the CPU, without {vars(dropped)}", flush=True)
    os.execvp("modelfleet-engine", ["modelfleet-engine", *kept, "--threads=1"])
