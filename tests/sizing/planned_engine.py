"""Starts the real engine with the arguments that the operator renders for a spec."""

from contextlib import contextmanager

from modelfleet.agents.inspection.model import inspect_model
from modelfleet.api.spec import Spec
from modelfleet.runtimes.base import Launch
from modelfleet.runtimes.registry import RUNTIMES
from tests.engine.servers import serving
from tests.sizing.cases import size

SET_BY_SERVING = ("--host", "--port", "--served-model-name")


@contextmanager
def planned_engine(model, *, draft=None, cpu=None, **fields):
    """Yields the plan and the server. `model` and `draft` are hub ids or folders."""
    report = inspect_model(str(model), draft=draft and str(draft))
    assert report.facts, report.failure
    fields |= {"runtime": "bundled", "hardware": {"cpu": cpu or {}}}
    sizing = size(report.facts, **fields)
    launch = Launch(
        served_name="test",
        model_path=str(model),
        draft_path=draft and str(draft),
        spec=Spec.model_validate({"model": "some/model", **fields}),
        facts=report.facts,
        shape=sizing.shape,
    )
    arguments = [
        each for each in RUNTIMES["bundled"].arguments(launch) if not each.startswith(SET_BY_SERVING)
    ]
    with serving(*arguments) as server:
        yield sizing.plan, server


def kv_cache_tokens(server):
    """As the operator reads it for `status.measured`."""
    (info,) = (sample.labels for sample in server.samples() if sample.name == "vllm:cache_config_info")
    return int(info["num_gpu_blocks"]) * int(info["block_size"])
