"""Renders a model's chat template. A template is untrusted code, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from modelfleet_engine.spec.errors import RequestError, StartupError


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training, and renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, whose HTML escapes models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, text: str, special_tokens: Mapping[str, str]) -> None:
        self.text = text
        self._reserved = {"messages", "tools", "add_generation_prompt", *special_tokens}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {
            **special_tokens,
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            self._template = environment.from_string(text, globals=names)
        except jinja2.TemplateError as error:
            raise StartupError(f"The model's chat template does not compile: {error}") from error

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """Returns the prompt for a conversation, with its special tokens already written out."""
        if taken := sorted(self._reserved.intersection(variables or ())):
            raise RequestError(f"chat_template_kwargs can't set {taken[0]}.", param="chat_template_kwargs")
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render({"documents": None, **(variables or {}), **given})
        except Exception as error:  # A template can raise anything.
            raise RequestError(f"The model's chat template failed: {error}", param="messages") from error
