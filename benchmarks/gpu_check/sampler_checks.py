"""Checks the device's sampler against the host's, on random requests."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from modelfleet_engine.backends.torch import sampler
from modelfleet_engine.backends.torch.devices import Device
from modelfleet_engine.model.sampling import sample_chunks
from modelfleet_engine.scheduling.request import SamplingParams
from modelfleet_engine.scheduling.step import Chunk, Sampled, TokenHistory


def random_step(seed: int, chunk_count: int, vocab_size: int) -> tuple[Tensor, list[Chunk]]:
    """Returns random logits, and chunks that between them use every sampling option."""
    chance = random.Random(seed)
    logits = 3 * torch.randn(4 * chunk_count, vocab_size, generator=torch.Generator().manual_seed(seed))
    chunks, row = [], 0
    for _ in range(chunk_count):
        sampling = SamplingParams(
            temperature=chance.choice([0, 1e-40, 0.3, 1, 2]),
            top_p=chance.choice([1, 1, 0.9, 0.3, 0]),
            top_k=chance.choice([0, 0, 1, 3, 50, 10**9]),
            min_p=chance.choice([0, 0, 0.0625, 1]),
            seed=chance.getrandbits(63),
            logit_bias=chance.choice([(), (), ((1, 5.0), (3, -torch.inf))]),
            logprobs=chance.choice([None, None, 0, 7]),
        )
        chunk = Chunk((0,), chance.randrange(100), (), sampling)
        match chance.choice(["plain", "prompt", "draft", "penalties", "grammar"]):
            case "prompt":
                chunk = chunk._replace(sampling=None)
            case "draft":
                draft_ids = logits[row : row + 3].argmax(1).tolist()
                chunk = chunk._replace(token_ids=(0, *draft_ids), draft_tokens=len(draft_ids))
            case "penalties":
                history_ids = chance.choices(logits[row].topk(4).indices.tolist(), k=9)
                sampling = replace(
                    sampling,
                    repetition_penalty=chance.choice([1, 1.5]),
                    frequency_penalty=chance.choice([0, 0.75, -0.5]),
                    presence_penalty=0.5,
                )
                chunk = chunk._replace(
                    sampling=sampling, history=TokenHistory(history_ids, chance.choice([2, 9]))
                )
            case "grammar":
                chunk = chunk._replace(allowed=chance.randbytes(-(-vocab_size // 32) * 4))
        chunks.append(chunk)
        row += chunk.logit_rows
    return logits[:row], chunks


def disagreements(device: Device, logits: Tensor, chunks: list[Chunk]) -> int:
    """Counts the chunks whose tokens or logprobs on the device differ from those on the host."""
    logits = logits.to(device.dtype)
    expected = sample_chunks(logits.float().numpy(), chunks)
    actual = sampler.read(sampler.sample(logits.to(device.torch_device), chunks, device), chunks)

    def numbers(result: Sampled) -> Tensor:
        reports = [[each.chosen, *(value for _, value in each.top)] for each in result.logprobs]
        return torch.tensor([*result.token_ids, *chain.from_iterable(reports)], dtype=torch.float64)

    pairs = ((numbers(ours), numbers(theirs)) for ours, theirs in zip(actual, expected, strict=True))
    return sum(a.shape != b.shape or not torch.allclose(a, b, rtol=0, atol=1e-3) for a, b in pairs)


def checks(device: Device) -> Iterator[tuple[str, Callable[[], None]]]:
    def check(chunk_count: int, vocab_size: int) -> None:
        # A draw that falls within rounding of the border between two tokens may go either way.
        count = disagreements(device, *random_step(0, chunk_count, vocab_size))
        if count > chunk_count // 50:
            raise AssertionError(f"{count} of {chunk_count} requests differ from the host's sampler")

    yield "sampler, small vocabulary", partial(check, 40, 259)
    yield (
        "sampler, large vocabulary",
        partial(check, 150, 128256 if device.torch_device.type == "cuda" else 3000),
    )
