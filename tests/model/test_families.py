"""Facts from a config, against the models that transformers builds from the same config."""

import re

import pytest
import torch
import transformers

from modelfleet.model.config import facts_from_config
from modelfleet.model.families import FAMILIES

# Left out: types that transformers has no class for, or builds only inside a multimodal model.
KINDS = [
    kind
    for kind in [
        *FAMILIES,
        "gemma3",
        "qwen3_vl",
        "qwen2_5_vl",
        "glm4v_moe",
        "minimax_m3_vl",
        "kimi_k25",
        "step3p7",
    ]
    if kind in transformers.CONFIG_MAPPING and not re.search(r"(vl|4v|omni)(_moe)?_text|step3p5", kind)
]
# Sizes that every real config gives, and that these classes have no default for.
UNSET = {
    "nemotron": {"num_key_value_heads": 8},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 16, "n_shared_experts": 2, "num_experts_per_tok": 4},
    "lfm2_moe": {"layer_types": ["conv", "conv", "conv", "full_attention"] * 8},
    **{kind: {"head_dim": 128} for kind in ("ministral", "hunyuan_v1_dense")},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_parameters_match_the_real_architecture(kind):
    config = transformers.AutoConfig.for_model(kind, **UNSET.get(kind, {}))
    maker = transformers.AutoModel
    if hasattr(config, "vision_config"):
        maker = transformers.AutoModelForImageTextToText
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        maker = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = maker.from_config(config)
    facts = facts_from_config(config.to_dict() | {"architectures": [type(model).__name__]})
    assert facts.estimates == []
    assert facts.parameters.total == pytest.approx(model.num_parameters(), rel=0.01)
