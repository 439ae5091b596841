"""A subfolder or one file of a hub repository."""

import gguf
import pytest

from tests.agents.inspection.checkpoints import checkpoint, gguf_file
from tests.agents.sources.steps import Planned, failure_of
from tests.runtimes.rendering import Rendered

TUNED = checkpoint(max_position_embeddings=4096)


@pytest.mark.parametrize(
    "model",
    [
        "team/model/runs/tuned",
        "hf://team/model@main/runs/tuned",
        "https://huggingface.co/team/model/tree/main/runs/tuned",
        "https://huggingface.co/team/model/blob/main/runs/tuned/config.json",
    ],
)
def test_a_subfolder_is_planned_and_served_with_the_roots_tokenizer(hub, tmp_path, model):
    hub.files |= {"tokenizer.json": b"{}"} | {f"runs/tuned/{name}": data for name, data in TUNED.items()}
    planned = Planned(model, tmp_path)
    assert planned.facts.context_tokens == 4096
    assert (planned.download(), planned.held()) == (None, TUNED | {"tokenizer.json": b"{}"})
    assert planned.pod.args[0] != Planned("team/model", tmp_path).pod.args[0]


def test_a_file_is_served_or_refused_but_never_swapped(hub, tmp_path):
    content = gguf_file(tmp_path, gguf.GGMLQuantizationType.Q8_0)
    hub.files = {"m-Q4_K_M.gguf": b"GGUF", "large/m-Q8_0.gguf": content}
    planned = Planned("https://huggingface.co/team/model/blob/main/large/m-Q8_0.gguf", tmp_path, "llamacpp")
    assert (planned.download(), planned.held()) == (None, {"large/m-Q8_0.gguf": content})
    assert failure_of("team/model/Q8_0.gguf").startswith("ModelNotFound: team/model has no file Q8_0.gguf")


def test_a_wrong_or_missing_subfolder_is_named(hub):
    hub.files = {f"tuned/{name}": data for name, data in TUNED.items()}
    assert "has no folder tune." in failure_of("team/model/tune")
    assert "subfolders to the name: tuned." in failure_of("team/model")


def test_a_plan_that_read_the_root_keeps_serving_the_root(hub, tmp_path):
    # The release dropped the path of a URL, and its facts are reused until the model changes.
    root = Planned("team/model", tmp_path)
    replanned = Rendered("vllm", root.facts, model="https://huggingface.co/team/model/tree/main/tuned")
    assert replanned.containers["download"]["args"] == root.pod.containers["download"]["args"]
