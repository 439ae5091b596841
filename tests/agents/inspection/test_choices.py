"""Which of a repository's files are the model."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

from modelfleet.agents.inspection.model import inspect_model, read_model
from tests.agents.inspection.checkpoints import checkpoint, gguf_file, write
from tests.agents.test_download import _quick, fetch, held  # noqa: F401
from tests.runtimes.rendering import Rendered

INDEX = "model.safetensors.index.json"
STALE = json.dumps({"weight_map": {"w": "model-00001-of-00004.safetensors"}}).encode()
PARAMS = {"dim": 256, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "hidden_dim": 512, "vocab_size": 32768}


def weights(name):
    return save({name: np.zeros((4, 4), np.float16)})


MISTRAL = {
    "params.json": json.dumps(PARAMS).encode(),
    "tekken.json": b"{}",
    "consolidated.safetensors": weights("tok_embeddings.weight"),
}


def header(folder, architecture, **numbers):
    writer = gguf.GGUFWriter(folder / "written", architecture)
    for key, number in numbers.items():
        writer.add_uint32(f"clip.vision.{key}", number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return (folder / "written").read_bytes()


def downloaded(pod, folder):
    """Run the pod's own download, and return the names of the files that it gets."""
    own = ("--gguf", "--projector", "--mistral")
    assert fetch(folder, *(a for a in pod.containers["download"]["args"] if a.startswith(own))).exit_code == 0
    return set(held(folder))


@pytest.fixture
def model(tmp_path):
    return gguf_file(tmp_path, gguf.GGMLQuantizationType.Q8_0)


def test_a_stale_index_is_left_behind(hub, tmp_path):
    wanted = set(hub.files) - {INDEX}
    hub.files[INDEX] = STALE
    assert downloaded(Rendered("vllm", read_model("team/model")), tmp_path) == wanted


def test_a_stale_index_on_a_volume_must_be_deleted(tmp_path):
    failure = inspect_model(write(tmp_path, checkpoint() | {INDEX: STALE})).failure
    assert "Delete that index" in failure.message


@pytest.mark.parametrize("lost", [[], [INDEX]])
def test_a_missing_shard_is_refused_at_planning(hub, lost):
    for name in ("model-00002-of-00002.safetensors", *lost):
        del hub.files[name]
    assert "missing" in inspect_model("team/model").failure.message


@pytest.mark.parametrize(
    ("tensors", "kept"),
    [
        ({"model": "a", "model.fp16": "a"}, ["model"]),
        ({"model": "a", "model-extra": "b"}, ["model", "model-extra"]),
        ({"model.bf16": "a", "model.fp16": "a"}, None),
    ],
)
def test_headers_tell_copies_of_the_weights_from_their_parts(hub, tmp_path, tensors, kept):
    hub.files = {"config.json": hub.files["config.json"]}
    hub.files |= {f"{file}.safetensors": weights(name) for file, name in tensors.items()}
    report = inspect_model("team/model")
    if kept is None:
        assert "several copies" in report.failure.message
    else:
        files = downloaded(Rendered("vllm", report.facts), tmp_path)
        assert files == {"config.json", *(f"{file}.safetensors" for file in kept)}


def test_a_model_in_only_mistrals_format_is_served(hub, tmp_path):
    hub.files = MISTRAL
    pod = Rendered("auto", read_model("team/model"))
    assert (pod.plan.runtime, pod.plan.kv_bytes_per_token) == ("vllm", 2 * 2 * 2 * 64 * 2)
    flags = "--config-format", "--load-format", "--tokenizer-mode", "--tool-call-parser"
    assert {pod.value(flag) for flag in flags} == {"mistral"}
    assert downloaded(pod, tmp_path) == set(MISTRAL)


