import numpy as np
import pytest
import torch

from benchmarks.gpu_check.sampler_checks import disagreements, random_step
from modelfleet_engine.backends.torch import sampler
from modelfleet_engine.backends.torch.devices import CpuDevice
from modelfleet_engine.scheduling.request import SamplingParams
from modelfleet_engine.scheduling.step import Chunk


def on_device(logits, chunks):
    return sampler.read(sampler.sample(logits, chunks, CpuDevice()), chunks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vocab_size", [5, 256, 1003])
@pytest.mark.parametrize("chunk_count", [1, 3, 150])
def test_it_picks_what_the_host_picks(dtype, vocab_size, chunk_count):
    device = CpuDevice()
    device.dtype = dtype
    for seed in range(60 // chunk_count + 1):
        assert disagreements(device, *random_step(seed, chunk_count, vocab_size)) == 0


def test_the_likeliest_tokens_are_named_in_order():
    chunk = Chunk((0,), 0, (0,), SamplingParams(logprobs=2, logit_bias=((0, 100),)))
    (result,) = on_device(torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log(), [chunk])
    assert list(result.token_ids) == [0]
    assert result.logprobs[0].chosen == pytest.approx(np.log(0.1))
    assert [token_id for token_id, _ in result.logprobs[0].top] == [1, 3]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.5, "top_k": 2, "logprobs": 1}])
def test_logits_that_are_not_numbers_fail_their_row_alone(value, options):
    logits = torch.tensor([[value, -np.inf, -np.inf], [0, 50, 0]])
    results = on_device(logits, [Chunk((0,), 0, (0,), SamplingParams(**options))] * 2)
    assert [list(result.token_ids) for result in results] == [[], [1]]
