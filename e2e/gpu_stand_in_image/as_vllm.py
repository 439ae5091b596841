#!/opt/modelfleet/bin/python
"""Take `vllm serve MODEL ...`, and run the CPU engine with the flags that say where and what to serve."""

import argparse
import os

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    flags = ("--served-model-name", "--host", "--port", "--max-model-len")
    for flag in flags:
        parser.add_argument(flag, dest=flag, required=True)
    given, dropped = parser.parse_known_args()
    print(f"Test stand-in for vLLM: running the CPU engine, without {dropped}", flush=True)
    kept = [f"{flag}={getattr(given, flag)}" for flag in flags]
    os.execvp("modelfleet-engine", ["modelfleet-engine", given.model, *kept, "--threads=1"])
