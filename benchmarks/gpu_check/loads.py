"""Defines the loads on which every engine is timed."""

from typing import NamedTuple

import numpy as np


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    output_tokens: int

    def __str__(self) -> str:
        return f"{self.requests} x {self.prompt_tokens}/{self.output_tokens}"

    def prompts(self, vocab_size: int) -> list[list[int]]:
        shape = (self.requests, self.prompt_tokens)
        prompts: list[list[int]] = np.random.default_rng(self).integers(0, vocab_size, shape).tolist()
        return prompts


ALONE = Load(1, 128, 128)
LOADS = (ALONE, Load(32, 128, 128), Load(256, 128, 128))
LONG = Load(256, 1000, 1000)
