"""Constrains output to a JSON schema or to the tools' schemas, with llguidance."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from modelfleet_engine.loading import LoadedModel
from modelfleet_engine.server.conversation import ToolFunction
from modelfleet_engine.server.fields import Json
from modelfleet_engine.server.markup import END_THINK, FORCED, THINK, CallFormat, Markup
from modelfleet_engine.spec.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Whitespace is fixed, or a model that is unsure would write it until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BARE_CALL_START = '{"name"'


@dataclass(frozen=True, kw_only=True)
class GrammarSpec:
    """Describes a request's grammar before it is compiled."""

    lark: str
    param: str  # The request's field that the grammar came from, for error messages.
    markup: Markup
    trigger: str = ""  # If set, the grammar applies only after this text, each time that it is written.


def grammar_spec_for(
    schema: Json | None, functions: Sequence[ToolFunction], markup: Markup
) -> GrammarSpec | None:
    """Returns the grammar for a schema, forced tool calls or strict tools, or None if none is needed."""
    calls = markup.calls
    if calls is None:
        if schema is None:
            return None
        return GrammarSpec(
            lark=f"start: answer\nanswer: {_json(schema)}", param="response_format", markup=markup
        )
    if calls is FORCED:
        start, trigger = 'call ("\\n" call)*' if markup.parallel_calls else "call", ""
    elif any(function.is_strict for function in functions):
        start, trigger = '/[ \\n]/? (call | "[" call (", " call)* "]")', calls.opener or _BARE_CALL_START
    else:
        return None
    lark = f"start: {start}\n{_call_rules(functions, calls)}"
    return GrammarSpec(lark=lark, param="tools", markup=markup, trigger=trigger)


def _json(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


def _call_rules(functions: Sequence[ToolFunction], calls: CallFormat) -> str:
    lines = ["call: " + " | ".join(f"call_{index}" for index in range(len(functions)))]
    for index, function in enumerate(functions):
        head = json.dumps(f'{{"name": "{function.name}", "{calls.arguments_key}": ')
        schema = function.schema if calls is FORCED or function.is_strict else {"type": "object"}
        lines += [f'call_{index}: {head} arguments_{index} "}}"', f"arguments_{index}: {_json(schema)}"]
    return "\n".join(lines)


class GrammarCompiler:
    """Compiles grammars for one model. llguidance is loaded on first use, as most servers never need it."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def compile(self, grammar_spec: GrammarSpec, count: int) -> list["GuidanceGrammar"]:
        """Returns `count` independent copies of a grammar. Raises RequestError if it can't be enforced."""
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar_spec.lark), log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # Some schemas prove too complex only here.
        if matcher.is_error():
            raise RequestError(
                f"{grammar_spec.param} can't be enforced: {_reason(matcher)}", param=grammar_spec.param
            )
        return [
            GuidanceGrammar(matcher.deep_copy(), grammar_spec, self._vocabulary, self._model)
            for _ in range(count)
        ]

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        model = self._model
        if not model.eos_token_ids:
            raise RequestError("This model has no end token, so its output can't be held to a schema.")
        try:
            text = model.tokenizer.path.read_text(encoding="utf-8")
            return LLTokenizer(text, model.config.dimensions.vocab_size, sorted(model.eos_token_ids))
        except ValueError as error:
            raise RequestError(f"This model's output can't be held to a schema: {error}") from error


class GuidanceGrammar:
    """Tracks one choice's position in its grammar.

    Reasoning is unconstrained, except that it can't end the output before the answer.
    """

    def __init__(
        self, matcher: "LLMatcher", grammar_spec: GrammarSpec, vocabulary: "LLTokenizer", model: LoadedModel
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._model = model
        self._trigger = grammar_spec.trigger.encode()
        self._think_id = model.tokenizer.token_id(THINK) if grammar_spec.markup.thinking == "maybe" else None
        self._is_thinking = grammar_spec.markup.thinking == "begun"
        self._is_matching = not (self._trigger or self._is_thinking)
        self._tail = b""
        self.failure: str | None = None

    def allowed(self) -> bytes | None:
        if not self._is_matching:
            return self._mask_without_eos if self._is_thinking else None
        mask = self._matcher.compute_bitmask()
        if self._has_failed():
            return bytes(len(mask))
        if self._think_id is None:
            return mask
        widened = bytearray(mask)
        widened[self._think_id // 8] |= 1 << self._think_id % 8
        return bytes(widened)

    def accept(self, token_id: int) -> bool:
        think_id, self._think_id = self._think_id, None  # Only the first token can open reasoning.
        if token_id == think_id:
            self._is_thinking, self._is_matching = True, False
        elif self._is_matching:
            self._matcher.consume_token(token_id)
        else:
            self._watch(self._model.tokenizer.token_bytes(token_id))
        if self._has_failed():
            return False
        if self._trigger and self._matcher.is_stopped():
            self._matcher.reset()
            self._is_matching = False
        return True

    def _watch(self, text: bytes) -> None:
        """Looks in unconstrained text for the end of reasoning or the trigger, where matching may begin."""
        marker = END_THINK.encode() if self._is_thinking else self._trigger
        before, found, rest = (self._tail + text).partition(marker)
        self._tail = b"" if found else before[-len(marker) :]
        if not found:
            return
        self._is_matching = not (self._is_thinking and self._trigger)
        self._is_thinking = False
        if self._is_matching:
            written = (marker + rest) if marker == _BARE_CALL_START.encode() else rest.lstrip()
            self._matcher.consume_tokens(self._vocabulary.tokenize_bytes(written) if written else [])

    def _has_failed(self) -> bool:
        if self._matcher.is_error():
            self.failure = _reason(self._matcher)
        return self.failure is not None

    @cached_property
    def _mask_without_eos(self) -> bytes:
        mask = bytearray(b"\xff" * (-(-self._vocabulary.vocab_size // 32) * 4))
        for token_id in self._model.eos_token_ids:
            mask[token_id // 8] &= ~(1 << token_id % 8)
        return bytes(mask)


def _reason(matcher: "LLMatcher") -> str:
    """Returns the first line of llguidance's error. The rest quotes the grammar and the parser's state."""
    return matcher.get_error().partition("\n")[0][:300]
