"""Text to tokens and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from modelfleet_engine.errors import RequestError, StartupError
from modelfleet_engine.model.chat_template import ChatTemplate
from modelfleet_engine.model.config import eos_token_ids
from modelfleet_engine.model.source import ModelSource


class Tokenizer:
    def __init__(self, source: ModelSource) -> None:
        path = source.require("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise StartupError(f"Can't read tokenizer.json of {source.name}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = source.read_json("tokenizer_config.json")
        special_tokens = _special_tokens(config)
        template = _template_text(source, config)
        self._template = ChatTemplate(template, special_tokens) if template else None
        self.eos_token_ids = eos_token_ids(source.read_json("generation_config.json"))
        if (eos := self._tokenizer.token_to_id(special_tokens.get("eos_token", ""))) is not None:
            self.eos_token_ids |= {eos}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("The prompt is not valid Unicode: it has a lone surrogate.") from error
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def render_chat(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The prompt, with its special tokens already written out."""
        if self._template is None:
            raise RequestError("This model has no chat template. Use /v1/completions.", param="messages")
        return self._template.render(messages)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=True))


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token")
    }
    return {key: value for key, value in named.items() if isinstance(value, str)}


def _template_text(source: ModelSource, config: Mapping[str, Any]) -> str | None:
    if path := source.find("chat_template.jinja"):
        return path.read_text(encoding="utf-8", errors="replace")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = next((item.get("template") for item in template if item.get("name") == "default"), None)
    return template if isinstance(template, str) else None
