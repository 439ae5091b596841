import json
from contextlib import closing

import numpy as np
import pytest
import torch

from modelfleet_engine import footprint
from modelfleet_engine.backends.native.library import supported_isas
from modelfleet_engine.model.config import parse_config
from modelfleet_engine.scheduling.request import Request, Sampling
from modelfleet_engine.scheduling.step import Chunk
from tests.engine.models import VARIANTS, generate, open_backend, save_variant

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()
# Prefill, then decoding across the edges of a page and of an attention span.
ENDS = (1, 15, 16, 17, 255, 256, 257, 300)


def logits_at_ends(backend):
    pages = tuple(range(40, 2, -2))
    return np.array(
        [
            backend.logits([Chunk(tuple(TOKENS[start:end]), start, pages, Sampling())])[0].copy()
            for start, end in zip((0, *ENDS), ENDS, strict=False)
        ]
    )


@pytest.fixture(scope="module", params=list(VARIANTS)[:5])
def variant(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variant")
    reference = save_variant(folder, request.param)
    with torch.no_grad():
        return folder, reference(torch.tensor([TOKENS])).logits[0].numpy()[[end - 1 for end in ENDS]]


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [({}, 1e-4), ({"kv_cache_dtype": "float16"}, 5e-3), ({"quantization": "int8"}, 0.2)],
)
def test_logits_match_transformers(variant, isa, flags, tolerance):
    folder, expected = variant
    with closing(open_backend(folder, isa, **flags)) as backend:
        np.testing.assert_allclose(logits_at_ends(backend), expected, atol=tolerance)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_the_backend_allocates_what_the_planner_is_told(variant, quantization):
    folder, _ = variant
    sizes = parse_config(json.loads((folder / "config.json").read_text())).dimensions
    token_bytes = footprint.kv_bytes_per_token(sizes, "auto", quantization)
    with closing(open_backend(folder, quantization=quantization, kv_cache_memory_bytes=1_000_000)) as backend:
        assert backend.weights_bytes == footprint.weights_bytes(sizes, quantization)
        assert backend.kv_pages * footprint.PAGE_TOKENS == footprint.kv_cache_tokens(1_000_000, token_bytes)


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_logits_are_identical_alone_in_a_batch_and_in_chunks(tiny_llama, isa, quantization):
    with closing(open_backend(tiny_llama, isa, quantization=quantization, threads=1)) as backend:
        chunked = logits_at_ends(backend)[-1]
    with closing(
        open_backend(tiny_llama, isa, quantization=quantization, max_num_batched_tokens=400)
    ) as backend:
        other = Chunk(tuple(TOKENS[:7]), 0, (30,), None)
        (batched,) = backend.logits([other, Chunk(tuple(TOKENS), 0, tuple(range(19)), Sampling())])
    np.testing.assert_array_equal(batched, chunked)


@pytest.mark.parametrize("temperature", [0, 1])
def test_preemption_does_not_change_the_output(tiny_llama, temperature):
    def requests():
        return [
            Request(
                token_ids=TOKENS[n : 4 * n], max_tokens=50, sampling=Sampling(temperature=temperature, seed=n)
            )
            for n in range(1, 9)
        ]

    with closing(open_backend(tiny_llama)) as backend:
        alone, _ = generate(backend, requests(), max_num_seqs=1)
        crowded, preemptions = generate(backend, requests(), max_num_batched_tokens=11, kv_pages=9)
    assert preemptions > 0
    assert crowded == alone


@pytest.mark.parametrize(
    "chunk",
    [Chunk((259,), 0, (0,), None), Chunk((1,), 16, (0,), None), Chunk((1,), 0, (10**6,), None)],
    ids=["token", "position", "page"],
)
def test_nothing_out_of_range_reaches_the_kernels(tiny_llama, chunk):
    with closing(open_backend(tiny_llama)) as backend, pytest.raises(ValueError, match="out of range"):
        backend.step([chunk])
