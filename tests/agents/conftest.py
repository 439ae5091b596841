import pytest

from tests.agents.inspection.checkpoints import checkpoint
from tests.agents.inspection.mock_hub import mock_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub() as hub:
        hub.files = checkpoint()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr("modelfleet.agents.sources.hub._RETRY_PAUSES_SECONDS", (0, 0))
        yield hub
