"""The start-up check, on stand-in cards that compute on the CPU."""

import json
import os
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from modelfleet_engine.backends.torch.comparisons import Comparisons
from modelfleet_engine.backends.torch.packing import quantized_rows
from modelfleet_engine.backends.torch.self_check import self_check
from modelfleet_engine.backends.torch.weights import _stacked
from modelfleet_engine.spec.errors import SELF_CHECK_EXIT_CODE, SelfCheckError, StartupError
from tests.engine.models import SMOLLM, save_variant
from tests.engine.servers import COMMAND
from tests.engine.torch_backend.backends import logits_at_ends, open_torch
from tests.engine.torch_backend.recording import ComputingCard

slow = pytest.mark.slow
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 20}


def failure(model, card, **flags):
    with pytest.raises(SelfCheckError) as caught:
        open_torch(model, card, **SMALL | flags)
    assert re.fullmatch(r"The GPU self-check failed: on the stand-in card, [^\n]+\.", str(caught.value))
    return caught.value.cause


@pytest.mark.parametrize(
    ("name", "dtype", "flags"),
    [
        ("fp8 blocks", torch.bfloat16, {"kv_cache_dtype": "fp8"}),
        ("mistral", torch.bfloat16, {"kv_cache_dtype": "float16", "quantization": "int8"}),
        ("gptq reordered", torch.float16, {}),
        ("odd sizes", torch.float16, {"kv_pages": 1, "max_num_seqs": 20, "quantization": "int4"}),
        ("qwen3", torch.bfloat16, {"enforce_eager": True}),
    ],
)
def test_a_healthy_card_passes_although_it_rounds_to_16_bits(tmp_path, monkeypatch, name, dtype, flags):
    attend = functional.scaled_dot_product_attention

    def as_on_tensor_cores(*operands, **options):
        return attend(*(each.to(dtype) for each in operands), **options)

    save_variant(tmp_path, name)
    # The kernel applies an int8 cache's scales in float32, so it rounds less than this.
    monkeypatch.setattr(functional, "scaled_dot_product_attention", as_on_tensor_cores)
    card = ComputingCard(dtype)
    with open_torch(tmp_path, card, **SMALL | flags) as backend:
        assert backend.runner.self_check_seconds
    assert bool(card.replays) != ("enforce_eager" in flags)


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_trained_weights_pass(dtype):
    with open_torch(SMOLLM, ComputingCard(dtype), quantization="int8", **SMALL) as backend:
        assert backend.runner.self_check_seconds


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_of_very_different_sizes_pass_when_partial_sums_are_rounded(dtype):
    weights = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) / 50
    weights[:3] *= torch.tensor([[1000], [1e-5], [0]])
    card = ComputingCard(dtype)
    multiply, left = card.operations.multiply, torch.arange(256) < 128
    card.operations.multiply = lambda x, matrix: multiply(x * left, matrix) + multiply(x * ~left, matrix)
    matrix = _stacked(iter([quantized_rows(weights, "int8")]), 64, "int8", 32)
    Comparisons(card).multiply(matrix, 256, (1, 512))


def test_the_cpu_is_not_checked(tiny_llama):
    with open_torch(tiny_llama) as backend:
        assert backend.runner.self_check_seconds is None


def test_the_check_leaves_nothing_in_the_cache_and_changes_no_answer(tiny_llama):
    with open_torch(tiny_llama, ComputingCard(), max_num_seqs=4) as backend:
        before, random_state = logits_at_ends(backend), torch.get_rng_state()
        tensors = [tensor.zero_() for layer in backend.runner.cache for tensor in layer.tensors]
        self_check(backend.runner)
        assert not any(tensor.any() for tensor in tensors)
        assert torch.equal(torch.get_rng_state(), random_state)
        np.testing.assert_array_equal(logits_at_ends(backend), before)


@pytest.mark.parametrize(
    ("operation", "subject"),
    [
        ("add_and_normalise", "the norm kernel"),
        ("gate", "the activation kernel"),
        ("rotate_and_store", "the kernel that writes the KV cache"),
        ("attend", "the attention kernel"),
        ("multiply", "the kernel for int8 weights"),
    ],
)
def test_a_kernel_that_is_5_percent_off_is_named(tiny_llama, operation, subject):
    card = ComputingCard().spoil(operation, lambda result: result * 1.05)
    cause = failure(tiny_llama, card, quantization="int8", enforce_eager=True)
    assert re.search(rf"{subject} was off by [3-6]\.\d+%, where 3\.20% is allowed", cause)


def test_one_nan_fails(tiny_llama):
    card = ComputingCard().spoil("gate", lambda result: result.index_fill(1, torch.tensor([5]), torch.nan))
    assert failure(tiny_llama, card).endswith("the activation kernel gave NaN or infinity")


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_kernel_that_does_not_launch_fails_in_one_sentence(tiny_llama):
    error = RuntimeError("CUDA error: no kernel image is available\nFor debugging consider this. Or that.")
    cause = failure(tiny_llama, ComputingCard().spoil("attend", raising(error)))
    assert cause.endswith("warm-up could not run (RuntimeError: CUDA error: no kernel image is available)")


