"""Where a model's files are: the forms that `spec.model` takes."""

import re
from dataclasses import dataclass
from typing import Annotated

from modelfleet.api.units import formatted

DEFAULT_QUANT = "Q4_K_M"
"""The quantisation to load from a GGUF repository that has several."""

_PART = r"[A-Za-z0-9_][A-Za-z0-9._-]*"
_HUB_ID = rf"({_PART}(?:/{_PART})?(?::{_PART})?)"
_HUB_URL = rf"https://(?:huggingface[.]co|hf[.]co)/({_PART}(?:/{_PART})?)(?:/(?:tree|blob)/({_PART})(?:/[^?#]*)?)?/?(?:[?#].*)?"
# No part of the path may be `.` or `..`.
_CLAIM = r"pvc://([a-z0-9][a-z0-9.-]*)((?:/[.]?[A-Za-z0-9_-][A-Za-z0-9._+@=-]*)*)/?"

ModelName = Annotated[
    str,
    *formatted(
        f"^(?:{_HUB_ID}|{_HUB_URL}|{_CLAIM})$",
        "must be a hub id such as Qwen/Qwen3-8B, or pvc://claim/path; other schemes are not supported",
        512,
    ),
]


@dataclass(frozen=True)
class HubSource:
    repo: str
    """The hub id. For GGUF it may end in `:QUANT`."""
    revision: str


@dataclass(frozen=True)
class ClaimSource:
    claim: str
    path: str
    """The path relative to the claim's root. It is empty for the root itself."""


Source = HubSource | ClaimSource


def parse_source(model: str, revision: str | None = None) -> Source:
    if claim := re.fullmatch(_CLAIM, model):
        return ClaimSource(claim[1], claim[2].strip("/"))
    if url := re.fullmatch(_HUB_URL, model):
        return HubSource(url[1], revision or url[2] or "main")
    return HubSource(model, revision or "main")
