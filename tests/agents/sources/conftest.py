import os

import pytest


@pytest.fixture(autouse=True)
def _confined(monkeypatch, tmp_path):
    """Keep clients from this machine's logins and proxies, and from any metadata address."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "DOCKER_", "ORAS_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("modelfleet.agents.download._RETRY_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr("modelfleet.agents.sources.remote._RETRY_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr("signal.signal", lambda *_: None)
