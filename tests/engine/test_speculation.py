"""Drafts and cache hits change how fast the output comes, and nothing else."""

import json
from contextlib import closing

import numpy as np
import pytest

from modelfleet_engine.cli import parse_settings
from modelfleet_engine.loading import load_model
from modelfleet_engine.scheduling.request import Request, SamplingParams
from modelfleet_engine.spec.errors import StartupError
from tests.engine.models import save_tiny_llama
from tests.engine.servers import serving

PROMPT = np.random.default_rng(0).integers(0, 259, 20).tolist() * 3


@pytest.fixture(scope="module")
def other_llama(tmp_path_factory):
    """A poor draft, with a smaller vocabulary than its target's."""
    folder = tmp_path_factory.mktemp("draft")
    save_tiny_llama(folder, num_hidden_layers=1, vocab_size=257)
    return folder


def speculating(**config):
    return f"--speculative-config={json.dumps({'num_speculative_tokens': 3} | config)}"


def generate(folder, *flags):
    """Each request's tokens and logprobs, and counts of what the scheduler did."""
    requests = [
        Request(
            token_ids=PROMPT[: 30 + 4 * n],
            max_tokens=70,
            sampling=SamplingParams(temperature=n % 2 / 2, seed=n, logprobs=0, presence_penalty=n == 7),
        )
        for n in range(8)
    ]
    model = load_model(parse_settings([str(folder), "--threads=1", "--kv-cache-dtype=float32", *flags]))
    counts, logprobs = dict.fromkeys(("guessed", "held", "preempted"), 0), {r: [] for r in requests}
    with closing(model.backend):
        for request in requests:
            model.scheduler.add(request)
        while model.scheduler.has_work:
            plan = model.scheduler.plan()
            counts["guessed"] += sum(chunk.draft_tokens for chunk in plan.chunks)
            counts["preempted"] += len(plan.preempted)
            for output in model.scheduler.account(plan, model.backend.step(plan.chunks)):
                counts["held"] += len(output.token_ids) - 1
                logprobs[output.request] += [item.chosen for item in output.logprobs]
    counts["cached"] = sum(request.cached_tokens for request in requests)
    return [request.token_ids for request in requests], np.array(list(logprobs.values())), counts


@pytest.fixture(scope="module")
def alone(tiny_llama, backend_flags):
    return generate(tiny_llama, "--max-num-seqs=1", "--no-enable-prefix-caching", *backend_flags)


@pytest.mark.parametrize("method", ["none", "ngram", "poor draft"])
def test_output_is_the_same_alone_and_with_batching_hits_preemption_and_drafts(
    tiny_llama, other_llama, backend_flags, alone, method
):
    flags = {
        "none": [],
        "ngram": [speculating(method="ngram", prompt_lookup_min=1)],
        "poor draft": [speculating(model=str(other_llama))],
    }[method]
    crowded = [f"--kv-cache-memory-bytes={24 * 16 * 512}", "--max-num-batched-tokens=40"]
    token_ids, logprobs, counts = generate(tiny_llama, *crowded, *flags, *backend_flags)
    assert token_ids == alone[0]
    np.testing.assert_allclose(logprobs, alone[1], atol=1e-4)
    assert counts["cached"] > 0
    assert counts["preempted"] > 0
    assert counts["guessed"] > counts["held"] > 0 or method == "none"


def test_a_model_that_drafts_for_itself_is_always_right(tiny_llama, backend_flags):
    """It would not be if the draft's cache missed a token, after a full run of guesses or a prefix hit."""
    with serving(tiny_llama, speculating(model=str(tiny_llama)), *backend_flags) as server:
        options = {"model": "test", "temperature": 0, "max_tokens": 61, "extra_body": {"ignore_eos": True}}
        first = server.client.completions.create(prompt=PROMPT, **options)
        chunks = server.client.completions.create(prompt=PROMPT, stream=True, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks) == first.choices[0].text
        counts = [
            server.metric(f"spec_decode_num_{name}_total") for name in ("draft_tokens", "accepted_tokens")
        ]
        assert counts == [90, 90]
        assert server.metric("generation_tokens_total") == 122


def test_a_draft_with_other_tokens_is_refused(tiny_llama, tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_text((tiny_llama / name).read_text().replace('"!"', '"!!"'))
    with pytest.raises(StartupError, match="different vocabulary"):
        load_model(parse_settings([str(tiny_llama), speculating(model=str(tmp_path))]))


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--speculative-config=ngram", "must be JSON"),
        ('--speculative-config={"method": "ngram"}', "num_speculative_tokens is required"),
        (speculating(method="eagle"), "must be ngram or draft_model"),
        (speculating(method="draft_model"), "model is required"),
        (speculating(method="ngram", model="x"), "model is not supported"),
        (speculating(method="ngram", num_speculative_tokens=0), "from 1 to 64"),
        (speculating(method="ngram", prompt_lookup_min=3, prompt_lookup_max=2), "must not be more"),
    ],
)
def test_a_bad_speculative_config_is_refused(flag, words, capsys):
    with pytest.raises(SystemExit):
        parse_settings(["model", flag])
    assert words in capsys.readouterr().err
