import json
import subprocess
import sys

import pytest
import yaml

from modelfleet.api.plan import Plan
from tests.agents.conftest import hub  # noqa: F401
from tests.agents.inspection.checkpoints import PARAMETERS, checkpoint, write
from tests.cli.manifests import CLEAN, OTHER, REFUSED, SAME, changed
from tests.sizing.cases import LLAMA_8B, LLAMA_70B, SMOLLM

ON_ONE_L4 = changed("[H100]", "[L4]\n    gpusPerReplica: 1")
TWO = f"{CLEAN}---\n{changed('chat', 'search').replace('H100', 'L40S')}"


def planned(run, manifest, *options, **others):
    result = run("plan", manifest, "-o", "json", *options, **others)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_json_is_the_status_plan(run):
    plan = planned(run, CLEAN)
    assert Plan.model_validate(plan).to_json() == plan
    assert (plan["gpu"], plan["maxModelLen"], plan["kvBytesPerToken"]) == ("H100", 8192, 131072)


@pytest.mark.parametrize("form", SAME)
def test_a_manifest_as_people_write_it_gives_the_same_plan(run, form):
    assert planned(run, SAME[form]) == planned(run, CLEAN)


@pytest.mark.parametrize("fault", REFUSED)
def test_a_faulty_manifest_is_refused_by_field(run, fault):
    manifest, field = REFUSED[fault]
    result = run("plan", manifest)
    assert (result.exit_code, field in result.output) == (1, True)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ("", "no InferenceService"),
        (OTHER, "no InferenceService"),
        (changed("modelfleet.dev/v1alpha1", "serving.kserve.io/v1beta1"), "no InferenceService"),
        ("just words", "not a Kubernetes object"),
        (CLEAN.encode() + b"# caf\xe9\n", "line 15 is not UTF-8"),
        ("a: &a [*a]", "hold themselves"),
        (changed("qps: ", "qps:\N{NO-BREAK SPACE}"), "no-break spaces"),
        ("- " * 100_000 + "a", "nest too deeply"),
        (CLEAN + "    extraArgs: [--max-model-len=1]\n", "engine.maxModelLen"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_planned_says_why(run, manifest, words):
    result = run("plan", manifest)
    assert (result.exit_code, words in result.output) == (1, True)


def test_the_report_has_a_bar_a_gpu_both_totals_and_the_rejected_choices(run):
    lines = run("plan", changed("[H100]", "[L40S, H100]"), config=LLAMA_70B).stdout.splitlines()
    plan = planned(run, changed("[H100]", "[L40S, H100]"), config=LLAMA_70B)
    assert len([line for line in lines if line.startswith("  GPU ")]) == plan["gpusPerReplica"] > 1
    assert any(
        "rule of thumb" in line and f"{plan['ruleOfThumbBytes'] / 2**30:.1f} GiB" in line for line in lines
    )
    assert any(line.startswith("  1 x L40S") and line.endswith("short") for line in lines)
    assert max(map(len, lines)) <= 100


def test_what_does_not_fit_fails_and_still_gives_its_figures(run):
    text = run("plan", ON_ONE_L4, config=LLAMA_70B)
    assert (text.exit_code, "Does not fit" in text.stdout) == (1, True)
    result = run("plan", ON_ONE_L4, "-o", "json", config=LLAMA_70B)
    closest = json.loads(result.stdout)
    assert (result.exit_code, closest["error"]["reason"], closest["replicas"]) == (1, "DoesNotFit", 0)
    assert closest["weightsBytes"] == pytest.approx(141e9, rel=0.01)
    assert run("render", ON_ONE_L4, config=LLAMA_70B).exit_code == 1


def test_every_service_of_a_file_is_planned_and_one_failure_fails_it(run):
    assert run("plan", TWO).stdout.count("Memory of each GPU") == 2
    assert run("plan", f"{ON_ONE_L4.replace('8192', '128k')}---\n{TWO}").exit_code == 1
    assert "--name" in run("plan", TWO, "-o", "json").output
    assert planned(run, TWO, "--name", "search")["gpu"] == "L40S"
    assert "several models" in run("plan", TWO.replace("8B", "70B", 1)).output


def test_the_charts_values_set_prices_and_the_default_runtime(run, tmp_path):
    (tmp_path / "values.yaml").write_text("defaultRuntime: vllm\ngpus: {prices: {a10g: 1.25}}")
    manifest = changed("    gpus: [H100]\n", "").replace("  runtime: vllm\n", "")
    plan = planned(run, manifest, "--values", tmp_path / "values.yaml")
    gpus = plan["replicas"] * plan["gpusPerReplica"]
    assert (plan["runtime"], plan["gpu"], plan["pricePerHour"]) == ("vllm", "A10G", 1.25 * gpus)


def test_the_model_is_read_from_the_hub_or_a_folder(run, hub, tmp_path):  # noqa: F811
    manifest = changed("meta-llama/Llama-3.1-8B-Instruct", "team/model").replace("8192", "2048")
    from_hub = planned(run, manifest, config=None)
    assert from_hub["weightsBytes"] == pytest.approx(2 * PARAMETERS, rel=0.1)
    (tmp_path / "model").mkdir()
    assert (
        planned(run, manifest, "--model-config", write(tmp_path / "model", checkpoint()), config=None)
        == from_hub
    )
    assert "--model-config" in run("plan", CLEAN, config=None).output


def test_a_draft_model_has_its_own_config(run, tmp_path):
    manifest = CLEAN + "    speculative: {method: draft, model: 'pvc://models/draft'}\n"
    assert "--draft-config" in run("plan", manifest).output
    (tmp_path / "draft.json").write_text(json.dumps(SMOLLM | {"vocab_size": 128256}))
    assert planned(run, manifest, "--draft-config", tmp_path / "draft.json")["kvBytesPerToken"] > 131072


def test_render_prints_the_plan_as_a_deployment(run):
    plan = planned(run, CLEAN)
    children = {child["kind"]: child for child in yaml.safe_load_all(run("render", CLEAN).stdout)}
    assert {"ControllerRevision", "Deployment", "Service"} <= set(children)
    engine = children["Deployment"]["spec"]["template"]["spec"]["containers"][0]
    assert f"--max-num-seqs={plan['maxNumSeqs']}" in engine["args"]
    assert children["Deployment"]["spec"]["replicas"] == plan["replicas"]


def test_plan_reads_a_pipe_suits_an_ascii_terminal_and_imports_nothing_slow(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B), encoding="utf-8-sig")
    command = [sys.executable, "-X", "importtime", "-c", "from modelfleet.cli.main import main; main()"]
    result = subprocess.run(
        [*command, "plan", "-", "--model-config", tmp_path / "config.json"],
        input=CLEAN,
        capture_output=True,
        text=True,
        env={"PYTHONIOENCODING": "ascii"},
        check=True,
    )
    assert "GPU 0  ####" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"aiohttp", "huggingface_hub", "kopf", "kubernetes", "numpy", "torch"}
