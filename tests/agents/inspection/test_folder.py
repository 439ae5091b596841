"""A model on a claim, as the Job reads it from its mount."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from typer.testing import CliRunner

from modelfleet.agents.inspection.model import inspect_model
from modelfleet.cli.main import app
from modelfleet.model.config import facts_from_config
from modelfleet.model.report import MOST_BYTES, Failure, Report
from tests.agents.inspection.checkpoints import PARAMETERS, checkpoint, gguf_file, write
from tests.sizing.cases import DEEPSEEK

SHARD = "model-00002-of-00002.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def run_job(folder, tmp_path):
    result = CliRunner().invoke(app, ["inspect", "--model", folder, "--report", str(tmp_path / "message")])
    return result.exit_code, Report.model_validate_json((tmp_path / "message").read_bytes())


def test_the_job_reports_a_folder(tmp_path):
    status, report = run_job(write(tmp_path, checkpoint()), tmp_path)
    assert (status, report.version, report.facts.weights_bytes.total) == (0, 1, 2 * PARAMETERS)


def test_the_job_fails_on_a_missing_folder(tmp_path):
    status, report = run_job(str(tmp_path / "typo"), tmp_path)
    assert (status, report.failure.reason) == (1, "ModelNotFound")


def test_float32_is_counted_as_a_gpu_loads_it(tmp_path):
    facts = inspect_model(write(tmp_path, checkpoint(np.float32, torch_dtype="float32"))).facts
    assert facts.weights_bytes.total == 2 * PARAMETERS
    assert facts.download_bytes > 4 * PARAMETERS


@pytest.mark.parametrize(
    ("damage", "reason", "words"),
    [
        (lambda files: files.pop(SHARD), "ModelUnreadable", "missing"),
        (lambda files: files.update({SHARD: files[SHARD][:-1]}), "ModelUnreadable", "cut short"),
        (lambda files: files.update({SHARD: POINTER}), "ModelUnreadable", "Git LFS"),
        (lambda files: files.update({SHARD: b""}), "ModelUnreadable", SHARD),
        (lambda files: files.update({"config.json": b"<html>"}), "ModelUnreadable", "not JSON"),
        (lambda files: files.update({"config.json": b"{}"}), "ModelUnsupported", "architectures"),
        (lambda files: files.pop("config.json"), "ModelUnsupported", "no config.json"),
        (
            lambda files: files.update({"adapter_config.json": files.pop("config.json")}),
            "ModelUnsupported",
            "adapter",
        ),
    ],
)
def test_a_damaged_copy_is_explained(tmp_path, damage, reason, words):
    files = checkpoint()
    damage(files)
    failure = inspect_model(write(tmp_path, files)).failure
    assert (failure.reason, words in failure.message) == (reason, True)


def test_a_gguf_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = gguf_file(tmp_path, GGMLQuantizationType.Q8_0)
    assert inspect_model(write(tmp_path, {"tiny.gguf": whole})).facts.file_format == "gguf"
    for length in (0, 3, 20, 300, 10_000, len(whole) // 2):
        assert (
            inspect_model(write(tmp_path, {"tiny.gguf": whole[:length]})).failure.reason == "ModelUnreadable"
        )


def test_the_largest_model_with_a_draft_fits_a_termination_message():
    facts = facts_from_config(DEEPSEEK | {"model_type": "x" * 5000}).model_copy(update={"commit": "a" * 64})
    report = Report(facts=facts.model_copy(update={"draft": facts}))
    assert len(report.to_text().encode()) < MOST_BYTES
    assert Report.model_validate_json(report.to_text()) == report


@pytest.mark.parametrize("character", ["x", "\0", "\N{ROCKET}", "\udc80"])
def test_a_long_failure_is_cut_to_fit_and_keeps_its_reason(character):
    text = Report(failure=Failure.model_construct(reason="ModelNotFound", message=character * 9000)).to_text()
    assert len(text.encode()) < MOST_BYTES
    assert json.loads(text)["failure"]["reason"] == "ModelNotFound"
