import pytest

from modelfleet.decide.target import TargetFinder
from modelfleet.model.config import facts_from_config
from tests.models import LLAMA_8B


@pytest.fixture(autouse=True)
def inspected_model(monkeypatch):
    """The paper cluster runs no Jobs, so every model has been read and is an 8B Llama."""
    monkeypatch.setattr(TargetFinder, "_facts", lambda *_: (facts_from_config(LLAMA_8B), None))
