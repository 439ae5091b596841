"""Model facts from a GGUF file's header, which stands in for a config."""

import math
import struct
from itertools import pairwise
from typing import Any

from modelfleet.agents.inspection.files import ModelFiles
from modelfleet.api.base import Json
from modelfleet.model.chat_style import style_of_template
from modelfleet.model.config import facts_from_config
from modelfleet.model.facts import ModelFacts, Quantization, Task
from modelfleet.model.gguf_config import config_of_gguf
from modelfleet.model.tensors import Tensor, with_tensors

_READ_BYTES = 4 << 20
_MOST_HEADER_BYTES = 64 << 20
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_RANK_POOLING = 4


def read_metadata(files: ModelFiles, file: str) -> Json:
    """Return a header's keys and values. Raises ValueError for a file that is not GGUF."""
    return _Header(files, file).metadata


def gguf_facts(files: ModelFiles, shards: list[str]) -> ModelFacts:
    """Read a model's facts from its shards' headers. Raises ValueError for a file that is not GGUF."""
    headers = [_Header(files, shard) for shard in shards]
    metadata, tensors = headers[0].metadata, [tensor for header in headers for tensor in header.tensors]
    kind = str(metadata.get("general.architecture"))[:40]
    if not tensors:
        raise ValueError("it holds no weights")
    try:
        config = config_of_gguf(metadata)
    except (LookupError, TypeError) as error:
        raise ValueError("its header lacks a size, or has one of the wrong kind") from error
    config["tie_word_embeddings"] = all(tensor.name != "output.weight" for tensor in tensors)
    stored_bytes = sum(tensor.loaded_bytes for tensor in tensors)
    bits = round(8 * stored_bytes / max(1, sum(tensor.elements for tensor in tensors)), 2)
    packing = {"quant_method": "gptq", "bits": min(max(bits, 1), 16), "group_size": -1}
    facts = facts_from_config(config | {"quantization_config": packing}, _task(metadata, kind, tensors))
    template = metadata.get("tokenizer.chat_template")
    own = {
        "file_format": "gguf",
        "chat": style_of_template(template)
        if isinstance(template, str) and facts.task == "generate"
        else None,
        "gguf_file": shards[0],
        "quantization": Quantization(method="gguf", bits=bits),
        "download_bytes": sum(files.sizes[shard] or 0 for shard in shards),
    }
    return with_tensors(facts.model_copy(update=own), tensors)


def _task(metadata: Json, kind: str, tensors: list[Tensor]) -> Task | None:
    pooling = metadata.get(f"{kind}.pooling_type")
    if pooling == _RANK_POOLING or any(tensor.name.startswith("cls.") for tensor in tensors):
        return "rerank"
    return "embed" if pooling or metadata.get(f"{kind}.attention.causal") is False else None


class _Header:
    def __init__(self, files: ModelFiles, file: str) -> None:
        self._files, self._file = files, file
        self._buffer = bytearray()
        self._offset = 0
        if self._take(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise ValueError("it is not GGUF of version 2 or 3")
        tensor_count, value_count = self._number("Q"), self._number("Q")
        self.metadata: Json = {self._string(): self._value(self._number("I")) for _ in range(value_count)}
        listed = sorted(self._tensor() for _ in range(tensor_count))
        # Each tensor ends where the next begins, so no table of the many block formats is needed.
        data_bytes = (files.sizes[file] or 0) - self._offset
        if listed and data_bytes <= listed[-1][0]:
            raise ValueError("it is cut short, or its size is not listed")
        self.tensors = [
            Tensor(name, elements, end - start, end - start)
            for (start, name, elements), (end, _, _) in pairwise([*listed, (data_bytes, "", 0)])
        ]

    def _take(self, count: int) -> bytes:
        end = self._offset + count
        while end > len(self._buffer):
            if end > _MOST_HEADER_BYTES or not (
                more := self._files.read(self._file, len(self._buffer), _READ_BYTES)
            ):
                raise ValueError("its header is cut short or malformed")
            self._buffer += more
        self._offset = end
        return bytes(self._buffer[end - count : end])

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _value(self, kind: int, nested: bool = False) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY or nested:
            raise ValueError("its header has a value of an unknown type")
        item_kind, count = self._number("I"), self._number("Q")
        items = [self._value(item_kind, nested=True) for _ in range(count)]
        return count if item_kind == _STRING else items  # Of the tokenizer's lists, only a length matters.

    def _tensor(self) -> tuple[int, str, int]:
        name = self._string()
        elements = math.prod(self._number("Q") for _ in range(min(self._number("I"), 8)))
        self._number("I")
        return self._number("Q"), name, elements
