"""Chooses the replica that takes a request. It does no I/O and reads no clock."""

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


@dataclass(frozen=True, slots=True)
class ReplicaLimits:
    """What one replica can hold. The defaults apply only to a pod of which the status says nothing."""

    max_num_seqs: int = 256
    kv_cache_tokens: int = 100_000


@dataclass(eq=False, slots=True)
class Replica:
    """One engine pod, and the load that this gateway pod has put on it."""

    name: str
    host: str
    port: int
    seed: int = 0
    """Breaks ties between replicas, in the same way at every gateway pod."""
    revision: str | None = None
    limits: ReplicaLimits = field(default_factory=ReplicaLimits)
    is_ready: bool = True
    """Whether its EndpointSlice says that it is ready."""
    is_leaving: bool = False
    """Whether it is terminating, or already gone from the EndpointSlices."""
    is_reachable: bool = True
    in_flight: int = 0
    uncached_tokens: int = 0
    """The tokens that it probably has to compute, in the prompts that it has not begun to answer."""
    prefixes: PrefixMemory = field(default_factory=PrefixMemory)
    refused_at: float = -math.inf
    in_flight_when_refused: int = 0

    @property
    def is_live(self) -> bool:
        return self.is_ready and self.is_reachable

    @property
    def load(self) -> float:
        """Its load in requests, where a long uncached prompt counts as several."""
        return self.in_flight + self.uncached_tokens / UNCACHED_TOKENS_AS_ONE_REQUEST

    def has_room(self, now: float) -> bool:
        """Whether it can take another request within its revision's `maxNumSeqs`.

        After the engine refuses a request, the limit drops to what it then held. The room above that
        doubles every quarter of a second, so that the whole queue is not thrown at it again.
        """
        rests = min((now - self.refused_at) / _REST_SECONDS, 30)
        return self.in_flight < min(
            self.limits.max_num_seqs, self.in_flight_when_refused + 2 ** int(rests) - 1
        )


def choose(prompt: HashedPrompt, candidates: Sequence[Replica]) -> Replica:
    """Choose the replica that has most of the prompt cached, unless it is busy, or else a least loaded one.

    Gateway pods share no state. They break ties by the same hash, and so tend to agree.
    """
    if len(candidates) == 1:
        return candidates[0]
    # Each load is scaled to a replica of the mean size, so that equally full replicas compare as equal.
    mean_places = sum(replica.limits.max_num_seqs for replica in candidates) / len(candidates)
    loads = {replica: replica.load * (mean_places / replica.limits.max_num_seqs) for replica in candidates}
    if not prompt.blocks:
        return min(candidates, key=lambda replica: (loads[replica], random.random()))
    mean = sum(replica.load for replica in candidates) / len(candidates)
    limit = mean * (1 + _SKEW) + _SKEW_REQUESTS
    matches = {r: r.prefixes.matched_bytes(prompt) for r in candidates if loads[r] < limit}
    best = max(matches.values())
    is_known = best >= max(
        min(BLOCK_BYTES, prompt.opening_bytes), _SHARE_WORTH_FOLLOWING * prompt.opening_bytes
    )
    finalists = [replica for replica, matched in matches.items() if matched == best or not is_known]
    # A later turn of a conversation that began at another gateway pod is most likely where the hash says.
    began_elsewhere = best < prompt.opening_bytes < prompt.size_bytes
    if not began_elsewhere:
        least = min(loads[replica] for replica in finalists)
        finalists = [replica for replica in finalists if loads[replica] <= least + _SKEW * mean]
    key = prompt.opening_hash if is_known else prompt.start_hash
    return max(finalists, key=lambda replica: _mix(key ^ replica.seed))


def uncached_tokens(prompt: HashedPrompt, replica: Replica) -> int:
    return prompt.tokens - replica.prefixes.matched_bytes(prompt) // BYTES_PER_TOKEN


def _mix(value: int) -> int:
    """Scramble a hash. A CRC is linear, so without this some replicas would win far more keys than others."""
    for _ in range(2):
        value = (value * 0x9E3779B97F4A7C15) % 2**64
        value ^= value >> 32
    return value
