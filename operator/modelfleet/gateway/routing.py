"""Which replica takes a request. No I/O and no clock."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from modelfleet.gateway.prefixes import BLOCK_BYTES, BYTES_PER_TOKEN, HashedPrompt, PrefixMemory

UNCACHED_TOKENS_AS_ONE_REQUEST = 2000
_SKEW = 0.25
_SKEW_REQUESTS = 2
_SHARE_WORTH_FOLLOWING = 0.2
_REST_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class Replica:
    name: str
    host: str
    port: int
    seed: int = 0
    """The same at every gateway pod."""
    is_ready: bool = True
    """By the cluster's word."""
    is_reachable: bool = True
    in_flight: int = 0
    uncached_tokens: int = 0
    """In the prompts that it has not begun to answer."""
    prefixes: PrefixMemory = field(default_factory=PrefixMemory)
    refused_at: float = -math.inf
    in_flight_when_refused: int = 0

    @property
    def is_live(self) -> bool:
        return self.is_ready and self.is_reachable

    @property
    def load(self) -> float:
        return self.in_flight + self.uncached_tokens / UNCACHED_TOKENS_AS_ONE_REQUEST

    def has_room(self, capacity: int, now: float) -> bool:
        """After a refusal its room doubles with each rest, so that the whole queue is not thrown at it."""
        rests = min((now - self.refused_at) / _REST_SECONDS, 30)
        return self.in_flight < min(capacity, self.in_flight_when_refused + 2 ** int(rests) - 1)


def choose(prompt: HashedPrompt, candidates: Sequence[Replica]) -> Replica:
    """The replica that holds most of the prompt, unless it is loaded; or else one of the least loaded.

    Gateway pods share no state. They break ties by the same hash, and so tend to agree.
    """
    if len(candidates) == 1:
        return candidates[0]
    loads = {replica: replica.load for replica in candidates}
    if not prompt.blocks:
        return min(candidates, key=lambda replica: (loads[replica], random.random()))
    mean = sum(loads.values()) / len(loads)
    limit = mean * (1 + _SKEW) + _SKEW_REQUESTS
    matches = {r: r.prefixes.matched_bytes(prompt) for r in candidates if loads[r] < limit}
    best = max(matches.values())
    is_known = best >= max(
        min(BLOCK_BYTES, prompt.opening_bytes), _SHARE_WORTH_FOLLOWING * prompt.opening_bytes
    )
    pool = [replica for replica, matched in matches.items() if matched == best or not is_known]
    # A later turn of a conversation that began at another gateway pod is most likely where the hash says.
    began_elsewhere = best < prompt.opening_bytes < prompt.size_bytes
    if not began_elsewhere:
        least = min(loads[replica] for replica in pool)
        pool = [replica for replica in pool if loads[replica] <= least + _SKEW * mean]
    key = prompt.opening_hash if is_known else prompt.start_hash
    return max(pool, key=lambda replica: _mix(key ^ replica.seed))


def uncached_tokens(prompt: HashedPrompt, replica: Replica) -> int:
    return prompt.tokens - replica.prefixes.matched_bytes(prompt) // BYTES_PER_TOKEN


def _mix(value: int) -> int:
    """A CRC is linear, so without this some replicas would win far more keys than others."""
    for _ in range(2):
        value = (value * 0x9E3779B97F4A7C15) % 2**64
        value ^= value >> 32
    return value
