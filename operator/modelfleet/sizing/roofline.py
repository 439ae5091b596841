"""Estimates a replica's speed. Each step takes as long as the slower of its reads and its arithmetic."""

import math
from dataclasses import dataclass
from functools import cached_property

from modelfleet.hardware.cards import Speed
from modelfleet.model.facts import ModelFacts
from modelfleet.sizing.memory import KvLayout

_BANDWIDTH_REACHED = 0.8
_COMPUTE_REACHED = 0.55
_STEP_SECONDS = 0.002
# GPUs that share a layer wait for each other, so each keeps this much of its speed when their number doubles.
_KEPT_PER_DOUBLING = 0.9


def cpu_speed(cores: float, quantized: bool) -> Speed:
    """Estimate the speed of server cores with AVX2. A few cores use up a socket's memory bandwidth."""
    return Speed(min(17e9 * cores, 80e9), (185e9 if quantized else 90e9) * cores)


@dataclass(frozen=True)
class Roofline:
    """The speed of one replica that serves requests of the mean size."""

    model: ModelFacts
    speed: Speed
    gpus: int
    weights_bytes: int
    cache: KvLayout
    prompt_tokens: int
    output_tokens: int

    def step_seconds(self, decoding: int, prefill_tokens: float) -> float:
        context = self.prompt_tokens + self.output_tokens // 2
        return self.step_seconds_at(decoding, context, prefill_tokens, self.prompt_tokens // 2)

    def step_seconds_at(self, decoding: int, context: int, prefill_tokens: float, position: int) -> float:
        """Return a step's time, given the streams' mean context and the prompt tokens' mean position."""
        read = self._weights_read_bytes(decoding + prefill_tokens)
        read += decoding * self.cache.sequence_bytes(context)
        flops = decoding * self._token_flops(context)
        flops += prefill_tokens and prefill_tokens * self._token_flops(position)
        gpus = max(self.gpus, 1)
        memory_seconds = read / (_BANDWIDTH_REACHED * self.speed.bytes_per_second)
        compute_seconds = flops / gpus / (_COMPUTE_REACHED * self.speed.flops)
        return (
            max(memory_seconds, compute_seconds) / math.pow(_KEPT_PER_DOUBLING, math.log2(gpus))
            + _STEP_SECONDS
        )

    @property
    def prefill_seconds(self) -> float:
        return self.step_seconds(0, self.prompt_tokens)

    def token_seconds(self, requests: int) -> float:
        """Return the mean gap between tokens, including the prefill of requests that newly arrive."""
        return self.step_seconds(requests, (requests - 1) * self.prompt_tokens / max(1, self.output_tokens))

    def first_token_seconds(self, requests: int) -> float:
        """Return a prompt's prefill time plus its mean wait behind other prompts, as an M/D/1 queue."""
        others = (requests - 1) * self.prefill_seconds
        busy = min(others / self.response_seconds(requests), 0.95)
        return self.prefill_seconds + min(others, self.prefill_seconds * busy / (2 * (1 - busy)))

    def response_seconds(self, requests: int) -> float:
        if not self.output_tokens:
            return self.step_seconds(0, requests * self.prompt_tokens)
        return self.prefill_seconds + self.output_tokens * self.token_seconds(requests)

    def requests_per_second(self, requests: int) -> float:
        """Return the replica's throughput with this many requests in flight.

        A prompt is prefilled whole and not spread over the steps, so little of its time is hidden by their
        wait for memory.
        """
        if not self.output_tokens:
            return requests / self.response_seconds(requests)
        decode_seconds = self.step_seconds(requests, 0)
        stall_seconds = self.step_seconds(requests, self.prompt_tokens) - decode_seconds
        seconds = stall_seconds + self.output_tokens * decode_seconds / requests
        return min(requests / self.response_seconds(requests), 1 / self.prefill_seconds, 1 / seconds)

    @cached_property
    def _checkpoint_bytes(self) -> int:
        return self.model.weights_bytes.total

    def _weights_read_bytes(self, tokens: float) -> float:
        parts, experts = self.model.weights_bytes, self.model.experts
        unread = parts.encoder + (0 if self.model.tied_embeddings else parts.embedding / 2)
        if experts:
            unread += parts.experts * (1 - experts.active / experts.count) ** tokens
        return self.weights_bytes * (1 - unread / self._checkpoint_bytes)

    @cached_property
    def _active_parameters(self) -> float:
        model, parts = self.model, self.model.parameters
        active = float(parts.attention + parts.key_value + parts.feed_forward + parts.latent)
        if model.experts:
            active += parts.experts * model.experts.active / model.experts.count
        return active

    def _token_flops(self, context: int) -> float:
        model = self.model
        entries: float = model.full_layers
        if model.recent_bytes:  # Several tokens share each entry of a compressed cache.
            entries = sum(cache.layers / cache.tokens_per_entry for cache in model.layer_caches)
        attended = entries * context + model.window_layers * min(context, model.window_tokens)
        return 2 * self._active_parameters + 4 * attended * model.heads * model.head_dim
