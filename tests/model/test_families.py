"""Facts from a config, against the models that transformers builds from the same config."""

import pytest
import torch
import transformers

from modelfleet.model.config import facts_from_config
from modelfleet.model.families import FAMILIES

# Left out: Qwen's vision models, which are no causal LM there, and Kimi and GTE ("new"), which have no class.
KINDS = [kind for kind in FAMILIES if "_vl" not in kind and kind not in ("kimi_k2", "new")] + ["gemma3"]
# Sizes that every real config gives, and that these classes have no default for.
UNSET = {
    "nemotron": {"num_key_value_heads": 8},
    "ministral": {"head_dim": 128},
    "deepseek_v2": {"num_experts_per_tok": 6},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_parameters_match_the_real_architecture(kind):
    config = transformers.AutoConfig.for_model(kind, **UNSET.get(kind, {}))
    with torch.device("meta"):
        generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        model = (transformers.AutoModelForCausalLM if generates else transformers.AutoModel).from_config(
            config
        )
    facts = facts_from_config(config.to_dict() | {"architectures": [type(model).__name__]})
    assert facts.estimates == []
    assert facts.parameters.total == pytest.approx(model.num_parameters(), rel=0.01)
