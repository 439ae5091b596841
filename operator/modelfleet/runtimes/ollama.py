"""Ollama. It starts with no model and exports no metrics: a sidecar loads one, and the gateway counts."""

import math

from modelfleet.api.base import Json
from modelfleet.runtimes.base import (
    FIXED_PORT,
    PORT,
    Launch,
    MetricNames,
    Probes,
    Runtime,
    SidecarNeeds,
    each_of,
)
from modelfleet.sizing.runtime_profiles import OLLAMA

_MODELS = "/tmp/ollama"
_ALL_LAYERS = 999
# It can't read a GGUF file's Jinja template, and knows few of them by sight. These are Go templates.
_TEMPLATES = {
    "chatml": "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n",
    "llama3": "{{ range .Messages }}<|start_header_id|>{{ .Role }}<|end_header_id|>\n\n"
    "{{ .Content }}<|eot_id|>{{ end }}<|start_header_id|>assistant<|end_header_id|>\n\n",
    "gemma": '{{ range .Messages }}<start_of_turn>{{ if eq .Role "assistant" }}model{{ else }}user{{ end }}\n'
    "{{ .Content }}<end_of_turn>\n{{ end }}<start_of_turn>model\n",
    "mistral": '{{ range .Messages }}{{ if eq .Role "assistant" }}{{ .Content }}</s>'
    "{{ else }}[INST] {{ .Content }}[/INST]{{ end }}{{ end }}",
}
# Its own code for ChatML with tools, by the style of the calls and whether the model reasons.
_BUILT_IN = {
    ("hermes", False): "qwen3-vl-instruct",
    ("hermes", True): "qwen3-vl-thinking",
    ("qwen3-coder", False): "qwen3-coder",
    ("qwen3-coder", True): "qwen3.5",
}


def _environment(launch: Launch) -> dict[str, str]:
    found = {
        "OLLAMA_HOST": f"0.0.0.0:{PORT}",
        "OLLAMA_MODELS": _MODELS,
        "OLLAMA_CONTEXT_LENGTH": str(launch.shape.max_model_len),
        "OLLAMA_NUM_PARALLEL": str(launch.shape.max_num_seqs),
        "OLLAMA_KEEP_ALIVE": "-1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "OLLAMA_LOAD_TIMEOUT": "1h",
        # It would prune the blob that the sidecar links, if that came first.
        "OLLAMA_NOPRUNE": "1",
        "OLLAMA_NO_CLOUD": "1",
    }
    if launch.deployment.gpus > 1:
        found["OLLAMA_SCHED_SPREAD"] = "1"
    if launch.engine.kv_cache_dtype == "int8":
        found["OLLAMA_KV_CACHE_TYPE"] = "q8_0"
    # The plan has no room for attention's scores, and a quantised cache needs it too.
    return found | {"OLLAMA_FLASH_ATTENTION": "1"}


def _chat_format(launch: Launch) -> Json | None:
    """Empty if Ollama must recognise the template itself, and None for a model that has none."""
    if not (chat := launch.facts.chat):
        return None
    if chat.turns == "chatml" and (name := _BUILT_IN.get((chat.tools or "", bool(chat.reasoning)))):
        return {"renderer": name, "parser": name}
    return {"template": _TEMPLATES[chat.turns]} if chat.turns in _TEMPLATES else {}


def _model(launch: Launch) -> Json:
    shape = launch.shape
    return {
        "name": launch.served_name,
        "file": launch.model_path,
        "blobs": f"{_MODELS}/blobs",
        "chat": _chat_format(launch),
        "embeds": not launch.generates,
        "parameters": {
            "num_ctx": shape.max_model_len,
            "num_batch": shape.max_num_batched_tokens,
            "num_thread": math.ceil(shape.cpu_cores),
            "num_gpu": _ALL_LAYERS if shape.gpu else 0,
        },
    }


RUNTIME = Runtime(
    name="ollama",
    profile=OLLAMA,
    default_image=lambda _: "ollama/ollama:0.24.0",
    arguments=lambda _: ["serve"],
    planned_flags={},
    takes_flags=False,
    environment=_environment,
    planned_variables=each_of(
        {
            "OLLAMA_HOST": FIXED_PORT,
            "OLLAMA_MODELS": "use modelCache",
            "OLLAMA_CONTEXT_LENGTH": "use engine.maxModelLen",
            "OLLAMA_NUM_PARALLEL": "use engine.maxNumSeqs",
            "OLLAMA_KV_CACHE_TYPE": "use engine.kvCacheDtype",
            "OLLAMA_GPU_OVERHEAD": "use engine.gpuMemoryUtilization",
            "OLLAMA_KEEP_ALIVE": "use autoscaling.minReplicas: 0 to free an idle model's memory",
        }
    ),
    probes=lambda _: Probes("/", "/", "/"),
    attendance=SidecarNeeds(model_to_load=_model),
    # That it answers is all that a scrape learns.
    metrics_path="/",
    metrics=MetricNames(),
    longest_name=80,
)
