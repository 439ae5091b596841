import json

import pytest
from typer.testing import CliRunner

from modelfleet.cli.main import app
from tests.cli.manifests import as_bytes
from tests.sizing.cases import LLAMA_8B


@pytest.fixture
def run(tmp_path):
    """Runs a command on a manifest and a config. An exception other than an exit fails the test."""

    def run(command, manifest, *options, config=LLAMA_8B):
        (tmp_path / "service.yaml").write_bytes(as_bytes(manifest))
        (tmp_path / "config.json").write_text(json.dumps(config))
        local = ["--model-config", tmp_path / "config.json"] if config else []
        arguments = map(str, [command, tmp_path / "service.yaml", *local, *options])
        return CliRunner().invoke(app, list(arguments), catch_exceptions=False)

    return run
