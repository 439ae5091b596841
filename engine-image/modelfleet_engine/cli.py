"""The `modelfleet-engine` command. Its flags are spelled as vLLM's are."""

import argparse
import asyncio
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from modelfleet_engine.errors import StartupError
from modelfleet_engine.footprint import KV_CACHE_DTYPES, QUANTIZATIONS
from modelfleet_engine.settings import Settings


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            noun = "an integer" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"must be {noun} from {low} to {high}, not {text!r}")
        return value

    return parse


def parse_settings(arguments: Sequence[str] | None = None) -> Settings:
    parser = argparse.ArgumentParser(
        prog="modelfleet-engine",
        description="Serve a language model over the OpenAI API.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    count = _number(int, 1, 2**24)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id or a folder")
    add("--revision", help="a branch, tag or commit on the hub (default: main)")
    add("--served-model-name", metavar="NAME", help="the model's name in the API (default: MODEL)")
    add("--host", help=f"the address to listen on (default: {Settings.host})")
    add("--port", type=_number(int, 0, 65535), help=f"0 picks a free port (default: {Settings.port})")
    add(
        "--max-model-len",
        type=count,
        metavar="N",
        help="prompt and output tokens a request (default: the model's limit, or what the KV cache holds)",
    )
    add("--max-num-seqs", type=count, metavar="N", help=f"requests a step (default: {Settings.max_num_seqs})")
    add(
        "--max-num-batched-tokens",
        type=count,
        metavar="N",
        help=f"tokens a step (default: {Settings.max_num_batched_tokens})",
    )
    add(
        "--kv-cache-memory-bytes",
        type=_number(int, 1, 2**44),
        metavar="N",
        help="the KV cache's size (default: 1 GiB, or what --max-model-len needs)",
    )
    add("--kv-cache-dtype", choices=KV_CACHE_DTYPES, help="auto is float32, or float16 with --quantization")
    add("--quantization", choices=QUANTIZATIONS, help="quantise the weights as they load")
    add("--threads", type=_number(int, 1, 1024), metavar="N", help="default: from the CPU quota and affinity")
    add("--backend", choices=("native", "torch"), help="only native is supported")
    add("--device", choices=("cpu", "cuda"), help="only cpu is supported")
    add("--tensor-parallel-size", type=count, metavar="N", help="only 1 is supported")
    add("--gpu-memory-utilization", type=_number(float, 0.01, 1), metavar="SHARE", help="refused on the CPU")
    add(
        "--shutdown-timeout",
        dest="shutdown_timeout_seconds",
        type=_number(float, 0, 10**6),
        metavar="SECONDS",
        help=f"how long requests may take after SIGTERM (default: {Settings.shutdown_timeout_seconds})",
    )
    return Settings(**vars(parser.parse_args(arguments)))


def _exit_now(*_: object) -> NoReturn:
    # There is nothing to drain yet, and a download's threads would hold up an orderly exit.
    os._exit(0)


def main() -> None:
    settings = parse_settings()
    # As PID 1 in a container, a process with no handler ignores these.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, _exit_now)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelfleet_engine").setLevel(logging.INFO)
    # These libraries would each start a thread for every core of the node.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # A plain download holds one buffer at a time. Xet's parallel ones are not in the planned memory.
    os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
    # The model loop waits up to this long for the HTTP thread after each C call.
    sys.setswitchinterval(0.001)

    from modelfleet_engine.loading import load_model
    from modelfleet_engine.server.lifecycle import serve

    try:
        failure = asyncio.run(serve(load_model(settings), settings))
    except (StartupError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Lower --max-num-seqs or --kv-cache-memory-bytes, or use --quantization int8.")
    if failure:
        _fail(f"The model loop failed: {failure!r}")


def _fail(message: str) -> NoReturn:
    sys.exit(f"modelfleet-engine: error: {' '.join(message.split())}")
