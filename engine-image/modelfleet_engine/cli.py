"""The `modelfleet-engine` command. Its flags are spelled as vLLM's are."""

import argparse
import asyncio
import gc
import json
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from modelfleet_engine.settings import EngineSettings, SpeculativeConfig
from modelfleet_engine.spec.errors import StartupError
from modelfleet_engine.spec.footprint import KV_CACHE_DTYPES, QUANTIZATIONS

_MAX_SPECULATIVE_TOKENS = 64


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


def _speculation(text: str) -> SpeculativeConfig:
    try:
        config: dict[str, Any] = {**json.loads(text)}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(
            'must be JSON, like {"method": "ngram", "num_speculative_tokens": 4}'
        ) from None
    method = config.pop("method", "draft_model" if "model" in config else None)
    if method not in ("ngram", "draft_model"):
        raise argparse.ArgumentTypeError(f"method must be ngram or draft_model, not {method!r}")
    names = ("model", "revision") if method == "draft_model" else ()
    lookups = ("prompt_lookup_min", "prompt_lookup_max") if method == "ngram" else ()
    for key, value in config.items():
        if key not in ("num_speculative_tokens", *names, *lookups):
            raise argparse.ArgumentTypeError(f"{key} is not supported with method {method}")
        if key in names and not (isinstance(value, str) and value):
            raise argparse.ArgumentTypeError(f"{key} must be a string")
        if key not in names and not (type(value) is int and 1 <= value <= _MAX_SPECULATIVE_TOKENS):
            raise argparse.ArgumentTypeError(f"{key} must be an integer from 1 to {_MAX_SPECULATIVE_TOKENS}")
    for key in ("num_speculative_tokens", *names[:1]):
        if key not in config:
            raise argparse.ArgumentTypeError(f"{key} is required")
    longest: int = config.get(
        "prompt_lookup_max", max(SpeculativeConfig.prompt_lookup_max, config.get("prompt_lookup_min", 0))
    )
    shortest: int = config.get("prompt_lookup_min", min(SpeculativeConfig.prompt_lookup_min, longest))
    if shortest > longest:
        raise argparse.ArgumentTypeError("prompt_lookup_min must not be more than prompt_lookup_max")
    config.update(prompt_lookup_min=shortest, prompt_lookup_max=longest)
    return SpeculativeConfig(method=method, **config)


def parse_settings(arguments: Sequence[str] | None = None) -> EngineSettings:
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
    add("--host", help=f"the address to listen on (default: {EngineSettings.host})")
    add("--port", type=_number(int, 0, 65535), help=f"0 picks a free port (default: {EngineSettings.port})")
    add(
        "--max-model-len",
        type=count,
        metavar="N",
        help="prompt and output tokens a request (default: the model's limit, or what the KV cache holds)",
    )
    add(
        "--max-num-seqs",
        type=count,
        metavar="N",
        help=f"requests a step (default: {EngineSettings.max_num_seqs})",
    )
    add(
        "--max-num-batched-tokens",
        type=count,
        metavar="N",
        help=f"tokens a step (default: {EngineSettings.max_num_batched_tokens})",
    )
    add(
        "--kv-cache-memory-bytes",
        type=_number(int, 1, 2**44),
        metavar="N",
        help="the KV cache's size (default: 1 GiB, or what --max-model-len needs)",
    )
    add(
        "--max-num-queued-reqs",
        type=count,
        metavar="N",
        help="requests running or waiting, past which more get 429 (default: 4 batches, and at least 256)",
    )
    add(
        "--max-num-queued-tokens",
        type=_number(int, 1, 2**40),
        metavar="N",
        help="prompt tokens waiting, past which requests get 429 (default: 4 KV caches, and at least 524288)",
    )
    add(
        "--enable-prefix-caching",
        action=argparse.BooleanOptionalAction,
        help="reuse the KV pages of a prefix that was seen before (default: on)",
    )
    add(
        "--speculative-config",
        dest="speculation",
        type=_speculation,
        metavar="JSON",
        help="method (ngram or draft_model), num_speculative_tokens and, for a draft, model",
    )
    add("--kv-cache-dtype", choices=KV_CACHE_DTYPES, help="auto is float32, or float16 with --quantization")
    add("--quantization", choices=QUANTIZATIONS, help="quantise the weights as they load")
    add("--threads", type=_number(int, 1, 1024), metavar="N", help="default: from the CPU quota and affinity")
    add("--backend", choices=("native", "torch"), help="default: native, or torch with --device cuda")
    add("--device", choices=("cpu", "cuda"), help="cuda also defaults to 256 requests and 2048 tokens a step")
    add("--tensor-parallel-size", type=_number(int, 1, 64), metavar="N", help="GPUs that share the model")
    add(
        "--gpu-memory-utilization",
        type=_number(float, 0.01, 1),
        metavar="SHARE",
        help="of each GPU, for weights, steps and KV cache (default: 0.9)",
    )
    add("--enforce-eager", action="store_true", help="replay no CUDA graphs")
    add(
        "--shutdown-timeout",
        dest="shutdown_timeout_seconds",
        type=_number(float, 0, 10**6),
        metavar="SECONDS",
        help=f"how long requests may take after SIGTERM (default: {EngineSettings.shutdown_timeout_seconds})",
    )
    given = vars(parser.parse_args(arguments))
    if given.get("device") == "cuda":
        given = {"backend": "torch", "max_num_seqs": 256, "max_num_batched_tokens": 2048} | given
    return EngineSettings(**given)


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

    # Starting makes much that lasts and little garbage, so collecting now would only delay it.
    gc.disable()

    from modelfleet_engine.loading import load_model
    from modelfleet_engine.server.lifecycle import serve

    try:
        model = load_model(settings)
        gc.freeze()  # Later collections, which stop the model loop, skip all of that.
        gc.enable()
        failure = asyncio.run(serve(model, settings))
    except (StartupError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Lower --max-num-seqs or --kv-cache-memory-bytes, or use --quantization int8.")
    if failure:
        _fail(f"The model loop failed: {failure!r}")


def _fail(message: str) -> NoReturn:
    sys.exit(f"modelfleet-engine: error: {' '.join(message.split())}")
