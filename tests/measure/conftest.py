import itertools

import pytest

from tests.controller.harness import Namespace
from tests.measure.records import planned

_numbers = itertools.count()


@pytest.fixture(scope="package")
def small_llama(tmp_path_factory):
    """Random weights, and enough of them that a step takes longer than its HTTP."""
    from tests.engine.models import save_tiny_llama  # Importing torch takes seconds.

    folder = tmp_path_factory.mktemp("small-llama")
    save_tiny_llama(
        folder, hidden_size=384, intermediate_size=1536, num_attention_heads=6, num_hidden_layers=2
    )
    return folder


@pytest.fixture
def live(cluster, monkeypatch):
    """A namespace of its own, with a planned service named `chat`."""
    namespace = Namespace(cluster, f"test-{next(_numbers)}")
    pod = {"labels": {"app": "chat", "team": "a"}, "priorityClassName": "urgent"}
    gate = {"configMapRef": {"name": "evals", "key": "cases.csv"}}
    namespace.apply({"model": "org/m", "slo": {"ttft": "1s"}, "pod": pod, "qualityGate": gate})
    status = {
        "plan": planned().to_json(),
        "image": "engine:1",
        "modelRevision": "a" * 40,
        "state": "Starting",
    }
    namespace.patch("mfs/chat", {"status": status}, "--subresource=status")
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return namespace
