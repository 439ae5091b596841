"""Chooses among a repository's GGUF files: the model that a name means, and its vision projector."""

import re
from posixpath import basename, dirname

from modelfleet.agents.inspection.files import ModelFiles
from modelfleet.agents.inspection.gguf_header import read_metadata
from modelfleet.agents.inspection.weights import damaged, whole_sets
from modelfleet.api.base import Json
from modelfleet.api.source import DEFAULT_QUANT
from modelfleet.model.facts import ModelFacts
from modelfleet.model.report import InspectionError

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_MOST_HEADERS = 6
_MOST_NAMED = 24
# Projectors, and heads that only guess tokens for another model.
_NOT_A_MODEL = re.compile(r"clip|eagle3?|dflash|.*[-_](assistant|mtp)")
_PROJECTOR_TYPES = ("f16", "bf16", "q8_0", "f32")


def choose_shards(files: ModelFiles, quant: str | None) -> list[str]:
    """Return the files of the GGUF model that `quant` names, by its quantisation or its file's name.

    Without `quant`, take the default quantisation, or else the only model there is. Where that could mean
    several files, their headers decide. If they don't, the user must.
    """
    listed = [file for file in files.sizes if file.endswith(".gguf") and not _is_projector(file)]
    models = whole_sets(listed)
    if quant in models:
        return models[quant]
    wanted = (quant or DEFAULT_QUANT).removesuffix(".gguf")
    ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
    named = [first for first in models if ending.search(_SHARD.sub("", first))]
    cut = (file for file in listed if file == quant or ending.search(_SHARD.sub("", file)))
    if not named and (partial := next(cut, None)):
        raise damaged(files, partial[:100], "some of the shards that go with it are missing")
    meant = _distinct(named or ([] if quant else list(models)))
    if 1 < len(meant) <= _MOST_HEADERS:
        meant = [first for first in meant if _is_language_model(_metadata(files, first))]
    if len(meant) == 1:
        return models[meant[0]]
    if meant and named:
        raise InspectionError(
            "ModelNotFound",
            f"{files.name} has several GGUF models for {wanted}. End the model's name with a colon and one "
            f"of them: {', '.join(meant[:_MOST_HEADERS])}.",
        )
    have = dict.fromkeys(re.split(r"[-.]", _SHARD.sub("", first))[-2] for first in models)
    raise InspectionError(
        "ModelNotFound",
        f"{files.name} has no GGUF file for {quant or DEFAULT_QUANT}. End the model's name with a colon and "
        f"one that it has: {', '.join(list(have)[:_MOST_NAMED]) or 'none'}.",
    )


def _distinct(firsts: list[str]) -> list[str]:
    """Count as one model a file, its split copy and Unsloth's `UD-` variant, and keep the plainest."""
    distinct: dict[str, str] = {}
    for first in sorted(firsts, key=lambda file: ("-UD-" in file, len(file))):
        name = _SHARD.sub("", first).replace("-UD-", "-")
        folder, file = dirname(name).removeprefix("UD-"), basename(name)
        # Shards are often kept in a folder that is named for their quantisation.
        distinct.setdefault(file if file.endswith(f"{folder}.gguf") else name, first)
    return list(distinct.values())


def _is_projector(file: str) -> bool:
    return "mmproj" in basename(file).lower()


def _metadata(files: ModelFiles, file: str) -> Json:
    try:
        return read_metadata(files, file)
    except ValueError:
        return {}


def _is_language_model(metadata: Json) -> bool:
    kind = metadata.get("general.architecture")
    is_model = metadata.get("general.type", "model") == "model"
    return is_model and isinstance(kind, str) and not _NOT_A_MODEL.fullmatch(kind)


def with_projector(model: ModelFacts, files: ModelFiles) -> ModelFacts:
    """Add the projector that lets a GGUF model read images, if the files have one of the model's width."""
    folder = dirname(model.gguf_file or "")

    def order(file: str) -> tuple[bool, int, str]:
        words = re.split(r"[-./]", file.lower())
        kinds = (place for place, kind in enumerate(_PROJECTOR_TYPES) if kind in words)
        return dirname(file) != folder, next(kinds, len(_PROJECTOR_TYPES)), file

    found = sorted(
        (file for file in files.sizes if file.endswith(".gguf") and _is_projector(file)), key=order
    )
    for file in found[:_MOST_HEADERS] if model.task == "generate" else ():
        width = _metadata(files, file).get("clip.vision.projection_dim") if _has_other_models(files) else None
        if width in (None, 0, model.hidden_size):
            size = files.sizes[file] or 0
            return model.model_copy(
                update={
                    "vision": True,
                    "projector_file": file,
                    "download_bytes": model.download_bytes + size,
                    "weights_bytes": model.weights_bytes.model_copy(update={"encoder": size}),
                }
            )
    return model


def _has_other_models(files: ModelFiles) -> bool:
    """Return True if the GGUF files differ in more than their quantisation."""
    quant = re.compile(
        r"[-._](UD-)?(I?T?Q\d\w*|B?F(16|32)|MXFP4\w*)?(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE
    )
    names = (basename(file) for file in files.sizes if file.endswith(".gguf") and not _is_projector(file))
    return len({quant.sub("", name) for name in names if "imatrix" not in name}) > 1
