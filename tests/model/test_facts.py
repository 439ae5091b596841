import pytest

from modelfleet.model.config import facts_from_config
from modelfleet.model.facts import UnsupportedModel
from tests.sizing.cases import GEMMA_27B, LLAMA_8B, size


def packed_as(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        (packed_as(num_bits=8, type="int"), 8),
        (packed_as(num_bits=4, type="int", group_size=128), 4 + 16 / 128),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4 + 20 / 32),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8),
        ({"quant_method": "mxfp4"}, 4 + 8 / 32),
        ({"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["mlp"]}, 16),
    ],
)
def test_a_quantised_checkpoint_counts_its_scales_and_keeps_its_embeddings(packing, bits):
    facts = facts_from_config(LLAMA_8B | {"quantization_config": packing})
    assert 8 * facts.weights_bytes.feed_forward / facts.parameters.feed_forward == pytest.approx(bits)
    assert facts.weights_bytes.embedding == 2 * 2 * 128256 * 4096
    assert facts.estimates == []


FP8, NVFP4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float", "group_size": 16}
EVERY_LAYER = [f"model.language_model.layers.{index}" for index in range(32)]


@pytest.mark.parametrize(
    ("packing", "attention_bits", "mlp_bits"),
    [
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {f"{layer}.self_attn": {"quant_algo": "FP8"} for layer in EVERY_LAYER}
                | {f"{layer}.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16} for layer in EVERY_LAYER},
            },
            8,
            4.5,
        ),
        (
            {"quant_algo": "NVFP4", "exclude_modules": [f"{layer}.self_attn*" for layer in EVERY_LAYER]},
            16,
            4.5,
        ),
        ({"quant_algo": "NVFP4", "ignore": ["mtp.layers.0*", "model.vision_tower.layers.1.mlp"]}, 4.5, 4.5),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {
                    "rest": {"weights": NVFP4, "targets": ["Linear"]},
                    "attention": {"weights": FP8, "targets": ["re:.*self_attn.(qkv|o)_proj$"]},
                },
            },
            8,
            4.5,
        ),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1, "dynamic": {"-:.*attn.*": {}}}, 16, 4),
        ({"quant_method": "auto-round", "group_size": -1, "extra_config": {".*attn.*": {"bits": 8}}}, 8, 4),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}},
            4.25,
            4.25,
        ),
    ],
)
def test_mixed_quantisation_is_counted_matrix_by_matrix(packing, attention_bits, mlp_bits):
    facts = facts_from_config(LLAMA_8B | {"quantization_config": packing})
    assert 8 * facts.weights_bytes.attention / facts.parameters.attention == attention_bits
    assert 8 * facts.weights_bytes.feed_forward / facts.parameters.feed_forward == mlp_bits
    assert (facts.quantization.bits, facts.estimates) == (4, [])


def test_an_unknown_quantisation_is_an_estimate():
    assert facts_from_config(
        LLAMA_8B | {"quantization_config": {"quant_method": "novel", "bits": 3}}
    ).estimates


def test_custom_code_under_a_known_model_type_is_an_estimate():
    assert facts_from_config(LLAMA_8B | {"architectures": ["LlamaRingForCausalLM"]}).estimates


def test_a_checkpoint_calibrated_for_an_fp8_cache_gets_one():
    packing = packed_as(num_bits=8, type="float") | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    assert size(LLAMA_8B | {"quantization_config": packing}, ["H100"]).plan.kv_bytes_per_token == 65536


def test_a_multimodal_config_fills_in_what_its_text_config_omits():
    text = {key: value for key, value in GEMMA_27B.items() if key not in ("vocab_size", "architectures")}
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text, "vision_config": tower}
    facts = facts_from_config(outer)
    assert facts.parameters.total == pytest.approx(27.43e9, rel=0.002)
    assert (facts.full_layers, facts.window_layers) == (10, 52)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "not a decoder"),
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, "not a decoder"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_key_value_heads": [8, 4]}, "num_key_value_heads"),
    ],
)
def test_a_config_that_gives_no_honest_figure_is_refused(change, words):
    with pytest.raises(UnsupportedModel, match=words):
        facts_from_config(LLAMA_8B | change)
