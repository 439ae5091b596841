"""llama.cpp's server."""

import math

from modelfleet.runtimes.base import (
    FIXED_NAME,
    FIXED_PORT,
    PORT,
    Launch,
    MetricNames,
    Runtime,
    SidecarNeeds,
    each_of,
)
from modelfleet.sizing.runtime_profiles import LLAMACPP

_IMAGE = "ghcr.io/ggml-org/llama.cpp"
_BUILD = "b9282"


def _arguments(launch: Launch) -> list[str]:
    shape, engine = launch.shape, launch.engine
    values: dict[str, object] = {
        "--model": launch.model_path,
        "--alias": launch.served_name,
        "--host": "0.0.0.0",
        "--port": PORT,
        "--ctx-size": shape.max_model_len * shape.max_num_seqs,
        "--parallel": shape.max_num_seqs,
        "--batch-size": shape.max_num_batched_tokens,
        "--ubatch-size": LLAMACPP.micro_batch_tokens(launch.facts, shape.max_num_batched_tokens),
        "--threads": math.ceil(shape.cpu_cores),
        "--gpu-layers": "all" if shape.gpu else 0,
        "--fit": "off",
        # It would keep up to 8 GiB of old prompts in the host's memory.
        "--cache-ram": 0,
    }
    # Its Jinja templates bring their own tool-call and reasoning parsers.
    switches = ["--no-kv-unified", "--jinja", "--metrics", "--offline", "--no-webui", "--no-slots"]
    if not shape.gpu:
        values["--ctx-checkpoints"] = (
            0  # Copies of each slot's window, which the memory limit has no room for.
        )
    elif shape.gpu.resource.startswith("nvidia.com/") and not engine.image:
        # Unless its devices are named, it runs on the CPU when the driver is missing.
        values["--device"] = ",".join(f"CUDA{index}" for index in range(shape.gpu.count))
    if engine.kv_cache_dtype == "int8":
        values |= {"--cache-type-k": "q8_0", "--cache-type-v": "q8_0", "--flash-attn": "on"}
    if engine.prefix_caching is False:
        switches.append("--no-cache-prompt")
    if not launch.generates:
        switches.append("--embeddings" if launch.facts.task == "embed" else "--reranking")
    values |= _speculation(launch)
    return [*(str(part) for pair in values.items() for part in pair), *switches]


def _speculation(launch: Launch) -> dict[str, object]:
    speculative = launch.engine.speculative
    if not speculative:
        return {}
    if not launch.draft_path:
        # It ignores a match that is longer than the guess.
        lengths = {"--spec-ngram-simple-size-n": min(3, speculative.tokens)}
        return {"--spec-type": "ngram-simple", **lengths, "--spec-ngram-simple-size-m": speculative.tokens}
    return {
        "--spec-type": "draft-simple",
        "--spec-draft-model": launch.draft_path,
        "--spec-draft-n-max": speculative.tokens,
        "--spec-draft-ngl": "all" if launch.shape.gpu else 0,
    }


RUNTIME = Runtime(
    name="llamacpp",
    profile=LLAMACPP,
    default_image=lambda _: f"{_IMAGE}:server-cuda-{_BUILD}",
    default_cpu_image=lambda _: f"{_IMAGE}:server-{_BUILD}",
    arguments=_arguments,
    planned_flags=each_of(
        {
            "-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo": "use model",
            "-hft --hf-token": "use tokenSecretRef",
            "-a --alias": FIXED_NAME,
            "--host --port --api-prefix --ssl-key-file --ssl-cert-file": f"{FIXED_PORT}, in plain HTTP",
            "--api-key --api-key-file": "it would lock the metrics too, so give the gateway keys",
            "-c --ctx-size -kvu --kv-unified": "use engine.maxModelLen",
            "-np --parallel": "use engine.maxNumSeqs",
            "-b --batch-size -ub --ubatch-size": "use engine.maxNumBatchedTokens",
            "-ngl --gpu-layers --n-gpu-layers -dev --device -ts --tensor-split -sm --split-mode -fit --fit": (
                "use hardware"
            ),
            "-ctk --cache-type-k -ctv --cache-type-v": "use engine.kvCacheDtype",
            "--cache-prompt --no-cache-prompt": "use engine.prefixCaching",
            "--spec-type -md --model-draft --spec-draft-model --spec-draft-n-max": "use engine.speculative",
        }
    ),
    planned_variables={"LLAMA_API_KEY": "it would lock the metrics too, so give the gateway keys"},
    # It cuts its streams on SIGTERM.
    attendance=SidecarNeeds(),
    metrics=MetricNames(
        waiting=("llamacpp:requests_deferred",),
        running=("llamacpp:requests_processing",),
        kv_utilization=("llamacpp:kv_cache_usage_ratio",),  # Only in builds before mid-2025.
        prompt_tokens=("llamacpp:prompt_tokens_total",),
        generated_tokens=("llamacpp:tokens_predicted_total",),
    ),
)
