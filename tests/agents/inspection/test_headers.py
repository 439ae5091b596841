"""The headers decide a model's size, whatever its config implies."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

from modelfleet.agents.inspection.model import read_model
from modelfleet.sizing.memory import token_bytes
from tests.agents.inspection.checkpoints import CONFIG, PARAMETERS, checkpoint, write


def test_headers_that_are_far_smaller_than_the_config_implies_are_believed(tmp_path):
    odd = {"intermediate_size": 51200, "kv_stride": 2, "quantization_config": {"quant_method": "novel"}}
    facts = read_model(write(tmp_path, checkpoint(**odd)))
    assert (facts.weights_bytes.total, facts.weights_measured, facts.reserve_bytes) == (
        2 * PARAMETERS,
        True,
        None,
    )
    assert len(facts.estimates) == 1
    assert "kv_stride" in facts.estimates[0]


@pytest.mark.parametrize(
    ("extra", "mtp"),
    [
        (["mtp.layers.0.mlp.up_proj", "mtp.fc"], (1, 400)),
        (["model.language_model.layers.2.eh_proj", "model.layers.2.shared_head.head"], (1, 200)),
        ([], (0, 0)),
    ],
)
def test_prediction_layers_are_counted_apart_and_only_if_the_files_have_them(tmp_path, extra, mtp):
    names = ["model.layers.1.mlp.up_proj", "model.visual.blocks.7.mlp", *extra]
    files = {
        "config.json": json.dumps(CONFIG | {"num_nextn_predict_layers": 1}).encode(),
        "model.safetensors": save({f"{name}.weight": np.zeros(100, np.float16) for name in names}),
    }
    facts = read_model(write(tmp_path, files))
    assert (facts.mtp_layers, facts.mtp_bytes) == mtp
    assert (facts.weights_bytes.total, facts.weights_bytes.encoder) == (400, 200)


def read_gguf(folder, architecture, keys):
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    sizes = {"block_count": 4, "embedding_length": 1024, "vocab_size": 1000, "attention.head_count": 16}
    for name, value in (sizes | keys).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{name}", value)
    writer.add_tensor("token_embd.weight", np.zeros(64, np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return read_model(str(folder))


KV = "attention.head_count_kv"
SSM = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 2, "ssm.time_step_rank": 8}
SSM |= {"ssm.inner_size": 1024}
SSM_STATE = 2 * (3 * (1024 + 2 * 2 * 128) + 128 * 1024)
MLA = {KV: 1, "attention.kv_lora_rank": 512, "attention.key_length": 576, "attention.value_length": 512}
GEMMA_4 = {
    KV: [8, 2, 8, 2],
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [True, False, True, False],
    "attention.shared_kv_layers": 2,
    **{f"attention.{each}_length": 128 for each in ("key", "value")},
    **{f"attention.{each}_length_swa": 64 for each in ("key", "value")},
}


@pytest.mark.parametrize(
    ("architecture", "keys", "full", "window", "state"),
    [
        (
            "qwen35",
            {KV: 2, "attention.key_length": 256, "full_attention_interval": 4, **SSM},
            2048,
            0,
            3 * SSM_STATE,
        ),
        ("lfm2", {KV: [0, 0, 8, 0], "shortconv.l_cache": 3}, 2048, 0, 3 * 2 * 2 * 1024),
        ("nemotron_h", {KV: [0, 0, 2, 0], "feed_forward_length": [0, 99, 0, 99], **SSM}, 512, 0, SSM_STATE),
        ("granitehybrid", {KV: 2, **SSM}, 4 * 512, 0, 0),
        ("mamba2", {KV: 0, "attention.head_count": 0, **SSM}, 0, 0, 4 * SSM_STATE),
        ("deci", {KV: [8, 0, 0, 4]}, 12 * 256, 0, 0),
        ("deepseek2", {**MLA, "attention.key_length_mla": 192}, 4 * 1152, 0, 0),
        ("glm4moe", {KV: 2, "nextn_predict_layers": 1}, 3 * 512, 0, 0),
        ("gemma4", GEMMA_4, 2 * 512, 8 * 256, 0),
    ],
)
def test_a_gguf_header_gives_each_layers_kind(tmp_path, architecture, keys, full, window, state):
    facts = read_gguf(tmp_path, architecture, keys)
    assert [token_bytes(facts, 1, 2, windowed) for windowed in (False, True)] == [full, window]
    assert (facts.state_layers * facts.state_bytes, facts.estimates) == (state, [])


def test_an_unknown_gguf_architecture_is_planned_with_its_keys_named(tmp_path):
    facts = read_gguf(tmp_path, "rwkv7", {"attention.head_count": 0, "wkv.head_size": 64})
    assert facts.full_layers == 4
    assert "wkv.head_size" in facts.estimates[0]
