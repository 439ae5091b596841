"""Reads a service's model facts from the files that the user names, or else from the hub."""

import json
import sys
from pathlib import Path

from modelfleet.api.base import Json
from modelfleet.api.spec import Spec
from modelfleet.cli.documents import decode_text
from modelfleet.model.checkpoint import checkpoint_facts
from modelfleet.model.facts import ModelFacts, UnsupportedModel
from modelfleet.model.report import InspectionError

_MOST_CONFIG_BYTES = 64 << 20


def read_facts(spec: Spec, model_config: Path | None, draft_config: Path | None = None) -> ModelFacts:
    """Return the facts of the model and of its draft model, if any. Exit if either can't be read."""
    facts = _read(spec.model, spec.revision, model_config, "--model-config")
    if draft := spec.engine.speculative and spec.engine.speculative.model:
        return facts.model_copy(update={"draft": _read(draft, None, draft_config, "--draft-config")})
    return facts


def _read(model: str, revision: str | None, local: Path | None, option: str) -> ModelFacts:
    if local and not (local.is_dir() or local.suffix == ".gguf"):
        return _read_config(local, model)
    if local is None and model.startswith("pvc://"):
        sys.exit(f"modelfleet: only a pod can read {model}. Pass its config.json with {option}.")

    from modelfleet.agents.inspection.model import read_model

    try:
        return read_model(str(local.absolute())) if local else read_model(model, revision)
    except InspectionError as error:
        instead = f" Or pass its config.json with {option}." * (
            local is None and error.reason != "ModelUnsupported"
        )
        sys.exit(f"modelfleet: {error.message}{instead}")


def _read_config(path: Path, model: str) -> ModelFacts:
    config = _read_object(path)
    # ModelOpt may describe its quantisation only in this file.
    packing = path.with_name("hf_quant_config.json")
    if path.name == "config.json" and packing.exists() and not config.get("quantization_config"):
        config["quantization_config"] = _read_object(packing).get("quantization")
    try:
        return checkpoint_facts(config, model)
    except UnsupportedModel as error:
        sys.exit(f"modelfleet: the model of {path} can't be sized: {error}.")


def _read_object(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            config = json.loads(decode_text(file.read(_MOST_CONFIG_BYTES)))
    except OSError as error:
        sys.exit(f"modelfleet: cannot read {path}: {error.strerror}")
    except (ValueError, RecursionError) as error:
        sys.exit(f"modelfleet: {path} is not a model's config.json: {error}")
    if not isinstance(config, dict):
        sys.exit(f"modelfleet: {path} is not a model's config.json: it holds no JSON object")
    return config
