"""The plan beside the real bundled engine, on the CPU."""

import json

import pytest

from modelfleet.model.bundled_layout import dimensions
from modelfleet.model.config import facts_from_config
from modelfleet_engine.spec import footprint, gpu_footprint
from modelfleet_engine.spec.config import parse_config
from tests.engine.models import QUANTIZED_VARIANTS, VARIANTS, save_variant
from tests.sizing.cases import size
from tests.sizing.planned_engine import kv_cache_tokens, planned_engine

TRAFFIC = {"concurrency": 5, "promptTokens": 77, "outputTokens": 20}
DRAFT = {"speculative": {"method": "draft", "model": "some/draft"}}


@pytest.mark.parametrize("variant", [*VARIANTS, *QUANTIZED_VARIANTS])
def test_the_planner_reads_each_kind_of_checkpoint_as_the_engine_does(tmp_path, variant):
    save_variant(tmp_path, variant)
    config = json.loads((tmp_path / "config.json").read_text())
    engine, facts = parse_config(config), facts_from_config(config)
    for weights_bytes in (footprint.weights_bytes, gpu_footprint.weights_bytes):
        assert weights_bytes(dimensions(facts)) == weights_bytes(engine.dimensions)
    long = {"promptTokens": engine.max_position_embeddings // 2}
    assert (
        size(facts, ["H100"], runtime="bundled", traffic=long).plan.max_model_len
        == engine.max_position_embeddings
    )


@pytest.mark.parametrize(
    ("variant", "cpu", "engine"),
    [
        ("bfloat16", {}, {}),
        ("float16 tied", {"memory": "200Mi"}, {"quantization": "int8"}),
        ("qwen3", {"memory": "0.21G"}, {"quantization": "int4", "kvCacheDtype": "int8"}),
        ("mistral", {}, DRAFT),
        pytest.param("awq", {}, {"speculative": {"method": "ngram"}}, marks=pytest.mark.slow),
        pytest.param("fp8 channels", {}, {"kvCacheDtype": "fp8"}, marks=pytest.mark.slow),
    ],
)
def test_the_planned_kv_capacity_is_the_engines_exactly(tmp_path, variant, cpu, engine):
    save_variant(tmp_path / "model", variant)
    draft = tmp_path / "draft" if engine == DRAFT else None
    if draft:
        save_variant(draft, "odd sizes")
    with planned_engine(tmp_path / "model", draft=draft, cpu=cpu, engine=engine, traffic=TRAFFIC) as (
        plan,
        server,
    ):
        assert kv_cache_tokens(server) == plan.kv_cache_tokens
        prompt = "a" * (plan.max_model_len - 1)
        assert (
            server.fetch(
                "/v1/completions", json.dumps({"model": "test", "prompt": prompt, "max_tokens": 1}).encode()
            )[0]
            == 200
        )
