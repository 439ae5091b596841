"""Measures perplexity as llama-perplexity does, on the second half of each window of 512 tokens."""

import math
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.engine import text
from benchmarks.engine.llama_cpp import LlamaCpp
from modelfleet_engine.backends.native.backend import NativeBackend
from modelfleet_engine.model.checkpoint import Checkpoint
from modelfleet_engine.model.decoder import locate_weights
from modelfleet_engine.model.source import ModelSource
from modelfleet_engine.scheduling.request import SamplingParams
from modelfleet_engine.scheduling.step import Chunk
from modelfleet_engine.settings import EngineSettings
from modelfleet_engine.spec.config import parse_config
from modelfleet_engine.spec.footprint import PAGE_TOKENS

WINDOW_TOKENS = 512
WINDOWS = 12
SCORED_TOKENS = WINDOW_TOKENS // 2 - 1


def of_engine(folder: Path, threads: int, quantization: str | None, kv_cache_dtype: str = "auto") -> float:
    source = ModelSource(str(folder))
    config = parse_config(source.read_json("config.json"))
    settings = EngineSettings(
        model=source.name,
        threads=threads,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        max_num_seqs=SCORED_TOKENS,
        max_num_batched_tokens=WINDOW_TOKENS,
    )
    token_ids = text.tokenizer_of(folder).encode(text.prose()).ids
    pages, loss = tuple(range(WINDOW_TOKENS // PAGE_TOKENS)), 0.0
    with closing(
        NativeBackend(config, locate_weights(Checkpoint(source), config.dimensions), settings)
    ) as backend:
        for start in range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS):
            window = token_ids[start : start + WINDOW_TOKENS]
            logits = backend.logits(
                [Chunk(window[:-1], 0, pages, SamplingParams(), draft_tokens=SCORED_TOKENS - 1)]
            )
            logits -= logits.max(axis=1, keepdims=True)
            chosen = logits[np.arange(SCORED_TOKENS), window[-SCORED_TOKENS:]]
            loss += float((np.log(np.exp(logits).sum(axis=1)) - chosen).sum())
    return math.exp(loss / (WINDOWS * SCORED_TOKENS))


def of_llama_cpp(llama: LlamaCpp, folder: Path, threads: int, kind: str) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text.prose())
        file.flush()
        flags = f"-t {threads} -c {WINDOW_TOKENS} -b {WINDOW_TOKENS} --chunks {WINDOWS} --no-escape".split()
        flags += ["-f", file.name]
        command = [str(llama.program("llama-perplexity")), "-m", str(llama.gguf(folder, kind)), *flags]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=llama.environment)
    return float(re.findall(r"PPL = ([\d.]+)", output)[-1])


def measure(llama: LlamaCpp, folder: Path, threads: int) -> dict[str, float]:
    return {
        "Unquantised, float32 arithmetic": of_engine(folder, threads, None),
        "`--quantization int8`": of_engine(folder, threads, "int8"),
        "`--quantization int8 --kv-cache-dtype int8`": of_engine(folder, threads, "int8", "int8"),
        "`--quantization int8 --kv-cache-dtype fp8`": of_engine(folder, threads, "int8", "fp8"),
        "`--quantization int4`": of_engine(folder, threads, "int4"),
        "llama.cpp, Q8_0": of_llama_cpp(llama, folder, threads, "Q8_0"),
        "llama.cpp, Q4_0": of_llama_cpp(llama, folder, threads, "Q4_0"),
    }
