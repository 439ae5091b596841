"""Configs and names that are out of the ordinary get a plan with a warning, wherever one can be made."""

import pytest

from modelfleet.api.plan import Unplannable
from modelfleet.model.checkpoint import checkpoint_facts
from modelfleet.model.config import facts_from_config
from modelfleet.model.facts import UnsupportedModel
from tests.sizing.cases import LLAMA_8B, SMOLLM, size

PLAIN = facts_from_config(LLAMA_8B)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_configs", [{"kind": "new"}] * 32),
        ("per_layer_config", [{}]),
        ("attn_type_list", [1]),
        ("num_nextn_predict_layers", "1"),
        ("num_kv_shared_layers", 32),
    ],
)
def test_a_key_of_an_unknown_form_is_named_and_left_out(key, value, is_nested):
    config = LLAMA_8B | {key: value}
    if is_nested:
        config = {"architectures": config["architectures"], "text_config": config}
    facts = facts_from_config(config)
    assert (facts.weights_bytes, facts.full_layers) == (PLAIN.weights_bytes, 32)
    assert facts.reserve_bytes
    assert f"{key} has an unknown form" in facts.estimates[0]


@pytest.mark.parametrize("key", ["num_key_value_heads", "intermediate_size", "head_dim", "num_experts"])
def test_an_essential_size_is_never_left_out(key):
    with pytest.raises(UnsupportedModel, match=key):
        facts_from_config(LLAMA_8B | {key: "8"})


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        ({"quant_method": "quark"}, 16),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"mlp": "FP8"}}, 16),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, 4),
    ],
)
def test_a_quantisation_of_an_unknown_form_is_an_estimate(packing, bits):
    facts = facts_from_config(LLAMA_8B | {"quantization_config": packing})
    assert facts.quantization.bits == bits
    assert facts.weights_bytes.embedding == PLAIN.weights_bytes.embedding
    assert f"counted at {bits} bits" in facts.estimates[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["MiniCPMV"]},
        {"architectures": ["NewModel"], "model_type": "newer", "auto_map": {"AutoModelForCausalLM": "a.B"}},
    ],
)
def test_custom_code_may_name_its_class_freely(changes):
    facts = facts_from_config(LLAMA_8B | changes)
    assert (facts.task, facts.weights_bytes) == ("generate", PLAIN.weights_bytes)
    assert "not a known architecture" in facts.estimates[0]


def test_every_doubt_is_a_warning():
    unknown = {"layer_types": ["hyena"], "quantization_config": {"quant_algo": "TERNARY"}}
    draft = facts_from_config(SMOLLM | {"vocab_size": 128256, "layer_types": ["retention"]})
    facts = facts_from_config(LLAMA_8B | unknown).model_copy(update={"draft": draft})
    plan = size(facts, ["H100"], engine={"speculative": {"method": "draft", "model": "a/b"}}).plan
    assert all(word in " ".join(plan.warnings) for word in ("hyena", "TERNARY", "retention"))


@pytest.mark.parametrize("name", ["a/llama-untied-embeddings", "a/Llama-8B-Instruct-embed-fp8"])
def test_a_chat_models_name_may_speak_of_its_embeddings(name):
    assert checkpoint_facts(LLAMA_8B, name).task == "generate"


@pytest.mark.parametrize(
    ("name", "fields"),
    [("a/b-reranker", {}), ("a/b-reranker", {"runtime": "bundled"}), ("a/b-embed", {"slo": {"tpot": "1s"}})],
)
def test_a_refusal_for_a_task_that_was_inferred_says_how_to_chat(name, fields):
    with pytest.raises(Unplannable) as raised:
        size(checkpoint_facts(LLAMA_8B, name), ["H100"], **fields)
    assert raised.value.message.count("set task: generate") == 1
    assert "No other runtime" not in raised.value.message
