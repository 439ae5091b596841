"""Thoughts, tool calls and template variables, through the openai client, on a scripted model."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelfleet_engine.model.chat_template import ChatTemplate
from modelfleet_engine.server.chat_parser import ChatParser
from modelfleet_engine.server.conversation import parse_conversation
from modelfleet_engine.server.fields import Fields
from modelfleet_engine.server.markup import HERMES, LLAMA, MISTRAL, Markup, render_chat
from modelfleet_engine.spec.errors import RequestError
from tests.engine.models import byte_tokenizer
from tests.engine.servers import serving

TEMPLATE = (
    "{% if tools %}Call with <tool_call>: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}<end>{% endfor %}assistant: "
    "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>\n{% endif %}"
)
HELLO = [{"role": "user", "content": "hi"}]
CITY = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"], "additionalProperties": False}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
OSLO = ("weather", {"city": "Oslo"})
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
ONLY_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": {"type": "object"} | CITY}}


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("scripted") / "model")
    tokenizer, scripts = byte_tokenizer(), []
    tokenizer.add_special_tokens(["<think>", "<tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    def seed_for(script):
        scripts.append(script and tokenizer.encode(script).ids)
        (folder / "next.json").write_text(json.dumps(scripts))
        (folder / "next.json").replace(folder / "scripts.json")
        return len(scripts) - 1

    with serving(folder, command=[sys.executable, str(Path(__file__).with_name("scripted.py"))]) as server:
        yield SimpleNamespace(server=server, chat=server.client.chat.completions, seed_for=seed_for)


def ask(model, script, **options):
    """The thoughts, answer, calls and finish reason, which must be the same whole and streamed."""
    options = {"model": "test", "messages": HELLO, "max_tokens": 300, "temperature": 0} | options
    whole = model.chat.create(seed=model.seed_for(script), **options).choices[0]
    deltas = [
        chunk.choices[0] for chunk in model.chat.create(seed=model.seed_for(script), stream=True, **options)
    ]

    def read(messages, finish_reason):
        calls = [call for message in messages for call in message.tool_calls or ()]
        assert len({call.id for call in calls}) == len(calls)
        return (
            "".join(getattr(message, "reasoning", "") for message in messages),
            "".join(message.content or "" for message in messages),
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            finish_reason,
        )

    result = read([whole.message], whole.finish_reason)
    assert read([choice.delta for choice in deltas], deltas[-1].finish_reason) == result
    return result


def thinking(is_enabled):
    return {"extra_body": {"chat_template_kwargs": {"enable_thinking": is_enabled}}}


def test_thoughts_are_kept_apart_from_the_answer(model):
    assert ask(model, "<think>\nHm.\n</think>\n\nYes.") == ("Hm.", "Yes.", [], "stop")
    assert ask(model, "Yes.") == ("", "Yes.", [], "stop")
    assert ask(model, "<think>Hm, well", max_tokens=4) == ("Hm,", "", [], "length")
    assert ask(model, "Hm.</think>Yes.", **thinking(True)) == ("Hm.", "Yes.", [], "stop")
    assert ask(model, "Hm.</think>Yes.", **thinking(False)) == ("", "Hm.</think>Yes.", [], "stop")


def test_a_schema_holds_for_the_answer_and_leaves_thoughts_free(model):
    expected = ("Hm.", '{"city": "Oslo"}', [], "stop")
    assert ask(model, "<think>Hm.</think>Rome", response_format=ONLY_CITY) == expected
    assert ask(model, "Hm.</think>Rome", response_format=ONLY_CITY, **thinking(True)) == expected
    assert ask(model, "Rome", response_format=ONLY_CITY) == ("", *expected[1:])
    assert ask(model, "<think>Hm.", response_format=ONLY_CITY, max_tokens=9)[3] == "length"


def test_the_model_may_call_tools(model):
    tools = {"tools": [WEATHER, CLOCK]}
    two = f"<think>Hm.</think>Wait.\n<tool_call>\n{CALL}\n</tool_call>\n"
    two += '<tool_call>{"name": "clock"}</tool_call>'
    assert ask(model, two, **tools) == ("Hm.", "Wait.", [OSLO, ("clock", {})], "tool_calls")
    assert ask(model, two, **tools, parallel_tool_calls=False) == ("Hm.", "Wait.", [OSLO], "tool_calls")
    assert ask(model, "No need.", **tools) == ("", "No need.", [], "stop")
    assert ask(model, "<tool_call>{oops", **tools) == ("", "<tool_call>{oops", [], "stop")
    assert ask(model, two, **tools, tool_choice="none")[2:] == ([], "stop")


def test_a_tool_can_be_forced(model):
    named = {"type": "function", "function": {"name": "weather"}}
    assert ask(model, "No.", tools=[CLOCK, WEATHER], tool_choice=named) == ("", "", [OSLO], "tool_calls")
    both = f'<think>Hm.</think>{CALL}\n{{"name": "clock"'
    answer = ask(model, both, tools=[CLOCK, WEATHER], tool_choice="required")
    assert answer == ("Hm.", "", [OSLO, ("clock", {})], "tool_calls")


def test_a_strict_tool_keeps_to_its_schema_in_every_call(model):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    wrong = f"<tool_call>\n{CALL.replace('Oslo', 'Rome')}\n</tool_call>"
    assert ask(model, f"So: {wrong}{wrong}", tools=[strict]) == ("", "So:", [OSLO, OSLO], "tool_calls")
    assert ask(model, "No need.", tools=[strict]) == ("", "No need.", [], "stop")


def test_an_answer_and_its_tools_result_can_be_sent_back(model):
    options = {"model": "test", "tools": [WEATHER]}
    script = f"<think>Hm.</think><tool_call>{CALL}</tool_call>"
    first = model.chat.create(messages=HELLO, seed=model.seed_for(script), **options)
    message = first.choices[0].message
    assert message.content is None
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
    second = model.chat.create(messages=[*HELLO, message, result], seed=model.seed_for("Wet."), **options)
    assert second.usage.prompt_tokens - first.usage.prompt_tokens == len("Oslo.tool: Rain.assistant: ")


def test_a_failed_request_leaves_its_batch_unharmed(model):
    bystander = model.server.client.completions.create(
        model="test", prompt="a", seed=model.seed_for("x" * 3000), max_tokens=4000, stream=True
    )
    first = next(bystander).choices[0].text
    with pytest.raises(openai.InternalServerError, match="not a number"):
        model.chat.create(model="test", messages=HELLO, seed=model.seed_for(None))
    with pytest.raises(openai.APIError, match="not a number"):
        list(model.chat.create(model="test", messages=HELLO, seed=model.seed_for(None), stream=True))
    assert first + "".join(chunk.choices[0].text for chunk in bystander) == "x" * 3000


def parse(pieces, calls, thinking="maybe"):
    parser = ChatParser(Markup(thinking=thinking, calls=calls, function_names=frozenset({"weather"})))
    parts = [*map(parser.feed, pieces), parser.feed("", is_final=True)]
    functions = [call["function"] for part in parts for call in part.calls]
    return (
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [(function["name"], json.loads(function["arguments"])) for function in functions],
    )


@pytest.mark.parametrize(
    ("calls", "text", "content", "count"),
    [
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (HERMES, f"<tool_call>[{CALL}]</tool_call> Done.", "Done.", 1),
        (HERMES, "a < b <tool_", "a < b <tool_", 0),
        (HERMES, "<tool_call> is a tag", "<tool_call> is a tag", 0),
        (LLAMA, f"{CALL}; {CALL}".replace("arguments", "parameters"), "", 2),
        (LLAMA, '{"name": "Ada"}', '{"name": "Ada"}', 0),
        (LLAMA, f"Like {CALL}", f"Like {CALL}", 0),
    ],
)
def test_each_familys_calls_are_read(calls, text, content, count):
    assert parse(text, calls) == ("", content, [OSLO] * count)


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", CALL, *"<{[]; \na"]


@settings(derandomize=True, deadline=None, max_examples=4 * settings().max_examples)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    calls=st.sampled_from([None, HERMES, MISTRAL, LLAMA]),
    thinking=st.sampled_from(["never", "maybe", "begun"]),
)
def test_parsing_does_not_depend_on_how_the_text_is_cut(text, calls, thinking):
    assert parse(text, calls, thinking) == parse([text], calls, thinking)


def render(template_text, **body):
    template = ChatTemplate(template_text, {})
    tokenizer = SimpleNamespace(template=template, tool_template=template, token_id=lambda _: None)
    return render_chat(parse_conversation(Fields({"messages": HELLO, "tools": [WEATHER]} | body)), tokenizer)


def test_the_call_format_comes_from_the_template():
    for marker, calls in {"<tool_call>": HERMES, "[TOOL_CALLS]": MISTRAL, "ipython": LLAMA}.items():
        assert render("{{ tools }}" + marker)[1].calls == calls
    with pytest.raises(RequestError, match="Set tool_choice to required"):
        render("{{ tools }}<tool_call><function=")


def test_a_template_that_knows_no_tools_is_given_them_as_text():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    turns = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    prompt, markup = render(
        "{% for m in messages %}{{ m.role }}={{ m.content }}{% endfor %}", messages=HELLO + turns
    )
    assert markup.calls == HERMES
    assert json.dumps(WEATHER["function"]) in prompt.split("user=")[0]
    assert prompt.endswith(f"assistant=<tool_call>{CALL}</tool_call>user=<tool_response>Rain</tool_response>")