def test_of_two_formats_mistrals_is_fetched_only_when_asked_for_and_to_its_own_folder(hub, tmp_path):
    usual, engine = set(hub.files), {"extraArgs": ["--load_format", "mistral"]}
    assert "lacks" in Rendered("vllm", read_model("team/model"), engine=engine).plan.warnings[0]
    hub.files |= MISTRAL
    plain, asked = (Rendered("vllm", read_model("team/model"), engine=given) for given in ({}, engine))
    assert downloaded(plain, tmp_path / "plain") == usual | {"tekken.json"}
    assert downloaded(asked, tmp_path / "asked") == {"config.json", *MISTRAL}
    assert plain.args[0] != asked.args[0]


def test_a_gguf_vision_model_gets_its_projector_and_the_memory_for_it(hub, tmp_path, model):
    hub.files = {"m-Q8_0.gguf": model}
    blind = Rendered("llamacpp", read_model("team/model"))
    assert downloaded(blind, tmp_path / "m") == {"m-Q8_0.gguf"}
    hub.files |= {"mmproj-F32.gguf": bytes(8000), "mmproj-F16.gguf": bytes(4000)}
    facts = read_model("team/model")
    pod = Rendered("llamacpp", facts)
    assert pod.value("--mmproj") == pod.value("--model").replace("m-Q8_0", "mmproj-F16")
    assert downloaded(pod, tmp_path / "m") == {"m-Q8_0.gguf", "mmproj-F16.gguf"}
    assert pod.plan.weights_bytes == pytest.approx(blind.plan.weights_bytes + 4000, abs=1)
    assert pod.plan.overhead_bytes > blind.plan.overhead_bytes + 2**30

    for without in (
        Rendered("ollama", facts),
        Rendered("llamacpp", facts, engine={"extraArgs": ["--no-mmproj"]}),
    ):
        assert "mmproj-F16" not in json.dumps(without.pod)
        assert ["projector" in each for each in without.plan.warnings] == [True] * (without.args == ["serve"])


def test_among_several_models_the_projector_of_the_right_width_is_taken(hub, tmp_path, model):
    hub.files = dict.fromkeys(["big-Q8_0.gguf", "small-Q8_0.gguf"], model)
    hub.files["mmproj-a-f16.gguf"] = header(tmp_path, "clip", projection_dim=4096)
    hub.files["mmproj-b-f16.gguf"] = header(tmp_path, "clip", projection_dim=256)
    assert read_model("team/model:small-Q8_0.gguf").projector_file == "mmproj-b-f16.gguf"


@pytest.mark.parametrize(
    ("models", "others", "chosen"),
    [
        (["the-model-Q8_0"], {"eyes-Q8_0": "clip", "mtp-Q8_0": "gemma4-assistant"}, "the-model-Q8_0"),
        (["m-UD-Q8_0", "m-Q8_0"], {}, "m-Q8_0"),
        (["m-Q8_0", "m-Q8_0-00001-of-00002", "m-Q8_0-00002-of-00002"], {}, "m-Q8_0"),
        (["base-Q8_0", "instruct-Q8_0"], {}, None),
        (["7b/m-Q8_0", "13b/m-Q8_0"], {}, None),
    ],
)
def test_headers_or_the_user_decide_between_gguf_files(hub, tmp_path, model, models, others, chosen):
    hub.files = {f"{name}.gguf": model for name in models}
    hub.files |= {f"{name}.gguf": header(tmp_path, kind) for name, kind in others.items()}
    report = inspect_model("team/model:Q8_0")
    if chosen:
        assert (report.facts.gguf_file, report.facts.download_bytes) == (f"{chosen}.gguf", len(model))
    else:
        assert all(f"{name}.gguf" in report.failure.message for name in models)
        assert read_model(f"team/model:{models[1]}.gguf").gguf_file == f"{models[1]}.gguf"


@pytest.mark.parametrize(
    ("file", "content", "fact", "value"),
    [
        (
            "modules.json",
            [{"type": "sentence_transformers.cross_encoder.modules.LogitScore"}],
            "task",
            "rerank",
        ),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer"]}}, "own_code", "needed"),
    ],
)
def test_the_other_files_tell_the_task_and_the_need_for_code(hub, file, content, fact, value):
    hub.files[file] = json.dumps(content).encode()
    assert getattr(read_model("team/model"), fact) == value
