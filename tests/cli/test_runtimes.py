"""One module and one entry in the registry add a runtime to the planner, the pods, the CRD and the chart."""

import json

import pytest
import yaml

from charts.generate_runtimes import CHART, generated
from modelfleet.api.plan import Unplannable
from modelfleet.api.settings import Settings
from modelfleet.api.spec import Spec
from modelfleet.manifests.crd import definition
from modelfleet.runtimes.registry import RUNTIMES, check_spec
from tests.cli.manifests import CLEAN, changed
from tests.runtimes import made_up
from tests.sizing.cases import GIB, LLAMA_8B

ON_ACME = changed("runtime: vllm", "runtime: acme")


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(RUNTIMES, "acme", made_up.RUNTIME)


@pytest.mark.usefixtures("registered")
class TestANewRuntime:
    def test_is_planned_by_its_own_profile(self, run):
        plan = json.loads(run("plan", ON_ACME, "-o", "json").stdout)
        assert (plan["runtime"], plan["overheadBytes"]) == ("acme", 7 * GIB)

    def test_is_rendered_with_its_own_image_flags_and_probes(self, run):
        seqs = json.loads(run("plan", ON_ACME, "-o", "json").stdout)["maxNumSeqs"]
        children = {child["kind"]: child for child in yaml.safe_load_all(run("render", ON_ACME).stdout)}
        template = children["Deployment"]["spec"]["template"]
        (engine,) = template["spec"]["containers"]
        assert (engine["image"], engine["args"][-1]) == ("example.com/acme:1", f"--slots={seqs}")
        assert engine["readinessProbe"]["httpGet"]["path"] == "/up"
        assert template["metadata"]["annotations"]["modelfleet.dev/metrics-path"] == "/stats"

    def test_is_suggested_for_a_model_that_only_it_can_load(self, run):
        config = LLAMA_8B | {"quantization_config": {"quant_method": "acme4", "bits": 4}}
        assert "Use runtime: acme." in run("plan", CLEAN, config=config).stderr

    def test_is_in_the_crds_enum(self):
        spec = definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
        assert spec["properties"]["runtime"]["enum"][-2:] == ["acme", "auto"]

    def test_reaches_the_charts_values_alerts_and_dashboard(self):
        files = generated()
        assert yaml.safe_load(files["values.yaml"])["runtimes"]["acme"] == {"image": "example.com/acme:1"}
        assert "acme" in json.loads(files["values.schema.json"])["definitions"]["runtime"]["enum"]
        assert "|acme_queued" in files["files/alerts.yaml"]
        assert "|acme_queued" in files["files/dashboard.json"]
        assert "|acme_kv" in files["files/dashboard.json"]


def test_the_committed_chart_is_current():
    stale = [file for file, text in generated().items() if text != (CHART / file).read_text()]
    assert stale == [], "run `make crds`"


def test_an_unknown_runtime_is_refused_with_the_known_ones(run, tmp_path):
    (tmp_path / "values.yaml").write_text("defaultRuntime: acme")
    by_spec, by_values = run("plan", ON_ACME), run("plan", CLEAN, "--values", tmp_path / "values.yaml")
    assert (by_spec.exit_code, by_values.exit_code) == (1, 1)
    assert "chat: spec.runtime: must be one of bundled, vllm, sglang" in by_spec.output
    assert "defaultRuntime: must be one of bundled, vllm, sglang" in by_values.output


def test_an_operator_that_is_older_than_its_crd_refuses_the_spec():
    with pytest.raises(Unplannable, match="must be one of bundled") as refusal:
        check_spec(Spec.model_validate({"model": "a/b", "runtime": "acme"}), Settings())
    assert refusal.value.reason == "InvalidSpec"
