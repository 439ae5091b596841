"""What each kind of layer keeps. The expected sizes are worked out from vLLM's source."""

import pytest

from modelfleet.model.config import facts_from_config
from modelfleet.model.facts import ModelFacts
from modelfleet.model.report import MOST_BYTES, Report
from modelfleet.sizing.memory import gpu_cache
from tests.sizing.cases import DEEPSEEK, LLAMA_8B, config, size

SPARSE = DEEPSEEK | {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
COMPRESSED = config("deepseek_v4", "DeepseekV4", 43, 4096, 2048, 64, 1, 129280, 1048576, head_dim=512) | {
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "sliding_window": 128,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "num_nextn_predict_layers": 1,
}
GEMMA_4 = config("gemma4_text", "Gemma4", 30, 2816, 2112, 16, 8, 262144, 262144, sliding_window=1024) | {
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
}
MIMO = config("mimo_v2_flash", "MiMoV2Flash", 12, 4096, 16384, 64, 4, 152576, 262144, head_dim=192) | {
    "v_head_dim": 128,
    "sliding_window": 128,
    "hybrid_layer_pattern": [0, 1, 1] * 4,
}
MINIMAX = config("minimax_m3", "MiniMaxM3", 60, 6144, 3072, 64, 4, 200064, 1048576, head_dim=128) | {
    "sparse_attention_config": {"sparse_attention_freq": [0] * 3 + [1] * 57, "sparse_index_dim": 128}
}
KIMI = DEEPSEEK | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 8,
    "linear_attn_config": {"kda_layers": [1, 2, 3, 5, 6, 7], "head_dim": 128, "num_heads": 32},
}
PRUNED = config("nemotron-nas", "DeciLM", 3, 8192, None, 64, None, 128256, 131072) | {
    "block_configs": [
        {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 5.25}},
        {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1.0}},
        {"attention": {"n_heads_in_group": 16}, "ffn": {"no_op": True}},
    ]
}
NOVEL = LLAMA_8B | {"architectures": ["NovelForCausalLM"], "model_type": "novel", "filter_order": 64}


@pytest.mark.parametrize(
    ("model", "gpus", "element_bytes", "full", "window"),
    [
        pytest.param(SPARSE, 8, 2, 61 * (1152 + 132), 0, id="a latent and an indexer"),
        pytest.param(SPARSE, 8, 1, 61 * (656 + 132), 0, id="a sparse latent in FP8"),
        pytest.param(SPARSE | {"index_topk_freq": 4}, 8, 2, 61 * 1152 + 16 * 132, 0, id="shared indexers"),
        pytest.param(COMPRESSED, 4, 2, 21 * (584 + 132) // 4 + 20 * 584 // 128, 0, id="compressed"),
        pytest.param(GEMMA_4, 1, 2, 5 * 2 * 2048, 25 * 8 * 1024, id="wide global heads"),
        pytest.param(GEMMA_4, 4, 2, 5 * 1 * 2048, 25 * 2 * 1024, id="repeated global heads"),
        pytest.param(GEMMA_4 | {"num_kv_shared_layers": 12}, 1, 2, 3 * 4096, 15 * 8192, id="shared"),
        pytest.param(MIMO, 1, 2, 4 * 4 * 640, 8 * 8 * 640, id="narrow values"),
        pytest.param(MINIMAX, 4, 1, 60 * 256 + 57 * 256, 0, id="a 16-bit indexer"),
        pytest.param(KIMI, 1, 2, 2 * 1152, 0, id="linear"),
        pytest.param(PRUNED, 1, 2, (8 + 4) * 512, 0, id="none"),
    ],
)
def test_a_token_costs_what_each_layer_keeps(model, gpus, element_bytes, full, window):
    facts = ModelFacts.model_validate(facts_from_config(model).to_json())
    cache = gpu_cache(facts, gpus, element_bytes, 16)
    assert (cache.full_bytes, cache.window_bytes, facts.estimates) == (full, window, [])


def test_a_compressing_model_also_keeps_its_newest_tokens():
    cache = gpu_cache(facts_from_config(COMPRESSED), 1, 2, 16)
    pending = 21 * 8 * (4 * 512 + 4 * 128) * 4 + 20 * 128 * (2 * 512) * 4
    assert cache.state_bytes == 43 * (128 + 64) * 584 + pending
    assert cache.sequence_bytes(4096, 2048) - cache.sequence_bytes(4096) == 2048 * cache.step_bytes > 0


def test_a_linear_layer_keeps_a_float32_state_and_three_convolutions():
    assert facts_from_config(KIMI).state_bytes == 32 * 128 * 128 * 4 + 3 * 4096 * 3 * 2


def test_a_prediction_layer_keeps_an_indexer_of_its_own():
    model = SPARSE | {"num_nextn_predict_layers": 1}
    plan = size(model, ["B200"], engine={"speculative": {"method": "mtp"}}).plan
    assert plan.kv_bytes_per_token == 62 * (1152 + 132)


def test_experts_may_work_in_a_narrower_space():
    whole, narrow = (facts_from_config(DEEPSEEK | extra) for extra in ({}, {"moe_latent_size": 1792}))
    assert whole.parameters.experts == 4 * narrow.parameters.experts


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (NOVEL, "filter_order"),
        (LLAMA_8B | {"layer_types": ["hyena", "full_attention"] * 16, "filter_order": 64}, "hyena"),
        (LLAMA_8B | {"layer_types": ["linear_attention"] * 32, "filter_order": 64}, "filter_order"),
        (LLAMA_8B | {"kv_share_stride": 2}, "kv_share_stride"),
    ],
)
def test_unknown_layers_get_a_cautious_plan_that_names_them(model, named):
    known, plan = (size(each, ["H100"]).plan for each in (LLAMA_8B, model))
    assert named in plan.warnings[0]
    assert plan.kv_bytes_per_token == known.kv_bytes_per_token
    assert known.kv_cache_bytes - plan.kv_cache_bytes == pytest.approx(0.1 * known.weights_bytes, rel=0.05)


def test_keys_that_change_no_size_give_no_warning():
    extra = {"router_aux_loss_coef": 0.01, "unsloth_fixed": True, "expert_parallel": 1, "num_experts": None}
    assert facts_from_config(LLAMA_8B | extra).estimates == []


def test_many_unknown_keys_still_fit_a_report():
    odd = {f"{number}" + "\N{ROCKET}" * 50: 1 for number in range(500)}
    facts = facts_from_config(COMPRESSED | odd | {"model_type": "novel", "layer_types": list(odd)})
    report = Report(facts=facts.model_copy(update={"draft": facts_from_config(NOVEL | odd)}))
    assert len(report.to_text().encode()) < MOST_BYTES
    assert Report.model_validate_json(report.to_text()) == report
