"""The real command, with a stand-in for a model that reasons and calls tools: none that small exists.

A request's seed picks a line of `scripts.json` in the model's folder. The logits favour that line's next
token, and the real sampler and grammar decide. A null line gives logits that are not numbers.
"""

import json
import sys
from pathlib import Path

import numpy as np

from modelfleet_engine import cli
from modelfleet_engine.backends.native.backend import NativeBackend
from modelfleet_engine.model.sampling import sample_chunks

SCRIPTS = Path(sys.argv[1]) / "scripts.json"
VOCAB_SIZE = json.loads((SCRIPTS.parent / "config.json").read_text())["vocab_size"]
END = 256
remaining = {}


def step(_, chunks):
    due = [chunk for chunk in chunks if chunk.sampling]
    logits = np.zeros((len(due), VOCAB_SIZE), np.float32)
    logits[:, END] = 20
    for row, chunk in zip(logits, due, strict=True):
        if (seed := chunk.sampling.seed) not in remaining:
            remaining[seed] = json.loads(SCRIPTS.read_text())[seed]
        if remaining[seed] is None:
            row[:] = np.nan
        elif remaining[seed]:
            row[remaining[seed].pop(0)] = 50
    return sample_chunks(logits, chunks)


NativeBackend.step = step
cli.main()