def test_running_out_of_memory_is_not_blamed_on_the_card(tiny_llama):
    card = ComputingCard().spoil("gate", raising(torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(StartupError, match="don't fit") as caught:
        open_torch(tiny_llama, card, **SMALL)
    assert not isinstance(caught.value, SelfCheckError)


def does_nothing(record, work):
    record(work)
    return lambda: None


def keeps_its_first_inputs(record, work):
    inputs = work.func.__self__._inputs
    captured, replay = inputs.clone(), record(work)
    return lambda: (inputs.copy_(captured), replay())


def keeps_its_first_output(record, work):
    replay, hidden = record(work), work.func.__self__._hidden
    captured = hidden.clone()
    return lambda: (replay(), hidden.copy_(captured))


def writes_to_a_freed_cache(record, work):
    runner = work.func.__self__
    own, runner.cache = runner.cache, runner.decoder.new_cache(runner.kv_pages, runner.kv_cache_dtype)
    replay = record(work)
    runner.cache = own
    return replay


@pytest.mark.parametrize(
    "fault", [does_nothing, keeps_its_first_inputs, keeps_its_first_output, writes_to_a_freed_cache]
)
@pytest.mark.parametrize("tokens", [1, 4])
def test_one_stale_graph_fails(tiny_llama, fault, tokens):
    card = ComputingCard()
    record = card.recorder()
    card.recorder = lambda: (
        lambda work: (partial(fault, record) if work.args[0].tokens == tokens else record)(work)
    )
    assert f"the CUDA graph for a batch of {tokens} was off by" in failure(tiny_llama, card)


@slow
def test_the_real_kernels_pass_and_each_mistake_in_them_is_caught(tmp_path, pytestconfig):
    pytest.importorskip("triton", reason="Triton is built for Linux only")
    from tests.engine.torch_backend import broken_kernels

    save_variant(tmp_path, "mistral")
    output = subprocess.check_output(
        [sys.executable, "-m", broken_kernels.__name__, tmp_path],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=pytestconfig.rootpath,
    )
    verdicts = json.loads(output)
    assert verdicts.pop("none") is None
    for mistake, verdict in verdicts.items():
        assert broken_kernels.MISTAKES[mistake][-1] in str(verdict), (mistake, verdict)


# Python imports this as each rank starts, so every process of the real command opens a stand-in card.
ON_STAND_IN_CARDS = """
import atexit, sys
from modelfleet_engine.backends.torch import devices
from tests.engine.torch_backend.recording import ComputingCard

def open_device(settings, rank):
    card = ComputingCard()
    card.recorder = lambda: lambda work: work
    if {is_broken}:
        {fault}
    return card

devices.open_device = open_device
atexit.register(print, "A library's parting words", file=sys.stderr)
"""
WRONG = "card.spoil('gate', lambda result: -result)"
RAISES = "card.spoil('gate', lambda result: 1 / 0)"
# The graph's collectives run, so the other ranks finish their own checks.
LAST_GRAPH = (
    "card.recorder = lambda: lambda work: lambda: "
    "(work(), work.args[0].tokens == 4 and work.func.__self__._hidden.zero_())"
)


@pytest.mark.parametrize(
    ("ranks", "is_broken", "fault", "cause"),
    [
        (1, "True", WRONG, "card, the activation kernel was off by"),
        pytest.param(2, "rank == 0", WRONG, "rank 0, the activation kernel was off by", marks=slow),
        pytest.param(2, "True", RAISES, "warm-up could not run (ZeroDivisionError", marks=slow),
        pytest.param(2, "rank == 1", LAST_GRAPH, "rank 1, the CUDA graph for a batch of 4", marks=slow),
        pytest.param(4, "rank == 2", RAISES, "rank 2, the kernels' warm-up could not run", marks=slow),
        pytest.param(2, "settings.kv_pages", WRONG, "card, the activation kernel", marks=slow),
    ],
    ids=["one card", "rank 0", "every rank", "rank 1, at the very end", "one of four", "the draft model"],
)
def test_the_engine_exits_with_the_cause_last_and_never_listens(
    tiny_llama, tmp_path, pytestconfig, ranks, is_broken, fault, cause
):
    (tmp_path / "sitecustomize.py").write_text(ON_STAND_IN_CARDS.format(is_broken=is_broken, fault=fault))
    flags = ["--backend=torch", "--host=127.0.0.1", "--port=0", f"--tensor-parallel-size={ranks}"]
    flags += ["--max-num-seqs=4", "--max-num-batched-tokens=4", "--kv-cache-memory-bytes=100000"]
    if "kv_pages" in is_broken:
        flags += ["--speculative-config", json.dumps({"model": str(tiny_llama), "num_speculative_tokens": 1})]
    # The pipe closes only when every rank has gone.
    result = subprocess.run(
        [*COMMAND, tiny_llama, *flags],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{pytestconfig.rootpath}", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    last_line = result.stdout.splitlines()[-1]
    assert result.returncode == SELF_CHECK_EXIT_CODE, result.stdout
    assert last_line.startswith("The GPU self-check failed: on the stand-in card"), result.stdout
    assert cause in last_line
    assert "Serving at" not in result.stdout
    assert ("Traceback" in result.stdout) == (fault == RAISES)
