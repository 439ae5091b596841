"""`engine.extraArgs` that change memory are counted, or warned of."""

import pytest

from modelfleet.api.extra_args import split_arguments
from modelfleet.api.plan import Unplannable
from modelfleet.api.units import GIB, memory_bytes
from tests.runtimes.rendering import Rendered
from tests.sizing.cases import LLAMA_8B, config, size

EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MOE = config("qwen3_moe", "Qwen3Moe", 48, 2048, 6144, 32, 4, 151936, 40960, head_dim=128, **EXPERTS)
ONE_T4 = {"gpus": ["T4"], "gpusPerReplica": 1}


def with_args(runtime, *arguments, checkpoint=LLAMA_8B, **fields):
    return Rendered(runtime, checkpoint, engine={"extraArgs": list(arguments)}, **fields)


def host_bytes(pod):
    return memory_bytes(pod.engine["resources"]["requests"]["memory"])


@pytest.mark.parametrize(
    ("item", "arguments"),
    [
        ("--tool-call-parser hermes", ["--tool-call-parser", "hermes"]),
        ("--seed 1 --name 'a b'", ["--seed", "1", "--name", "a b"]),
        ('--limit {"image": 2}', ["--limit", '{"image": 2}']),
        ("--note it's", ["--note", "it's"]),
        ('--limit={"image": 2}', None),
        ("- a value", None),
        ("two words", None),
    ],
)
def test_only_an_item_that_is_a_flag_and_its_value_is_split(item, arguments):
    assert split_arguments([item]) == (arguments or [item])


def test_a_parser_of_the_users_own_replaces_the_planned_one_and_turns_tools_on():
    for checkpoint in (LLAMA_8B, LLAMA_8B | {"vocab_size": 32000}):
        pod = with_args("vllm", "--tool-call-parser hermes", checkpoint=checkpoint)
        assert [each for each in pod.args if "tool" in each] == [
            "--enable-auto-tool-choice",
            "--tool-call-parser",
        ]
        assert pod.args[-1] == "hermes"


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_float32_doubles_the_weights_and_the_cache(runtime):
    plain, half, wide = (with_args(runtime, *a).plan for a in ([], ["--dtype=half"], ["--dtype", "float32"]))
    assert (half.weights_bytes, half.warnings) == (plain.weights_bytes, [])
    assert wide.weights_bytes == pytest.approx(2 * plain.weights_bytes, rel=0.01)
    assert wide.kv_bytes_per_token == 2 * plain.kv_bytes_per_token


@pytest.mark.parametrize(
    ("runtime", "checkpoint", "arguments", "gib"),
    [
        ("vllm", LLAMA_8B, ["--cpu_offload_gb=10"], 10),
        ("llamacpp", MOE, ["--cpu-moe"], 28.7),
        ("llamacpp", MOE, ["-ot", ".ffn_.*_exps.=CPU"], 28.7),
        ("llamacpp", MOE, ["-ncmoe 36"], 21.5),
    ],
)
def test_offloaded_weights_move_from_the_card_to_the_host(runtime, checkpoint, arguments, gib):
    with pytest.raises(Unplannable):
        with_args(runtime, checkpoint=checkpoint, hardware=ONE_T4)
    pod = with_args(runtime, *arguments, checkpoint=checkpoint, hardware=ONE_T4)
    plain = with_args(runtime, checkpoint=checkpoint)
    assert (plain.plan.weights_bytes - pod.plan.weights_bytes) / GIB == pytest.approx(gib, abs=0.1)
    assert (host_bytes(pod) - host_bytes(plain)) / GIB == pytest.approx(gib, abs=0.1)
    assert ["slower" in warning for warning in pod.plan.warnings] == [True]


def test_lora_slots_are_counted_and_the_adapters_names_warned_of():
    plan = with_args("vllm", "--enable-lora", "--max-loras=4", "--lora-modules", "a=team/a", "b=team/b").plan
    # PEFT counts 41,943,040 parameters in an adapter of rank 16 on all of this model's layers.
    assert plan.weights_bytes - Rendered("vllm").plan.weights_bytes == pytest.approx(
        4 * 2 * 41943040, rel=0.06
    )
    assert ["gateway does not route" in warning for warning in plan.warnings] == [True]


@pytest.mark.parametrize(
    ("runtime", "arguments", "words"),
    [
        ("vllm", ["--kv-offloading-size=8"], "--kv-offloading-size"),
        ("vllm", ["--enable-expert-parallel"], "--enable-expert-parallel"),
        ("vllm", ["--cpu-offload-gb=$(SIZE)"], "--cpu-offload-gb"),
        ("vllm", ["--hf-overrides.num_hidden_layers=2"], "--hf-overrides"),
        ("vllm", ["--runner", "pooling"], "Set task"),
        ("vllm", ["--seed=1 --trust-remote-code"], "several flags"),
        ("sglang", ["--enable-lora"], "--enable-lora"),
        ("llamacpp", ["--swa-full"], "--swa-full"),
        ("llamacpp", ["-ot", "blk.(a+)+=CPU"], "-ot"),
        ("tensorrt-llm", ["--set", "cuda_graph_config.max_batch_size=512"], "cuda_graph_config"),
        ("bundled", ["--dtype=float32"], "--dtype"),
    ],
)
def test_what_cannot_be_counted_is_accepted_with_a_warning(runtime, arguments, words):
    pod = with_args(runtime, *arguments)
    assert pod.args[-len(arguments) :] == arguments
    assert words in str(pod.plan.warnings)


def test_other_arguments_get_no_warning():
    arguments = (
        "--seed",
        "7",
        "--kv-cache-metrics",
        "--override-generation-config={}",
        "--enable-log-requests",
    )
    assert with_args("vllm", *arguments).plan.warnings == []


def test_turning_off_chunked_prefill_is_warned_of():
    plan = size(LLAMA_8B, ["H100"], engine={"extraArgs": ["--no-enable-chunked-prefill"]}).plan
    assert "--no-enable-chunked-prefill, which may change the engine's memory" in plan.warnings[0]
