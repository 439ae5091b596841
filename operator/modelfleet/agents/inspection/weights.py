"""Chooses one whole copy of a checkpoint's weights, and the other files that an engine needs with it."""

import json
import re

from modelfleet.agents.inspection.files import Folder, ModelFiles
from modelfleet.agents.inspection.safetensors_header import read_tensors
from modelfleet.api.base import Json
from modelfleet.model.report import InspectionError

MISTRAL_CONFIG = "params.json"
_MOST_JSON_BYTES = 64 << 20
_MOST_NAMED = 6
_MOST_COMPARED = 16
_INDEX = "model.safetensors.index.json"
_MISTRAL_INDEX = "consolidated.safetensors.index.json"
_MISTRAL_WEIGHTS = r"consolidated.*\.safetensors"
_USUAL_WEIGHTS = r"model[-.].*safetensors"
_SHARD = re.compile(r"-(\d+)-of-(\d+)(?=\.\w+$)")
# Configs, tokenizers and code; and sentence-transformers' modules, whose folders are numbered.
_COMPANION = re.compile(
    r"(additional_chat_templates/)?[^/]+\.(json|txt|model(\.v\d+)?|jinja|tiktoken|py)"
    r"|\d+_\w+/[^/]+\.(json|safetensors|bin)"
)


def has_mistral_files(files: ModelFiles) -> bool:
    return MISTRAL_CONFIG in files.sizes and bool(_matching(files, _MISTRAL_WEIGHTS))


def is_only_mistral(files: ModelFiles) -> bool:
    """Return True if the model is in Mistral's own format, and not in Hugging Face's as well."""
    has_usual = "config.json" in files.sizes and _matching(files, rf"{_USUAL_WEIGHTS}|pytorch_model.*\.bin")
    return has_mistral_files(files) and not has_usual


def weight_files(files: ModelFiles, mistral: bool = False) -> list[str]:
    """List the files that hold weights in the best format that there is. They may be several copies."""
    patterns = (_USUAL_WEIGHTS, r"(?!adapter).*\.safetensors", r"pytorch_model.*\.bin")
    found = (_matching(files, pattern) for pattern in ((_MISTRAL_WEIGHTS,) if mistral else patterns))
    return next(filter(None, found), [])


def checkpoint_files(files: ModelFiles, mistral: bool = False) -> list[str]:
    """List the files of a repository that an engine needs, in Mistral's own format or Hugging Face's."""
    if not weight_files(files, mistral):
        kinds = "consolidated.safetensors" if mistral else "safetensors or PyTorch weights"
        raise InspectionError("ModelUnsupported", f"{files.name} has no {kinds}.")
    weights, companions = choose_copy(files, mistral)
    return sorted({*weights, *companions})


def choose_copy(files: ModelFiles, mistral: bool = False) -> tuple[list[str], list[str]]:
    """Return one whole copy of the weights, and the files that go with it.

    An index that names files which are not there is left out, so that the engine takes the weights that are.
    """
    index = _MISTRAL_INDEX if mistral else _INDEX
    # With a params.json, vLLM would look for Mistral's own copy of the weights.
    unwanted = {_INDEX} if mistral else {MISTRAL_CONFIG}
    found = weight_files(files, mistral)
    weights = _indexed(files, index) if found[0].endswith(".safetensors") else []
    missing = next((shard[:100] for shard in weights if shard not in files.sizes), None)
    if missing and (set(weights) & set(found) or not whole_sets(found)):
        raise damaged(files, missing, "it is in the index, but missing")
    if missing and isinstance(files, Folder):
        # The engine will see this folder as it is.
        message = f"{index} of {files.name} names {missing}, which is not there. Delete that index."
        raise InspectionError("ModelUnreadable", message)
    if missing or not weights:
        weights, unwanted = _one_copy(files, found), unwanted | {index}
    return weights, [file for file in files.sizes if _COMPANION.fullmatch(file) and file not in unwanted]


def _matching(files: ModelFiles, pattern: str) -> list[str]:
    return sorted(file for file in files.sizes if "/" not in file and re.fullmatch(pattern, file))


def _indexed(files: ModelFiles, index: str) -> list[str]:
    weight_map = read_json(files, index).get("weight_map") if index in files.sizes else None
    return sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []


def whole_sets(names: list[str]) -> dict[str, list[str]]:
    """Group files such as `model-00001-of-00002.safetensors` into sets, and drop any that lacks a shard.

    Each set's key is its first file. A file that is not a shard is a set of its own.
    """
    sets: dict[tuple[str, int], list[str]] = {}
    for name in sorted(names):
        shard = _SHARD.search(name)
        sets.setdefault((_SHARD.sub("", name), int(shard[2]) if shard else 0), []).append(name)
    return {shards[0]: shards for (_, count), shards in sets.items() if len(shards) >= count}


def _one_copy(files: ModelFiles, found: list[str]) -> list[str]:
    """Choose among weights that no index lists."""
    sets = whole_sets(found)
    if not sets:
        raise damaged(files, found[0][:100], "some of the shards that go with it are missing")
    every = [file for shards in sets.values() for file in shards]
    if not 1 < len(sets) <= _MOST_COMPARED or not found[0].endswith(".safetensors"):
        return every
    try:
        tensors = {first: {tensor.name for tensor in read_tensors(files, first)} for first in sets}
    except ValueError as error:
        raise InspectionError("ModelUnreadable", f"Weights of {files.name} are damaged: {error}.") from error
    repeats = [a for a in sets if any(a != b and tensors[a] & tensors[b] for b in sets)]
    # Of several copies, transformers loads this one. Files that share no tensor are parts of one model.
    plain = [first for first in repeats if _SHARD.sub("", first) == "model.safetensors"]
    chosen = [first for first in plain if first == "model.safetensors"] or plain
    if repeats and len(chosen) != 1:
        raise InspectionError(
            "ModelUnreadable",
            f"{files.name} has several copies of the weights ({', '.join(repeats[:_MOST_NAMED])}), and no "
            "index says which to load. Keep one of them.",
        )
    return [
        file for first, shards in sets.items() if first in chosen or first not in repeats for file in shards
    ]


def read_json(files: ModelFiles, file: str) -> Json:
    try:
        value = json.loads(files.read(file, 0, min(files.sizes[file] or _MOST_JSON_BYTES, _MOST_JSON_BYTES)))
    except (ValueError, RecursionError) as error:
        raise damaged(files, file, "it is not JSON") from error
    if not isinstance(value, dict):
        raise damaged(files, file, "it is not a JSON object")
    return value


def damaged(files: ModelFiles, file: str, fault: str) -> InspectionError:
    return InspectionError(
        "ModelUnreadable", f"{file} of {files.name} can't be used: {fault}. Copy it again."
    )
