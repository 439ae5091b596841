"""Picks a token from a row of logits on the host."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from modelfleet_engine.scheduling.request import Sampling

# Dividing float32 logits by less than this gains nothing but overflow.
_GREEDY_BELOW = 1e-5


def uniform_draw(seed: int, position: int) -> float:
    """A number in [0, 1). It keeps no state, so batching and preemption can't change it."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int | None:
    """The token for `position`, or None if the logits are not numbers."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return None
    if sampling.temperature < _GREEDY_BELOW or sampling.top_k == 1:
        return best
    weights = np.exp((logits - logits[best]) / np.float32(sampling.temperature))
    if 0 < sampling.top_k < len(weights):
        weights[weights < np.partition(weights, -sampling.top_k)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = descending.cumsum(dtype=np.float64)
        weights[weights < descending[mass.searchsorted(sampling.top_p * mass[-1])]] = 0
    mass = weights.cumsum(dtype=np.float64)
    return int(mass.searchsorted(uniform_draw(sampling.seed, position) * mass[-1], side="right"))
