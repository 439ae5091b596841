"""Finds a model's config and weights among its files, and sums them up as facts."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelfleet.agents.inspection.files import Folder, ModelFiles
from modelfleet.agents.inspection.gguf_header import choose_shards, gguf_facts
from modelfleet.agents.inspection.purpose import has_pooling, with_purpose
from modelfleet.agents.inspection.safetensors_header import read_tensors
from modelfleet.api.base import Json
from modelfleet.api.source import HubSource, parse_source
from modelfleet.model.config import facts_from_config
from modelfleet.model.facts import ModelFacts, UnsupportedModel
from modelfleet.model.report import Failure, InspectionError, Report
from modelfleet.model.tensors import Tensor, with_tensors

_MOST_JSON_BYTES = 64 << 20
_TOKENIZER_BYTES = 32 << 20
_HEADERS_SECONDS = 45
_PARALLEL_READS = 8
_INDEX = "model.safetensors.index.json"
# Configs, tokenizers and code; and sentence-transformers' modules, whose folders are numbered.
_COMPANION = re.compile(
    r"(additional_chat_templates/)?[^/]+\.(json|txt|model(\.v\d+)?|jinja|tiktoken|py)"
    r"|\d+_\w+/[^/]+\.(json|safetensors|bin)"
)


def inspect_model(model: str, revision: str | None = None, draft: str | None = None) -> Report:
    """Read a model and its draft model, and report their facts or the failure.

    Each is a hub id, or a path that begins with `/` or `.`.
    """
    try:
        facts = read_model(model, revision)
        return Report(facts=facts.model_copy(update={"draft": read_model(draft) if draft else None}))
    except InspectionError as error:
        return Report(failure=Failure(reason=error.reason, message=error.message))


def read_model(model: str, revision: str | None = None) -> ModelFacts:
    files, quant = _open(model, revision)
    try:
        weights = _weight_files(files)
        if quant or (not weights and any(file.endswith(".gguf") for file in files.sizes)):
            facts = _read_gguf(files, quant)
        else:
            facts = _read_checkpoint(files, weights)
    except UnsupportedModel as error:
        message = f"{files.name} can't be served: {error}. Name a language model."
        raise InspectionError("ModelUnsupported", message) from error
    return facts.model_copy(update={"commit": files.commit})


def _open(model: str, revision: str | None) -> tuple[ModelFiles, str | None]:
    if model.startswith(("/", ".")):
        return Folder(Path(model)), None
    source = parse_source(model, revision)
    if not isinstance(source, HubSource):
        message = (
            f"{model} is on a claim, which only a pod can read. Pass its config.json with --model-config."
        )
        raise InspectionError("ModelUnreadable", message)
    repo, _, quant = source.repo.partition(":")
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return _cached(repo, source.revision), quant or None

    from modelfleet.agents.inspection.hub import HubRepository  # Its client is slow to import.

    return HubRepository(repo, source.revision), quant or None


def _cached(repo: str, revision: str) -> Folder:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        message = f"HF_HUB_OFFLINE is set, and {repo} is not in the cache under HF_HOME. Download it there."
        raise InspectionError("ModelNotFound", message)
    return Folder(Path(config).parent, commit=Path(config).parent.name)


def _read_gguf(files: ModelFiles, quant: str | None) -> ModelFacts:
    shards = choose_shards(files, quant)
    try:
        return gguf_facts(files, shards)
    except UnsupportedModel:
        raise
    except ValueError as error:
        raise _damaged(files, shards[0], str(error)) from error


def checkpoint_files(files: ModelFiles) -> list[str]:
    """List the files of a repository that an engine needs."""
    weights = _weight_files(files)
    if not weights:
        raise InspectionError("ModelUnsupported", f"{files.name} has no safetensors or PyTorch weights.")
    return sorted({*(_indexed(files) or weights), *_companions(files)})


def _companions(files: ModelFiles) -> list[str]:
    # With a params.json, vLLM would look for Mistral's own copy of the weights.
    return [file for file in files.sizes if _COMPANION.fullmatch(file) and file != "params.json"]


def _weight_files(files: ModelFiles) -> list[str]:
    """List one copy of the weights. A repository may hold several, in other formats and folders."""
    top = sorted(file for file in files.sizes if "/" not in file)
    for pattern in (r"model[-.].*safetensors", r"(?!adapter).*\.safetensors", r"pytorch_model.*\.bin"):
        if found := [file for file in top if re.fullmatch(pattern, file)]:
            return found
    return []


def _read_checkpoint(files: ModelFiles, weights: list[str]) -> ModelFacts:
    if "config.json" not in files.sizes:
        adapter = "adapter_config.json" in files.sizes
        fix = (
            "It is an adapter: merge it into its base model"
            if adapter
            else "Name the folder or repository that has it"
        )
        raise InspectionError("ModelUnsupported", f"{files.name} has no config.json. {fix}.")
    config = _read_json(files, "config.json")
    if "hf_quant_config.json" in files.sizes and not config.get("quantization_config"):
        config["quantization_config"] = _read_json(files, "hf_quant_config.json").get("quantization")
    facts = with_purpose(facts_from_config(config, "embed" if has_pooling(files) else None), files)
    if not weights:
        return facts  # A mirror may list no more than it was asked for.

    tensors = None
    is_safetensors = weights[0].endswith(".safetensors")
    if is_safetensors:
        try:
            weights = _indexed(files) or weights
            tensors = _read_headers(files, weights)
        except InspectionError as error:
            # A hub that won't serve the headers leaves the config, which is nearly as good.
            if isinstance(files, Folder) or error.reason == "ModelAccessDenied":
                raise
    own: Json = {"file_format": "safetensors" if is_safetensors else "pytorch"}
    if all(map(files.sizes.get, weights)):
        own["download_bytes"] = sum(files.sizes[file] or 0 for file in (*weights, *_companions(files)))
    elif tensors:
        # A mirror may list no sizes, and a config need not say that its files are float32.
        stored = sum(tensor.stored_bytes for tensor in tensors)
        own["download_bytes"] = max(facts.download_bytes, stored + _TOKENIZER_BYTES)
    facts = facts.model_copy(update=own)
    return with_tensors(facts, tensors) if tensors else facts


def _indexed(files: ModelFiles) -> list[str]:
    if _INDEX not in files.sizes:
        return []
    weight_map = _read_json(files, _INDEX).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if missing := [shard for shard in shards if shard not in files.sizes]:
        raise _damaged(files, missing[0][:100], "it is in the index, but missing")
    return shards


def _read_headers(files: ModelFiles, shards: list[str]) -> list[Tensor]:
    deadline = time.monotonic() + _HEADERS_SECONDS

    def read(shard: str) -> list[Tensor]:
        if time.monotonic() > deadline and not isinstance(files, Folder):
            raise InspectionError("HubUnreachable", "The headers take too long to read.")
        try:
            return read_tensors(files, shard)
        except ValueError as error:
            raise _damaged(files, shard, str(error)) from error

    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        by_name = {tensor.name: tensor for tensors in pool.map(read, shards) for tensor in tensors}
    return list(by_name.values())


def _read_json(files: ModelFiles, file: str) -> Json:
    try:
        value = json.loads(files.read(file, 0, min(files.sizes[file] or _MOST_JSON_BYTES, _MOST_JSON_BYTES)))
    except (ValueError, RecursionError) as error:
        raise _damaged(files, file, "it is not JSON") from error
    if not isinstance(value, dict):
        raise _damaged(files, file, "it is not a JSON object")
    return value


def _damaged(files: ModelFiles, file: str, fault: str) -> InspectionError:
    return InspectionError(
        "ModelUnreadable", f"{file} of {files.name} can't be used: {fault}. Copy it again."
    )
