"""Reads how a checkpoint is meant to be used, from sentence-transformers' files and the chat template."""

import json
from typing import Any

from modelfleet.agents.inspection.files import ModelFiles
from modelfleet.model.chat_style import style_of_template
from modelfleet.model.facts import ModelFacts
from modelfleet.model.report import InspectionError

_MOST_BYTES = 16 << 20


def has_pooling(files: ModelFiles) -> bool:
    modules = _json(files, "modules.json")
    return isinstance(modules, list) and any(
        isinstance(module, dict) and str(module.get("type")).endswith(".Pooling") for module in modules
    )


def with_purpose(model: ModelFacts, files: ModelFiles) -> ModelFacts:
    if model.task != "generate":
        # vLLM refuses a longer context than the one that the model was tuned for.
        longest = _field(files, "sentence_bert_config.json", "max_seq_length")
        if type(longest) is int and 0 < longest < (model.context_tokens or 2**31):
            return model.model_copy(update={"context_tokens": longest})
        return model
    if "chat_template.jinja" in files.sizes:
        template = _text(files, "chat_template.jinja")
    else:
        template = _field(files, "tokenizer_config.json", "chat_template")
    if isinstance(template, list):
        template = " ".join(str(each.get("template")) for each in template if isinstance(each, dict))
    if not template or not isinstance(template, str):
        return model
    return model.model_copy(update={"chat": style_of_template(template)})


def _field(files: ModelFiles, file: str, key: str) -> Any:
    content = _json(files, file)
    return content.get(key) if isinstance(content, dict) else None


def _json(files: ModelFiles, file: str) -> Any:
    try:
        return json.loads(_text(files, file))
    except (ValueError, RecursionError):
        return None  # It is for the engine to refuse a damaged file.


def _text(files: ModelFiles, file: str) -> str:
    if file not in files.sizes:
        return ""
    try:
        return files.read(file, 0, min(files.sizes[file] or _MOST_BYTES, _MOST_BYTES)).decode(
            errors="replace"
        )
    except InspectionError as error:
        if error.reason == "ModelUnreadable":
            return ""
        raise
