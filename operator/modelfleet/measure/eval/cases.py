"""Reads a file of cases, and checks them before any request is sent."""

import json
import re
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from modelfleet.measure.errors import MeasureError, errors_at
from modelfleet.measure.rows import Row, parse_rows, read_text

Match = Literal["exact", "contains", "regex", "choice"]
LETTERS = string.ascii_uppercase

_FIELDS = {
    name: field
    for field, names in {
        "id": "id",
        "prompt": "prompt question input messages",
        "system": "system systemprompt",
        "expected": "expected answer expectedanswer expectedoutput target ideal",
        "match": "match matchtype type",
        "choices": "choices options",
        "max_tokens": "maxtokens",
    }.items()
    for name in names.split()
}
_MATCHES: dict[str, Match] = {
    "exact": "exact",
    "contains": "contains",
    "regex": "regex",
    "choice": "choice",
    "multiplechoice": "choice",
}


@dataclass(frozen=True)
class Case:
    id: str
    messages: tuple[dict[str, str], ...]
    match: Match
    expected: tuple[str, ...]
    """The right answers, of which any one will do. For a multiple choice they are letters."""
    choices: tuple[str, ...] = ()
    max_tokens: int | None = None


def read_cases(path: Path, default_match: Match = "contains") -> list[Case]:
    with errors_at(path):
        return parse_cases(read_text(path), default_match)


def parse_cases(text: str, default_match: Match = "contains") -> list[Case]:
    cases: dict[str, Case] = {}
    for number, row in enumerate(parse_rows(text, _field_of, ("prompt", "expected")), 1):
        with errors_at(row.place):
            case = _case(row, number, default_match)
            if case.id in cases:
                raise MeasureError(f"the id {case.id!r} is used twice. Give each case its own.")
        cases[case.id] = case
    if not cases:
        raise MeasureError("holds no cases")
    return list(cases.values())


def _field_of(name: str) -> str | None:
    lettered = re.fullmatch(r"(?:choice|option)?([a-j])", name)
    return f"choice {lettered[1].upper()}" if lettered else _FIELDS.get(name)


def _case(row: Row, number: int, default_match: Match) -> Case:
    fields = row.fields
    for name in ("prompt", "expected"):
        if fields.get(name, []) == []:
            raise MeasureError(f"`{name}` is missing or empty. Every case needs `prompt` and `expected`.")
    choices = _choices(fields)
    match = _match(fields["match"]) if "match" in fields else "choice" if choices else default_match
    given = fields["expected"]
    expected = tuple(_text(one, "expected") for one in (given if isinstance(given, list) else [given]))
    messages = read_messages(fields["prompt"], fields.get("system"))
    if match == "choice":
        expected = tuple(_letter(one, choices) for one in expected)
    if match == "regex":
        for pattern in expected:
            _check_pattern(pattern)
    if choices:
        listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
        ask = "\n\nAnswer with the letter of the right choice." if match == "choice" else ""
        messages[-1]["content"] += f"\n\n{listed}{ask}"
    identity = _text(fields.get("id", str(number)), "id")
    return Case(identity, tuple(messages), match, expected, choices, read_max_tokens(fields))


def read_messages(prompt: Any, system: Any = None) -> list[dict[str, str]]:
    messages = [] if system is None else [{"role": "system", "content": _text(system, "system")}]
    if not isinstance(prompt, list):
        return [*messages, {"role": "user", "content": _text(prompt, "prompt")}]
    if not prompt or not all(
        isinstance(one, dict) and all(isinstance(one.get(key), str) for key in ("role", "content"))
        for one in prompt
    ):
        raise MeasureError('each of `messages` must be like {"role": "user", "content": "text"}')
    return messages + [{"role": one["role"].strip().lower(), "content": one["content"]} for one in prompt]


def read_max_tokens(fields: dict[str, Any]) -> int | None:
    if "max_tokens" not in fields:
        return None
    if whole := re.fullmatch(r"([1-9][0-9]{0,6})(?:[.,]00?)?", str(fields["max_tokens"])):
        return int(whole[1])
    raise MeasureError(f"max_tokens is {fields['max_tokens']!r}. Write a whole number above 0, like 64.")


def _text(value: Any, name: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str) or not value.strip():
        raise MeasureError(f"`{name}` must be text, and not empty")
    return value.strip()


def _match(value: Any) -> Match:
    if match := _MATCHES.get(re.sub(r"[\W_]", "", str(value).casefold())):
        return match
    raise MeasureError(f"the match {value!r} is unknown. Use exact, contains, regex or choice.")


def _choices(fields: dict[str, Any]) -> tuple[str, ...]:
    given = fields.get("choices")
    if given is None:
        letters = "".join(letter for letter in LETTERS if f"choice {letter}" in fields)
        if not LETTERS.startswith(letters):
            raise MeasureError(f"the choices {', '.join(letters)} have a gap. Letter them from A.")
        given = [fields[f"choice {letter}"] for letter in letters]
    elif isinstance(given, str):
        try:
            given = json.loads(given, parse_int=str, parse_float=str) if given[0] == "[" else given.split("|")
        except ValueError:
            given = None
    if not isinstance(given, list) or len(given) == 1 or len(given) > len(LETTERS):
        raise MeasureError('`choices` must be 2 to 26 texts, written ["red", "blue"] or red|blue')
    return tuple(_text(choice, "choices") for choice in given)


def _letter(expected: str, choices: tuple[str, ...]) -> str:
    """Return the expected choice's letter. With no `choices`, the prompt is taken to list them."""
    letters = LETTERS[: len(choices)] or LETTERS
    by_text = {LETTERS[i] for i, choice in enumerate(choices) if choice.casefold() == expected.casefold()}
    found = by_text | ({expected.strip("().").upper()} & set(letters))
    if len(found) == 1:
        return found.pop()
    if found:
        raise MeasureError(
            f"{expected!r} could mean choice {' or '.join(sorted(found))}. Reword the choices."
        )
    raise MeasureError(
        f"{expected!r} is not among the choices. Give a letter from A to {letters[-1]}, or the choice's text."
    )


def _check_pattern(pattern: str) -> None:
    if "\b" in pattern:
        raise MeasureError(r"the regex holds a backspace. In JSON, write \b as \\b.")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise MeasureError(f"the regex {pattern!r} is not valid: {error}") from None
